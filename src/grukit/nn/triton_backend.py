"""The layers' GPU back end: Triton kernels sweep over time, between large products that torch runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from grukit.equations import Node
from grukit.extras import needs
from grukit.gpu.sweeps import Sweep, sweeps_of
from grukit.graph import Recurrence
from grukit.nn import choice, lowering, precision, rows
from grukit.nn.backend import Call, packed_rows
from grukit.nn.storage import by_symbol

if TYPE_CHECKING:
    from grukit.gpu.launch import Launcher

DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
OLDEST_CAPABILITY = (8, 0)  # that Triton supports

Weights = list[dict[str, Tensor]]  # for each direction, by symbol


@cache
def usable(device: torch.device) -> bool:
    """Whether the kernels can run on this CUDA device."""
    if torch.version.hip or not find_spec("triton") or torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        return False
    try:
        from grukit.gpu.launch import start_driver

        start_driver()
    except Exception as error:  # whatever Triton's own build step raises
        choice.warn_slow(f"Triton does not start: {error}")
        return False
    return True


def _checked(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (tuple(shape), dtype, device):
        came = None if tensor is None else f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise ValueError(f"the Triton kernels need {dtype} {tuple(shape)} on {device}; got {came}")
    return tensor.resolve_neg()


class _Frames:
    """Where the steps of a call's rows lie."""

    def __init__(self, call: Call) -> None:
        self.device, self.leading = call.x.device, tuple(call.x.shape[:-1])
        if len(self.leading) != (2 if call.batch_sizes is None else 1):
            raise ValueError(f"x has the shape {tuple(call.x.shape)}: it needs three axes, or two if it is packed")
        self.count = call.x.shape[:-1].numel()
        self.starts: Tensor | None = None
        self.padded = False
        if call.batch_sizes is not None:
            row_lengths, starts = packed_rows(call.batch_sizes, self.count)
            self.steps, self.batch = len(starts), len(row_lengths)
            self.lengths, self.starts = self._sent(torch.tensor(row_lengths)), self._sent(torch.tensor(starts))
            return
        self.steps, self.batch = self.leading
        if call.lengths is None or not self.batch:
            self.lengths = torch.full((self.batch,), self.steps, dtype=torch.int64, device=self.device)
        else:
            lengths = _checked(call.lengths, (self.batch,), torch.int64, torch.device("cpu"))
            rows.check_lengths(lengths, self.steps)
            self.padded = int(lengths.min()) < self.steps
            self.steps, self.lengths = int(lengths.max()), self._sent(lengths.clone())

    def _sent(self, indices: Tensor) -> Tensor:
        """To the device, without waiting for its queue. Nobody else may hold `indices`, which could be pinned."""
        return indices.to(self.device, torch.int64, non_blocking=True).contiguous()

    def table(self, width: int, dtype: torch.dtype) -> Tensor:
        """For a kernel to fill. It leaves padding alone."""
        return (torch.zeros if self.padded else torch.empty)(self.count, width, dtype=dtype, device=self.device)


