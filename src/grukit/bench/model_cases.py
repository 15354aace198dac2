"""A measurement of a whole model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grukit.bench.cases import CHECKED_STEPS, Job
from grukit.graph import Graph

SEQUENCE_FRAMES = 100


class PeerInput(NamedTuple):
    """An input of the ONNX model that the peers run."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    fill: int | None  # None for an input that is drawn at random, and that grukit gets too


@dataclass(frozen=True, eq=False)
class ModelCase:
    job: Job
    label: str
    graph: Graph  # what grukit runs
    onnx: bytes  # what the peers run, with fixed shapes
    inputs: tuple[PeerInput, ...]
    notes: tuple[str, ...] = ()
    seed: int = 0
    precision: str = "float32"

    @property
    def agreement_key(self) -> "ModelCase":
        return self

    @property
    def calls(self) -> int:
        """How often a peer calls its model for one result. A model that is one step takes a sequence frame by frame."""
        return SEQUENCE_FRAMES if self.job == "sequence" and not self.graph.timed else 1

    @property
    def checked_calls(self) -> int:
        """The peers of a model with a time axis remember nothing, so only their first frame equals a stream's."""
        return CHECKED_STEPS if self.job == "step" and not self.graph.timed else 1

    def frames(self) -> dict[str, np.ndarray]:
        """The random inputs, each with a first axis for `calls`."""
        random, tokens = np.random.default_rng(self.seed), self.graph.tokens
        drawn = {}
        for name, shape, dtype, fill in self.inputs:
            if fill is None:
                size = (self.calls, *shape)
                values = random.integers(tokens[name], size=size) if name in tokens else random.normal(0, 0.3, size)
                drawn[name] = values.astype(dtype)
        return drawn

    def as_data(self) -> dict[str, Any]:
        return {"job": self.job, "model": self.label, "seed": self.seed, "notes": self.notes}
