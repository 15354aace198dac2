"""A whole network as one kernel: a block of rows goes through all operations, a window of time after another."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from grukit.cpu.codegen.ir import Index, larger, loop, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import whole_lines
from grukit.cpu.kernels.dot_products import dot_for
from grukit.cpu.kernels.row_block import SequenceView
from grukit.cpu.programs.operations import Framewise, Lookup, Operation, RecurrentLayer, Scope, StatePlace, WeightStore
from grukit.cpu.threads.cost_model import Chunks, Workload
from grukit.graph import Activation, Embedding, LayerNorm, Linear, Network, RecurrentStack


def state_places(network: Network) -> list[StatePlace]:
    """Of each recurrent stack. A row's state of all zeros is a fresh start."""
    places: list[StatePlace] = []
    for stack in network.recurrent:
        shape = len(stack.equations.states), len(stack.weights), stack.hidden_size
        places.append(StatePlace(places[-1].values.stop if places else 0, shape))
    return places


class NetworkKernel:
    def __init__(self, network: Network, precision: str, target: Target) -> None:
        self.store, self.operations = WeightStore(), list[Operation]()
        self.places, dot = state_places(network), dot_for(precision, target)
        self.state_size, places = self.places[-1].values.stop, iter(self.places)
        self.causal, self._cost = network.causal, dot.cost
        sizes = network.sizes
        matrices = [each.weight for each in network.layers if isinstance(each, Linear)]
        scans = [weights for stack in network.recurrent for weights in stack.weights]
        weights = sum(each.size for each in (*matrices, *(array for scan in scans for array in scan.values())))
        self.total_workload = Workload(weights, 0, sum(sizes) * len(scans), 0, 0)  # a rough upper bound
        for index, layer in enumerate(network.layers):
            if isinstance(layer, RecurrentStack):
                stack, place = layer.folded(), next(places)
                self.operations += [
                    RecurrentLayer(stack, each, place, self.store, dot, target) for each in range(stack.num_layers)
                ]
            elif isinstance(layer, Embedding):
                self.operations.append(Lookup(layer, self.store, target))
            elif isinstance(layer, Linear) or not self.operations or not isinstance(self.operations[-1], Framewise):
                linear = layer if isinstance(layer, Linear) else None
                following: Any = network.layers[index + (linear is not None) :]
                after = list(takewhile(lambda each: isinstance(each, LayerNorm | Activation), following))
                self.operations.append(Framewise(sizes[index], linear, after, self.store, dot, target))
        self._between = whole_lines(
            max((operation.output_size for operation in self.operations[:-1]), default=0), "float"
        )
        self._buffers = min(len(self.operations) - 1, 2)

    @property
    def heaviest_workload(self) -> Workload:
        """The work of the heaviest recurrent layer, which decides how threads share the call."""
        layers = [operation.scan.workload for operation in self.operations if isinstance(operation, RecurrentLayer)]
        work = max(layers, key=lambda each: each.recurrent_weights + each.other_weights)
        return Workload(int(work.recurrent_weights * self._cost), int(work.other_weights * self._cost), *work[2:])

    def buffer_size(self, rows: Index, window: Index) -> Index:
        """For the frames between operations, at the start of the work area."""
        return self._buffers * rows * window * self._between

    def scratch_size(self, rows: int, chunks: Chunks) -> int:
        return max(operation.work_size(rows, chunks) for operation in self.operations)

    def emit(self, scope: Scope, x: SequenceView, output: SequenceView, window: Index) -> None:
        """Unless the network is causal, `window` must cover all steps."""
        rows = scope.block.count
        buffers = [
            SequenceView(
                scope.work + index * rows * window * self._between, rows * self._between, self._between, local=True
            )
            for index in range(self._buffers)
        ]
        # Even a call without steps runs once, to give the initial state.
        with loop(0, larger(scope.block.steps, 1), window) as start, when(scope.group.running):
            own = replace(
                scope, block=scope.block.window(start, window), work=scope.work + self.buffer_size(rows, window)
            )
            first, last = (each._replace(pointer=each.pointer + start * each.time_stride) for each in (x, output))
            sequences = [first, *(buffers[index % 2] for index in range(len(self.operations) - 1)), last]
            for operation, source, result in zip(self.operations, sequences, sequences[1:], strict=False):
                operation.emit(own, source, result)
