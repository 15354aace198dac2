"""What a model that listens without end is asked for: at any moment, the answer of the latest example."""

from typing import Any

import torch

from grukit.tasks.builtin.inputs.listening import Scene
from grukit.tasks.builtin.labelling.model import Labeller

ENDING = 0.25  # the last share of an example, in which its answer is already wanted


def followed(
    model: Labeller, scene: Scene, targets: torch.Tensor, state: Any, earlier: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, tuple[Any, torch.Tensor]]:
    """The scores at some steps of each row and their targets, and the `state` and `earlier` of the next batch.

    `earlier` has the latest target of each row of the batch before, or NaN where it has had none.
    """
    states, final = model.recur(scene.steps, scene.lengths, scene.carried_on(state))
    count, starts, ends = len(targets), scene.starts, scene.ends
    before = torch.cat([earlier, torch.tensor([torch.nan])])[scene.sources]
    own, after = torch.arange(count), scene.lengths[:count] - ends
    # Each has some rows, their first step, the number of steps to draw one from, and their targets.
    spans: list[tuple[Any, ...]] = [
        (own, ends, 1, targets),
        (own, ends, -ENDING * (ends - starts[:count]), targets),
        *[(own, ends, after, targets)] * 2,
        (torch.arange(len(starts)), 0, starts, before.where(starts > 0, torch.nan)),
        *[(torch.arange(count, len(starts)), 0, starts[count:], before[count:])] * 3,
    ]
    rows, wanted = torch.cat([span[0] for span in spans]), torch.cat([span[3] for span in spans])
    steps = torch.cat([first + (torch.rand(len(each)) * reach).long() for each, first, reach, _ in spans])
    known = ~wanted.isnan()
    scores = model.output(model.dropout(states[rows[known], steps[known]]))
    return scores, wanted[known], (final, torch.cat([targets, before[count:]]))
