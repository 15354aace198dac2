"""The layer for any cell."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from grukit.equations import Cell, Equations
from grukit.graph.network import MAX_LAYERS
from grukit.nn import arguments, lowering, precision, rows, transforms
from grukit.nn.backend import Call, Result
from grukit.nn.dispatch import Runner, joined_states, states_by_layer
from grukit.nn.stack import Stack, traced

State = Any  # a tensor, or a tuple of them for a cell with several states


class Recurrent(Stack):
    """A stack of layers of any cell, with the arguments and the call of `torch.nn.GRU`.

    Args:
        cell: a function decorated with `@cell`, or ready equations.
        recurrent_dropout: the rate at which units are hidden from the recurrent products, for a whole sequence.
        reverse: run from each row's last step to its first.
        flip_output: with `reverse`, return the outputs in the order in which they were computed.
        share_directions: with `bidirectional`, use one set of weights for both directions.
        initial_state: (layers × directions, hidden), a tuple of those for several states: used when no `hx` is given.
        options: `layer_norm`, and the cell's keyword arguments, such as `activation` and `gate_activation`.
    """

    proj_size = 0

    def __init__(
        self,
        cell: Cell | Equations,
        input_size: int,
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
        bidirectional, reverse = arguments.flag("bidirectional", bidirectional), arguments.flag("reverse", reverse)
        if reverse and bidirectional:
            raise ValueError("a layer runs in reverse or is bidirectional, not both")
        if arguments.flag("flip_output", flip_output) and not reverse:
            raise ValueError("flip_output needs reverse=True")
        if arguments.flag("share_directions", share_directions) and not bidirectional:
            raise ValueError("share_directions needs bidirectional=True")
        if options.pop("proj_size", 0):
            raise ValueError("proj_size is not supported: keep torch.nn.LSTM for a layer with projections")
        ends = ["", "" if share_directions else "_reverse"] if bidirectional else [""]
        layers = range(arguments.size("num_layers", num_layers, MAX_LAYERS))
        suffixes = [[f"_l{layer}{end}" for end in ends] for layer in layers]
        equations = traced(cell, arguments.flag("bias", bias), options)
        directions = (False, True) if bidirectional else (reverse,)
        super().__init__(equations, input_size, hidden_size, suffixes, directions, device, dtype)
        self.batch_first = arguments.flag("batch_first", batch_first)
        self.dropout = dropout
        if self.dropout and num_layers == 1:
            warnings.warn(f"dropout={dropout} acts between layers, so it does nothing with num_layers=1", stacklevel=2)
        self.bidirectional, self.reverse = bidirectional, reverse
        self.flip_output, self.share_directions = bool(flip_output), bool(share_directions)
        self.recurrent_dropout = recurrent_dropout
        self._initial_names = [] if initial_state is None else [f"initial_state_{name}" for name in self._states]
        if initial_state is not None:
            like, shape = self._arrays(0)[0], (num_layers * len(directions), hidden_size)

            def copied(state: Any) -> Tensor:
                return torch.as_tensor(state).detach().to(like, copy=True)

            several = isinstance(initial_state, tuple | list) and len(self._states) > 1
            state = tuple(map(copied, initial_state)) if several else copied(initial_state)
            checked = arguments.states(state, self._states, shape, "layers × directions, hidden", like)
            for name, each in zip(self._initial_names, checked, strict=True):
                self.register_buffer(name, each)
        self.reset_parameters()

    def forward(self, input: Any, hx: State = None, lengths: Any = None, resets: Any = None) -> tuple[Any, State]:
        """The output of the last layer at each step, and each layer's final state.

        Args:
            input: (time, batch, input), (batch, time, input) with `batch_first`, (time, input), or a PackedSequence.
            hx: (layers × directions, batch, hidden), or a tuple of those for a cell with several states.
            lengths: the valid steps of each row, in any order. Outputs past them are zero, and the state stops there.
            resets: bool, shaped as the input without its features. The state restarts before each flagged step.
        """
        if resets is None and _is_ordinary(input, 3):
            x = input.transpose(0, 1) if self.batch_first else input
            if result := self._quick(x, hx, lengths, measures=self.training):
                return (result[0].transpose(0, 1), result[1]) if self.batch_first else result
        call, batch = self._call(input, hx, lengths, resets)
        output, finals = self._run(call, batch)
        if self.flip_output:
            output = rows.flipped(output, call.lengths, call.batch_sizes)
        if not isinstance(input, PackedSequence):
            finals = finals if input.dim() == 3 else [each.squeeze(1) for each in finals]
        elif input.unsorted_indices is not None:
            finals = [each.index_select(1, input.unsorted_indices) for each in finals]
        return self._laid_out_as(input, output), _as_state(finals)

    def step(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        """One step, for decoders: x is (batch, input) or (input,), and the state is as `forward` has it.

        Batch norm uses its running statistics here, in training too.
        """
        if True in self.directions:
            raise ValueError("a layer that runs in reverse needs the whole sequence, so it cannot take single steps")
        if _is_ordinary(x, 2) and (result := self._quick(x[None], state, None, measures=False)):
            return result[0].squeeze_(0), result[1]
        arrays = self._arrays(0)
        arguments.check_input(x, arrays[0], self.input_size, (1, 2), "batch")
        unbatched = x.dim() == 1
        frames = x[None, None] if unbatched else x[None]
        batch = frames.shape[1]
        call = Call(frames, arrays, self._starting_states(state, x, batch, unbatched))
        output, finals = self._run(call, batch, one_step=True)
        if unbatched:
            return output.view(self.hidden_size), _as_state([each.squeeze(1) for each in finals])
        return output.squeeze(0), _as_state(finals)

    def gates(
        self, input: Any, hx: State = None, lengths: Any = None, resets: Any = None, *, layer: int = -1
    ) -> dict[str, Any]:
        """Each named value of the cell, and each new state, at every step of one layer, laid out as the output is.

        The run is made of plain torch operations, and leaves batch norm's running statistics alone.
        """
        chosen, found = self._checked_layer(layer) % self.num_layers, []

        def watch(runner: Runner, call: Call) -> Result:
            equations = runner.recurrence.equations
            watched = dict(zip(equations.states, equations.updates, strict=True)) | dict(equations.named)
            values, finals = lowering.watch(runner.recurrence, call, list(watched.values()))
            found.append(dict(zip(watched, values, strict=True)))
            return values[0], finals

        call, batch = self._call(input, hx, lengths, resets)
        self._run(call, batch, run=watch)
        values = found[chosen]
        if self.flip_output:
            values = {name: rows.flipped(each, call.lengths, call.batch_sizes) for name, each in values.items()}
        return {name: self._laid_out_as(input, each) for name, each in values.items()}

    def _quick(self, x: Tensor, hx: State, lengths: Any, measures: bool) -> tuple[Tensor, State] | None:
        """Each layer by `Runner.quickly`, if the options allow it. `measures`: whether any batch norm would."""
        if self.flip_output or self._initial_names or (self.training and (self._drops or self._masked_runners)):
            return None
        if self._normalises and (measures or len(x) != 1 or torch.is_grad_enabled()):
            return None
        if lengths is not None and not (type(lengths) is Tensor and lengths.is_cpu and lengths.dtype == torch.int64):
            return None
        single, layers = len(self._states) == 1, self.num_layers
        states = () if hx is None else hx if type(hx) is tuple and len(hx) > 1 and not single else (hx,)
        rows = (layers * len(self.directions),)
        if layers > 1 and not all(type(each) is Tensor and each.shape[:1] == rows for each in states):
            return None
        finals = []
        for layer, own in enumerate(states_by_layer(states, layers)):
            inputs = x, *self._arrays(layer), *(own or ())
            if not (results := self._step_runners[layer].quickly(inputs, lengths)):
                return None
            x, *final = results
            finals.append(final)
        return x, _as_state(joined_states(finals))

    def _call(self, x: Any, hx: State, lengths: Any, resets: Any) -> tuple[Call, int]:
        """The checked arguments, time first and with a batch axis, and the number of rows."""
        arrays = self._arrays(0)
        if resets is not None and self._initial_names:
            raise ValueError("resets restart from no state, not from initial_state: cut the sequence at them instead")
        if isinstance(x, PackedSequence):
            return self._packed_call(x, arrays, hx, lengths, resets)
        arguments.check_input(
            x, arrays[0], self.input_size, (2, 3), "batch, time" if self.batch_first else "time, batch"
        )
        resets = None if resets is None else arguments.resets(resets, x)
        unbatched = x.dim() == 2
        if unbatched:
            x, resets = x.unsqueeze(1), None if resets is None else resets.unsqueeze(1)
        elif self.batch_first:
            x, resets = x.transpose(0, 1), None if resets is None else resets.transpose(0, 1)
        time, batch, _ = x.shape
        lengths = None if lengths is None else arguments.lengths(lengths, time, batch, unbatched)
        return Call(x, arrays, self._starting_states(hx, x, batch, unbatched), lengths, None, resets), batch

    def _packed_call(
        self, packed: PackedSequence, arrays: list[Tensor], hx: State, lengths: Any, resets: Any
    ) -> tuple[Call, int]:
        if lengths is not None:
            raise ValueError("a packed sequence knows its lengths: pass either it or a padded tensor with lengths")
        arguments.check_input(packed.data, arrays[0], self.input_size, (2,), "frames")
        batch = arguments.packed_batch(packed)
        if isinstance(resets, PackedSequence):
            pairs = zip(resets[1:3], packed[1:3], strict=True)
            if not all(a is b or (a is not None and b is not None and torch.equal(a, b.to(a))) for a, b in pairs):
                raise ValueError("resets must be packed with the same lengths and order as the input")
            resets = resets.data
        resets = None if resets is None else arguments.resets(resets, packed.data)
        states = self._starting_states(hx, packed.data, batch, unbatched=False)
        if states and packed.sorted_indices is not None:
            states = [each.index_select(1, packed.sorted_indices) for each in states]
        return Call(packed.data, arrays, states, None, packed.batch_sizes, resets), batch

    def _starting_states(self, hx: State, x: Tensor, batch: int, unbatched: bool) -> Any:
        if hx is None:
            return [each.unsqueeze(1).expand(-1, batch, -1) for each in self.initial_states] or None
        count, hidden = self.num_layers * len(self.directions), self.hidden_size
        if not unbatched:
            return arguments.states(hx, self._states, (count, batch, hidden), "layers × directions, batch, hidden", x)
        states = arguments.states(hx, self._states, (count, hidden), "layers × directions, hidden", x)
        return [each.unsqueeze(1) for each in states]

    def _laid_out_as(self, input: Any, output: Tensor) -> Any:
        if isinstance(input, PackedSequence):
            return PackedSequence(output, input.batch_sizes, input.sorted_indices, input.unsorted_indices)
        if input.dim() == 2:
            return output.squeeze(1)
        return output.transpose(0, 1) if self.batch_first else output

    def _is_like_torchs(self) -> bool:
        return super()._is_like_torchs() and not (self.share_directions or self._initial_names)

    @property
    def initial_states(self) -> list[Tensor]:
        """The buffers that hold `initial_state`, if one was given."""
        return [getattr(self, name) for name in self._initial_names]

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read the weights wherever they are."""

    @property
    def _all_weights(self) -> list[list[str]]:
        """The name is torch's own, which initialisation code in the wild reads."""
        return [[name for name in names if name not in self._buffers] for layer in self._names for names in layer]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "batch_first": False, "dropout": 0, "recurrent_dropout": 0}
        defaults |= dict.fromkeys(("bidirectional", "reverse", "flip_output", "share_directions"), False)
        changed = {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}
        options = [f"{name}={value!r}" for name, value in (changed | dict(self.equations.options)).items()]
        cell = [] if hasattr(self, "cell") else [self.equations.name]
        return ", ".join([*cell, str(self.input_size), str(self.hidden_size), *options])


def _is_ordinary(x: Any, axes: int) -> bool:
    """Whether this is an eager call on a CPU that needs no conversion."""
    if not (transforms.eager() and type(x) is Tensor and x.is_cpu and x.layout is torch.strided and not x.is_nested):
        return False
    return x.dim() == axes and x.dtype in precision.FULL and not torch.is_autocast_enabled("cpu")


def _as_state(finals: list[Tensor]) -> State:
    return finals[0] if len(finals) == 1 else tuple(finals)
