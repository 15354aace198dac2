"""Which regime runs a scan, and the part of the work that one program takes."""

from dataclasses import dataclass

from grukit.gpu.scans import GpuScan

REGISTER_BYTES = 192 * 1024  # what a program's matrices may take of a multiprocessor's 256 KiB of registers
SHARED_BYTES = 64 * 1024  # matrices reach the tensor cores through shared memory, of which some chips have 99 KiB
RESIDENT_ROW = 2048  # without matrices, the widest row that one program normalises: 8 values for each of 256 threads
TENSOR_CORE_SIDE = 16  # their smallest product has this many rows, and sums over this many units
WARP_TILE = 128  # pointwise work for one warp: four neighbouring values a thread make one 16-byte access
STEPWISE_DEPTH = 32  # units of the operand for each turn of a product's loop


@dataclass(frozen=True)
class Tile:
    resident: bool  # whether one launch takes all steps; otherwise each segment of each step is a launch
    rows: int
    units: int
    warps: int


STEPWISE = Tile(False, TENSOR_CORE_SIDE, 32, 4)  # small, so that usual batches spread over many multiprocessors


def choose_tile(scan: GpuScan, hidden: int, precision: str) -> Tile:
    """`precision` is that of the products: float32, tf32, bfloat16 or float16. Nothing depends on time or batch."""
    padded = 1 << (hidden - 1).bit_length()
    side = max(padded, TENSOR_CORE_SIDE)
    matrices = len(scan.matrices)
    if not scan.products:
        units = padded if scan.reductions else min(padded, WARP_TILE)
        if units <= RESIDENT_ROW:
            return Tile(True, max(1, WARP_TILE // units), units, _warps(units // WARP_TILE))
    elif precision != "float32" and matrices * side**2 * (4 if precision == "tf32" else 2) <= SHARED_BYTES:
        return Tile(True, TENSOR_CORE_SIDE, side, _warps(side // 8))
    elif matrices * padded**2 * 4 <= REGISTER_BYTES:
        # Without tensor cores a row costs the same alone as in a block, and alone it gets a multiprocessor to itself.
        return Tile(True, 1, padded, _warps(padded**2 // 512))
    return STEPWISE


def _warps(wanted: int) -> int:
    return min(max(wanted, 1), 8)  # eight is the most that leaves each thread its 255 registers
