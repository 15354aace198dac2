"""Whole torch modules: saved with an example, and as torch's exporters write them."""

import copy
from contextlib import nullcontext

import interpreter
import numpy as np
import onnx
import pytest
import torch
from formats.support import assert_close, flat, leaky, noise, session, shaken
from torch import nn
from torch.nn import functional

import grukit
from grukit.formats.onnx.from_torch.torch_module import graph_of_module
from grukit.formats.onnx.onnx_reader import graph_of

pytestmark = [pytest.mark.usefixtures("plain_torch"), pytest.mark.filterwarnings("ignore")]  # the exporters' own


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def gru(**options):
    return nn.GRU(4, 4, batch_first=True, **options)


def future(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)


def padding(x, lengths):
    return torch.arange(x.shape[1])[None] >= lengths[:, None]


def attend(x, hide):
    return hide(x @ x.transpose(1, 2) / 2).softmax(-1) @ x


def pooled(x, rnn, score):
    y = rnn(x)[0]
    return (score(y).softmax(1) * y).sum(1), y.sum(1) / y.shape[1], y.max(1).values, y[:, 0], y[:, -1], y.flip(1)


def causal(x, first, second, norm):
    y = norm(first(functional.pad(x.transpose(1, 2), (4, 0))))
    return functional.glu(second(functional.gelu(y))[..., :-2], 1).transpose(1, 2)


def masked(x, lengths, rnn):
    y, valid = rnn(x)[0], ~padding(x, lengths)[..., None]
    last = y.gather(1, (lengths - 1)[:, None, None].expand(-1, 1, 4))
    return (y * valid).sum(1) / lengths[:, None], last, attend(y, lambda s: s.masked_fill(~valid.transpose(1, 2), -1e9))


def causal_and_masked(x, lengths):
    hidden = future(x)[None] | padding(x, lengths)[:, None]
    added = future(x) * -1e9 + padding(x, lengths)[:, None] * -1e9
    return attend(x, lambda scores: scores.masked_fill(hidden, -torch.inf)), attend(x, lambda scores: scores + added)


def stored_mask(x, mask=torch.ones(1, 20, 20).tril()):  # noqa: B008
    return attend(x, lambda scores: scores.masked_fill(mask[:, : x.shape[1], : x.shape[1]] == 0, -torch.inf))


def transposed_mask(x):
    seen = (torch.ones(x.shape[1], x.shape[1]).triu() == 1).transpose(0, 1)
    return attend(x, lambda scores: scores + seen.float().masked_fill(~seen, -torch.inf).masked_fill(seen, 0))


def merged_heads(x):
    (batch, steps, _), y = x.shape, x.transpose(1, 2).reshape(-1, 2, x.shape[1]).transpose(1, 2)
    scores = (y @ y.transpose(1, 2)).view(batch, 2, steps, steps).masked_fill(x[:, None, None, :, 0] < -0.5, -1e9)
    return (scores.view(-1, steps, steps).softmax(-1) @ y).reshape(batch, 2, steps, 2)


def residual(x, convolution):
    y = convolution(x := x.transpose(1, 2))
    return y + x[..., -y.shape[2] :]


def heads(x):
    y = x.unflatten(-1, (2, 2)).transpose(1, 2)
    return functional.scaled_dot_product_attention(y, y.tanh(), y, is_causal=True).transpose(1, 2).flatten(2)


def assigned(x):
    y = x.clone()
    y[..., :2] = x[..., 2:].sigmoid()
    y[..., 3] = x[..., 0] * 2
    return y


