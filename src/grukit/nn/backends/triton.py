"""The layers' GPU back end: Triton kernels scan over time, between large products that torch runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from grukit.arrays.library import by_symbol, inputs_in
from grukit.equations import Node
from grukit.errors import ArgumentError
from grukit.extras import needs
from grukit.gpu.scans import GpuScan, scans_of
from grukit.graph import Recurrence
from grukit.nn.backends import plain, precision
from grukit.nn.backends.interface import (
    Call,
    Gradients,
    Kernels,
    Results,
    check_weights,
    checked_tensor,
    mask_shape,
    state_shapes,
)
from grukit.nn.backends.timeline import valid_steps

DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
# For each precision of the products, the relative error that rounding stays well under, and a fault far above.
TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 1e-1}
OLDEST_CAPABILITY = (8, 0)  # that Triton supports

Weights = list[dict[str, Tensor]]  # for each direction, by symbol


@cache
def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run on such tensors, if they cannot."""
    missing = f"it has no kernels for {dtype} on {device.type}"
    if device.type != "cuda":
        return missing
    suitable = dtype in DTYPES and not torch.version.hip and find_spec("triton")
    if not suitable or torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        return f"{missing} (a GPU's kernels need grukit's 'gpu' extra, an Ampere or later card, and at most 32 bits)"
    try:
        from grukit.gpu.launch import start_driver

        start_driver()
    except Exception as error:  # whatever Triton's own build step raises
        return f"Triton does not start: {error}"
    return None


class _DeviceRows:
    """A call's timeline as the kernels read it, on their device."""

    def __init__(self, call: Call) -> None:
        timeline, self.device = call.timeline, call.x.device
        self.batch, self.padded, (_, lengths, starts) = timeline.batch, timeline.lengths is not None, timeline.tables
        packed_or_step = (len(call.x),) if timeline.batch_sizes is not None else (self.batch,)
        self.leading = (timeline.steps, self.batch) if call.x.dim() == 3 else packed_or_step  # x without its features
        self.frames = torch.Size(self.leading).numel()
        self.steps = timeline.steps if lengths is None else int(max(lengths))
        self.lengths = self._sent([timeline.steps] * self.batch if lengths is None else lengths)
        self.starts = None if starts is None else self._sent(starts)

    def _sent(self, indices: Sequence[int]) -> Tensor:
        """A copy on the device, made without waiting for its queue."""
        return torch.tensor(indices, dtype=torch.int64, device="cpu").to(self.device, non_blocking=True)

    def table(self, width: int, dtype: torch.dtype) -> Tensor:
        """An array for a kernel to fill. The kernel leaves padding alone."""
        return (torch.zeros if self.padded else torch.empty)(self.frames, width, dtype=dtype, device=self.device)


