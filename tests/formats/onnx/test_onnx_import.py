import numpy as np
import onnx
import pytest
import torch
from formats.support import DATA, assert_close, flat, node_result, noise, one_node, onnx_model, session
from onnx import TensorProto, numpy_helper
from onnx.helper import make_graph, make_node, make_tensor_value_info

import grukit
from grukit.formats.onnx.onnx_reader import graph_of
from grukit.graph.builder import OperationLimitError

pytestmark = pytest.mark.usefixtures("plain_torch")
X = noise(6, 2, 3, scale=2)
BOTH = {"direction": "bidirectional"}


def with_functions(*names, alpha=(), beta=(), **more):
    given = {"activations": names, "activation_alpha": alpha, "activation_beta": beta}
    return {name: list(values) for name, values in given.items() if values} | more


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        *((kind, each) for kind in ("GRU", "LSTM", "RNN") for each in ({}, BOTH, {"direction": "reverse"})),
        *((kind, each) for kind in ("GRU", "LSTM", "RNN") for each in ({"clip": 0.4}, {"omit": "B"})),
        ("GRU", {"linear_before_reset": 1} | BOTH),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("GRU", with_functions("HardSigmoid", "Relu")),
        ("GRU", with_functions("sigmoid", "softsign")),
        ("GRU", with_functions("Sigmoid", "Softplus")),
        ("GRU", with_functions("Sigmoid", "LeakyRelu", alpha=[0.3])),
        ("GRU", with_functions("Sigmoid", "ThresholdedRelu", alpha=[0.3])),
        ("GRU", with_functions("Sigmoid", "Affine", alpha=[0.3], beta=[0.2], clip=1.5)),
        ("GRU", with_functions(*["HardSigmoid", "Elu"] * 2, alpha=[0.3, 0.6] * 2, beta=[0.4] * 2, **BOTH)),
        ("RNN", with_functions("ScaledTanh", alpha=[1.7], beta=[0.6])),
        ("LSTM", with_functions("HardSigmoid", "Relu", "Softsign")),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"stored": {"P": noise(2, 15)}, "clip": 1.0} | BOTH),
        ("LSTM", {"stored": {"initial_c": noise(2, 1, 5).repeat(2, 1)}} | BOTH),
        ("GRU", {"stored": {"initial_h": noise(1, 1, 5).repeat(2, 1)}}),
    ],
)
def test_every_attribute_on_the_way_in_and_out_again(kind, attributes, written, tmp_path):
    source = one_node(kind, **attributes)
    model, expected = grukit.load(written(source)), node_result(source, X=X)
    assert not model.batch_first
    assert_close(model(X), expected)
    grukit.save(model, tmp_path / "m.safetensors")
    grukit.save(grukit.load(tmp_path / "m.safetensors"), tmp_path / "again.onnx")
    assert_close(session(tmp_path / "again.onnx").run(None, {"input": X})[: len(flat(expected))], expected)


def test_a_missing_linear_before_reset_means_before(written):
    assert grukit.load(written(one_node())).to_torch().equations.options == (("reset_after", False),)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_layout_1_is_batch_first_with_the_state_in_torchs_layout(kind, written):
    start = noise(2, 1, 5).repeat(2, 1)
    expected, states = node_result(one_node(kind, {"initial_h": start}, **BOTH), X=X)
    path = written(one_node(kind, {"initial_h": start.swapaxes(0, 1)}, layout=1, **BOTH))
    for model in (grukit.load(path), grukit.load_layers(path)["node"]):
        assert model.batch_first
        assert_close(model(X.swapaxes(0, 1)), (expected.swapaxes(0, 1), states))


