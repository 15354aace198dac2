import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is imported

# A shell's background job inherits an ignored Ctrl-C, for which the tests of interruption would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def _unavailable(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def unavailable():
    """Call with a reason when a tool or file is missing: skips, or fails in CI, where everything must run."""
    return _unavailable


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets and trained models, which is not part of the repository."""
    folder = Path(os.environ.get("GRUKIT_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        _unavailable(f"no public data at {folder}: set GRUKIT_SHARED")
    return folder
