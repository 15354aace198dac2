"""Modules to a graph, and back. Both ways copy the weights."""

import numpy as np
import torch

from grukit.graph import Graph, layers_of
from grukit.nn.conversion.graph_module import GraphModule
from grukit.nn.conversion.layers import chain_of, module_of
from grukit.nn.conversion.source_call import SourceCall
from grukit.nn.sequential import Sequential


def to_graph(module: torch.nn.Module) -> Graph:
    """What a layer, a Sequential of layers or a result of `to_torch` computes in eval mode. Others are refused."""
    if type(module) is GraphModule:
        return module.current_graph()
    source = vars(module).get("run")
    return source.named(chain_of(module)) if isinstance(source, SourceCall) else chain_of(module)


def to_torch(graph: Graph) -> torch.nn.Module:
    """A module on the CPU and in eval mode: float64 if the recurrent weights are. A chain gives its layers."""
    arrays = (array for layer in graph.recurrent for weights in layer.weights for array in weights.values())
    dtype = torch.float64 if any(array.dtype == np.float64 for array in arrays) else torch.float32
    if (layers := layers_of(graph)) is None or not graph.recurrent:
        return GraphModule(graph, dtype).eval()
    modules = [module_of(layer, graph.batch_first, dtype) for layer in layers]
    module = modules[0] if len(modules) == 1 else Sequential(*modules)
    if graph.state_names or graph.state_outputs:
        vars(module)["run"] = SourceCall(module, graph)
    return module.eval()
