"""The reader of .keras, .h5 and .weights.h5 files."""

import io
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from grukit.equations.nodes import ordered
from grukit.errors import ArgumentError, ModelError
from grukit.formats.common.declarations import parse_json, validated
from grukit.formats.common.file_errors import NoChainError, errors_in
from grukit.formats.common.model_reader import Arrays, CannotRunError, ImportedModel, ModelReader, Reference, unique
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.keras import configuration, keras_reference, weight_layouts, weights_only
from grukit.formats.keras.configuration import ConfiguredLayer, SerialisedLayer
from grukit.formats.keras.hdf5 import Hdf5File
from grukit.formats.keras.stored_layer import StoredLayer
from grukit.formats.keras.translation import whole_model
from grukit.formats.keras.translation.functions import function_name
from grukit.formats.keras.translation.recurrent import stacks_of
from grukit.formats.keras.weight_layouts import KerasLayer
from grukit.formats.keras.wiring import wiring_of
from grukit.graph import Graph, Layer, Operation, Pointwise
from grukit.graph.keras_keys import OWN_CELL

MAX_NAMED_REFUSALS = 20
MAX_CONFIG_BYTES = 2**26
_MEMBERS = ("config.json", "metadata.json", "model.weights.h5")  # the files in a .keras archive


class _ArchiveMetadata(msgspec.Struct):
    keras_version: str


