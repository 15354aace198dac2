"""Operators that act on each element: arithmetic, comparisons, activations and casts."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from grukit.equations import Node, cos, elu, exp, expm1, log, maximum, minimum, sigmoid, sin, sqrt, tanh, where
from grukit.equations.functions import normal_cdf
from grukit.equations.nodes import lift
from grukit.errors import ModelError
from grukit.formats.onnx.symbolic.rules import NodeCall, rule
from grukit.formats.onnx.symbolic.sizes import FreeAxisError, Size, computed
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.graph import Activation, GraphValue, Linear
from grukit.graph.activations import OVER_FEATURES
from grukit.graph.onnx.activation_operators import OPERATORS


class PointwiseRule(NamedTuple):
    on_arrays: Callable[..., Any]
    as_equations: Callable[..., Any]
    kind: str | None = None  # of its result, if that is not the kind of its last operand


def _equal(a: Node, b: Node) -> Node:
    return (a <= b) * (b <= a)


def _divide(a: Any, b: Any) -> Any:
    """Whole numbers round towards zero."""
    whole = np.result_type(a, b).kind in "iu"
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b)) if whole else np.divide(a, b)


def _truncated(a: Node) -> Node:
    """The equations cannot round, so this takes one bit off after the other. From 2²³ on, every float32 is whole."""
    rest, whole = abs(a), lift(0)
    for power in range(22, -1, -1):
        bit = (rest >= 2**power) * 2**power
        rest, whole = rest - bit, whole + bit
    return where(abs(a) < 2**23, where(a < 0, -whole, whole), a)


def _floor(a: Node) -> Node:
    return _truncated(a) - (a < _truncated(a))


def _rounded(a: Node) -> Node:
    """A half goes to the even neighbour."""
    low = _floor(a)
    return low + where(_equal(a - low, lift(0.5)), low - 2 * _floor(low / 2), a - low > 0.5)


def _quotient(a: Node, b: Node) -> Node:
    """Of whole numbers. The half keeps a division's rounding from crossing one."""
    return _truncated((a + where(a < 0, -0.5, 0.5)) / b)


def _arctangent(a: Node) -> Node:
    """Past 1 it is that of the reciprocal. Halving the angle twice leaves one below 0.2, where five terms are exact."""
    t = minimum(abs(a), 1) / maximum(abs(a), 1)
    for _ in range(2):
        t = t / (1 + sqrt(1 + t * t))
    angle = 4 * t * reduce(lambda inner, power: 1 / power - t * t * inner, (7, 5, 3, 1), lift(1 / 9))
    return where(abs(a) > 1, math.pi / 2 - angle, angle) * where(a < 0, -1, 1)


FUNCTIONS = {
    "Add": PointwiseRule(np.add, operator.add),
    "Sub": PointwiseRule(np.subtract, operator.sub),
    "Mul": PointwiseRule(np.multiply, operator.mul),
    "Div": PointwiseRule(_divide, operator.truediv),
    "Max": PointwiseRule(np.maximum, maximum),
    "Min": PointwiseRule(np.minimum, minimum),
    "Neg": PointwiseRule(np.negative, operator.neg),
    "Abs": PointwiseRule(np.abs, abs),
    "Sign": PointwiseRule(np.sign, lambda a: (a > 0) - (a < 0)),
    "Reciprocal": PointwiseRule(np.reciprocal, lambda a: 1 / a),
    "Sqrt": PointwiseRule(np.sqrt, sqrt),
    "Exp": PointwiseRule(np.exp, exp),
    "Log": PointwiseRule(np.log, log),
    "Tanh": PointwiseRule(np.tanh, tanh),
    "Sigmoid": PointwiseRule(lambda a: np.exp(-np.logaddexp(0, -a)), sigmoid),
    "Erf": PointwiseRule(np.vectorize(math.erf, otypes=[np.float32]), lambda a: 2 * normal_cdf(a * math.sqrt(2)) - 1),
    "PRelu": PointwiseRule(lambda a, slope: np.where(a < 0, a * slope, a), lambda a, slope: where(a < 0, a * slope, a)),
    "Equal": PointwiseRule(np.equal, _equal, "b"),
    "Less": PointwiseRule(np.less, operator.lt, "b"),
    "LessOrEqual": PointwiseRule(np.less_equal, operator.le, "b"),
    "Greater": PointwiseRule(np.greater, operator.gt, "b"),
    "GreaterOrEqual": PointwiseRule(np.greater_equal, operator.ge, "b"),
    "IsNaN": PointwiseRule(np.isnan, lambda a: 1 - (a <= a), "b"),
    "Not": PointwiseRule(np.logical_not, lambda a: 1 - a),
    "And": PointwiseRule(np.logical_and, operator.mul),
    "Or": PointwiseRule(np.logical_or, maximum),
    "Xor": PointwiseRule(np.logical_xor, lambda a, b: abs(a - b)),
    "Where": PointwiseRule(np.where, where),
    "Floor": PointwiseRule(np.floor, _floor),
    "Ceil": PointwiseRule(np.ceil, lambda a: -_floor(-a)),
    "Round": PointwiseRule(np.round, _rounded),
    "Sin": PointwiseRule(np.sin, sin),
    "Cos": PointwiseRule(np.cos, cos),
    "Tan": PointwiseRule(np.tan, lambda a: sin(a) / cos(a)),
    "Atan": PointwiseRule(np.arctan, _arctangent),
    "Sinh": PointwiseRule(np.sinh, lambda a: (expm1(a) - expm1(-a)) / 2),
    "Cosh": PointwiseRule(np.cosh, lambda a: (exp(a) + exp(-a)) / 2),
}
_CHOOSING = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Max", "Min")