class TritonKernels(Kernels):
    """x, the weights and the output have the kernels' dtype. States, masks and saved activations are float32."""

    name = "triton"

    def __init__(self, recurrence: Recurrence, device: torch.device, dtype: torch.dtype, tf32: bool) -> None:
        """With `tf32`, the products of float32 kernels may use it."""
        super().__init__(recurrence)
        if dtype not in DTYPES:
            raise ArgumentError(f"the Triton kernels take float32, bfloat16 or float16, not {dtype}")
        with needs("gpu", "The Triton back end"):
            from grukit.gpu import launch
        launch.check_device(device.type)
        self.dtype, self.equations, self.scans = dtype, recurrence.equations, scans_of(recurrence.plan)
        self.sizes, self.directions = recurrence.sizes, len(recurrence.reverse)
        self.saved_width = self.directions * self.scans.saved.width()
        products = "tf32" if tf32 and dtype == torch.float32 else DTYPES[dtype]
        self.tolerance = TOLERANCES[products]
        scans = self.scans.forward, self.scans.backward
        self._launchers = [launch.Launcher(scan, products, launch.interpreting()) for scan in scans]

    def source(self) -> str:
        return "\n\n\n".join(source for launcher in self._launchers for source in launcher.sources.values())

    def forward(self, call: Call, save: bool) -> tuple[Results, Tensor | None]:
        with self._prepared(call) as (rows, x, weights):
            output = None if call.is_cell else rows.table(self.recurrence.output_size, self.dtype)
            saved = rows.table(self.saved_width, torch.float32) if save else None
            tables = {"projected": self._projected(x, weights), "output": output, "saved": saved}
            states: Gradients = call.states or [None] * len(self.equations.states)
            finals = self._scan(self.scans.forward, call, rows, weights, states, tables)
        if output is None:
            return finals, saved
        # Autograd forbids changing a view in place, but a detached one is an ordinary tensor to it.
        return (output.view(*rows.leading, output.shape[1]).detach(), *finals), saved

    def backward(self, call: Call, saved: Tensor, seeds: Gradients, needs_x: bool, needs_weights: bool) -> Gradients:
        seeds = (None, *seeds) if call.is_cell else seeds
        with self._prepared(call) as (rows, x, weights):
            saved, of_output = _readable(saved, (rows.frames, self.saved_width), torch.float32, x.device), seeds[0]
            if of_output is not None:
                of_output = _readable(of_output, (*rows.leading, self.recurrence.output_size), self.dtype, x.device)
            wanted = (self.scans.for_input, needs_x or needs_weights), (self.scans.for_weights, needs_weights)
            tables = {
                table.name: rows.table(self.directions * table.width(), self.dtype)
                for table, needed in wanted
                if needed
            }
            arrays = {"saved": saved, "output_gradient": of_output, "for_input": None, "for_weights": None} | tables
            of_states = self._scan(self.scans.backward, call, rows, weights, seeds[1:], arrays)
            if rows.padded and (needs_weights or not self.scans.one_product):  # zero gradients times NaN would be NaN
                x = torch.where(valid_steps(rows.lengths, rows.leading[0], x.device).view(-1, 1), x, 0)
            known = [self._columns(x, tables, direction) for direction in range(self.directions)]
            of_x = self._input_gradient(x, weights, tables, known).view(call.x.shape) if needs_x else None
            of_weights = self._weight_gradients(x, weights, known) if needs_weights else [None] * len(call.weights)
        return of_x, *of_weights, *of_states[: len(call.states)]

    @contextmanager
    def _prepared(self, call: Call) -> Iterator[tuple[_DeviceRows, Tensor, Weights]]:
        """The rows, x as (frames, input) and the weights. Triton launches on the current device, so that is x's."""
        device, rows, layout = call.x.device, _DeviceRows(call), self.recurrence.layout
        x = checked_tensor(call.x, (*rows.leading, self.recurrence.frame_size), self.dtype, device).flatten(0, -2)
        check_weights(self.recurrence, call)
        on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with on_device, precision.without_autocast(x), torch.no_grad():
            starts = range(0, len(call.weights), len(layout))
            yield rows, x, [by_symbol(layout, call.weights[start : start + len(layout)]) for start in starts]

    def _input_matrix(self, weights: Weights) -> Tensor:
        return torch.cat([own[each.value] for own in weights for each in self.scans.plan.input_products])

    def _projected(self, x: Tensor, weights: Weights) -> Tensor:
        """The table of what the steps read of the inputs and their products."""
        if self.scans.one_product:
            return x @ self._input_matrix(weights).T
        columns = self.scans.forward.source.columns
        parts = [plain.TORCH.values(columns, self.sizes, own, inputs_in(self.sizes, x), x) for own in weights]
        return torch.cat([column for own in parts for column in own], 1)

    def _columns(self, x: Tensor, tables: dict[str, Tensor], direction: int) -> dict[Node, Tensor]:
        """The inputs, and what the backward scan has left for one direction, each as (frames, its size)."""
        known = inputs_in(self.sizes, x)
        for table in (self.scans.for_input, self.scans.for_weights):
            if table.name in tables:
                array = tables[table.name].view(len(x), self.directions, table.width())[:, direction]
                known.update(zip(table.columns, array.split([*map(self.sizes, table.columns)], 1), strict=False))
        return known

    def _input_gradient(
        self, x: Tensor, weights: Weights, tables: dict[str, Tensor], known: list[dict[Node, Tensor]]
    ) -> Tensor:
        if self.scans.one_product:
            return tables["for_input"] @ self._input_matrix(weights)
        roots = self.scans.plan.backward.input_gradients
        parts = [plain.TORCH.values(roots, self.sizes, *each, x) for each in zip(weights, known, strict=True)]
        return torch.stack([torch.cat(each, 1) for each in parts]).sum(0)

    def _scan(
        self,
        scan: GpuScan,
        call: Call,
        rows: _DeviceRows,
        weights: Weights,
        carried: Gradients,
        tables: dict[str, Tensor | None],
    ) -> list[Tensor]:
        """Fill the tables, and return what the scan has made of `carried`, in which None stands for zeros."""
        device, shape = rows.device, (self.directions, rows.batch, scan.units)
        given_shapes = state_shapes(self.recurrence, rows.batch, call.is_cell)

        def widened(tensor: Tensor) -> Tensor:
            """Bring the last axis to the kernels' number of units. A value of size 1 is repeated, and others padded."""
            size = tensor.shape[-1]
            if size in (1, scan.units):
                return tensor.expand(*tensor.shape[:-1], scan.units)
            return torch.nn.functional.pad(tensor, (0, scan.units - size))

        def square(own: dict[str, Tensor], symbol: str) -> Tensor:
            """A matrix as (operand's unit, result's unit). One that is block diagonal is written out in full."""
            blocks = self.sizes.blocks[symbol]
            matrix = own[symbol] if blocks == 1 else torch.block_diag(*own[symbol].chunk(blocks))
            matrix = widened(matrix if scan.backward else matrix.T)
            missing = scan.units - len(matrix)
            return torch.nn.functional.pad(matrix, (0, 0, 0, missing)) if missing else matrix

        def planes(count: int) -> Tensor:
            return torch.empty(count, *shape, dtype=torch.float32, device=device)

        first = planes(len(scan.carried))
        for plane, each, given in zip(first, carried, given_shapes, strict=True):
            plane.zero_() if each is None else plane.copy_(widened(checked_tensor(each, given, torch.float32, device)))
        last = first
        if rows.steps and rows.batch:
            last, resets = planes(len(first)), call.timeline.resets
            matrices = [square(own, symbol) for own in weights for symbol in scan.matrices]
            vectors = [widened(own[symbol]) for own in weights for symbol in self.equations.vectors]
            mask = None
            if self.sizes.mask:
                mask = checked_tensor(call.mask, mask_shape(self.recurrence, rows.batch), torch.float32, device)
                mask = widened(mask).resolve_neg().contiguous()
            self._launchers[scan.backward](
                self.directions,
                planes,
                matrices=_stacked(matrices),
                vectors=_stacked(vectors),
                mask=mask,
                lengths=rows.lengths,
                starts=rows.starts,
                resets=None
                if resets is None
                else _readable(resets, rows.leading, torch.bool, device).view(torch.uint8),
                first=first,
                last=last,
                steps=rows.steps,
                batch=rows.batch,
                reverse_bits=sum(reverse << index for index, reverse in enumerate(self.recurrence.reverse)),
                stateless=int(not call.states),
                **tables,
            )
        finals = [each[..., : given[-1]].reshape(given) for each, given in zip(last, given_shapes, strict=True)]
        return [each.clone(memory_format=torch.contiguous_format) for each in finals]  # results may not share memory

    def _weight_gradients(self, x: Tensor, weights: Weights, known: list[dict[Node, Tensor]]) -> list[Tensor]:
        plan, gradients, found = self.scans.plan, self.scans.plan.backward, []
        for own, columns in zip(weights, known, strict=True):
            of: dict[str, Tensor] = {}
            for each, gradient in gradients.product_gradients.items():  # a matrix may serve in several products
                factors = plain.TORCH.values((gradient, each.args[0]), self.sizes, own, columns, x)
                left, right = (factor.unflatten(1, (self.sizes.blocks[each.value], -1)) for factor in factors)
                term = (left.permute(1, 2, 0) @ right.transpose(0, 1)).flatten(0, 1)
                of[each.value] = of[each.value] + term if each.value in of else term
            sums = gradients.step_sums | gradients.input_sums
            summands = plain.TORCH.values(list(sums.values()), self.sizes, own, columns, x)
            totals = {total: each.sum(0, dtype=torch.float32) for total, each in zip(sums, summands, strict=True)}
            vectors = {symbol: own[symbol].float() for symbol in plan.equations.vectors}
            roots, like = list(gradients.vector_gradients.values()), x.new_empty(1, dtype=torch.float32)
            of.update(zip(vectors, plain.TORCH.values(roots, self.sizes, vectors, totals, like), strict=True))
            found += [torch.cat([of[symbol] for symbol in group]).to(self.dtype) for group in self.recurrence.layout]
        return found


def _stacked(tensors: list[Tensor]) -> Tensor | None:
    return torch.stack(tensors).contiguous() if tensors else None


def _readable(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return checked_tensor(tensor, shape, dtype, device).resolve_neg().contiguous()
