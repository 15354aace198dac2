"""What the `grukit` command does around every subcommand: errors, encodings and imports."""

import io
import subprocess
import sys
from importlib import metadata
from unittest.mock import Mock

import pytest

from grukit import errors, tasks
from grukit.cli import main


def predict_raising(error, monkeypatch):
    monkeypatch.setattr(tasks.Run, "__init__", Mock(side_effect=error))
    main(["predict", "run"])


@pytest.mark.parametrize("kind", [errors.DataError, errors.MissingExtraError, PermissionError, MemoryError])
def test_a_users_mistake_is_one_line_unless_a_traceback_is_asked_for(kind, monkeypatch, capsys):
    monkeypatch.delenv("GRUKIT_TRACEBACK", raising=False)
    with pytest.raises(SystemExit) as stopped:
        predict_raising(kind("the cause"), monkeypatch)
    assert (stopped.value.code, capsys.readouterr().err) == (1, "error: the cause\n")
    monkeypatch.setenv("GRUKIT_TRACEBACK", "1")
    with pytest.raises(kind, match="the cause"):
        predict_raising(kind("the cause"), monkeypatch)


@pytest.mark.parametrize("kind", [ValueError, TypeError, ImportError, FloatingPointError])
def test_a_bug_shows_its_traceback(kind, monkeypatch):
    monkeypatch.delenv("GRUKIT_TRACEBACK", raising=False)
    with pytest.raises(kind, match="a bug"):
        predict_raising(kind("a bug"), monkeypatch)


def test_output_to_a_pipe_is_utf_8_whatever_the_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setattr(tasks.Run, "__init__", Mock(return_value=None))
    monkeypatch.setattr(tasks.Run, "stream", Mock(return_value=["é 天气"]))
    with pytest.raises(SystemExit):
        main(["predict", "run"])
    assert pipe.buffer.getvalue() == "é 天气".encode()


def test_help_lists_the_settings_without_torch():
    script = "import sys; sys.modules.update(torch=None); from grukit.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "train", "--help"], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "patience" in done.stdout
    done = subprocess.run([sys.executable, "-c", script, "predict", "run"], capture_output=True, encoding="utf-8")
    assert done.returncode == 1 and "'tasks' extra" in done.stderr


def test_the_version_is_that_of_the_installed_package(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["--version"])
    assert (stopped.value.code, capsys.readouterr().out) == (0, f"grukit {metadata.version('grukit')}\n")