@rule(*FUNCTIONS)
def function(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    if call.operator in ("Max", "Min"):
        return reduce(partial(apply, b, call.operator), call.inputs)
    return apply(b, call.operator, *call.inputs)


def apply(b: TensorBuilder, name: str, *operands: OnnxTensor) -> OnnxTensor:
    on_arrays, as_equations, kind = FUNCTIONS[name]
    kind = kind or operands[-1].kind
    if all(x.is_known for x in operands):
        if name in _CHOOSING:
            _check_decidable(name, *operands)
        return folded(b, on_arrays, kind, *operands)
    if name == "Div" and kind == "i":
        return b.combined(_quotient, *operands, kind=kind)
    if name in ("Tanh", "Sigmoid"):
        return b.on_features(Activation(name.lower()), operands[0])
    shortcuts: tuple[OnnxTensor | None, ...] = (
        (_on_range(b, name, *operands), _as_layer(b, name, *operands)) if len(operands) == 2 else ()
    )
    if name == "Where" and (choice := operands[0].number) is not None:
        shortcuts = (broadcast(b, operands[1 if choice else 2], *operands),)
    return next(filter(None, shortcuts), None) or b.combined(as_equations, *operands, kind=kind)


def folded(b: TensorBuilder, on_arrays: Callable[..., Any], kind: str, *operands: OnnxTensor) -> OnnxTensor:
    ranked, axes = b.aligned(operands)
    frames = [x.frame for x in ranked]
    shape = np.broadcast_shapes(*(each.shape for each in frames))
    if any(each.dtype == object for each in frames):
        b.reserve([*shape, 4096])
        return OnnxTensor.of(np.frompyfunc(partial(computed, on_arrays), len(frames), 1)(*frames), axes, kind)
    b.reserve(shape)
    return OnnxTensor.of(on_arrays(*frames), axes, kind)


def _check_decidable(name: str, *operands: OnnxTensor) -> None:
    """A free size is positive, and is never squeezed away. Nothing else is known of it."""
    for pair in np.broadcast(*(x.frame for x in operands)):
        numbers = [each for each in pair if not isinstance(each, Size)]
        if len(numbers) == 1 and (name in ("Equal", "Max")) < numbers[0] < 2**31 - 1:
            raise FreeAxisError(f"it compares a free size with {numbers[0]}")


def broadcast(b: TensorBuilder, x: OnnxTensor, *others: OnnxTensor) -> OnnxTensor:
    """`x` in the shape that it would have if it were combined with the others."""
    ranked, axes = b.aligned([x, *others])
    shape = np.broadcast_shapes(*(each.frame.shape for each in ranked))
    b.reserve(shape)
    return b.moved(lambda frame: np.broadcast_to(frame, shape), axes, ranked[0])


def _on_range(b: TensorBuilder, name: str, x: OnnxTensor, y: OnnxTensor) -> OnnxTensor | None:
    """Arithmetic after which a range of steps or of rows is still one, so that it can serve as an index."""
    if name in ("Add", "Mul") and not (x.slope or x.row_slope):
        x, y = y, x
    start, alone = replace(x, slope=0, row_slope=0), y.is_known and y.frame.size == 1
    if name in ("Add", "Sub") and ((x.slope and y.is_known) or (x.row_slope and not y.row_slope)):
        return replace(apply(b, name, start, y), slope=x.slope, row_slope=x.row_slope)
    if name == "Mul" and alone and (x.row_slope or (x.slope and y.is_stored)):
        factor = y.frame.item()
        return replace(apply(b, name, start, y), slope=x.slope * factor, row_slope=x.row_slope * factor)
    within = name == "Less" and x.slope == 1 and start.number == 0 and alone
    if within and any(axis and size == y.frame.item() for axis, size in zip(x.axes, x.shape, strict=True)):
        return broadcast(b, OnnxTensor.of(True), start, y)
    if name == "Mul" and x.kind == "i" and (zero := next((each for each in (x, y) if each.number == 0), None)):
        return broadcast(b, zero, x, y)  # Exporters do this to keep an input that nothing needs.
    return None


def _as_layer(b: TensorBuilder, name: str, *operands: OnnxTensor) -> OnnxTensor | None:
    """The layers that ONNX spells with two operators: a product with its bias, and x · sigmoid(x)."""
    for x, y in (operands, operands[::-1]):
        if name not in ("Add", "Mul") or not isinstance(x.frame, GraphValue) or not 0 < x.rank >= y.rank or x.row_slope:
            continue
        made, sources = b.producers.get(b.compact(x).number, (None, ()))
        if name == "Add" and isinstance(made, Linear) and y.is_stored and not x.axes[-1]:
            if math.prod(y.shape[:-1]) != 1 or y.frame.size not in (1, made.output_size):
                continue
            bias = np.resize(y.frame, made.output_size) + (0 if made.bias is None else made.bias)
            return replace(x, frame=b.reshape(b.add(Linear(made.weight, bias), *sources), x.frame.shape))
        gates = name == "Mul" and made == Activation("sigmoid") and isinstance(y.frame, GraphValue) and not y.row_slope
        if gates and (x.axes, x.frame.shape, sources) == (y.axes, y.frame.shape, (b.compact(y),)):
            return b.on_features(Activation("silu"), y)
    return None


@rule("IsInf")
def is_infinite(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    largest = float(np.finfo(np.float32).max)
    below, above = call.get("detect_negative", 1), call.get("detect_positive", 1)
    low, high = number(-largest if below else -np.inf), number(largest if above else np.inf)
    return apply(b, "Or", apply(b, "Less", call[0], low), apply(b, "Greater", call[0], high))


@rule("Sum", "Mean")
def total(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    result = reduce(partial(apply, b, "Add"), call.inputs)
    return apply(b, "Div", result, number(len(call.inputs))) if call.operator == "Mean" else result


def number(value: float) -> OnnxTensor:
    return OnnxTensor.of(np.float32(value))


@rule("Mod")
def modulo(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, y, as_in_c = *call.inputs, call.get("fmod")
    if x.is_known and y.is_known:
        return folded(b, np.fmod if as_in_c else np.mod, x.kind, x, y)

    def remainder(a: Node, divisor: Node) -> Node:
        times = _quotient(a, divisor) if x.kind == "i" else _truncated(a / divisor)
        rest = where(abs(a) < abs(divisor), a, a - divisor * times)
        return rest if as_in_c else where(rest * divisor < 0, rest + divisor, rest)

    return b.combined(remainder, x, y, kind=x.kind)


@rule("Pow")
def power(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, y = call.inputs
    if x.is_known and y.is_known:
        return folded(b, lambda a, p: np.float_power(a, p).astype(np.asarray(a).dtype), x.kind, x, y)
    if x.is_stored and x.kind == "f" and (x.frame > 0).all():
        return b.combined(lambda logarithm, p: exp(logarithm * p), OnnxTensor.of(np.log(x.frame)), y)
    if (exponent := y.number) is None or not math.isfinite(exponent) or (x.kind == "i" and exponent not in range(17)):
        raise ModelError("it needs one stored exponent, or a stored base above zero")

    def raised(a: Node, _: Any) -> Any:
        size = abs(exponent)
        if size in range(17):
            result = a ** int(size) if size else 1
        elif size.is_integer():
            result = exp(size * log(abs(a))) * where(a < 0, (-1) ** int(size), 1)
        else:
            result = sqrt(a) if size == 0.5 else where(_equal(a, 0 * a), 0, exp(size * log(a)))
        return 1 / result if exponent < 0 else result

    return b.combined(raised, x, y, kind=x.kind)


@rule("Clip")
def clip(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, bounds = call[0], {index: call[index] for index in (1, 2) if call.has(index)}
    bounds |= {index: number(call.get(name)) for index, name in ((1, "min"), (2, "max")) if name in call.attributes}
    low, high = (bounds.get(index, number(sign * np.inf)).number for index, sign in ((1, -1), (2, 1)))
    if x.kind == "f" and not x.is_known and low is not None and high is not None and low <= high:
        return b.on_features(Activation("clip", (max(low, -3.4e38), min(high, 3.4e38))), x)
    for index, bound in bounds.items():
        x = apply(b, "Max" if index == 1 else "Min", x, bound)
    return x


@rule(*{each.name for name, each in OPERATORS.items() if name not in OVER_FEATURES} - {*FUNCTIONS, "Identity", "Selu"})
def activation(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    given: dict[str, Any] = {"approximate": "none"} | call.attributes
    for name, each in OPERATORS.items():
        if each.name == call.operator and each.fixed.items() <= given.items():
            parameters = tuple(given.get(key, default) for key, default in each.parameters.items())
            return replace(b.on_features(Activation(name, parameters), call[0]), kind=call[0].kind)
    raise ModelError(f"its attributes {call.attributes!r:.80} are not valid")


@rule("Selu")
def selu(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    alpha, gamma = call.get("alpha", 1.6732632), call.get("gamma", 1.050701)
    if np.allclose([alpha, gamma], [1.6732632, 1.050701], rtol=1e-6, atol=0):
        return b.on_features(Activation("selu"), call[0])
    return b.combined(lambda a: gamma * elu(a, alpha), call[0])


@rule("Celu")
def celu(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    alpha = call.get("alpha", 1.0)
    return b.combined(lambda a: where(a > 0, a, alpha * (exp(minimum(a, 0) / alpha) - 1)), call[0])


@rule("ThresholdedRelu")
def thresholded_relu(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return b.combined(lambda a: where(a > call.get("alpha", 1.0), a, 0), call[0])


@rule("Swish")
def swish(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    return b.combined(lambda a: a * sigmoid(call.get("alpha", 1.0) * a), call[0])


@rule("Cast", "CastLike")
def cast(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, to = call[0], call.get("to")
    if call.operator == "CastLike":
        to = {"f": TensorProto.FLOAT, "i": TensorProto.INT64, "b": TensorProto.BOOL}[call[1].kind]
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(to) if to in helper.get_all_tensor_dtypes() else object)
    if dtype.kind not in "fiub" or (dtype.kind == "f" and dtype.itemsize < 2):
        raise ModelError(f"it casts to {dtype}")
    kind = dtype.kind.replace("u", "i")
    if x.is_known:
        wide = {"f": np.float64, "i": np.int64, "b": bool}[
            kind
        ]  # Free sizes stand for numbers larger than any real one.
        return folded(b, lambda a: np.asarray(a).astype(wide if x.frame.dtype == object else dtype), kind, x)
    if kind == "b" and x.kind != "b":
        return b.combined(lambda a: 1 - (a <= 0) * (a >= 0), x, kind="b")
    if dtype.itemsize < 4 and x.kind != "b":
        raise ModelError(f"it rounds computed values to {dtype}: export the model in float32")
    return b.combined(_truncated, x, kind="i") if (kind, x.kind) == ("i", "f") else replace(x, kind=kind)


@rule("DequantizeLinear")
def dequantize(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    if not call[0].is_stored or call.get("block_size"):
        raise ModelError("only stored weights are read, without blocks: use the model as it was before quantisation")
    x, scale, zero = call[0].frame, call.weights(1, "scale"), np.asarray(call.known(2, "zero_point", 0))
    trailing = x.ndim - 1 - call[0].axis(call.get("axis", 1)) if scale.size > 1 else 0
    scale, zero = (each.reshape(each.shape + (1,) * trailing) for each in (scale, zero))
    return OnnxTensor.of(((x.astype(np.float64) - zero) * scale).astype(np.float32).reshape(x.shape))
