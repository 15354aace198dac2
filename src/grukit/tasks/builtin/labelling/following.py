"""What a model that listens without end is asked for: at any moment, the answer of the latest example."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import softplus

from grukit.tasks.builtin.inputs.listening import Scene
from grukit.tasks.builtin.labelling.model import Labeller

ENDING = 0.25  # the last share of an example, in which its answer is already wanted
SETTLING = 8  # steps after a recording, in which the latch may still be open


class Carried(NamedTuple):
    """What one batch leaves to the next."""

    state: Any = None
    targets: torch.Tensor = torch.zeros(0)  # of each row's latest example, or NaN where it has had none


def following_loss(
    model: Labeller, scene: Scene, targets: torch.Tensor, carried: Carried, summed_loss: Callable[..., torch.Tensor]
) -> tuple[torch.Tensor, int, Carried]:
    """The loss summed over a few steps of each row, and their number."""
    states, final = model.recur(scene.steps, scene.lengths, scene.carried_on(carried.state))
    count, starts, ends = len(targets), scene.starts, scene.ends
    before = torch.cat([carried.targets, torch.tensor([torch.nan])])[scene.sources]
    own, after = torch.arange(count), scene.lengths[:count] - ends
    # Each has some rows, their first step, the number of steps to draw one from, and their targets.
    spans: list[tuple[Any, ...]] = [
        (own, ends, 1, targets),
        (own, ends, -ENDING * (ends - starts[:count]), targets),
        *[(own, ends, after, targets)] * 2,
        (torch.arange(len(starts)), 0, starts, before.where(starts > 0, torch.nan)),
    ]
    rows, wanted = torch.cat([span[0] for span in spans]), torch.cat([span[3] for span in spans])
    steps = torch.cat([first + (torch.rand(len(each)) * reach).long() for each, first, reach, _ in spans])
    chosen, known = states[rows, steps], ~wanted.isnan()
    loss = summed_loss(model.output(model.dropout(chosen[known])), wanted[known].to(chosen))
    if model.latch is not None:  # It is open as an example ends, and shut at every step of an idle row.
        opened, idle = model.latch(chosen[: 2 * count]), model.latch(states[count:, SETTLING:]).amax(dim=1)
        loss = loss + softplus(-opened).sum() + 2 * softplus(idle).sum()
    return loss, int(known.sum()), Carried(final, torch.cat([targets, before[count:]]))
