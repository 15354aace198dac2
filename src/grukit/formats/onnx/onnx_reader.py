"""The reader of ONNX files."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from onnx import NodeProto

from grukit.errors import ModelError
from grukit.formats.common.model_reader import ImportedModel, ModelReader, Reference, of_chain, unique
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.onnx import onnx_reference, recurrent_nodes
from grukit.formats.onnx.chain_matcher import ChainMatcher
from grukit.formats.onnx.constant_folding import OnnxFile, OnnxGraph, declared_shape, operator, subgraphs
from grukit.graph import chain as chain_of


class OnnxReader(ModelReader):
    conventions = "gate order z, r, h (LSTM: i, o, f, c); two biases; the reset before unless linear_before_reset=1"

    def __init__(self, path: Path) -> None:
        self._file = OnnxFile(path)
        self.format = f"ONNX, opset {self._file.opset}"
        self.external_files = self._file.external_files
        for function in self._file.model.functions:
            if any(operator(node) in recurrent_nodes.GATES for node in function.node):
                raise ModelError(
                    f"its function {function.name!r:.80} holds a recurrent node: expand it with onnx.inliner"
                )
        found = list(_recurrent(self._graph()))
        self.names = unique([node.name or f"{node.op_type}_{index}" for index, (_, node) in enumerate(found)])
        self._nodes = dict(zip(self.names, found, strict=True))

    def _graph(self) -> OnnxGraph:
        return OnnxGraph(self._file, self._file.model.graph)

    def layer(self, name: str, unrecorded: UnrecordedSettings) -> ImportedModel:
        graph, node = self._nodes[name]
        if operator(node) not in recurrent_nodes.GATES:
            raise ModelError(f"{operator(node)!r:.80} is not supported: use the model as it was before quantisation")
        network = chain_of((recurrent_nodes.layer_of(graph, node),), recurrent_nodes.is_batch_first(graph, node))
        return ImportedModel(network, [_node_reference(graph, node)])

    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        chain = ChainMatcher(self._graph())
        sizes = dict(zip(map(str, chain.network.inputs[0].axes), chain.sizes, strict=False))
        references = [Reference("the source in ONNX Runtime", of_chain(partial(self._run, chain)), sizes=sizes)]
        if len(chain.graph.nodes) == 1:  # ONNX Runtime refuses layout 1, which a lone node can be run without.
            references.append(_node_reference(chain.graph, chain.graph.nodes[0]))
        return ImportedModel(chain.network, references)

    def _run(self, chain: ChainMatcher, x: np.ndarray) -> np.ndarray:
        """Run the file itself. An input for a state gets zeros, and one for lengths gets the full time."""
        time, batch = x.shape[:2][:: -1 if chain.network.batch_first else 1]
        inputs = {
            name: np.full([size or batch for size in declared_shape(each) or []], time * (name == chain.lengths_input))
            for name, each in chain.graph.inputs.items()
        }
        y = onnx_reference.run(self._file.whole(), chain.output, inputs | {chain.sequence_input: x})
        if y.ndim == 4 and chain.network.batch_first:  # This is a node's own output, whose input was transposed.
            return onnx_reference.frames(y).swapaxes(0, 1)
        return onnx_reference.frames(y)


def _node_reference(graph: OnnxGraph, node: NodeProto) -> Reference:
    unchecked = "the node's layout, and how grukit takes the node's weights and stored state from the graph"
    return Reference(
        "a copy of the node in ONNX Runtime", of_chain(partial(onnx_reference.run_alone, graph, node)), unchecked
    )


def _recurrent(graph: OnnxGraph) -> Iterator[tuple[OnnxGraph, NodeProto]]:
    """Every recurrent node with its graph, including those in subgraphs such as the branches of an If."""
    for node in graph.nodes:
        if node.op_type.endswith((*recurrent_nodes.GATES,)):
            yield graph, node
        for inner in subgraphs(node):
            yield from _recurrent(OnnxGraph(graph.file, inner, graph))
