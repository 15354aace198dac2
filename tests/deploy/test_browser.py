"""The JavaScript module of the target wasm32: under Node.js, and with the example page in headless Chromium."""

import base64
import io
import json
import os
import shutil
import subprocess
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import interpreter
import numpy as np
import pytest
import soundfile
from graphs import RandomGraph
from networks import chain, drawn, expected, stack
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import grukit
from grukit import graph
from grukit.cli import main
from grukit.deploy import output_folder, tools
from grukit.deploy.build import build
from grukit.deploy.targets import target_named
from grukit.formats.sound.options import with_sound
from grukit.graph.metadata import Metadata

RATE = 16_000
PAGE = Path(__file__).parents[2] / "examples/denoise.html"


def compiled(network, folder, name="model", cpu=None, **metadata):
    model = grukit.Model(replace(network, metadata=Metadata(**metadata)) if metadata else network)
    output_folder.write(folder, name, build(model, target_named("wasm32", cpu), name).files)


def sound_model(inputs, outputs):
    return graph.chain((stack("gru", inputs, 6), graph.Linear(drawn(np.random.default_rng(0), outputs, 6))))


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


@pytest.fixture
def node(tmp_path, unavailable):
    """Runs the body of a function that has `info`, `load`, a loaded `model` and `x`, and gives what that returns."""
    if not shutil.which("node"):
        unavailable("Node.js is not installed")

    def run(body, x=()):
        (tmp_path / "main.mjs").write_text(
            f"""import {{ info, load }} from "./model.mjs";
            const x = {json.dumps(np.ravel(x).tolist())}, model = await load();
            const refusal = async (call) => {{ try {{ await call(); }} catch (error) {{ return error.message; }} }};
            const plain = (key, value) => (ArrayBuffer.isView(value) ? [...value] : value);
            console.log(JSON.stringify(await (async () => {{ {body} }})(), plain));"""
        )
        return json.loads(subprocess.check_output(["node", tmp_path / "main.mjs"], timeout=60))

    return run


