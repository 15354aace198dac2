"""Each operator against ONNX's own node cases, and random graphs against ONNX Runtime."""

import re
import warnings

import interpreter
import numpy as np
import onnx
import pytest
from formats.support import assert_close, noise, onnx_model, session
from onnx import numpy_helper
from onnx.helper import make_node

from grukit.errors import ModelError
from grukit.formats.onnx.onnx_file import OnnxFile
from grukit.formats.onnx.onnx_reader import graph_of
from grukit.formats.onnx.translation.whole_model import RULES, Reading, Translation

# What the cases hold and grukit refuses, by a word of the message.
LIMITS = (
    "training|eval mode|maxima|batch_dims|reduction is not|diagonal|only a part|stored exponent|holds no values|"
    "casts to|without blocks|holds 1 to|at least one index|indices must be whole|to the nearest element"
)
TYPES = {np.dtype(each) for each in ("float32", "float64", "int64", "int32", "int8", "uint8", "bool")}


@pytest.fixture(scope="module")
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases(None)
    found = {}
    for case in cases:
        case.data_sets = [
            [
                [numpy_helper.to_array(e) if isinstance(e, onnx.TensorProto) else e for e in side]
                for side in case.data_sets[0]
            ]
        ]
        arrays = [each for side in case.data_sets[0] for each in side]
        plain = all(isinstance(each, np.ndarray | np.generic) and each.dtype in TYPES for each in arrays)
        if plain and len(case.model.graph.node) == 1:
            case.model.opset_import[0].version = max(case.model.opset_import[0].version, 9)
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return found


def results(case, fed):
    """With the first `fed` inputs given in the call, and the others stored in the file."""
    model, (arrays, _) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets[0]
    given = {each.name: np.asarray(array) for each, array in zip(model.graph.input, arrays, strict=True)}
    model.graph.initializer.extend(numpy_helper.from_array(given[name], name) for name in list(given)[fed:])
    model.graph.input.append(onnx.helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [1]))
    axes = {name: given[name].shape for name in list(given)[:fed]} | {"unused": (1,)}
    translation = Translation(OnnxFile(model), Reading(axes))
    if all(each.is_stored for each in translation.outputs.values()):
        return [each.frame for each in translation.outputs.values()]
    return list(interpreter.run(translation.graph(), given).values())


@pytest.mark.parametrize("operator", sorted(RULES.keys() - {"grukit.Stack"}))
def test_onnxs_node_cases(operator, node_cases):
    passed = 0
    for case in node_cases[operator]:
        (arrays, expected), refusals = case.data_sets[0], []
        if not all(np.size(each) for each in (*arrays[:1], *expected)):  # No frame is empty.
            continue
        if "include_pad_is_1_ceil_mode_is_True" in case.name:  # It counts past the padding, unlike ONNX Runtime.
            expected = session(case.model.SerializeToString()).run(None, {"x": arrays[0]})
        floats = next((i for i, each in enumerate(arrays) if each.dtype.kind not in "fb"), len(arrays))
        for fed in sorted({0, min(1, floats), floats}):
            try:
                found = results(case, fed)
            except ModelError as error:
                refusals.append(str(error))
                continue
            for mine, theirs in zip(found, expected, strict=True):
                assert np.shape(mine) == np.shape(theirs), case.name
                np.testing.assert_allclose(mine * 1.0, theirs * 1.0, 1e-3, 2e-5, err_msg=case.name)
            passed += 1
        if len(refusals) == len({0, min(1, floats), floats}):
            assert re.search(LIMITS, refusals[0]), (case.name, refusals)
    assert passed or operator == "ReverseSequence"


