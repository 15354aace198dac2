import ctypes
import struct
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch

from grukit.cpu.programs.python_entry import Misfit, bind, buffer, floats_into
from grukit.nn.tensors import NEEDS_COPY, tensor

FIELDS = ("a", "time", "row", "b", "b")


def job(parameters, *arguments, **known):
    return struct.unpack("5q", bind(None, FIELDS, known, parameters)(*arguments))


def test_a_job_has_what_is_known_and_the_addresses_of_its_arguments():
    first, second = np.zeros(3), np.zeros((2, 2), np.int8)
    parameters = [buffer("b", 24), buffer("a", 8, optional=True), buffer("b", 4, optional=True)]
    assert job(parameters, first, None, second, row=7) == (0, 0, 7, first.ctypes.data, second.ctypes.data)
    assert job(parameters, first) == (0, 0, 0, first.ctypes.data, 0)


@pytest.mark.parametrize("arguments", [(), (None,), (np.zeros(2),), (np.zeros(6)[::2],), ([0, 0, 0],), (3,)])
def test_a_buffer_that_is_missing_short_or_scattered_is_refused(arguments):
    with pytest.raises(Misfit) as refusal:
        job([buffer("a", 0), buffer("b", 24)], b"", *arguments)
    assert refusal.value.args[0] == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_are_copied_from_any_strides(dtype):
    values, copy = np.arange(60, dtype=dtype).reshape(6, 10), np.zeros(13, np.float32)
    for view in (values[:3, :4], values[::-2, 1:9:2], values.T[:3, :4], values[:, 3], np.broadcast_to(values[0, 7], 5)):
        copy[:] = -1
        job([floats_into("a", view.shape)], view, a=copy.ctypes.data)
        np.testing.assert_array_equal(copy, [*view.ravel(), *[-1] * (13 - view.size)])


@pytest.mark.parametrize(
    "came", [np.zeros(5, "f4"), np.zeros((1, 4), "f4"), np.zeros(4, ">f4"), np.zeros(4, "c8"), b"1234"]
)
def test_other_values_are_not_taken_for_floats(came):
    with pytest.raises(Misfit):
        job([floats_into("a", (4,))], came)


def test_a_tensor_gives_its_address_and_strides():
    x = torch.zeros(4, 5, 9).transpose(0, 1)[1:, :, 2:5]
    with torch.device("meta"):  # a mode that sees every question put to a tensor
        assert job([tensor("a", torch.float32, x.shape, strided=True)], x)[:3] == (x.data_ptr(), 9, 45)


UNFIT = {
    "shape": torch.zeros(3, 2),
    "rank": torch.zeros(2, 3, 1),
    "dtype": torch.zeros(2, 3, dtype=torch.int32),
    "device": torch.zeros(2, 3, device="meta"),
    "sparse": torch.zeros(2, 3).to_sparse(),
    "storage": torch.zeros(2, 3).untyped_storage(),
    "array": np.zeros((2, 3), np.float32),
}
TO_COPY = {
    "transposed": torch.zeros(3, 2).T,
    "no memory": torch._efficientzerotensor(3, 3)[1:],
    "expanded": torch.zeros(3).expand(2, 3),
    "negated": torch.zeros(2, 3)._neg_view(),
}


@pytest.mark.parametrize("name", [*UNFIT, *TO_COPY])
def test_a_tensor_that_a_kernel_would_misread_is_refused(name):
    with pytest.raises(Misfit) as refusal:
        job([tensor("a", torch.float32, (2, 3))], (UNFIT | TO_COPY)[name])
    assert (refusal.value.args[1] == NEEDS_COPY) == (name in TO_COPY)


def test_calls_and_refusals_leak_nothing():
    x, array = torch.zeros(2, 3), np.zeros(4, np.float32)
    parameters = [tensor("a", torch.float32, (2, 3)), buffer("b", 16), floats_into("row", (4,))]
    function = bind(None, FIELDS, {"row": ctypes.addressof(copy := (ctypes.c_float * 4)())}, parameters)

    def calls():
        for _ in range(2000):
            function(x, array, array)
            for arguments in ((x.T, array, array), (x, array[:1], array), (x, array, array[:1]), (x, x, array)):
                try:
                    function(*arguments)
                except Misfit:
                    continue
        return tracemalloc.get_traced_memory()[0], sys.getrefcount(x), sys.getrefcount(array), sys.getrefcount(copy)

    tracemalloc.start()
    before, after = calls(), calls()
    tracemalloc.stop()
    assert after[0] - before[0] < 2000 and after[1:] == before[1:]


def test_a_known_array_lives_as_long_as_the_function():
    function = bind(None, FIELDS, {"a": (array := np.zeros(3))}, [])
    alive = weakref.ref(array)
    del array
    assert struct.unpack("5q", function())[0] == alive().ctypes.data
    del function
    assert alive() is None
