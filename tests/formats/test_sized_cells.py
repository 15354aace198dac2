"""Cells with several inputs, other sizes or blocks, from a layer to a file, a model, a stream and back."""

from dataclasses import replace

import interpreter
import numpy as np
import pytest
import torch
from formats.support import session
from layer_checks import randomised
from sized_cases import CASES, grud, looped, one_or_tuple

import grukit
from grukit import nn
from grukit.equations import cell, cos, sin
from grukit.errors import ArgumentError, ModelError
from grukit.graph import GraphBuilder, Scan
from grukit.nn.conversion import to_graph
from grukit.runtime import Model

LENGTHS = [6, 0, 3]
STACKED = {"num_layers": 2, "bidirectional": True}


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def agree(got, want, tolerance=3e-5):
    for found, expected in zip(got, want, strict=True):
        np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)


class Example:
    """A layer of one of the cases, with inputs. GRU-D's x is NaN wherever it was not observed."""

    def __init__(self, name, **settings):
        function, self.step, input_size, hidden, sizes, options = CASES[name]
        self.layer = randomised(nn.Recurrent(function, input_size, hidden, **options, **settings)).eval()
        self.inputs = [torch.randn(6, 3, each) for each in as_tuple(input_size)]
        count = self.layer.num_layers * len(self.layer.directions)
        self.state = [torch.randn(count, 3, each) for each in sizes]
        self.arrays = [each.numpy().copy() for each in self.inputs]
        if self.step is grud:
            self.arrays[0][self.arrays[1] <= 0] = np.nan
        self.x = one_or_tuple(self.arrays)

    @torch.no_grad()
    def expected(self, lengths=(6, 6, 6), given_state=False):
        state = [each * given_state for each in self.state]
        output, finals = looped(self.step, self.layer, self.inputs, state, lengths, torch.zeros(6, 3, dtype=bool))
        return [each.numpy() for each in (output, *finals)]


def flat(result):
    return [result[0], *as_tuple(result[1])]


@pytest.mark.parametrize("name", CASES)
def test_a_saved_layer_runs_streams_and_comes_back(name, tmp_path):
    case = Example(name)
    grukit.save(case.layer, tmp_path / "model.safetensors")
    model = grukit.load(tmp_path / "model.safetensors")
    agree(flat(model(case.x, one_or_tuple(case.state), LENGTHS)), case.expected(LENGTHS, given_state=True))
    stream = model.stream()
    steps = [stream.step(one_or_tuple([each[step, 0] for each in case.arrays])) for step in range(6)]
    agree(steps, case.expected()[0][:, 0])
    layer = model.to_torch()
    assert layer.equations == case.layer.equations
    torch.testing.assert_close(layer.state_dict(), case.layer.state_dict(), rtol=0, atol=0)


def test_later_layers_get_the_further_inputs_which_have_the_cells_names():
    case = Example("augru in blocks", **STACKED)
    model = Model(to_graph(torch.nn.Sequential(case.layer)))
    assert [port.name for port in model.graph.inputs] == list(case.layer.equations.inputs)
    named = dict(zip(case.layer.equations.inputs, case.arrays, strict=True))
    agree(flat(model(named, lengths=LENGTHS)), case.expected(LENGTHS))
    agree([interpreter.run(model.graph, named, LENGTHS)["output"]], case.expected(LENGTHS)[:1])
    agree(flat(model((case.arrays[0], case.arrays[1][..., 0]))), case.expected())
    for wrong in (case.arrays[0], (case.arrays[0],), tuple(reversed(case.arrays))):
        with pytest.raises(ArgumentError, match=r"several inputs|must have the shape"):
            model(wrong)
    with pytest.raises(ModelError, match="only be the first layer"):
        to_graph(nn.Sequential(torch.nn.Linear(5, 5), case.layer))


@pytest.mark.parametrize("along_time", [True, False])
@pytest.mark.parametrize("name", ["augru in blocks", "grud of one feature", "fastgrnn of low rank", "decoder"])
def test_a_masked_scan_among_other_operations(name, along_time):
    case, builder = Example(name, reverse=not along_time), GraphBuilder()
    (stack,), leading = to_graph(case.layer).recurrent, ("batch", "time" if along_time else 6)
    inputs = [builder.input(f"x{index}", (*leading, size)) for index, size in enumerate(stack.input_sizes)]
    mask = builder.input("mask", leading)
    finals = builder.results(Scan(stack, along_time, masked=True), *inputs, mask)[1:]
    for index, final in enumerate(finals):
        builder.output(f"final{index}", final, ("batch", *final.shape))
    model, kept = Model(builder.finish()), np.arange(6) < np.array(LENGTHS)[:, None]
    given = dict(zip(model.graph.inputs, [*(each.swapaxes(0, 1) for each in case.arrays), kept], strict=True))
    named, expected = {port.name: each for port, each in given.items()}, case.expected(LENGTHS)[1:]
    agree([each.swapaxes(0, 1) for each in model.run(named).values()], expected)
    agree([each.detach().transpose(0, 1) for each in model.to_torch().run(named).values()], expected)