class RandomModel:
    """Operators in a row on (batch, channels, time, features), with skip connections."""

    def __init__(self, seed):
        self.random, self.nodes, self.stored = np.random.default_rng(seed), [], {}
        self.opset = int(self.random.choice([9, 11, 13, 18]))
        self.x, self.channels, self.width = "x", 4, 6
        steps = [self.convolve, self.transposed, self.pool, self.pad, self.crop, self.gate, self.scan, self.merge]
        for _ in range(4):
            self.random.choice(steps)()
        self.random.choice([self.last, self.mean, self.gate])()
        self.proto = onnx_model(self.nodes, {"x": ["n", 4, "m", 6]}, [self.x], self.stored, self.opset)

    def draw(self, low, high, count=None):
        return self.random.integers(low, high + 1, count).tolist()

    def weights(self, *shape):
        return (self.random.standard_normal(shape) * 0.4).astype(np.float32)

    def node(self, kind, *inputs, since=None, **attributes):
        """From the opset `since` on, the attributes are inputs."""
        if since and self.opset >= since:
            inputs, attributes = (*inputs, *attributes.values()), {}
        names = [each if isinstance(each, str) else f"c{len(self.nodes)}_{i}" for i, each in enumerate(inputs)]
        self.stored |= {name: each for name, each in zip(names, inputs, strict=True) if not isinstance(each, str)}
        self.nodes.append(make_node(kind, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def convolve(self):
        groups, taps = self.draw(1, 2), self.draw(1, 3)
        settings = {"strides": [self.draw(1, 2), 1], "dilations": [self.draw(1, 2), 1], "group": groups}
        pads = [self.draw(0, 3), 1, self.draw(0, 2), 1]
        self.x = self.node(
            "Conv", self.x, self.weights(4, 4 // groups, taps, 3), self.weights(4), pads=pads, **settings
        )

    def transposed(self):
        pads = [self.draw(0, 2), 0, self.draw(0, 2), 0]
        self.x = self.node("ConvTranspose", self.x, self.weights(4, 2, 3, 2), group=2, pads=pads, strides=[1, 2])
        self.width *= 2

    def pool(self):
        kind = self.random.choice(["MaxPool", "AveragePool"])
        more = {"ceil_mode": self.draw(0, 1)} if self.opset > 9 else {}
        more |= {"count_include_pad": self.draw(0, 1)} if kind == "AveragePool" and not more.get("ceil_mode") else {}
        pads = [self.draw(0, 2), 1, self.draw(0, 1), 1]
        self.x = self.node(kind, self.x, kernel_shape=[3, 3], strides=[self.draw(1, 2), 1], pads=pads, **more)

    def pad(self):
        self.x = self.node("Pad", self.x, since=11, pads=[0, 0, self.draw(0, 3), 1, 0, 0, self.draw(-1, 2), 0])
        self.width += 1

    def crop(self):
        ends = [self.random.choice([-1, -2, 2**63 - 1]).item()]
        self.x = self.node("Slice", self.x, since=10, starts=[self.draw(0, 2)], ends=ends, axes=[2])

    def gate(self):
        gate = self.node("Softmax", self.node("MatMul", self.x, self.weights(*[self.width] * 2)), axis=self.draw(2, 3))
        self.x = self.node("Add", self.node("Mul", self.x, gate), self.node("Elu", self.x))

    def scan(self):
        """Along time with the channels among the rows, or along the channels with time among them."""
        order = [[2, 0, 1, 3], [1, 2, 0, 3]][self.draw(0, 1)]
        moved, size = self.node("Transpose", self.x, perm=order), self.width
        weights = self.weights(1, 3 * size, size), self.weights(1, 3 * size, size), self.weights(1, 6 * size)
        direction = self.random.choice(["forward", "reverse"])
        y = self.node(
            "GRU", self.node("Reshape", moved, [0, -1, size]), *weights, hidden_size=size, direction=direction
        )
        y = self.node("Reshape", y, self.node("Shape", moved))
        self.x = self.node("Transpose", y, perm=np.argsort(order).tolist())

    def merge(self):
        merged = self.node("Reshape", self.x, [0, 2, -1])
        normal = self.node("InstanceNormalization", merged, self.weights(2), self.weights(2), epsilon=0.1)
        self.x = self.node("Reshape", normal, self.node("Shape", self.x))

    def last(self):
        self.x = self.node("Gather", self.x, np.array(self.draw(-2, 1)) if self.opset > 9 else np.array(0), axis=2)

    def mean(self):
        self.x = self.node(self.random.choice(["ReduceMean", "ReduceMax"]), self.x, since=18, axes=[1, 2])


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_at_several_lengths_and_batches(seed):
    source = RandomModel(seed).proto
    graph, theirs = graph_of(source), session(source.SerializeToString())
    assert graph.inputs[0].axes == ("batch", 4, "time", 6)
    for x in (noise(1, 4, 45, 6), noise(3, 4, 48, 6)):
        assert_close(list(interpreter.run(graph, {"x": x}).values()), theirs.run(None, {"x": x}), 1e-4)
