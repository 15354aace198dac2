"""The regime for any size: a launch for each segment of each step, whose programs split the rows and the hidden units.

Only the end of a launch orders one program's stores before another's loads, so no launch reads an address that it
writes. Segments hand values on through `work`, (planes, directions, batch, hidden), each value in a plane of its own.
A step's first segment has no product and joins the last one of the step before, writing to the spare `next_work`.
"""

from grukit.equations.nodes import Node
from grukit.gpu.tiles import STEPWISE_DEPTH
from grukit.gpu.writer import Writer


class Stepwise(Writer):
    @property
    def planes(self) -> int:
        """One for each value that is handed on, then one for each mean, whose first units hold the tiles' sums."""
        return len(self.scan.handed_on) + len(self.scan.reductions)

    def kernels(self) -> dict[str, str]:
        """The first is launched once, and then the others at each step."""
        sources = {}
        for index in range(len(self.scan.segments)):
            name = f"{'backward' if self.scan.backward else 'forward'}_{index}"
            with self.kernel(name, "step", "work", "next_work"):
                if index:
                    self.locate("step", "steps")
                    self._segment(index, "work")
                else:
                    self._begin("step", self.first_values(), "work")
                if index == len(self.scan.segments) - 1:
                    carried = self.leave()
                    self.store_last(carried, "inside & (rows < tl.where(step == steps - 1, batch, 0))")
                    self._begin("(step + 1)", carried, "next_work")
            sources[name] = "\n".join(self.lines)
        return sources

    def _begin(self, step: str, carried: list[str], work: str) -> None:
        self.known = {each: name for each, name in self.known.items() if each.op == "constant"}
        self.locate(step, "steps")
        self.enter(carried)
        self._segment(0, work)

    def _segment(self, index: int, work: str) -> None:
        self.index, self.work = index, work
        self.run(index)
        for plane, each in enumerate(self.scan.handed_on):
            if self.scan.first_known(each) == index:
                self.line(f"tl.store({work} + {plane} * plane + place, {self.value(each)}, owned)")

    def _row(self, plane: int) -> str:
        return f"{self.work} + {plane} * plane + (direction * batch + rows) * {self.hidden}"

    def _sums(self, mean: Node) -> str:
        return self._row(len(self.scan.handed_on) + self.scan.reductions.index(mean))

    def fetch(self, wanted: Node) -> str | None:
        if wanted in self.scan.reductions:
            tiles = self.let(f"tl.arange(0, {1 << (self.tiles - 1).bit_length()})[None, :].to(tl.int64)", "tiles")
            sums = self.load(f"{self._sums(wanted)} + {tiles}", f"(rows < batch) & ({tiles} < {self.tiles})")
            return self.let(f"tl.sum({sums}, 1)[:, None] * {1 / self.sizes(wanted.args[0])!r}", "mean")
        if wanted in self.scan.handed_on and self.scan.first_known(wanted) < self.index:
            return self.load(f"work + {self.scan.handed_on.index(wanted)} * plane + place", "owned")
        return super().fetch(wanted)

    def reduced(self, mean: Node, total: str) -> None:
        self.line(f"tl.store({self._sums(mean)} + program % {self.tiles}, {total}, rows < batch)")

    def multiply(self, products: tuple[Node, ...]) -> None:
        for each in products:  # a loop each, so that shared memory does not grow with the number of matrices
            total = self.known[each] = self.let("zero", "product")
            for index, arg in self.terms(each):
                with self.block(f"for start in range(0, {self.sizes(arg)}, {STEPWISE_DEPTH})"):
                    depths = self.let(f"start + tl.arange(0, {STEPWISE_DEPTH}).to(tl.int64)", "depths")
                    address = f"{self._row(self.scan.handed_on.index(arg))} + {depths}[None, :]"
                    operand = self.load(address, f"(rows < batch) & ({depths}[None, :] < {self.sizes(arg)})")
                    self.line(f"{total} = {self.dot(operand, self.matrix(index, depths), total)}")