def test_a_fed_state_and_lengths_are_the_callers(written):
    source = one_node(fed={"sequence_lens": ["b"], "initial_h": [2, "b", 5]}, **BOTH)
    h, lengths = noise(2, 2, 5), np.array([2, 5], np.int32)
    expected = node_result(source, X=X, initial_h=h, sequence_lens=lengths)
    assert_close(grukit.load(written(source))(X, h, lengths), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (with_functions("Sigmoid", "Tanh", "Sigmoid", "Relu", **BOTH), "activations differ between the two directions"),
        (with_functions("Sigmoid", "Gelu"), "activations include 'Gelu'"),
        (with_functions("Tanh", "Tanh"), r"tanh.* must stay in \[0, 1\]"),
        (with_functions("Sigmoid", "ScaledTanh"), "lacks an activation_alpha"),
        ({"direction": "sideways"}, "direction is 'sideways'"),
        ({"direction": 1}, "not valid.*direction"),
        ({"activations": [1, 2]}, "not valid.*activations"),
        ({"layout": 2}, "layout is 2"),
        ({"clip": -1.0}, "clip is -1"),
        ({"output_sequence": 1}, "attribute: output_sequence"),
        ({"stored": {"sequence_lens": np.array([6, 2], np.int32)}}, "sequence_lens are stored"),
        ({"stored": {"initial_h": noise(1, 2, 5)}}, "initial_h differs between the rows"),
        ({"stored": {"R": noise(1, 15, 4)}}, r"R has the shape \(1, 15, 4\)"),
        ({"omit": "W", "fed": {"W": [1, 15, 3]}}, "'W' depends on the model's input"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(options, message, written):
    for load in (grukit.load, grukit.load_layers):
        with pytest.raises(ValueError, match=message):
            load(written(one_node(**options)))


def around(before=(), after=(), outputs=("out",), shape=("a", "b", 3), **constants):
    """A GRU from X to S, (time, batch, 5), between other nodes. The graph's input is `in`."""
    bare = one_node().graph
    stored = {each.name: numpy_helper.to_array(each) for each in bare.initializer} | {"one": [1]} | constants
    steps = [*(before or [make_node("Identity", ["in"], ["X"])]), *bare.node, make_node("Squeeze", ["Y", "one"], ["S"])]
    steps += after or [make_node("Identity", ["S"], ["out"])]
    computed = {name for each in steps for name in each.output}
    return onnx_model(steps, {"in": shape}, outputs, {key: each for key, each in stored.items() if key not in computed})


SWAP = {"perm": [1, 0, 2]}


@pytest.mark.parametrize("shape", [("a", "b", 3), (1, 6, 3), (6, 1, 3), (1, 1, 3), (4, 4, 3)])
def test_transposes_around_a_chain_make_it_batch_first(shape, written):
    after = [
        make_node("Transpose", ["S"], ["T"], **SWAP),
        make_node("Shape", ["T"], ["shape"]),
        make_node("Reshape", ["T", "rows"], ["flat"]),
        make_node("Gemm", ["flat", "M", "c"], ["product"], transB=1, alpha=2.0, beta=0.5),
        make_node("Reshape", ["product", "shape"], ["out"]),
    ]
    constants = {"rows": [-1, 5], "M": noise(5, 5), "c": noise(5)}
    source = around([make_node("Transpose", ["in"], ["X"], **SWAP)], after, shape=shape, **constants)
    model, x = grukit.load(written(source)), noise(*(each if isinstance(each, int) else 3 for each in shape))
    assert model.batch_first and not grukit.load_layers(written(source))["node"].batch_first
    assert_close(flat(model(x))[0], session(written(source)).run(None, {"in": x})[0])


@pytest.mark.parametrize(
    "options",
    [
        {"after": [make_node("Add", ["S", "S"], ["out"])]},
        {"after": [make_node("Softmax", ["S"], ["out"], axis=0)]},
        {"after": [make_node("Slice", ["S", "one", "two"], ["out"])], "two": [2]},
        {"after": [make_node("Transpose", ["S"], ["out"], **SWAP)]},
        {"after": [make_node("Relu", ["S"], ["out"])], "outputs": ["out", "S"]},
        {"after": [make_node("Relu", ["in"], ["out"])], "outputs": ["out", "Y_h"]},
        {"outputs": ["out", "Y_h"]},
        {"before": [make_node("Reshape", ["in", "s"], ["X"])], "s": [6, 2, 3], "shape": (2, 6, 3)},
    ],
)
def test_graphs_run_by_their_own_names(options, written):
    path, x = written(around(**options)), noise(2, 6, 3)
    found, theirs = grukit.load(path).run({"in": x}), session(path)
    assert_close([found[each.name] for each in theirs.get_outputs()], theirs.run(None, {"in": x}))


def test_all_that_is_not_supported_is_named_at_once(written):
    before = [make_node("Asin", ["in"], ["a"]), make_node("Acos", ["a"], ["X"])]
    path = written(around(before, [make_node("Loop", ["S"], ["out"])]))
    with pytest.raises(ValueError, match=r"'Asin'.*'Acos'.*'Loop'.*export one step.*load_layers.*'node'"):
        grukit.load(path)
    assert_close(grukit.load(path, layer="node")(X), node_result(one_node(), X=X))


@pytest.mark.parametrize("index", [0, 1])
def test_an_if_on_a_shape_takes_its_branch(index, written):
    def branch(kind):
        return make_graph([make_node(kind, ["S"], [kind])], kind, [], [make_tensor_value_info(kind, 1, None)])

    after = [
        make_node("Shape", ["S"], ["size"], start=2),
        make_node("Equal", ["size", "wanted"], ["which"]),
        make_node("If", ["which"], ["out"], then_branch=branch("Relu"), else_branch=branch("Neg")),
    ]
    path = written(around(after=after, wanted=[5 + index]))
    assert_close(grukit.load(path).run({"in": X})["out"], session(path).run(None, {"in": X})[0])


@pytest.mark.parametrize(
    "name", ["gtcrn/gtcrn", "gtcrn/gtcrn_simple", "dtln/model_1", "dtln/model_2", "silero-vad/silero_vad_16k_op15"]
)
def test_public_steps_over_carried_frames(name, shared):
    path = shared / f"models/{name}.onnx"
    theirs, silero = session(path), "silero" in name
    (first, *states), (result, *finals) = theirs.get_inputs(), theirs.get_outputs()
    carry = {final.name: state.name for final, state in zip(finals, states, strict=False)}
    model = grukit.load(path, carry=None if "gtcrn" in name else carry)
    fed = {each.name: np.zeros([1 if n == "batch" else n for n in each.shape], np.float32) for each in states}
    fed |= {"sr": np.array(16000)} if silero else {}
    stream = model.stream()
    for frame in noise(300, *([1, 576] if silero else first.shape), scale=0.3):
        fed[first.name] = frame
        y, *carried = theirs.run(None, fed)
        assert_close([np.ravel(stream.step(frame.squeeze())), model.run(fed)[result.name]], [y.ravel(), y], 1e-4)
        fed |= dict(zip(carry.values(), carried, strict=True))


def test_deepfilternets_encoder(shared):
    path = shared / "models/deepfilternet3/enc.onnx"
    fed = {"feat_erb": noise(1, 1, 300, 32, scale=0.3), "feat_spec": noise(1, 2, 300, 96, scale=0.3)}
    model = grukit.load(path)
    assert model.delay == 0
    assert_close(list(model.run(fed).values()), session(path).run(None, fed), 1e-4)


def test_weights_and_a_state_that_other_nodes_compute(written):
    source = around(
        [
            make_node("Identity", ["in"], ["X"]),
            make_node("Split", ["stacked"], ["top", "bottom"], axis=1),
            make_node("Concat", ["bottom", "top"], ["turned"], axis=1),
            make_node("Transpose", ["turned"], ["small"], perm=[0, 2, 1]),
            make_node("DequantizeLinear", ["small", "scale"], ["wide"]),
            make_node("Slice", ["wide", "zero", "three", "two"], ["W"]),
            make_node("Shape", ["in"], ["batch"], start=1, end=2),
            make_node("Concat", ["one", "batch", "one"], ["size"], axis=0),
            make_node("Expand", ["start", "size"], ["h"]),
        ],
        stacked=(noise(1, 4, 15) * 40).astype(np.int8),
        scale=np.float32(0.01),
        start=noise(1, 1, 5),
        **{"zero": [0], "two": [2], "three": [3]},
    )
    next(each for each in source.graph.node if each.op_type == "GRU").input[5] = "h"
    path = written(source)
    for model in (grukit.load(path), grukit.load_layers(path)["node"]):
        assert_close(model(X)[0], session(path).run(None, {"in": X})[0])


@pytest.mark.filterwarnings("ignore")  # the exporter's own
@pytest.mark.parametrize("opset", [9, 11, 12])
def test_weights_that_an_old_opset_computes(opset, tmp_path):
    source, path = torch.nn.GRU(3, 4), tmp_path / "old.onnx"
    torch.onnx.export(source, (torch.tensor(X),), path, dynamo=False, opset_version=opset, do_constant_folding=False)
    for model in (grukit.load(path), *grukit.load_layers(path).values()):
        assert_close(model(X), source(torch.tensor(X)))


def test_nodes_in_the_branches_of_an_if_are_found(written):
    source = one_node()
    output = [make_tensor_value_info("Y", TensorProto.FLOAT, None)]
    branches = {name: make_graph(source.graph.node, name, [], output) for name in ("then_branch", "else_branch")}
    choice = [make_node("Constant", [], ["which"], value_int=1), make_node("If", ["which"], ["out"], **branches)]
    source.graph.ClearField("node")
    source.graph.node.extend(choice)
    layers = grukit.load_layers(written(source))
    assert list(layers) == ["node", "node#1"]
    assert_close(layers["node#1"](X), node_result(one_node(), X=X))


def test_what_tf2onnx_writes_opens_whole():
    stored, model = np.load(DATA / "keras2.npz"), grukit.load(DATA / "keras2.onnx")
    assert model.batch_first
    assert_close(flat(model(stored["x"]))[0], stored["exported"])


def test_external_data_is_read_from_its_own_folder_only(tmp_path):
    path = tmp_path / "inner" / "m.onnx"
    path.parent.mkdir()
    onnx.save(one_node(), path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert_close(grukit.load(path)(X), node_result(one_node(), X=X))
    outside = (path.parent / "m.data").rename(tmp_path / "m.data")
    with pytest.raises(ValueError, match="external data cannot be read"):
        grukit.load(path)
    (path.parent / "link").symlink_to(outside)
    for location in ("../m.data", str(outside), "link"):
        source = onnx.load(path, load_external_data=False)
        for tensor in source.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(source.SerializeToString())
        with pytest.raises(ValueError, match="outside its folder"):
            grukit.load_layers(path)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("ConstantOfShape", ["huge"], ["W"]), "far more than the file holds"),
        (make_node("Expand", ["one", "huge"], ["W"]), "far more than the file holds"),
        (make_node("RandomNormal", [], ["W"], shape=[1, 15, 3]), "'RandomNormal'.* not one that grukit evaluates"),
        (make_node("Identity", ["W"], ["W"]), "nothing before it computes"),
    ],
)
def test_weights_that_are_not_computed(node, message, written):
    with pytest.raises(ValueError, match=message):
        grukit.load_layers(written(around([make_node("Identity", ["in"], ["X"]), node], huge=[10**4] * 3)))


