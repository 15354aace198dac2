"""How the layers of a Keras model are connected. Keras 2 and 3 write the calls down differently."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from grukit.errors import ModelError
from grukit.formats.keras.configuration import MODELS
from grukit.formats.keras.weight_layouts import KerasLayer

_Key = tuple[str, int]  # of a call: the name of its layer, and its index among that layer's calls


class Source(NamedTuple):
    """Where a tensor comes from."""

    layer: str
    call: int
    output: int


class LayerCall(NamedTuple):
    layer: KerasLayer
    arguments: list[Any]  # These and the options hold sources and plain values, at any depth.
    options: dict[str, Any]


class Wiring(NamedTuple):
    inputs: dict[str, Source]  # by the model's names for them, in Keras's order
    calls: dict[_Key, LayerCall]  # Each comes after those that it needs.
    outputs: dict[str, Source]

    def run(self, inputs: list[Any], apply: Callable[[KerasLayer, list[Any], dict[str, Any]], list[Any]]) -> list[Any]:
        """The outputs for some kind of tensor. `apply` calls one layer, and returns its outputs in a flat list."""
        if len(inputs) != len(self.inputs):
            raise ModelError(f"it takes {len(self.inputs)} input(s), but is given {len(inputs)}")
        known = dict(zip(self.inputs.values(), inputs, strict=True))

        def find(source: Source) -> Any:
            if source not in known:
                raise ModelError(f"no earlier layer gives the output {source.output} of {source.layer!r:.200}")
            return known[source]

        def filled(value: Any) -> Any:
            return mapped(lambda each: find(each) if isinstance(each, Source) else each, value)

        for key, (layer, arguments, options) in self.calls.items():
            results = apply(layer, filled(arguments), filled(options))
            known |= {Source(*key, index): each for index, each in enumerate(results)}
        return filled(list(self.outputs.values()))

    def in_order(self, given: Any) -> list[Any]:
        """The tensors of a model's argument, in the order of its inputs."""
        by_name = isinstance(given, dict) and given.keys() == self.inputs.keys()
        return [given[name] for name in self.inputs] if by_name else list(flattened(given))

    def without_states(self) -> "Wiring":
        """The model as if its recurrent layers kept their states to themselves, and took or returned none."""
        uses = Counter(each for call in self.calls.values() for each in _sources(call))
        free = {each for each in self.inputs.values() if uses[each] == 1}
        calls, fed = dict(self.calls), set()
        for key, call in self.calls.items():
            sources = _sources(call._replace(options={"": call.options.get("initial_state")}))
            if call.layer.recurrent and sources[1:] and free.issuperset(sources[1:]):
                fed.update(sources[1:])
                calls[key] = LayerCall(call.layer, sources[:1], call.options | {"initial_state": None})
        recurrent = {key for key, call in calls.items() if call.layer.recurrent}
        return Wiring(
            {name: each for name, each in self.inputs.items() if each not in fed},
            calls,
            {name: each for name, each in self.outputs.items() if not (each[:2] in recurrent and each.output)},
        )


