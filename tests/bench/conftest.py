import pytest

from grukit.cli import main


@pytest.fixture
def bench(capsys):
    """Runs `grukit bench` with the shortest turns, and gives its exit code, output and errors."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["bench", "--rounds", "2", "--seconds", "0", "--threads", "1", *map(str, arguments)])
        return stop.value.code, *capsys.readouterr()

    return run
