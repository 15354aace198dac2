"""The recurrent modules among the keys of state dicts."""

from collections.abc import Callable, Container, Iterable, Mapping
from types import ModuleType
from typing import NamedTuple

import numpy as np

from grukit.errors import ModelError
from grukit.formats.common.file_errors import NoChainError, errors_in
from grukit.formats.common.model_reader import ImportedModel, ModelReader, unique
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.pytorch import speechbrain, torch_modules
from grukit.graph.torch_keys import OPTIONS_PREFIX


class _Module(NamedTuple):
    group: str
    prefix: str
    family: ModuleType  # torch_modules or speechbrain


class StateDictReader(ModelReader):
    """`groups` holds the keys of each dict of tensors in the file, by the dict's path. `array` reads one tensor.

    `unlike_torch` holds the path and the key prefix of each module that the metadata marks as one of grukit's.
    """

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
        self._options: dict[tuple[str, str], str] = {}  # the options in the key that marks a layer as grukit's
        for group, keys in groups.items():
            present = dict.fromkeys(keys)
            for key in present:
                if (name := key.rpartition(".")[2]).startswith(OPTIONS_PREFIX):
                    self._options[group, key.removesuffix(name)] = name.removeprefix(OPTIONS_PREFIX).removesuffix(")")
                    continue
                if match := torch_modules.KEY.fullmatch(key):
                    module = _Module(group, match["module"], torch_modules)
                elif (match := speechbrain.KEY.fullmatch(key)) and match["module"] + speechbrain.MARK in present:
                    module = _Module(group, match["module"], speechbrain)
                else:
                    self._others.setdefault(group, []).append(key)
                    continue
                self._keys.setdefault(module, []).append(match["own"])
        several = len({each.group for each in self._keys}) > 1  # A file may hold a model and its moving average.
        paths = [(each.group * several + each.prefix or each.group).removesuffix(".") for each in self._keys]
        self.names = unique([path or "rnn" for path in paths])
        self._modules = dict(zip(self.names, self._keys, strict=True))
        notes = {
            torch_modules: "gate order r, z, n (LSTM: i, f, g, o); two biases; time first unless batch_first is given",
            speechbrain: "SpeechBrain: the candidate, then the gate; directions share their weights",
        }
        self.conventions = ". ".join(dict.fromkeys(notes[each.family] for each in self._keys))

    def layer(self, name: str, unrecorded: UnrecordedSettings) -> ImportedModel:
        module = self._modules[name]
        if (options := self._options.get((module.group, module.prefix))) is not None:
            raise ModelError(f"it was made with {options:.200}, so {torch_modules.OWN_LAYER}")
        if (module.group, module.prefix) in self._unlike_torch:
            raise ModelError(torch_modules.OWN_LAYER)
        keys = [key for key in self._keys[module] if not key.endswith(speechbrain.UNUSED)]
        return module.family.read({key: self._array(module.group, module.prefix + key) for key in keys}, unrecorded)

    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        """A state dict does not say what lies between its modules, so only one that stands alone is a whole model."""
        if not self.names:
            raise NoChainError("it is not a file that grukit.save wrote")
        first, *rest = self.names
        # Another dict with weights in it is another module. The tensors of an optimiser have other names.
        others = [
            key if group == self._modules[first].group else group + key
            for group, keys in self._others.items()
            for key in keys
            if group == self._modules[first].group or key.endswith(("weight", "bias"))
        ]
        if others := others + rest:
            raise NoChainError(
                f"it holds {others[0]!r:.200} beside {first!r:.200}, and a state dict does not say how its modules are "
                "connected. Load it into its module, and pass that to grukit.save with an example input"
            )
        with errors_in(f"layer {first!r:.200}"):
            return self.layer(first, unrecorded)
