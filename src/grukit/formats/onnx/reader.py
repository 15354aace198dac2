"""The layers of an ONNX file."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from onnx import NodeProto

from grukit.formats.onnx import nodes, running
from grukit.formats.onnx.chain import Chain
from grukit.formats.onnx.graph import File, Graph, declared_shape, operator, subgraphs
from grukit.formats.source import Found, Hints, Original, Source, unique
from grukit.graph import Network


class OnnxFile(Source):
    conventions = "gate order z, r, h (LSTM: i, o, f, c); two biases; the reset before unless linear_before_reset=1"

    def __init__(self, path: Path) -> None:
        self._file = File(path)
        self.format = f"ONNX, opset {self._file.opset}"
        for function in self._file.model.functions:
            if any(operator(node) in nodes.GATES for node in function.node):
                raise ValueError(
                    f"its function {function.name!r:.80} holds a recurrent node: expand it with onnx.inliner"
                )
        found = list(_recurrent(self._graph()))
        self.names = unique([node.name or f"{node.op_type}_{index}" for index, (_, node) in enumerate(found)])
        self._nodes = dict(zip(self.names, found, strict=True))

    def _graph(self) -> Graph:
        return Graph(self._file, self._file.model.graph)

    def layer(self, name: str, hints: Hints) -> Found:
        graph, node = self._nodes[name]
        if operator(node) not in nodes.GATES:
            raise ValueError(f"{operator(node)!r:.80} is not supported: use the model as it was before quantisation")
        network = Network((nodes.layer_of(graph, node),), nodes.is_batch_first(node))
        return Found(network, Original(running.PROGRAM, partial(running.run_alone, graph, node)))

    def whole(self, hints: Hints) -> Found:
        chain = Chain(self._graph())
        source = chain.graph.producer(chain.output)
        if source and operator(source) in nodes.GATES and len(chain.graph.nodes) == 1:
            run = partial(running.run_alone, chain.graph, source)
            return Found(chain.network, Original(running.PROGRAM, run))
        return Found(chain.network, Original(running.PROGRAM, partial(self._run, chain), chain.sizes))

    def _run(self, chain: Chain, x: np.ndarray) -> np.ndarray:
        """Other inputs get zeros for a state and the full time for lengths."""
        time, batch = x.shape[:2][:: -1 if chain.network.batch_first else 1]
        inputs = {
            name: np.full([size or batch for size in declared_shape(each) or []], time * (name == chain.lengths_input))
            for name, each in chain.graph.inputs.items()
        }
        y = running.run(self._file.whole(), chain.output, inputs | {chain.sequence: x})
        if y.ndim == 4 and chain.network.batch_first:  # a node's own output, behind a transpose
            return running.frames(y, False).swapaxes(0, 1)
        return running.frames(y, False)


def _recurrent(graph: Graph) -> Iterator[tuple[Graph, NodeProto]]:
    """Those in the branches of an If too."""
    for node in graph.nodes:
        if node.op_type.endswith((*nodes.GATES,)):
            yield graph, node
        for inner in subgraphs(node):
            yield from _recurrent(Graph(graph.file, inner, graph))