@pytest.mark.parametrize(
    ("name", "precision"), [("augru in blocks", "int8"), ("grud", "bfloat16"), ("decoder", "int8")]
)
def test_lower_precisions_compute_with_the_rounded_weights(name, precision, tmp_path):
    case = Example(name)
    grukit.save(case.layer, tmp_path / "model.safetensors", precision=precision)
    model = grukit.load(tmp_path / "model.safetensors")
    case.layer = model.to_torch()
    assert model.precision == precision
    # Some processors round the operands to bfloat16 too.
    agree(flat(model(case.x, lengths=LENGTHS)), case.expected(LENGTHS), 1e-3 if precision == "int8" else 5e-2)


@pytest.mark.parametrize("bias", [True, False])
def test_torchs_lstm_with_proj_size_from_its_state_dict_and_as_a_module(bias, tmp_path):
    lstm, x = torch.nn.LSTM(3, 8, bias=bias, proj_size=5, **STACKED).double(), torch.randn(4, 2, 3).double()
    torch.save(lstm.state_dict(), tmp_path / "lstm.pt")
    grukit.save(lstm, tmp_path / "lstm.safetensors")
    for name in ("lstm.pt", "lstm.safetensors"):
        model = grukit.load(tmp_path / name)
        agree(flat(model(x)), [each.detach() for each in flat(lstm(x))])
        torch.testing.assert_close(model.to_torch().state_dict(), lstm.state_dict())


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.RNNCell, torch.nn.LSTMCell, torch.nn.RNNCell])
def test_a_step_cell_is_saved_as_a_layer(kind):
    step, x, state = kind(3, 4), torch.randn(5, 2, 3), None
    for frame in x:
        state = step(frame, state)
    agree([each[0] for each in flat(Model(to_graph(step))(x))[1:]], [each.detach() for each in as_tuple(state)])


@pytest.mark.parametrize("kind", [nn.GRUD, nn.FastGRNN])
def test_a_built_in_layer_comes_back_as_its_class_with_frozen_values(kind):
    layer = kind(3, 4)
    layer.freeze("b_z")
    returned = Model(to_graph(layer)).to_torch()
    assert type(returned) is kind
    torch.testing.assert_close(returned.weights(), layer.weights())


def run_onnx(path, inputs):
    return session(path).run(None, inputs)


@pytest.mark.parametrize("name", CASES)
def test_saved_as_onnx_and_read_back(name, tmp_path):
    case, path = Example(name, bidirectional=True), tmp_path / "model.onnx"
    grukit.save(case.layer, path, lengths=True)
    names = [port.name for port in to_graph(case.layer).inputs]
    named = dict(zip(names, case.arrays, strict=True)) | {"lengths": np.array(LENGTHS)}
    states = {f"state_{n}": each.numpy() for n, each in zip(case.layer.equations.states, case.state, strict=True)}
    agree(run_onnx(path, named | states), case.expected(LENGTHS, given_state=True))
    agree([interpreter.run(grukit.load(path).graph, named)["output"]], case.expected(LENGTHS)[:1])


class Caller(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *inputs):
        return flat(self.layer(one_or_tuple(inputs)))


@pytest.mark.filterwarnings("ignore")  # of both exporters, about themselves
@pytest.mark.parametrize(
    ("name", "dynamo"), [("augru in blocks", True), ("grud", False), ("decoder", False), ("dreamer_gru", False)]
)
def test_torchs_exporters(name, dynamo, tmp_path):
    case, path = Example(name), tmp_path / "model.onnx"
    named = {f"x{index}": each for index, each in enumerate(case.arrays)}
    torch.onnx.export(Caller(case.layer).eval(), tuple(case.inputs), path, input_names=list(named), dynamo=dynamo)
    agree(run_onnx(path, named), case.expected())
    agree(grukit.load(path).run(named).values(), case.expected())


def test_a_module_of_its_own_around_a_cell_with_several_inputs(tmp_path):
    case = Example("cfc", num_layers=2)
    grukit.save(Caller(case.layer), tmp_path / "model.safetensors", example=tuple(case.inputs), time_axis=0)
    agree(grukit.load(tmp_path / "model.safetensors")(case.x)[0].values(), case.expected())


def test_sine_and_cosine_before_and_in_an_exported_loop(tmp_path):
    @cell
    def waves(p, x, h):
        return sin(p.W @ x) * cos(p.U @ h + p.b)

    layer, x = nn.Recurrent(waves, 3, 4), torch.randn(5, 2, 3)
    grukit.save(layer, path := tmp_path / "model.onnx")
    found = [run_onnx(path, {"input": x.numpy()})[0], grukit.load(path)(x)[0]]
    agree(found, [layer(x)[0].detach()] * 2)


@pytest.mark.parametrize("sizes", [None, ((), 18), ((5, 0), 18), ((5, 1), 17), ((5, 3), 18), ((5, 1), 2**40)])
def test_sizes_that_do_not_suit_the_weights_are_refused(sizes):
    (stack,) = to_graph(Example("augru").layer).recurrent
    with pytest.raises(ModelError, match=r"size|shape"):
        replace(stack, declared_sizes=sizes)
