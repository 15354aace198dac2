"""The layers' GPU back end: Triton kernels scan over time, between large products that torch runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from grukit.equations import Node
from grukit.errors import ArgumentError
from grukit.extras import needs
from grukit.gpu.scans import GpuScan, scans_of
from grukit.graph import Recurrence
from grukit.nn.backends import plain, precision
from grukit.nn.backends.interface import Call, Gradients, Kernels, Results, check_weights, checked_tensor, state_shape
from grukit.nn.backends.timeline import valid_steps
from grukit.nn.storage import by_symbol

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
        self.dtype, self.equations, self.scans = dtype, recurrence.equations, scans_of(recurrence.equations)
        self.hidden, self.directions = recurrence.hidden_size, len(recurrence.reverse)
        self.saved_width = self.directions * self.scans.saved.width(self.hidden)
        products = "tf32" if tf32 and dtype == torch.float32 else DTYPES[dtype]
        self.tolerance = TOLERANCES[products]
        scans = self.scans.forward, self.scans.backward
        self._launchers = [launch.Launcher(scan, self.hidden, products, launch.interpreting()) for scan in scans]

    def source(self) -> str:
        return "\n\n\n".join(source for launcher in self._launchers for source in launcher.sources.values())

    def forward(self, call: Call, save: bool) -> tuple[Results, Tensor | None]:
        with self._prepared(call) as (rows, x, weights):
            output = None if call.is_cell else rows.table(self.recurrence.output_size, self.dtype)
            saved = rows.table(self.saved_width, torch.float32) if save else None
            tables = {"projected": x @ self._input_matrix(weights).T, "output": output, "saved": saved}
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
                table.name: rows.table(self.directions * table.width(self.hidden), self.dtype)
                for table, needed in wanted
                if needed
            }
            arrays = {"saved": saved, "output_gradient": of_output, "for_input": None, "for_weights": None} | tables
            of_states = self._scan(self.scans.backward, call, rows, weights, seeds[1:], arrays)
            of_x = (tables["for_input"] @ self._input_matrix(weights)).view(call.x.shape) if needs_x else None
            if needs_weights and rows.padded:  # padding has a zero gradient, but zero times NaN is NaN
                x = torch.where(valid_steps(rows.lengths, rows.leading[0], x.device).view(-1, 1), x, 0)
            of_weights = self._weight_gradients(x, weights, tables) if needs_weights else [None] * len(call.weights)
        return of_x, *of_weights, *of_states[: len(call.states)]

    @contextmanager
    def _prepared(self, call: Call) -> Iterator[tuple[_DeviceRows, Tensor, Weights]]:
        """The rows, x as (frames, input) and the weights. Triton launches on the current device, so that is x's."""
        device, rows, layout = call.x.device, _DeviceRows(call), self.recurrence.layout
        x = checked_tensor(call.x, (*rows.leading, self.recurrence.input_size), self.dtype, device).flatten(0, -2)
        check_weights(self.recurrence, call)
        on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with on_device, precision.without_autocast(x), torch.no_grad():
            starts = range(0, len(call.weights), len(layout))
            yield rows, x, [by_symbol(layout, call.weights[start : start + len(layout)]) for start in starts]

    def _input_matrix(self, weights: Weights) -> Tensor:
        return torch.cat([own[each.value] for own in weights for each in self.scans.plan.input_products])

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
        device, shape = rows.device, (self.directions, rows.batch, self.hidden)
        given_shape = state_shape(self.recurrence, rows.batch, call.is_cell)

        def planes(count: int) -> Tensor:
            return torch.empty(count, *shape, dtype=torch.float32, device=device)

        first = planes(len(scan.carried))
        for plane, each in zip(first, carried, strict=True):
            plane.zero_() if each is None else plane.copy_(checked_tensor(each, given_shape, torch.float32, device))
        last = first
        if rows.steps and rows.batch:
            last, resets = planes(len(first)), call.timeline.resets
            matrices = [own[symbol] for own in weights for symbol in self.equations.recurrent_matrices]
            vectors = [own[symbol] for own in weights for symbol in self.equations.vectors]
            self._launchers[scan.backward](
                self.directions,
                planes,
                matrices=_stacked(matrices if scan.backward else [each.T for each in matrices]),
                vectors=_stacked(vectors),
                mask=_readable(call.mask, shape, torch.float32, device) if self.equations.uses("mask") else None,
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
        return [each.view(given_shape).clone() for each in last]  # an operator's results may not share memory

    def _weight_gradients(self, x: Tensor, weights: Weights, tables: dict[str, Tensor]) -> list[Tensor]:
        plan, gradients, found = self.scans.plan, self.scans.plan.backward, []
        inputs = [each.value for each in plan.input_products]
        of_inputs = (tables["for_input"].T @ x).view(self.directions, len(inputs), self.hidden, -1)
        for direction, own in enumerate(weights):
            columns: dict[Node, Tensor] = {}  # each (frames, hidden)
            for table in (self.scans.for_input, self.scans.for_weights):
                array = tables[table.name].view(len(x), self.directions, len(table.columns), self.hidden)
                columns.update(zip(table.columns, array[:, direction].unbind(1), strict=True))
            of = dict(zip(inputs, of_inputs[direction], strict=True))
            for each in plan.products:
                if each.value not in inputs:  # a recurrent matrix may serve in several products
                    term = columns[gradients.product_gradients[each]].T @ columns[each.args[0]]
                    of[each.value] = of[each.value] + term if each.value in of else term
            totals = {
                gradients.totals[each]: columns[gradient].sum(0, dtype=torch.float32)
                for each, gradient in gradients.hoisted_gradients.items()
            }
            vectors = {symbol: own[symbol].float() for symbol in gradients.vector_gradients}
            roots, like = list(gradients.vector_gradients.values()), x.new_empty(self.hidden, dtype=torch.float32)
            of.update(zip(vectors, plain.values(roots, vectors, [like], totals), strict=True))
            found += [torch.cat([of[symbol] for symbol in group]).to(self.dtype) for group in self.recurrence.layout]
        return found


def _stacked(tensors: list[Tensor]) -> Tensor | None:
    return torch.stack(tensors).contiguous() if tensors else None


def _readable(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return checked_tensor(tensor, shape, dtype, device).resolve_neg().contiguous()
