"""Any graph as a torch module that trains."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grukit import graph as g
from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.graph.lengths import hop_of, joined_hops, padded_rows, refuse_long_rows, whole_hops
from grukit.graph.timing import refuse_partial_state, refuse_short_rows
from grukit.nn import arguments
from grukit.nn.conversion import torch_operations as operations
from grukit.nn.conversion.layers import array_of, layer_of, module_of


class _Extent(NamedTuple):
    steps: int
    batch: int
    lengths: Tensor | None

    def frames(self, clock: g.Clock | None) -> int:
        return clock.length(self.steps) if clock else 1

    def lengths_of(self, clock: g.Clock | None) -> Tensor | None:
        if clock is None or self.lengths is None:
            return None
        return ((self.lengths + clock.extra) // clock.rate).clamp_min(0) * (self.lengths > 0)


class GraphModule(torch.nn.Module):
    """What `Model.to_torch` gives for a model that is more than a chain of layers. `grukit.save` stores it again.

    It is called as the model is, with tensors in the source's shapes: `output, state = module(x, state, lengths)`, or
    `module.run({name: tensor})`. Its recurrent layers are grukit's, and all its weights are in `module.operations`.
    """

    def __init__(self, graph: g.Graph, dtype: torch.dtype) -> None:
        super().__init__()
        self.graph, self.operations = graph, torch.nn.ModuleDict()
        self.register_buffer("zero", torch.zeros((), dtype=dtype), persistent=False)  # It has the module's type.
        keys: dict[Any, str] = {}  # Nodes that share their weights share a module.
        self._keys = [
            keys.setdefault(getattr(node.operation, "stack", node.operation), str(index))
            for index, node in enumerate(graph.nodes)
        ]
        for operation, key in keys.items():
            if (module := _module_of(operation, dtype)) is not None:
                self.operations[key] = module

    def forward(self, x: Any, state: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        """Return the output and the final state. Several inputs or outputs are dicts."""
        graph = self.graph
        if not isinstance(x, Mapping):
            names = [port.name for port in graph.free_inputs]
            x = dict(zip(names, x if isinstance(x, tuple) and len(x) == len(names) > 1 else [x], strict=False))
        if not graph.timed and all(np.ndim(x.get(each.name, 0)) > len(each.axes) for each in graph.free_inputs[:1]):
            steps = []
            for step in range(len(x[graph.free_inputs[0].name])):
                own = {
                    port.name: x[port.name][step] if np.ndim(x[port.name]) > len(port.axes) else x[port.name]
                    for port in graph.free_inputs
                    if port.name in x
                }
                output, state = self.forward(x | own, state, lengths)
                steps.append(output)
            if steps and isinstance(steps[0], dict):
                return {name: torch.stack([each[name] for each in steps]) for name in steps[0]}, state
            return torch.stack(steps), state
        if graph.carries:
            if not isinstance(state, Mapping | None):
                raise ArgumentTypeError(f"the state must be a dict with the keys {list(dict(graph.carries).values())}")
            outputs, _ = self._outputs({**(state or {}), **x}, None, lengths)
            state = {target: outputs[output] for output, target in graph.carries}
        else:
            if state is not None:
                refuse_partial_state(graph)
            bare = len(graph.nodes) == 1 and graph.timed and bool(graph.recurrent)
            outputs, finals = self._outputs(x, [state] if bare else state, lengths)
            state = finals[0] if bare else tuple(finals)
        free = {port.name: outputs[port.name] for port in graph.free_outputs}
        return (free if len(free) > 1 else free.popitem()[1]), state

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Take tensors by the source's names, and return all outputs likewise. A carried input may be left out."""
        given = dict(inputs)
        return self._outputs(given, None, given.pop(self.graph.lengths or "", None))[0]

    def current_graph(self) -> g.Graph:
        """The graph, with copies of the weights as they are now."""
        current: dict[str, Any] = {}
        nodes = []
        for node, key in zip(self.graph.nodes, self._keys, strict=True):
            if key not in current:
                current[key] = _operation_of(node.operation, self._module(key))
            new = replace(node.operation, stack=current[key]) if isinstance(node.operation, g.Scan) else current[key]
            nodes.append(replace(node, operation=new))
        return replace(self.graph, nodes=tuple(nodes))

    def _module(self, key: str) -> Any:
        return getattr(self.operations, key, None)

    def _outputs(self, inputs: Mapping[str, Any], starts: Any, lengths: Any) -> tuple[dict[str, Tensor], list[Any]]:
        graph, finals = self.graph, list[Any]()
        count = sum(isinstance(node.operation, g.Scan) and node.operation.along_time for node in graph.nodes)
        if starts is not None and not (isinstance(starts, tuple | list) and len(starts) == count):
            raise ArgumentError(f"the state must be a tuple with an entry for each of {count} recurrent layer(s)")
        values, extent = self._inputs(inputs, lengths)
        for (node, results), key in zip(graph, self._keys, strict=True):
            operands, clock = [values[each] for each in node.operands], graph.types[results[0]].clock
            if isinstance(node.operation, g.Scan):
                scan, stepped = node.operation, len(node.operation.stack.input_sizes) + node.operation.masked
                operands = [
                    each.expand(
                        1 if scan.along_time and index >= stepped else extent.frames(clock),
                        extent.batch,
                        *each.shape[2:],
                    )
                    for index, each in enumerate(operands)
                ]
                start = starts[len(finals)] if starts and scan.along_time else None
                found, final = operations.scan(scan, self._module(key), operands, extent.lengths_of(clock), start)
                finals += [final] * scan.along_time
            else:
                found = [self._result(node, self._module(key), operands, graph.types[results[0]], extent)]
            # Each value is zero past its rows' lengths, so the padding reaches no weight's gradient.
            values += [
                operations.filled(x, extent.lengths_of(graph.types[at].clock))
                for x, at in zip(found, results, strict=True)
            ]
        outputs = {}
        for port in graph.outputs:
            sizes = {"time": len(values[port.value]), "batch": extent.batch}
            value = values[port.value].expand(*sizes.values(), *port.shape)
            value = value.reshape((*(size for axis, size in sizes.items() if axis in port.axes), *port.shape))
            value = value.permute(np.argsort(port.time_first).tolist())
            outputs[port.name] = joined_hops(value, port, port.axes.index("time")) if port.merged else value
        return outputs, finals

    def _inputs(self, inputs: Mapping[str, Any], lengths: Any) -> tuple[list[Tensor], _Extent]:
        graph, zero, sizes = self.graph, self.get_buffer("zero"), dict[Any, int]()
        names = [port.name for port in graph.inputs]
        needed = {port.name for port in graph.free_inputs if port.value in graph.used_values}
        if not needed <= set(inputs) <= set(names):
            raise ArgumentError(f"the model takes the inputs {names!r:.200}, not {list(inputs)!r:.200}")
        values = []
        for port in graph.inputs:
            if port.name not in inputs:
                values.append(zero.expand(1, 1, *port.shape))
                continue
            x = torch.as_tensor(inputs[port.name], dtype=zero.dtype, device=zero.device)
            wanted = [
                sizes.setdefault(axis, size) if isinstance(axis, str) else axis
                for axis, size in zip(port.source_axes, x.shape, strict=False)
            ]
            if x.dim() != len(port.source_axes) or list(x.shape) != wanted:
                shape = tuple(sizes.get(axis, axis) for axis in port.source_axes)
                raise ArgumentError(f"{port.name!r:.80} must have the shape {shape}, not {tuple(x.shape)}")
            if port.merged:
                x = x.unflatten(port.axes.index("time"), (whole_hops(sizes["time"], port.hop), port.hop))
            leading = (x.shape[port.axes.index(axis)] if axis in port.axes else 1 for axis in ("time", "batch"))
            values.append(x.permute(port.time_first).reshape(*leading, *port.shape))
        hop = hop_of(graph)
        extent = _Extent(sizes.get("time", 1) // hop, sizes.get("batch", 1), None)
        refuse_long_rows(graph, extent.steps)
        if lengths is not None:
            steps = arguments.lengths(lengths, extent.batch, False).to(zero.device)
            padded_rows([whole_hops(each, hop) for each in steps.tolist()], extent.steps)
            extent = extent._replace(lengths=steps // hop)
        refuse_short_rows(graph, [extent.steps] if extent.lengths is None else extent.lengths.tolist())
        pairs = zip(values, graph.inputs, strict=True)
        return [operations.filled(x, extent.lengths_of(port.type.clock)) for x, port in pairs], extent

    def _result(
        self, node: g.GraphNode, module: Any, operands: list[Tensor], result: g.ValueType, extent: _Extent
    ) -> Tensor:
        if isinstance(node.operation, g.Constant):
            return module.values[None, None]
        x, frames = operands[0], extent.frames(result.clock)
        lengths = extent.lengths_of(self.graph.types[node.operands[-1]].clock)
        match node.operation:
            case g.Gather():
                batch = max(each.shape[1] for each in operands) if extent.batch else 0
                flat = [each[..., None].flatten(2).expand(frames, batch, -1) for each in operands]
                return torch.cat([*flat, x.new_zeros(frames, batch, 1)], 2)[:, :, module.values]
            case g.Pointwise(expression):
                operands = [operations.filled(each, extent.lengths_of(result.clock), steps=frames) for each in operands]
                y = operations.pointwise(expression, operands, len(result.shape))
                return y.expand(frames, math.prod({each.shape[1] for each in operands}), *result.shape)
            case g.Reduce(kind, axes):
                return (torch.sum if kind == "sum" else torch.amax)(x, [each + 2 for each in axes], True) if axes else x
            case g.Embedding():
                return module(x.long())
            case g.Window():
                return operations.window(node.operation, operations.filled(x, lengths, node.operation.fill), frames)
            case g.Accumulate(kind):
                return x.cumsum(0) if kind == "sum" else x.cummax(0).values
            case g.Last():
                padded = torch.cat([x.new_zeros(1, *x.shape[1:]), x])
                return padded[-1:] if lengths is None else padded[lengths, torch.arange(len(lengths))][None]
            case g.Reverse():
                return operations.reversed_rows(x, lengths)
            case g.Attend(causal):
                return operations.attention(causal, operands, lengths)
        return module(x)


def _module_of(operation: Any, dtype: torch.dtype) -> torch.nn.Module | None:
    match operation:
        case g.Constant(array, trainable):
            return operations.Values(torch.tensor(np.array(array), dtype=dtype), trainable)
        case g.Gather(index):
            return operations.Values(torch.tensor(np.array(index), dtype=torch.int64), False)
        case g.Convolution():
            return operations.ChannelsLastConvolution(operation, dtype)
        case g.RecurrentStack():  # The scan flips the output itself, since it may have to undo a mask first.
            return module_of(replace(operation, flip_output=False), False, dtype)
    return module_of(operation, False, dtype) if isinstance(operation, g.Layer) else None


def _operation_of(operation: g.Operation, module: Any) -> Any:
    """With the module's weights. A scan gives its stack."""
    match operation:
        case g.Constant():
            return replace(operation, array=array_of(module.values))
        case g.Convolution():
            return replace(operation, weight=array_of(module.weight), bias=array_of(module.bias))
        case g.Scan(stack):
            return replace(layer_of(module), flip_output=stack.flip_output)  # type: ignore[arg-type]
        case g.Linear() | g.Embedding() | g.LayerNorm():
            return layer_of(module)
    return operation
