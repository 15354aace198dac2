"""What layers and cells share: the weights of a stack, and its run on checked arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from grukit.equations import Cell, CellError, Equations
from grukit.equations.rewrites import fold_batch_norm, with_recurrent_dropout
from grukit.graph import Recurrence, torch_keys
from grukit.graph.network import MAX_FEATURES, MAX_LAYERS
from grukit.nn import arguments, batch_norm, choice, precision, storage, transforms
from grukit.nn.backend import Call, Result
from grukit.nn.dispatch import MISFITS, Runner, joined_states, states_by_layer, through_cudnn

Run = Callable[[Runner, Call], Result]


def traced(cell: Cell | Equations, bias: bool, options: dict[str, Any]) -> Equations:
    if isinstance(cell, Cell):
        return cell.trace(bias=bias, **options)
    if not isinstance(cell, Equations):
        raise TypeError(f"a cell is a function decorated with @cell, such as grukit.cells.mgu, not {cell!r:.60}")
    if options or (cell.biases and not bias):
        raise CellError(f"ready equations take no option such as {min(options, default='bias')}: pass the cell itself")
    return cell


class Stack(torch.nn.Module):
    """Layers of one cell, each in one or two directions."""

    momentum = 0.05  # of batch norm's running statistics
    share_statistics = True  # of batch norm, among the processes of torch.distributed

    def __init__(
        self,
        equations: Equations,
        input_size: int,
        hidden_size: int,
        suffixes: Sequence[Sequence[str]],
        reverse: tuple[bool, ...],
        device: Any,
        dtype: torch.dtype | None,
    ) -> None:
        """`suffixes` end the tensors' names, for each layer and direction. Directions with one suffix share them."""
        super().__init__()
        if dtype not in (None, *precision.FLOATS):
            raise ValueError(f"dtype must be torch.float32, float64, bfloat16 or float16, not {dtype!r:.60}")
        self.equations = equations
        self.input_size = arguments.size("input_size", input_size, MAX_FEATURES)
        self.hidden_size = arguments.size("hidden_size", hidden_size, MAX_FEATURES)
        self.num_layers = arguments.size("num_layers", len(suffixes), MAX_LAYERS)
        self.bias = bool(equations.biases) or dict(equations.options).get("bias") is not False
        self.dropout = 0.0
        self.directions, self._states, self._normalises = reverse, equations.states, bool(equations.batch_norms)
        self._groups = storage.groups_of(equations)
        # The tensors' names by layer and direction, and by layer alone.
        self._names = [[[group.name + end for group in self._groups] for end in layer] for layer in suffixes]
        self._layer_names = [[name for names in layer for name in names] for layer in self._names]
        self._runners = self._runners_of(equations)
        self._step_runners = self._runners_of(equations, folds=False) if self._normalises else self._runners
        self.recurrent_dropout = 0.0
        for layer in range(self.num_layers):
            for name, shape in self._shapes(layer).items():
                array = torch.empty(shape, device=device, dtype=dtype)
                if name.startswith(storage.STATISTICS):
                    self.register_buffer(name, array)
                else:
                    self.register_parameter(name, torch.nn.Parameter(array))

    def _inputs(self, layer: int) -> int:
        return self.hidden_size * len(self.directions) if layer else self.input_size

    def _groups_by_name(self, layer: int) -> dict[str, storage.Group]:
        return dict(zip(self._layer_names[layer], self._groups * len(self.directions), strict=True))

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        shapes = self.equations.shapes(self._inputs(layer), self.hidden_size)
        return {
            name: (len(group.symbols) * self.hidden_size, *shapes.get(group.symbols[0], ())[1:])
            for name, group in self._groups_by_name(layer).items()
        }

    def _runners_of(self, equations: Equations, folds: bool = True) -> list[Runner]:
        layout = [group.symbols for group in self._groups]
        if equations.batch_norms and folds:
            layout = [group.symbols for group in self._groups if not group.name.startswith(("norm_", "running_"))]
            layout.append(tuple(norm.folded_shift for norm in sorted(equations.batch_norms)))
            equations = fold_batch_norm(equations)
        elif equations.batch_norms:
            equations = batch_norm.with_running_statistics(equations)
        sizes = map(self._inputs, range(self.num_layers))
        recurrences = (Recurrence(equations, each, self.hidden_size, tuple(layout), self.directions) for each in sizes)
        return [Runner(each.key) for each in recurrences]

    @property
    def dropout(self) -> float:
        return self._dropout

    @dropout.setter
    def dropout(self, rate: float) -> None:
        self._dropout = arguments.probability("dropout", rate)
        self._drops = self._dropout > 0 and self.num_layers > 1  # torch.compile would make a symbol of a float

    @property
    def recurrent_dropout(self) -> float:
        return self._recurrent_dropout

    @recurrent_dropout.setter
    def recurrent_dropout(self, rate: float) -> None:
        if arguments.probability("recurrent_dropout", rate) == 1:
            raise ValueError("recurrent_dropout must be less than 1")
        self._masked_runners = self._runners_of(with_recurrent_dropout(self.equations)) if rate else []
        self._recurrent_dropout = float(rate)

    def reset_parameters(self) -> None:
        for layer in range(self.num_layers):
            for name, group in self._groups_by_name(layer).items():
                storage.initialise(getattr(self, name), group)

    def _is_like_torchs(self) -> bool:
        return storage.torch_function(self._runners[0].recurrence) is not None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """An option such as `reset_after` leaves no trace in the keys, so the importer would take them for torch's."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata") and not self._is_like_torchs():
            destination._metadata[prefix[:-1]][torch_keys.UNLIKE_TORCH] = True

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("torch.jit.script cannot compile grukit's layers: use torch.export or torch.jit.trace")

    def weights(self, layer: int = 0, reverse: bool = False) -> dict[str, Tensor]:
        """Views of the parameters, by the equations' symbols. Write to them under `torch.no_grad()`."""
        views = self.views(layer, reverse, self)
        return {symbol: view for symbol, view in views.items() if symbol in self.equations.symbols}

    def statistics(self, layer: int = 0, reverse: bool = False) -> dict[str, Tensor]:
        """Views of batch norm's running means and variances."""
        views = self.views(layer, reverse, self)
        return {symbol: view for symbol, view in views.items() if symbol not in self.equations.symbols}

    def views(self, layer: int, reverse: bool, holder: torch.nn.Module) -> dict[str, Tensor]:
        """Weights and statistics together, of any module that holds this stack's tensors."""
        if reverse and True not in self.directions:
            raise ValueError("this layer has no reverse direction: it is not bidirectional")
        names = self._names[self._checked_layer(layer)][-1 if reverse else 0]
        return storage.by_symbol([group.symbols for group in self._groups], [getattr(holder, name) for name in names])

    def _checked_layer(self, layer: int) -> int:
        if layer not in range(-self.num_layers, self.num_layers):
            raise ValueError(f"there is no layer {layer!r:.40}: this stack has the layers 0 to {self.num_layers - 1}")
        return layer

    @property
    def backend(self) -> str:
        """What runs this layer where its weights are now: "llvm", "triton" or "torch"."""
        weight = self._arrays(0)[0]
        return choice.backend_for(weight.device, precision.operand_dtype(weight))

    def source(self, layer: int = 0) -> str:
        """The code generated for one layer of the stack. The torch back end has none but the equations."""
        weight = self._arrays(0)[0]
        runners = self._masked_runners if self.training and self._recurrent_dropout else self._runners
        recurrence = runners[self._checked_layer(layer)].recurrence
        kernels = choice.kernels_for(recurrence, weight.device, precision.operand_dtype(weight))
        return str(recurrence.equations) if kernels is None else kernels.source()

    def _arrays(self, layer: int) -> list[Tensor]:
        """Looked up at each call: hooks, parametrisations and `functional_call` all replace them."""
        parameters: dict[str, Any] = self._parameters
        return [parameters[name] if name in parameters else getattr(self, name) for name in self._layer_names[layer]]

    def _run(self, call: Call, batch: int, *, one_step: bool = False, run: Run | None = None) -> Result:
        """The whole stack, on the first layer's call with all layers' states. `run` stands in for `Runner.run`."""
        x, states = call.x, call.states
        dtype = precision.operand_dtype(x)
        if precision.autocasts(x):
            output_dtype, state_dtype = dtype if x.is_cuda else x.dtype, torch.float32
        elif dtype == x.dtype and dtype in precision.FULL:
            return self._run_layers(call, batch, one_step, run)
        else:
            output_dtype, state_dtype = x.dtype, states[0].dtype if states else x.dtype
        asked = torch.get_autocast_dtype(x.device.type) if precision.autocasts(x) else x.dtype
        call = call._replace(x=x.to(dtype), states=states and _as(torch.float32, states))
        output, finals = self._run_layers(call, batch, one_step, run, asked)
        return output.to(output_dtype), _as(state_dtype, finals)

    def _run_layers(
        self, call: Call, batch: int, one_step: bool, run: Run | None, asked: torch.dtype | None = None
    ) -> Result:
        """`asked` is the precision that the user chose, where the call has been converted from it."""
        x, arrays, states, lengths, batch_sizes, resets, _ = call
        drops, masks = self.training and self._drops, self.training and bool(self._masked_runners)
        runners, layers = self._masked_runners if masks else self._runners, self.num_layers
        if x.is_cuda and layers > 1 and not (drops or masks or self._normalises or run) and transforms.eager():
            every = [array for layer in range(layers) for array in (self._arrays(layer) if layer else arrays)]
            if result := through_cudnn(runners, call._replace(weights=_as(x.dtype, every))):
                return result
        finals, bfloat16 = [], x.is_cpu and asked == torch.bfloat16
        for layer, own in enumerate(states_by_layer(states, layers)):
            if layer:
                arrays = self._arrays(layer)
                x = torch.nn.functional.dropout(x, self.dropout) if drops else x
            if self._normalises:
                arrays = self._folded(layer, arrays, x, lengths, self.training and not one_step, tracks=run is None)
            mask = self._mask(x, batch) if masks else None
            call = Call(x, _as(x.dtype, arrays) if asked else arrays, own, lengths, batch_sizes, resets, mask)
            try:
                x, final = runners[layer].run(call, bfloat16) if run is None else run(runners[layer], call)
            except MISFITS:
                self._explain_weights(layer, x)
                raise
            finals.append(final)
        return x, joined_states(finals)

    def _explain_weights(self, layer: int, x: Tensor) -> None:
        """Name a tensor that was replaced by one that does not fit. Looking before each call would cost too much."""
        shapes = self._shapes(layer)
        for name, array in zip(self._layer_names[layer], self._arrays(layer), strict=True):
            fits = array.dtype == x.dtype or precision.accumulator(array.dtype) == x.dtype or precision.autocasts(x)
            if array.shape != shapes[name] or array.device != x.device or not fits:
                found = f"{array.dtype} {tuple(array.shape)} on {array.device}"
                raise ValueError(f"{name} is {found}, but must be {x.dtype} {shapes[name]} on {x.device}") from None

    def _mask(self, x: Tensor, batch: int) -> Tensor:
        shape, dtype = (len(self.directions), batch, self.hidden_size), precision.accumulator(x.dtype)
        kept = torch.rand(shape, device=x.device, dtype=torch.float32) >= self._recurrent_dropout
        return kept.to(dtype) / (1 - self._recurrent_dropout)

    def _folded(
        self, layer: int, arrays: Sequence[Tensor], x: Tensor, lengths: Tensor | None, measures: bool, tracks: bool
    ) -> list[Tensor]:
        """A layer's arrays without batch norm: by x's own statistics if it `measures`, else by the running ones."""
        dtype, count, names = precision.accumulator(x.dtype), len(self._groups), self._names[layer]
        shares = len(names) == 2 and names[0] == names[1]
        own = [arrays[start : start + count] for start in range(0, count * (len(names) - shares), count)]
        end = -4 if self._groups[-3].name == "norm_shift" else -3  # of the arrays that no norm touches
        norms = []
        for each in own:
            matrix, gain, *shift = _as(dtype, [each[0], *each[end:-2]])
            norms.append(batch_norm.Norm(matrix, gain, shift[0] if shift else None))
        folded: list[batch_norm.Folded] = []
        if measures:
            with precision.without_autocast(x):
                folded, frames = batch_norm.measure(norms, x.to(dtype), lengths, self.share_statistics)
            for each, batch in zip(own, folded, strict=False) if tracks else ():
                batch_norm.track(each[-2], each[-1], batch, frames, self.momentum)
        folded = folded or [
            batch_norm.fold(norm, *_as(dtype, each[-2:])) for norm, each in zip(norms, own, strict=True)
        ]
        result = [
            array for each, new in zip(own, folded, strict=True) for array in (new.matrix, *each[1:end], new.bias)
        ]
        return result * (1 + shares)


def _as(dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each if each.dtype == dtype else each.to(dtype) for each in tensors]
