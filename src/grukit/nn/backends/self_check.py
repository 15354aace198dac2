"""A comparison of generated kernels with the plain operations, before the kernels are trusted on a device."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from grukit.nn.backends.interface import Call, Kernels, mask_shape, state_shapes
from grukit.nn.backends.plain import PlainTorch
from grukit.nn.backends.timeline import Timeline

STEPS, LENGTHS = 3, (2, 3, 1)
# A gradient jumps where a kink such as ReLU's is crossed, and rounding may decide that. A fault shows on every input.
ATTEMPTS = 3


def disagreement(kernels: Kernels, device: torch.device, dtype: torch.dtype, tolerance: float) -> str | None:
    """Why the kernels cannot be trusted, or None if small calls of each form give the right results and gradients."""
    # On a thread of its own, the check is outside whatever the caller is in: a trace, a mode, autocast or no_grad.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(_disagreement, kernels, device, dtype, tolerance).result()


def _disagreement(kernels: Kernels, device: torch.device, dtype: torch.dtype, tolerance: float) -> str | None:
    generator, name = torch.Generator().manual_seed(0), f"its {kernels.name} kernels for {dtype} on {device}"
    for form in ("whole", "padded", "packed"):
        calls = (_drawn_call(kernels, form, device, dtype, generator) for _ in range(ATTEMPTS))
        try:
            if not any(_agrees(kernels, call, tolerance, generator) for call in calls):
                return f"{name} gave wrong results on a small test input. Please report this"
        except Exception as error:  # a compiler or a driver may raise anything
            return f"{name} failed on a small test input with {error!r:.300}. Please report this"
    return None


def _drawn_call(
    kernels: Kernels, form: str, device: torch.device, dtype: torch.dtype, generator: torch.Generator
) -> Call:
    def drawn(*shape: int, low: float = -1, scale: float = 1) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(low, 1, generator=generator)
        return (values * scale).to(device)

    recurrence, batch, lengths = kernels.recurrence, len(LENGTHS), torch.tensor(LENGTHS, device="cpu")
    leading = (sum(LENGTHS),) if form == "packed" else (STEPS, batch)
    batch_sizes = (lengths > torch.arange(STEPS, device="cpu")[:, None]).sum(1) if form == "packed" else None
    resets = None if form == "whole" else drawn(*leading) > 0.4
    timeline = Timeline(STEPS, batch, lengths if form == "padded" else None, batch_sizes, resets).checked(leading[0])
    weights = [drawn(*shape, scale=shape[-1] ** -0.5 if shape[1:] else 1) for shape in recurrence.shapes]
    weights += [-each for each in weights] * (len(recurrence.reverse) - 1)
    shapes = state_shapes(recurrence, batch, is_cell=False)
    states = [] if form == "whole" else [drawn(*shape, low=0.1) for shape in shapes]
    mask = drawn(*mask_shape(recurrence, batch), low=0.5) if recurrence.equations.uses("mask") else None
    x = drawn(*leading, recurrence.frame_size)
    return Call(x.to(dtype), [each.to(dtype) for each in weights], states, timeline, mask)


def _agrees(kernels: Kernels, call: Call, tolerance: float, generator: torch.Generator) -> bool:
    results, saved = kernels.forward(call, True)
    assert saved is not None
    seeds = [torch.randn(each.shape, generator=generator, device="cpu").to(each) for each in results]
    found = [*results, *kernels.backward(call, saved, seeds, True, True), *kernels.run(call)]

    inputs = [each.detach().float().requires_grad_() for each in call.inputs]
    expected = PlainTorch(kernels.recurrence).run(call.with_inputs(inputs))
    loss = torch.stack([(each * seed).sum() for each, seed in zip(expected, seeds, strict=True)]).sum()
    wanted = [*expected, *torch.autograd.grad(loss, inputs, materialize_grads=True), *expected]
    return all(_close(got, want.detach(), tolerance) for got, want in zip(found, wanted, strict=True))


def _close(got: Tensor | None, want: Tensor, tolerance: float) -> bool:
    finite = want.isfinite()  # a user's cell need not be defined on random weights
    if got is None or got.shape != want.shape:
        return False
    return bool((got - want)[finite].norm() <= tolerance * (want[finite].norm() + 0.1))
