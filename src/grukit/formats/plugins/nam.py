"""The LSTM models of Neural Amp Modeler."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from grukit import cells
from grukit.errors import ModelError
from grukit.formats.common.declarations import Declared, validated
from grukit.formats.common.foreign_weights import by_gates, traced
from grukit.formats.common.model_reader import ImportedModel
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.plugins.json_arrays import Size, weights
from grukit.formats.plugins.plugin_reader import PluginReader, stated_rate
from grukit.graph import Linear, RecurrentStack, chain
from grukit.graph.layers import MAX_LAYERS
from grukit.graph.metadata import Metadata


class _NamDescription(msgspec.Struct):
    """Its other fields describe the recording."""

    version: Annotated[str, msgspec.Meta(pattern=r"^0\.([5-9]|\d\d)\.")]  # NAM itself reads none before 0.5.
    config: dict[str, Any]
    weights: list[float]
    sample_rate: Any = None


class _Config(Declared):
    input_size: Size
    hidden_size: Size
    num_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    in_channels: Size | None = None
    out_channels: Size = 1


class NamReader(PluginReader):
    def __init__(self, data: dict[str, Any]) -> None:
        if (architecture := data["architecture"]) != "LSTM":
            raise ModelError(
                f"its architecture {architecture!r:.60} is not supported: of NAM's, only LSTM is. "
                "Load it as a torch module with NAM's trainer, and pass that to grukit.save"
            )
        file = validated(data, _NamDescription, "its description")
        config = validated(file.config, _Config, "its config")
        if config.in_channels not in (None, config.input_size):
            raise ModelError(f"its in_channels={config.in_channels} differs from its input_size={config.input_size}")
        hidden, outputs = config.hidden_size, config.out_channels
        inputs = [config.input_size] + [hidden] * (config.num_layers - 1)
        # Each layer has one matrix for x and h together, a bias, and its first h and c. The head comes last.
        sizes = [size for each in inputs for size in (4 * hidden * (each + hidden), 4 * hidden, hidden, hidden)]
        sizes += [outputs * hidden, outputs]
        *parts, head, head_bias = np.split(weights("its weights", file.weights, sum(sizes)), np.cumsum(sizes)[:-1])
        layers = []
        for size, matrix, bias in zip(inputs, parts[::4], parts[1::4], strict=True):
            for_x, for_h = np.split(matrix.reshape(4 * hidden, -1), [size], axis=1)
            layers.append(by_gates("ifgo", W_=for_x, U_=for_h, b_i=bias, b_h=np.zeros_like(bias)))
        initial = np.stack(parts[2::4]), np.stack(parts[3::4])
        stack = RecurrentStack(traced(cells.lstm, True), tuple(layers), initial=initial)
        graph = chain([stack, Linear(head.reshape(outputs, hidden), head_bias)], True, ["lstm", "head"])
        self._graph = replace(graph, metadata=Metadata(stated_rate(file.sample_rate)))
        super().__init__("Neural Amp Modeler", "gate order i, f, g, o; one bias; a stored first state", {"lstm": stack})

    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        return ImportedModel(self._graph, self.references)
