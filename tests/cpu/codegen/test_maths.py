import numpy as np
import pytest
from scipy import special

from grukit.cpu.codegen.ir import Pointer, define, loop
from grukit.cpu.codegen.jit import Library
from grukit.cpu.codegen.maths import OPERATIONS
from grukit.cpu.codegen.target import Target, host
from grukit.cpu.programs.python_entry import bind

ORACLES = {"sigmoid": special.expit} | {name: getattr(np, name) for name in ("tanh", "exp", "expm1", "log", "log1p")}


def applied(name, values):
    element, values = {4: "float", 8: "double"}[values.itemsize], values.copy()

    def body(job):
        start = Pointer(element, job.to("ptr").load().name)
        with loop(0, job.to("i64")[1], 8) as index:
            (start + index).store(OPERATIONS[name]((start + index).load(8)))

    library = Library(f"test of {name} on {element}", host(), lambda: define("entry", ["i8"], body))
    bind(library, ("values", "count"), {"values": values, "count": len(values)}, [])()
    return values


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ORACLES)
def test_right_to_four_units_in_the_last_place_everywhere(name, dtype):
    rng, info, count = np.random.default_rng(0), np.finfo(dtype), 200_000
    magnitudes = np.exp2(rng.uniform(info.minexp + 3, info.maxexp - 3, count)) * rng.choice([-1, 1], count)
    reach = np.log(info.max) * 1.05
    x = np.concatenate([magnitudes, rng.uniform(-reach, reach, count), rng.normal(size=count) * 2]).astype(dtype)
    with np.errstate(all="ignore"):
        got, exact = applied(name, x), ORACLES[name](x.astype(np.longdouble))
        rounded = exact.astype(dtype)
        ordinary = np.isfinite(rounded) & (np.abs(rounded) > 4 * info.tiny)
        assert (np.abs(got - exact) / np.spacing(np.abs(rounded)))[ordinary].max() <= 4
    np.testing.assert_allclose(got[~ordinary], rounded[~ordinary], rtol=0, atol=4 * info.tiny)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ORACLES)
def test_saturates_exactly_and_passes_nan_on(name, dtype):
    x = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, -1e30, -2000], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(applied(name, x), ORACLES[name](x))
    if name in ("sigmoid", "tanh"):
        assert np.abs(applied(name, np.linspace(-50, 50, 400_000, dtype=dtype))).max() == 1


@pytest.mark.parametrize(("dtype", "reach"), [(np.float32, 1e6), (np.float64, 1e14)])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_are_right_for_large_angles_and_bounded_beyond(name, dtype, reach):
    rng = np.random.default_rng(0)
    x = (np.exp(rng.uniform(-20, np.log(reach), 200_000)) * rng.choice([-1, 1], 200_000)).astype(dtype)
    np.testing.assert_allclose(applied(name, x), getattr(np, name)(x.astype(float)), rtol=4 * np.finfo(dtype).eps)
    extreme = applied(name, np.array([np.nan, np.inf, -np.inf, 1e20, -1e30, 1e9, 0, 3e38], dtype))
    assert np.isnan(extreme[:3]).all() and (np.abs(extreme[3:]) <= 1 + 1e-6).all()


@pytest.fixture
def without_floats(monkeypatch, tmp_path):
    """The code of a processor that has no instructions for them."""
    monkeypatch.setenv("GRUKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Target, "has_floats", False)


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_the_gates_in_fixed_point_are_as_exact(name, without_floats):
    test_right_to_four_units_in_the_last_place_everywhere(name, np.float32)
    test_saturates_exactly_and_passes_nan_on(name, np.float32)


def test_the_square_root_without_an_instruction(without_floats):
    x = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    x[:4] = 0, np.inf, -np.inf, -0.0
    with np.errstate(all="ignore"):
        got, want = applied("sqrt", x), np.sqrt(x)
    normal = ~((x != 0) & (np.abs(x) < np.finfo(np.float32).tiny))  # a call may flush the others
    np.testing.assert_allclose(got[normal], want[normal], rtol=2e-7)
