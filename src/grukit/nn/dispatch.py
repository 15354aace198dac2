"""The order in which the ways to run a layer are tried. Simpler orders are silently wrong under some transform."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from grukit.graph import Recurrence
from grukit.nn import choice, cpu_backend, eager, gradients, lowering, operators, precision, transforms
from grukit.nn.backend import Call, Kernels, Result
from grukit.nn.cpu_backend import SizedKernels
from grukit.nn.transforms import PLAIN_TYPES

MISFITS = (ValueError, TypeError, RuntimeError, IndexError)  # raised at an argument that does not fit


class Runner:
    """Runs one layer of a stack. It remembers its kernels, and never a weight."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.recurrence = Recurrence.from_key(key)
        self._kernels: dict[tuple[torch.device, torch.dtype, str], Kernels | None] = {}
        self._sized_by_shape = lru_cache(maxsize=64)(self._sized_for)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.key,)

    def kernels(self, x: Tensor, bfloat16: bool = False) -> Kernels | None:
        forced = choice.forced()
        dtype = torch.bfloat16 if bfloat16 and forced in ("", "llvm") else x.dtype
        setting = x.device, dtype, forced
        try:
            return self._kernels[setting]
        except KeyError:
            return self._kernels.setdefault(setting, choice.kernels_for(self.recurrence, x.device, dtype))

    def run(self, call: Call, bfloat16: bool = False) -> Result:
        """`bfloat16`: the call is on the CPU in float32, but its user asked for no more than that precision."""
        if torch.compiler.is_compiling():
            return operators.run(self.key, call)
        if transforms.transformed():  # jvp through an operator would give zeros
            return operators.run_transformed(self.recurrence, call)
        inputs = [*map(transforms.unwrapped, call.inputs)]
        call = Call.of(inputs, len(call.weights), *call[3:])
        x = call.x
        if transforms.intercepted() or x.is_meta or not PLAIN_TYPES.issuperset(map(type, inputs)):
            if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():  # this exporter does not look inside
                return operators.lower_for_onnx(self.recurrence, call)
            return operators.run(self.key, call)
        if x.is_cuda and (result := through_cudnn([self], call)):
            return result
        kernels = self.kernels(x, bfloat16)
        if kernels is None:
            return lowering.run(self.recurrence, call)
        output, *finals = eager.run(self.key, kernels, call)
        return output, finals

    def quickly(
        self, inputs: Sequence[Any], lengths: Tensor | None = None, is_cell: bool = False
    ) -> Sequence[Tensor] | None:
        """The output and the final states of an eager call on a CPU, from x, the weights and any states, unchecked.

        A small call is mostly Python, so here the kernels' own checks are the only ones. None sends the caller the
        long way, which either converts the argument that did not fit or says what is wrong with it.

        For a cell, x is (batch, input), the state is (batch, hidden), and only the output comes back: adding and
        removing the time axis where autograd sees it would cost more than the step.
        """
        x = inputs[0]
        if not (PLAIN_TYPES.issuperset(map(type, inputs)) and x.is_cpu):
            return None
        try:
            sized = self._sized_by_shape(x.shape, x.dtype, is_cell, choice.forced())
            return None if sized is None else eager.run_sized(self.key, sized, inputs, lengths)
        except MISFITS:
            return None

    def _sized_for(self, shape: torch.Size, dtype: torch.dtype, is_cell: bool, forced: str) -> SizedKernels | None:
        """`forced` is only part of the cache's key. Without rows no kernel would run, so nothing would be checked."""
        if dtype not in precision.FULL or 0 in shape[-2:] or choice.backend_for(torch.device("cpu"), dtype) != "llvm":
            return None
        return cpu_backend.kernels(self.recurrence, dtype).sized_for(shape, is_cell)


def through_cudnn(runners: Sequence[Runner], call: Call) -> Result | None:
    """Some layers in one cuDNN call, where that is the faster way. The call has the weights and states of them all."""
    from grukit.nn import cudnn

    recurrences = [runner.recurrence for runner in runners]

    def plain(call: Call) -> Result:
        choice.warn_slow(gradients.WHY_RECOMPUTED)
        x, arrays, finals = call.x, len(call.weights) // len(runners), []
        for layer, states in enumerate(states_by_layer(call.states, len(runners))):
            weights = call.weights[layer * arrays : (layer + 1) * arrays]
            x, final = lowering.run(recurrences[layer], call._replace(x=x, weights=weights, states=states))
            finals.append(final)
        return x, joined_states(finals)

    return None if choice.forced() else cudnn.hand_over(recurrences, call, plain)


def states_by_layer(states: Sequence[Tensor] | None, layers: int) -> Sequence[Sequence[Tensor] | None]:
    if states is None or layers == 1:
        return [states] * layers
    parts = [each.chunk(layers) for each in states]
    return [[each[layer] for each in parts] for layer in range(layers)]


def joined_states(by_layer: list[list[Tensor]]) -> list[Tensor]:
    return by_layer[0] if len(by_layer) == 1 else [torch.cat(each) for each in zip(*by_layer, strict=True)]
