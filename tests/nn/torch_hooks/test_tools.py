"""What torch's tools, and other people's, make of the layers."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from layer_checks import close, equal
from torch.nn.utils import parametrizations
from torch.utils.flop_counter import FlopCounterMode

import grukit
from grukit import nn
from grukit.equations import cell, tanh

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # the tools' own

KINDS = ["GRU", "LSTM", "RNN", "GRUCell"]
OTHER_MODELS = [
    ("GRU", {"reset_after": False}),
    ("GRU", {"activation": "relu"}),
    ("GRU", {"reverse": True}),
    ("GRU", {"bidirectional": True, "share_directions": True}),
    ("GRU", {"layer_norm": True}),
    ("GRU", {"initial_state": torch.ones(1, 5)}),
    ("LSTM", {"gate_activation": "hard_sigmoid"}),
    ("RNN", {"activation": "elu"}),
    ("GRUCell", {"reset_after": False}),
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_standard_layer_is_an_instance_of_torchs_class(kind):
    theirs = getattr(torch.nn, kind)
    for layer in (getattr(nn, kind)(3, 5), grukit.fuse(theirs(3, 5))):
        assert isinstance(copy.deepcopy(layer).double(), theirs)
        assert not isinstance(theirs(3, 5), type(layer))
    assert isinstance(nn.RNN(3, 5, nonlinearity="relu"), torch.nn.RNN)
    equal(nn.fuse(layer := torch.nn.GRU(3, 5, 2))._flat_weights, list(layer.parameters()))


class Tagged(nn.GRU):
    def __init_subclass__(cls, *, tag):
        super().__init_subclass__()


class Subclass(Tagged, tag="mine"):
    pass


@pytest.mark.parametrize(("kind", "options"), [*OTHER_MODELS, ("Subclass", {"reset_after": False})])
def test_a_layer_with_other_options_is_not(kind, options):
    ours = getattr(nn, kind, Subclass)
    layer, x = ours(3, 5, **options), torch.randn(4, 3)
    name = next(name for name, _ in layer.named_parameters())
    normed = parametrizations.weight_norm(copy.deepcopy(layer), name)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), normed):
        assert isinstance(each, ours) and not isinstance(each, torch.nn.RNNBase | torch.nn.RNNCellBase)
        close(each(x), layer(x))
    assert pickle.loads(pickle.dumps(type(layer))) is type(layer)


@pytest.mark.parametrize(("kind", "options"), [*OTHER_MODELS, ("MGU", {"activation": "relu"})])
def test_a_copy_of_its_state_dict_loads_into_no_other_model(kind, options):
    layer, x = getattr(nn, kind)(3, 5, **options), torch.randn(4, 3)
    copied = safetensors.torch.load(safetensors.torch.save({k: 0.5 * v for k, v in layer.state_dict().items()}))
    for other in (getattr(nn, kind)(3, 5), getattr(torch.nn, kind, nn.MGU)(3, 5)):
        with pytest.raises(RuntimeError, match="Unexpected key"):
            other.load_state_dict(copied)
    same = torch.nn.ModuleList([getattr(nn, kind)(3, 5, **options)])
    same.load_state_dict(torch.nn.ModuleList([layer]).state_dict())
    equal(same[0](x), layer(x))
    equal(torch.func.functional_call(same[0], layer.state_dict(), x), layer(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_key_of_options_survives_tracing_and_export():
    layer, x = nn.GRU(3, 5, reset_after=False, reverse=True), torch.randn(4, 2, 3)
    torch.jit.save(torch.jit.trace(layer, x), traced := io.BytesIO())
    torch.export.save(torch.export.export(layer, (x,)), exported := io.BytesIO())
    for each in (torch.jit.load(io.BytesIO(traced.getvalue())), torch.export.load(exported).module()):
        assert each.state_dict().keys() == layer.state_dict().keys()
        close(each(x), layer(x))


def test_a_state_dict_without_the_key_of_options_loads():
    """Release 0.1.0 wrote such dicts."""
    theirs, layer = torch.nn.GRU(3, 5), nn.GRU(3, 5, reset_after=False)
    layer.load_state_dict(theirs.state_dict())
    equal(list(layer.parameters()), list(theirs.parameters()))


def test_a_users_cell_with_torchs_name_and_keys_is_marked():
    @cell
    def rnn(p, x, h):
        return h + tanh(p.W_h @ x + p.b_ih + p.U_h @ h + p.b_hh)

    with pytest.raises(RuntimeError, match=r"grukit_options\(cell=custom\)"):
        torch.nn.RNN(3, 5).load_state_dict(nn.Recurrent(rnn, 3, 5).state_dict())


def flops(layer, x):
    with FlopCounterMode(display=False) as counter:
        output = layer(x)[0]
        forward = counter.get_total_flops()
        output.sum().backward()
    return forward, counter.get_total_flops()


@pytest.mark.parametrize("name", ["gru", "lstm", "mgu", "gru3", "caru", "mingru"])
@pytest.mark.parametrize("needs_x", [False, True])
def test_the_flop_counter_counts_what_it_does_in_plain_operations(name, needs_x, monkeypatch):
    layer, x = nn.LAYERS[name](10, 5, 2, bidirectional=True), torch.ones(200, 2, 10, requires_grad=needs_x)
    counted = flops(layer, x)
    monkeypatch.setenv("GRUKIT_BACKEND", "torch")
    assert counted == pytest.approx(flops(layer, x), rel=0.01)  # the first step's state needs no gradient there


def test_thop_and_ptflops_count_every_cell():
    import ptflops
    import thop

    def counts(layer):
        model = torch.nn.Sequential(layer)
        quiet = {"print_per_layer_stat": False, "as_strings": False}
        return (
            thop.profile(copy.deepcopy(model), (torch.ones(1, 30, 10),), verbose=False)[0],
            ptflops.get_model_complexity_info(model, (30, 10), **quiet)[0],
            ptflops.get_model_complexity_info(model, (30, 10), backend="aten", **quiet)[0],
        )

    for kind in ("GRU", "LSTM"):
        assert counts(getattr(nn, kind)(10, 20))[:2] == counts(getattr(torch.nn, kind)(10, 20))[:2]
    assert counts(nn.MGU(10, 20)) == (30 * 2 * 20 * (10 + 20),) * 3
    assert counts(nn.GRU(10, 20, reset_after=False)) == (30 * 3 * 20 * (10 + 20),) * 3


def test_opacus_replaces_a_standard_layer_and_reports_any_other():
    from opacus.layers import DPGRU
    from opacus.validators import ModuleValidator

    model, x = torch.nn.Sequential(nn.GRU(3, 5)), torch.randn(4, 2, 3)
    assert not ModuleValidator.is_valid(model)
    fixed = ModuleValidator.fix(model)
    assert isinstance(fixed[0], DPGRU) and ModuleValidator.is_valid(fixed)
    close(fixed(x), model(x))
    for other in (nn.MGU(3, 5), nn.GRU(3, 5, reset_after=False)):
        (error,) = ModuleValidator.validate(ModuleValidator.fix(torch.nn.Sequential(other)))
        assert "Opacus cannot train" in str(error)


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
def test_dynamic_quantisation_warns_and_works_after_unfuse():
    model = torch.nn.Sequential(nn.GRU(8, 16))
    with pytest.warns(UserWarning, match="grukit.unfuse"):
        torch.ao.quantization.quantize_dynamic(model)
    small = torch.ao.quantization.quantize_dynamic(grukit.unfuse(model))
    assert isinstance(small[0], torch.ao.nn.quantized.dynamic.GRU)


class Standard(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.lstm = nn.GRU(3, 4, 2, bidirectional=True), nn.LSTM(8, 4, batch_first=True, bias=False)
        self.rnn, self.cell = nn.RNN(4, 4, 1, "relu"), nn.GRUCell(4, 2)

    def forward(self, x):
        x = self.rnn(self.lstm(self.gru(x)[0])[0])[0]
        return self.cell(self.rnn.step(x[0])[0], self.cell(x[-1]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_of_standard_layers_needs_only_torch():
    model, x = Standard().eval(), torch.randn(9, 5, 3)
    traced = torch.jit.trace(model, torch.randn(4, 1, 3))
    assert "grukit::" not in str(traced.inlined_graph)
    close(traced(x), model(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_of_packed_input_serves_any_batch():
    class Packing(torch.nn.ModuleList):
        def forward(self, x, lengths):
            return self[0](torch.nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    model, x, lengths = Packing([nn.GRU(3, 5)]), torch.randn(6, 3, 3), torch.tensor([6, 4, 1])
    traced = torch.jit.trace(model, (x[:, :2], lengths[:2]))
    for batch in (1, 3):
        close(traced(x[:, :batch], lengths[:batch]), model(x[:, :batch], lengths[:batch]))


def test_dynamo_stays_unloaded_and_still_refuses_torchs_own_layers():
    program = """
import sys, torch
from grukit import nn
layer, x = nn.GRU(3, 5), torch.ones(4, 2, 3)
layer(x)[0].sum().backward()
assert not {"torch._dynamo", "triton"} & set(sys.modules)
torch.compile(layer, backend="eager", fullgraph=True)(x)
assert not torch._dynamo.config.allow_rnn
"""
    subprocess.run([sys.executable, "-c", program], check=True)
