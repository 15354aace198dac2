import pytest
import torch

from grukit.nn.backends import interface


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    interface.warn_slow.cache_clear()


@pytest.fixture(params=["llvm", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("GRUKIT_BACKEND", request.param)
    return request.param
