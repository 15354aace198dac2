"""A whole network as one kernel: a block of rows goes through all stages, a window of time after another."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from grukit.cpu.codegen.ir import Index, larger, loop
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import whole_lines
from grukit.cpu.kernels.multiply_add import dot_for
from grukit.cpu.kernels.row_block import Frames
from grukit.cpu.programs.operations import Framewise, Lookup, Scope, Stage, StatePlace, Sweeps, WeightStore
from grukit.cpu.threads.cost_model import Chunks, Load
from grukit.graph import Activation, Embedding, LayerNorm, Linear, Network, RecurrentStack


def state_places(network: Network) -> list[StatePlace]:
    """Of each recurrent stack. A row's state of all zeros is a fresh start."""
    places: list[StatePlace] = []
    for stack in network.recurrent:
        shape = len(stack.equations.states), len(stack.weights), stack.hidden_size
        places.append(StatePlace(places[-1].values.stop if places else 0, shape))
    return places


class Chain:
    def __init__(self, network: Network, precision: str, target: Target) -> None:
        self.store, self.stages = WeightStore(), list[Stage]()
        self.places, dot = state_places(network), dot_for(precision, target)
        self.state_size, places = self.places[-1].values.stop, iter(self.places)
        self.causal, self._cost = network.causal, dot.cost
        sizes = network.sizes
        for index, layer in enumerate(network.layers):
            if isinstance(layer, RecurrentStack):
                stack, place = layer.folded(), next(places)
                self.stages += [Sweeps(stack, each, place, self.store, dot, target) for each in range(stack.num_layers)]
            elif isinstance(layer, Embedding):
                self.stages.append(Lookup(layer, self.store, target))
            elif isinstance(layer, Linear) or not self.stages or not isinstance(self.stages[-1], Framewise):
                linear = layer if isinstance(layer, Linear) else None
                following: Any = network.layers[index + (linear is not None) :]
                after = list(takewhile(lambda each: isinstance(each, LayerNorm | Activation), following))
                self.stages.append(Framewise(sizes[index], linear, after, self.store, dot, target))
        self._between = whole_lines(max((stage.output_size for stage in self.stages[:-1]), default=0), "float")
        self._buffers = min(len(self.stages) - 1, 2)

    @property
    def load(self) -> Load:
        """Of its heaviest layer, which the split has to suit."""
        loads = [stage.sweep.load for stage in self.stages if isinstance(stage, Sweeps)]
        load = max(loads, key=lambda load: load.recurrent_weights + load.other_weights)
        return Load(int(load.recurrent_weights * self._cost), int(load.other_weights * self._cost), *load[2:])

    def buffer_size(self, rows: Index, window: Index) -> Index:
        """For the frames between stages, at the start of the work area."""
        return self._buffers * rows * window * self._between

    def stage_size(self, rows: int, chunks: Chunks) -> int:
        return max(stage.work_size(rows, chunks) for stage in self.stages)

    def emit(self, scope: Scope, x: Frames, output: Frames, window: Index) -> None:
        """Unless the network is causal, `window` must cover all steps."""
        rows = scope.block.count
        buffers = [
            Frames(scope.work + index * rows * window * self._between, rows * self._between, self._between, local=True)
            for index in range(self._buffers)
        ]
        with loop(0, larger(scope.block.steps, 1), window) as start:  # even no steps give the initial state
            own = replace(
                scope, block=scope.block.window(start, window), work=scope.work + self.buffer_size(rows, window)
            )
            first, last = (each._replace(pointer=each.pointer + start * each.time_stride) for each in (x, output))
            sequences = [first, *(buffers[index % 2] for index in range(len(self.stages) - 1)), last]
            for stage, source, result in zip(self.stages, sequences, sequences[1:], strict=False):
                stage.emit(own, source, result)
