"""torch.compile, torch.export and tracing."""

import io

import pytest
import torch
from layer_checks import check, close, inputs, make, oracle, states, with_gradients
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.nn.utils.rnn import pack_sequence

from grukit import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*LeafSpec")  # torch's own deprecations


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


@pytest.mark.parametrize(("cell", "ragged"), [("gru", False), ("lstm", True), ("ligru", True), ("ligru", False)])
def test_one_graph_serves_every_size(cell, ragged):
    layer, counter = make(cell, 1 if cell == "ligru" else 2), CompileCounterWithBackend("aot_eager")
    compiled, counts = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True), []
    for time, batch in ((17, 3), (300, 6)):
        more = (torch.randint(time + 1, (batch,)), torch.rand(time, batch) < 0.1) if ragged else ()
        check(layer, inputs(layer, time, batch), states(layer, batch) if ragged else None, *more, run=compiled)
        counts.append(counter.frame_count)
    assert 0 < counts[0] == counts[1]  # the first call may reach the back end twice, where Dynamo restarts its trace
    if ragged:
        with pytest.raises(ValueError, match="more than the input's 300 steps"):
            compiled(inputs(layer, 300, 6), states(layer, 6), torch.full((6,), 301), more[1])


def test_inductor(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layer = make(layers=1)
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # no C++ is compiled, so none need be tried
        compiled = torch.compile(layer, fullgraph=True, dynamic=True)
        for time in (17, 300):
            check(layer, inputs(layer, time), run=compiled)


def test_dropout_cells_and_steps_compile():
    cell, layer = nn.GRUCell(10, 5), make("gru", 2, False, torch.float32, (5, 5), dropout=0.2, recurrent_dropout=0.2)

    def decode(x):
        torch.manual_seed(0)
        return layer.step(cell(x, cell(x)))

    x = torch.randn(3, 10, requires_grad=True)
    compiled = torch.compile(lambda x: layer.step(cell(x, cell(x))), backend="aot_eager", fullgraph=True)
    for training in (True, False):
        layer.train(training)
        with torch.set_grad_enabled(training):
            expected = decode(x)
            torch.manual_seed(0)
            close(compiled(x), expected)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, at any graph break
def test_packed_input_runs_under_compile():
    layer = make()
    x = pack_sequence([torch.randn(length, 10, dtype=torch.float64) for length in (2, 6, 4)], enforce_sorted=False)
    output, state = torch.compile(layer, backend="eager")(x)
    close([output.data, state], [layer(x)[0].data, layer(x)[1]])


@pytest.mark.filterwarnings("ignore::grukit.nn.SlowPathWarning")
def test_transforms_inside_compile():
    layer = make("rnn", 1)
    x, tangent = inputs(layer, 2).detach(), inputs(layer, 2).detach()
    for transform in (
        lambda run: torch.func.jvp(run, (x,), (tangent,))[1],
        lambda run: torch.func.vmap(run)(torch.stack([x, tangent])),
        lambda run: torch.func.grad(lambda x: run(x).sum())(x),
    ):
        found = torch.compile(transform, backend="aot_eager", fullgraph=True)(lambda x: layer(x)[0])
        close(found, transform(lambda x: oracle(layer, x)[0]))


@pytest.mark.parametrize(("cell", "strict"), [("gru", False), ("ligru", False), ("lstm", True)])
def test_export_runs_at_other_sizes(cell, strict):
    model = nn.Sequential(make(cell, batch_first=True), torch.nn.Linear(10, 2, dtype=torch.float64)).eval()
    batch, example = Dim("batch"), (inputs(model[0], 3, 7).detach(), None, torch.tensor([7, 2, 4]))
    shapes = {0: batch, 1: Dim("time")}, None, {0: batch}
    program = torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    x, lengths = inputs(model[0], 4, 20), torch.tensor([20, 0, 9, 13])
    expected = with_gradients(model(x, None, lengths), x)
    for each in (torch.export.load(file), *([program.run_decompositions({})] if cell == "gru" else [])):
        close(with_gradients(each.module()(x, None, lengths), x), expected)


def test_a_graph_traced_without_gradients_still_has_them():
    layer = make()
    with torch.no_grad():
        graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: layer(x))(inputs(layer))
    x = inputs(layer)
    close(with_gradients(graph(x), x), with_gradients(layer(x), x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_runs_at_other_sizes():
    layer = make()
    traced, x = torch.jit.trace(layer, inputs(layer), check_trace=False), inputs(layer, 20, 2)
    close(with_gradients(traced(x), x), with_gradients(layer(x), x))
