"""The reader of .keras, .h5 and .weights.h5 files."""

import io
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from grukit.errors import ArgumentError, ModelError
from grukit.formats.common.declarations import parse_json, validated
from grukit.formats.common.file_errors import NoChainError, errors_in
from grukit.formats.common.model_reader import CannotRunError, ImportedModel, ModelReader, Reference, of_chain, unique
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.keras import configuration, keras_reference, translation, weight_layouts, weights_only, wiring
from grukit.formats.keras.configuration import ConfiguredLayer, SerialisedLayer
from grukit.formats.keras.hdf5 import Hdf5File
from grukit.formats.keras.translation import StoredLayer
from grukit.formats.keras.weight_layouts import KerasLayer
from grukit.graph import Layer, LayerNorm
from grukit.graph import chain as chain_of

MAX_CONFIG_BYTES = 2**26
_MEMBERS = ("config.json", "metadata.json", "model.weights.h5")  # the files in a .keras archive


class _ArchiveMetadata(msgspec.Struct):
    keras_version: str


class _InputConfig(msgspec.Struct):
    batch_shape: Annotated[tuple[configuration.Size | None, ...], msgspec.Meta(min_length=2)] = (None, None)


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
        model = validated(data, SerialisedLayer, "its configuration") if config else None
        self._older_layout = bool("model_weights" in self._file or self._file.texts("", "layer_names"))
        read_layout = weight_layouts.read_older_layout if self._older_layout else weight_layouts.read_newer_layout
        self._model, recurrent = read_layout(self._file, model)
        self.names = unique([each.name for each in recurrent])
        self._layers = dict(zip(self.names, recurrent, strict=True))

    def layer(self, name: str, unrecorded: UnrecordedSettings) -> ImportedModel:
        stored = self._stored(self._layers[name], unrecorded)
        counts = _counted(stored)
        batch_first = not stored.directions[0].config.time_major
        place = _place(self._model, self._layers[name]) if self._model else None
        run = partial(keras_reference.run_layer_of_file, self._path, self._suffix, place) if place else None
        return ImportedModel(chain_of(tuple(counts), batch_first), self._references([stored], batch_first, run), counts)

    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        if self._model is None:
            if len(self.names) == 1 and self._is_alone(self._layers[self.names[0]]):
                with errors_in(f"layer {self.names[0]!r:.200}"):
                    return self.layer(self.names[0], unrecorded)
            raise NoChainError("it does not say how its layers are connected, so it is not known to be a plain chain")
        chain: list[Layer] = []
        counts: dict[Layer, int] = {}
        read, layouts = [], set()
        for layer in wiring.in_chain_order(self._model):
            with errors_in(f"{wiring.titled(layer)} does not fit a plain chain of layers", NoChainError):
                read.append(stored := self._stored(layer, unrecorded))
                if not layer.recurrent:
                    chain += translation.framewise_layers(stored)
                    continue
                counts |= (parts := _counted(stored))
                chain += parts
                layouts.add(stored.directions[0].config.time_major)
                if not all(each.config.return_sequences for each in stored.directions):
                    raise ModelError("return_sequences=False keeps the last step only, and a model returns every step")
                if len(layouts) > 1:
                    raise ModelError("its time_major differs from that of the layers before it")
        network = chain_of(tuple(_with_norm_sizes(chain)), True not in layouts)
        source = wiring.sequence_input(self._model)
        settings = source.serialised.settings if source and source.serialised else {}
        batch, time, *_ = validated(settings, _InputConfig, "its InputLayer").batch_shape
        run = partial(keras_reference.run_file, self._path, self._suffix, source.name if source else None)
        return ImportedModel(network, self._references(read, network.batch_first, run, (batch, time)), counts)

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
            return StoredLayer(settings, [], 3)
        paths = weight_layouts.weights_by_direction(layer, self._older_layout)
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
        return StoredLayer(settings, arrays, self._major_version(settings, unrecorded))

    def _major_version(self, layer: ConfiguredLayer, unrecorded: UnrecordedSettings) -> int:
        """The version of Keras only matters to the hard sigmoid, so the caller is asked only if there is one."""
        if self._numbers:
            return self._numbers[0]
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
        layers: list[StoredLayer],
        batch_first: bool,
        run_file: Callable[[np.ndarray], np.ndarray] | None,
        sizes: tuple[int | None, int | None] = (None, None),
    ) -> list[Reference]:
        def run_rebuilt(x: np.ndarray) -> np.ndarray:
            if batch_first:
                return keras_reference.run_rebuilt(layers, x)
            return keras_reference.run_rebuilt(layers, x.swapaxes(0, 1)).swapaxes(0, 1)

        def run_checked_file(x: np.ndarray) -> np.ndarray:
            if run_file is None:
                raise CannotRunError("the file has no configuration from which Keras could build it")
            self._check_keras_may_load()
            return run_file(x)

        unchecked = "how grukit reads the file: the settings and the order of the layers, and which weight is which"
        return [
            Reference("the source in Keras", of_chain(run_checked_file), sizes={"batch": sizes[0], "time": sizes[1]}),
            Reference("Keras layers that were built from grukit's reading", of_chain(run_rebuilt), unchecked),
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


def _counted(stored: StoredLayer) -> dict[Layer, int]:
    """A recurrent layer's parts, with Keras's count of parameters. Keras may have one bias where a cell has two."""
    layer, *merging = translation.recurrent_layers(stored)
    return {layer: sum(each.size for arrays in stored.arrays for each in arrays)} | dict.fromkeys(merging, 0)


def _with_norm_sizes(chain: list[Layer]) -> list[Any]:
    """Give each layer norm that has no weights the size of its neighbours."""
    bare = [isinstance(each, LayerNorm) and each.gain is None for each in chain]
    graph = chain_of([each for each, skip in zip(chain, bare, strict=True) if not skip])
    sizes = iter([(*graph.types[value].shape, 1)[0] for value in (0, *(each[0] for each in graph.results))])
    size, sized = next(sizes), []
    for each, skip in zip(chain, bare, strict=True):
        sized.append(replace(each, size=size) if skip and isinstance(each, LayerNorm) else each)
        size = size if skip else next(sizes)
    return sized
