"""The models that the benchmark makes for itself, with random weights.

They are written in ONNX's usual operators, twice: with a time axis, and as one step with caches, which is how people
stream a model in the peers.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from grukit.bench.cases import Job
from grukit.bench.model_cases import ModelCase
from grukit.bench.model_files import prepared
from grukit.formats.onnx.onnx_reader import graph_of


class _Writer:
    """Convolutions take (1, channels, time, ...), and recurrent and linear layers take (time, 1, features)."""

    def __init__(self, one_step: bool, seed: int) -> None:
        self._one_step, self._random = one_step, np.random.default_rng(seed)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self.time: int | str = 1 if one_step else "time"

    def node(self, kind: str, *operands: str | np.ndarray, **attributes: Any) -> str:
        names = []
        for each in operands:
            if isinstance(each, np.ndarray):
                self._constants.append(numpy_helper.from_array(each, f"constant{len(self._constants)}"))
            names.append(self._constants[-1].name if isinstance(each, np.ndarray) else each)
        self._nodes.append(helper.make_node(kind, names, [f"value{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def input(self, name: str, *shape: int | str) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def output(self, name: str, value: str, *shape: int | str) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def model(self) -> onnx.ModelProto:
        graph = helper.make_graph(self._nodes, "example", self._inputs, self._outputs, self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)

    def weights(self, *shape: int, inputs: int = 100) -> np.ndarray:
        return self._random.normal(0, inputs**-0.5, shape).astype(np.float32)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self.node(
            "Add", self.node("MatMul", x, self.weights(inputs, outputs, inputs=inputs)), self.weights(outputs)
        )

    def batch_norm(self, x: str, size: int) -> str:
        return self.node("BatchNormalization", x, *(start + self.weights(size) for start in (1, 0, 0, 1)))

    def gru(self, x: str, inputs: int, hidden: int) -> str:
        weights = [self.weights(1, 3 * hidden, size, inputs=size) for size in (inputs, hidden)]
        state = ["", self.input(f"state{len(self._inputs)}", 1, 1, hidden)] if self._one_step else []
        y = self.node(
            "GRU", x, *weights, self.weights(1, 6 * hidden), *state, hidden_size=hidden, linear_before_reset=1
        )
        if state:
            self._nodes[-1].output.append(f"{y}_final")
            self.output(f"{state[1]}_out", f"{y}_final", 1, 1, hidden)
        return self.node("Squeeze", y, np.array([1]))

    def causal_convolution(
        self, x: str, frame: Sequence[int], outputs: int, kernel: Sequence[int], dilation: int = 1, groups: int = 1
    ) -> str:
        """`frame` is (channels,), or (channels, bands), and the bands are then halved."""
        past, others = (kernel[0] - 1) * dilation, [size // 2 for size in kernel[1:]]
        if self._one_step and past:
            shape = (1, frame[0], past, *frame[1:])
            cache = self.input(f"cache{len(self._inputs)}", *shape)
            x = self.node("Concat", cache, x, axis=2)
            self.output(
                f"{cache}_out", self.node("Slice", x, np.array([1]), np.array([past + 1]), np.array([2])), *shape
            )
        per_output = (frame[0] // groups, *kernel)
        return self.node(
            "Conv",
            x,
            self.weights(outputs, *per_output, inputs=int(np.prod(per_output))),
            self.weights(outputs),
            group=groups,
            kernel_shape=kernel,
            dilations=[dilation] + [1] * len(others),
            strides=[1] + [2] * len(others),
            pads=[0 if self._one_step else past, *others, 0, *others],
        )


def _keyword_spotter(w: _Writer) -> None:
    """Residual blocks of separable, dilated convolutions over 40 mel bands, and a score for 12 words at each frame."""
    x = w.node("Relu", w.batch_norm(w.causal_convolution(w.input("bands", 1, 40, w.time), [40], 64, [3]), 64))
    for dilation in (1, 2, 4, 1, 2, 4):
        y = w.causal_convolution(w.causal_convolution(x, [64], 64, [9], dilation, groups=64), [64], 64, [1])
        x = w.node("Relu", w.node("Add", x, w.batch_norm(y, 64)))
    scores = w.linear(w.node("Transpose", x, perm=[2, 0, 1]), 64, 12)
    w.output("words", w.node("Softmax", scores, axis=-1), w.time, 1, 12)


def _noise_suppressor(w: _Writer) -> None:
    """Three GRUs that each see the features again, and a gain for each band."""
    features = w.input("features", w.time, 1, 48)
    y = w.node("Tanh", w.linear(features, 48, 32))
    for inputs, hidden in ((32, 32), (32, 64), (64, 96)):
        y = w.gru(w.node("Concat", y, features, axis=-1), inputs + 48, hidden)
    w.output("gains", w.node("Sigmoid", w.linear(y, 96, 32)), w.time, 1, 32)


def _speech_enhancer(w: _Writer) -> None:
    """A convolutional encoder and decoder over 129 frequencies, with skip connections and a GRU between them."""
    frames = [(2, 129), (8, 65), (16, 33), (16, 17), (16, 9)]
    encoded = [w.input("spectrum", 1, 2, w.time, 129)]
    for frame, (channels, _) in pairwise(frames):
        y = w.batch_norm(w.causal_convolution(encoded[-1], frame, channels, [2, 3]), channels)
        encoded.append(w.node("PRelu", y, w.weights(channels, 1, 1)))
    flat = w.node("Reshape", w.node("Transpose", encoded[-1], perm=[2, 0, 1, 3]), np.array([-1, 1, 144]))
    y = w.node("Reshape", w.linear(w.gru(flat, 144, 96), 96, 144), np.array([-1, 1, 16, 9]))
    y = w.node("Transpose", y, perm=[1, 2, 0, 3])
    for index in range(len(frames) - 1, 0, -1):
        inputs, outputs = frames[index][0], frames[index - 1][0]
        weights = w.weights(inputs, outputs, 1, 3, inputs=inputs), w.weights(outputs)
        y = w.node("ConvTranspose", w.node("Add", y, encoded[index]), *weights, strides=[1, 2], pads=[0, 1, 0, 1])
        y = w.node("Relu" if index > 1 else "Tanh", y)
    w.output("cleaned", w.node("Mul", y, encoded[0]), 1, 2, w.time, 129)


EXAMPLES: dict[str, Callable[[_Writer], None]] = {
    "keyword spotter": _keyword_spotter,
    "noise suppressor": _noise_suppressor,
    "speech enhancer": _speech_enhancer,
}


def example(name: str, job: Job, seed: int) -> onnx.ModelProto:
    EXAMPLES[name](writer := _Writer(job == "step", seed))
    return writer.model()


def cases(seed: int) -> list[ModelCase]:
    jobs: tuple[Job, ...] = ("step", "sequence")
    sources = {(job, name): example(name, job, seed) for job in jobs for name in EXAMPLES}
    return [prepared(job, name, graph_of(source), source, seed) for (job, name), source in sources.items()]
