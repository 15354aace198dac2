"""Other people's trained models, in generated kernels, against their own frameworks."""

import importlib.util
import subprocess
import sys

import h5py
import numpy as np
import onnx
import pytest
import soundfile
import torch
from formats.support import assert_close, node_result, noise, onnx_model, session

import grukit


@pytest.mark.parametrize(("name", "count"), [("gtcrn/gtcrn_simple.onnx", 14), ("deepfilternet3/enc.onnx", 1)])
def test_onnx(name, count, shared):
    path = shared / "models" / name
    source, models = onnx.load(path), grukit.load_layers(path)
    nodes = [each for each in source.graph.node if each.op_type == "GRU"]
    assert list(models) == [each.name for each in nodes] and len(nodes) == count
    # ONNX Runtime works the weights out too: they become outputs of the whole graph.
    wanted = [name for node in nodes for name in node.input[1:4]]
    source.graph.output.extend(onnx.ValueInfoProto(name=each) for each in wanted)
    whole = session(source.SerializeToString())
    zeros = {e.name: np.zeros([n if isinstance(n, int) else 1 for n in e.shape], "f4") for e in whole.get_inputs()}
    weights = dict(zip(wanted, whole.run(wanted, zeros), strict=True))
    for node, model in zip(nodes, models.values(), strict=True):
        alone = onnx.helper.make_node("GRU", ["X", *node.input[1:4]], ["Y", "Y_h"])
        alone.attribute.extend(node.attribute)
        x, stored = noise(40, 2, model.input_size), {name: weights[name] for name in node.input[1:4]}
        assert_close(model(x), node_result(onnx_model([alone], {"X": x.shape}, ["Y", "Y_h"], stored), X=x), 5e-5)


@pytest.mark.parametrize(
    ("name", "count"), [("gtcrn/model_trained_on_dns3.tar", 14), ("neural-tape/gru64_akai_maxell_best.pth", 1)]
)
def test_pytorch(name, count, shared):
    path = shared / "models" / name
    state, models = torch.load(path, "cpu", weights_only=True), grukit.load_layers(path)
    assert len(models) == count
    for prefix, model in models.items():
        own = {
            key[len(prefix) + 1 :]: each for key, each in state.get("model", state).items() if key.startswith(prefix)
        }
        source = torch.nn.GRU(model.input_size, own["weight_hh_l0"].shape[1], bidirectional=len(own) == 8)
        source.load_state_dict(own)
        x = noise(40, 2, model.input_size, scale=0.3)
        assert_close(model(x), source(torch.tensor(x)), 5e-5)


def test_keras_weights_whose_version_does_not_show_their_gates(shared):
    path = shared / "models/dtln/model.h5"
    with pytest.raises(ValueError, match="gate_activation"):
        grukit.load_layers(path, defaults=True)
    models = grukit.load_layers(path, defaults=True, gate_activation="sigmoid")
    # The authors' ONNX graph of the first two LSTMs returns their states: (1, layer, hidden, h or c).
    step, x = session(shared / "models/dtln/model_1.onnx"), np.abs(noise(1, 20, 257))
    frame, carried = (each.name for each in step.get_inputs())
    state = np.zeros((1, 2, 128, 2), np.float32)
    for time in range(20):
        state = step.run(None, {frame: x[:, time : time + 1], carried: state})[1]
    assert_close(models["lstm_1"](models["lstm"](x)[0])[0][0, -1], state[0, 1, :, 0], 5e-5)


@pytest.mark.filterwarnings("ignore:::keras")
def test_keras(shared, keras):
    path = shared / "models/rnnoise/weights.hdf5"
    models = grukit.load_layers(path)
    assert list(models) == ["vad_gru", "noise_gru", "denoise_gru"]
    with h5py.File(path) as file:
        for name, model in models.items():
            group, x = file["model_weights"][name], noise(1, 40, model.input_size, scale=0.3)
            source = keras.layers.GRU(
                model.output_size, "relu" if name == "noise_gru" else "tanh", return_sequences=True
            )
            source.build(x.shape)
            source.set_weights([group[each][()] for each in group.attrs["weight_names"]])
            assert_close(model(x)[0], source(x), 5e-5)
    assert_close(model.stream().run(x[0]), source(x)[0], 5e-5)


WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from grukit.cli import main; main()"


@pytest.mark.filterwarnings("ignore")  # the exporter's own
def test_gtcrn_cleans_a_recording_frame_by_frame_without_torch(shared, tmp_path, monkeypatch):
    folder = shared / "models/gtcrn"
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    spec = importlib.util.spec_from_file_location("gtcrn", folder / "gtcrn.py")
    spec.loader.exec_module(source := importlib.util.module_from_spec(spec))
    module = source.GTCRN().eval().requires_grad_(False)
    module.load_state_dict(torch.load(folder / "model_trained_on_dns3.tar", "cpu")["model"])
    noisy = soundfile.read(folder / "mix.wav", dtype="float32")[0]

    transform = 512, 256, 512, torch.hann_window(512).sqrt()
    spectra = torch.view_as_real(torch.stft(torch.tensor(noisy), *transform, return_complex=True))[None]
    grukit.save(module, tmp_path / "offline.safetensors", example=spectra[:, :, :20], time_axis=2)

    step, frames = session(folder / "gtcrn.onnx"), []  # It has other weights than the module's checkpoint.
    caches = {each.name: np.zeros(each.shape, np.float32) for each in step.get_inputs()[1:]}
    for frame in spectra.split(1, 2):
        y, *carried = step.run(None, {"mix": frame.numpy(), **caches})
        caches = dict(zip(caches, carried, strict=True))
        frames.append(torch.tensor(y))

    cases = {tmp_path / "offline.safetensors": module(spectra), folder / "gtcrn.onnx": torch.cat(frames, 2)}
    for path, enhanced in cases.items():
        expected = torch.istft(torch.view_as_complex(enhanced[0].contiguous()), *transform, length=len(noisy)).numpy()
        assert np.abs(expected - noisy).max() > 0.05
        model, clean = tmp_path / f"{path.stem}-denoiser.safetensors", tmp_path / f"{path.stem}.wav"
        for arguments in (
            ["convert", path, model, "--stft", "512,256,sqrt-hann"],
            ["predict", model, folder / "mix.wav", "--out", clean],
        ):
            subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], check=True, timeout=300)
        assert_close(soundfile.read(clean)[0], expected, 1e-4)
