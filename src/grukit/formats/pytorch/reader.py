"""The recurrent modules among the keys of state dicts."""

from collections.abc import Callable, Container, Iterable, Mapping
from types import ModuleType
from typing import NamedTuple

import numpy as np

from grukit.formats.pytorch import layers, speechbrain
from grukit.formats.source import Found, Hints, NoChainError, Source, blaming, unique


class _Module(NamedTuple):
    group: str
    prefix: str
    family: ModuleType  # layers or speechbrain


class StateDicts(Source):
    """`groups` has the keys of each dict of tensors in the file, by its path. `array` reads one key of one of them."""

    def __init__(
        self,
        format: str,
        groups: Mapping[str, Iterable[str]],
        array: Callable[[str, str], np.ndarray],
        unlike_torch: Container[tuple[str, str]] = (),
    ) -> None:
        self.format, self._array, self._unlike_torch = format, array, unlike_torch
        self._keys: dict[_Module, list[str]] = {}
        self._others: dict[str, list[str]] = {}
        for group, keys in groups.items():
            present = dict.fromkeys(keys)
            for key in present:
                if match := layers.KEY.fullmatch(key):
                    module = _Module(group, match["module"], layers)
                elif (match := speechbrain.KEY.fullmatch(key)) and match["module"] + speechbrain.MARK in present:
                    module = _Module(group, match["module"], speechbrain)
                else:
                    self._others.setdefault(group, []).append(key)
                    continue
                self._keys.setdefault(module, []).append(match["own"])
        several = len({each.group for each in self._keys}) > 1  # such as a model and its moving average
        paths = [(each.group * several + each.prefix or each.group).removesuffix(".") for each in self._keys]
        self.names = unique([path or "rnn" for path in paths])
        self._modules = dict(zip(self.names, self._keys, strict=True))
        notes = {
            layers: "gate order r, z, n (LSTM: i, f, g, o); two biases; time first unless batch_first is given",
            speechbrain: "SpeechBrain: the candidate, then the gate; directions share their weights",
        }
        self.conventions = ". ".join(dict.fromkeys(notes[each.family] for each in self._keys))

    def layer(self, name: str, hints: Hints) -> Found:
        module = self._modules[name]
        if (module.group, module.prefix) in self._unlike_torch:
            raise ValueError(layers.OWN_LAYER)
        keys = [key for key in self._keys[module] if not key.endswith(speechbrain.UNUSED)]
        return module.family.read({key: self._array(module.group, module.prefix + key) for key in keys}, hints)

    def whole(self, hints: Hints) -> Found:
        """A state dict does not say what lies between its modules, so only one that stands alone is a whole model."""
        if not self.names:
            raise NoChainError("it is not a file that grukit.save wrote")
        first, *rest = self.names
        if others := self._others.get(self._modules[first].group, []) + rest:
            raise NoChainError(
                f"it holds {others[0]!r:.200} beside {first!r:.200}, and a state dict does not say how its modules are "
                "connected, so it is not known to be a plain chain"
            )
        with blaming(f"layer {first!r:.200}"):
            return self.layer(first, hints)
