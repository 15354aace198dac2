"""What layers and cells share: the weights of a stack, and its run on checked arguments."""

import warnings
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from grukit.arrays import settings
from grukit.arrays.library import by_symbol
from grukit.arrays.options import MOMENTUM, dropout_mask
from grukit.arrays.weights import OF_NORMS, STATISTICS, Group, groups_of, shapes_of
from grukit.equations import Equations
from grukit.equations.norm_folding import folded_batch_norm, inlined_batch_norm
from grukit.equations.rewrites import with_drawn_zoneout, with_initial_states, with_recurrent_dropout
from grukit.equations.sizes import InputSize, sizes_of
from grukit.errors import ArgumentError, ArgumentTypeError, CellError
from grukit.graph import Recurrence
from grukit.graph.layers import MAX_FEATURES, MAX_LAYERS
from grukit.nn import arguments, batch_norm, storage
from grukit.nn.backends import choice, plain, precision
from grukit.nn.backends.interface import Backend, Call, Results, joined_states, states_by_layer
from grukit.nn.torch_hooks import dispatch, private, subclassing, tools

Run = Callable[[str, Call], Results]  # as `dispatch.run`
_WORDS = -(2**15), 2**15  # the range of int16


class Stack(torch.nn.Module):
    """Layers of one cell, each in one or two directions."""

    momentum = MOMENTUM
    share_statistics = False  # whether batch norm measures the batches of all processes of torch.distributed together

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__name__.startswith("Parametrized"):  # torch makes such a class for each parametrised module
            tools.introduce(cls, subclassing.torch_class_of(cls))

    def __init__(
        self,
        equations: Equations,
        input_size: InputSize,
        hidden_size: int,
        suffixes: Sequence[Sequence[str]],
        directions: tuple[bool, ...],
        device: Any,
        dtype: torch.dtype | None,
        initial_state: Any = None,
    ) -> None:
        """`suffixes` end the tensors' names, for each layer and direction. Directions with one suffix share them."""
        super().__init__()
        if dtype not in (None, *precision.FLOATS):
            raise ArgumentError(f"dtype must be torch.float32, float64, bfloat16 or float16, not {dtype!r:.60}")
        self.equations, self.directions = equations, directions
        self._input_sizes = settings.input_sizes(input_size)
        self.input_size: Any = self._input_sizes if len(self._input_sizes) != 1 else self._input_sizes[0]
        self._inputs, self._features = equations.inputs, sum(self._input_sizes)
        self.hidden_size = settings.size("hidden_size", hidden_size, MAX_FEATURES)
        self.num_layers = settings.size("num_layers", len(suffixes), MAX_LAYERS)
        self.bias = bool(equations.biases) or dict(equations.options).get("bias") is not False
        sizes = sizes_of(equations, self.input_size, self.hidden_size).states
        self._states, self._normalises = dict(zip(equations.states, sizes, strict=True)), bool(equations.batch_norms)
        self._output_size, self._zoneout = sizes[0] * len(directions), dict(equations.options).get("zoneout", 0)
        self._check_stacking()
        self._groups = groups_of(equations)
        # The tensors' names by layer and direction, and by layer alone.
        self._names = [[[group.name + end for group in self._groups] for end in layer] for layer in suffixes]
        self._layer_names = [[name for names in layer for name in names] for layer in self._names]
        self._initial_names = [] if initial_state is None else [f"initial_state_{name}" for name in self._states]
        self.dropout, self.recurrent_dropout = 0.0, 0.0
        for layer in range(self.num_layers):
            for name, shape in self._shapes(layer).items():
                array = torch.empty(shape, device=device, dtype=dtype)
                if name.startswith(STATISTICS):
                    self.register_buffer(name, array)
                else:
                    self.register_parameter(name, torch.nn.Parameter(array))
        if initial_state is not None:
            shape = (self.num_layers * len(directions),)
            checked = arguments.initial_states(initial_state, self._states, shape, self._arrays(0)[0])
            for name, each in zip(self._initial_names, checked, strict=True):
                if isinstance(each, torch.nn.Parameter):
                    self.register_parameter(name, each)
                else:
                    self.register_buffer(name, each)

    def _tell_apart_from_torch(self, **layer_options: bool) -> None:
        """Unless this layer computes what torch's does, neither it nor its state dict may pass for torch's."""
        layer_options["initial_state"] = len(self._initial_names) > 0
        changed: dict[str, bool] = {name: value for name, value in layer_options.items() if value}
        if (storage.torch_function(self._recurrence(0)) or storage.is_projected_lstm(self.equations)) and not changed:
            return
        storage.record_options(self, self.equations, changed)
        kind: type = type(self)
        if subclassing.torch_class_of(kind):
            self.__class__ = subclassing.unlike_torch(kind)

    def _input_size_of(self, layer: int, more: tuple[int, ...] = ()) -> InputSize:
        """A later layer reads the output of the one before as its first input, and the same further inputs."""
        sizes = (self._output_size if layer else self._input_sizes[0], *self._input_sizes[1:], *more)
        return sizes if len(sizes) > 1 else sizes[0]

    def _check_stacking(self) -> None:
        try:
            later = sizes_of(self.equations, self._input_size_of(self.num_layers - 1), self.hidden_size)
            if later.states != tuple(self._states.values()):
                raise CellError(f"its states would have the sizes {later.states}, unlike those of the first layer")
        except CellError as error:
            raise CellError(
                f"num_layers={self.num_layers} gives a later layer the {self._output_size} outputs of the last as "
                f"its {self._inputs[0]}, so use separate layers here: {error}"
            ) from None

    def _groups_by_name(self, layer: int) -> dict[str, Group]:
        return dict(zip(self._layer_names[layer], self._groups * len(self.directions), strict=True))

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        shapes = shapes_of(self.equations, self._input_size_of(layer), self.hidden_size)
        if any(len({shapes[each] for each in group.symbols}) > 1 for group in self._groups):
            raise CellError(f"all batch norms of {self.equations.name} must have one size")
        return {
            name: (len(group.symbols) * shapes[group.symbols[0]][0], *shapes[group.symbols[0]][1:])
            for name, group in self._groups_by_name(layer).items()
        }

    def _recurrence(self, layer: int, draws: bool = False, restarts: bool = False, inlines: bool = False) -> Recurrence:
        """What a back end runs for one layer. `_run_layers` gathers the arrays of its layout.

        It `draws` for recurrent dropout and zoneout, `restarts` from the initial state, and `inlines` batch norms or
        else folds them.
        """
        equations, layout = self.equations, [group.symbols for group in self._groups]
        sizes = tuple(self._states.values())
        input_size = self._input_size_of(layer, sizes if draws and self._zoneout else ())
        if draws and self._zoneout:
            equations = with_drawn_zoneout(equations, self._zoneout, *_WORDS)
        if restarts:
            equations = with_initial_states(equations, self._initial_names, sizes)
        if draws and self._masks:
            equations = with_recurrent_dropout(equations)
        if inlines:
            equations = inlined_batch_norm(equations)
        elif self._normalises:
            layout = [group.symbols for group in self._groups if not group.name.startswith(OF_NORMS)]
            layout.append(tuple(norm.folded_shift for norm in sorted(equations.batch_norms)))
            equations = folded_batch_norm(equations)
        layout += [(name,) for name in self._initial_names if restarts]
        return Recurrence(equations, input_size, self.hidden_size, tuple(layout), self.directions)

    @property
    def dropout(self) -> float:
        """The rate of dropout between layers, in training."""
        return self._dropout

    @dropout.setter
    def dropout(self, rate: float) -> None:
        self._dropout = settings.probability("dropout", rate)
        self._drops = self._dropout > 0 and self.num_layers > 1  # torch.compile would make a symbol of a float

    @property
    def recurrent_dropout(self) -> float:
        """The rate at which training hides units from the recurrent products, with one mask for each row of a call."""
        return self._recurrent_dropout

    @recurrent_dropout.setter
    def recurrent_dropout(self, rate: float) -> None:
        self._recurrent_dropout = settings.recurrent_dropout(rate, self.equations)
        self._masks, self._zones = bool(rate), bool(self._zoneout)
        self._draws, layers = self._masks or self._zones, (0, self.num_layers - 1)
        # Each form that a call can take is made here, as text, because torch.compile could not trace its making.
        forms = product(*({False, bool(each)} for each in (self._draws, self._initial_names, self._normalises)))
        self._keys = {form: [self._recurrence(layer, *form).key for layer in layers] for form in forms}
        self._mask_sizes = [self._recurrence(layer, self._draws).sizes.mask for layer in layers]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig":  # torch's quantisation marks every module so, and then converts only its own classes
            message = "torch's quantisation leaves grukit's layers as they are: call grukit.unfuse(model) first"
            warnings.warn(f"{message}, or use grukit.save(..., precision='int8')", stacklevel=2)
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> NoReturn:
        raise ArgumentTypeError(
            "torch.jit.script cannot compile grukit's layers: "
            "use torch.export or torch.jit.trace, or call grukit.unfuse first"
        )

    def reset_parameters(self) -> None:
        """Draw new weights, and restart any running statistics. A given `initial_state` stays as it is."""
        for layer in range(self.num_layers):
            for name, group in self._groups_by_name(layer).items():
                storage.initialise(getattr(self, name), group, self.equations, self.hidden_size)
        storage.clear_options(self)

    def weights(self, layer: int = 0, reverse: bool = False) -> dict[str, Tensor]:
        """Views of one layer's parameters in one direction, by the symbols of the equations, such as `W_z`.

        They are part of autograd's graph, so a penalty on one trains it. Write to them under `torch.no_grad()`.
        """
        views = self.views(layer, reverse, self)
        return {symbol: view for symbol, view in views.items() if symbol in self.equations.symbols}

    def freeze(self, *symbols: str) -> None:
        """Hold these symbols at their present values in every layer and direction, as in `layer.freeze("U_z")`.

        Neither gradients nor weight decay move them. This is a parametrisation of torch's, so the state dict has other
        keys until `unfreeze`. Optimisers that exist already carry on.
        """
        if unknown := [each for each in symbols if each not in self.equations.symbols]:
            raise ArgumentError(
                f"there is no symbol {unknown[0]!r:.60}: choose from {', '.join(self.equations.symbols)}"
            )
        for layer in range(self.num_layers):
            for name, group in self._groups_by_name(layer).items():
                if set(symbols) & set(group.symbols):
                    parametrize.register_parametrization(
                        self, name, storage.Frozen(getattr(self, name), group, symbols)
                    )

    def unfreeze(self) -> None:
        """Let all symbols that `freeze` holds train again, from their frozen values."""
        storage.unfreeze(self)

    def statistics(self, layer: int = 0, reverse: bool = False) -> dict[str, Tensor]:
        """Views of batch norm's running means and variances, such as `running_mean_W_z`. Most cells have none."""
        views = self.views(layer, reverse, self)
        return {symbol: view for symbol, view in views.items() if symbol not in self.equations.symbols}

    def views(self, layer: int, reverse: bool, holder: torch.nn.Module) -> dict[str, Tensor]:
        """`weights` and `statistics` together, taken from `holder`: any module that has this stack's tensors."""
        if reverse and True not in self.directions:
            raise ArgumentError("this layer has no reverse direction: it is not bidirectional")
        names = self._names[self._checked_layer(layer)][-1 if reverse else 0]
        return by_symbol([group.symbols for group in self._groups], [getattr(holder, name) for name in names])

    @property
    def initial_states(self) -> list[Tensor]:
        """The tensors that hold `initial_state`, one for each of the cell's states; empty if none was given."""
        return [getattr(self, name) for name in self._initial_names]

    @property
    def multiply_adds(self) -> int:
        """The multiply-adds of the matrix products that one frame takes, in all layers and directions."""
        return sum(sum(self._recurrence(layer).multiply_adds) for layer in range(self.num_layers))

    @property
    def backend(self) -> str:
        """What runs this layer where its weights are now: "llvm", "triton" or "torch"."""
        return self._backend(0).name

    def source(self, layer: int = 0) -> str:
        """The code generated for one layer of the stack. The torch back end has none but the equations."""
        return self._backend(self._checked_layer(layer) % self.num_layers).source()

    def _backend(self, layer: int) -> Backend:
        weight, key = self._arrays(0)[0], self._keys[self.training and self._draws, False, False][1 if layer else 0]
        return choice.for_tensors(key, weight.device, precision.operand_dtype(weight))

    def _checked_layer(self, layer: int) -> int:
        if layer not in range(-self.num_layers, self.num_layers):
            raise ArgumentError(
                f"there is no layer {layer!r:.40}: this stack has the layers 0 to {self.num_layers - 1}"
            )
        return layer

    def _arrays(self, layer: int) -> list[Tensor]:
        """They are looked up at each call, because hooks, parametrisations and `functional_call` all replace them."""
        names = self._layer_names[layer]
        try:  # `getattr` ends here too, but Python 3.11 first builds an AttributeError for each name
            return [*map(self.__getattr__, names)]  # type: ignore[list-item]
        except AttributeError:  # pruning or a parametrisation has made one of them an ordinary attribute
            return [getattr(self, name) for name in names]

    def _run(self, call: Call, is_step: bool = False, watch: Run | None = None) -> Results:
        """Run the whole stack, on a call that has the first layer's arrays and all layers' states.

        A step never measures batch statistics. `watch` stands in for `dispatch.run`, and moves no running statistics.
        """
        x, states = call.x, call.states
        autocasts = precision.autocasts(x)
        if x.dtype in precision.FULL and not autocasts:
            return self._run_layers(call, is_step, watch, False)
        dtype, asked = precision.operand_dtype(x), torch.get_autocast_dtype(x.device.type) if autocasts else x.dtype
        output_dtype = dtype if x.is_cuda else x.dtype
        state_dtype = torch.float32 if autocasts else states[0].dtype if states else x.dtype
        bfloat16 = x.is_cpu and asked == torch.bfloat16
        call = Call(x.to(dtype), call.weights, _as(torch.float32, states), call.timeline, None, bfloat16)
        results = self._run_layers(call, is_step, watch, True)
        outputs = len(results) - len(self._states)  # a cell's call has none
        return [*_as(output_dtype, results[:outputs]), *_as(state_dtype, results[outputs:])]

    def _run_layers(self, call: Call, is_step: bool, watch: Run | None, converts: bool) -> Results:
        """`converts` says that the arrays may have another type than x."""
        layers = self.num_layers
        if layers == 1:
            return self._run_layer(0, call, is_step, watch, converts)
        x, drops, key = (
            call.x,
            self.training and self._drops,
            self._keys[self.training and self._draws, False, False][0],
        )
        if x.is_cuda and not (drops or watch) and dispatch.takes_whole_stack(key, call):
            every = [array for layer in range(layers) for array in self._arrays(layer)]
            return dispatch.run(key, call._replace(weights=_as(x.dtype, every)))
        finals = []
        for layer, states in enumerate(states_by_layer(call.states, layers)):
            if layer:
                x = torch.nn.functional.dropout(x, self.dropout) if drops else x
                x = torch.cat([x, call.x[..., self._input_sizes[0] :]], -1) if len(self._inputs) > 1 else x
            own = Call(x, self._arrays(layer) if layer else call.weights, states, call.timeline, None, call.bfloat16)
            x, *final = self._run_layer(layer, own, is_step, watch, converts)
            finals.append(final)
        return x, *joined_states(finals)

    def _run_layer(self, layer: int, call: Call, is_step: bool, watch: Run | None, converts: bool) -> Results:
        draws, inlines = self._draws and self.training, False
        restarts = call.timeline.resets is not None and len(self._initial_names) > 0
        if self._normalises:
            call, inlines = self._normalised(layer, call, self.training and not is_step, tracks=watch is None)
        if restarts:
            call = call._replace(weights=self._with_initial_states(layer, call.weights))
        if draws:
            call = self._with_draws(layer, call)
        if converts:
            call = call._replace(weights=_as(call.x.dtype, call.weights))
        try:
            return (watch or dispatch.run)(self._keys[draws, restarts, inlines][1 if layer else 0], call)
        except ArgumentError:
            self._name_misfit_weight(layer, call.x)
            raise

    def _name_misfit_weight(self, layer: int, x: Tensor) -> None:
        """A back end has refused a tensor. If that is a weight which the user replaced, say which."""
        shapes = self._shapes(layer)
        for name, array in zip(self._layer_names[layer], self._arrays(layer), strict=True):
            fits = array.dtype == x.dtype or precision.accumulator(array.dtype) == x.dtype or precision.autocasts(x)
            if array.shape != shapes[name] or array.device != x.device or not fits:
                found = f"{array.dtype} {tuple(array.shape)} on {array.device}"
                raise ArgumentError(f"{name} is {found}, but must be {x.dtype} {shapes[name]} on {x.device}") from None

    def _with_draws(self, layer: int, call: Call) -> Call:
        """The mask of recurrent dropout, and for zoneout a further input with a draw for each unit of each state."""
        x, mask = call.x, self._mask(call.x, call.timeline.batch, layer) if self._masks else None
        if self._zones:
            x = torch.cat([x, _random_words(x, sum(self._states.values()))], -1)
        return call._replace(x=x, mask=mask)

    def _mask(self, x: Tensor, batch: int, layer: int) -> Tensor:
        shape = (len(self.directions), batch, self._mask_sizes[1 if layer else 0])
        draws = torch.rand(shape, device=x.device, dtype=torch.float32)
        return dropout_mask(plain.TORCH, draws, self._recurrent_dropout, precision.accumulator(x.dtype))

    def _by_direction(self, arrays: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        count = len(arrays) // len(self.directions)
        return [arrays[start : start + count] for start in range(0, len(arrays), count)]

    def _with_initial_states(self, layer: int, arrays: Sequence[Tensor]) -> list[Tensor]:
        rows = enumerate(self._by_direction(arrays), layer * len(self.directions))
        return [array for row, own in rows for array in (*own, *[state[row] for state in self.initial_states])]

    def _normalised(self, layer: int, call: Call, measures: bool, tracks: bool) -> tuple[Call, bool]:
        """The call with the arrays that its batch norms need, and whether those are inlined or else folded."""
        directions, names, x = self._by_direction(call.weights), self._names[layer], call.x
        if measures:
            shares = len(names) == 2 and names[0] == names[1]
            momentum, distinct = self.momentum if tracks else None, directions[: len(names) - shares]
            arrays = batch_norm.measured(distinct, x, call.timeline.lengths, momentum, self.share_statistics)
            return call._replace(weights=arrays * (1 + shares)), True
        # Running statistics may move before a backward pass reads them, so a step inlines them only without gradients.
        if private.eager() and call.timeline.steps == 1 and not torch.is_grad_enabled():
            return call, True
        shifts, dtype = self._groups[-3].name == "norm_shift", precision.accumulator(x.dtype)
        return call._replace(
            weights=[each for own in directions for each in batch_norm.folded(own, shifts, dtype)]
        ), False


private.let_dynamo_trace(Stack)


def _random_words(x: Tensor, size: int) -> Tensor:
    """`size` draws of int16 for each frame. torch's generator is slow, so each of its numbers makes four."""
    if torch.jit.is_tracing():  # which cannot record a view as another type
        return torch.randint(*_WORDS, (*x.shape[:-1], size), device=x.device)
    numbers = torch.randint(-(2**63), 2**63 - 1, (*x.shape[:-1], (size + 3) // 4), device=x.device)
    return numbers.view(torch.int16)[..., :size]


def _as(dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each if each.dtype == dtype else each.to(dtype) for each in tensors]
