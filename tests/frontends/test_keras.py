"""Keras has one back end for each process, so each gets a process that runs keras_checks.py."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = Path(__file__).with_name("keras_checks.py")
WITHOUT_KERNELS = """
import warnings
import numpy as np
import keras_checks as checks

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    layer = checks.ours.CARU(4, return_sequences=True)
    layer.build(checks.X.shape)
    output = checks.randomised(layer)(np.where(checks.MASK[..., None], checks.X, np.nan), mask=checks.MASK)
    checks.ours.GRU(4)(checks.X)
checks.assert_same(output, checks.looped(checks.caru_by_hand, checks.values_of(layer), checks.X, checks.MASK))
assert sum("as Keras operations" in str(each.message) for each in caught) == 1
"""


def run_python(backend, *arguments):
    settings = {"KERAS_BACKEND": backend}
    settings["PYTHONPATH"] = os.pathsep.join([str(CHECKS.parent), *sys.path])
    done = subprocess.run([sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("backend", ["jax", "torch", *["tensorflow"] * bool(importlib.util.find_spec("tensorflow"))])
def test_the_layers(backend):
    """Each check compiles anew under JAX, so by default only those that most depend on the back end run there."""
    few = backend != "torch" and not os.environ.get("GRUKIT_TEST_ALL")
    chosen = ["-k", "backwards or carries_on or torch_is_not"] * few
    run_python(backend, "-m", "pytest", "-q", "-W", "ignore", "--noconftest", "-p", "no:cacheprovider", CHECKS, *chosen)


def test_another_back_end_gets_keras_operations_and_one_warning():
    """NumPy's stands in for TensorFlow's, which is large."""
    run_python("numpy", "-c", WITHOUT_KERNELS)
