"""What the interpreter alone would let through: races, stray addresses and reads of memory that nobody wrote.

It runs a launch's programs one after another, and each operation for all threads at once. A GPU promises no order
among either, so a launch is right there only if it writes no address twice and reads none that it writes.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


@contextmanager
def watched():
    launch, load, store = (
        GridExecutor.__call__,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
    )
    spans, reads, writes = [], [], []

    def note(accesses, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            assert any(start <= low and high < end for start, end in spans), "an access outside the arrays"
            accesses.append(addresses)

    def watched_load(self, pointers, mask, *rest):
        note(reads, pointers, mask)
        return load(self, pointers, mask, *rest)

    def watched_store(self, pointers, value, mask, *rest):
        note(writes, pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def watched_launch(self, *positional, **named):
        arrays = [each for each in (*positional, *named.values()) if torch.is_tensor(each)]
        assert all(each.is_contiguous() for each in arrays)
        spans[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in arrays]
        reads[:], writes[:] = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)]
        launch(self, *positional, **named)
        written = np.concatenate(writes)
        assert len(np.unique(written)) == len(written), "a race: an address is written twice"
        assert not np.isin(np.concatenate(reads), written).any(), "a race: an address is both read and written"

    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # torch.empty then fills with NaN
    try:
        with (
            mock.patch.object(GridExecutor, "__call__", watched_launch),
            mock.patch.multiple(InterpreterBuilder, create_masked_load=watched_load, create_masked_store=watched_store),
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(before)
