"""A layer class for each built-in cell."""

import textwrap
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from grukit import cells
from grukit.arrays import settings
from grukit.equations import Cell
from grukit.equations.sizes import InputSize
from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.nn import arguments
from grukit.nn.backends.interface import Call
from grukit.nn.backends.timeline import Timeline
from grukit.nn.recurrent import MANUAL, Recurrent
from grukit.nn.stack import Stack
from grukit.nn.torch_hooks.subclassing import OrdinaryModule


class Named(Recurrent):
    """A `Recurrent` whose class names its cell."""

    cell: ClassVar[Cell]
    example_input = "torch.randn(50, 4, 16)"  # for the class's documentation

    def __init__(
        self,
        input_size: InputSize,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        stack = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(self.cell, input_size, hidden_size, *stack, device, dtype, **options)


class GRU(Named, OrdinaryModule, torch.nn.GRU):
    """`torch.nn.GRU`, with its parameters. `reset_after=False` applies the reset before the product instead."""

    cell = cells.gru
    mode = "GRU"


class LSTM(Named, OrdinaryModule, torch.nn.LSTM):
    """`torch.nn.LSTM`, with its parameters. The state is the pair (h, c), and `proj_size` is the size of h."""

    cell = cells.lstm
    mode = "LSTM"

    def __init__(self, *positional: Any, **options: Any) -> None:
        if len(positional) > 7 and type(positional[7]) is int:  # where torch takes it
            options["proj_size"], positional = positional[7], positional[:7] + positional[8:]
        super().__init__(*positional, **options)
        self.proj_size = int(options.get("proj_size") or 0)
        if self.proj_size >= self.hidden_size:
            raise ArgumentError(f"proj_size must be less than hidden_size, {self.hidden_size}, not {self.proj_size}")


class RNN(Named, OrdinaryModule, torch.nn.RNN):
    """`torch.nn.RNN`, with its parameters. As there, `nonlinearity` may be the fourth argument."""

    cell = cells.rnn

    def __init__(self, *positional: Any, **options: Any) -> None:
        names = [options.pop(name) for name in ("nonlinearity", "activation") if name in options]
        if len(positional) > 3 and isinstance(positional[3], str):
            names, positional = [*names, positional[3]], positional[:3] + positional[4:]
        if len(names) > 1:
            raise ArgumentTypeError("nonlinearity and activation are the same option: give one of them, once")
        if names:
            options["activation"] = names[0]
        super().__init__(*positional, **options)

    @property
    def nonlinearity(self) -> str:
        return dict(self.equations.options).get("activation", "tanh")

    @property
    def mode(self) -> str:  # type: ignore[override]
        return f"RNN_{self.nonlinearity.upper()}"


class GRU0(Named):
    cell = cells.gru0


class GRU1(Named):
    cell = cells.gru1


class GRU2(Named):
    cell = cells.gru2


class GRU3(Named):
    cell = cells.gru3


class MGU(Named):
    cell = cells.mgu


class MGU1(Named):
    cell = cells.mgu1


class MGU2(Named):
    cell = cells.mgu2


class MGU3(Named):
    cell = cells.mgu3


class CARU(Named):
    cell = cells.caru


class LiGRU(Named):
    cell = cells.ligru


class SLiGRU(Named):
    cell = cells.sligru


class LiBRU(Named):
    cell = cells.libru


class MinGRU(Named):
    cell = cells.mingru


class AUGRU(Named):
    """The layer takes `(x, a)`, and `input_size` is the size of x."""

    cell = cells.augru
    example_input = "(torch.randn(50, 4, 16), torch.rand(50, 4, 1))"

    def __init__(self, input_size: InputSize, *positional: Any, **options: Any) -> None:
        super().__init__(
            input_size if isinstance(input_size, tuple | list) else (input_size, 1), *positional, **options
        )


class GRUD(Named):
    """The layer takes `(x, m, delta)`, each of `input_size`, and its state is `(h, last)`."""

    cell = cells.grud
    example_input = "(torch.randn(50, 4, 16), torch.rand(50, 4, 16) < 0.8, torch.ones(50, 4, 16))"

    def __init__(self, input_size: InputSize, *positional: Any, **options: Any) -> None:
        super().__init__(
            input_size if isinstance(input_size, tuple | list) else (input_size,) * 3, *positional, **options
        )


class FastGRNN(Named):
    cell = cells.fastgrnn


_BY_CELL = {layer.cell: layer for layer in Named.__subclasses__()}
LAYERS: dict[str, type[Named]] = {name: _BY_CELL[cell] for name, cell in cells.CELLS.items()}


def _documentation(layer: type[Named]) -> str:
    """The cell's description, what the class adds to it, the equations, and what all layers share."""
    equations = textwrap.indent(str(layer.cell.trace()), " " * 8)
    example = f"output, state = nn.{layer.__name__}(16, 32)({layer.example_input}, lengths=[50, 7, 0, 31])"
    parts = layer.cell.__doc__, layer.__doc__, f"Equations:\n{equations}", f"{MANUAL}\n    Example:\n        {example}"
    return "\n\n    ".join(filter(None, parts))


for _layer in LAYERS.values():
    _layer.__doc__ = _documentation(_layer)


class SingleStep(Stack):
    """One step of a cell, with the arguments and the call of `torch.nn.GRUCell`. Layers have `step` for this.

    Args:
        input_size: the features of the input.
        hidden_size: the features of the state.
        bias: whether the cell has its biases.
        device, dtype: of the parameters.

    Keyword args:
        activation, gate_activation, layer_norm, recurrent_dropout, zoneout, blocks: as for the layer of the same cell.

    Example:
        cell, state = nn.GRUCell(16, 32), None
        for frame in torch.randn(50, 4, 16):
            state = cell(frame, state)  # (4, 32)
    """

    cell: ClassVar[Cell]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recurrent_dropout: float = 0.0,
        **options: Any,
    ) -> None:
        equations = settings.traced(self.cell, settings.flag("bias", bias), options)
        super().__init__(equations, input_size, hidden_size, [[""]], (False,), device, dtype)
        self.recurrent_dropout = recurrent_dropout
        for name in () if bias else ("bias_ih", "bias_hh"):
            self.register_parameter(name, None)
        self._tell_apart_from_torch()
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The next state, from input (batch, input) and hx (batch, hidden), or from both without the batch axis."""
        arrays = self._arrays(0)
        arguments.check_input(input, arrays[0], self._features, (1, 2), "batch")
        unbatched = input.dim() == 1
        x = input[None] if unbatched else input
        batch = x.shape[0]
        states: Sequence[Tensor] = ()
        if hx is not None and unbatched:
            states = [each[None] for each in arguments.states(hx, self._states, (), "hidden", x)]
        elif hx is not None:
            states = arguments.states(hx, self._states, (batch,), "batch, hidden", x)
        states = self._run(Call(x, arrays, states, Timeline(1, batch)), is_step=True)
        states = [each[0] for each in states] if unbatched else states
        return states[0] if len(states) == 1 else tuple(states)

    def extra_repr(self) -> str:
        options = [f"{name}={value!r}" for name, value in self.equations.options]
        return ", ".join([str(self.input_size), str(self.hidden_size), *options])


class GRUCell(SingleStep, OrdinaryModule, torch.nn.GRUCell):
    """`torch.nn.GRUCell`, with its parameters. It also takes `reset_after`, as `GRU` does."""

    cell = cells.gru


class LSTMCell(SingleStep, OrdinaryModule, torch.nn.LSTMCell):
    """`torch.nn.LSTMCell`, with its parameters. The state is the pair (h, c)."""

    cell = cells.lstm


class RNNCell(SingleStep, OrdinaryModule, torch.nn.RNNCell):
    """`torch.nn.RNNCell`, with its parameters. As there, the fourth argument is `nonlinearity`."""

    cell = cells.rnn

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Any = "tanh",
        *rest: Any,
        **options: Any,
    ) -> None:
        if "activation" in options and nonlinearity != "tanh":
            raise ArgumentTypeError("nonlinearity and activation are the same option: give one of them, once")
        super().__init__(input_size, hidden_size, bias, *rest, **{"activation": nonlinearity} | options)
        self.nonlinearity = dict(self.equations.options).get("activation", "tanh")


for _step in (GRUCell, LSTMCell, RNNCell):
    _step.__doc__ = f"{_step.__doc__}\n\n    {SingleStep.__doc__}"
