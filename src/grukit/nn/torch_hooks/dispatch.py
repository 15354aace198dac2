"""How one layer's call reaches its back end: directly, or in the form that whatever watches it understands."""

import torch

from grukit.graph import Recurrence
from grukit.nn import storage
from grukit.nn.backends import choice
from grukit.nn.backends.cudnn import TorchFunction
from grukit.nn.backends.interface import Call, Kernels, Results
from grukit.nn.torch_hooks import autograd, operators, private


def run(key: str, call: Call) -> Results:
    """The output and the final states of the layer with this `Recurrence.key`."""
    inputs = call.inputs
    if private.eager() and autograd.PLAIN_TYPES.issuperset(map(type, inputs)) and not call.x.is_meta:
        backend = choice.for_call(key, call)
        if not autograd.needs_gradients(inputs):
            return backend.run(call)
        return autograd.recorded(backend, call, operators.OperatorKernels)
    # The order of these questions matters: another is silently wrong under some transform.
    if torch.compiler.is_compiling():
        return operators.run(key, call)
    recurrence = Recurrence.from_key(key)
    if private.only_grad() and isinstance(backend := choice.for_tensors(key, call.x.device, call.x.dtype), Kernels):
        return autograd.recorded_under_grad(backend, call, operators.OperatorKernels)
    if private.transformed():
        return operators.run_transformed(recurrence, call)
    if torch.jit.is_tracing():
        if torch.onnx.is_in_onnx_export():  # this exporter does not look inside an operator
            return operators.run_for_onnx(recurrence, call)
        if storage.torch_function(recurrence) and call.timeline.lengths is None and call.timeline.resets is None:
            return TorchFunction(recurrence).run(call)  # so that the traced file loads in libtorch
    return operators.run(key, call)


def takes_whole_stack(key: str, call: Call) -> bool:
    """Whether `run` can be given the weights and states of all layers of a stack, with the first layer's key."""
    return (
        private.eager() and autograd.PLAIN_TYPES.issuperset(map(type, call.inputs)) and choice.goes_to_cudnn(key, call)
    )
