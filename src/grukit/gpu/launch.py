"""From generated source to launches. The arrays are whatever Triton takes, in practice torch's tensors."""

import hashlib
import linecache
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import triton
import triton.language as tl

from grukit.errors import ArgumentError
from grukit.gpu.resident import Resident
from grukit.gpu.scans import GpuScan
from grukit.gpu.stepwise import Stepwise
from grukit.gpu.tiles import choose_tile
from grukit.gpu.writer import NUMBERS


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def check_device(kind: str) -> None:
    if kind != "cuda" and not interpreting():
        raise ArgumentError(
            f"the Triton kernels run on a CUDA device, not on {kind}: move the layer, unset GRUKIT_BACKEND, "
            "or start Python with TRITON_INTERPRET=1"
        )


def start_driver() -> None:
    """Raises whatever keeps Triton from launching here, such as the lack of a C compiler for its launcher."""
    triton.runtime.driver.active.get_current_target()


class Launcher:
    """The kernels of one scan. Triton compiles each at its first launch, and keeps it in its own cache."""

    def __init__(self, scan: GpuScan, precision: str, interpreted: bool) -> None:
        hidden = scan.units
        self.tile = choose_tile(scan, hidden, precision)
        self.writer = (Resident if self.tile.resident else Stepwise)(scan, hidden, precision, self.tile, interpreted)
        self.sources = self.writer.kernels()

    @cached_property
    def kernels(self) -> list[Any]:
        return [_kernel(name, source, self.writer.interpreted) for name, source in self.sources.items()]

    def __call__(self, directions: int, allocate: Callable[[int], Any], **arguments: Any) -> None:
        """Run the scan on the current device and stream. `allocate(n)` gives n planes like those of `first`."""
        # Only the grid's first axis may pass 65,535.
        grid = -(-arguments["batch"] // self.tile.rows) * self.writer.tiles, directions
        start, *segments = (kernel[grid] for kernel in self.kernels)
        arguments.update(num_warps=self.tile.warps, enable_fp_fusion=True)
        # The interpreter computes with NumPy, which would warn of the NaN in lanes that are masked.
        with np.errstate(all="ignore") if self.writer.interpreted else nullcontext():
            if not isinstance(self.writer, Stepwise):
                start(**arguments)
                return
            work, spare = allocate(self.writer.planes), allocate(self.writer.planes)
            start(**arguments, step=0, work=work, next_work=spare)
            for step in range(arguments["steps"]):
                for segment in segments:
                    segment(**arguments, step=step, work=work, next_work=spare)
                work, spare = spare, work


@lru_cache(maxsize=1024)
def _kernel(name: str, source: str, interpreted: bool) -> Any:
    """`interpreted` only keeps the cache apart: `triton.jit` reads the setting itself."""
    # Triton reads a function's source through `inspect`, and so through this cache: no file is needed.
    label = f"<grukit {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[label] = len(source), None, f"{source}\n".splitlines(keepends=True), label
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, label, "exec"), scope)
    # Left alone, Triton would compile again whenever one of these is 1 or a multiple of 16.
    return triton.jit(scope[name], do_not_specialize=[*NUMBERS, "step"])
