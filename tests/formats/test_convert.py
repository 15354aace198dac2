"""What `grukit convert` checks, and what it says that it has checked."""

import os
import re
import sys

import numpy as np
import pytest
import torch
from formats.keras import models
from formats.keras.models import STEPS, reconfigured, saved, sequential
from formats.support import DATA, command, noise, one_node, onnx_model, shaken
from onnx import helper

import grukit
from grukit.formats.keras import weight_layouts
from grukit.formats.pytorch import torch_modules
from grukit.runtime import Model

pytestmark = pytest.mark.filterwarnings("ignore:::keras")
IN_KERAS, IN_ORT = "the source in Keras", "the source in ONNX Runtime"
REBUILT = "Keras layers that were built from grukit's reading"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def difference(result, reference):
    code, text = result
    assert code == 0 and f" and {reference}" in text, text
    return float(re.search(r"Largest difference: (\S+),", text)[1])


def test_convert_from_each_framework(keras, speechbrain, written):
    assert difference(command("convert", DATA / "keras2.h5", "keras.onnx"), REBUILT) < 1e-5
    assert difference(command("convert", DATA / "keras2.onnx", "chain.onnx", "--time-first"), IN_ORT) < 1e-5
    assert not grukit.load("chain.onnx").batch_first
    node = written(one_node(stored={"initial_h": noise(1, 1, 5)}, fed={"sequence_lens": [1]}, layout=1))
    assert difference(command("convert", node, "node.onnx", "--lengths"), "a copy of the node") < 1e-5

    torch.save(shaken(speechbrain.SLiGRU(4, (1, 1, 3), bidirectional=True)).state_dict(), "light.ckpt")
    code, text = command("convert", "light.ckpt", "light.onnx")
    assert code == 1 and "--set cell=ligru --set activation=relu --set bidirectional=false" in text
    said = ["--set", "cell=SLiGRU", "--set", "bidirectional=true", "--defaults"]
    assert difference(command("convert", "light.ckpt", "light.onnx", *said), "the stored tensors in SpeechBrain") < 1e-5


def test_convert_one_layer_to_grukits_file_and_to_int8():
    torch.save(
        shaken(torch.nn.ModuleDict({"gru": torch.nn.GRU(3, 5), "head": torch.nn.Linear(5, 1)})).state_dict(), "m.pt"
    )
    code, text = command("convert", "m.pt", "m.safetensors")
    assert code == 1 and "--layer NAME" in text and not os.path.exists("m.safetensors")
    assert (
        difference(command("convert", "m.pt", "m.safetensors", "--layer", "gru"), "the stored tensors in PyTorch")
        < 1e-5
    )
    assert (
        1e-5
        < difference(
            command("convert", "m.safetensors", "s.safetensors", "--precision", "int8"), "the source in grukit"
        )
        < 0.1
    )


def test_convert_says_when_the_sources_runtime_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    result = command("convert", DATA / "keras2_weights.h5", "m.onnx", "--defaults")
    assert difference(result, "grukit's own reading") < 1e-5 and "keras is not installed" in result[1]
    assert "Not checked: whether grukit reads the source correctly" in result[1]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_convert_writes_nothing_when_the_result_is_wrong(precision, monkeypatch):
    monkeypatch.setitem(torch_modules._BY_GATE_COUNT, 3, ("GRU", "zrh"))
    torch.save(shaken(torch.nn.GRU(3, 5)).state_dict(), "m.pt")
    code, text = command("convert", "m.pt", "m.safetensors", "--precision", precision)
    assert code == 1 and "differs from the stored tensors in PyTorch" in text and os.listdir() == ["m.pt"]


def test_a_precision_that_ruins_the_model_is_not_written():
    source = shaken(torch.nn.GRU(3, 5))
    with torch.no_grad():
        source.weight_hh_l0[:, 0] = 1000  # In int8 the other columns round to zero.
        source.weight_ih_l0[10], source.weight_hh_l0[10], source.bias_ih_l0[10], source.bias_hh_l0[10] = 0, 0, 0, 0
    torch.save(source.state_dict(), "m.pt")
    code, text = command("convert", "m.pt", "m.safetensors", "--precision", "int8")
    assert code == 1 and "the int8 result in grukit differs" in text and os.listdir() == ["m.pt"]


