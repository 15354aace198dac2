"""The parts of a kernel that both regimes share, as Triton source.

A value is a float32 tile of (rows, units), or broadcasts to one. Rows that have no step to take, and units past the
hidden size, compute on zeros and may hold NaN: they are masked wherever values are stored, summed or carried on.
`hidden` is the size of the step's largest value. Smaller ones are padded, and one of size 1 is the same in every unit.
Names are numbered, so nothing that a user wrote becomes source. Every index is 64 bits wide. No mask is
combined with a comparison of scalars, which the interpreter would turn into integers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from grukit.equations.nodes import FRESH, ZERO, Node, evaluate, ordered
from grukit.gpu.pointwise import EXPANSIONS, SPELLINGS
from grukit.gpu.scans import GpuScan, Table
from grukit.gpu.tiles import Tile

ARRAYS = (
    "matrices",  # (directions, recurrent matrices, operand's unit, result's unit)
    "vectors",  # (directions, vectors, hidden)
    "mask",  # (directions, batch, hidden)
    "lengths",  # (batch,)
    "starts",  # (steps,): each step's first frame; None: step × batch
    "resets",  # (frames,), or None
    "first",  # (carried values, directions, batch, hidden) before the scan
    "last",  # and after it
)
NUMBERS = ("steps", "batch", "reverse_bits", "stateless")


class Writer(ABC):
    def __init__(self, scan: GpuScan, hidden: int, precision: str, tile: Tile, interpreted: bool) -> None:
        self.scan, self.hidden, self.precision, self.tile = scan, hidden, precision, tile
        self.interpreted, self.sizes = interpreted, scan.plan.sizes
        self.tiles = -(-hidden // tile.units)  # side by side in a row
        self.lines: list[str] = []
        self.depth = 0
        self.numbers = count()
        self.known: dict[Node, str] = {}

    @abstractmethod
    def kernels(self) -> dict[str, str]:
        """The source of each kernel, by name, in the order of their launches."""

    @abstractmethod
    def multiply(self, products: tuple[Node, ...]) -> None:
        """Make the products known."""

    @abstractmethod
    def reduced(self, mean: Node, total: str) -> None:
        """Take the sum, over this program's units, of a mean's argument."""

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self.depth += 1
        yield
        self.depth -= 1

    def let(self, expression: str, kind: str = "value") -> str:
        name = f"{kind}_{next(self.numbers)}"
        self.line(f"{name} = {expression}")
        return name

    @contextmanager
    def kernel(self, name: str, *more: str) -> Iterator[None]:
        """Start a kernel, and find the program's place. The grid is (blocks of rows × tiles, directions)."""
        scan, tile = self.scan, self.tile
        self.lines, self.known = [], {}
        tables = [scan.source.name, *(table.name for table in scan.targets)]
        tables += ["output_gradient"] if scan.backward else []
        with self.block(f"def {name}({', '.join((*ARRAYS, *tables, *NUMBERS, *more))})"):
            self.line("program = tl.program_id(0).to(tl.int64)")
            self.line("direction = tl.program_id(1).to(tl.int64)")
            self.line("directions = tl.num_programs(1).to(tl.int64)")
            self.line("reverse = (reverse_bits >> direction) & 1")
            self.line(f"rows = program // {self.tiles} * {tile.rows} + tl.arange(0, {tile.rows})[:, None]")
            self.line(f"units = program % {self.tiles} * {tile.units} + tl.arange(0, {tile.units})[None, :]")
            self.line(f"inside = units < {self.hidden}")
            self.line("owned = (rows < batch) & inside")
            self.line(f"place = (direction * batch + rows) * {self.hidden} + units")
            self.line(f"plane = directions * batch * {self.hidden}")
            self.line("length = tl.load(lengths + rows, rows < batch, 0)")
            self.line(f"zero = tl.full(({tile.rows}, {tile.units}), 0, tl.float32)")
            self.known[ZERO] = "zero"
            yield

    def locate(self, step: str, steps: str) -> None:
        """Find the frames of a step, which may be one past the last, and which rows take it."""
        onward = f"(reverse == {int(self.scan.backward)}) | ({step} == {steps})"
        self.line(f"time = tl.where({onward}, {step}, {steps} - 1 - {step}).to(tl.int64)")
        self.line("live = time < length")
        self.line("valid = live & inside")
        self.line(f"record = ({self._frames('time')}) * directions + direction")
        self.line("fresh = time == tl.where(stateless != 0, reverse * (length - 1), -1)")
        with self.block("if resets is not None"):
            self.line("later = time + reverse")  # going back, the boundary before a step is met after that step
            self.line(f"cut = tl.load(resets + ({self._frames('later')}), live & (later < length), 0) != 0")
            self.line("fresh = fresh | cut")

    def _frames(self, time: str) -> str:
        packed = f"tl.load(starts + {time}, {time} < steps, 0)"
        return f"({time} * batch if starts is None else {packed}) + rows"

    def load(self, address: str, mask: str) -> str:
        return self.let(f"tl.load({address}, {mask}, 0).to(tl.float32)", "loaded")

    def first_values(self) -> list[str]:
        return [self.load(f"first + {index} * plane + place", "owned") for index in range(len(self.scan.carried))]

    def store_last(self, values: list[str], mask: str) -> None:
        for index, value in enumerate(values):
            self.line(f"tl.store(last + {index} * plane + place, {value}, {mask})")

    def enter(self, values: list[str]) -> None:
        """Begin a step from what the one before it carried on."""
        names = [self.let(value, "entering") for value in values]
        self.known.update(zip(self.scan.carried, names, strict=True))
        if self.scan.backward:
            with self.block("if output_gradient is not None"):
                size = self.sizes.states[0]
                incoming = self._load_frame(f"output_gradient + record * {size}", size)
                self.line(f"{names[0]} += {incoming}")
        else:
            self._cut(names)

    def leave(self) -> list[str]:
        """End a step. Rows that did not take it carry on what they had."""
        pairs = zip(self.scan.updates, self.scan.carried, strict=True)
        names = [self.let(f"tl.where(valid, {self.value(new)}, {self.value(old)})", "leaving") for new, old in pairs]
        if self.scan.backward:
            self._cut(names)
        return names

    def _cut(self, names: list[str]) -> None:
        with self.block("if resets is not None"):
            for name in names:
                self.line(f"{name} = tl.where(cut, zero, {name})")

    def value(self, wanted: Node) -> str:
        """The name of a value that is at hand, or else a constant or a function of the parameters."""
        if wanted not in self.known and (fetched := self.fetch(wanted)):
            self.known[wanted] = fetched
        return evaluate([wanted], self.known, self._compute)[0]

    def fetch(self, wanted: Node) -> str | None:
        """Load a value, if it lies in memory."""
        if wanted in self.scan.source.columns:
            start = self._address(self.scan.source, self.scan.source.columns.index(wanted))
            return self._load_frame(start, self.sizes(wanted))
        if wanted.op == "mask":
            if wanted.value == 1:
                return self.load("mask + place - units", "owned")
            return self.load("mask + place", "owned")
        return self.let("fresh.to(tl.float32)") if wanted is FRESH else None

    def _load_frame(self, start: str, size: int) -> str:
        return self.load(start, "live") if size == 1 else self.load(f"{start} + units", self._valid(size))

    def _valid(self, size: int) -> str:
        return "valid" if size == self.hidden else f"live & (units < {size})"

    def _address(self, table: Table, column: int) -> str:
        return f"{table.name} + record * {table.width()} + {table.width(column)}"

    def _compute(self, each: Node, args: list[str]) -> str:
        if each.op == "constant":  # a bare literal outside float32's normal range would be taken as float64
            return self.let(f"tl.full((1, 1), {float(each.value)!r}, tl.float32)", "constant")
        if each.op == "parameter":
            vectors = self.scan.plan.equations.vectors
            start = f"(direction * {len(vectors)} + {vectors.index(each.value)}) * {self.hidden}"
            return self.load(f"vectors + {start} + units", "inside")
        if each.op in EXPANSIONS:
            return self.value(EXPANSIONS[each.op](*each.args))
        return self.let(SPELLINGS[each.op].format(*args))

    def constants(self) -> None:
        """Make known what the steps use and never change."""
        nodes = [each for segment in self.scan.segments for each in segment.work.computes]
        for each in nodes:
            expanded = ordered([EXPANSIONS[each.op](*each.args)], each.args) if each.op in EXPANSIONS else [each]
            for constant in (part for part in expanded if part.op == "constant"):
                self.value(constant)
        for each in (each for segment in self.scan.segments for each in segment.work.reads):
            if each.op == "mask" or each in self.scan.plan.hoisted:
                self.value(each)

    def run(self, index: int) -> None:
        """One segment."""
        segment = self.scan.segments[index]
        for each in segment.work.reads:
            if each not in segment.products:  # asked for first, they arrive while the products run
                self.value(each)
        self.multiply(segment.products)
        for each in segment.work.computes:
            self.value(each)
        for table in self.scan.targets:
            self._store(table, index)
        for each in segment.work.reductions:
            self.reduced(each, self.let(f"tl.sum({self.within_row(each.args[0])}, 1)[:, None]", "total"))

    def _store(self, table: Table, segment: int) -> None:
        ready = {each: self.value(each) for each in table.columns if self.scan.first_known(each) == segment}
        if not ready:
            return
        with self.block(f"if {table.name} is not None"):
            for column, each in enumerate(table.columns):
                if each in ready:
                    mask = self._valid(self.sizes(each))
                    self.line(f"tl.store({self._address(table, column)} + units, {ready[each]}, {mask})")

    def within_row(self, each: Node) -> str:
        """A whole tile, with zeros past the value's size."""
        return f"tl.where(units < {self.sizes(each)}, {self.value(each)}, zero)"

    def terms(self, product: Node) -> list[tuple[int, Node]]:
        """The matrices, by index, and the operands whose products add up to `product`."""
        symbols = product.value if product.op == "transposed" else [product.value]
        indices = map(self.scan.matrices.index, symbols)
        return list(zip(indices, product.args, strict=True))

    def matrix(self, index: int, depths: str) -> str:
        """The tile of a matrix that leads from the operand's units `depths` to this program's."""
        start = f"(direction * {len(self.scan.matrices)} + {index}) * {self.hidden}"
        address = f"matrices + ({start} + {depths}[:, None]) * {self.hidden} + units"
        tile = self.let(f"tl.load({address}, ({depths}[:, None] < {self.hidden}) & inside, 0)", "matrix")
        return self._rounded_to_tf32(tile) if self.precision == "tf32" and self.tile.rows > 1 else tile

    def _rounded_to_tf32(self, value: str) -> str:
        """Tensor cores truncate a float32, which shrinks every factor and lets a state decay. So round it first."""
        bits = self.let(f"({value}.to(tl.int32, bitcast=True) + 0x1000) & -0x2000", "bits")
        return self.let(f"tl.where({value} == {value}, {bits}.to(tl.float32, bitcast=True), {value})", "rounded")

    def dot(self, operand: str, matrix: str, total: str) -> str:
        """`total` plus the product. Triton's own default for float32 is TF32, so the precision is always spelled."""
        if self.precision in ("bfloat16", "float16"):
            operand = f"{operand}.to(tl.{self.precision})"
        if self.precision == "bfloat16" and self.interpreted:  # the interpreter would multiply the bits as integers
            operand, matrix = f"{operand}.to(tl.float32)", f"{matrix}.to(tl.float32)"
        if self.precision == "tf32":
            operand = self._rounded_to_tf32(operand)
        precision = "tf32" if self.precision == "tf32" else "ieee"
        return f'tl.dot({operand}, {matrix}, {total}, input_precision="{precision}")'
