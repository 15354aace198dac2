"""The layer for any cell."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from grukit.arrays import settings
from grukit.arrays.weights import STATISTICS
from grukit.equations import Cell, Equations
from grukit.equations.sizes import InputSize
from grukit.errors import ArgumentError
from grukit.graph import Recurrence
from grukit.graph.layers import MAX_LAYERS
from grukit.nn import arguments
from grukit.nn.backends import plain
from grukit.nn.backends.interface import Call, Results
from grukit.nn.backends.timeline import Timeline, flipped
from grukit.nn.stack import Stack
from grukit.nn.torch_hooks import private

State = Any  # a tensor, or a tuple of them for a cell with several states

# What `help()` shows for every layer, after the cell's own description.
MANUAL = """Args:
        input_size: the features of an input frame, or a tuple with those of each input if the cell has several.
        hidden_size: the features of a state.
        num_layers: the layers in the stack; each later one reads the output of the one before as its first input.
        bias: whether the cell has its biases.
        batch_first: whether input and output are (batch, time, features). States keep their layout.
        dropout: the rate of dropout between layers, in training.
        bidirectional: also run from each row's last step to its first, and join the two outputs.
        device, dtype: of the parameters.

    Keyword args:
        activation, gate_activation: a name such as "relu" or "hard_sigmoid", or a function of grukit.equations.
        layer_norm: normalise each matrix product that has no batch norm, with a learned gain.
        recurrent_dropout: the rate at which training hides units from the recurrent products, for a whole sequence.
        zoneout: the probability that a unit of a state keeps its value at a training step. Evaluation takes the mean.
        blocks: the number of blocks on the diagonal of each recurrent matrix. Only they are stored and multiplied.
        initial_state: (layers × directions, hidden), or a tuple of those for a cell with several states. It stands in
            for a missing `hx`, and resets return to it. A `torch.nn.Parameter` is trained; other values are copied.
        reverse: run from each row's last step to its first.
        flip_output: with `reverse`, return the outputs in the order in which they were computed.
        share_directions: with `bidirectional`, use one set of weights for both directions.

    Call:
        output, state = layer(input, hx=None, lengths=None, resets=None)

        `input` is (time, batch, input_size), `output` is (time, batch, directions × hidden_size), and each state is
        (layers × directions, batch, hidden_size). `forward` describes the other forms. See also `step`, `gates` and
        `weights`. A cell with several inputs takes a tuple of them, as in `layer((x, score))`.
    """


class Recurrent(Stack, private.WeightLists):
    __doc__ = f"""A stack of layers of any cell, with the arguments and the call of `torch.nn.GRU`.

    The first argument is a function decorated with `@cell`, or ready equations. The cell's own keyword-only arguments
    are options of the layer.

    {MANUAL}
    Example:
        layer = nn.Recurrent(grukit.cells.mgu, 16, 32, layer_norm=True)
        output, state = layer(torch.randn(50, 4, 16), lengths=[50, 7, 0, 31])
    """

    proj_size = 0  # as torch's layers have it

    def __init__(
        self,
        cell: Cell | Equations,
        input_size: InputSize,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recurrent_dropout: float = 0.0,
        reverse: bool = False,
        flip_output: bool = False,
        share_directions: bool = False,
        initial_state: State = None,
        **options: Any,
    ) -> None:
        bidirectional, reverse = settings.flag("bidirectional", bidirectional), settings.flag("reverse", reverse)
        if reverse and bidirectional:
            raise ArgumentError("a layer runs in reverse or is bidirectional, not both")
        if settings.flag("flip_output", flip_output) and not reverse:
            raise ArgumentError("flip_output needs reverse=True")
        if settings.flag("share_directions", share_directions) and not bidirectional:
            raise ArgumentError("share_directions needs bidirectional=True")
        if options.get("proj_size") == 0:  # torch's layers all take this default
            del options["proj_size"]
        ends = ["", "" if share_directions else "_reverse"] if bidirectional else [""]
        layers = range(settings.size("num_layers", num_layers, MAX_LAYERS))
        suffixes = [[f"_l{layer}{end}" for end in ends] for layer in layers]
        equations = settings.traced(cell, settings.flag("bias", bias), options)
        directions = (False, True) if bidirectional else (reverse,)
        super().__init__(equations, input_size, hidden_size, suffixes, directions, device, dtype, initial_state)
        self.batch_first = settings.flag("batch_first", batch_first)
        self.dropout, self.recurrent_dropout = dropout, recurrent_dropout
        if self.dropout and num_layers == 1:
            warnings.warn(f"dropout={dropout} acts between layers, so it does nothing with num_layers=1", stacklevel=2)
        self.bidirectional, self.reverse = bidirectional, reverse
        self.flip_output, self.share_directions = bool(flip_output), bool(share_directions)
        self._tell_apart_from_torch(
            reverse=reverse, flip_output=self.flip_output, share_directions=self.share_directions
        )
        self.reset_parameters()

    def forward(self, input: Any, hx: State = None, lengths: Any = None, resets: Any = None) -> tuple[Any, State]:
        """Return the output of the last layer at each step, and each layer's final state.

        Args:
            input: (time, batch, input), (batch, time, input) with `batch_first`, (time, input), or a PackedSequence.
            hx: (layers × directions, batch, hidden), or a tuple of those for a cell with several states.
            lengths: the valid steps of each row, in any order. Outputs past them are zero, and the state stops there.
            resets: bool, shaped as the input without its features. The state restarts before each flagged step.
        """
        input = self._joined(input)
        call = self._call(input, hx, lengths, resets)
        output, *finals = self._run(call)
        if isinstance(input, PackedSequence):
            if input.unsorted_indices is not None:
                finals = [each.index_select(1, input.unsorted_indices) for each in finals]
        elif input.dim() == 2:
            finals = [each.squeeze(1) for each in finals]
        return self._laid_out_as(input, output, call.timeline), _as_state(finals)

    def step(self, x: Any, state: State = None, resets: Any = None) -> tuple[Tensor, State]:
        """Take one step through a stack that runs forward, and return the output and the next state.

        Batch norm uses its running statistics here, in training too.

        Args:
            x: (batch, input) or (input,), or a tuple of those for a cell with several inputs.
            state: as `forward` takes and returns it. With None, the rows start afresh.
            resets: bool, one flag for each row. A flagged row starts afresh before this step, as in `forward`.
        """
        if True in self.directions:
            raise ArgumentError("a layer that runs in reverse needs the whole sequence, so it cannot take single steps")
        x, arrays = self._joined(x), self._arrays(0)
        arguments.check_input(x, arrays[0], self._features, (1, 2), "batch")
        unbatched = x.dim() == 1
        frames = x[None, None] if unbatched else x[None]
        batch = frames.shape[1]
        flags = None if resets is None else arguments.resets(resets, x).reshape(1, batch)
        timeline = arguments.timeline(frames, None, None, flags)
        call = Call(frames, arrays, self._starting_states(state, x, batch, unbatched), timeline)
        output, *finals = self._run(call, is_step=True)
        if unbatched:
            return output.view(self._output_size), _as_state([each.squeeze(1) for each in finals])
        # In place, so that the caller can detach the result in place, which a view does not allow.
        return output.squeeze_(0) if private.eager() else output.squeeze(0), _as_state(finals)

    def gates(
        self, input: Any, hx: State = None, lengths: Any = None, resets: Any = None, *, layer: int = -1
    ) -> dict[str, Any]:
        """Return each named value of the cell, and each new state, at every step of one layer: by default the last.

        The arguments are those of `forward`, and each value is laid out as its output is. The run is made of plain
        torch operations, and leaves batch norm's running statistics alone.
        """
        chosen, found = self._checked_layer(layer) % self.num_layers, []

        def watch(key: str, call: Call) -> Results:
            equations = (recurrence := Recurrence.from_key(key)).equations
            watched = dict(zip(equations.states, recurrence.sizes.updates, strict=True))
            watched |= {name: recurrence.sizes.copies[each] for name, each in equations.named}
            values, finals = plain.watch(recurrence, call, list(watched.values()))
            found.append(dict(zip(watched, values, strict=True)))
            return values[0], *finals

        input = self._joined(input)
        call = self._call(input, hx, lengths, resets)
        self._run(call, watch=watch)
        return {name: self._laid_out_as(input, each, call.timeline) for name, each in found[chosen].items()}

    def _joined(self, input: Any) -> Any:
        return input if len(self._inputs) == 1 else arguments.joined_inputs(input, self._inputs, self._input_sizes)

    def _call(self, x: Any, hx: State, lengths: Any, resets: Any) -> Call:
        """The checked arguments, time first and with a batch axis."""
        arrays = self._arrays(0)
        if isinstance(x, PackedSequence):
            return self._packed_call(x, arrays, hx, lengths, resets)
        layout = "batch, time" if self.batch_first else "time, batch"
        arguments.check_input(x, arrays[0], self._features, (2, 3), layout)
        resets = None if resets is None else arguments.resets(resets, x)
        unbatched = x.dim() == 2
        if unbatched:
            x, resets = x.unsqueeze(1), None if resets is None else resets.unsqueeze(1)
        elif self.batch_first:
            x, resets = x.transpose(0, 1), None if resets is None else resets.transpose(0, 1)
        lengths = None if lengths is None else arguments.lengths(lengths, x.shape[1], unbatched)
        timeline = arguments.timeline(x, lengths, None, resets)
        return Call(x, arrays, self._starting_states(hx, x, timeline.batch, unbatched), timeline)

    def _packed_call(self, packed: PackedSequence, arrays: list[Tensor], hx: State, lengths: Any, resets: Any) -> Call:
        if lengths is not None:
            raise ArgumentError("a packed sequence knows its lengths: pass either it or a padded tensor with lengths")
        arguments.check_input(packed.data, arrays[0], self._features, (2,), "frames")
        timeline = arguments.packed_timeline(packed, resets)
        states = self._starting_states(hx, packed.data, timeline.batch, unbatched=False)
        if packed.sorted_indices is not None:
            states = [each.index_select(1, packed.sorted_indices) for each in states]
        return Call(packed.data, arrays, states, timeline)

    def _starting_states(self, hx: State, x: Tensor, batch: int, unbatched: bool) -> Sequence[Tensor]:
        if hx is None:
            return [each.unsqueeze(1).expand(-1, batch, -1) for each in self.initial_states]
        count = self.num_layers * len(self.directions)
        if not unbatched:
            return arguments.states(hx, self._states, (count, batch), "layers × directions, batch, hidden", x)
        states = arguments.states(hx, self._states, (count,), "layers × directions, hidden", x)
        return [each.unsqueeze(1) for each in states]

    def _laid_out_as(self, input: Any, output: Tensor, timeline: Timeline) -> Any:
        if self.flip_output:
            output = flipped(output, timeline.lengths, timeline.batch_sizes)
        if isinstance(input, PackedSequence):
            return PackedSequence(output, input.batch_sizes, input.sorted_indices, input.unsorted_indices)
        if input.dim() == 2:
            return output.squeeze(1)
        return output.transpose(0, 1) if self.batch_first else output

    def flatten_parameters(self) -> None:
        """Do nothing: the kernels read the weights wherever they are."""

    @property
    def weight_names(self) -> list[list[str]]:  # type: ignore[override]
        """The names of the parameters, for each layer and direction."""
        directions = [names for layer in self._names for names in layer]
        return [[name for name in names if not name.startswith(STATISTICS)] for names in directions]

    @property
    def all_weights(self) -> list[list[Any]]:
        """The parameters, for each layer and direction, as torch's layers list them."""
        return [[getattr(self, name) for name in names] for names in self.weight_names]

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "batch_first": False, "dropout": 0, "recurrent_dropout": 0}
        defaults |= dict.fromkeys(("bidirectional", "reverse", "flip_output", "share_directions"), False)
        changed = {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}
        options = [f"{name}={value!r}" for name, value in (changed | dict(self.equations.options)).items()]
        cell = [] if hasattr(self, "cell") else [self.equations.name]
        return ", ".join([*cell, str(self.input_size), str(self.hidden_size), *options])


def _as_state(finals: Sequence[Tensor]) -> State:
    return finals[0] if len(finals) == 1 else tuple(finals)