def test_settings_from_the_caller_are_not_claimed_as_checked():
    torch.save(torch.nn.RNN(3, 5, nonlinearity="relu").state_dict(), "m.pt")
    assert "Not checked: whether activation='tanh' is right" in command("convert", "m.pt", "m.onnx", "--defaults")[1]


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_keras_reads_the_file_itself(suffix, keras, tmp_path):
    k, h, x = keras.layers, keras.Input((4,), batch_size=3), keras.Input((5, 3), batch_size=3)
    y, state = k.GRU(4, return_state=True, **STEPS)(x, initial_state=h)
    chain = models.shaken(keras.Model([h, x], [state, k.Dense(2, kernel_regularizer="l2")(y)]))
    chain.compile("adam", "mse")
    result = command("convert", saved(chain, tmp_path / f"chain{suffix}"), "chain.onnx")
    assert difference(result, IN_KERAS) < 1e-5 and "Not checked" not in result[1]
    other = sequential(keras, k.Conv1D(3, 2), keras.Sequential([k.Bidirectional(k.LSTM(2), name="last")]))
    result = command("convert", saved(other, tmp_path / f"other{suffix}"), "last.onnx", "--layer", "last")
    assert difference(result, IN_KERAS) < 1e-5


def test_keras_catches_a_misreading(keras, tmp_path, monkeypatch):
    source = sequential(keras, keras.layers.Bidirectional(keras.layers.GRU(3, **STEPS)))
    source.layers[0].forward_layer.trainable = False
    path = saved(source, tmp_path / "m.h5")
    assert difference(command("convert", path, "right.onnx"), IN_KERAS) < 1e-5
    right = weight_layouts.weights_by_direction
    monkeypatch.setattr(weight_layouts, "weights_by_direction", lambda *arguments: right(*arguments)[::-1])
    code, text = command("convert", path, "wrong.onnx")
    assert code == 1 and f"differs from {IN_KERAS}" in text and not os.path.exists("wrong.onnx")


@pytest.mark.parametrize(
    "initializer",
    [{"module": "users_module", "class_name": "Zeros", "config": {}}, {"class_name": "function", "config": "mine"}],
)
def test_keras_never_gets_a_file_that_names_a_users_code(initializer, keras, tmp_path, monkeypatch):
    with reconfigured(path := saved(sequential(keras, keras.layers.GRU(3, **STEPS)), tmp_path / "m.h5")) as config:
        config["config"]["layers"][1]["config"]["bias_initializer"] = initializer
    loaded = []
    monkeypatch.setattr(keras.saving, "load_model", lambda *arguments, **options: loaded.append(arguments))
    result = command("convert", path, "m.onnx")
    assert difference(result, REBUILT) < 1e-5 and not loaded
    assert "might run code" in result[1] and "Not checked: how grukit reads the file" in result[1]


def two_of_each():
    """One step with two inputs, two outputs of very different sizes, and a state that is not named NAME_out."""
    node = helper.make_node
    nodes = [node("Add", ["a", "State"], ["sum"]), node("Tanh", ["sum"], ["StateN"])]
    nodes += [node("Mul", ["b", "scale"], ["large"]), node("Mul", ["State", "b"], ["small"])]
    shapes = {"a": [1, 4], "b": [1, 4], "State": [1, 4]}
    return onnx_model(nodes, shapes, ["large", "small", "StateN"], {"scale": np.float32(1e6)})


@pytest.mark.parametrize("target", ["m.safetensors", "m.onnx"])
def test_several_inputs_outputs_and_a_carry(target, written):
    source = written(two_of_each())
    result = command("convert", source, target, "--carry", "StateN=State")
    assert difference(result, IN_ORT) < 1 and "(1, 4) and (1, 4), over 8 calls" in result[1]
    assert ("needs --carry StateN=State again" in result[1]) == (target == "m.onnx")
    text = command("inspect", target)[1]
    assert ("Carried: StateN to State" in text) == (target != "m.onnx") and "delay of 0 frames" in text
    assert "--carry takes OUTPUT=INPUT" in command("convert", source, "n.onnx", "--carry", "StateN")[1]
    assert "cannot carry 'staten'" in command("convert", source, "n.onnx", "--carry", "staten=State")[1]


def test_a_fault_in_a_small_output_shows_once_the_state_is_carried(written, monkeypatch):
    right = Model.run
    monkeypatch.setattr(Model, "run", lambda *each: right(*each) | {"small": np.zeros((1, 4))})
    code, text = command("convert", written(two_of_each()), "m.safetensors", "--carry", "StateN=State")
    assert code == 1 and "in 'small'" in text and not os.path.exists("m.safetensors")