@pytest.mark.parametrize("cpu", ["generic", "mvp"])
def test_steps_runs_resets_and_restored_states_agree_with_the_reference(cpu, tmp_path, node):
    compiled(network := sound_model(50, 3), tmp_path, cpu=cpu)
    x = noise(400, 1, 50)  # enough to make the memory grow between calls
    results = node(
        """const steps = [0, 1, 2].map((t) => model.step(x.slice(50 * t, 50 * t + 50)));
        const other = await load();
        other.state = model.state;
        const carriedOn = other.run(x.slice(150));
        model.reset();
        return [[...steps.flatMap((y) => [...y]), ...carriedOn], model.run(Float32Array.from(x))];""",
        x,
    )
    np.testing.assert_allclose(results, [expected(network, x)[0].ravel()] * 2, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_whole_sequence_gives_each_output_in_its_place(seed, tmp_path, node):
    drawn_graph = RandomGraph(seed, "whole")
    network, inputs = drawn_graph.graph, drawn_graph.inputs(11, 1)
    compiled(network, tmp_path)

    def frames(port, array):
        timed = "time" in port.axes
        return (np.moveaxis(array, port.axes.index("time"), 0) if timed else array).reshape(-1, port.type.size)

    x = np.hstack([np.resize(frames(port, inputs[port.name]), (11, port.type.size)) for port in network.free_inputs])
    info, first, second = node("return [info, model.run(x), model.run(x)];", x)
    assert first == second
    results, got = interpreter.run(network, inputs), np.reshape(first, (-1, info["outputSize"]))
    assert not info["streams"]
    for port, place in zip(network.free_outputs, info["outputs"], strict=True):
        want = frames(port, results[port.name])
        np.testing.assert_allclose(got[: len(want), place["offset"] :][:, : place["size"]], want, atol=1e-4, rtol=1e-4)


def test_bad_input_is_refused_by_name_and_changes_nothing(tmp_path, node):
    compiled(chain(tokens=True), tmp_path)
    calls = {
        "model.step([1, 2])": "a frame has 1 numbers, not 2",
        "model.run([[1], [2]])": "flat array of numbers",
        "model.run([1, 17])": "token that the model does not know",
        "model.run([1, 2.5])": "whole numbers, not 2.5",
        "model.run([NaN])": "whole numbers, not NaN",
        "model.run([1], new Float32Array(2))": "room for 3 numbers",
        "model.state = [0]": "the state has",
        "model.process(new Float32Array(9), 16000)": "records no sample rate",
    }
    refusals = ", ".join(f"await refusal(() => {call})" for call in calls)
    *messages, y = node(f"return [{refusals}, model.run(x)];", x := np.arange(9)[:, None])
    assert [
        (message, part) for message, part in zip(messages, calls.values(), strict=True) if part not in message
    ] == []
    np.testing.assert_allclose(y, expected(chain(tokens=True), x)[0].ravel(), atol=1e-5)


def test_the_module_of_another_build_is_refused(tmp_path, node):
    compiled(sound_model(2, 1), tmp_path)
    compiled(sound_model(3, 1), tmp_path / "other")
    assert "different builds" in node("return refusal(() => load('other/model.wasm'));")


def test_labels_stay_text(tmp_path, node):
    labels = ('"; process.exit(1); //', "</script>`${x}`\\\n\u2028*/", "DESCRIPTION __proto__ é天")
    compiled(chain(), tmp_path, labels=labels)
    assert node("return info.labels;") == list(labels)
    assert "</script>" not in (tmp_path / "model.mjs").read_text()


def test_a_recording_goes_through_an_effect_with_its_knobs(tmp_path, node):
    compiled(network := sound_model(2, 1), tmp_path, sample_rate=RATE)
    y, rate, missing, outside = node(
        """const samples = Float32Array.from(x), knob = info.knobs[0].name;
        return [model.process(samples, 16000, { [knob]: 0.25 }),
            ...await Promise.all([[44100], [16000], [16000, { [knob]: 2 }]].map(
                (rest) => refusal(() => model.process(samples, ...rest))))];""",
        x := noise(700),
    )
    np.testing.assert_allclose(y, expected(network, np.c_[x, 0 * x + 0.25][:, None])[0].ravel(), atol=1e-5)
    assert "16000 Hz, not 44100" in rate and "needs a value" in missing and "from 0 to 1, not 2" in outside


def with_a_second_output(kind):
    """It doubles its sound, and gives a level beside it."""
    builder, axes = graph.GraphBuilder(), ("time",) * (kind != "one step")
    x = builder.input("x", (*axes, 17, 2))
    if kind == "offline":
        x = builder.add(graph.Reverse(), builder.add(graph.Reverse(), x))
    builder.output("y", builder.pointwise(lambda a: 2 * a, x), (*axes, 17, 2))
    builder.output("level", builder.reduce(x, "max", [0]), (*axes, 2))
    return with_sound(builder.finish(), "32,8,hann", RATE)


@pytest.mark.parametrize("kind", ["one step", "causal", "offline"])
def test_a_recording_comes_back_whole_and_without_the_other_outputs(kind, tmp_path, node):
    compiled(with_a_second_output(kind), tmp_path)
    y, message = node(
        """const process = (samples) => model.process(Float32Array.from(samples), 16000);
        return [process(x), await refusal(() => process([0, NaN]))];""",
        x := noise(96),
    )
    np.testing.assert_allclose(y, 2 * x, atol=1e-5)
    assert "NaN" in message


def test_the_systems_linker_serves_too_and_without_any_the_object_is_still_written(tmp_path, node, monkeypatch, caplog):
    monkeypatch.setattr(tools.util, "find_spec", lambda name: None)
    if shutil.which("wasm-ld"):
        compiled(chain(), tmp_path)
        x = noise(4, 1, 5)
        np.testing.assert_allclose(node("return model.run(x);", x), expected(chain(), x)[0].ravel(), atol=1e-5)
    monkeypatch.setenv("PATH", "")
    compiled(chain(), tmp_path)
    assert sorted(path.name for path in tmp_path.glob("model.*")) == ["model.h", "model.o"]
    assert "'browser' extra" in caplog.text


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder, and the address at which this computer alone can fetch it."""
    folder = tmp_path_factory.mktemp("site")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def chromium(shared, unavailable):
    """Its microphone hears a noisy recording."""
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        unavailable("Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-quic", "disable-background-networking", "disable-component-update"]
    flags += ["use-fake-ui-for-media-stream", "use-fake-device-for-media-stream", "disable-audio-output"]
    flags += [f"use-file-for-fake-audio-capture={shared.resolve() / 'models/gtcrn/mix.wav'}"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)  # Chromium does not start as root with it
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def rendered(chromium, address, name, x):
    """Two channels through the model's AudioWorkletNode: the result, its latency, and the messages of its port."""
    chromium.get(address)
    return chromium.execute_script(
        """const [name, x] = arguments, { audioNode, info } = await import(`./${name}.mjs`);
        const context = new OfflineAudioContext(2, x[0].length, 16000);
        const buffer = context.createBuffer(2, x[0].length, 16000);
        x.forEach((channel, index) => buffer.copyToChannel(Float32Array.from(channel), index));
        const source = new AudioBufferSourceNode(context, { buffer }), node = await audioNode(context, { channels: 2 });
        node.parameters.forEach((knob) => (knob.value = 0.25));
        const messages = [], due = info.knobs ? 0 : 2 * Math.floor(x[0].length / info.inputSize);
        node.port.onmessage = ({ data }) => messages.push([data.channel, [...data.output]]);
        source.connect(node).connect(context.destination);
        source.start();
        const result = await context.startRendering();
        while (messages.length < due) await new Promise((wake) => setTimeout(wake, 10));
        return [[0, 1].map((channel) => [...result.getChannelData(channel)]), node.latency * 16000, messages];""",
        name,
        x.tolist(),
    )


@pytest.mark.parametrize(
    ("hop", "knobs", "latency"), [(1, 1, 0), (32, 0, 0), (160, 0, 128), (256, 0, 128), (50, 0, 48)]
)
def test_the_worklet_gives_the_models_samples_after_the_stated_latency(hop, knobs, latency, site, chromium):
    compiled(network := sound_model(hop + knobs, hop), site[0], f"hop{hop}", sample_rate=RATE)
    y, stated, _ = rendered(chromium, site[1], f"hop{hop}", x := noise(2, 128 * 12))
    frames = x[:, : x.shape[1] // hop * hop].reshape(2, -1, hop).swapaxes(0, 1)
    want = expected(network, np.pad(frames, [(0, 0), (0, 0), (0, knobs)], constant_values=0.25))[0]
    assert stated == pytest.approx(latency)
    np.testing.assert_allclose(
        np.array(y)[:, latency:][:, :1200], want.swapaxes(0, 1).reshape(2, -1)[:, :1200], atol=1e-5
    )


def test_the_worklet_plays_only_the_first_output(site, chromium):
    compiled(with_a_second_output("one step"), site[0], "doubler")
    y, latency, _ = rendered(chromium, site[1], "doubler", x := noise(2, 512))
    assert latency == pytest.approx(24)
    np.testing.assert_allclose(np.array(y)[:, 24:], 2 * x[:, :-24], atol=1e-5)


@pytest.mark.parametrize("labels", [("a", "b", "c"), ()], ids=["keywords", "one probability"])
def test_the_worklet_of_a_classifier_posts_each_answer(labels, site, chromium):
    name, size = f"spotter{len(labels)}", len(labels) or 1
    compiled(network := sound_model(80, size), site[0], name, sample_rate=RATE, labels=labels)
    y, _, messages = rendered(chromium, site[1], name, x := noise(2, 640))
    assert not np.any(y) and [channel for channel, _ in messages] == [0, 1] * 8
    want = expected(network, x.reshape(2, 8, 80).swapaxes(0, 1))[0]
    np.testing.assert_allclose([output for _, output in messages], want.reshape(16, size), atol=1e-5)


def test_the_page_cleans_a_recording_and_the_microphone(shared, site, chromium):
    folder, source, recording = site[0] / "page", shared / "models/gtcrn/gtcrn.onnx", shared / "models/gtcrn/mix.wav"
    grukit.save(model := grukit.load(source, stft="512,256,sqrt-hann"), saved := site[0] / "denoiser.safetensors")
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(saved), "--target", "wasm32", "--out", str(folder), "--no-check"])
    shutil.copy(PAGE, folder / "index.html")
    chromium.get(f"{site[1]}/page/")
    element, until = partial(chromium.find_element, "id"), WebDriverWait(chromium, 60, 0.05).until

    until(lambda _: element("recording").is_enabled())
    element("recording").send_keys(str(recording.resolve()))
    until(lambda _: "Cleaned" in element("status").text)
    encoded = chromium.execute_script(
        "return new Uint8Array(await (await fetch(arguments[0].href)).arrayBuffer()).toBase64()", element("download")
    )
    got, rate = soundfile.read(io.BytesIO(base64.b64decode(encoded)))
    want = model.process(soundfile.read(recording)[0], RATE)
    assert (rate, got.shape) == (RATE, want.shape)
    assert np.std(got - want) < 0.01 * np.std(want)  # A stream starts from silence, where `process` reflects the sound.

    element("listen").click()
    until(lambda _: element("played").get_property("value") > -50)
    assert "Listening" in element("status").text
    element("listen").click()
    until(lambda _: element("played").get_property("value") == -80)
