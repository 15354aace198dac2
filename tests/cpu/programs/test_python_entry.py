"""Kernels as built-in functions: what reaches the job, and what is converted or refused on the way."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch

from grukit.cpu.codegen.ir import define, loop
from grukit.cpu.codegen.jit import Library
from grukit.cpu.programs.python_entry import bind, buffer, floats_into
from grukit.errors import ArgumentError
from grukit.nn.backends import cpu

FIELDS = ("a", "time", "row", "b", "b", "copy")


def copy_job(job):
    with loop(0, 5) as word:
        (job + 5).follow("i64")[word] = job[word]


def bound(arguments, **known):
    """A function whose kernel copies its job to an array, and that array."""
    library, copy = Library.lasting("a test's copy", lambda: define("entry", ["i64"], copy_job)), np.zeros(5, np.int64)
    return bind(library, FIELDS, known | {"copy": copy}, arguments), copy


def job(arguments, *values, **known):
    function, copy = bound(arguments, **known)
    function(*values)
    return tuple(copy)


def test_a_job_has_what_is_known_and_the_addresses_of_its_arguments():
    first, second = np.zeros(3), np.zeros((2, 2), np.int8)
    arguments = [buffer("b", 24), buffer("a", 8, optional=True), buffer("b", 4, optional=True)]
    assert job(arguments, first, None, second, row=7) == (0, 0, 7, first.ctypes.data, second.ctypes.data)
    assert job(arguments, first) == (0, 0, 0, first.ctypes.data, 0)


@pytest.mark.parametrize("values", [(), (None,), (np.zeros(2),), (np.zeros(6)[::2],), ([0, 0, 0],), (3,)])
def test_a_buffer_that_is_missing_short_or_scattered_is_refused(values):
    with pytest.raises(RuntimeError, match="does not fit"):
        job([buffer("a", 0), buffer("b", 24)], b"", *values)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_are_copied_from_any_strides(dtype):
    values, copy = np.arange(60, dtype=dtype).reshape(6, 10), np.zeros(13, np.float32)
    for view in (values[:3, :4], values[::-2, 1:9:2], values.T[:3, :4], values[:, 3], np.broadcast_to(values[0, 7], 5)):
        copy[:] = -1
        job([floats_into("a", view.shape)], view, a=copy)
        np.testing.assert_array_equal(copy, [*view.ravel(), *[-1] * (13 - view.size)])


@pytest.mark.parametrize(
    "came", [np.zeros(5, "f4"), np.zeros((1, 4), "f4"), np.zeros(4, ">f4"), np.zeros(4, "c8"), b"1234"]
)
def test_other_values_are_converted_once_and_then_checked_again(came):
    copy = np.zeros(4, np.float32)
    job([floats_into("a", (4,), lambda _: np.arange(4.0))], came, a=copy)
    assert copy.tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="does not fit"):
        job([floats_into("a", (4,), lambda same: same)], came)


def test_a_tensor_gives_its_address_and_strides():
    x = torch.zeros(4, 5, 9).transpose(0, 1)[1:, :, 2:5]
    with torch.device("meta"):  # a mode that sees every question put to a tensor
        assert job([cpu._tensor("a", torch.float32, x.shape, strided=True)], x)[:3] == (x.data_ptr(), 9, 45)


UNFIT = {
    "shape": torch.zeros(3, 2),
    "rank": torch.zeros(2, 3, 1),
    "dtype": torch.zeros(2, 3, dtype=torch.int32),
    "device": torch.zeros(2, 3, device="meta"),
    "sparse": torch.zeros(2, 3).to_sparse(),
    "nothing": None,
}
TO_COPY = {
    "transposed": torch.zeros(3, 2).T,
    "no memory": torch._efficientzerotensor(3, 3)[1:],
    "expanded": torch.zeros(3).expand(2, 3),
    "negated": torch.zeros(2, 3)._neg_view(),
}


@pytest.mark.parametrize("name", UNFIT)
def test_a_tensor_that_does_not_fit_is_refused(name):
    with pytest.raises(ArgumentError, match="the layer needs"):
        job([cpu._tensor("a", torch.float32, (2, 3))], UNFIT[name])


@pytest.mark.parametrize("name", TO_COPY)
def test_a_tensor_that_a_kernel_would_misread_is_copied(name):
    assert job([cpu._tensor("a", torch.float32, (2, 3))], TO_COPY[name])[0] != TO_COPY[name].data_ptr()


def test_calls_conversions_and_refusals_leak_nothing():
    x, array = torch.zeros(2, 2), np.zeros(4, np.float32)
    arguments = [cpu._tensor("a", torch.float32, (2, 2)), buffer("b", 16), floats_into("row", (4,), lambda _: array)]
    function, _ = bound(arguments, row=array.copy())

    def calls():
        for _ in range(1000):
            function(x, array, array), function(x.T, array, [])
            for values in ((x.T, array[:1], array), (x, x, array)):
                try:
                    function(*values)
                except RuntimeError:
                    continue
        gc.collect()
        return tracemalloc.get_traced_memory()[0], *map(sys.getrefcount, (x, array, x.untyped_storage()))

    tracemalloc.start()
    before, after = calls(), calls()
    tracemalloc.stop()
    assert after[0] - before[0] < 2000 and after[1:] == before[1:]


def test_a_known_array_lives_as_long_as_the_function():
    function, copy = bound([], a=(array := np.zeros(3)))
    alive = weakref.ref(array)
    del array
    function()
    assert copy[0] == alive().ctypes.data
    del function
    assert alive() is None
