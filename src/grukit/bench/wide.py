"""The section that draws a call's interface, cell, options, precision and sizes together, to find the slowest."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from grukit.bench.cases import Case, Job, Shape
from grukit.bench.model_cases import ModelCase
from grukit.bench.tables import Column, Figure, Section
from grukit.cells import CELLS
from grukit.extras import needs

USUAL_CALLS = 45
MOST_MULTIPLY_ADDS = 5e8  # in one matrix's products with the frames of a call
OPTION_RATE = 0.3
STANDARD = ("gru", "lstm", "rnn")
OTHERS = tuple(name for name in CELLS if name not in STANDARD)
ENGINES = {name: name for name in ("ONNX Runtime", "OpenVINO")}
MODEL_PEERS = {name: f"{name} on a model" for name in ("grukit", "ONNX Runtime", "OpenVINO", "tract")}

# The fields of a case that each option sets, and the sizes.
OPTIONS: dict[str, tuple[dict[str, Any], dict[str, int]]] = {
    "autocast": ({"precision": "autocast"}, {}),
    "bidirectional": ({}, {"directions": 2}),
    "packed": ({"lengths": "ragged", "packed": True}, {}),
    "masked": ({"lengths": "ragged"}, {}),
    "resets": ({"resets": True}, {}),
    "vmap": ({"transform": "rows"}, {}),
    "int8": ({"precision": "int8"}, {}),
}


class Interface(NamedTuple):
    job: Job
    peers: Mapping[str, str]  # by column
    cells: Sequence[str] = ("gru",)
    options: Sequence[str] = ()  # those that the peers have too
    order: int = 1


_LAYERS, _CELLS = {"grukit": "layer", "torch": "torch"}, {"grukit": "layer's cell", "torch": "torch's cell"}
INTERFACES = {
    "layer, training": Interface("train", _LAYERS, STANDARD, ("autocast", "bidirectional", "packed")),
    "layer, inference": Interface("sequence", _LAYERS, STANDARD, ("autocast", "bidirectional")),
    "layer, one step": Interface("step", _LAYERS, STANDARD, ("autocast",)),
    "layer, gradient penalty": Interface("train", _LAYERS, STANDARD, ("bidirectional",), order=2),
    "cell": Interface("step", _CELLS, STANDARD, ("autocast",)),
    "loop of cells, training": Interface("train", _CELLS, STANDARD, ("autocast",)),
    "other layer, training": Interface("train", {"grukit": "layer", "torch loop": "torch loop"}, OTHERS),
    "Model": Interface("sequence", {"grukit": "runtime"} | ENGINES, options=("bidirectional", "int8")),
    "Stream.step": Interface("step", {"grukit": "runtime"} | ENGINES, options=("int8",)),
    "grukit.jax, training": Interface("train", {"grukit": "grukit.jax", "JAX": "JAX"}, options=("resets", "vmap")),
    **{
        f"grukit.keras on {name}, training": Interface(
            "train", {"grukit": f"grukit.keras on {name}", "Keras": f"Keras on {name}"}, STANDARD[:2], ("masked",)
        )
        for name in ("JAX", "torch")
    },
}


@dataclass(frozen=True)
class WideSection(Section):
    def cases(self, given: Sequence[Shape] = (), drawn: int = 0, only: Sequence[str] = (), **settings: Any) -> Any:
        """The interfaces take turns. Given shapes replace the drawn ones, and otherwise the example models follow."""
        source, names = random.Random(settings.get("seed", 0)), list(INTERFACES)
        for index in range(drawn or len(given) * len(names) or USUAL_CALLS):
            shape = given[index // len(names) % len(given)] if given else None
            yield _drawn_case(source, names[index % len(names)], shape, settings)
        if not given:
            yield from _whole_models(settings.get("seed", 0))

    def entries(self, case: Case | ModelCase) -> dict[str, tuple[str, Case | ModelCase]]:
        if isinstance(case, ModelCase):
            return {column: (peer, case) for column, peer in MODEL_PEERS.items()}
        theirs = replace(case, precision="float32") if case.precision == "int8" else case
        peers = INTERFACES[case.interface].peers
        return {column: (peer, case if column == "grukit" else theirs) for column, peer in peers.items()}

    def label(self, case: Case | ModelCase) -> str:
        if isinstance(case, ModelCase):
            return f"{case.label}, {'one frame' if case.job == 'step' else 'sequence'}"
        own = INTERFACES[case.interface].options
        options = [name for name in own if (fields := OPTIONS[name][0]) and replace(case, **fields) == case]
        return " ".join([f"{case.interface}:", case.cell, case.label, *options])


def _drawn_case(source: random.Random, name: str, shape: Shape | None, settings: Mapping[str, Any]) -> Case:
    interface = INTERFACES[name]
    shape = shape or _drawn_shape(source, interface.job)
    shape = shape._replace(time=1) if interface.job == "step" else shape
    case = Case(interface.job, shape, source.choice(interface.cells), order=interface.order, interface=name, **settings)
    for option in interface.options:
        if source.random() < OPTION_RATE:
            case = replace(case, **OPTIONS[option][0]).resized(**OPTIONS[option][1])
    return case


def _drawn_shape(source: random.Random, job: Job) -> Shape:
    """Sizes that are uniform in their logarithm."""
    limits = (1, 1) if job == "step" else (4, 400), (1, 256), (1, 1024), (4, 1024)
    while True:
        time, batch, features, hidden = (round(math.exp(source.uniform(*map(math.log, each)))) for each in limits)
        if time * max(batch, 8) * hidden * (features + hidden) <= MOST_MULTIPLY_ADDS:  # few rows wait for the weights
            return Shape(time, batch, features, hidden)


def _whole_models(seed: int) -> Iterator[ModelCase]:
    with needs("bench", "The section wide"):
        from grukit.bench import example_models
    yield from example_models.cases(seed)


_COLUMNS = {column: Column(peer) for each in INTERFACES.values() for column, peer in each.peers.items()}
_COLUMNS["tract"] = Column(MODEL_PEERS["tract"])
WIDE = WideSection(
    "Calls of every kind, the worst first",
    ("train", "sequence", "step"),
    _COLUMNS,
    [Figure("× fastest peer", tuple(_COLUMNS)[1:])],
    worst_first=True,
)
