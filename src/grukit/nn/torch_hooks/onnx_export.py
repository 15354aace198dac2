"""What a layer becomes under torch.onnx.export: a native recurrent node where its cell fits one, and else a loop.

Neither fixes the time or the batch. The default exporter gets a Scan, and the TorchScript one (dynamo=False) a Loop.
"""

import re
from typing import Any

import torch
from torch import Tensor

from grukit.equations import Node
from grukit.equations.nodes import INPUT, MASK, evaluate, parameter
from grukit.errors import ArgumentError
from grukit.graph import Recurrence
from grukit.graph.onnx_nodes import Standard, standard
from grukit.graph.onnx_scan import RESTART, VALID, Loop, loop
from grukit.nn.backends import plain, precision
from grukit.nn.backends.interface import Call, Results
from grukit.nn.backends.timeline import valid_steps
from grukit.nn.storage import by_symbol
from grukit.nn.torch_hooks import private

Weights = dict[str, Tensor]


def export(recurrence: Recurrence, call: Call) -> Results:
    """The results of `Backend.run` for a sequence."""
    recurrence.equations.require_one_size("an ONNX export")
    if call.timeline.batch_sizes is not None:
        raise ArgumentError("ONNX has no packed sequences: to export, pass the layer a padded tensor and lengths")
    dtype, count, directions = precision.accumulator(call.x.dtype), len(recurrence.layout), len(recurrence.reverse)
    x, arrays = call.x.detach().to(dtype), [each.detach().to(dtype) for each in call.weights]
    weights = [by_symbol(recurrence.layout, arrays[index * count : (index + 1) * count]) for index in range(directions)]
    states = [each.detach().to(dtype) for each in call.states]
    native = standard(recurrence.equations)
    if native and call.timeline.resets is None and dtype == torch.float32:  # ONNX Runtime's nodes have no float64
        output, finals = _node(native, recurrence, weights, x, states, call.timeline.lengths)
    else:
        each_way = [_loop(recurrence, index, weights[index], x, states, call) for index in range(directions)]
        output = torch.cat([way[0] for way in each_way], -1)
        finals = [torch.stack(each) for each in zip(*(way[1] for way in each_way), strict=True)]
    return output.to(call.x.dtype), *finals


def _node(
    native: Standard, recurrence: Recurrence, weights: list[Weights], x: Tensor, states: list[Tensor], lengths: Any
) -> tuple[Tensor, list[Tensor]]:
    hidden, directions, count = recurrence.hidden_size, len(recurrence.reverse), len(recurrence.equations.states)
    zeros = x.new_zeros(hidden, recurrence.frame_size), x.new_zeros(hidden, hidden), x.new_zeros(hidden)
    parts = zip(*([torch.cat(part) for part in native.blocks(each, zeros)] for each in weights), strict=True)
    arrays = [*(torch.stack(each) for each in parts), None][:3]
    inputs = [x, *arrays, None if lengths is None else lengths.to(x.device, torch.int32), *states]
    attributes = native.attributes(hidden, recurrence.reverse)
    shapes = [(x.shape[0], directions, x.shape[1], hidden), *[(directions, x.shape[1], hidden)] * count]
    if torch.jit.is_tracing():
        y, *finals = _TracedNode.apply(native.operator, attributes, (directions, hidden, count), *inputs)
    else:
        dtypes = [x.dtype] * len(shapes)
        y, *finals = torch.onnx.ops.symbolic_multi_out(
            native.operator, inputs, attributes, dtypes=dtypes, shapes=shapes
        )
    if lengths is not None and states:  # for a row without steps ONNX Runtime returns zeros, not the given state
        empty = (lengths == 0).to(x.device)[:, None]
        finals = [torch.where(empty, given, final) for given, final in zip(states, finals, strict=True)]
    return y.squeeze(1) if directions == 1 else y.transpose(1, 2).flatten(2), finals


class _TracedNode(torch.autograd.Function):
    """Only the shapes of what `forward` returns reach the graph."""

    @staticmethod
    def forward(context: Any, operator: str, attributes: Any, sizes: tuple[int, ...], x: Tensor, *rest: Any) -> Any:
        (directions, hidden, count), (time, batch, _) = sizes, x.shape
        return x.new_zeros(time, directions, batch, hidden), *(
            x.new_zeros(directions, batch, hidden) for _ in range(count)
        )

    @staticmethod
    def symbolic(g: Any, operator: str, attributes: dict[str, Any], sizes: tuple[int, ...], *inputs: Any) -> Any:
        kinds = {name: type(each[0] if isinstance(each, list) else each) for name, each in attributes.items()}
        typed = {f"{name}_{kinds[name].__name__[0]}": each for name, each in attributes.items()}  # _i, _f or _s
        absent = g.op("prim::Constant")
        absent.setType(torch.OptionalType.ofTensor())
        return g.op(operator, *(absent if each is None else each for each in inputs), outputs=1 + sizes[2], **typed)


