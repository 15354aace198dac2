import shutil
import subprocess

import pytest


@pytest.fixture
def run(tmp_path, unavailable):
    """Runs a program in the test's folder, and returns its standard output."""

    def run(*command, data=b"", **options):
        if not (tmp_path / command[0]).exists() and not shutil.which(command[0]):
            unavailable(f"{command[0]} is not installed")
        options |= {"input": data, "stdout": subprocess.PIPE, "cwd": tmp_path, "timeout": 300}
        return subprocess.run(command, check=True, **options).stdout

    return run
