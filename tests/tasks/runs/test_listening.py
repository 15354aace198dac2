"""A run with --streaming listens without end, here and on a microcontroller."""

import os
import shutil
import zipfile

import boards
import jiwer
import numpy as np
import pandas as pd
import pytest
import soundfile

import grukit
from grukit import tasks

RATE, HOP = 8000, 80


@pytest.fixture
def on_cortex_m4(cli, tmp_path, unavailable):
    """Compiles a run in int8, and plays it the clips in one stream. Gives the label as each ends, and the sizes."""
    for program in boards.PROGRAMS:
        if not shutil.which(program):
            unavailable(f"{program} is not installed")

    def play(run, clips):
        code, _, err = cli(
            "compile", run, "--precision=int8", "--target=cortex-m4", "--no-check", "--out", tmp_path / "firmware"
        )
        assert code == 0, err
        pause = np.zeros((10, HOP))
        hops = [np.vstack([pause, np.pad(clip, (0, -len(clip) % HOP)).reshape(-1, HOP)]) for clip in clips]
        measured = boards.run(tmp_path / "firmware", "cortex-m4", np.vstack(hops))
        answers = measured.outputs[np.cumsum([*map(len, hops)]) - 1].argmax(axis=1)
        return np.array(grukit.load(run).metadata.labels)[answers], measured

    return play


@pytest.fixture(scope="module")
def spotter(tones, tmp_path_factory):
    options = {"hidden": 24, "epochs": 60, "batch": 16, "learning_rate": 0.01}
    return tasks.train("classify", tones, tmp_path_factory.mktemp("spotter"), streaming=True, **options)


@pytest.fixture(scope="module")
def words(tones):
    paths = [next(tones.glob(f"*/{number}.wav")) for number in np.random.default_rng(0).permutation(90)[:20]]
    return [soundfile.read(path)[0] for path in paths], np.array([path.parent.name for path in paths])


def shares_right(model, clips, labels):
    """Of one stream, with pauses of up to two minutes: as each word ends, and after the pause that follows it."""
    rng, stream, right = np.random.default_rng(0), model.stream(), []
    for number, (clip, label) in enumerate(zip(clips, labels, strict=True)):
        seconds, level = (
            (0.1, 1, 0.4, 3, 120)[number % 5 if number < 40 else number % 3],
            (0, 0.001, 0.03, 0)[number % 4],
        )
        pause = level * rng.normal(size=round(seconds * RATE))
        right.append([model.decode(stream.run(model.encode(sound))) == label for sound in (clip, pause)])
    return np.mean(right, axis=0)


def test_the_answer_follows_the_latest_word_through_minutes_of_silence_and_noise(spotter, words):
    assert shares_right(grukit.load(spotter.path), *words).min() >= 0.9


def test_a_stream_of_hops_gives_what_predict_gives(spotter, words, tmp_path):
    model = grukit.load(spotter.path)
    for samples in (words[0][0], np.concatenate([*words[0][:3], np.zeros(9001)]), np.zeros(10)):
        soundfile.write(tmp_path / "new.wav", samples, RATE, "FLOAT")
        expected, stream = spotter.predict(tmp_path / "new.wav"), model.stream()
        *_, found = map(stream.step, model.encode(samples))
        columns = [f"probability_{label}" for label in model.metadata.labels]
        np.testing.assert_allclose(found, expected[columns].iloc[0], atol=1e-3)
    assert model.delay == 0


def test_it_listens_on_a_cortex_m4(spotter, words, on_cortex_m4):
    clips, labels = words
    assert np.mean(on_cortex_m4(spotter.path, clips)[0] == labels) >= 0.9


def test_a_transcriber_writes_word_after_word_through_minutes_of_noise(tones, words):
    run = tasks.train(
        "transcribe", tones, streaming=True, hidden=32, layers=1, epochs=100, batch=16, learning_rate=0.02
    )
    model, (clips, labels), rng = run.to_model(), words, np.random.default_rng(0)
    pauses = [0.002 * rng.normal(size=RATE * (120 if number == 5 else 1)) for number in range(len(clips))]
    samples = np.concatenate([part for pair in zip(clips, pauses, strict=True) for part in pair])
    assert jiwer.wer(" ".join(labels), model.decode(model.stream().run(model.encode(samples)))) <= 0.2


def test_a_classifier_of_arrays_follows_the_latest_sequence():
    rng = np.random.default_rng(0)
    sequences = [rng.normal(n % 3, 0.3, size=(rng.integers(8, 16), 2)) for n in range(120)]
    run = tasks.train("classify", (sequences, np.arange(120) % 3), streaming=True, hidden=12, epochs=30)
    model, order = run.to_model(), rng.permutation(120)
    stream = model.stream()
    assert np.mean([model.decode(stream.run(sequences[n])) == str(n % 3) for n in order]) >= 0.95


@pytest.mark.skipif(not os.environ.get("GRUKIT_TEST_ALL"), reason="runs with GRUKIT_TEST_ALL=1")
def test_spoken_digits_reach_a_cortex_m4_from_raw_samples(shared, cli, on_cortex_m4, tmp_path):
    data, run = shared / "data/speech/spoken-digits.zip", tmp_path / "run"
    code, _, err = cli("train", "classify", data, "--input=path", "--streaming", "--out", run)
    assert code == 0, err
    with zipfile.ZipFile(data) as archive:
        test = pd.read_csv(archive.open("test.csv"), dtype=str).sample(frac=1, random_state=0)
        clips, labels = [soundfile.read(archive.open(path))[0] for path in test["path"]], test["label"].to_numpy()
    heard, measured = on_cortex_m4(run, clips)
    assert len(labels) == 300 and np.mean(heard == labels) >= 0.97
    assert measured.flash <= 100_000 and measured.ram + measured.stack <= 32_000
    assert shares_right(grukit.load(run, "int8"), clips, labels).min() >= 0.97
