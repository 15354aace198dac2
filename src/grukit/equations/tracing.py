"""`@cell`: from a plain function to its equations."""

import functools
import inspect
import math
import numbers
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, overload

from grukit.equations.functions import ACTIVATIONS, Activation
from grukit.equations.nodes import (
    POINTWISE,
    Node,
    Trace,
    active_trace,
    evaluate,
    input_node,
    lift,
    ordered,
    parameter,
    state,
)
from grukit.equations.rewrites import with_blocks, with_layer_norm, with_zoneout, without_bias
from grukit.equations.traced_cell import Equations
from grukit.errors import CellError

LAYER_ARGUMENTS = {"input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional"}
LAYER_ARGUMENTS |= {"device", "dtype", "layer_norm", "recurrent_dropout"}
LAYER_ARGUMENTS |= {"reverse", "flip_output", "share_directions", "initial_state"}


class Parameters:
    """A cell's first argument, `p`. Reading any attribute creates a parameter of that name.

    The use decides the shape: `p.W @ x` makes a matrix, and `p.b` in arithmetic makes a vector.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._code = function.__code__
        self._frame: FrameType | None = None  # the cell's own, which keeps its local names once it has returned

    def __getattr__(self, symbol: str) -> Node:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code is self._code:
                self._frame = frame
        return parameter(symbol)


class Cell:
    """A function that `@cell` has decorated. `nn.Recurrent(cell, input_size, hidden_size)` makes a layer of it.

    `trace` returns its equations, `inputs` and `states` name its arguments, and `defaults` holds its options.
    """

    def __init__(self, function: Callable[..., Any], inputs: Sequence[str] | None = None) -> None:
        if not inspect.isfunction(function):
            raise CellError(f"@cell takes a plain function, not {function!r:.60}")
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__ if function.__name__.isidentifier() else "cell"
        arguments = inspect.signature(function).parameters.values()
        positional = [each for each in arguments if each.kind != each.KEYWORD_ONLY]
        self.defaults = {each.name: each.default for each in arguments if each.kind == each.KEYWORD_ONLY}
        names = tuple(each.name for each in positional[1:])
        self.inputs = ("x",) if inputs is None else (inputs,) if isinstance(inputs, str) else tuple(inputs)
        if inputs is not None and (not self.inputs or names[: len(self.inputs)] != self.inputs):
            raise CellError(
                f"inputs={inputs!r:.200} must name the arguments of {self.name} that follow p, in their order: "
                f"it takes ({', '.join(names)}), of which the last are its states"
            )
        self.states = names[len(self.inputs) :]
        if not self.states or any(
            each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            for each in positional
        ):
            raise CellError(f"write the cell as def {self.name}(p, x, h, *, option=default): states first, then a *")
        if taken := self.defaults.keys() & LAYER_ARGUMENTS:
            raise CellError(f"{self.name} has the option {min(taken)}, which every layer takes already: rename it")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """One cell may call another."""
        return self.function(*arguments, **options)

    def __repr__(self) -> str:
        return f"<cell {self.name}>"

    def __reduce__(self) -> str:
        return self.function.__qualname__

    def trace(self, *, bias: bool = True, layer_norm: bool = False, **options: Any) -> Equations:
        """Return the equations with these options: the cell's own, `bias`, `layer_norm`, `blocks` and `zoneout`.

        An activation is a name, or a function made of those of `grukit.equations`.
        """
        # A cell's own option of one of these names comes first.
        common = {"blocks": 1, "zoneout": 0}
        blocks, zoneout = (each if name in self.defaults else options.pop(name, each) for name, each in common.items())
        if isinstance(blocks, bool) or not isinstance(blocks, numbers.Integral) or int(blocks) < 1:
            raise CellError(f"blocks must be a whole number of at least 1, not {blocks!r:.60}")
        if isinstance(zoneout, bool) or not isinstance(zoneout, numbers.Real) or not 0 <= float(zoneout) < 1:
            raise CellError(f"zoneout must be a probability of at least 0 and less than 1, not {zoneout!r:.60}")
        bias, layer_norm = _checked("bias", bias, True), _checked("layer_norm", layer_norm, False)
        for name in options.keys() - self.defaults.keys():
            known = ", ".join([*self.defaults, "layer_norm", "recurrent_dropout", "zoneout", "blocks"])
            raise CellError(f"{self.name} has no option {name!r}: it takes {known}")
        try:
            values = {name: _checked(name, options.get(name, each), each) for name, each in self.defaults.items()}
            equations = self._traced(values)
            equations = equations if bias else without_bias(equations)
            equations = with_layer_norm(equations) if layer_norm else equations
            equations = with_blocks(equations, int(blocks)) if blocks != 1 else equations
            equations = with_zoneout(equations, float(zoneout)) if zoneout else equations
        except Exception as error:
            raise CellError(f"{self._place(error)}: {error}") from error
        defaults = self.defaults | {"bias": True, "layer_norm": False}
        values |= {"bias": bias, "layer_norm": layer_norm}
        changed = [(name, _described(value)) for name, value in values.items() if value is not defaults[name]]
        changed += [("blocks", int(blocks))] * (blocks != 1) + [("zoneout", float(zoneout))] * (zoneout != 0)
        # The cell's own option is recorded under another name, because a layer draws wherever it finds "zoneout".
        changed = [("own_zoneout" if name == "zoneout" and not zoneout else name, value) for name, value in changed]
        return replace(equations, options=tuple(changed))

    def _traced(self, options: dict[str, Any]) -> Equations:
        p, trace = Parameters(self.function), Trace(self.function.__code__)
        leaves = *map(input_node, range(len(self.inputs))), *map(state, range(len(self.states)))
        token = active_trace.set(trace)
        try:
            result = self.function(p, *leaves, **options)
        finally:
            active_trace.reset(token)
        if result is None:
            raise CellError("the cell returns nothing: return the next state")
        updates = tuple(map(lift, result if isinstance(result, tuple | list) else [result]))
        alive = set(ordered(updates))
        variables = p._frame.f_locals if p._frame else {}
        named = tuple(
            (name, value)
            for name in self.function.__code__.co_varnames + self.function.__code__.co_cellvars
            if isinstance(value := variables.get(name), Node) and value in alive and value.args
            if name not in self.states
        )
        starts = tuple((symbol, *bounds) for symbol, bounds in sorted(trace.starts.items()))
        places = tuple((each, self._at(line)) for each, line in trace.lines.items() if each in alive)
        return Equations(
            self.name, self.states, updates, tuple(dict(named).items()), (), self.inputs, 1, starts, places
        )

    def _place(self, error: Exception) -> str:
        """The cell's line that raised `error`, or else its definition."""
        code = self.function.__code__
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code]
        return self._at(lines[-1] if lines else code.co_firstlineno)

    def _at(self, line: int) -> str:
        return f"cell {self.name} ({self.function.__code__.co_filename}, line {line})"


