"""The size of each value of a cell, from the sizes of its inputs and the hidden size.

Values that are combined unit by unit have one size, and a state has the size of its next value. A value of size 1 is
the exception: it broadcasts. So do numbers and means, which say nothing about a size at all.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, NoReturn

from grukit.equations.nodes import MASK, Node, evaluate, having, input_node, node, rebuilt, state
from grukit.errors import CellError

if TYPE_CHECKING:
    from grukit.equations.traced_cell import Equations

InputSize = int | tuple[int, ...]  # a tuple has one size for each of the cell's inputs


class Sizes:
    """A cell at given sizes. Calling it gives the size of any node of `updates`, or of a graph that is built on them.

    `updates` is a copy of the equations in which every size follows from the leaves. In it, `sized` only broadcasts a
    value of size 1, each operand and next state has its full size, and each dropout mask has its size as its value.
    """

    def __init__(self, equations: "Equations", inputs: tuple[int, ...], hidden: int) -> None:
        if len(inputs) != len(equations.inputs):
            names = ", ".join(equations.inputs)
            raise CellError(f"{equations.name} takes the inputs ({names}): give input_size as one size for each")
        self.inputs, self.hidden = inputs, hidden
        self.offsets = tuple(accumulate(inputs, initial=0))[:-1]  # of the inputs, which lie side by side in a frame
        found = _Inference(equations, inputs, hidden)
        self.states = tuple(found.size(state(index)) for index in range(len(equations.states)))
        self.blocks = dict.fromkeys(equations.matrices, 1) | dict.fromkeys(equations.block_matrices, equations.blocks)
        self.shapes: dict[str, tuple[int, ...]] = {}  # a block-diagonal matrix stacks its blocks along axis 0
        for symbol in equations.matrices:
            rows, columns, blocks = found.size(("rows", symbol)), found.size(("columns", symbol)), self.blocks[symbol]
            if rows % blocks or columns % blocks:
                raise CellError(f"blocks={blocks} must divide both sizes of {symbol}, which is ({rows}, {columns})")
            self.shapes[symbol] = rows, columns // blocks
        self.shapes |= {each.value: (found.size(each),) for each in equations.nodes if each.op == "parameter"}
        self._known = {state(index): size for index, size in enumerate(self.states)}
        self._known |= {input_node(index): size for index, size in enumerate(inputs)}

        def resolved(each: Node, args: list[Node]) -> Node:
            args = [node("mask", value=found.size(each)) if arg is MASK else arg for arg in args]
            if each.op == "sized":
                return self.widened(args[0], found.size(each))
            if each.op == "product":
                return rebuilt(each, [self.widened(args[0], self.columns(each.value))])
            return args[0] if each.op == "mean" and self(args[0]) == 1 else rebuilt(each, args)

        self.copies: dict[Node, Node] = {}  # of each node of the equations
        self.updates = tuple(map(self.widened, evaluate(equations.updates, self.copies, resolved), self.states))
        masked = [found.size(each) for each in equations.nodes if MASK in each.args]
        self.masks = tuple(node("mask", value=size) for size in dict.fromkeys(masked))
        self.mask = max(masked, default=0)  # the size of a row's dropout mask, of which smaller operands take the start

    def __call__(self, value: Node) -> int:
        return self._known.get(value) or evaluate([value], self._known, self._size)[0]

    def _size(self, each: Node, args: list[int]) -> int:
        if each.op in ("parameter", "product"):
            return self.shapes[each.value][0]
        if each.op == "transposed":
            return self.columns(each.value[0])
        if each.op == "gradient":
            return each.value[1]
        if each.op in ("sized", "mask"):
            return each.value or 1
        return 1 if each.op == "mean" else max(args, default=1)

    def columns(self, matrix: str) -> int:
        """The size of the operand of a matrix."""
        return self.shapes[matrix][1] * self.blocks[matrix]

    def widened(self, value: Node, size: int) -> Node:
        """Return a value, broadcast to `size` if it has size 1."""
        return value if self(value) == size else node("sized", value, value=size)

    def alike(self, products: Sequence[Node]) -> list[tuple[Node, ...]]:
        """Sort products into groups whose matrices have one shape, so that each group can run as one product."""
        groups: dict[Hashable, list[Node]] = {}
        for each in products:
            groups.setdefault((self.shapes[each.value], self.blocks[each.value]), []).append(each)
        return list(map(tuple, groups.values()))


@lru_cache(maxsize=1024)
def sizes_of(equations: "Equations", input_size: InputSize, hidden_size: int) -> Sizes:
    return Sizes(equations, input_size if isinstance(input_size, tuple) else (input_size,), hidden_size)


class _Inference:
    """A union-find over the nodes, and over ("rows", symbol) and ("columns", symbol) for each matrix."""

    def __init__(self, equations: "Equations", inputs: tuple[int, ...], hidden: int) -> None:
        self._equations, self._hidden = equations, hidden
        self._parents: dict[Hashable, Hashable] = {}
        self._fixed: dict[Hashable, tuple[int, Node]] = {
            input_node(i): (n, input_node(i)) for i, n in enumerate(inputs)
        }
        free = having(equations.updates, _has_no_size)
        self._equal: list[tuple[Hashable, Hashable, Node]] = []  # the third is the node that an error points to
        self._combined: dict[Node, list[Node]] = {}  # the arguments that have a node's size, unless they have size 1
        for each in equations.nodes:
            args = [arg for arg in each.args if arg not in free and arg is not MASK]
            if each.op == "product":
                self._equal += [(("rows", each.value), each, each), *((("columns", each.value), a, each) for a in args)]
            elif each.op != "mean":
                self._combined[each] = args
            if each.op == "sized":
                size = each.value if isinstance(each.value, int) else inputs[int(each.value.removeprefix("input "))]
                self._fixed[each] = size, each
        updates = enumerate(equations.updates)
        self._equal += [(state(index), each, each) for index, each in updates if each not in free]
        self._ones = self._of_size_one()
        for each, args in self._combined.items():
            for arg in args:
                self._unite(each, arg, each)
        for pair in self._equal:
            self._unite(*pair)
        # What meets only values of size 1 has that size too, as the vectors that weigh an input of one feature do.
        wide = {self._root(each) for each in (state(0), *(("rows", symbol) for symbol in equations.matrices))}
        self._narrow = {self._root(each) for each, args in self._combined.items() if self._ones.intersection(args)}
        self._narrow -= wide
        self._check_that_hidden_is_used()

    def size(self, key: Hashable) -> int:
        root = self._root(key)
        if root in self._fixed:
            return self._fixed[root][0]
        return 1 if key in self._ones or root in self._narrow else self._hidden

    def _of_size_one(self) -> set[Hashable]:
        """What has size 1 because an input or `sized` says so, and what follows from that."""
        ones = {key for key, (size, _) in self._fixed.items() if size == 1}
        known = 0
        while len(ones) > known:
            known = len(ones)
            ones.update(key for *pair, _ in self._equal if ones.intersection(pair) for key in pair)
            for each, args in self._combined.items():
                if args and each.op != "sized" and ones.issuperset(args):
                    ones.add(each)
            ones.update(arg for each, args in self._combined.items() if each in ones for arg in args)
            later_states = map(state, range(1, len(self._equations.states)))
            ones.update([each for each in later_states if self._is_fed_only_by(ones, each)])
        for key, (size, source) in self._fixed.items():
            if size > 1 and key in ones:
                user = next((each for each in self._equations.nodes if each in ones and source in each.args), source)
                self._refuse(user, f"{self._described(key)} is used where the size must be 1")
        return ones

    def _is_fed_only_by(self, ones: set[Hashable], start: Node) -> bool:
        """Whether a state's next value is made only of such values and of states, as a sum of scalars is."""
        sources = [start]
        for each in sources:
            if each in ones:
                continue
            if each.op in ("parameter", "product", "input", "sized") or each is state(0):
                return False
            args = [self._equations.updates[each.value]] if each.op == "state" else self._combined.get(each, [])
            sources += [arg for arg in args if arg not in sources]
        return not ones.isdisjoint(sources)

    def _root(self, key: Hashable) -> Hashable:
        while key in self._parents:
            key = self._parents[key]
        return key

    def _unite(self, first: Hashable, second: Hashable, at: Node) -> None:
        a, b = self._root(first), self._root(second)
        if a == b or first in self._ones or second in self._ones:
            return
        if a in self._fixed and b in self._fixed and self._fixed[a][0] != self._fixed[b][0]:
            self._refuse(at, f"{self._described(a)} meets {self._described(b)}")
        self._parents.update({b: a} if a in self._fixed else {a: b})

    def _check_that_hidden_is_used(self) -> None:
        """Otherwise `tanh(x + p.U @ h)` would silently give the state the size of the input."""
        equations, output = self._equations, self._root(state(0))
        if output not in self._fixed or self._hidden in map(self.size, map(state, range(len(equations.states)))):
            return
        source = self._fixed[output][1]
        if source.op == "input" or self._hidden not in (self.size(("rows", each)) for each in equations.matrices):
            user = next((each for each, args in self._combined.items() if source in args), source)
            self._refuse(user, f"{self._described(output)} meets a state of the hidden size, {self._hidden}")

    def _described(self, root: Hashable) -> str:
        size, source = self._fixed[root]
        name = self._equations.inputs[source.value or 0] if source.op == "input" else "a value that `sized` fixes"
        return f"{name}, of size {size},"

    def _refuse(self, at: Node, fault: str) -> NoReturn:
        raise CellError(
            f"{self._equations.place(at)}: sizes disagree: {fault.rstrip(',')}. Make the sizes equal, "
            "or pass one value through a product, as in p.V @ value"
        )


def _has_no_size(each: Node, args: list[bool]) -> bool:
    if each.op in ("constant", "fresh", "mean"):
        return True
    return bool(args) and all(args) and each.op not in ("product", "sized")
