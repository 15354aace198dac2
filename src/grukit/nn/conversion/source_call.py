"""The inputs and outputs that a chain of layers has in its source, beside those of the layers' own call."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grukit.errors import ArgumentError, ModelError
from grukit.graph import Graph, Port
from grukit.nn.recurrent import Recurrent


class SourceCall:
    """`module.run` of the layers that `to_torch` gives. As `Model.run`, it takes and returns the source's names."""

    def __init__(self, module: torch.nn.Module, graph: Graph) -> None:
        self._module, self._input, self._output = module, graph.inputs[0].name, graph.outputs[0].name
        self._lengths, self._names, self._rearranged = graph.lengths, graph.state_names, graph.state_outputs
        self._sizes = _state_sizes(graph)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        known = [self._input, *filter(None, [self._lengths, *(name for name, _ in self._names)])]
        if self._input not in inputs or inputs.keys() - known:
            raise ArgumentError(f"the model takes the inputs {known!r:.200}, not {list(inputs)!r:.200}")
        given = {name: torch.as_tensor(each) for name, each in inputs.items()}
        names, starts = iter(self._names), list[Any]()
        for _, sizes in self._sizes:  # Beside a state that is given, a missing one is zero.
            found = [given.get(next(names, (None, None))[0] or "") for _ in sizes]
            if (first := next((each for each in found if each is not None), None)) is None:
                starts.append(None)
                continue
            full = [
                first.new_zeros(*first.shape[:-1], n) if x is None else x for x, n in zip(found, sizes, strict=True)
            ]
            starts.append(tuple(full) if len(full) > 1 else full[0])
        bare = isinstance(self._module, Recurrent)
        output, state = self._module(given[self._input], starts[0] if bare else starts, given.get(self._lengths or ""))
        finals = [x for entry in ([state] if bare else state) for x in (entry if isinstance(entry, tuple) else [entry])]
        outputs = {self._output: output} | {name: x for (_, name), x in zip(self._names, finals, strict=False) if name}
        by_row = torch.cat([layer for each in finals for layer in each], -1)
        for name, axes, places, fill in self._rearranged:
            shape = Port(name, 0, axes).shape
            filled = torch.cat([by_row, torch.full_like(by_row[..., :1], fill)], -1)
            value = filled[..., list(places)].reshape((*by_row.shape[:-1], *shape))
            if by_row.dim() > 1:
                value = value.movedim(0, axes.index("batch")) if "batch" in axes else by_row.new_full(shape, fill)
            outputs[name] = value
        return outputs

    def named(self, graph: Graph) -> Graph:
        """The graph of the module's layers, with the source's inputs and outputs."""
        if _state_sizes(graph) != self._sizes:
            raise ModelError(
                "its layers no longer have the states of its source's outputs: `del module.run` drops those"
            )
        return replace(
            graph,
            inputs=(replace(graph.inputs[0], name=self._input),),
            outputs=(replace(graph.outputs[0], name=self._output),),
            lengths=self._lengths,
            state_names=self._names,
            state_outputs=self._rearranged,
        )


def _state_sizes(graph: Graph) -> list[tuple[int, tuple[int, ...]]]:
    return [(len(stack.weights), stack.state_sizes) for stack in graph.recurrent]
