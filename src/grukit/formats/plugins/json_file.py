"""Choosing the reader of a JSON file from its keys."""

from pathlib import Path

from grukit.errors import ModelError
from grukit.formats.common.declarations import parse_json
from grukit.formats.common.model_reader import ModelReader
from grukit.formats.plugins.guitarml import GuitarMlReader
from grukit.formats.plugins.json_arrays import weights
from grukit.formats.plugins.nam import NamReader
from grukit.formats.plugins.rtneural import RtNeuralReader
from grukit.formats.pytorch import torch_modules
from grukit.formats.pytorch.state_dict_reader import StateDictReader

MAX_JSON_BYTES = 2**27  # Parsing takes many times a file's size in memory.


def json_reader(path: Path) -> ModelReader:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ModelError(f"it is JSON text of more than {MAX_JSON_BYTES // 2**20} MiB, which is the limit")
    match data := parse_json(path.read_bytes(), "it"):
        case {"in_shape": _, "layers": _}:
            return RtNeuralReader(data)
        case {"model_data": _}:
            return GuitarMlReader(data)
        case {"architecture": _, "weights": _}:
            return NamReader(data)
        case dict() if any(map(torch_modules.KEY.fullmatch, data)):  # RTNeural's examples export torch models so.
            return StateDictReader("PyTorch state dict in JSON", {"": data}, lambda _, key: weights(key, data[key]))
        case {"class_name": _, "config": _} | {"modelTopology": _}:
            raise ModelError("it describes a Keras model, but holds no weights: save the model as .keras or .h5")
    raise ModelError("it is JSON text, which is not supported unless it is a model of RTNeural, GuitarML or NAM")
