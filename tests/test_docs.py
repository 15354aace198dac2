"""The manual's examples run, and do what their comments say."""

import inspect
import io
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page, language="python"):
    text = page.read_text(encoding="utf-8")
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def false_claims(source):
    """Run a script in the current folder, and return (claim, fact) for each of its comments that is wrong.

    The comment after a `print` is what it prints, where `...` stands for any text. One that begins with "the" or "a"
    only describes that. A comment that begins with a shape, such as `(50, 4)`, gives that of the line's first name.
    """
    lines, claims, facts = source.splitlines(), {}, {}
    for number, line in enumerate(lines, 1):
        if claim := re.fullmatch(r"\s*print\(.*\)  # (?!the |a )(.*)", line):
            claims[number] = re.sub(r"line \d+", "line ...", claim[1])  # a page's examples share one file here
        elif claim := re.fullmatch(r"(\s*(\w+)[\w, ]* = .*?)  # (\(\d+,[\d, ]*\)).*", line):
            claims[number] = claim[3]
            lines[number - 1] = f"{claim[1]}; _facts[{number}] = str(tuple({claim[2]}.shape))"

    def record(*values, **options):
        print(*values, **options | {"file": (text := io.StringIO())})
        facts[inspect.currentframe().f_back.f_lineno] = text.getvalue().strip()

    Path("page.py").write_text("\n".join(lines), encoding="utf-8")
    runpy.run_path("page.py", {"print": record, "_facts": facts}, run_name="__main__")
    return [
        (claim, facts.get(number))
        for number, claim in claims.items()
        if number not in facts or not re.fullmatch(".*".join(map(re.escape, claim.split("..."))), facts[number], re.S)
    ]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_and_give_what_their_comments_say(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert false_claims(examples(page)) == []


def test_the_commands_of_the_microcontroller_tutorial_print_what_it_shows(tmp_path, monkeypatch, unavailable):
    if not (shutil.which("sh") and shutil.which("cc")):
        unavailable("the tutorial needs a shell and a C compiler")
    page = ROOT / "docs/tutorials/microcontroller.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    false_claims(examples(page))
    Path("main.c").write_text(examples(page, "c"), encoding="utf-8")
    assert examples(page, "text") in subprocess.check_output(["sh", "-ec", examples(page, "sh")], encoding="utf-8")
    assert Path("firmware-m4/model.o").is_file()


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/[^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    pages = {page.relative_to(ROOT).as_posix() for page in PAGES if page.parent.name in ("docs", "tutorials")}
    assert pages - set(listed) == {"docs/index.md", "docs/changelog.md"}  # these show the README and the changelog


def test_false_claims_are_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = """import numpy
print("one", "two")  # one ...
print(1 + 1)  # 3
x = numpy.zeros((2, 3))  # (2, 3)
y, z = x.T, x  # (2, 3) and more
if not x.size:
    print("never")  # never
"""
    assert sorted(false_claims(source)) == [("(2, 3)", "(3, 2)"), ("3", "2"), ("never", None)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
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
