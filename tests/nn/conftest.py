import pytest
import torch

from grukit.nn import choice


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    choice.warn_slow.cache_clear()


@pytest.fixture(params=["llvm", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("GRUKIT_BACKEND", request.param)
    return request.param
