"""The manual's examples run."""

import io
import re
import runpy
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(blocks(page)))
    assert runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    )
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_denoiser_cleans_real_speech(shared, tmp_path, monkeypatch):
    with zipfile.ZipFile(shared / "data/speech/spoken-digits.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".wav"))
        heard, speech = (
            np.concatenate([soundfile.read(io.BytesIO(archive.read(name)))[0] for name in some])
            for some in (names[1::30], names[::300])
        )
    noise = np.random.default_rng(0).normal(size=len(speech)) * speech.std() / 2
    monkeypatch.chdir(tmp_path)
    soundfile.write("speech.wav", heard, 8000)
    soundfile.write("noisy.wav", speech + noise, 8000)
    monkeypatch.setattr(sys, "argv", ["denoise.py", "speech.wav", "noisy.wav", "clean.wav"])
    runpy.run_path(str(ROOT / "examples/denoise.py"), run_name="__main__")
    gained = 20 * np.log10(noise.std() / (soundfile.read("clean.wav")[0] - speech).std())
    assert gained > 3, f"{gained:.1f} dB"
