"""The layers that a Keras file describes, each with the places of its weights.

There are two layouts. The older (.h5) lists each layer's weights under the layer's name. The newer (.keras and
.weights.h5) names a layer by its class and its order among the layers of that class. Either may lack a configuration.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from grukit.formats.keras.hdf5 import Hdf5File

MODELS = ("Sequential", "Functional", "Model")
RECURRENT = ("GRU", "LSTM", "SimpleRNN")
_CELL = re.compile(r"(.*?)(?:(?:^|/)(forward|backward)_layer)?(?:^|/)cell/(?:cells/\w+/)?vars/1")


@dataclass
class Entry:
    name: str
    kind: str | None  # the class; None where the file has no configuration for it
    config: dict[str, Any]
    weights: list[str]  # in Keras's order: a Bidirectional's forward layer comes first
    recurrent: bool = False
    inner: list["Entry"] = field(default_factory=list)  # of a model
    calls: list[Any] = field(default_factory=list)  # in a functional model: what the layer is called on


def kind_of(described: dict[str, Any]) -> str:
    """The class of a serialised layer. A user's own gets its module, so that it never passes for one of Keras's."""
    module, name = described.get("module") or "keras", described["class_name"]
    own = module.partition(".")[0] in ("keras", "tf_keras") and described.get("registered_name") in (None, name)
    return name if own else f"{module}.{name}"


def leaves(entry: Entry) -> Iterator[Entry]:
    if entry.kind in MODELS:
        for each in entry.inner:
            yield from leaves(each)
    else:
        yield entry


def _entry(described: dict[str, Any], weights: list[str]) -> Entry:
    config, kind = described["config"], kind_of(described)
    name = config.get("name", kind) if isinstance(config, dict) else kind
    return Entry(name, kind, config, weights, calls=described.get("inbound_nodes", []))


def _members(described: dict[str, Any]) -> list[dict[str, Any]]:
    config = described["config"]
    return config if isinstance(config, list) else config["layers"]  # a Sequential of Keras 2.0 to 2.2 is a list


def by_name(file: Hdf5File, model: dict[str, Any] | None) -> tuple[Entry | None, list[Entry]]:
    """The older layout: the model, if it is described, and every recurrent layer."""
    root = "model_weights" if "model_weights" in file else ""
    groups = {name: f"{root}/{name}".lstrip("/") for name in file.texts(root, "layer_names")}
    stored = {name: [f"{group}/{each}" for each in file.texts(group, "weight_names")] for name, group in groups.items()}

    def described(layer: dict[str, Any], weights: list[str] | None, start: int) -> Entry:
        """A nested model's weights lie in one list, each with its layer's name in its path after `start`."""
        entry = _entry(layer, weights or [])
        entry.recurrent = any("recurrent_kernel" in each[start:] for each in entry.weights)
        for member in _members(layer) if entry.kind in MODELS else ():
            name = member["config"].get("name")
            if weights is None:
                entry.inner.append(described(member, stored.get(name, []), len(groups.get(name, ""))))
            else:
                own = [each for each in weights if name in each[start:].split("/")[:-1]]
                entry.inner.append(described(member, weights if kind_of(member) in MODELS else own, start))
        return entry

    whole = described(model, None, 0) if model and kind_of(model) in MODELS else None
    found = [each for each in leaves(whole) if each.recurrent] if whole else []
    claimed = {path for each in found for path in each.weights}
    for name, paths in stored.items():
        cells = [each.rpartition("/")[0] for each in paths if "recurrent_kernel" in each and each not in claimed]
        layers: dict[str, list[str]] = {}
        for cell in cells:
            layer = re.sub(r"(/(for|back)ward_[^/]*)?(/\w+_cell(_\d+)?)?$", "", cell, count=1)
            layers.setdefault(layer, []).extend(each for each in paths if each.rpartition("/")[0] == cell)
        for layer, weights in layers.items():
            found.append(Entry(name if len(layers) == 1 else layer.rpartition("/")[2], None, {}, weights, True))
    return whole, found


def by_class(file: Hdf5File, model: dict[str, Any] | None) -> tuple[Entry | None, list[Entry]]:
    """The newer layout: the model, if it is described, and every recurrent layer."""
    cells: dict[str, list[str]] = {}  # the groups that hold variables, by the path of their recurrent layer
    for path in sorted(file.paths, key=lambda each: [part.zfill(9) for part in re.split(r"(\d+)", each)]):
        if match := _CELL.fullmatch(path):
            groups = cells.setdefault(match[1], [])
            groups.insert(0 if match[2] == "forward" else len(groups), path.removesuffix("/vars/1"))

    def variables(*groups: str) -> list[str]:
        return [path for group in groups for index in range(8) if (path := f"{group}/vars/{index}") in file]

    def described(layer: dict[str, Any], path: str) -> Entry:
        entry = _entry(layer, variables(*cells.get(path, (path, f"{path}/layer"))))
        entry.recurrent = cells.pop(path, None) is not None
        if path and file.text(f"{path}/vars", "name") not in (None, entry.name):
            raise ValueError(f"its weights at {path} are not those of the layer {entry.name!r:.200}")
        seen: Counter[str] = Counter()
        older = f"{path}/_layer_checkpoint_dependencies".lstrip("/")  # Keras 2.12 and 2.13
        parent = older if older in file else f"{path}/layers".lstrip("/")
        for member in _members(layer) if entry.kind in MODELS else ():
            stem = _snake_case(member["class_name"])
            entry.inner.append(described(member, f"{parent}/{stem}" + f"_{seen[stem]}" * bool(seen[stem])))
            seen[stem] += 1
        return entry

    whole = described(model, "") if model and kind_of(model) in MODELS else None
    found = [each for each in leaves(whole) if each.recurrent] if whole else []
    for path, groups in cells.items():
        name = file.text(f"{path}/vars".lstrip("/"), "name") or re.sub(r"(^|(?<=/))layers/", "", path) or "layer"
        stacked = any("/cells/" in each for each in groups)
        found.append(Entry(name, "StackedRNNCells" if stacked else None, {}, variables(*groups), True))
    return whole, found


def _snake_case(name: str) -> str:
    """SimpleRNN is simple_rnn, and LeakyReLU is leaky_re_lu."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()
