import subprocess
import sys

import pytest
import torch

from grukit import tasks

# Batch 5 leaves the two processes unequal shares, batch 1 leaves one with nothing, text carries state, and the light
# cell shares its batch statistics. Each process draws its own dropout masks, so there is none.
CASES = {
    "uneven": ("music", {"batch": 5}),
    "idle": ("music", {"batch": 1}),
    "carried": ("text", {"batch": 8}),
    "normalised": ("music", {"batch": 5, "cell": "ligru"}),
}
COMMON = {"hidden": 16, "layers": 1, "epochs": 2, "dropout": 0.0, "device": "cpu"}
SCRIPT = """
from grukit.cli import main

for arguments in {commands}:
    try:
        main(arguments)
    except SystemExit as stopped:
        assert stopped.code == 0
"""


@pytest.fixture(scope="module")
def together(scales, prose, tmp_path_factory):
    root, data = tmp_path_factory.mktemp("together"), {"music": scales, "text": prose}
    commands = [
        ["train", task, str(data[task]), f"--out={root / name}", *(f"--{k}={v}" for k, v in (COMMON | options).items())]
        for name, (task, options) in CASES.items()
    ]
    (root / "script.py").write_text(SCRIPT.format(commands=[*commands, [*commands[0], "--resume"]]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, *loopback, root / "script.py"], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("test nll") == len(CASES) + 1
    return root, data


@pytest.mark.parametrize("name", CASES)
def test_two_processes_agree_with_one(name, together, tmp_path):
    (root, data), (task, options) = together, CASES[name]
    one, two = tasks.train(task, data[task], tmp_path, **COMMON | options), tasks.Run(root / name, "cpu")
    assert (one.metrics["processes"], two.metrics["processes"]) == (1, 2)
    assert two.metrics["test"] == pytest.approx(one.metrics["test"], rel=1e-5)
    torch.testing.assert_close(two.model.state_dict(), one.model.state_dict(), rtol=1e-3, atol=1e-4)
