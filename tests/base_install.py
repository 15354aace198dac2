"""`make test-base` runs this with the base requirements alone: a saved model runs, streams and compiles."""

import shutil
import subprocess
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import grukit
from grukit.cells import gru
from grukit.graph import RecurrentStack, chain

assert find_spec("torch") is None and "site-packages" in grukit.__file__
DATA = Path(__file__).parent / "formats/data"
stored, model = np.load(DATA / "version1.npz"), grukit.load(DATA / "version1.safetensors")
np.testing.assert_allclose(model(stored["x"])[0], stored["output"], atol=1e-5)

with tempfile.TemporaryDirectory() as folder:
    equations, rng = gru.trace(), np.random.default_rng(0)
    weights = {symbol: rng.normal(size=shape).astype(np.float32) for symbol, shape in equations.shapes(3, 4).items()}
    grukit.save(chain((RecurrentStack(equations, (weights,)),)), path := Path(folder, "small.safetensors"), "int8")
    small, frames = grukit.load(path), rng.normal(size=(5, 3))
    stream = small.stream()
    np.testing.assert_array_equal([stream.step(frame) for frame in frames], small(frames)[0])

    command = shutil.which("grukit", path=sysconfig.get_path("scripts"))
    for arguments in (["info"], ["inspect", path], ["compile", path, "--target", "aarch64", "--out", folder]):
        subprocess.run([command, *arguments], check=True)
    refused = subprocess.run([command, "demo"], capture_output=True, encoding="utf-8")
    assert refused.returncode == 1 and "'tasks' extra" in refused.stderr, refused.stderr
