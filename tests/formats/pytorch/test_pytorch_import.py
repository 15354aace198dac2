import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from formats.support import assert_close, noise, shaken
from torch.nn.utils import parametrizations, prune

import grukit
from grukit import nn

pytestmark = pytest.mark.usefixtures("plain_torch")
X = noise(6, 2, 3)


@pytest.fixture
def stored(tmp_path):
    def store(content, **options):
        torch.save(content, tmp_path / "m.pt", **options)
        return tmp_path / "m.pt"

    return store


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
@pytest.mark.parametrize("options", [{}, {"num_layers": 11, "bidirectional": True}, {"bias": False, "num_layers": 2}])
def test_a_bare_state_dict(kind, options, stored):
    source = shaken(kind(3, 4, **options))
    model = grukit.load(stored(source.state_dict()))
    assert not model.batch_first
    assert_close(model(X), source(torch.tensor(X)))
    torch.testing.assert_close(model.to_torch().state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.GRU, {"reset_after": False}),
        (nn.GRU, {"reverse": True}),
        (nn.GRU, {"bidirectional": True, "share_directions": True}),
        (nn.GRU, {"initial_state": torch.ones(1, 4)}),
        (nn.GRUCell, {"gate_activation": "hard_sigmoid"}),
        (nn.LSTM, {"activation": "relu"}),
        (nn.RNN, {"activation": "elu"}),
    ],
)
def test_a_layer_with_torchs_keys_and_another_function_is_not_taken_for_torchs(kind, options, stored):
    modules = torch.nn.ModuleDict({"plain": shaken(nn.GRU(3, 4, recurrent_dropout=0.5)), "odd": kind(3, 4, **options)})
    for content in (modules["odd"].state_dict(), {"model": modules.state_dict()}):
        with pytest.raises(ValueError, match="one of grukit's own layers"):
            grukit.load_layers(path := stored(content), defaults=True)
    assert_close(grukit.load(path, layer="plain")(X), modules["plain"](torch.tensor(X)))


@pytest.mark.parametrize("prefix", ["", "encoder.rnn."])
def test_the_key_that_marks_other_options_is_refused_by_name(prefix, stored, tmp_path):
    source = shaken(torch.nn.GRU(3, 4))
    state = {start + key: each.clone() for start in (prefix, "plain.") for key, each in source.state_dict().items()}
    state[f"{prefix}grukit_options(reset_after=False)"] = torch.zeros((), dtype=torch.int64)
    safetensors.torch.save_file(state, tmp_path / "m.safetensors")
    for path in (stored(state), tmp_path / "m.safetensors"):
        with pytest.raises(ValueError, match=r"made with reset_after=False, .*then use grukit\.save"):
            grukit.load_layers(path)
        assert_close(grukit.load(path, layer="plain")(X), source(torch.tensor(X)))


def test_the_mark_that_release_0_1_0_put_in_the_metadata(stored):
    state = torch.nn.ModuleDict({"odd": torch.nn.GRU(3, 4)}).state_dict()
    state._metadata["odd"]["grukit"] = True
    with pytest.raises(ValueError, match="one of grukit's own layers"):
        grukit.load(stored(state))


def test_a_module_in_another_dict_is_not_dropped_but_an_optimiser_is(stored):
    source = shaken(torch.nn.GRU(3, 4))
    optimiser = torch.optim.Adam(source.parameters())
    source(torch.tensor(X))[0].sum().backward()
    optimiser.step()
    checkpoint = {"gru": source.state_dict(), "optimiser": optimiser.state_dict()}
    assert_close(grukit.load(stored(checkpoint))(X), source(torch.tensor(X)))
    with pytest.raises(ValueError, match=r"holds 'head\.weight' beside 'gru'"):
        grukit.load(stored(checkpoint | {"head": torch.nn.Linear(4, 1).state_dict()}))


def test_batch_first_when_told_and_the_format_before_zip(stored):
    source = shaken(torch.nn.GRU(3, 4, batch_first=True))
    path = stored(source.state_dict(), _use_new_zipfile_serialization=False)
    (model,) = grukit.load_layers(path, batch_first=True).values()
    assert model.batch_first
    assert_close(model(X), source(torch.tensor(X)))


def test_a_checkpoint_with_two_layers_gives_both(stored):
    modules = {"second": torch.nn.GRU(3, 4, 2), "head": torch.nn.Linear(4, 1), "first": torch.nn.GRUCell(3, 5)}
    source = shaken(torch.nn.ModuleDict(modules))
    beside = {"arguments": argparse.Namespace(out=Path("runs")), "best": np.float64(0.5), "losses": np.zeros(3)}
    path = stored({"epoch": 3, "state_dict": source.state_dict(), "rng": torch.get_rng_state()} | beside)
    models = grukit.load_layers(path)
    assert list(models) == ["second", "first"]
    assert_close(models["second"](X), source["second"](torch.tensor(X)))
    assert_close(models["first"](X[:1])[0][0], source["first"](torch.tensor(X[0])))
    with pytest.raises(ValueError, match=r"holds 'head\.weight' beside 'second'.*load_layers"):
        grukit.load(path)


