"""One call of a layer against the float64 reference: the output, the final states and every gradient."""

import reference
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from grukit import nn
from grukit.cells import CELLS

TOLERANCES = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}  # of the largest expected value
INPUTS = 3


def listed(state):
    return list(state) if isinstance(state, tuple) else [state]


def agree(results, expected, tolerance):
    for got, want in zip(results, expected, strict=True):
        scale = max(want.detach().abs().max().item(), 0.1) if want.numel() else 1
        torch.testing.assert_close(reference.double(got), reference.double(want), rtol=0, atol=tolerance * scale)


def check(
    cell,
    device,
    *,
    hidden=5,
    steps=3,
    lengths=(3, 1),
    rows="lengths",  # or "whole", or "packed"
    given=True,
    resets=(),  # (time, row) pairs
    dtype=torch.float32,
    tolerance=None,
    training=True,
    options=None,
    **arguments,
):
    """`cell` is a name, or a pair of a cell and the same for the reference. Returns the layer."""
    torch.manual_seed(0)
    cell, oracle = (CELLS[cell], cell) if isinstance(cell, str) else cell
    options, batch = options or {}, len(lengths)
    layer = nn.Recurrent(cell, INPUTS, hidden, **arguments, **options)
    for each in layer.parameters():
        if each.dim() == 1:
            each.data += 0.3 * torch.randn_like(each)
    layer.to(device, dtype).train(training)
    count, directions = layer.num_layers * len(layer.directions), layer.directions
    masks = None
    if layer.recurrent_dropout:
        masks = (torch.rand(count, batch, hidden) < 0.7) * 1.25
        by_layer = iter(masks.to(device).split(len(directions)))
        layer._mask = lambda *_: next(by_layer)

    def drawn(*shape, low=-1):
        return torch.empty(shape).uniform_(low, 1).to(device, dtype).requires_grad_()

    x = drawn(steps, batch, INPUTS)
    states = [drawn(count, batch, hidden, low=0.1) for _ in cell.states] if given else []
    hx = None if not given else tuple(states) if len(states) > 1 else states[0]
    lengths = torch.tensor([steps] * batch if rows == "whole" else lengths, dtype=torch.int64)
    flags = torch.zeros(steps, batch, dtype=torch.bool, device=device) if resets else None
    for place in resets:
        flags[place] = True

    padded = x.masked_fill((torch.arange(steps)[:, None] >= lengths)[..., None].to(device), torch.nan)
    if rows == "packed":
        packed = [each if each is None else pack_padded_sequence(each, lengths, False, False) for each in (x, flags)]
        output, final = layer(packed[0], hx, resets=packed[1])
        output = pad_packed_sequence(output, total_length=steps)[0]
    else:
        output, final = layer(padded, hx, None if rows == "whole" else lengths, flags)
    assert output.dtype == dtype

    places = [(index, reverse) for index in range(layer.num_layers) for reverse in directions]
    weights = [layer.weights(*place) | layer.statistics(*place) for place in places]
    want, wanted_final = reference.run(
        oracle, weights, x, hx, lengths, flags, reverse=directions, masks=masks, training=training, **options
    )
    results, expected = [output, *listed(final)], [want, *listed(wanted_final)]
    tolerance = tolerance or TOLERANCES[dtype]
    agree(results, expected, tolerance)
    seeds = [torch.randn(each.shape, dtype=torch.float64) for each in results]

    def gradients(values):
        loss = sum((reference.double(value) * seed).sum() for value, seed in zip(values, seeds, strict=True))
        return torch.autograd.grad(loss, [x, *states, *layer.parameters()], materialize_grads=True)

    agree(gradients(results), gradients(expected), tolerance)
    return layer
