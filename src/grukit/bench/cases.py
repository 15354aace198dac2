"""A measurement of one recurrent layer. Its weights and inputs follow from a seed, so every process makes the same."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from grukit.cells import CELLS
from grukit.equations import Equations

Job = Literal["train", "sequence", "step"]
Weights = dict[str, np.ndarray]
NOISY_FRAMES = 50  # A silent case starts with this many frames of noise.
WEIGHT_SETS = 8  # in a case that maps over weights
PRUNED_BLOCK = 16, 4  # outputs by inputs
CHECKED_STEPS = 3  # A step's result is compared after this many, so that the state has an effect on it.


class Shape(NamedTuple):
    time: int
    batch: int
    input: int
    hidden: int
    directions: int = 1

    def __str__(self) -> str:
        return ",".join(map(str, self[:4])) + " bidirectional" * (self.directions == 2)


@dataclass(frozen=True)
class Case:
    job: Job
    shape: Shape
    cell: str = "gru"
    precision: str = "float32"  # "autocast" for torch's layers, or that of a model's weights
    order: int = 1  # of the derivatives in training
    lengths: Literal["", "full", "ragged"] = ""
    packed: bool = False
    resets: bool = False
    recurrent_dropout: float = 0.0
    layer_norm: bool = False
    bias: bool = True
    density: float = 1.0  # the share of each matrix's blocks that are not zero
    silent: bool = False  # without biases, silence lets the state decay into the denormal range
    # In JAX: mapped over single rows, mapped over sets of weights, or mapped single steps inside a scan.
    transform: Literal["", "rows", "weights", "steps"] = ""
    interface: str = ""  # its name in the section wide
    device: str = "cpu"
    threads: int = 1
    seed: int = 0

    def resized(self, **sizes: int) -> "Case":
        return replace(self, shape=self.shape._replace(**sizes))

    @property
    def label(self) -> str:
        return str(self.shape)

    @property
    def checked_calls(self) -> int:
        return CHECKED_STEPS if self.job == "step" else 1

    def as_data(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def agreement_key(self) -> "Case":
        """This is equal for cases whose results must agree."""
        return replace(self, precision="float32", packed=False, lengths="" if self.lengths == "full" else self.lengths)

    @property
    def equations(self) -> Equations:
        return CELLS[self.cell].trace(layer_norm=self.layer_norm)

    @property
    def operations(self) -> int:
        """The multiplications and additions of the matrix products. Backward has two products for each forward one."""
        time, batch, features, hidden, directions = self.shape
        columns = len(self.equations.input_matrices) * features + len(self.equations.recurrent_matrices) * hidden
        return 2 * time * batch * directions * hidden * columns * (3 if self.job == "train" else 1)

    def weights(self) -> list[Weights]:
        """Each direction's weights, by symbol. They are drawn as torch draws them, and gains are near one."""
        random, blocks, bound, equations = self._random(0), self._random(6), self.shape.hidden**-0.5, self.equations

        def drawn(symbol: str, shape: tuple[int, ...]) -> np.ndarray:
            values = random.uniform(-bound, bound, shape) + symbol.startswith("gain")
            if len(shape) == 2:
                kept = blocks.random(np.floor_divide(shape, PRUNED_BLOCK) + 1) < self.density
                values *= np.kron(kept, np.ones(PRUNED_BLOCK))[: shape[0], : shape[1]]
            return (values * (self.bias or symbol not in equations.biases)).astype(np.float32)

        input_sizes = self.shape.input, *(each.shape[-1] for each in self.further_inputs())
        shapes = sorted(equations.shapes(input_sizes, self.shape.hidden).items())
        return [{symbol: drawn(symbol, shape) for symbol, shape in shapes} for _ in range(self.shape.directions)]

    def x(self) -> np.ndarray:
        x = self._random(1).standard_normal(self.shape[:3], np.float32)
        if self.silent:
            x[NOISY_FRAMES:] = 0
        return x

    def further_inputs(self) -> list[np.ndarray]:
        """AUGRU's scores, or GRU-D's flags of what was observed and its times since then."""
        if self.cell == "augru":
            return [self._random(5).random((*self.shape[:2], 1), np.float32)]
        if self.cell == "grud":
            observed, times = self._random(5).random((2, *self.shape[:3]), np.float32)
            return [observed.round(), times]
        return []

    def output_gradient(self) -> np.ndarray:
        time, batch, _, hidden, directions = self.shape
        return self._random(2).standard_normal((time, batch, directions * hidden), np.float32)

    def row_lengths(self) -> np.ndarray:
        """Ragged rows are spread evenly from half the time axis to all of it, in no order."""
        time, batch = self.shape[:2]
        shortest = (time + 1) // 2 if self.lengths == "ragged" else time
        return self._random(3).permutation(np.linspace(time, shortest, batch).astype(np.int64))

    def reset_flags(self) -> np.ndarray:
        return self._random(4).random(self.shape[:2]) < 0.05

    def _random(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose])


class TimedCall(NamedTuple):
    """A peer's call for a case, in one of its settings. Only `run` is timed."""

    run: Callable[[], Any]
    # This turns what `run` returned into arrays that can be compared: the output, with time first. Training adds the
    # gradient of x, and the norm of all the weights' gradients, which does not depend on how a peer lays them out.
    results: Callable[[Any], Sequence[Any]] = lambda output: [output]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


Candidates = dict[str, TimedCall]  # by the name of their setting. A short trial picks the fastest.


def stacked(weights: Weights, prefix: str, gates: str) -> np.ndarray:
    return np.concatenate([weights[prefix + gate] for gate in gates])
