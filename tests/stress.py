"""Checks too long for every run: `pytest tests/stress.py`. GRUKIT_STRESS multiplies their size."""

import gc
import os
import random
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from kernel_cases import Kernel
from networks import chain, expected

from grukit import nn
from grukit.cells import CELLS, ONE_SIZE_CELLS
from grukit.runtime import Model

SCALE = float(os.environ.get("GRUKIT_STRESS", 1))


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


@pytest.mark.parametrize("seed", range(int(100 * SCALE)))
def test_twenty_random_calls_of_a_random_kernel(seed):
    draw = random.Random(seed)
    name = draw.choice(sorted(ONE_SIZE_CELLS))
    options = {"layer_norm": draw.random() < 0.25}
    if "activation" in CELLS[name].defaults and name != "libru":
        options["activation"] = draw.choice(["tanh", "relu", "leaky_relu", "elu", "selu", "softplus", "softsign"])
    if name != "rnn":
        options["gate_activation"] = draw.choice(["sigmoid", "hard_sigmoid"])
    # In float32, a value can land on the other side of a kink, and a norm over few units magnifies rounding.
    smooth = set(options.values()) <= {False, "tanh", "softsign", "sigmoid"} and name != "sligru"
    kernel = Kernel(
        name,
        inputs=draw.choice([1, draw.randint(2, 20), draw.randint(21, 130)]),
        hidden=draw.choice([draw.randint(1, 9), draw.randint(10, 40), draw.randint(41, 150)]),
        reverse=draw.choice([(False,), (True,), (False, True)]),
        dropout=name != "mingru" and draw.random() < 0.3,
        dtype=torch.float32 if smooth else torch.float64,
        bits=draw.choice(["128", "256", "512"]),
        options=options,
    )
    for call in range(20):
        kernel.check(20 * seed + call)


def test_a_million_steps_neither_drift_nor_leak():
    network = chain()
    stream, frames = Model(network).stream(), np.random.default_rng(0).normal(size=(1000, 5)).astype(np.float32)
    sizes = []
    for _ in range(int(1000 * SCALE)):
        outputs = [stream.step(frame) for frame in frames]
        sizes += [resident_megabytes()] if len(sizes) < 2 else []
    assert resident_megabytes() < sizes[-1] + 2
    settled = expected(network, np.tile(frames, (2, 1))[:, None])[0][1000:, 0]
    np.testing.assert_allclose(outputs, settled, atol=1e-5)


def test_a_thousand_different_layers_in_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GRUKIT_CACHE_DIR", str(tmp_path))
    count = int(1000 * SCALE)
    for index in range(count):
        theirs, x = torch.nn.GRU(1 + index % 40, 1 + index // 40), torch.randn(3, 2, 1 + index % 40)
        ours = nn.GRU(theirs.input_size, theirs.hidden_size)
        ours.load_state_dict(theirs.state_dict())
        torch.testing.assert_close(ours(x), theirs(x))
        if index == 300:  # by now, the caches in memory are full
            before = resident_megabytes()
    assert count <= 300 or resident_megabytes() - before < 0.1 * (count - 300)
