"""What a model file holds, in words and numbers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grukit.cells import CELLS
from grukit.formats import opening
from grukit.formats.source import Found, Hints
from grukit.graph import Activation, Embedding, Layer, LayerNorm, Linear, Network, RecurrentStack
from grukit.graph.onnx_nodes import direction_name


class Row(NamedTuple):
    name: str
    kind: str
    inputs: int
    outputs: int
    parameters: int
    details: str


@dataclass
class Summary:
    format: str
    conventions: str
    precision: str
    whole: bool = False  # whether the rows are the whole model, or only its recurrent layers
    rows: list[Row] = field(default_factory=list)
    equations: dict[str, str] = field(default_factory=dict)  # of the cells that are not built in
    notes: list[str] = field(default_factory=list)


def summarise(path: Path, hints: Hints) -> Summary:
    """A layer that cannot be read becomes a note. What the file does not record is taken as usual, and noted."""
    hints.defaults = True
    with opening.opened(path) as source:
        summary = Summary(source.format, source.conventions, source.precision)
        try:
            whole = source.whole(hints)
        except ValueError as error:
            summary.notes.append(f"It does not open whole: {error}.")
            for name in opening.names(source):
                try:
                    _add(summary, [name], opening.read(source, name, hints))
                except ValueError as refusal:
                    summary.notes.append(f"Refused: {refusal}.")
        else:
            summary.whole = True
            _add(summary, source.names, whole)
        hints.refuse_unused()
    if assumed := [f"{name}={value!r}" for name, value in hints.asked.items() if name not in hints.given]:
        summary.notes.append(f"Not recorded in the file, and shown with the usual values: {', '.join(assumed)}.")
    return summary


def _add(summary: Summary, names: list[str], found: Found) -> None:
    network = found.network
    remaining, sizes = list(names), network.sizes
    for index, layer in enumerate(network.layers):
        name = str(index) if summary.whole else ""
        if isinstance(layer, RecurrentStack):
            taken = 1 if len(names) == len(network.recurrent) else layer.num_layers  # ONNX has a node for each layer
            name, remaining = " + ".join(remaining[:taken]), remaining[taken:]
            if layer.equations.name not in CELLS:
                summary.equations[layer.equations.name] = str(layer.equations)
        count = (found.parameters or {}).get(layer, _parameters(layer))
        kind, details = _described(layer, network)
        summary.rows.append(Row(name, kind, sizes[index], sizes[index + 1], count, details))


def _parameters(layer: Layer) -> int:
    """Trained values: neither batch norm's statistics nor a stored state."""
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