class KerasReader(ModelReader):
    """`archive` holds the content of each file in a .keras archive. It is None for a plain HDF5 file."""

    conventions = "gate order z, r, h (LSTM: i, f, c, o); kernels transposed; one bias, or two where the reset is after"

    def __init__(self, path: Path, closing: ExitStack, archive: dict[str, bytes] | None = None) -> None:
        self._path, self._suffix = path, ".keras" if archive else ".h5"
        self._other_members = [name for name in archive or () if name not in _MEMBERS]
        config: str | bytes | None
        self._version: str | None
        if archive:
            if missing := [name for name in _MEMBERS if name not in archive]:
                raise ModelError(f"it lacks {missing[0]}: save it again as one .keras file, with h5py installed")
            config, metadata, weights = (archive[name] for name in _MEMBERS)
            if max(len(config), len(metadata)) > MAX_CONFIG_BYTES:
                raise ModelError(f"its configuration takes more than {MAX_CONFIG_BYTES // 2**20} MiB")
            self._file = Hdf5File(io.BytesIO(weights), closing)
            about = validated(parse_json(metadata, "its metadata"), _ArchiveMetadata, "its metadata")
            self._version = about.keras_version
        else:
            self._file = Hdf5File(closing.enter_context(path.open("rb")), closing)
            config, self._version = (self._file.text("", name) for name in ("model_config", "keras_version"))
        self._numbers = weights_only.version_numbers(self._version)
        self.format = f"Keras {self._version:.20}" if self._version else "Keras"
        if () < self._numbers < (2,):
            raise ModelError(f"it is from {self.format}: open it in Keras 2 and save it again")
        self.format += "" if config else ", weights only"
        data = parse_json(config, "its configuration") if config else None
        if isinstance(data, dict):
            data.pop("compile_config", None)  # Keras drops it unread too, because the check loads with compile=False.
        self._objects = configuration.all_objects(data)
        data = configuration.with_plain_lists(data)
        model = validated(data, SerialisedLayer, "its configuration") if config else None
        self._older_layout = bool("model_weights" in self._file or self._file.texts("", "layer_names"))
        read_layout = weight_layouts.read_older_layout if self._older_layout else weight_layouts.read_newer_layout
        self._model, recurrent = read_layout(self._file, model)
        self.names = unique([each.name for each in recurrent])
        self._layers = dict(zip(self.names, recurrent, strict=True))

    def layer(self, name: str, unrecorded: UnrecordedSettings) -> ImportedModel:
        stored = self._stored(self._layers[name], unrecorded)
        for each in stored.directions:
            if each.kind not in configuration.RECURRENT:
                raise ModelError(f"its weights are not those of the class {stored.kind}")
            each.config.return_sequences, each.config.return_state = True, False
        graph = whole_model.translate_recurrent_layer(stored, name)
        place = _place(self._model, self._layers[name]) if self._model else None
        run_file = partial(keras_reference.run_layer_of_file, self._path, self._suffix, place) if place else None
        references = self._references(graph, run_file, partial(keras_reference.run_rebuilt_layer, stored))
        return ImportedModel(graph, references, _counted(stored))

    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        if (model := self._model) is None:
            if len(self.names) == 1 and self._is_alone(self._layers[self.names[0]]):
                with errors_in(f"layer {self.names[0]!r:.200}"):
                    return self.layer(self.names[0], unrecorded)
            raise NoChainError(
                "it does not say how its layers are connected: save a Sequential or functional model with model.save, "
                "or export a subclassed one to ONNX"
            )
        stored = self._all_stored(model, unrecorded)
        major_version = self._numbers[0] if self._numbers else 2 if self._older_layout else 3
        with errors_in("it cannot be read whole", NoChainError):
            graph, sizes = whole_model.translate(model, stored, major_version)

        def check_masks(installed: tuple[int, ...]) -> None:
            theirs = {layer: replace(each, version=installed) for layer, each in stored.items()}
            try:
                alike = _outline(whole_model.translate(model, theirs, major_version).graph) == _outline(graph)
            except ModelError:
                alike = False
            if not alike:
                raise CannotRunError(f"the installed Keras does not treat this model's masks as {self.format} did")

        run_file = partial(keras_reference.run_file, self._path, self._suffix, wiring_of(model, major_version))
        run_rebuilt = partial(keras_reference.run_rebuilt, model, stored, major_version)
        references = self._references(graph, run_file, run_rebuilt, check_masks)
        skipped = ["the steps that Masking skips, since a random input has none"]
        skipped *= any(each.kind == "Masking" for each in stored.values())
        references = [
            each._replace(sizes=sizes, unchecked="; ".join(filter(None, [each.unchecked, *skipped])))
            for each in references
        ]
        counts = [_counted(each) for layer, each in stored.items() if layer.recurrent]
        return ImportedModel(graph, references, {stack: count for each in counts for stack, count in each.items()})

    def _all_stored(self, model: KerasLayer, unrecorded: UnrecordedSettings) -> dict[KerasLayer, StoredLayer]:
        """Read every layer of a model, and name all those at once that are not supported."""
        stored: dict[KerasLayer, StoredLayer] = {}
        shared: dict[tuple[str, ...], StoredLayer] = {}  # A layer that several models contain is read once.
        refused: dict[str, list[str]] = {}  # the layers for each reason
        for layer in weight_layouts.leaves(model):
            assert layer.serialised
            try:
                if layer.serialised.is_function:
                    function_name(layer.serialised.kind)
                    continue
                key = layer.name, *layer.paths
                stored[layer] = shared.get(key) or self._stored(layer, unrecorded)
                shared |= {key: stored[layer]} if layer.paths else {}
                stored[layer].activations()
            except ArgumentError as error:
                raise ArgumentError(f"{layer.title}: {error}") from error
            except ModelError as error:
                refused.setdefault(str(error), []).append(layer.title)
        if refused:
            reasons = [f"{_listed(titles, ', ')}: {reason}" for reason, titles in refused.items()]
            raise NoChainError(_listed(reasons, "; "))
        return stored

    def _is_alone(self, layer: KerasLayer) -> bool:
        """Whether a file of weights holds no other layer. Even a layer without weights leaves an empty group."""
        tops = {re.sub(r"^((?:layers/|model_weights/)?[^/]+).*", r"\1", each) for each in self._file.paths}
        idle = re.compile(r"layers|vars|optimizer.*|(.*/)?(input_(layer|\d).*|dropout.*|(top_level_)?model_weights)")
        if not all(idle.fullmatch(each) or layer.paths[0].startswith(f"{each}/") for each in tops):
            return False
        # A nested model or a user's own layer may hold more than its recurrent layer.
        own = [each for each in tops if layer.paths[0].startswith(f"{each}/") and not idle.fullmatch(each)]
        inside = [path for path in self._file.paths for top in own if path.startswith(f"{top}/")]
        if self._older_layout:
            return all(any(each == path or each.startswith(f"{path}/") for each in layer.paths) for path in inside)
        return all(re.search(r"(^|/)(cell|forward_layer|backward_layer|vars)(/|$)", path) for path in inside)

    def _stored(self, layer: KerasLayer, unrecorded: UnrecordedSettings) -> StoredLayer:
        settings = (
            configuration.configured(layer.serialised.kind, layer.serialised.settings) if layer.serialised else None
        )
        if settings and settings.config is None:
            return StoredLayer(settings, [], (3,))
        paths = weight_layouts.weights_by_direction(layer, self._older_layout)
        if not settings and any(self._file.text(each[0].rpartition("/")[0], "name") == OWN_CELL for each in paths):
            raise ModelError("only a whole model has the equations of grukit's layers: save it as a .keras file")
        arrays = [[self._file.array(path) for path in each] for each in paths]
        settings = settings or weights_only.inferred_layer(arrays, self._version, self._older_layout, unrecorded)
        if any(getattr(each.config, "stateful", False) for each in settings.directions or [settings]):
            reason = (
                "it has stateful=True, so Keras carries its state from call to call. A model of grukit does not: it "
                "carries the state in model.stream(), or takes it as an argument"
            )
            unrecorded.require("stateful", reason, False)
            if "stateful" in unrecorded.given and unrecorded.ask(stateful=False)["stateful"]:
                raise ArgumentError(f"{reason}. Pass stateful=False (--set stateful=false)")
        return StoredLayer(settings, arrays, self._numbers or (self._major_version(settings, unrecorded),))

    def _major_version(self, layer: ConfiguredLayer, unrecorded: UnrecordedSettings) -> int:
        """Of a file that does not record it. The caller is asked only if the layer has a hard sigmoid."""
        if not any("hard_sigmoid" in msgspec.structs.astuple(each.config) for each in layer.directions or [layer]):
            return 3
        if self._older_layout or self._file.text("vars", "name") is None:  # Only Keras 3 writes that name.
            reason = "the file does not record its keras_version, and Keras 2 and 3 have different hard sigmoids"
            unrecorded.require("keras_version", reason, 2, 3)
        version = unrecorded.ask(keras_version=3)["keras_version"]
        if version not in (2, 3):
            raise ArgumentError(f"keras_version must be 2 or 3, not {version}")
        return version

    def _references(
        self,
        graph: Graph,
        run_file: Callable[[Arrays], Arrays] | None,
        run_rebuilt: Callable[[Arrays], Arrays],
        check_masks: Callable[[tuple[int, ...]], None] = lambda installed: None,
    ) -> list[Reference]:
        def run(function: Callable[[Arrays], Arrays], inputs: Arrays) -> Arrays:
            """Keras 3 has no time_major, and also returns the states that a chain keeps to itself."""
            check_masks(keras_reference.installed_version())
            axes = (0, 1) if graph.inputs[0].axes[0] == "time" else (0, 0)
            outputs = function({name: each.swapaxes(*axes) for name, each in inputs.items()})
            return {port.name: outputs[port.name].swapaxes(*axes) for port in graph.outputs if port.name in outputs}

        def run_checked_file(inputs: Arrays) -> Arrays:
            if run_file is None:
                raise CannotRunError("the file has no configuration from which Keras could build it")
            self._check_keras_may_load()
            return run(run_file, inputs)

        unchecked = "how grukit reads the file: the settings and the order of the layers, and which weight is which"
        return [
            Reference("the source in Keras", run_checked_file),
            Reference("Keras layers that were built from grukit's reading", partial(run, run_rebuilt), unchecked),
        ]

    def _check_keras_may_load(self) -> None:
        if self._numbers < (3,):
            raise CannotRunError("the file is from Keras 2, whose settings Keras 3 does not read in the same way")
        if self._other_members:
            raise CannotRunError(f"the archive also holds {self._other_members[0]!r:.80}, which grukit does not check")
        keras_reference.check_harmless(self._objects)
        try:
            self._file.check_all_arrays()
        except ModelError as error:
            raise CannotRunError(str(error)) from error