def test_two_state_dicts_in_one_checkpoint_are_told_apart(stored):
    state = torch.nn.ModuleDict({"gru": torch.nn.GRU(3, 4)}).state_dict()
    assert list(grukit.load_layers(stored({"model": state, "averages": [state]}))) == ["model.gru", "averages.0.gru"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_safetensors_and_narrow_floats(dtype, stored, tmp_path):
    source = shaken(torch.nn.GRU(3, 4)).to(dtype)
    state = {f"module.rnn.{key}": each for key, each in source.state_dict().items()} | {"steps": torch.tensor(3)}
    safetensors.torch.save_file(state, tmp_path / "m.safetensors")
    for path in (tmp_path / "m.safetensors", stored(state)):
        assert_close(grukit.load_layers(path)["module.rnn"](X), source.float()(torch.tensor(X)))


def test_an_rnn_asks_for_its_activation(stored):
    source = shaken(torch.nn.RNN(3, 4, nonlinearity="relu"))
    with pytest.raises(ValueError, match="does not record its activation"):
        grukit.load(stored(source.state_dict()))
    assert_close(grukit.load(stored(source.state_dict()), activation="relu")(X), source(torch.tensor(X)))


def test_pruned_weights(stored):
    source = shaken(torch.nn.GRU(3, 4))
    prune.l1_unstructured(source, "weight_hh_l0", 0.5)
    assert_close(grukit.load(stored(source.state_dict()))(X), source(torch.tensor(X)))


def changed(**tensors):
    return {key: each for key, each in (torch.nn.GRU(3, 4).state_dict() | tensors).items() if each is not None}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: torch.nn.GRU(3, 4).state_dict() | {"weight_hr_l0": torch.zeros(4, 4)}, "weight_hr_l0"),
        (lambda: parametrizations.weight_norm(torch.nn.GRU(3, 4), "weight_hh_l0").state_dict(), "parametrizations"),
        (lambda: nn.MGU(3, 4).state_dict(), "one of grukit's own layers"),
        (lambda: nn.GRU(3, 4, layer_norm=True).state_dict(), "one of grukit's own layers"),
        (lambda: torch.nn.Linear(3, 4).state_dict(), "no recurrent layer"),
        (lambda: torch.nn.GRU(3, 4), r"the object torch\.nn\.modules\.rnn\.GRU.*save model\.state_dict\(\)"),
        (lambda: changed(bias_hh_l0=None), "bias_hh_l0 is missing"),
        (lambda: changed(weight_hh_l0=torch.zeros(8, 4)), "no GRU, LSTM or RNN"),
        (lambda: changed(weight_ih_l0=torch.zeros(12, 3, dtype=torch.int8)), "int8 values"),
        (lambda: changed(weight_ih_l0=torch.zeros(1).expand(10**6, 10**6)), "far more than the file holds"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(content, message, stored):
    with pytest.raises(ValueError, match=message):
        grukit.load_layers(stored(content()))


def test_no_code_runs(stored, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ValueError, match="without running code"):
        grukit.load(stored(changed(extra=MakesAFolder())))
    assert not (tmp_path / "made").exists()


def test_a_flipped_bit_and_a_dict_that_holds_itself(stored, written):
    state = changed(bias_hh_l0=torch.full((12,), 1.0))
    content = stored(state).read_bytes().replace(b"\0\0\x80\x3f" * 12, b"\0\0\x81\x3f" * 12)
    with pytest.raises(ValueError, match="checksum"):
        grukit.load(written(content, "flipped.pt"))
    state["itself"] = state
    with pytest.raises(ValueError, match="deeper than"):
        grukit.load(stored(state))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LiGRU", {}),
        ("LiGRU", {"bidirectional": True, "nonlinearity": "tanh", "normalization": "layernorm"}),
        ("SLiGRU", {"bidirectional": True, "num_layers": 2, "nonlinearity": "leaky_relu"}),
        ("SLiGRU", {"ff_normalization": "layernorm", "recurrent_elementwise_affine": True, "num_layers": 2}),
    ],
)
def test_speechbrain(kind, options, speechbrain, stored):
    source = shaken(getattr(speechbrain, kind)(4, X.shape, **options))
    path = stored({f"encoder.{key}": each for key, each in source.state_dict().items()})
    with pytest.raises(ValueError, match=r"does not record its (cell, )?activation"):
        grukit.load(path)
    said = {"activation": options.get("nonlinearity", "relu"), "bidirectional": options.get("bidirectional", False)}
    model = grukit.load_layers(path, cell=kind.lower(), **said)["encoder"]
    assert model.batch_first and model.graph.recurrent[0].shares_directions == said["bidirectional"]
    assert_close(model(X)[0], source(torch.tensor(X))[0])


def test_an_argument_that_the_weights_contradict(speechbrain, stored):
    path = stored(speechbrain.SLiGRU(4, X.shape, num_layers=2).state_dict())
    with pytest.raises(ValueError, match="weights show that bidirectional is False"):
        grukit.load(path, cell="sligru", activation="relu", bidirectional=True)
