"""The SimpleRNN of Automated-GuitarAmpModelling, which GuitarML's plug-ins load."""

from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from grukit.errors import ModelError
from grukit.formats.common.declarations import Declared, validated
from grukit.formats.common.model_reader import ImportedModel, ModelReader, Reference, of_chain, running_reference
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.plugins.json_arrays import Size, weights
from grukit.formats.plugins.plugin_reader import with_skip
from grukit.formats.pytorch import torch_modules
from grukit.graph import GraphBuilder, Linear


class _Settings(Declared):
    input_size: Size
    output_size: Size
    hidden_size: Size
    unit_type: Literal["GRU", "LSTM", "RNN"]
    skip: Annotated[int, msgspec.Meta(ge=0)]  # how many of the first input features are added to the output
    num_layers: Size = 1
    bias_fl: bool = True  # whether the linear layer has a bias
    model: Literal["SimpleRNN"] = "SimpleRNN"


class _GuitarMlDescription(msgspec.Struct):
    model_data: _Settings
    state_dict: dict[str, Any]


class GuitarMlReader(ModelReader):
    format = "GuitarML"
    conventions = "PyTorch's: gate order r, z, n (LSTM: i, f, g, o); two biases; time first"

    def __init__(self, data: dict[str, Any]) -> None:
        match data["model_data"]:
            case {"model": model} if model != "SimpleRNN":
                raise ModelError(f"its model {model!r:.60} is not supported: only SimpleRNN is")
        file = validated(data, _GuitarMlDescription, "its description")
        self.names, self._settings = ["rec"], file.model_data
        self._arrays = {key: weights(f"{key!r:.80}", each) for key, each in file.state_dict.items()}

    def layer(self, name: str, unrecorded: UnrecordedSettings) -> ImportedModel:
        own = {key.removeprefix("rec."): each for key, each in self._arrays.items() if key.startswith("rec.")}
        return torch_modules.read(own, UnrecordedSettings(defaults=True))  # Its RNN always has torch's default, tanh.

    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        settings, (stack,) = self._settings, self.layer("rec", unrecorded).graph.recurrent
        found = stack.equations.name.upper(), stack.input_size, stack.output_size, stack.num_layers
        if found != (settings.unit_type, settings.input_size, settings.hidden_size, settings.num_layers):
            raise ModelError(
                f"its weights show the cell, input size, hidden size and layers {found}, unlike model_data"
            )
        shapes = {"lin.weight": (settings.output_size, settings.hidden_size), "lin.bias": (settings.output_size,)}
        expected = list(shapes)[: 1 + settings.bias_fl]
        if odd := {key for key in self._arrays if not key.startswith("rec.")} ^ set(expected):
            raise ModelError(f"its key {min(odd)!r:.80} is {'missing' if min(odd) in expected else 'unexpected'}")
        builder = GraphBuilder()
        x, builder.name = builder.input("input", ("time", "batch", settings.input_size)), "rec"
        y, builder.name = builder.add(stack, x), "lin"
        y = builder.add(Linear(*(weights(key, self._arrays[key], *shapes[key]) for key in expected)), y)
        y = with_skip(builder, x, y, settings.skip)
        builder.output("output", y, ("time", "batch", *y.shape))
        run = of_chain(partial(_run_in_torch, settings, self._arrays))
        unchecked = "how the layers and the skip connection are joined, which the file only names"
        return ImportedModel(builder.finish(), [Reference("the stored tensors in PyTorch's layers", run, unchecked)])


def _run_in_torch(settings: _Settings, arrays: dict[str, np.ndarray], x: np.ndarray) -> np.ndarray:
    with running_reference():
        import torch

        recurrent = getattr(torch.nn, settings.unit_type)(
            settings.input_size, settings.hidden_size, settings.num_layers
        )
        linear = torch.nn.Linear(settings.hidden_size, settings.output_size, settings.bias_fl)
        state = {key: torch.tensor(array) for key, array in arrays.items()}
        torch.nn.ModuleDict({"rec": recurrent, "lin": linear}).load_state_dict(state)
        y = linear(recurrent(torch.tensor(x))[0]).detach().numpy()
    return y + x[..., : settings.skip] if settings.skip else y
