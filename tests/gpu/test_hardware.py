"""What only a real GPU can show."""

import pytest
import reference
import torch
from gpu.cases import agree, check

from grukit import nn
from grukit.cells import CELLS, ONE_SIZE_CELLS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("hidden", [64, 128, 300])
@pytest.mark.parametrize("name", ONE_SIZE_CELLS)
def test_usual_sizes(name, hidden, triton_device):
    check(name, triton_device, hidden=hidden, steps=20, lengths=range(21), bidirectional=True, tolerance=1e-3)


def test_a_layer_picks_the_kernels_by_itself(monkeypatch):
    monkeypatch.delenv("GRUKIT_BACKEND", raising=False)
    assert nn.MGU(3, 5, device="cuda").backend == "triton"


@pytest.mark.parametrize("hidden", [5, 300])
def test_another_stream_on_the_last_device(hidden, triton_device):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    layer = nn.MGU(3, hidden, device=last)
    torch.cuda.synchronize(last)
    with torch.cuda.stream(torch.cuda.Stream(last)), torch.cuda.device(0):
        busy = torch.randn(8192, 8192, device=last)
        x = (busy @ busy)[:6, :3].tanh().view(3, 2, 3)  # a launch on any other stream would overtake this
        agree([layer(x)[0]], [reference.run("mgu", [layer.weights()], x)[0]], 2e-5)


@pytest.mark.parametrize("name", ["gru", "mgu"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_keeps_a_float32_state(name, dtype):
    layer, x = nn.Recurrent(CELLS[name], 3, 5, device="cuda"), torch.randn(9, 2, 3, device="cuda", requires_grad=True)
    with torch.autocast("cuda", dtype):
        output, state = layer(x)
    assert (output.dtype, state.dtype) == (dtype, torch.float32)
    want = reference.run(name, [layer.weights()], x)[1]
    agree(*([each, *torch.autograd.grad(each.sum(), x)] for each in (state, want)), 5e-2)


@torch.no_grad()
def test_more_than_65535_programs_and_2_to_the_31_elements(triton_device):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    layer = nn.MinGRU(1, 128, device="cuda", dtype=torch.float16)
    x = torch.randn(250, 70_000, 1, device="cuda", dtype=torch.float16)
    agree([layer(x)[0][:, -2:]], [reference.run("mingru", [layer.weights()], x[:, -2:])[0]], 6e-3)
