"""`grukit predict` on a model file and the audio files that people have."""

import os
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from formats.support import command

import grukit
from grukit.formats.sound.recordings import process_file
from grukit.graph import GraphBuilder, sound
from grukit.graph.metadata import Metadata


@pytest.fixture(autouse=True)
def doubler(tmp_path, monkeypatch):
    """A model of spectra that doubles the sound, with its rate and without."""
    monkeypatch.chdir(tmp_path)
    builder = GraphBuilder()
    builder.output("y", builder.pointwise(lambda a: 2 * a, builder.input("x", ("time", 33, 2))), ("time", 33, 2))
    grukit.save(builder.finish(), "spectra.safetensors")
    for name, rate in (("m.safetensors", 16000), ("assumed.safetensors", None)):
        grukit.save(grukit.load("spectra.safetensors", stft="64,32,sqrt-hann", sample_rate=rate), name)


def tones(name, rate=16000, count=4001, peak=0.4, channels=2, **options):
    samples = np.sin(np.arange(count)[:, None] / rate * 3000 * np.arange(1, channels + 1)) * np.hanning(count)[:, None]
    soundfile.write(name, peak * samples, rate, **options)
    return soundfile.read(name, always_2d=True)[0]


@pytest.mark.parametrize(
    ("source", "subtype", "rate", "target", "written"),
    [
        ("a.wav", "PCM_U8", 16000, "b.wav", "PCM_16"),
        ("a.wav", "PCM_16", 16000, "b.FLAC", "PCM_16"),
        ("a.wav", "PCM_24", 44100, "b.wav", "PCM_24"),
        ("a.wav", "PCM_32", 8000, "b.wav", "PCM_32"),
        ("a.wav", "FLOAT", 48000, "b.flac", "PCM_24"),
        ("a.flac", "PCM_24", 22050, "b.wav", "PCM_24"),
    ],
)
def test_the_result_has_the_rate_length_and_channels_of_the_input(source, subtype, rate, target, written):
    x = tones(source, rate, subtype=subtype)
    assert command("predict", "m.safetensors", source, "--out", target)[0] == 0
    assert (soundfile.info(target).subtype, soundfile.info(target).samplerate) == (written, rate)
    np.testing.assert_allclose(soundfile.read(target)[0], 2 * x, atol=1e-4)


def test_sound_at_another_rate_is_resampled_or_refused():
    soundfile.write("a.wav", 0.4 * np.sin(np.arange(9000) * 2) * np.hanning(9000), 48000)  # above what 16 kHz holds
    code, text = command("predict", "assumed.safetensors", "a.wav", "--out", "b.wav")
    assert code == 1 and "only assumed to be 16000 Hz" in text and not Path("b.wav").exists()
    assert command("predict", "assumed.safetensors", "a.wav", "--out", "b.wav", "--sample-rate", 16000)[0] == 0
    assert np.abs(soundfile.read("b.wav")[0]).max() < 1e-3
    assert (
        "trained at 16000 Hz"
        in command("predict", "m.safetensors", "a.wav", "--out", "c.wav", "--sample-rate", 48000)[1]
    )


def test_nothing_is_clipped():
    x = tones("a.wav", peak=0.9)
    assert "holds floats" in command("predict", "m.safetensors", "a.wav", "--out", "b.wav")[1]
    assert "quieter" in command("predict", "m.safetensors", "a.wav", "--out", "b.flac")[1]
    np.testing.assert_allclose(soundfile.read("b.wav")[0], 2 * x, atol=1e-5)
    np.testing.assert_allclose(soundfile.read("b.flac")[0], x / np.abs(x).max(), atol=1e-4)


@pytest.mark.parametrize("source", ["a.wav", "a.aiff", "a.ogg"])
def test_a_file_that_is_cut_short_is_used_with_a_note(source):
    soundfile.write(source, np.random.default_rng(0).uniform(-0.3, 0.3, 60_000), 16000)
    assert "cut short" not in command("predict", "m.safetensors", source, "--out", "whole.wav")[1]
    Path(source).write_bytes(Path(source).read_bytes()[:-5000])
    code, text = command("predict", "m.safetensors", source, "--out", "b.wav")
    assert code == 0 and "cut short" in text and 0 < soundfile.info("b.wav").frames < 60_000


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
def test_a_name_need_not_be_utf_8():
    x, folder = tones("a.wav"), Path(os.fsdecode(b"caf\xe9"))
    folder.mkdir()
    process_file(grukit.load("m.safetensors"), Path("a.wav").rename(folder / "a.wav"), folder / "b.wav")
    np.testing.assert_allclose(soundfile.read((folder / "b.wav").rename("b.wav"))[0], 2 * x, atol=1e-4)


def test_memory_does_not_grow_with_the_length():
    peaks = []
    for count in (3, 600_000, 3_000_000):  # The first run compiles.
        soundfile.write("a.wav", np.zeros(count, np.int16), 16000)
        tracemalloc.start()
        assert command("predict", "m.safetensors", "a.wav", "--out", "b.wav", "--overwrite")[0] == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert soundfile.info("b.wav").frames == count
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.safetensors a.wav --out a.wav --overwrite", "never overwritten"),
        ("m.safetensors a.wav --out old.wav", "exists already"),
        ("m.safetensors a.wav --out b.mp3", ".wav or .flac"),
        ("m.safetensors a.wav", "--out OUT.wav"),
        ("m.safetensors a.wav --out b.wav --beam 2", "--beam is for the folder of a run"),
        ("m.safetensors a.wav --out b.wav --knob gain=1", "has no knobs"),
        ("m.safetensors gone.wav --out b.wav", "gone.wav does not exist"),
        ("m.safetensors old.wav --out b.wav", "cannot be read as audio"),
        ("m.safetensors empty.wav --out b.wav", "holds no samples"),
        ("m.safetensors nan.wav --out old.wav --overwrite", "not finite"),
        ("spectra.safetensors a.wav --out b.wav", "--stft"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(arguments, message):
    tones("a.wav")
    Path("old.wav").write_bytes(b"earlier")
    soundfile.write("empty.wav", np.zeros(0), 16000)
    soundfile.write("nan.wav", [0, np.nan], 16000, "FLOAT")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, text = command("predict", *arguments.split())
    assert code == 1 and message in text, text
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_model_with_labels_prints_the_one_that_it_hears():
    builder = GraphBuilder()
    power = sound.mel_power(builder, builder.input("x", ("time", 16)), np.hanning(16), 16, np.eye(9)[:, [1, 6]])
    builder.output("y", builder.over_time(power, "sum"), (2,))
    grukit.save(replace(builder.finish(), metadata=Metadata(8000, labels=("low", "high"))), "pitch.safetensors")
    for hertz, label in ((500, "low"), (3000, "high")):  # Without resampling, 3000 at this rate would pass for 500.
        soundfile.write("a.wav", 0.5 * np.sin(2 * np.pi * hertz / 48000 * np.arange(2000)), 48000)
        assert command("predict", "pitch.safetensors", "a.wav") == (0, label)
