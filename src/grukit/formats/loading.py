"""Opening a model file as a `Model`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from grukit.errors import ArgumentError, ModelError
from grukit.formats import import_cache
from grukit.formats.common.carrying import with_carries
from grukit.formats.common.file_errors import NoChainError, errors_in
from grukit.formats.common.free_sizes import FreeSizeError, SizedOnCall
from grukit.formats.common.model_reader import ImportedModel, ModelReader
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.detection import open_reader
from grukit.formats.sound.options import with_sound
from grukit.graph import Graph, Port
from grukit.runtime import Model


def load(
    path: str | os.PathLike[str],
    precision: str | None = None,
    threads: int | None = None,
    *,
    layer: str | None = None,
    carry: Mapping[str, str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    stft: str | Sequence[int | str] | None = None,
    sample_rate: int | None = None,
    batch_first: bool | None = None,
    defaults: bool = False,
    **unrecorded: Any,
) -> Model:
    """Open a model file as a `Model`, which runs on NumPy arrays and needs no torch.

    The format is recognised from the file's content, and no code from the file runs. If a file does not open whole,
    `layer` or `load_layers` gives its recurrent layers.

    Args:
        path: a file that `save` wrote, the folder of a training run, an ONNX or Keras file, a state dict of PyTorch or
            SpeechBrain, or the JSON of an audio plug-in.
        precision: how the matrices are held: "float32", "bfloat16" or "int8". The default is the file's precision.
        threads: how many cores a call may use. The default is all of them.
        layer: the name of the one recurrent layer to open, as `load_layers` and `grukit inspect` show it.
        carry: the outputs that are the next step's inputs, as {output: input}. By default these are the pairs that
            the file records, and each output NAME_out with the input NAME.
        shapes: the shapes of inputs, by name, where an ONNX file leaves sizes free that are not time or batch.
        stft: the size, hop and window of a model of spectra, such as "512,256,sqrt-hann". The result is a model from
            samples to samples.
        sample_rate: the rate at which a model of sound was trained, if the file does not record it.
        batch_first: whether inputs are (batch, time, features) instead of (time, batch, features). The default is the
            layout of the source. PyTorch's state dicts do not record theirs, and open with time first.
        defaults: whether settings that the file does not record take the defaults of their framework.
        **unrecorded: settings that the file does not record, such as `activation="relu"`. The error names the ones
            that are needed.

    Raises:
        ValueError: the file is damaged, holds something that grukit cannot run, or needs a setting that is not given.
        OSError: the file cannot be read.
        ImportError: the format needs an extra that is not installed.

    Example:
        model = grukit.load("model.safetensors")
        x = numpy.zeros((100, 1, model.input_size), "float32")  # (time, batch, features)
        output, state = model(x)
        frame = model.stream().step(x[0, 0])
    """
    settings = UnrecordedSettings(unrecorded, defaults)
    key = import_cache.key(Path(path), layer, carry, shapes, defaults, unrecorded)
    if key and (graph := import_cache.read(key)):
        precision = "float32" if precision is None else precision
        return Model(with_layout(with_sound(graph, stft, sample_rate), batch_first), precision, threads)
    with open_reader(Path(path)) as reader:
        precision = reader.precision if precision is None else precision
        try:
            graph = read_model(reader, layer, settings, carry, shapes).graph
        except FreeSizeError as error:
            if (batch_first, stft, sample_rate) != (None, None, None):
                raise
            settings.refuse_unused()
            return SizedOnCall(error, precision, threads)
        settings.refuse_unused()
    unchanged = key == import_cache.key(Path(path), layer, carry, shapes, defaults, unrecorded)  # while it was read
    if key and unchanged and reader.precision == "float32" and not reader.external_files:
        import_cache.write(key, graph)
    return Model(with_layout(with_sound(graph, stft, sample_rate), batch_first), precision, threads)


def load_layers(
    path: str | os.PathLike[str],
    precision: str | None = None,
    threads: int | None = None,
    *,
    batch_first: bool | None = None,
    defaults: bool = False,
    **unrecorded: Any,
) -> dict[str, Model]:
    """Open each recurrent layer of a file as a `Model`, whatever else the file holds.

    The result maps the layers' names to their models, in the file's order. Each model returns all of its steps.

    Args:
        path: any file or folder that `load` takes.
        precision: how the matrices are held: "float32", "bfloat16" or "int8". The default is the file's precision.
        threads: how many cores a call may use. The default is all of them.
        batch_first: whether inputs are (batch, time, features). The default is the layout of each layer in the source.
        defaults: whether settings that the file does not record take the defaults of their framework.
        **unrecorded: settings that the file does not record, such as `activation="relu"`. Each applies to every layer
            that needs it. Where layers differ, open them one by one with `load(path, layer=NAME, ...)`.

    Raises:
        ValueError: the file is damaged, has no recurrent layer, or has one that grukit cannot run.
        OSError: the file cannot be read.
        ImportError: the format needs an extra that is not installed.

    Example:
        for name, model in grukit.load_layers("checkpoint.pt").items():
            grukit.save(model, f"{name}.safetensors")
    """
    settings = UnrecordedSettings(unrecorded, defaults)
    with open_reader(Path(path)) as reader:
        graphs = {name: read_model(reader, name, settings).graph for name in layer_names(reader)}
        settings.refuse_unused()
    precision = reader.precision if precision is None else precision
    return {name: Model(with_layout(each, batch_first), precision, threads) for name, each in graphs.items()}


def layer_names(reader: ModelReader) -> list[str]:
    if not reader.names:
        raise ModelError(f"no recurrent layer was found in it ({reader.format})")
    return reader.names


def read_model(
    reader: ModelReader,
    layer: str | None,
    unrecorded: UnrecordedSettings,
    carry: Mapping[str, str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> ImportedModel:
    """Read one of the file's recurrent layers, or the whole file if `layer` is None."""
    if layer is not None:
        if carry or shapes:
            raise ArgumentError("carry and shapes describe the whole model, so they have no place beside layer")
        if layer not in layer_names(reader):
            raise ArgumentError(f"it has no recurrent layer {layer!r}, only {listed(reader.names)}")
        with errors_in(f"layer {layer!r:.200}"):
            return reader.layer(layer, unrecorded)
    reader.describe(carry, shapes)
    try:
        imported = reader.whole(unrecorded)
    except FreeSizeError:
        raise
    except NoChainError as error:
        if not reader.names:
            raise
        if len(reader.names) == 1:  # If the fault lies in the only layer, report that instead of suggesting the layer.
            read_model(reader, reader.names[0], UnrecordedSettings(unrecorded.given, describing=True))
        raise NoChainError(
            f"{error}. load_layers gives its recurrent layers, and layer=NAME (--layer NAME) one of them: "
            f"{listed(reader.names)}"
        ) from error
    return imported._replace(graph=with_carries(imported.graph, carry))


def listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.200}" for name in names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def with_layout(graph: Graph, batch_first: bool | None) -> Graph:
    if batch_first not in (None, True, False):
        raise ArgumentError(f"batch_first must be True or False, not {batch_first!r:.60}")
    if batch_first is None:
        return graph
    leading = ("batch", "time") if batch_first else ("time", "batch")

    def laid_out(port: Port) -> Port:
        if "time" not in port.axes:
            return port
        if set(port.axes[:2]) != set(leading):
            raise ArgumentError(
                f"batch_first only swaps a leading time and batch axis, but {port.name!r:.80} has the axes {port.axes}"
            )
        return replace(port, axes=(*leading, *port.axes[2:]))  # type: ignore[arg-type]

    if not graph.timed:
        raise ArgumentError("batch_first has no place here: the model is one step, and has no time axis")
    return replace(graph, inputs=tuple(map(laid_out, graph.inputs)), outputs=tuple(map(laid_out, graph.outputs)))
