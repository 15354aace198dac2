"""What a model file holds, in words and numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from grukit import graph as g
from grukit.cells import CELLS
from grukit.errors import ArgumentError, ModelError
from grukit.formats import detection, loading
from grukit.formats.common.carrying import with_carries
from grukit.formats.common.file_errors import errors_in
from grukit.formats.common.model_reader import ImportedModel
from grukit.formats.common.unrecorded import UnrecordedSettings, as_arguments
from grukit.formats.sound.options import doubts
from grukit.graph import Graph, GraphNode, Port, RecurrentStack, costs, sound, timing
from grukit.graph.metadata import Metadata
from grukit.graph.onnx.standard_nodes import direction_name
from grukit.runtime import Model


class LayerSummary(NamedTuple):
    name: str
    kind: str
    inputs: str  # the shape of a frame
    outputs: str
    parameters: int
    details: str


@dataclass
class FileSummary:
    format: str
    conventions: str
    precision: str
    whole: bool = False  # whether the rows are the whole model, or only its recurrent layers
    parameters: int = 0
    facts: list[str] = field(default_factory=list)  # about the whole model: its inputs, outputs, costs and delay
    rows: list[LayerSummary] = field(default_factory=list)
    equations: dict[str, str] = field(default_factory=dict)  # the equations of the cells that are not built in
    notes: list[str] = field(default_factory=list)


def summarise(
    path: Path,
    settings: Mapping[str, Any],
    carry: Mapping[str, str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> FileSummary:
    """A layer that cannot be read becomes a note. So does each setting that is neither recorded nor in `settings`."""
    unrecorded = UnrecordedSettings(settings, describing=True)
    with detection.open_reader(path) as reader:
        summary = FileSummary(reader.format, reader.conventions, reader.precision)
        reader.describe(carry, shapes)
        try:
            with errors_in("It does not open whole"):
                whole = reader.whole(unrecorded)
        except (ModelError, ArgumentError) as error:
            summary.notes.append(f"{error}.")
            if not reader.names:
                raise
            for name in reader.names:
                try:
                    _add(summary, [name], loading.read_model(reader, name, unrecorded))
                except (ModelError, ArgumentError) as refusal:
                    summary.notes.append(f"Refused: {refusal}.")
        else:
            summary.whole = True
            _add(summary, reader.names, whole)
            summary.facts = _facts(with_carries(whole.graph, carry), reader.precision)
        unrecorded.refuse_unused()
    if assumed := {name: value for name, value in unrecorded.answers.items() if name not in settings}:
        summary.notes.append(f"Not recorded in the file, and shown with the usual values: {as_arguments(assumed)}.")
    summary.notes += [f"{doubt}." for doubt in dict.fromkeys(unrecorded.doubts)]
    return summary


def _facts(graph: Graph, precision: str) -> list[str]:
    def listed(ports: Sequence[g.Port]) -> str:
        return ", ".join(f"{port.name:.80} ({_spelled(port)})" for port in ports)

    facts = [f"Inputs: {listed(graph.inputs)}.", f"Outputs: {listed(graph.outputs)}."]
    if graph.carries:
        facts.append(f"Carried: {', '.join(f'{output:.80} to {target:.80}' for output, target in graph.carries)}.")
    if stft := graph.metadata.stft:
        facts.append(f"It turns samples into samples, through the STFT {stft}.")
    if (rate := graph.metadata.sample_rate) and not graph.metadata.rate_is_assumed:
        facts.append(f"The sample rate is {rate} Hz.")
    facts += [*_run_facts(graph.metadata), *(f"{each}." for each in doubts(graph))]
    facts.append(f"A frame takes {costs.multiply_adds(graph):,} multiply-adds, in {len(graph.nodes):,} operations.")
    if obstacle := timing.obstacle(graph):
        return [*facts, f"It cannot stream: {obstacle}."]
    state, working = Model(graph, precision).memory
    memory = f"{state:,} bytes of state and {working:,} bytes of working memory"
    delay = f"{sound.lag(graph):,} samples" if stft else f"{timing.delay(graph):,} frames"
    return [*facts, f"A stream has a delay of {delay}, and needs {memory}."]


def _run_facts(metadata: Metadata) -> list[str]:
    named = {
        "Input columns": metadata.input_columns,
        "Vocabulary": metadata.vocabulary,
        "Labels": metadata.labels,
        "Output columns": metadata.output_columns,
    }
    trained = [f"It is a run of {metadata.task!r:.40}. Operations without a name are not listed."]
    return trained * bool(metadata.task) + [
        f"{title}: {loading.listed(names)}." for title, names in named.items() if names
    ]


def _add(summary: FileSummary, names: list[str], imported: ImportedModel) -> None:
    """A row for each node, apart from those that only move data or hold constants."""
    graph, remaining, counted = imported.graph, list(names), set[Any]()
    is_chain = g.layers_of(graph) is not None
    for index, (node, results) in enumerate(graph):
        name = (str(index) if is_chain else node.name) if summary.whole else ""
        layer: Any = getattr(node.operation, "stack", node.operation)
        if isinstance(layer, RecurrentStack):
            if is_chain or not summary.whole:
                taken = 1 if len(names) == len(graph.recurrent) else layer.num_layers  # ONNX has a node a layer.
                name, remaining = " + ".join(remaining[:taken]), remaining[taken:]
            if layer.equations.name not in CELLS:
                summary.equations[layer.equations.name] = str(layer.equations)
        count = 0 if layer in counted else (imported.parameters or {}).get(layer, _parameters(layer))
        counted.add(layer)
        summary.parameters += count
        is_feature = graph.metadata.task and not name  # A run's features and smoothing may be hundreds of nodes.
        if count or not (is_feature or isinstance(layer, g.Gather | g.Constant)):
            given, made = (
                "x".join(map(str, graph.types[each].shape)) or "1"
                for each in ((*node.operands, results[0])[0], results[0])
            )
            kind, details = _described(node, graph)
            summary.rows.append(LayerSummary(name, kind, given if node.operands else "", made, count, details))


def _parameters(layer: g.Operation | RecurrentStack) -> int:
    """Count the trained values. A batch norm's statistics and a stored state are not among them."""
    if isinstance(layer, RecurrentStack):
        distinct = layer.weights[::2] if layer.shares_directions else layer.weights
        return sum(weights[symbol].size for weights in distinct for symbol in layer.equations.symbols)
    trains = (
        not isinstance(layer, g.Gather) and getattr(layer, "trainable", True) and not getattr(layer, "fixed", False)
    )
    return trains * sum(each.size for each in vars(layer).values() if isinstance(each, np.ndarray))


