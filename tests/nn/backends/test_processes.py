"""Threads, processes, the kernel cache and sizes at the edge."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from layer_checks import close, equal, inputs, make, with_gradients

from grukit import nn

SCENARIOS = Path(__file__).with_name("scenarios.py")


def scenario(name, *arguments, **environment):
    """Runs a function of scenarios.py in a fresh process, and returns what it returned."""
    command = [sys.executable, str(SCENARIOS), name, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])  # Gloo may print before it


def test_threads_and_forks_on_a_cold_cache(tmp_path):
    report = scenario("threads_and_forks", GRUKIT_CACHE_DIR=str(tmp_path))
    assert report == {"threads agree": True, "threads started under a limit of one": 0, "child agrees": True}


def test_eight_processes_without_a_compiler_and_with_a_bad_cache(tmp_path):
    report = scenario("crowd", tmp_path, GRUKIT_CACHE_DIR=str(tmp_path / "cache"), PATH="")
    assert report == {"cold": [0] * 8, "truncated": [0], "unwritable": [0]}


def test_distributed_training_equals_one_large_batch(tmp_path):
    assert scenario(
        "distributed_training", tmp_path, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0"
    ) == [0, 0]


@pytest.mark.parametrize("threads", [1, 2])
def test_the_same_seed_gives_the_same_bits(threads):
    def run():
        torch.manual_seed(7)
        layer = make(dtype=torch.float32, dropout=0.3)
        x = inputs(layer, 40, 37)
        return with_gradients(layer(x, lengths=torch.randint(41, (37,))), x, list(layer.parameters()))

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        equal([run() for _ in range(4)], [run()] * 4)
    finally:
        torch.set_num_threads(before)


def test_70000_steps():
    layer = make(layers=1)
    x = inputs(layer, 70_000, 1)
    output, _ = layer(x)
    (gradient,) = torch.autograd.grad(output[[5, -5]].sum(), x)
    theirs = torch.nn.GRU(10, 5, bidirectional=True, dtype=torch.float64)
    theirs.load_state_dict(layer.state_dict())
    for part, step in ((slice(None, 300), 5), (slice(-300, None), -5)):  # the layer forgets well within 300 steps
        expected = theirs(x[part])[0][step]
        close([output[step], gradient[part]], [expected, torch.autograd.grad(expected.sum(), x)[0][part]])


def test_offsets_past_two_to_the_31(tmp_path):
    """The input is a view of a sparse file, of which only the pages in use exist."""
    layer, stride = make(layers=1, dtype=torch.float32), 2**30 + 16
    memory = torch.from_file(str(tmp_path / "sparse"), shared=True, size=3 * stride, dtype=torch.float32)
    for strides in ((stride, 10, 1), (10, stride, 1)):
        x = inputs(layer, 3, 3)
        far = memory.as_strided(x.shape, strides).copy_(x.detach()).detach().requires_grad_()
        equal(*[with_gradients(layer(each), each, list(layer.parameters())) for each in (far, x)])
    (tmp_path / "sparse").unlink()


def test_silence_decays_to_zero_and_leaves_the_floating_point_mode_alone():
    layer = nn.GRU(10, 5, bias=False)
    with torch.no_grad():
        output, _ = layer(torch.cat([torch.randn(50, 1, 10), torch.zeros(20_000, 1, 10)]))
    assert not ((output != 0) & (output.abs() < torch.finfo(torch.float32).tiny)).any()  # subnormals are what is slow
    assert output[-1].abs().max() < 1e-30
    assert sys.float_info.min / 4 > 0
    assert (torch.tensor(1e-38) / 4).item() > 0
