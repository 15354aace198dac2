"""The layers of a .keras, .h5 or .weights.h5 file."""

import json
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from grukit.formats.keras import entries, layers, running
from grukit.formats.keras.entries import MODELS, Entry
from grukit.formats.keras.hdf5 import Hdf5File
from grukit.formats.keras.layers import Stored
from grukit.formats.source import Found, Hints, NoChainError, Original, Source, blaming, unique
from grukit.graph import Layer, LayerNorm, Network

MAX_CONFIG_BYTES = 2**26


class KerasFile(Source):
    conventions = "gate order z, r, h (LSTM: i, f, c, o); kernels transposed; one bias, or two where the reset is after"

    def __init__(self, path: Path, archive: zipfile.ZipFile | None = None) -> None:
        if archive:
            if max(archive.getinfo(each).file_size for each in ("config.json", "metadata.json")) > MAX_CONFIG_BYTES:
                raise ValueError(f"its configuration takes more than {MAX_CONFIG_BYTES // 2**20} MiB")
            self._file = Hdf5File(archive.read("model.weights.h5"))
            config: Any = archive.read("config.json")
            version = json.loads(archive.read("metadata.json"))["keras_version"]
        else:
            self._file = Hdf5File(path)
            config, version = (self._file.text("", name) for name in ("model_config", "keras_version"))
        self._version = tuple(map(int, re.findall(r"\d+", version or "")[:2]))
        self.format = f"Keras {version!s:.20}" if version else "Keras"
        self.format += "" if config else ", weights only"
        if self._version and self._version < (2,):
            raise ValueError(f"it is from Keras {version!s:.20}: open it in Keras 2 and save it again")
        older = "model_weights" in self._file or self._file.texts("", "layer_names")
        self._model, found = (entries.by_name if older else entries.by_class)(self._file, config and json.loads(config))
        self.names = unique([str(each.name) for each in found])
        self._entries = dict(zip(self.names, found, strict=True))

    def layer(self, name: str, hints: Hints) -> Found:
        stored = self._stored(self._entries[name], hints)
        counts = _counted(stored)
        return _found([stored], list(counts), counts, _batch_first(stored))

    def whole(self, hints: Hints) -> Found:
        if self._model is None:
            if len(self.names) == 1 and self._is_alone(self._entries[self.names[0]]):
                with blaming(f"layer {self.names[0]!r:.200}"):
                    return self.layer(self.names[0], hints)
            raise NoChainError("it does not say how its layers are connected, so it is not known to be a plain chain")
        chain: list[Layer] = []
        counts: dict[Layer, int] = {}
        read, layouts = [], set()
        for entry in _chain(self._model):
            with blaming(f"{_titled(entry)} does not fit a plain chain of layers", NoChainError):
                read.append(stored := self._stored(entry, hints))
                if not entry.recurrent:
                    chain += layers.framewise(stored.unwrapped())
                    continue
                counts |= (parts := _counted(stored))
                chain += parts
                layouts.add(_batch_first(stored))
                if not all(each.config.get("return_sequences") for each in stored.directions()):
                    raise ValueError("return_sequences=False keeps the last step only, and a model returns every step")
                if len(layouts) > 1:
                    raise ValueError("its time_major differs from that of the layers before it")
        return _found(read, _sized(chain), counts, False not in layouts)

    def _is_alone(self, entry: Entry) -> bool:
        """Whether a file of weights holds no other layer. One without weights leaves an empty group."""
        tops = {re.sub(r"^((?:layers/|model_weights/)?[^/]+).*", r"\1", each) for each in self._file.paths}
        idle = re.compile(r"layers|vars|optimizer.*|(.*/)?(input_(layer|\d).*|dropout.*|(top_level_)?model_weights)")
        return all(idle.fullmatch(each) or entry.weights[0].startswith(f"{each}/") for each in tops)

    def _stored(self, entry: Entry, hints: Hints) -> Stored:
        arrays = [self._file.array(path) for path in entry.weights]
        if entry.kind is not None:
            return Stored(entry.kind, entry.config, arrays, self._version[0])
        # Only weights: their shapes show the cell, and the caller knows the rest.
        two_ways = len(arrays) > 3
        shape, bias = arrays[1].shape, arrays[2] if len(arrays) % 3 == 0 else None
        kind = next((kind for kind, gates in layers.GATES.items() if shape[1:] == (len(gates) * shape[0],)), None)
        if kind is None:
            raise ValueError(f"its recurrent kernel of the shape {shape} is that of no GRU, LSTM or SimpleRNN")
        open_choices: dict[str, Any] = {"activation": "tanh"}
        if kind != "SimpleRNN":
            open_choices["gate_activation"] = "hard_sigmoid" if () < self._version < (2, 3) else "sigmoid"
        if kind == "GRU" and bias is None:
            open_choices["reset_after"] = not () < self._version < (2, 4)
        open_choices |= {"merge_mode": "concat"} if two_ways else {"go_backwards": False}
        config = dict(zip(open_choices, hints.ask(**open_choices), strict=True))
        config |= {"units": shape[0], "use_bias": bias is not None}
        if kind != "SimpleRNN":
            config["recurrent_activation"] = config.pop("gate_activation")
        if kind == "GRU" and bias is not None:
            config["reset_after"] = bias.ndim == 2
        version = self._version[0] if self._version else 3
        if not self._version and "hard_sigmoid" in config.values():
            (version,) = hints.ask(keras_version=3)
        if not two_ways:
            return Stored(kind, config, arrays, version)
        wrapper = {"merge_mode": config.pop("merge_mode"), "layer": {"class_name": kind, "config": config}}
        return Stored("Bidirectional", wrapper, arrays, version)


