"""The tables of the benchmark: their shapes, their peers and the ratios that they show."""

from collections.abc import Sequence
from typing import Any

from grukit.bench.cases import NOISY_FRAMES, WEIGHT_SETS, Job, Shape
from grukit.bench.model_cases import SEQUENCE_FRAMES
from grukit.bench.peers import ROOFLINE
from grukit.bench.tables import LARGE, MEDIUM, SHAPES, Column, Figure, Section, cost, varied
from grukit.bench.wide import WIDE
from grukit.cells import ONE_SIZE_CELLS
from grukit.errors import ArgumentError

AGENTS = [Shape(128, 1, 8, 32), Shape(128, 16, 8, 32), Shape(64, 128, 16, 64), Shape(128, 16, 64, 128)]  # of RL
DECODERS = [Shape(30, 16, 600, 600), Shape(30, 64, 1024, 1024)]
OTHER_CELLS = tuple(name for name in ONE_SIZE_CELLS if name not in ("gru", "lstm", "rnn"))
CELL_PEERS = {"grukit": Column("layer's cell"), "torch": Column("torch's cell")}
LAYER, RUNTIME = {"grukit": Column("layer")}, {"grukit": Column("runtime")}
TORCH, LOOP = {"torch": Column("torch")}, {"torch loop": Column("torch loop")}
ENGINES = {name: Column(name) for name in ("ONNX Runtime", "OpenVINO")}
MODEL_PEERS = {name: Column(f"{name} on a model") for name in ("grukit", "ONNX Runtime", "OpenVINO", "tract")}
_MODEL_JOBS: dict[str, Job] = {
    "Whole models: one frame, on one thread": "step",
    f"Whole models: {SEQUENCE_FRAMES} frames, on one thread": "sequence",
}
_LAYER_JOBS: dict[str, Job] = {"forward and backward": "train", "no gradient": "sequence"}
RAGGED = {"ragged": varied("layer", lengths="ragged"), "packed": varied("layer", lengths="ragged", packed=True)}
OPTIONS = {
    "lengths": varied("layer", lengths="full"),
    **RAGGED,
    "resets": varied("layer", resets=True),
    "dropout": varied("layer", recurrent_dropout=0.2),
    "layer norm": varied("layer", layer_norm=True),
}


def _against(*peers: str, denominator: str = "grukit") -> Figure:
    return Figure(f"× {peers[0]}" if len(peers) == 1 else "× faster peer", peers, denominator)


def _share_of_peak(title: str, job: Job, peer: str) -> Section:
    columns = {"grukit": Column(peer), ROOFLINE: Column(ROOFLINE)}
    figures = [Figure("share", (ROOFLINE,))]
    return Section(title, (job,), columns, figures, where=lambda shape: shape.batch >= 32 and shape.hidden >= 256)


def _growth(title: str, method: Any) -> Section:
    columns = {
        "given": Column("layer"),
        "10× length": Column("layer", lambda case: case.resized(time=10 * case.shape.time)),
        "10× batch": Column("layer", lambda case: case.resized(batch=10 * case.shape.batch)),
    }
    figures = [cost(name, "given") for name in list(columns)[1:]]
    return Section(title, ("train", "sequence"), columns, figures, MEDIUM[1:], method=method)


def _silence(title: str, peer: str, *jobs: Job) -> Section:
    columns = {"noise": varied(peer, bias=False), "silence": varied(peer, bias=False, silent=True)}
    return Section(title, jobs, columns, [cost("silence", "noise")], [Shape(NOISY_FRAMES + 20_000, 1, 24, 48)])


def _first_call(title: str, peer: str, *jobs: Job) -> Section:
    columns = {"compiling": Column(peer), "cached": Column(peer)}
    figures = [cost("compiling", None), cost("cached", None)]
    return Section(title, jobs, columns, figures, [Shape(20, 2, 64, 128)], method="first call")


def _in_jax(title: str, jobs: tuple[Job, ...], transform: str = "", resets: bool = False) -> Section:
    peers = {"grukit": "grukit.jax", "JAX": "JAX"}
    columns = {name: varied(peer, transform=transform, resets=resets) for name, peer in peers.items()}
    if not transform:
        return Section(title, jobs, columns, [_against("JAX")], [*SHAPES["train"], Shape(20, 1, 8, 32), *AGENTS[:2]])
    return Section(title, jobs, columns, [_against("JAX")], AGENTS, lambda shape: max(shape[2:4]) <= 128)


