import numpy as np
import pytest
import torch
from formats.support import DATA

import grukit
from grukit.errors import GrukitError


@pytest.mark.parametrize("name", ["keras2.onnx", "keras2.keras", "keras2.h5", "checkpoint"])
def test_damaged_foreign_files_get_a_message(name, written, tmp_path):
    torch.save(torch.nn.GRU(3, 4).state_dict(), tmp_path / "checkpoint", _use_new_zipfile_serialization=False)
    content, random = (tmp_path / name if name == "checkpoint" else DATA / name).read_bytes(), np.random.default_rng(0)
    grukit.load(written(content, "sound"))
    refused = 0
    for _ in range(100):
        damaged = bytearray(content[: random.integers(len(content))] if random.random() < 0.2 else content)
        for place in random.integers(len(content), size=3):
            damaged[place : place + 1] = random.bytes(1)
        try:
            grukit.load(written(bytes(damaged), "damaged"))
        except GrukitError as error:
            refused += "damaged: " in str(error)
    assert refused > 10


def test_a_run_without_a_model_file_opens_and_is_left_as_it_is(shared):
    folder = shared / "released/0.1.0/runs/forecast"
    before = sorted(folder.iterdir())
    assert "model.safetensors" not in [each.name for each in before]
    assert grukit.load(folder).metadata.task == "forecast" and sorted(folder.iterdir()) == before