MODULES = {
    "assigned": lambda: Net(assigned),
    "upsampled": lambda: Net(lambda x: functional.interpolate(functional.interpolate(x, scale_factor=2.5), 7)),
    "one hot": lambda: Net(lambda x: functional.one_hot(x.argmax(-1), 5) * 1.0),
    "pooled": lambda: Net(pooled, gru(), nn.Linear(4, 1)),
    "causal": lambda: Net(causal, nn.Conv1d(4, 4, 3, dilation=2), nn.Conv1d(4, 4, 3, padding=2), nn.BatchNorm1d(4)),
    "strided": lambda: Net(
        lambda x, f: f(x.transpose(1, 2)), nn.Sequential(nn.Conv1d(4, 4, 3, 2), nn.GroupNorm(2, 4), nn.MaxPool1d(2))
    ),
    "final states": lambda: Net(
        lambda x, f: torch.cat([f(x)[1][0][-2], f(x)[1][1][-1]], 1), nn.LSTM(4, 3, 2, True, True, 0, True)
    ),
    "causal attention": lambda: Net(lambda x: attend(x, lambda scores: scores.masked_fill(future(x), -torch.inf))),
    "causal and masked": lambda: Net(causal_and_masked),
    "stored mask": lambda: Net(stored_mask),
    "transposed mask": lambda: Net(transposed_mask),
    "merged heads": lambda: Net(merged_heads),
    "cropped to fit": lambda: Net(residual, nn.Conv1d(4, 4, 3, dilation=2)),
    "last steps": lambda: Net(lambda x: (x[:, -3:], x[:, -2], x[:, -5:-1:2], x.transpose(1, 2)[..., -2:])),
    "heads": lambda: Net(heads),
    "multihead": lambda: Net(lambda x, f: f(x, x, x)[0], nn.MultiheadAttention(4, 2, batch_first=True)),
    "transformer": lambda: Net(lambda x, f: f(x), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    "rounded": lambda: Net(lambda x: ((x * 99).floor(), (x * 2).ceil() / 2, ((x * 4).ceil() / 2).round(), x % -0.7)),
    "whole numbers": lambda: Net(
        lambda x: ((x * 99).long().div(3, rounding_mode="floor"), (x * 99).long() % 7, torch.atan(x * 9))
    ),
    "masked": lambda: Net(masked, gru()),
    "indexed by lengths": lambda: Net(lambda x, lengths: x[torch.arange(x.shape[0]), lengths - 1]),
}
FROZEN = ("multihead", "transformer", "assigned")  # by the TorchScript exporter
FROM_DYNAMO = ("heads", "assigned", "indexed by lengths")


def arguments(name, batch, steps):
    x, lengths = torch.tensor(noise(batch, steps, 4)), torch.arange(batch) * 2 + steps - 2 * batch
    return (x, lengths) if name in ("masked", "causal and masked", "indexed by lengths") else (x,)


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [*((name, False) for name in MODULES if name not in FROZEN), *((name, True) for name in FROM_DYNAMO)],
)
def test_what_the_exporters_write(name, dynamo, tmp_path):
    module, example = shaken(MODULES[name]()), arguments(name, 2, 9)
    free = dict(zip(("x", "lengths"), [{0: "batch", 1: "time"}, {0: "batch"}][: len(example)], strict=False))
    options = {"dynamic_shapes": (tuple(free.values()),)} if dynamo else {"dynamic_axes": free}
    torch.onnx.export(module, example, tmp_path / "m.onnx", input_names=list(free), dynamo=dynamo, **options)
    graph, other = graph_of(onnx.load(tmp_path / "m.onnx")), arguments(name, 3, 14)
    assert graph.inputs[0].axes == ("batch", "time", 4)
    found = interpreter.run(graph, dict(zip(free, flat(other), strict=True)))
    assert_close(list(found.values()), module(*other), 1e-4)


def test_grukits_layers_and_cells_stay_scans():
    def forward(x, h, lengths, first, second, cell):
        y, state = first(x, h, lengths)
        return second(y)[0], cell(state[0])

    layers = grukit.nn.CARU(4, 3, 2, batch_first=True), grukit.nn.Recurrent(leaky, 3, 2, batch_first=True)
    module = shaken(Net(forward, *layers, grukit.nn.GRUCell(3, 2))).train()
    graph = graph_of_module(module, (torch.randn(1, 5, 4), torch.randn(2, 1, 3), torch.tensor([4])), (1, None, None))
    assert [each.equations.name for each in graph.recurrent] == ["caru", "leaky", "gru"] and module.training
    other = noise(3, 8, 4), noise(2, 3, 3), np.array([8, 2, 5])
    found = interpreter.run(graph, {f"input_{index}": each for index, each in enumerate(other)})
    assert_close(list(found.values()), module.eval()(*map(torch.tensor, other)))


def test_the_other_exporter_steps_in():
    layers = grukit.nn.MGU(4, 4, batch_first=True), gru(), MODULES["transformer"]()

    def forward(x, ours, theirs, transformer):
        y = transformer(theirs(ours(x.mT.clamp(-0.5, 1))[0])[0])
        return functional.interpolate(y.mT, scale_factor=2, mode="linear")

    module = shaken(Net(forward, *layers))
    graph, x = graph_of_module(module, torch.randn(1, 4, 5), 2), noise(2, 4, 7)
    assert_close(interpreter.run(graph, {"input": x})["output"], module(torch.tensor(x)), 1e-4)
    assert type(layers[1]) is nn.GRU