def _in_keras(backend: str) -> Section:
    peers = {"grukit": f"grukit.keras on {backend}", "Keras": f"Keras on {backend}"}
    columns = {name: Column(peer) for name, peer in peers.items()}
    columns |= {f"{name}, masked": varied(peer, lengths="ragged") for name, peer in peers.items()}
    figures = [_against("Keras"), Figure("× masked", ("Keras, masked",), "grukit, masked")]
    return Section(
        f"grukit.keras under {backend}, forward and backward", ("train",), columns, figures, cells=("gru", "lstm")
    )


# A name on the command line stands for one or more tables.
SECTIONS: dict[str, list[Section]] = {
    "training": [
        Section(
            "nn.GRU, forward and backward",
            ("train",),
            LAYER | TORCH | {"JAX": Column("JAX")},
            [_against("torch"), _against("torch", "JAX")],
        )
    ],
    "sequences": [Section("Model on sequences", ("sequence",), RUNTIME | ENGINES, [_against(*ENGINES)])],
    "steps": [
        Section(
            "Stream.step",
            ("step",),
            RUNTIME | ENGINES,
            [
                _against(*ENGINES),
                Figure("× at hidden ≤ 64", tuple(ENGINES), where=lambda case: case.shape.hidden <= 64),
            ],
            tails=True,
        )
    ],
    "models": [
        Section(title, (job,), MODEL_PEERS, [Figure("× fastest peer", tuple(MODEL_PEERS)[1:])], whole_models=True)
        for title, job in _MODEL_JOBS.items()
    ],
    "cells": [
        Section(
            "The other cells, forward and backward",
            ("train",),
            LAYER | LOOP | {"our GRU": varied("layer", cell="gru")},
            [_against("torch loop"), cost("grukit", "our GRU")],
            cells=OTHER_CELLS,
        )
    ],
    "speechbrain": [
        Section(
            "nn.LiGRU, forward and backward",
            ("train",),
            LAYER | {"SpeechBrain": Column("SpeechBrain")},
            [_against("SpeechBrain")],
            where=lambda shape: shape.time * shape.batch < 10_000,  # its backward is quadratic in the length
            cells=("ligru",),
        )
    ],
    "lstm": [
        Section(f"nn.LSTM, {title}", (job,), LAYER | TORCH, [_against("torch")], cells=("lstm",))
        for title, job in _LAYER_JOBS.items()
    ],
    "autocast": [
        Section(
            "Training under autocast to bfloat16",
            ("train",),
            {"grukit": varied("layer", precision="autocast"), "torch": varied("torch", precision="autocast")}
            | {"our float32": Column("layer")},
            [_against("torch"), _against("our float32")],
            [MEDIUM[1], Shape(90, 24, 100, 160), *LARGE],
            cells=("gru", "lstm"),
        )
    ],
    "penalty": [
        Section(
            "A gradient penalty, which takes second derivatives",
            ("train",),
            {"grukit": varied("layer", order=2), "torch": varied("torch", order=2)},
            [_against("torch")],
            [Shape(50, 16, 16, 64), MEDIUM[1], Shape(20, 64, 256, 256)],
            cells=("gru", "lstm"),
        )
    ],
    "jax": [
        _in_jax("grukit.jax, forward and backward", ("train",)),
        _in_jax("grukit.jax under vmap over rows, with resets", ("train",), "rows", resets=True),
        _in_jax(f"grukit.jax under vmap over {WEIGHT_SETS} sets of weights", ("train",), "weights"),
        _in_jax("grukit.jax as single steps under vmap inside a scan", ("sequence", "train"), "steps", resets=True),
    ],
    "keras": [_in_keras("JAX"), _in_keras("torch")],
    "int8": [
        Section(
            "Model and Stream.step in int8",
            ("sequence", "step"),
            {name: varied("runtime", precision=name) for name in ("int8", "bfloat16")}
            | ENGINES
            | {"torch int8": varied("torch int8", precision="int8")},
            [
                Figure("× float32 peer", tuple(ENGINES), "int8"),
                _against("torch int8", denominator="int8"),
                Figure("bfloat16 × peer", tuple(ENGINES), "bfloat16"),
            ],
            where=lambda shape: shape.hidden >= 256,
        )
    ],
    "pruned": [
        Section(
            f"Stream.step in {precision}, with a tenth of the blocks of each matrix",
            ("step",),
            {
                "grukit": varied("runtime", precision=precision, density=0.1),
                "our dense step": varied("runtime", precision=precision),
                "ONNX Runtime": varied("ONNX Runtime", density=0.1),
            },
            [_against("our dense step"), _against("ONNX Runtime")],
            [Shape(1, 1, size, size) for size in (256, 512, 1024)],
        )
        for precision in ("float32", "int8")
    ],
    "one-step": [
        *(
            Section(f"{title}, no gradient", ("step",), columns, [_against("torch")], [*SHAPES["step"], *DECODERS])
            for title, columns in {"nn.GRU at one step": LAYER | TORCH, "nn.GRUCell": CELL_PEERS}.items()
        ),
        Section(
            "A loop of nn.GRUCell, forward and backward",
            ("train",),
            CELL_PEERS,
            [_against("torch")],
            [AGENTS[0], *MEDIUM, DECODERS[0]],
        ),
    ],
    "options": [
        Section(
            "The options of nn.GRU, forward and backward, as multiples of the plain call",
            ("train",),
            {"plain": Column("layer")} | OPTIONS,
            [cost(name, "plain")._replace(title=name) for name in OPTIONS],
            [Shape(128, 8, 88, 46), Shape(200, 1, 64, 128), MEDIUM[1], LARGE[0]],
        )
    ],
    "packed": [
        Section(
            "Long packed input, forward and backward",
            ("train",),
            {"padded": Column("layer")} | RAGGED,
            [cost("packed", "padded")],
            [Shape(4000, 16, 32, 64)],
        )
    ],
    "silence": [
        _silence("Silent frames in nn.GRU", "layer", "train"),
        _silence("Silent frames in Model and Stream", "runtime", "sequence", "step"),
    ],
    "peak": [
        _share_of_peak("Model against the arithmetic peak", "sequence", "runtime"),
        _share_of_peak("Training against the arithmetic peak", "train", "layer"),
    ],
    "memory": [
        Section("Peak memory of training", ("train",), LAYER | TORCH, [cost("grukit", "torch")], method="memory")
    ],
    "growth": [_growth("Growth of nn.GRU's time", "time"), _growth("Growth of nn.GRU's peak memory", "memory")],
    "start": [
        _first_call("The first call of nn.GRU", "layer", "train", "sequence"),
        _first_call("The first call of Model", "runtime", "sequence"),
        Section(
            "Start Python, import grukit, load a model and take a step",
            ("step",),
            {"cached": Column("new process")},
            [cost("cached", None)],
            [Shape(1, 1, 114, 96)],
        ),
    ],
    "wide": [WIDE],
    "gpu": [
        Section(
            "nn.GRU against cuDNN, forward and backward",
            ("train",),
            LAYER | TORCH | {"packed": RAGGED["packed"], "torch packed": RAGGED["packed"]._replace(peer="torch")},
            [_against("torch"), _against("torch packed", denominator="packed")],
        ),
        Section(
            "The other cells on a GPU, forward and backward",
            ("train",),
            LAYER | LOOP,
            [_against("torch loop")],
            cells=OTHER_CELLS,
        ),
    ],
}
QUICK = ("training", "sequences", "steps")


def named(names: Sequence[str], device: str) -> list[str]:
    """The sections that these names ask for. A GPU has only its own."""
    offered = [name for name in SECTIONS if (name == "gpu") == (device != "cpu")]
    if unknown := [name for name in names if name not in ("all", *offered)]:
        raise ArgumentError(f"there is no section {unknown[0]!r} on {device}: choose from all, {', '.join(offered)}")
    if "all" in names or device != "cpu":
        return offered
    return list(dict.fromkeys(names or QUICK))
