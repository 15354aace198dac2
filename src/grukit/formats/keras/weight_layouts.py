"""The layers of a Keras file, each with the places of its weights.

There are two layouts. The older (.h5) lists each layer's weights under the layer's name. The newer (.keras and
.weights.h5) names a layer by its class and its order among the layers of that class. Either may lack a configuration.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, takewhile

from grukit.errors import ModelError
from grukit.formats.keras.configuration import CONTAINERS, MODELS, SerialisedLayer, cells_in
from grukit.formats.keras.hdf5 import Hdf5File

_CELL = re.compile(r"(.*?)(?:(?:^|/)(forward|backward)_layer)?(?:^|/)cell/(?:cells/\w+/)?vars/0")
_CREATION_ORDER = ["depthwise_kernel", "pointwise_kernel", "kernel", "recurrent_kernel", "bias", "embeddings", "gamma"]
_CREATION_ORDER += ["beta", "moving_mean", "moving_variance", "mean", "variance", "count", "alpha", "scale"]
_CREATION_ORDER += ["concat_score_weight"]
# The products of a MultiHeadAttention, with their names in the older and in the newer layout.
_PROJECTIONS = {"query": "query_dense", "key": "key_dense", "value": "value_dense", "attention_output": "output_dense"}


@dataclass(eq=False)
class KerasLayer:
    name: str
    serialised: SerialisedLayer | None  # None where the file has weights but no configuration for them
    paths: list[str]  # the places of its weights, as the file lists them
    recurrent: bool = False
    members: list["KerasLayer"] = field(default_factory=list)  # the layers of a model, or of a TimeDistributed

    @property
    def kind(self) -> str | None:
        return self.serialised.kind if self.serialised else None

    @property
    def title(self) -> str:
        return f"the layer {self.kind!r:.80} ({self.name!r:.200})"


def leaves(layer: KerasLayer) -> Iterator[KerasLayer]:
    if layer.kind in CONTAINERS:
        for each in layer.members:
            yield from leaves(each)
    else:
        yield layer


def weights_by_direction(layer: KerasLayer, older_layout: bool) -> list[list[str]]:
    """The paths of a layer's weights in the order in which Keras creates them, with a list for each direction.

    A MultiHeadAttention has a list for each of its products instead, and stacked cells one for each cell.
    The older layout lists trainable weights before frozen ones, so there only the names show which weight is which.
    """
    groups: dict[str, list[str]] = {}
    attention = layer.kind == "MultiHeadAttention"
    for path in layer.paths:
        groups.setdefault(path.rpartition("/")[0] if layer.recurrent or attention else "", []).append(path)
    if cells := cells_in(layer.serialised):
        names = [each.name for each in cells] if older_layout else list(_numbered(cells))
        of_cells = {group.removesuffix("/vars").rpartition("/")[2]: paths for group, paths in groups.items()}
        if len(groups) != len(names) or of_cells.keys() != set(names):
            raise ModelError(f"its weights are not those of the cells {names!r:.200}: save the model as .keras")
        return [_in_creation_order(of_cells[name]) if older_layout else of_cells[name] for name in names]
    if any("/cell/cells/" in f"/{group}" for group in groups):
        raise ModelError("its StackedRNNCells are read only with their configuration: save the model as .keras")
    if not older_layout:
        return list(groups.values())
    order = list(groups)
    if attention:
        by_name = {group.rpartition("/")[2]: group for group in groups}
        if len(groups) != len(_PROJECTIONS) or by_name.keys() != _PROJECTIONS.keys():
            raise ModelError(f"its weights are not those of the products {', '.join(_PROJECTIONS)}")
        order = [by_name[name] for name in _PROJECTIONS]
    elif len(order) > 1:
        first, second = (set(each.split("/")) for each in order[:2])
        forward = [any(part.startswith("forward_") for part in own) for own in (first - second, second - first)]
        if len(order) > 2 or sum(forward) != 1:
            raise ModelError(
                f"it has {len(order)} cells, whose names do not show a forward and a backward layer. "
                "For StackedRNNCells or a Bidirectional, save the model as .keras"
            )
        order = order if forward[0] else order[::-1]
    return [_in_creation_order(groups[group]) for group in order]


def _in_creation_order(paths: list[str]) -> list[str]:
    by_role: dict[str, str] = {}
    for path in paths:
        role = re.sub(r"(_\d+)?(:\d+)?$", "", path.rpartition("/")[2], count=1)  # TensorFlow adds these endings.
        if role not in _CREATION_ORDER or role in by_role:
            raise ModelError(f"its weight {path!r:.200} is not one that a supported layer has")
        by_role[role] = path
    return [by_role[role] for role in _CREATION_ORDER if role in by_role]


def read_older_layout(file: Hdf5File, model: SerialisedLayer | None) -> tuple[KerasLayer | None, list[KerasLayer]]:
    """The model, if the file describes it, and every recurrent layer."""
    root = "model_weights" if "model_weights" in file else ""
    groups = {name: f"{root}/{name}".lstrip("/") for name in file.texts(root, "layer_names")}
    stored = {name: [f"{group}/{each}" for each in file.texts(group, "weight_names")] for name, group in groups.items()}

    def located(serialised: SerialisedLayer, paths: list[str], start: int) -> KerasLayer:
        """A nested model's weights lie in one list. Each path has its layer's name in it, from the index `start` on."""
        layer = KerasLayer(serialised.name, serialised, paths, any("recurrent_kernel" in p[start:] for p in paths))
        for member in serialised.members:
            own = [each for each in paths if _scopes(member) & set(each[start:].split("/")[:-1])]
            everything = member.kind in MODELS or serialised.kind == "TimeDistributed"
            layer.members.append(located(member, paths if everything else own, start))
        return layer

    whole = None
    if model and model.kind in MODELS:
        members = [located(each, stored.get(each.name, []), len(groups.get(each.name, ""))) for each in model.members]
        whole = KerasLayer(model.name, model, [], members=members)
    found = [each for each in leaves(whole) if each.recurrent] if whole else []
    claimed = {path for each in found for path in each.paths}
    for name, paths in stored.items():
        cells = [each.rpartition("/")[0] for each in paths if "recurrent_kernel" in each and each not in claimed]
        owners: dict[str, list[str]] = {}
        for cell in dict.fromkeys(cells):
            owners.setdefault(_owner(cell), []).extend(each for each in paths if each.rpartition("/")[0] == cell)
        for owner, own in owners.items():
            found.append(KerasLayer(name if len(owners) == 1 else owner.rpartition("/")[2], None, own, True))
    return whole, found


def _scopes(layer: SerialisedLayer) -> set[str]:
    """The names under which a layer's weights may lie. Keras 3 omits a Bidirectional's name from some of its paths."""
    match layer.settings:
        case _ if layer.kind == "TimeDistributed":
            return {layer.name}.union(*map(_scopes, layer.members))
        case _ if layer.kind in MODELS:
            return set().union(*map(_scopes, layer.members))
        case {"layer": {"config": {"name": str(forward)}}, "backward_layer": {"config": {"name": str(backward)}}}:
            return {layer.name} | {each for each in (forward, backward) if each.startswith(("forward_", "backward_"))}
    return {layer.name}


def _owner(cell: str) -> str:
    """The path of the layer that a cell belongs to. Both cells of a Bidirectional have the same one."""
    layer = re.sub(r"/\w+_cell(_\d+)?$", "", cell)
    parent, _, name = layer.rpartition("/")
    wrapped = name.startswith(("forward_", "backward_")) or parent.rpartition("/")[2].startswith("bidirectional")
    return parent if wrapped else layer


def read_newer_layout(file: Hdf5File, model: SerialisedLayer | None) -> tuple[KerasLayer | None, list[KerasLayer]]:
    """The model, if the file describes it, and every recurrent layer."""
    cells: dict[str, list[str]] = {}  # the groups that hold variables, by the path of their recurrent layer
    for path in sorted(file.paths, key=lambda each: [part.zfill(9) for part in re.split(r"(\d+)", each)]):
        if match := _CELL.fullmatch(path):
            groups = cells.setdefault(match[1], [])
            groups.insert(0 if match[2] == "forward" else len(groups), path.removesuffix("/vars/0"))

    def variables(*groups: str) -> list[str]:
        return [
            path for group in groups for path in takewhile(file.__contains__, (f"{group}/vars/{n}" for n in count()))
        ]

    met: dict[str, list[KerasLayer]] = {}  # by name

    def located(serialised: SerialisedLayer, path: str) -> KerasLayer:
        """The weights of a layer that several models contain are stored once, where Keras first meets it."""
        if serialised.shared_object_id is not None and path not in file:  # Only the later mentions have this mark.
            same = [each for each in met.get(serialised.name, []) if each.kind == serialised.kind]
            if len(same) == 1:
                return replace(same[0], serialised=serialised)
        parts = [f"{path}/{private}{name}" for name in _PROJECTIONS.values() for private in ("", "_")]
        layer = KerasLayer(serialised.name, serialised, variables(*cells.get(path, (path, *parts))))
        layer.recurrent = cells.pop(path, None) is not None
        named = layer.name != serialised.kind  # Keras 3.11 may leave the name out of a user's layer's configuration.
        if path and named and file.text(f"{path}/vars", "name") not in (None, layer.name):
            raise ModelError(f"its weights at {path!r:.200} are not those of the layer {layer.name!r:.200}")
        older = f"{path}/_layer_checkpoint_dependencies".lstrip("/")  # Keras 2.12 and 2.13 use this name.
        parent = older if older in file else f"{path}/layers".lstrip("/")
        names = _numbered(each for each in serialised.members if not each.kind.startswith("ops."))
        for member in serialised.members:
            if member.kind.startswith("ops."):  # These are not layers, so Keras does not count them.
                layer.members.append(KerasLayer(member.name, member, []))
            elif serialised.kind == "TimeDistributed":
                layer.members.append(located(member, f"{path}/layer"))
            else:
                layer.members.append(located(member, f"{parent}/{next(names)}"))
        met.setdefault(layer.name, []).append(layer)
        return layer

    whole = located(model, "") if model and model.kind in MODELS else None
    found = [each for each in leaves(whole) if each.recurrent] if whole else []
    for path, groups in cells.items():
        name = file.text(f"{path}/vars".lstrip("/"), "name") or re.sub(r"(^|(?<=/))layers/", "", path) or "layer"
        found.append(KerasLayer(name, None, variables(*groups), True))
    return whole, found


def _numbered(layers: Iterable[SerialisedLayer]) -> Iterator[str]:
    """Their names in the newer layout."""
    seen: Counter[str] = Counter()
    for stem in (_snake_case(each.class_name) for each in layers):
        yield stem + f"_{seen[stem]}" * bool(seen[stem])
        seen[stem] += 1


def _snake_case(name: str) -> str:
    """SimpleRNN becomes simple_rnn, and LeakyReLU becomes leaky_re_lu."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()
