import json

import numpy as np
import pytest
import soundfile

from grukit.cli import main


@pytest.fixture
def cli(capsys):
    """Runs the command in this process: `code, out, err = cli("train", ...)`."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def link():
    """Makes a symbolic link, `link(path, target)`, or skips the test where the user may not, as on Windows."""

    def make(path, target):
        try:
            path.symlink_to(target, target.is_dir())
        except OSError as error:
            pytest.skip(f"cannot make a link: {error}")
        return path

    return make


@pytest.fixture
def as_format_1():
    """Rewrites a run's settings.json without what release 0.1.0 did not record."""

    def rewrite(run):
        record = json.loads((run / "settings.json").read_bytes())
        del record["format"]
        record["sources"].pop("referenced", None)
        (run / "settings.json").write_text(json.dumps(record))

    return rewrite


@pytest.fixture(scope="session")
def scales(tmp_path_factory):
    """A file of 40 piano rolls, in each of which an octave climbs the same eight notes."""
    rng = np.random.default_rng(0)
    starts = [(start, length) for start in range(8) for length in range(9, 14)]
    pieces = [
        [[60 + (start + step) % 8, 72 + (start + step) % 8] for step in range(length)] for start, length in starts
    ]
    path = tmp_path_factory.mktemp("music") / "scales.json"
    path.write_text(json.dumps([pieces[index] for index in rng.permutation(len(pieces))]))
    return path


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """Some 12,000 characters of words in random order."""
    words = np.random.default_rng(0).choice(["gate", "reset", "update", "état", "cell\n"], 2100)
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(" ".join(words), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """A folder with a subfolder of recordings for each of three words, which are rising, falling and steady tones."""
    root, rng = tmp_path_factory.mktemp("tones"), np.random.default_rng(0)
    for number in range(90):
        word, (start, end) = [("up", (500, 1500)), ("down", (1500, 500)), ("high", (2500, 2500))][number % 3]
        hertz = np.linspace(start, end, rng.integers(1200, 2000)) * rng.uniform(0.9, 1.1)
        (root / word).mkdir(exist_ok=True)
        samples = rng.uniform(0.05, 0.5) * np.sin(2 * np.pi * hertz.cumsum() / 8000)
        soundfile.write(root / word / f"{number}.wav", samples, 8000)
    return root
