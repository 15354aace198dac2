"""The `grukit` command. Commands import what they need when they run, so that `--help` is quick and needs no torch."""

import io
import logging
import os
import re
import sys
from typing import Annotated

import typer

import grukit
from grukit.cli import bench, deploy, files, info, reports, training
from grukit.errors import GrukitError

app = typer.Typer(
    help="Gated recurrent units: train them on your files, compare them, convert and deploy them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for command in (
    training.demo,
    training.train,
    training.predict,
    training.evaluate,
    training.compare,
    files.inspect,
    files.convert,
    deploy.compile,
    bench.bench,
    info.info,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"grukit {grukit.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Holds the options that stand before a command."""


class _NoteHandler(logging.Handler):
    """Prints the library's notes. It looks `sys.stderr` up each time, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        if reports.is_first_process():
            print(f"note: {record.getMessage()}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Run a command.

    A user's mistake, or a refusal by the system, ends it with one message, and GRUKIT_TRACEBACK=1 shows where that came
    from. Any other exception is a bug, and shows its traceback.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # on Windows, a file or a pipe would get the local code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    log, notes = logging.getLogger("grukit"), _NoteHandler()
    log.addHandler(notes)
    try:
        app(arguments, prog_name="grukit")
    except (GrukitError, OSError, MemoryError) as error:
        if os.environ.get("GRUKIT_TRACEBACK"):
            raise
        message = re.sub(r"^\[Errno \d+\] ", "", str(error)) or type(error).__name__
        print(f"error: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(1)
    finally:
        log.removeHandler(notes)
