"""What features do along the steps of a sequence, (steps, features), for NumPy's arrays and for traced ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.signal import lfilter

from grukit.equations import Equations, Node, at_start, where
from grukit.equations.nodes import input_node, node, state
from grukit.graph import Last, RecurrentStack, Scan, Window
from grukit.tasks.tracing.arrays import TracedArray

Step = Callable[..., Sequence[Any]]


def ones(steps: Any) -> Any:
    """(steps, 1)"""
    if isinstance(steps, TracedArray):
        return steps.moved(lambda _: np.zeros((1, 1), int)) + 1
    return np.ones((len(steps), 1), steps.dtype)


def is_later(steps: Any) -> Any:
    """(steps, 1): whether a step is not the first."""
    return _delayed(ones(steps)) if isinstance(steps, TracedArray) else np.arange(len(steps))[:, None] > 0


def first(steps: Any) -> Any:
    return np.where(is_later(steps), 0, steps).sum(axis=0) if isinstance(steps, TracedArray) else steps[0]


def last(steps: Any) -> Any:
    return steps[0].through(Last()) if isinstance(steps, TracedArray) else steps[-1]


def previous(steps: Any) -> Any:
    """The step before each. The first has itself."""
    if isinstance(steps, TracedArray):
        return np.where(is_later(steps), _delayed(steps), steps)
    return np.vstack([steps[:1], steps[:-1]])


def latest(steps: Any) -> Any:
    """Each NaN replaced by the value before it, or by 0."""
    if isinstance(steps, TracedArray):
        return held(steps, ~np.isnan(steps))
    if not (missing := np.isnan(steps)).any():
        return steps
    places = np.maximum.accumulate(~missing * np.arange(len(steps))[:, None], axis=0)
    return np.nan_to_num(np.take_along_axis(steps, places, axis=0))


def held(steps: Any, is_taken: Any) -> Any:
    """Of a traced sequence: the latest values that were taken, or 0."""
    return _along_time(
        "hold", lambda p, x, new, h: [where(new > 0, x, at_start(p.start, h))], [steps, is_taken], start=0
    )


def time_since(observed: Any, waits: Any) -> Any:
    """The sum of the waits, (steps, 1), since each feature was last observed before this step, or since the start."""
    if isinstance(observed, TracedArray):
        inputs = [waits, _delayed(observed)]
        return _along_time("since", lambda p, wait, seen, h: [wait + where(seen > 0, p.start, h)], inputs, start=0)
    times = waits.cumsum(axis=0)
    return times - previous(np.maximum.accumulate(observed * times, axis=0))


def moving_average(steps: Any, span: int) -> Any:
    """An exponential one, which starts at the first step."""
    if isinstance(steps, TracedArray):
        name = f"average_{span}"
        return _along_time(name, lambda p, x, h: [at_start(x, h + p.rate * (x - h))], [steps], rate=1 / span)
    return steps[0] + lfilter([1 / span], [1, 1 / span - 1], steps - steps[0], axis=0)


def segment_means(steps: Any, segments: int) -> Any:
    """(segments, features). Of n steps, segment k starts at k·n // segments, and has at least that step."""
    if isinstance(steps, TracedArray):
        start, count = np.arange(segments)[:, None, None] * ones(steps).sum(), ones(steps).sum()
        end = ones(steps).cumsum() * segments
        inside = (start < end) & ((end <= start + count) | (end <= start + segments))
        return (inside * steps).sum(axis=1) / inside.sum(axis=1)
    starts = np.arange(segments) * len(steps) // segments
    return np.add.reduceat(steps, starts) / np.diff(starts, append=len(steps)).clip(min=1)[:, None]


def recent(steps: Any, count: int) -> tuple[Any, Any]:
    """Of a traced sequence: its last steps, (count, features), and whether each exists, (count, 1)."""
    window = np.hstack([steps, ones(steps)])[0].through(Window(count, before=count - 1)).through(Last())
    return window[:, :-1], window[:, -1:]


def final_states(name: str, step: Step, rows: Sequence[Any], fixed: Mapping[str, Any], states: int) -> Sequence[Any]:
    """Run `step(p, *row, *states)` along the first axis of the arrays `rows`, from states of zeros.

    `p` has the arrays of `fixed`. All broadcast against each other, and `step` uses only operators.
    """
    shape = np.broadcast_shapes(*(each.shape[1:] for each in rows), *(each.shape for each in fixed.values()))
    if not isinstance(like := rows[0], TracedArray):
        current, p = np.zeros((states, *shape), np.float32), SimpleNamespace(**fixed)
        for row in zip(*rows, strict=True):
            current = step(p, *row, *current)  # type: ignore[assignment]
        return current  # type: ignore[return-value]
    computed = [symbol for symbol, each in fixed.items() if isinstance(each, TracedArray)]
    weights = {symbol: np.broadcast_to(each, shape).ravel() for symbol, each in fixed.items() if symbol not in computed}

    def with_inputs(p: Any, *values: Node) -> Sequence[Node]:
        vars(p).update(zip(computed, values, strict=False))
        return step(p, *values[len(computed) :])

    padded = [each.reshape(len(like), *[1] * (len(shape) + 1 - each.ndim), *each.shape[1:]) for each in rows]
    inputs = [np.broadcast_to(each, (len(like), *shape)) for each in [fixed[symbol] for symbol in computed] + padded]
    stack = _stack(name, with_inputs, len(inputs), states, math.prod(shape), weights)
    flat = (like.lifted(each.reshape(len(like), -1)) for each in inputs)
    return [like.like(each).reshape(*shape) for each in _scanned(like, Scan(stack, along_time=False), *flat)[1:]]


def _delayed(steps: TracedArray) -> TracedArray:
    return steps.through(Window(2, before=1))[0]


def _along_time(name: str, step: Step, inputs: Sequence[TracedArray], **parameters: float) -> TracedArray:
    size = max(each.shape[1] for each in inputs)
    weights = {symbol: np.full(size, value) for symbol, value in parameters.items()}
    frames = (inputs[0].lifted(np.broadcast_to(each[0], (size,))) for each in inputs)
    scan = Scan(_stack(name, step, len(inputs), 1, size, weights))
    return inputs[0].like(_scanned(inputs[0], scan, *frames)[0])[None]


def _stack(name: str, step: Step, inputs: int, states: int, size: int, weights: Mapping[str, Any]) -> RecurrentStack:
    p = SimpleNamespace(**{symbol: node("parameter", value=symbol) for symbol in weights})
    updates = step(p, *map(input_node, range(inputs)), *map(state, range(states)))
    input_names, state_names = (tuple(f"{x}{n}" for n in range(count)) for x, count in (("x", inputs), ("h", states)))
    arrays = {symbol: np.array(each, np.float32) for symbol, each in weights.items()}
    cell = Equations(name, state_names, tuple(updates), inputs=input_names)
    return RecurrentStack(cell, (arrays,), declared_sizes=((size,) * inputs, size))


def _scanned(like: TracedArray, scan: Scan, *operands: Any) -> list[Any]:
    """A scan is named after its cell and its place, since `load_layers` tells them apart by name."""
    values = list(operands)
    like.builder.name = f"{scan.stack.equations.name}.{values[0].number}"
    results = like.builder.results(scan, *values)
    like.builder.name = ""
    return results