def _loop(
    recurrence: Recurrence, direction: int, weights: Weights, x: Tensor, states: list[Tensor], call: Call
) -> tuple[Tensor, list[Tensor]]:
    equations, reverse, hidden = recurrence.equations, recurrence.reverse[direction], recurrence.hidden_size
    plan = loop(equations, call.timeline.lengths is not None, call.timeline.resets is not None)
    like = x.new_zeros(()).expand(x.shape[0], x.shape[1], hidden)
    fixed = {parameter(symbol): each for symbol, each in weights.items()}
    fixed |= {} if call.mask is None else {MASK: call.mask[direction].to(x.dtype)}
    sequences = dict(zip(plan.ahead, plain.values(plan.ahead, weights, [like], fixed | {INPUT: x}), strict=True))
    if call.timeline.lengths is not None:
        sequences[VALID] = valid_steps(call.timeline.lengths, x.shape[0], x.device)[..., None].to(x.dtype)
    if call.timeline.resets is not None:
        resets = call.timeline.resets[..., None].to(x.dtype) * sequences.get(VALID, 1)
        # Going back, the boundary before a step is met after that step.
        sequences[RESTART] = torch.cat([resets, torch.zeros_like(resets[:1])])[1:] if reverse else resets
    start = [each[direction] for each in states] or [x.new_zeros(x.shape[1], hidden) for _ in equations.states]
    start += [x.new_full((x.shape[1], hidden), 0 if states else 1)] * equations.uses("fresh")
    steps = [each.flip(0) if reverse else each for each in sequences.values()]
    run = _scripted if torch.jit.is_tracing() else _scanned
    *finals, y = run(plan, list(sequences), fixed, start, steps)
    return y.flip(0) if reverse else y, finals[: len(equations.states)]


def _scanned(
    plan: Loop, leaves: list[Node], fixed: dict[Node, Tensor], start: list[Tensor], steps: list[Tensor]
) -> Any:
    def step(*values: Tensor) -> list[Tensor]:
        known = dict(zip([*plan.carried, *leaves, *fixed], values, strict=True))
        weights = {each.value: known[each] for each in fixed if each is not MASK}
        found = plain.values([*plan.updates, plan.output], weights, values[: len(start)], known)
        return [each.clone(memory_format=torch.contiguous_format) for each in found]  # a scan may return no alias

    start, steps, constants = (
        [each.clone(memory_format=torch.contiguous_format) for each in group]
        for group in (start, steps, fixed.values())
    )
    return private.scan(step, start, steps, tuple(constants))


_SCRIPT = """
def run(start: List[Tensor], steps: List[Tensor], fixed: List[Tensor]):
    {states}, = start
    outputs = torch.jit.annotate(List[Tensor], [])
    for step in range(steps[0].size(0)):
        {body}
    return {states}, torch.stack(outputs)
"""
_units: list[Any] = []  # a traced graph points into these, and the exporter crashes if one is freed
_SCRIPTED = {
    "less": "({0} < {1}).type_as(s0)",
    "less_equal": "({0} <= {1}).type_as(s0)",
    "where": "torch.where({0} > 0, {1}, {2})",
    "mean": "{0}.expand_as(s0).mean(-1, keepdim=True)",
    "expm1": "torch.exp({0}) - 1",
}


def _scripted(
    plan: Loop, leaves: list[Node], fixed: dict[Node, Tensor], start: list[Tensor], steps: list[Tensor]
) -> Any:
    """This exporter unrolls a Python loop, and keeps one of TorchScript. No name from the cell enters the source."""
    names = {each: f"s{index}" for index, each in enumerate(plan.carried)}
    states = ", ".join(names.values())
    lines: list[str] = []
    names |= {each: f"steps[{index}][step]" for index, each in enumerate(leaves)}
    names |= {each: f"fixed[{index}]" for index, each in enumerate(fixed)}

    def line(each: Node, args: list[str]) -> str:
        if each.op == "constant":
            value = f"torch.tensor({each.value!r}, dtype=s0.dtype)"
        elif each.op == "product":
            value = f"{args[0]}.expand_as(s0) @ {names[parameter(each.value)]}.t()"
        else:
            value = _SCRIPTED.get(each.op, f"torch.{each.op}({', '.join(args)})").format(*args)
        lines.append(f"v{len(lines)} = {value}")
        return f"v{len(lines) - 1}"

    output, *updates = (f"{each}.expand_as(s0)" for each in evaluate([plan.output, *plan.updates], names, line))
    lines += [f"outputs.append({output})", f"{states}, = {', '.join(updates)},"]
    source = _SCRIPT.format(states=states, body="\n        ".join(lines))
    # The exporter remembers constants by their variables' names, so a name in two loops would mix their values up.
    _units.append(torch.jit.CompilationUnit(re.sub(r"\b([sv]\d+|step)\b", rf"\1_of_{len(_units)}", source)))
    return _units[-1].run(start, steps, list(fixed.values()))