def _place(model: KerasLayer, wanted: KerasLayer) -> list[str]:
    """The names of the nested models around a layer, and then its own. The list is empty if the model lacks it."""
    for member in model.members:
        if member is wanted:
            return [member.name]
        if inner := _place(member, wanted):
            return [member.name, *inner]
    return []


def _counted(stored: StoredLayer) -> Mapping[Layer, int]:
    """Keras's count of a recurrent layer's parameters. It may have one bias where a cell has two."""
    counts, stacks = [sum(each.size for each in arrays) for arrays in stored.arrays], stacks_of(stored)
    merging = dict.fromkeys(filter(None, [stored.operations.get("merge")]), 0)
    return dict(zip(stacks, counts if len(stacks) > 1 else [sum(counts)], strict=True)) | merging


def _outline(graph: Graph) -> list[Any]:
    """What a graph computes, apart from its numbers and activations."""
    return [(_steps(node.operation), node.operands) for node in graph.nodes]


def _steps(operation: Operation) -> Any:
    return (
        [each.op for each in ordered([operation.expression])] if isinstance(operation, Pointwise) else type(operation)
    )


def _listed(parts: list[str], separator: str) -> str:
    more = len(parts) - MAX_NAMED_REFUSALS
    return separator.join(parts[:MAX_NAMED_REFUSALS] + [f"and {more} more"] * (more > 0))
