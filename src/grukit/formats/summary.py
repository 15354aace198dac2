"""What a model file holds, in words and numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from grukit.cells import CELLS
from grukit.errors import ArgumentError, ModelError
from grukit.formats import detection, loading
from grukit.formats.common.file_errors import errors_in
from grukit.formats.common.model_reader import ImportedModel
from grukit.formats.common.unrecorded import UnrecordedSettings, as_arguments
from grukit.graph import Activation, Embedding, Layer, LayerNorm, Linear, Network, RecurrentStack, layers_of
from grukit.graph.onnx_nodes import direction_name


class LayerSummary(NamedTuple):
    name: str
    kind: str
    inputs: int
    outputs: int
    parameters: int
    details: str


@dataclass
class FileSummary:
    format: str
    conventions: str
    precision: str
    whole: bool = False  # whether the rows are the whole model, or only its recurrent layers
    rows: list[LayerSummary] = field(default_factory=list)
    equations: dict[str, str] = field(default_factory=dict)  # the equations of the cells that are not built in
    notes: list[str] = field(default_factory=list)


def summarise(path: Path, settings: Mapping[str, Any]) -> FileSummary:
    """A layer that cannot be read becomes a note. So does each setting that is neither recorded nor in `settings`."""
    unrecorded = UnrecordedSettings(settings, describing=True)
    with detection.open_reader(path) as reader:
        summary = FileSummary(reader.format, reader.conventions, reader.precision)
        try:
            with errors_in("It does not open whole"):
                whole = reader.whole(unrecorded)
        except (ModelError, ArgumentError) as error:
            summary.notes.append(f"{error}.")
            for name in loading.layer_names(reader):
                try:
                    _add(summary, [name], loading.read_model(reader, name, unrecorded))
                except (ModelError, ArgumentError) as refusal:
                    summary.notes.append(f"Refused: {refusal}.")
        else:
            summary.whole = True
            _add(summary, reader.names, whole)
        unrecorded.refuse_unused()
    if assumed := {name: value for name, value in unrecorded.answers.items() if name not in settings}:
        summary.notes.append(f"Not recorded in the file, and shown with the usual values: {as_arguments(assumed)}.")
    summary.notes += [f"{doubt}." for doubt in dict.fromkeys(unrecorded.doubts)]
    return summary


def _add(summary: FileSummary, names: list[str], imported: ImportedModel) -> None:
    network = Network(layers_of(imported.graph) or (), imported.graph.batch_first)
    remaining, sizes = list(names), network.sizes
    for index, layer in enumerate(network.layers):
        name = str(index) if summary.whole else ""
        if isinstance(layer, RecurrentStack):
            taken = 1 if len(names) == len(network.recurrent) else layer.num_layers  # ONNX has a node a layer.
            name, remaining = " + ".join(remaining[:taken]), remaining[taken:]
            if layer.equations.name not in CELLS:
                summary.equations[layer.equations.name] = str(layer.equations)
        count = (imported.parameters or {}).get(layer, _parameters(layer))
        kind, details = _described(layer, network)
        summary.rows.append(LayerSummary(name, kind, sizes[index], sizes[index + 1], count, details))


def _parameters(layer: Layer) -> int:
    """Count the trained values. A batch norm's statistics and a stored state are not among them."""
    if not isinstance(layer, RecurrentStack):
        return sum(each.size for each in vars(layer).values() if isinstance(each, np.ndarray))
    distinct = layer.weights[::2] if layer.shares_directions else layer.weights
    return sum(weights[symbol].size for weights in distinct for symbol in layer.equations.symbols)


def _described(layer: Layer, network: Network) -> tuple[str, str]:
    match layer:
        case Linear():
            return "linear", "no bias" * (layer.bias is None)
        case Embedding():
            return "embedding", f"{len(layer.weight):,} tokens"
        case LayerNorm():
            return "layer norm", f"epsilon {layer.epsilon:.3g}"
        case Activation():
            return layer.name, ", ".join(f"{each:.6g}" for each in layer.parameters)
    options = dict(layer.equations.options)
    details = [f"hidden {layer.hidden_size}", direction_name(layer.reverse)]
    details.append("batch first" if network.batch_first else "time first")
    if layer.equations.name == "gru":
        details.append("reset after" if options.pop("reset_after", True) else "reset before")
    details += [f"{name}={value}" for name, value in options.items()]
    flags = {
        f"{layer.num_layers} layers": layer.num_layers > 1,
        "shared weights": layer.shares_directions,
        "output reversed": layer.flip_output,
        "stored initial state": layer.initial is not None,
    }
    return layer.equations.name, ", ".join(details + [text for text, holds in flags.items() if holds])