@pytest.mark.parametrize("name", ["pooled", "last steps", "strided"])
def test_a_saved_module_comes_back_from_onnx(name, tmp_path):
    module, (x,) = shaken(MODULES[name]()), arguments(name, 3, 14)
    grukit.save(module, tmp_path / "m.onnx", example=x[:1, :9], time_axis=1)
    assert_close(
        list(interpreter.run(graph_of(onnx.load(tmp_path / "m.onnx")), {"input": x.numpy()}).values()), module(x)
    )


@pytest.mark.parametrize("name", ["pooled", "causal attention"])
def test_an_export_with_lengths_comes_back_with_them(name, tmp_path):
    module, (x,), lengths = shaken(MODULES[name]()), arguments(name, 3, 14), np.array([9, 14, 5])
    graph, x = graph_of_module(module, x[:1, :9], 1), x.numpy()
    x[0, 9:] = x[2, 5:] = np.nan
    grukit.save(grukit.Model(graph), tmp_path / "m.onnx", lengths=True)
    found = grukit.load(tmp_path / "m.onnx").run({"input": x, "lengths": lengths})
    assert_close(list(found.values()), list(interpreter.run(graph, {"input": x}, lengths).values()), 1e-4)


def test_a_transformer_with_both_masks_and_padding_in_front(tmp_path):
    def forward(x, encoder):
        return encoder(x, future(x), x[..., 0] == 0)

    module, x = shaken(Net(forward, nn.TransformerEncoder(MODULES["transformer"]().layers[0], 1))), noise(3, 9, 4)
    x[0, :2] = x[1, 6:] = 0
    model, expected = grukit.Model(graph_of_module(module, torch.tensor(x[:2, :5]), 1)), module(torch.tensor(x))
    grukit.save(model, tmp_path / "m.onnx")
    exported = session(tmp_path / "m.onnx").run(None, {"input": x})[0]
    assert_close([model(x)[0], model.to_torch()(x)[0], exported], [expected] * 3, 1e-4)


def test_an_empty_carry_keeps_the_outputs_that_layers_in_a_row_would_hold_as_their_state(tmp_path):
    module, (x,) = Net(lambda x, f: (f(x)[0], f(x)[1][-1]), gru()), arguments("", 3, 5)
    torch.onnx.export(module, x, tmp_path / "m.onnx", input_names=["x"], dynamo=False)
    assert_close(
        list(interpreter.run(graph_of(onnx.load(tmp_path / "m.onnx"), {}), {"x": x.numpy()}).values()), module(x)
    )


def test_a_length_that_tracing_freezes_is_refused(tmp_path):
    def function(x):
        return sum(x[:, t] for t in range(x.shape[1]))

    with pytest.raises(ValueError, match="frozen by tracing"):
        grukit.save(Net(function), tmp_path / "m.safetensors", example=torch.zeros(1, 3, 2), time_axis=1)
    assert not list(tmp_path.iterdir())


class Remembering(nn.Module):
    total = 0

    def forward(self, x):
        self.total = self.total + x[:, -1:]
        return self.total + x


@pytest.mark.parametrize(
    ("module", "lengths", "message"),
    [
        (Remembering(), [3], "keeps its state in an attribute"),
        (Net(lambda x: (x, 3)), [3], "output_1 is of the type int"),
        (Net(lambda x: torch.complex(x, x)), [3], "output is complex"),
        (Net(lambda x, y: x + y[:, :1]), [3, 5], r"one time axis.*\[3, 5\]"),
    ],
)
def test_what_no_model_can_be_is_refused_before_tracing(module, lengths, message):
    with pytest.raises(ValueError, match=message):
        graph_of_module(module, tuple(torch.ones(1, each, 2) for each in lengths), [1] * len(lengths))


def test_a_module_of_half_precision_is_saved_in_float32_from_any_example():
    module, x = shaken(Net(lambda x, f: f(x)[0] + x, gru())).bfloat16(), noise(2, 7, 4)
    found = interpreter.run(graph_of_module(module, np.zeros((1, 5, 4)), 1), {"input": x})
    assert module.layers[0].weight_hh_l0.dtype == torch.bfloat16
    assert_close(found["output"], module.float()(torch.tensor(x)))


def test_an_argument_may_be_a_tuple_of_tensors():
    module = Net(lambda x, state, f: f(x, state), nn.LSTM(4, 3))
    graph = graph_of_module(module, (torch.zeros(5, 1, 4), (torch.zeros(1, 1, 3),) * 2), np.int64(0))
    x, h, c = noise(7, 2, 4), noise(1, 2, 3), noise(1, 2, 3, seed=1)
    found = interpreter.run(graph, {"input_0": x, "input_1": h, "input_2": c})
    assert_close(list(found.values()), module(torch.tensor(x), (torch.tensor(h), torch.tensor(c))))