def _batch_first(stored: Stored) -> bool:
    return not stored.directions()[0].config.get("time_major")


def _found(read: list[Stored], chain: list[Layer], counts: dict[Layer, int], batch_first: bool) -> Found:
    def run(x: Any) -> Any:
        return running.run(read, x) if batch_first else running.run(read, x.swapaxes(0, 1)).swapaxes(0, 1)

    return Found(Network(tuple(chain), batch_first), Original("Keras", run), counts)


def _counted(stored: Stored) -> dict[Layer, int]:
    """A recurrent layer's parts, with Keras's count of parameters: it has one bias where a cell here has two."""
    layer, *merging = layers.recurrent(stored)
    return {layer: sum(each.size for each in stored.arrays)} | dict.fromkeys(merging, 0)


def _sized(chain: list[Layer]) -> list[Layer]:
    """A layer norm without weights has the size of its neighbours."""
    bare = [isinstance(each, LayerNorm) and each.gain is None for each in chain]
    sizes = iter(Network(tuple(each for each, skip in zip(chain, bare, strict=True) if not skip)).sizes)
    size, sized = next(sizes), []
    for each, skip in zip(chain, bare, strict=True):
        sized.append(replace(each, size=size) if skip and isinstance(each, LayerNorm) else each)
        size = size if skip else next(sizes)
    return sized


def _titled(entry: Entry) -> str:
    return f"the layer {entry.kind!r:.80} ({entry.name!r:.200})"


def _chain(model: Entry) -> Iterator[Entry]:
    """The layers in order, for as long as each takes the output of the one before, and at most a state besides."""
    members = [each for each in model.inner if each.kind != "InputLayer"]
    wired = model.kind != "Sequential"
    inputs = {(each.name, 0) for each in model.inner if each.kind == "InputLayer"}
    previous = None
    for entry in members:
        if wired:
            first, *states = [(name, index) for name, _, index in _tensors(entry.calls)]
            follows = first == previous if previous else first in inputs
            inputs.discard(first)
            fed = entry.recurrent and inputs.issuperset(states) and len(entry.calls) == 1
            if not follows or (states and not fed) or _has_options(entry.calls):
                raise NoChainError(
                    f"{_titled(entry)} does not fit a plain chain of layers: it takes more than the output of the "
                    "layer before it, or something else"
                )
        yield from _chain(entry) if entry.kind in MODELS else [entry]
        previous = (entry.name, 0)
    if wired:
        recurrent = {each.name for each in members if each.recurrent}
        outputs = [(name, index) for name, _, index in _tensors(model.config["output_layers"])]
        if [each for each in outputs if not (each[0] in recurrent and each[1])] != [previous]:
            raise NoChainError("it returns more or less than the last layer's output and states, as a plain chain does")


def _tensors(value: Any) -> Iterator[list[Any]]:
    """Each [layer, call, output] at any depth: Keras 2 and 3 nest them differently."""
    match value:
        case [str(), int(), int(), *rest]:
            yield value[:3]
            yield from _tensors(rest)
        case {"keras_history": history}:
            yield history
        case list() | dict():
            for each in value.values() if isinstance(value, dict) else value:
                yield from _tensors(each)


def _has_options(calls: list[Any]) -> bool:
    """Whether a call has an argument such as training=True."""
    options = [call["kwargs"] if isinstance(call, dict) else (call[0][3:] or [{}])[0] for call in calls]
    return any(value not in (None, False) for each in options for key, value in each.items() if key != "initial_state")
