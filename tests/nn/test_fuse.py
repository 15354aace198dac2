"""grukit.fuse, on made-up models and on other people's weights."""

import copy
import pickle

import pytest
import torch
from layer_checks import close, with_gradients
from torch.nn.utils import parametrizations, parametrize, prune

import grukit
from grukit import nn


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shape = {"bidirectional": True, "batch_first": True}
        self.blocks = torch.nn.ModuleList(
            [torch.nn.GRU(10, 5, 2, dropout=0.5, **shape), torch.nn.LSTM(10, 5, **shape), torch.nn.RNN(10, 5, **shape)]
        )
        self.again = self.blocks[0]
        self.cell = torch.nn.GRUCell(10, 5, bias=False)

    def forward(self, x):
        for block in (*self.blocks, self.again):
            block.flatten_parameters()
            x, _ = block(x)
        return self.cell(x[:, -1])


def test_everything_but_the_class_stays():
    model, x, calls = Model().eval(), torch.randn(3, 7, 10), []
    parameters, keys = list(model.parameters()), list(model.state_dict())
    handle = model.blocks[1].register_forward_hook(lambda module, *_: calls.append(type(module)))
    model.again.note = "kept"
    expected, generator = with_gradients(model(x), parameters), torch.get_rng_state()
    assert grukit.fuse(model) is model
    assert torch.equal(generator, torch.get_rng_state())
    assert [type(each) for each in (*model.blocks, model.cell)] == [nn.GRU, nn.LSTM, nn.RNN, nn.GRUCell]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (list(model.state_dict()), model.again.note, model.again.dropout) == (keys, "kept", 0.5)
    assert not any(each.training for each in model.modules())
    close(with_gradients(model(x), parameters), expected)
    handle.remove()
    close(pickle.loads(pickle.dumps(grukit.fuse(model)))(x), model(x))
    assert calls == [torch.nn.LSTM, nn.LSTM]


def test_an_optimiser_carries_on():
    models, x = [Model().eval()], torch.randn(3, 7, 10)
    models.append(copy.deepcopy(models[0]))
    for model, fuses in zip(models, (False, True), strict=True):
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for step in range(3):
            optimiser.zero_grad()
            (grukit.fuse(model) if fuses and step else model)(x).square().sum().backward()
            optimiser.step()
    close(*[list(model.parameters()) for model in models])


def test_reparametrised_layers():
    layer, x = torch.nn.GRU(10, 5, bidirectional=True), torch.randn(7, 3, 10)
    prune.l1_unstructured(parametrizations.weight_norm(layer, "weight_hh_l0"), "weight_ih_l0", 0.5)
    expected = with_gradients(layer(x), list(layer.parameters()))
    assert isinstance(grukit.fuse(layer), nn.GRU)
    close(with_gradients(layer(x), list(layer.parameters())), expected)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(layer) is nn.GRU
    close(layer(x), expected[:2])


def test_what_cannot_be_reproduced_is_left_and_named():
    class Residual(torch.nn.GRU):
        def forward(self, x):
            return x + super().forward(x)[0]

    class Preset(torch.nn.GRU):
        def __init__(self):
            super().__init__(4, 4)

    patched = torch.nn.RNN(4, 4)
    patched.forward = lambda x: x
    left = {"own": Residual(4, 4), "patched": patched}
    model = torch.nn.ModuleDict(left | {"projected": torch.nn.LSTM(4, 4, proj_size=2), "preset": Preset()})
    reasons = r"own \(Residual\): it has its own forward; patched.*forward$"
    with pytest.warns(UserWarning, match=reasons):
        grukit.fuse(model)
    assert [type(each) for each in model.values()] == [Residual, torch.nn.RNN, nn.LSTM, nn.GRU]


def test_unfuse_gives_torchs_own_layers_back():
    model, x = grukit.fuse(Model().eval()), torch.randn(3, 7, 10)
    model.blocks.append(nn.RNN(10, 10, 1, "relu", batch_first=True))
    prune.l1_unstructured(parametrizations.weight_norm(model.blocks[1], "weight_hh_l0"), "weight_ih_l0", 0.5)
    parameters, keys = list(model.parameters()), list(model.state_dict())
    expected = with_gradients(model(x), parameters)
    assert grukit.unfuse(model) is model
    kinds = [parametrize.type_before_parametrizations(each) for each in (*model.blocks, model.cell)]
    assert kinds == [torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN, torch.nn.RNN, torch.nn.GRUCell]
    assert (list(model.state_dict()), model.again.dropout, model.again.training) == (keys, 0.5, False)
    assert b"grukit" not in pickle.dumps([model.again, model.cell])
    close(with_gradients(model(x), parameters), expected)
    close(with_gradients(grukit.fuse(model)(x), parameters), expected)


def test_unfuse_leaves_and_names_what_torch_cannot_reproduce():
    class Doubled(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    layers = [nn.MGU(4, 4), nn.GRU(4, 4, reset_after=False), nn.GRU(4, 4, recurrent_dropout=0.1), Doubled(4, 4)]
    with pytest.warns(
        UserWarning, match=r"0 \(MGU\): torch has no .*; 1 .*; 2 .*; 3 \(Doubled\): it has its own forward"
    ):
        grukit.unfuse(torch.nn.ModuleList(layers))
    assert all(isinstance(each, nn.Recurrent) for each in layers)


@pytest.mark.parametrize(("name", "count"), [("gtcrn", 14), ("neural-tape", 1)])
def test_published_weights(shared, name, count):
    (path,) = (each for each in (shared / "models" / name).iterdir() if each.suffix in (".tar", ".pth", ".pt"))
    weights = torch.load(path, map_location="cpu", weights_only=True)
    weights = weights.get("model", weights)
    prefixes = [key.removesuffix("weight_hh_l0") for key in weights if key.endswith("weight_hh_l0")]
    assert len(prefixes) == count
    for prefix in prefixes:
        own = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        sizes = own["weight_ih_l0"].shape[1], own["weight_hh_l0"].shape[1]
        layer = torch.nn.GRU(*sizes, batch_first=True, bidirectional="weight_hh_l0_reverse" in own)
        layer.load_state_dict(own)
        x = torch.randn(2, 60, sizes[0]) * 0.3
        with torch.no_grad():
            expected = layer(x)
            close(grukit.fuse(layer)(x), expected)
        assert layer.backend == "llvm"