def flattened(value: Any) -> Iterator[Any]:
    """The leaves of lists and dicts, in Keras's order."""
    if isinstance(value, dict | list):
        for each in [value[key] for key in sorted(value)] if isinstance(value, dict) else value:
            yield from flattened(each)
    else:
        yield value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Lists and dicts, with a function applied to their leaves."""
    if isinstance(value, dict):
        return {key: mapped(function, each) for key, each in value.items()}
    return [mapped(function, each) for each in value] if isinstance(value, list) else function(value)


def wiring_of(model: KerasLayer, major_version: int) -> Wiring:
    assert model.serialised
    if model.kind == "Sequential":
        return _in_a_row(model)
    calls = {
        (layer.name, index): _call(layer, node)
        for layer in model.members
        if layer.serialised
        for index, node in enumerate(layer.serialised.inbound_nodes)
    }
    inputs, outputs = (_named(model.serialised.settings.get(key), key) for key in ("input_layers", "output_layers"))
    # A nested model may count its own construction as its first call. Keras 3 does so only in the list of outputs.
    nested = {layer.name: layer.kind for layer in model.members if layer.kind in MODELS}
    if major_version < 3:
        used = [*outputs.values(), *(each for call in calls.values() for each in _sources(call))]
        first = {each.layer: each.call for each in sorted(used, reverse=True) if each.layer in nested}
        calls = {(name, index + first.get(name, 0)): call for (name, index), call in calls.items()}
    else:
        for name, each in outputs.items():
            if nested.get(each.layer, "Sequential") != "Sequential":
                outputs[name] = each._replace(call=max(0, each.call - 1))
    return Wiring(inputs, _in_keras_order(calls, list(outputs.values())), outputs)


def _in_keras_order(calls: dict[_Key, LayerCall], outputs: list[Source]) -> dict[_Key, LayerCall]:
    """Keras runs the calls that are furthest from the outputs first. The order matters to some masks."""
    needs = {key: [each[:2] for each in _sources(call) if each[:2] in calls] for key, call in calls.items()}
    finished, seen = [], set()
    pending = [(each[:2], False) for each in reversed(outputs) if each[:2] in calls]
    while pending:
        key, visited = pending.pop()
        if visited:
            finished.append(key)
        elif key not in seen:
            seen.add(key)
            pending += [(key, True), *((each, False) for each in reversed(needs[key]))]
    depths: dict[_Key, int] = {}
    layer_depths: dict[str, int] = {}
    for key in reversed(finished):
        depths[key] = layer_depths[key[0]] = max(depths.get(key, 0), layer_depths.get(key[0], 0))
        for each in needs[key]:
            depths[each] = max(depths.get(each, 0), depths[key] + 1)
    return {key: calls[key] for key in sorted(depths, key=lambda key: -depths[key])}


def _in_a_row(model: KerasLayer) -> Wiring:
    name = next((each.name for each in model.members[:1] if each.kind == "InputLayer"), "input")
    start = previous = Source(name, 0, 0)
    calls = {}
    for index, layer in enumerate(model.members, 1):
        calls[layer.name, index] = LayerCall(layer, [previous], {})
        previous = Source(layer.name, index, 0)
    return Wiring({name: start}, calls, {previous.layer: previous})


def _sources(call: LayerCall) -> list[Source]:
    return [each for each in flattened([call.arguments, call.options]) if isinstance(each, Source)]


def _named(listed: Any, what: str) -> dict[str, Source]:
    """A model's inputs or outputs, under their keys if they form a dict, or else under the names of their layers."""
    parsed = _parsed(listed)
    sources = list(flattened(parsed))
    if not sources or not all(isinstance(each, Source) for each in sources):
        raise ModelError(f"its {what} {listed!r:.80} do not name tensors: save a Sequential or functional model")
    keyed = isinstance(parsed, dict) and all(isinstance(each, Source) for each in parsed.values())
    named: dict[str, Source] = {}
    repeats: Counter[str] = Counter()
    for stem, source in zip(sorted(parsed) if keyed else [each.layer for each in sources], sources, strict=True):
        name = stem
        while name in named:
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem]}"
        named[name] = source
    return named


def _call(layer: KerasLayer, node: Any) -> LayerCall:
    match node:
        case {"args": list(arguments), "kwargs": dict(options)}:  # Keras 3
            return LayerCall(layer, [_parsed(each) for each in arguments], _parsed(options))
    # Keras 2 writes the first argument, and repeats all others by name as the fourth item of each tensor in it.
    options = {}

    def first(value: Any) -> Any:
        match value:
            case [str(name), int(call), index, *rest]:
                options.update(rest[0] if rest and isinstance(rest[0], dict) else {})
                return index if name == "_CONSTANT_VALUE" else _parsed([name, call, index])
            case dict():
                return {key: first(each) for key, each in value.items()}
        return [first(each) for each in value] if isinstance(value, list) else value

    argument = first(node)
    return LayerCall(
        layer, [argument[0] if isinstance(argument, list) and len(argument) == 1 else argument], _parsed(options)
    )


def _parsed(value: Any) -> Any:
    match value:
        case [str(name), int(call), int(index)] | {"config": {"keras_history": [str(name), int(call), int(index)]}}:
            return Source(name, call, index)
        case {"class_name": "__slice__", "config": dict(bounds)} | ({"start": _, "stop": _, "step": _} as bounds):
            return slice(*(bounds.get(key) for key in ("start", "stop", "step")))
        case {"class_name": "__ellipsis__"}:
            return ...
        case dict():
            return {key: _parsed(each) for key, each in value.items()}
    return [_parsed(each) for each in value] if isinstance(value, list) else value
