"""The audio reader and the two tasks that use it, on a language whose letters are tones."""

import tracemalloc

import numpy as np
import pytest
import soundfile

from grukit.errors import DataError
from grukit.tasks import train
from grukit.tasks.data import audio
from grukit.tasks.data.audio import LogMelStore, Recording

PITCH = {"a": 400, "b": 1100, "c": 2600}
WORDS = ("ab", "ba", "cab", "bc", "aac")


def spoken(word, rate=8000, seed=0):
    rng, parts = np.random.default_rng(seed), []
    for letter in word:
        time = np.arange(round(rng.integers(8, 13) * rate / 100)) / rate
        tone = np.sin(2 * np.pi * PITCH[letter] * rng.uniform(0.95, 1.05) * time) * np.hanning(len(time))
        parts += [0.5 * tone, np.zeros(rate // 25)]
    return np.concatenate(parts)


def frames_of(path):
    return LogMelStore([Recording(path)], 8000)[0]


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A folder with a subfolder for each word, and beside it a table of the same files."""
    root, lines = tmp_path_factory.mktemp("speech"), ["file;sentence"]
    for seed in range(150):
        word = WORDS[seed % len(WORDS)]
        (root / "words" / word).mkdir(parents=True, exist_ok=True)
        soundfile.write(root / "words" / word / f"{seed}.wav", spoken(word, seed=seed), 8000)
        lines.append(f"words\\{word}\\{seed}.wav;{word.upper() if seed % 7 == 0 else word}")
    (root / "list.csv").write_text("\n".join(lines))
    return root


@pytest.fixture(scope="module")
def transcriber(speech):
    options = {"hidden": 16, "layers": 1, "epochs": 30, "batch": 16, "learning_rate": 0.01}
    return train("transcribe", speech / "list.csv", speech / "run", **options)


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.flac", 8000, 1), ("a.WAV", 44_100, 2), ("a.aiff", 16_000, 1)]
)
def test_format_rate_channels_and_volume_leave_the_frames_alone(tmp_path, name, rate, channels):
    soundfile.write(tmp_path / "plain.wav", spoken("cab"), 8000)
    soundfile.write(tmp_path / name, np.outer(spoken("cab", rate), [0, 0.3][-channels:]), rate)
    np.testing.assert_allclose(frames_of(tmp_path / name), frames_of(tmp_path / "plain.wav"), atol=0.15)


def test_a_tone_peaks_in_its_mel_band_and_silence_is_finite():
    def mel(hertz):
        return 2595 * np.log10(1 + hertz / 700)

    centres = np.linspace(mel(20), mel(3600), 42)[1:-1]
    frames = audio.log_mel(np.sin(2 * np.pi * 1000 * np.arange(8000) / 8000), 8000)
    assert frames.shape == (101, 40) and frames[50].argmax() == abs(centres - mel(1000)).argmin()
    np.testing.assert_allclose(audio.log_mel(np.zeros(3, np.float32), 8000), -2, atol=1e-5)


@pytest.mark.parametrize("rate", [8000, 11_025, 8040])
def test_frames_equal_those_of_numpys_transform_at_any_length(rate):
    window, hop = np.hanning(round(rate / 40)), round(rate / 100)
    hertz = np.fft.rfftfreq(size := 1 << len(window).bit_length(), 1 / rate)
    edges = np.geomspace(720, 700 + 0.45 * rate, 42) - 700
    filters = np.array([np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(40)]).T
    for length in range(5 * hop - 4, 5 * hop + 2):
        samples = 0.3 + np.random.default_rng(length).normal(0, 0.1, length)
        padded = np.pad(samples - samples.mean(), len(window) // 2 + 1)
        frames = np.lib.stride_tricks.sliding_window_view(padded, len(window))[::hop]
        power = abs(np.fft.rfft(frames * window, size)) ** 2 @ filters
        expected = 2 + np.log10(power / power.max() + 1e-7) * 4 / 7
        np.testing.assert_allclose(audio.log_mel(samples, rate), expected, atol=1e-4)


def test_memory_does_not_grow_with_the_recordings(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.tile(spoken("abc"), 5), 8000)
    tracemalloc.start()
    frames = LogMelStore([Recording(tmp_path / "a.wav")] * 500, 8000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500 * frames[0].nbytes / 3
    np.testing.assert_array_equal(frames[499], frames_of(tmp_path / "a.wav"))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (None, "does not exist"),
        (b"not audio", "cannot be read as audio"),
        ([], "holds no samples"),
        ([np.nan], "holds samples that are not finite"),
        ([0.0] * 601_000, "is longer than the limit of 600"),
    ],
)
def test_a_bad_recording_is_named_with_its_line(transcriber, tmp_path, samples, message):
    if isinstance(samples, bytes):
        (tmp_path / "bad.wav").write_bytes(samples)
    elif samples is not None:
        soundfile.write(tmp_path / "bad.wav", samples, 1000, "FLOAT")
    (tmp_path / "list.csv").write_text("file,sentence\nbad.wav,ab\n")
    with pytest.raises((DataError, OSError), match=rf"list\.csv, line 2: .*bad\.wav {message}"):
        transcriber.evaluate(tmp_path / "list.csv")


def test_a_recording_that_is_cut_short_is_told(tmp_path, caplog):
    soundfile.write(tmp_path / "a.wav", np.ones(8000) / 2, 8000)
    (tmp_path / "a.wav").write_bytes((tmp_path / "a.wav").read_bytes()[:-8000])
    assert len(frames_of(tmp_path / "a.wav")) == 51 and "cut short" in caplog.text


def test_folders_by_label_are_classified(speech, tmp_path):
    run = train("classify", speech / "words", tmp_path / "run", hidden=16, epochs=20, learning_rate=0.01)
    (tmp_path / "new").mkdir()
    for word in WORDS:
        soundfile.write(tmp_path / "new" / f"{word}.flac", spoken(word, 16_000, seed=999), 16_000)
    assert list(run.predict(tmp_path / "new")["label"]) == sorted(WORDS)
    with pytest.raises(DataError, match="has no labels"):
        run.evaluate(tmp_path / "new")


def test_speech_is_transcribed_with_its_double_letters(transcriber, tmp_path):
    assert transcriber.settings.cell == "ligru"
    assert transcriber.metrics["test"]["cer"] < 0.1 and transcriber.metrics["baseline"]["test"]["cer"] > 0.5
    heard = []
    for seed in range(990, 995):
        soundfile.write(tmp_path / "new.wav", spoken("aac", 22_000, seed), 22_000)
        heard.append(transcriber.predict(tmp_path / "new.wav"))
    assert heard.count("aac\n") >= 3


@pytest.mark.parametrize(
    ("said", "heard", "cer", "wer"),
    [
        ("aß cab", "ab cab", 1 / 6, 1 / 2),
        ("今天天气很好", "今天天汽很好", 1 / 6, 1 / 6),
        ("これはペンです", "これはパンです", 1 / 7, 1 / 7),
        ("ดีมาก", "ดีมา", 1 / 5, 1 / 4),
        ("我用python写", "我用pithon写", 1 / 9, 1 / 4),
    ],
)
def test_error_rates_count_unseen_characters_and_scripts_without_spaces(
    said, heard, cer, wer, transcriber, speech, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(transcriber.task, "_transcribe", lambda model, inputs: [heard])
    (tmp_path / "list.csv").write_text(f"file,sentence\n{speech}/words/ab/0.wav,{said}\n", encoding="utf-8")
    assert transcriber.evaluate(tmp_path / "list.csv")["model"] == pytest.approx({"cer": cer, "wer": wer})
    assert f"'{said[1]}'" in caplog.text


def test_a_transcript_too_long_for_its_recording_is_told_and_training_goes_on(speech, tmp_path, caplog):
    table = speech / "long.csv"
    table.write_text((speech / "list.csv").read_text() + "\n" + f"words/ab/../ab/0.wav;{'abc' * 40}")
    header, *rows = (speech / "list.csv").read_text().splitlines()
    (speech / "few.csv").write_text("\n".join([header, *rows[-3:]]))
    held_out = dict.fromkeys(("valid", "test"), speech / "few.csv")
    run = train("transcribe", table, tmp_path / "run", hidden=16, layers=1, epochs=1, **held_out)
    assert "too short for their transcripts" in caplog.text and "line 152" in caplog.text
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())
