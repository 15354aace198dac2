"""What test_processes.py runs in fresh processes: python scenarios.py NAME [ARGUMENT...] prints the result as JSON."""

import copy
import json
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import distributed

from grukit import nn


def in_children(count, work):
    """The exit codes of `work(rank)` in forked processes that start together. None is a hang."""
    children = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    codes = [child.exitcode for child in children]
    for child in children:
        child.kill()
    return codes


def threads_and_forks():
    layer, x = nn.RNN(32, 32), torch.randn(50, 64, 32)

    def run(_=None):
        output, _ = layer(x)
        return output.detach().numpy(), torch.autograd.grad(output, layer.weight_hh_l0, output)[0].numpy()

    def same(results, expected):
        return all(abs(a - b).max() <= 1e-4 * abs(b).max() for a, b in zip(results, expected, strict=True))

    def running():
        return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0

    torch.set_num_threads(1)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(4)))
    before, expected = running(), run()
    report = {"threads agree": all(same(each, expected) for each in results)}
    report["threads started under a limit of one"] = max(running() - before, 0)
    torch.set_num_threads(2)
    stack, wide = nn.RNN(32, 32, 2), torch.randn(2, 2048, 32)  # joining these states is a parallel operation of torch's

    def child(_):
        sys.exit(not (same(run(), expected) and torch.allclose(stack(wide)[1], state, atol=1e-5)))

    run()
    state = stack(wide)[1]
    return report | {"child agrees": in_children(1, child) == [0]}


def crowd(folder):
    torch.set_num_threads(1)
    theirs, x = torch.nn.RNN(2, 3).requires_grad_(False), torch.randn(30, 1, 2)
    expected = theirs(x)[0]

    def work(_):
        assert torch.allclose(nn.fuse(theirs)(x)[0], expected, atol=1e-5)

    report = {"cold": in_children(8, work)}
    files = [each for each in Path(folder).rglob("*") if each.is_file()]
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    report["truncated"] = in_children(1, work)
    del os.environ["GRUKIT_CACHE_DIR"]
    os.environ["HOME"] = os.environ["XDG_CACHE_HOME"] = str(files[0] / "home")  # not even root can write under a file
    return report | {"unwritable": in_children(1, work)}


def distributed_training(folder):
    torch.set_num_threads(1)
    shape = {"bidirectional": True, "dtype": torch.float64}
    model = nn.Sequential(nn.LiGRU(10, 5, 2, **shape), nn.GRU(10, 5, **shape))
    x, lengths = torch.randn(9, 5, 10, dtype=torch.float64), torch.tensor([1, 9, 4, 0, 7])
    alone, whole = copy.deepcopy(model), copy.deepcopy(model)
    model[0].share_statistics = True
    (whole(x, lengths=lengths)[0].square().sum() / 2).backward()

    def work(rank):
        distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
        rows = slice(1, None) if rank else slice(1)  # alone, the first process would have a single valid step
        parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        parallel(x[:, rows], lengths=lengths[rows])[0].square().sum().backward()
        torch.testing.assert_close(*[[each.grad for each in one.parameters()] for one in (parallel, whole)])
        torch.testing.assert_close(list(parallel.buffers()), list(whole.buffers()))
        if rank:  # neither of these may wait for the other process
            parallel.module.eval()(x)
            alone(x)
        distributed.destroy_process_group()

    return in_children(2, work)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