class TritonKernels:
    """x, the weights and the output have the kernels' dtype. States, masks and what is kept are float32."""

    def __init__(self, recurrence: Recurrence, dtype: torch.dtype) -> None:
        if dtype not in DTYPES:
            raise TypeError(f"the Triton kernels take float32, bfloat16 or float16, not {dtype}")
        with needs("gpu", "The Triton back end"):
            from grukit.gpu import launch
        self._launch = launch
        self._launchers: dict[tuple[bool, str, bool], Launcher] = {}
        self.recurrence, self.dtype, self.equations = recurrence, dtype, recurrence.equations
        self.hidden, self.directions = recurrence.hidden_size, len(recurrence.reverse)
        self.sweeps = sweeps_of(self.equations)
        self.kept_width = self.directions * self.sweeps.kept.width(self.hidden)

    def source(self) -> str:
        sweeps = self.sweeps.forward, self.sweeps.backward
        return "\n\n\n".join(source for sweep in sweeps for source in self._launcher(sweep).sources.values())

    def forward(self, call: Call, keep: bool) -> tuple[Tensor, list[Tensor], Tensor | None]:
        with self._prepared(call) as (frames, x, weights):
            output = frames.table(self.directions * self.hidden, self.dtype)
            kept = frames.table(self.kept_width, torch.float32) if keep else None
            tables = {"projected": x @ self._input_matrix(weights).T, "output": output, "kept": kept}
            states: Sequence[Tensor | None] = call.states or [None] * len(self.equations.states)
            finals = self._sweep(self.sweeps.forward, call, frames, weights, states, tables)
        # Autograd forbids changing a view in place, but a detached one is an ordinary tensor to it.
        return output.view(*frames.leading, output.shape[1]).detach(), finals, kept

    def backward(
        self,
        call: Call,
        kept: Tensor,
        output_gradient: Tensor | None,
        state_gradients: Sequence[Tensor | None],
        needs_input: bool,
        needs_weights: bool,
    ) -> tuple[Tensor | None, list[Tensor] | None, list[Tensor] | None]:
        with self._prepared(call) as (frames, x, weights):
            kept = _checked(kept, (frames.count, self.kept_width), torch.float32, x.device).contiguous()
            if output_gradient is not None:
                shape = *frames.leading, self.directions * self.hidden
                output_gradient = _checked(output_gradient, shape, self.dtype, x.device).contiguous()
            wanted = (self.sweeps.for_input, needs_input or needs_weights), (self.sweeps.for_weights, needs_weights)
            tables = {
                table.name: frames.table(self.directions * table.width(self.hidden), self.dtype)
                for table, needed in wanted
                if needed
            }
            arrays = {"kept": kept, "output_gradient": output_gradient, "for_input": None, "for_weights": None} | tables
            of_states = self._sweep(self.sweeps.backward, call, frames, weights, state_gradients, arrays)
            of_x = (tables["for_input"] @ self._input_matrix(weights)).view(call.x.shape) if needs_input else None
            if needs_weights and frames.padded:  # padding has a zero gradient, but zero times NaN is NaN
                x = torch.where(rows.valid_steps(frames.lengths, frames.leading[0], x.device).view(-1, 1), x, 0)
            of_weights = self._weight_gradients(x, weights, tables) if needs_weights else None
        return of_x, of_weights, of_states if call.states else None

    @contextmanager
    def _prepared(self, call: Call) -> Iterator[tuple[_Frames, Tensor, Weights]]:
        """The frames, x as (frames, input) and the weights. Triton launches on the current device, so it is x's."""
        device, frames, layout = call.x.device, _Frames(call), self.recurrence.layout
        self._launch.check_device(device.type)
        x = _checked(call.x, (*frames.leading, self.recurrence.input_size), self.dtype, device).flatten(0, -2)
        shapes = self.recurrence.shapes * self.directions
        arrays = [_checked(each, shape, self.dtype, device) for each, shape in zip(call.weights, shapes, strict=True)]
        on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with on_device, precision.without_autocast(x), torch.no_grad():
            starts = range(0, len(arrays), len(layout))
            yield frames, x, [by_symbol(layout, arrays[start : start + len(layout)]) for start in starts]

    def _input_matrix(self, weights: Weights) -> Tensor:
        return torch.cat([own[each.value] for own in weights for each in self.sweeps.plan.input_products])

    def _launcher(self, sweep: Sweep) -> "Launcher":
        tf32 = self.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        key = sweep.backward, "tf32" if tf32 else DTYPES[self.dtype], self._launch.interpreting()
        if key not in self._launchers:
            self._launchers[key] = self._launch.Launcher(sweep, self.hidden, *key[1:])
        return self._launchers[key]

    def _sweep(
        self,
        sweep: Sweep,
        call: Call,
        frames: _Frames,
        weights: Weights,
        carried: Sequence[Tensor | None],
        tables: dict[str, Tensor | None],
    ) -> list[Tensor]:
        """Fill the tables, and return what the sweep has made of `carried`, in which None stands for zeros."""
        device, shape = frames.device, (self.directions, frames.batch, self.hidden)

        def planes(count: int) -> Tensor:
            return torch.empty(count, *shape, dtype=torch.float32, device=device)

        first = planes(len(sweep.carried))
        for plane, each in zip(first, carried, strict=True):
            plane.zero_() if each is None else plane.copy_(_checked(each, shape, torch.float32, device))
        last = first
        if frames.steps and frames.batch:
            last = planes(len(first))
            matrices = [own[symbol] for own in weights for symbol in self.equations.recurrent_matrices]
            vectors = [own[symbol] for own in weights for symbol in self.equations.vectors]
            mask = _checked(call.mask, shape, torch.float32, device) if self.equations.uses("mask") else None
            resets = None if call.resets is None else _checked(call.resets, frames.leading, torch.bool, device)
            self._launcher(sweep)(
                self.directions,
                planes,
                matrices=_stacked(matrices if sweep.backward else [each.T for each in matrices]),
                vectors=_stacked(vectors),
                mask=None if mask is None else mask.contiguous(),
                lengths=frames.lengths,
                starts=frames.starts,
                resets=None if resets is None else resets.contiguous().view(torch.uint8),
                first=first,
                last=last,
                steps=frames.steps,
                batch=frames.batch,
                reverse_bits=sum(reverse << index for index, reverse in enumerate(self.recurrence.reverse)),
                stateless=int(not call.states),
                **tables,
            )
        return [each.clone() for each in last]  # an operator's results may not share memory

    def _weight_gradients(self, x: Tensor, weights: Weights, tables: dict[str, Tensor]) -> list[Tensor]:
        plan, gradients, found = self.sweeps.plan, self.sweeps.plan.backward, []
        inputs = [each.value for each in plan.input_products]
        of_inputs = (tables["for_input"].T @ x).view(self.directions, len(inputs), self.hidden, -1)
        for direction, own in enumerate(weights):
            columns: dict[Node, Tensor] = {}  # each (frames, hidden)
            for table in (self.sweeps.for_input, self.sweeps.for_weights):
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
            of.update(zip(vectors, lowering.values(roots, vectors, [like], totals), strict=True))
            found += [torch.cat([of[symbol] for symbol in group]).to(self.dtype) for group in self.recurrence.layout]
        return found


def _stacked(tensors: list[Tensor]) -> Tensor | None:
    return torch.stack(tensors).contiguous() if tensors else None


kernels = lru_cache(maxsize=128)(TritonKernels)