def _described(node: GraphNode, graph: Graph) -> tuple[str, str]:
    match operation := node.operation:
        case g.Scan(stack, along_time, masked):
            layout = ("batch first" if graph.batch_first else "time first") if along_time else "within a frame"
            return _described_stack(stack, layout + ", masked" * masked)
        case g.Linear(_, bias):
            return "linear", "no bias" * (bias is None)
        case g.Embedding(weight):
            return "embedding", f"{len(weight):,} tokens"
        case g.LayerNorm(epsilon=epsilon):
            return "layer norm", f"epsilon {epsilon:.3g}"
        case g.Activation(name, parameters):
            return name, ", ".join(f"{each:.6g}" for each in parameters)
        case g.Convolution(groups=groups):
            kernel = "x".join(map(str, operation.kernel)) or 1
            return "convolution", f"kernel {kernel}" + f", {groups} groups" * (groups > 1)
        case g.Window(taps, dilation, stride, before, after):
            padding = f"padding {before} and {after}"
            return "window", f"{taps} taps along time, dilation {dilation}, stride {stride}, {padding}"
    return type(operation).__name__.lower(), getattr(operation, "kind", "")


def _described_stack(layer: RecurrentStack, layout: str) -> tuple[str, str]:
    options = dict(layer.equations.options)
    details = [f"hidden {layer.hidden_size}", direction_name(layer.reverse), layout]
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


def _spelled(port: Port) -> str:
    time = f"time × {port.hop}" + f" - {port.short}" * bool(port.short) if port.merged else "time"
    return ", ".join(time if each == "time" else str(each) for each in port.source_axes)