def test_an_imported_layer_trains(written):
    layer = grukit.load(written(one_node("LSTM", {"P": noise(1, 15)}, clip=3.0))).to_torch().train()
    layer(torch.tensor(X))[0].sum().backward()
    assert all(each.grad.abs().sum() > 0 for each in layer.parameters())


@pytest.mark.parametrize("bound", [float("inf"), float(np.finfo(np.float32).max)])
def test_a_clip_that_bounds_nothing(bound, written):
    clipped, plain = (grukit.load(written(one_node(**each))).graph.recurrent[0] for each in ({"clip": bound}, {}))
    assert clipped.equations == plain.equations


def test_missing_external_data_is_not_blamed_on_the_chain(tmp_path):
    onnx.save(one_node(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, location="m.data")
    (tmp_path / "m.data").unlink()
    with pytest.raises(ValueError, match=r"m\.onnx: its external data cannot be read"):
        grukit.load(tmp_path / "m.onnx")


def test_a_file_past_protobufs_limit_is_not_read(written):
    with (path := written(one_node())).open("r+b") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match="end at 2 GiB"):
        grukit.load(path)


def test_a_file_past_the_limit_of_operations_is_read_only_once(monkeypatch):
    monkeypatch.setattr("grukit.graph.builder.MAX_GRAPH_NODES", 5)
    nodes = [onnx.helper.make_node("MatMul", [f"v{i}", "w"], [f"v{i + 1}"]) for i in range(30)]
    source = onnx_model(nodes, {"v0": ["a", "b", 2]}, ["v30"], {"w": noise(2, 2)})
    with pytest.raises(OperationLimitError, match="may have 5 operations"):
        graph_of(source)