def packed(x, lengths, rnn):
    y, h = rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0], torch.cat([h[-2], h[-1]], 1)


def sorted_by_hand(x, lengths, rnn):
    lengths, order = lengths.sort(descending=True)
    h = rnn(nn.utils.rnn.pack_padded_sequence(x[order], lengths, batch_first=True))[1][-1]
    return h[order.sort()[1]] + x[:, 0]


@pytest.mark.parametrize(("forward", "layer"), [(packed, nn.GRU), (packed, grukit.nn.MGU), (sorted_by_hand, nn.GRU)])
def test_packed_sequences_in_any_order(forward, layer):
    module = shaken(Net(forward, layer(4, 4, 2, bidirectional=True)))
    x, lengths = noise(4, 9, 4), np.array([2, 9, 1, 5])
    graph = graph_of_module(module, (torch.zeros(2, 5, 4), torch.tensor([3, 4])), 1)
    found = interpreter.run(graph, {"input_0": x, "input_1": lengths})
    assert_close(list(found.values()), module(torch.tensor(x), torch.tensor(lengths)))


@pytest.mark.parametrize("back", [True, False])
def test_a_file_may_sort_its_rows_only_if_it_puts_them_back(back, tmp_path):
    module = Net(packed if back else lambda x, n, f: packed(x[n.sort()[1]], n, f), gru(bidirectional=True))
    free, x, n = {"x": {0: "batch", 1: "time"}, "n": {0: "batch"}}, noise(3, 5, 4), np.array([2, 5, 3])
    example = torch.tensor(x), torch.tensor(n)
    torch.onnx.export(module, example, tmp_path / "m.onnx", input_names=[*free], dynamic_axes=free, dynamo=False)
    with nullcontext() if back else pytest.raises(ValueError, match=r"sorted and not put back|TopK"):
        found = interpreter.run(graph_of(onnx.load(tmp_path / "m.onnx"), {}), {"x": x, "n": n})
        assert_close(list(found.values()), module(*example))


def test_functions_that_the_exporter_freezes_or_gets_wrong(capfd):
    def function(x):
        pooled = functional.max_pool1d(x, x.size(2)), functional.adaptive_avg_pool2d(x[:, None], (1, None))
        return *pooled, functional.adaptive_max_pool2d(x[:, None], (None, 1)), torch.atan2(x[:, 0], x[:, 1])

    module = Net(function)
    graph, x = graph_of_module(module, torch.randn(1, 2, 5), 2), noise(2, 2, 8, scale=3)
    x[0, 0, :4] = x[0, 1, 3:] = 0
    assert_close(list(interpreter.run(graph, {"input": x}).values()), module(torch.tensor(x)))
    assert not capfd.readouterr().out


def test_assignments_along_time_and_other_axes():
    def function(x):
        y, shifted = x.clone(), torch.zeros_like(x)
        y[:, 1:] = x[:, 1:] - 0.5 * x[:, :-1]
        y[:, -1], y[..., 1:3], shifted[:, 2:] = 7, x[..., :1], x[:, :-2]
        return y, shifted, functional.adaptive_avg_pool2d(y[:, None], (1, 2))

    graph, x = graph_of_module(Net(function), torch.randn(1, 5, 4), 1), noise(2, 8, 4)
    assert_close(list(interpreter.run(graph, {"input": x}).values()), function(torch.tensor(x)))


def exported(module, path):
    free = {"x": {0: "batch", 1: "time"}}
    torch.onnx.export(module, (torch.randn(2, 9, 4),), path, input_names=["x"], dynamic_axes=free, dynamo=False)
    grukit.save(grukit.load(path), path.with_suffix(".safetensors"))
    return grukit.load(path.with_suffix(".safetensors"))


def test_a_chain_runs_with_its_rearranged_final_states(tmp_path):
    def forward(x, first, second):
        y, (h, c) = first(x)
        y, last = second(y)
        return y, h[-1], c.permute(2, 1, 0), torch.cat([h[0], last[0]], 1), last

    module = shaken(Net(forward, nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True), gru()))
    model, x = exported(module, tmp_path / "m.onnx"), noise(3, 5, 4)
    names, expected = [each.name for each in onnx.load(tmp_path / "m.onnx").graph.output], module(torch.tensor(x))
    found = model.run({"x": x})
    assert_close([found[name] for name in names], expected, 1e-4)
    assert_close(model(x)[0], expected[0], 1e-4)
    back = copy.deepcopy(model.to_torch())
    assert_close([back.run({"x": torch.tensor(x)})[name] for name in names], expected, 1e-4)
    grukit.save(back, tmp_path / "again.onnx")
    assert_close(session(tmp_path / "again.onnx").run(names[1:-1], {"input": x}), expected[1:-1], 1e-4)
    assert grukit.load(tmp_path / "again.onnx").run({"input": x}).keys() > set(names[1:-1])


