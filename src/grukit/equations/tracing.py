"""`@cell`: from a plain function to its equations."""

import functools
import inspect
import math
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

from grukit.equations.functions import ACTIVATIONS, Activation
from grukit.equations.nodes import INPUT, POINTWISE, Node, evaluate, lift, ordered, parameter, state
from grukit.equations.rewrites import with_layer_norm, without_bias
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

    `trace` returns its equations, `states` names its states, and `defaults` holds its options with their defaults.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise CellError(f"@cell takes a plain function, not {function!r:.60}")
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__ if function.__name__.isidentifier() else "cell"
        arguments = inspect.signature(function).parameters.values()
        positional = [each for each in arguments if each.kind != each.KEYWORD_ONLY]
        self.defaults = {each.name: each.default for each in arguments if each.kind == each.KEYWORD_ONLY}
        self.states = tuple(each.name for each in positional[2:])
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
        """The equations with these options. An activation is a name or a function made of the primitives."""
        bias, layer_norm = _checked("bias", bias, True), _checked("layer_norm", layer_norm, False)
        for name in options.keys() - self.defaults.keys():
            known = ", ".join([*self.defaults, "layer_norm", "recurrent_dropout"])
            raise CellError(f"{self.name} has no option {name!r}: it takes {known}")
        try:
            values = {name: _checked(name, options.get(name, each), each) for name, each in self.defaults.items()}
            equations = self._traced(values)
            equations = equations if bias else without_bias(equations)
            equations = with_layer_norm(equations) if layer_norm else equations
        except Exception as error:
            raise CellError(f"{self._place(error)}: {error}") from error
        defaults = self.defaults | {"bias": True, "layer_norm": False}
        values |= {"bias": bias, "layer_norm": layer_norm}
        changed = ((name, _described(value)) for name, value in values.items() if value is not defaults[name])
        return replace(equations, options=tuple(changed))

    def _traced(self, options: dict[str, Any]) -> Equations:
        p = Parameters(self.function)
        result = self.function(p, INPUT, *map(state, range(len(self.states))), **options)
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
        return Equations(self.name, self.states, updates, tuple(dict(named).items()))

    def _place(self, error: Exception) -> str:
        """The cell's line that raised `error`, or else its definition."""
        code = self.function.__code__
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code]
        return f"cell {self.name} ({code.co_filename}, line {lines[-1] if lines else code.co_firstlineno})"


def cell(function: Callable[..., Any]) -> Cell:
    """Make a cell of `def name(p, x, h, *, option=default)`, which returns the next state."""
    return Cell(function)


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
    return value


def _described(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return next((name for name, function in ACTIVATIONS.items() if function is value), "custom")
