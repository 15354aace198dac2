"""The regime for small layers: one launch, in which each program takes its rows through all their steps.

States and matrices stay on the chip. A program never reads what it or any other wrote, so nothing can race.
"""

from grukit.equations.nodes import Node
from grukit.gpu.writer import Writer


class Resident(Writer):
    def kernels(self) -> dict[str, str]:
        name = "backward" if self.scan.backward else "forward"
        with self.kernel(name):
            self.line(f"depths = tl.arange(0, {self.tile.units}).to(tl.int64)")
            indices = sorted({index for each in self.scan.products for index, _ in self.terms(each)})
            self.matrices = {index: self.matrix(index, "depths") for index in indices}
            if self.tile.rows == 1:
                self.matrices = {index: self.let(f"{each}.to(tl.float32)") for index, each in self.matrices.items()}
            self.constants()
            carried = self.first_values()
            self.line("longest = tl.max(length)")
            self.line("step = longest * 0")
            with self.block("while step < longest"):
                self.locate("step", "longest")
                self.enter(carried)
                for index in range(len(self.scan.segments)):
                    self.run(index)
                for old, new in zip(carried, self.leave(), strict=True):
                    self.line(f"{old} = {new}")
                self.line("step += 1")
            self.store_last(carried, "owned")
        return {name: "\n".join(self.lines)}

    def multiply(self, products: tuple[Node, ...]) -> None:
        args = dict.fromkeys(arg for each in products for arg in each.args)
        # Summing the one row turns it into a column. tl.trans and tl.reshape would, too, but make the matrices spill.
        form = "tl.sum({}, 0)[:, None]" if self.tile.rows == 1 else "{}"
        operands = {arg: self.let(form.format(self.within_row(arg)), "operand") for arg in args}
        for each in products:
            terms = [(operands[arg], self.matrices[index]) for index, arg in self.terms(each)]
            if self.tile.rows == 1:
                summands = " + ".join(f"{operand} * {matrix}" for operand, matrix in terms)
                total = self.let(f"tl.sum({summands}, 0)[None, :]", "product")
            else:
                total = "zero"
                for operand, matrix in terms:
                    total = self.let(self.dot(operand, matrix, total), "product")
            self.known[each] = total

    def reduced(self, mean: Node, total: str) -> None:
        self.known[mean] = self.let(f"{total} * {1 / self.sizes(mean.args[0])!r}", "mean")