def test_an_exported_module_takes_pieces_and_comes_back_without_its_states(tmp_path):
    def forward(x, convolutions, rnn):
        y = rnn(convolutions(x))[0]
        return y, y.mean(1), y.max(1).values

    module, x = shaken(Net(forward, MODULES["causal"](), nn.GRU(2, 3, batch_first=True))), noise(2, 12, 4)
    grukit.save(module, tmp_path / "m.onnx", example=torch.tensor(x), time_axis=1)
    model, state, pieces = session(tmp_path / "m.onnx"), {}, []
    for piece in np.split(x, [1, 2, 7], 1):
        y, mean, largest, *rest = model.run(None, {"input": piece} | state)
        state = {each.name.removeprefix("next_"): a for each, a in zip(model.get_outputs()[3:], rest, strict=True)}
        pieces.append(y)
    assert_close([np.concatenate(pieces, 1), mean, largest], module(torch.tensor(x)), 1e-4)
    found = interpreter.run(graph_of(onnx.load(tmp_path / "m.onnx")), {"input": x})
    assert_close(list(found.values()), module(torch.tensor(x)), 1e-4)


def test_a_stored_mask_ends(tmp_path):
    model = exported(MODULES["stored mask"](), tmp_path / "m.onnx")
    assert model(noise(1, 20, 4))[0].shape == (1, 20, 4)
    with pytest.raises(ValueError, match="ends after 20 steps"):
        model(noise(1, 21, 4))


@pytest.mark.parametrize("steps", [slice(-3, None), -3, 2])
def test_a_sequence_that_lacks_the_selected_steps_is_refused(steps, tmp_path):
    model, x = exported(Net(lambda x: x[:, steps]), tmp_path / "m.onnx"), noise(2, 3, 4)
    for each in (model, model.to_torch()):
        assert_close(each(x)[0], x[:, steps])
        for short, lengths in ((x[:, :2], None), (x, [3, 2])):
            with pytest.raises(ValueError, match="at least 3 steps"):
                each(short, lengths=lengths)
    for fed in ({"x": x[:, :2]}, {"x": x, "lengths": np.array([3, 2])}):
        grukit.save(model, tmp_path / "again.onnx", lengths="lengths" in fed)
        with pytest.raises(Exception, match="needs at least 3 steps"):
            session(tmp_path / "again.onnx").run(None, fed)
    grukit.save(model, tmp_path / "again.onnx")
    with pytest.raises(ValueError, match="at least 3 steps"):
        grukit.load(tmp_path / "again.onnx")(x[:, :2])


def test_a_module_with_a_window_refuses_a_partial_state(tmp_path):
    module = Net(lambda x, f, rnn: rnn(f(x.transpose(1, 2)).transpose(1, 2))[0], nn.Conv1d(4, 4, 2), gru())
    back, x = exported(module, tmp_path / "m.onnx").to_torch(), noise(2, 5, 4)
    with pytest.raises(ValueError, match="lacks the past frames"):
        back(x, back(x)[1])


def test_the_errors_of_both_exporters_show(monkeypatch):
    def failing(*_, dynamo=True, **__):
        raise RuntimeError(f"dynamo was {dynamo}")

    monkeypatch.setattr(torch.onnx, "export", failing)
    with pytest.raises(ValueError, match=r"dynamo was False\n.*dynamo was True"):
        graph_of_module(Net(torch.tanh), torch.randn(2, 5, 4), 1)


def test_a_refusal_does_not_ask_for_a_recurrent_layer(tmp_path):
    with pytest.raises(ValueError, match="TopK is not supported") as caught:
        exported(Net(lambda x: x.topk(2).values), tmp_path / "m.onnx")
    assert "recurrent layer" not in str(caught.value)


def test_a_chain_runs_with_its_flag(tmp_path):
    grukit.save(grukit.nn.CARU(4, 3), tmp_path / "m.onnx")
    grukit.save(grukit.load(tmp_path / "m.onnx"), tmp_path / "m.safetensors")
    theirs, x = session(tmp_path / "m.onnx"), {"input": noise(5, 2, 4)}
    found = grukit.load(tmp_path / "m.safetensors").run(x)
    assert_close([found[each.name] for each in theirs.get_outputs()], theirs.run(None, x), 1e-4)
    assert found["next_started"].tolist() == [1, 1]
