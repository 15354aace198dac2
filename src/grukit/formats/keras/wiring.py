"""Checking that the layers of a Keras model are connected as a plain chain."""

from collections.abc import Iterator
from typing import Any

from grukit.formats.common.file_errors import NoChainError
from grukit.formats.keras.configuration import MODELS
from grukit.formats.keras.weight_layouts import KerasLayer


def titled(layer: KerasLayer) -> str:
    return f"the layer {layer.kind!r:.80} ({layer.name!r:.200})"


def in_chain_order(model: KerasLayer) -> Iterator[KerasLayer]:
    """Yield the layers in order. Each must take the output of the one before it, and at most a state besides."""
    assert model.serialised
    members = [each for each in model.members if each.kind != "InputLayer"]
    functional = model.kind != "Sequential"
    inputs = {(each.name, 0) for each in model.members if each.kind == "InputLayer"}
    previous = None
    for layer in members:
        if functional:
            calls = _calls(layer)
            first, *states = _tensors(calls) or [("", -1)]
            follows = first == previous if previous else first in inputs
            inputs.discard(first)
            fed = layer.recurrent and inputs.issuperset(states) and len(calls) == 1
            if not follows or (states and not fed) or any(map(_has_options, calls)):
                raise NoChainError(
                    f"{titled(layer)} does not fit a plain chain of layers: it takes something other than just the "
                    "output of the layer before it"
                )
        yield from in_chain_order(layer) if layer.kind in MODELS else [layer]
        previous = (layer.name, 0)
    if functional:
        recurrent = {each.name for each in members if each.recurrent}
        outputs = _tensors(model.serialised.settings.get("output_layers"))
        if [(name, index) for name, index in outputs if not (name in recurrent and index)] != [previous]:
            raise NoChainError("a plain chain returns just its last layer's output and its states, and this does not")


def sequence_input(model: KerasLayer) -> KerasLayer | None:
    """The InputLayer of a chain's sequence, if the file has one."""
    first = next(each for each in model.members if each.kind != "InputLayer")
    names = [name for name, _ in _tensors(_calls(first))[:1]] or [each.name for each in model.members]
    return next((each for each in model.members if each.kind == "InputLayer" and each.name in names), None)


def _calls(layer: KerasLayer) -> list[Any]:
    return layer.serialised.inbound_nodes if layer.serialised else []


def _tensors(value: Any) -> list[tuple[str, int]]:
    """The layer's name and the output's index of each tensor, at any depth. Keras 2 and 3 nest them differently."""
    match value:
        case [str(name), int(), int(index), *rest]:
            return [(name, index), *_tensors(rest)]
        case {"keras_history": history}:
            return _tensors(history)
        case list() | dict():
            return [
                found for each in (value.values() if isinstance(value, dict) else value) for found in _tensors(each)
            ]
    return []


def _has_options(call: Any) -> bool:
    """Whether a call has an argument that is neither its input nor a state, such as training=True or a mask."""
    match call:
        case {"args": list(arguments), "kwargs": dict(options)}:  # Keras 3
            if len(arguments) > 2 or any(each is not None and not _tensors(each) for each in arguments):
                return True
        case [[_, _, _, dict(options)], *_]:  # Keras 2
            pass
        case _:
            return not isinstance(call, list)
    # Keras 3 records the mask that it passes along by itself, which is None unless a layer makes one.
    return any(value not in (None, False) for key, value in options.items() if key != "initial_state")
