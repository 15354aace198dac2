"""A torch whose private names are missing or changed costs speed and a warning, and nothing else."""

import json
import subprocess
import sys

import pytest

# Each change is undone once grukit has seen it, since torch itself needs its names.
PROGRAM = """
import ctypes, json, sys, warnings
from operator import attrgetter
import torch
from torch.utils.flop_counter import FlopCounterMode

theirs, x = torch.nn.GRU(3, 5).double(), torch.randn(4, 2, 3).double().requires_grad_()
seeds = torch.randn(3, 4, 2, 5).double()

def results(layer):
    output = layer(x)[0]
    return (
        output,
        torch.autograd.grad(output, x, seeds[0], retain_graph=True)[0],
        torch.autograd.grad(output, x, seeds, is_grads_batched=True)[0],
        torch.func.jvp(lambda x: layer(x)[0], (x,), (x,))[1],
    )

expected, report = results(theirs), {}
for name, change in json.loads(sys.argv[1]):
    path, _, attribute = name.rpartition(".")
    holder = attrgetter(path)(torch) if path else torch
    original = getattr(holder, attribute)
    setattr(holder, attribute, lambda needs, two, more: None) if change == "changed" else delattr(holder, attribute)
    if "grukit.nn" in sys.modules:
        importlib.reload(sys.modules["grukit.nn.torch_hooks.private"])
    import importlib, grukit.nn
    from grukit.nn.backends import choice, cpu, interface
    for each in (choice._built, cpu._reader, interface.warn_slow):
        each.cache_clear()
    layer = grukit.nn.GRU(3, 5).double()
    layer.load_state_dict(theirs.state_dict())
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        first = layer(x)[0]
        first.sum().backward()
        warned = any(each.category is grukit.nn.SlowPathWarning for each in seen)
        setattr(holder, attribute, original)
        torch.testing.assert_close((first, *results(layer)), (expected[0], *expected))
    report[f"{name} {change}"] = warned
print(json.dumps(report))
"""
NAMES = [
    "_C._functorch.peek_interpreter_stack",
    "_C._functorch.is_legacy_batchedtensor",
    "_C._len_torch_dispatch_stack",
    "autograd.forward_ad._current_level",
    "Tensor.__dlpack_c_exchange_api__",
]


@pytest.mark.parametrize("change", ["missing", "changed"])
def test_results_stay_right(change):
    changes = [(name, change) for name in NAMES]
    done = subprocess.run([sys.executable, "-c", PROGRAM, json.dumps(changes)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {f"{name} {change}": True for name in NAMES}


def test_without_torchs_parallel_for_the_layers_use_threads_of_their_own(monkeypatch):
    import torch
    from layer_checks import check, inputs, make

    from grukit import nn
    from grukit.nn.backends import cpu

    monkeypatch.setattr(cpu, "_torchs_parallel_for", lambda: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with pytest.warns(nn.SlowPathWarning, match="threads of its own"):
        check(layer := make(layers=1), inputs(layer, 61, 43))