@overload
def cell(function: Callable[..., Any], *, inputs: Sequence[str] | None = None) -> Cell: ...
@overload
def cell(*, inputs: Sequence[str] | None = None) -> Callable[[Callable[..., Any]], Cell]: ...
def cell(function: Callable[..., Any] | None = None, *, inputs: Sequence[str] | None = None) -> Any:
    """Make a cell of a function `name(p, x, *states, option=default)` that returns the next value of each state.

    Each attribute of `p` is a parameter. `inputs` names the arguments after `p` that are inputs: by default there is
    one. The remaining arguments are states, which start at zero, and the first of them is the layer's output.
    Keyword-only arguments become options of the layer.

    The function runs once, on symbols. So it cannot branch on a value or call torch, and a number from Python's or
    NumPy's `random` is drawn once and stays frozen in the equations. To use noise, pass it as an input.

    Example:
        @cell(inputs=("x", "score"))
        def scored(p, x, score, h):
            return h + score * (tanh(p.W @ x + p.U @ h + p.b) - h)

        output, state = nn.Recurrent(scored, (16, 1), 32)((torch.randn(50, 4, 16), torch.rand(50, 4, 1)))
    """
    return functools.partial(Cell, inputs=inputs) if function is None else Cell(function, inputs)


def as_gate(activation: Activation) -> Activation:
    """Return `activation`, or raise CellError if its values leave [0, 1], as in `as_gate(activation)(p.W @ x)`.

    The check tries a few hundred arguments of every magnitude.
    """
    argument = state(0)
    result = lift(activation(argument))
    if any(each.op not in (*POINTWISE, "constant") for each in ordered([result], [argument])):
        raise CellError("a gate's activation must be a function of its argument alone, unit by unit")
    magnitudes = [step / 8 for step in range(80)] + [1.5**power for power in range(6, 40)] + [1e-3, 1e-6, 1e30]
    for sample in (sign * magnitude for magnitude in magnitudes for sign in (1, -1)):
        (value,) = evaluate([result], {argument: sample}, on_floats)
        if not 0 <= value <= 1:
            name = getattr(activation, "__name__", "the activation")
            raise CellError(f"{name}({sample:g}) is {value:g}, but must stay in [0, 1] here: use sigmoid or the like")
    return activation


def on_floats(each: Node, args: list[float]) -> float:
    """A pointwise node's value, with infinity or NaN where Python would raise."""
    try:
        return each.value if each.op == "constant" else POINTWISE[each.op](*args)
    except OverflowError:
        return math.inf
    except (ValueError, ZeroDivisionError):
        return math.nan


def _checked(name: str, value: Any, default: Any) -> Any:
    if value is inspect.Parameter.empty:
        raise CellError(f"the option {name} has no default: give it a value")
    if isinstance(default, bool):
        if value not in (True, False):
            raise CellError(f"{name} must be True or False, not {value!r:.60}")
        return bool(value)
    if name.endswith("activation") or (callable(default) and default in ACTIVATIONS.values()):
        if value is None and default is None:
            return None
        function = ACTIVATIONS.get(value.lower()) if isinstance(value, str) else value
        if not callable(function):
            raise CellError(f"{name} must be a function or one of {', '.join(ACTIVATIONS)}, not {value!r:.60}")
        return as_gate(function) if name == "gate_activation" and value is not ACTIVATIONS["sigmoid"] else function
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, int) else value


def _described(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return next((name for name, function in ACTIVATIONS.items() if function is value), "custom")
