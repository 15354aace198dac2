"""The torch layers of grukit, of torch itself and of SpeechBrain."""

import importlib.util
import logging
import os
import sys
import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from grukit import nn
from grukit.bench.cases import Candidates, Case, TimedCall, stacked
from grukit.bench.peers.training import autocast, configure, tensor, training
from grukit.formats.common.model_reader import running_reference
from grukit.graph.torch_keys import TORCH_GATES, TORCH_PREFIXES


def ours(case: Case) -> Candidates:
    configure(case)
    _, _, features, hidden, directions = case.shape
    options: dict[str, Any] = {"layer_norm": case.layer_norm, "recurrent_dropout": case.recurrent_dropout}
    layer = nn.LAYERS[case.cell](features, hidden, bidirectional=directions == 2, **options)
    with torch.no_grad():
        for direction, weights in enumerate(case.weights()):
            for symbol, view in layer.weights(reverse=bool(direction)).items():
                view.copy_(torch.from_numpy(weights[symbol]))
    lengths = torch.tensor(case.row_lengths()) if case.lengths and not case.packed else None
    resets = tensor(case, case.reset_flags()) if case.resets else None
    layer.to(case.device)
    further = [tensor(case, each) for each in case.further_inputs()]
    if case.job == "train":
        return training(
            case, lambda x: layer((x, *further) if further else x, None, lengths, resets)[0], layer.parameters()
        )
    return _inference(case, layer)


def our_cell(case: Case) -> Candidates:
    return _of_cell(case, _cell(case, nn))


def torch_layer(case: Case) -> Candidates:
    layer = _torch_layer(case)
    if case.precision == "autocast":  # On some processors, oneDNN has no LSTM in bfloat16, and torch raises an error.
        with running_reference(), autocast(case):
            layer(tensor(case, case.x()))
    return training(case, lambda x: layer(x)[0], layer.parameters()) if case.job == "train" else _inference(case, layer)


def torch_cell(case: Case) -> Candidates:
    return _of_cell(case, _cell(case, torch.nn))


def torch_int8(case: Case) -> Candidates:
    warnings.simplefilter("ignore")  # torch announces the end of this interface
    is_cell = case.job == "step"
    holder = torch.nn.Sequential(_cell(case, torch.nn) if is_cell else _torch_layer(case))
    return _inference(case, torch.ao.quantization.quantize_dynamic(holder, dtype=torch.qint8)[0], is_cell)


def speechbrain(case: Case) -> Candidates:
    os.environ["SB_DISABLE_QUIRKS"] = "allow_tf32"  # its import would turn TF32 on for this peer alone
    if "speechbrain" not in sys.modules and not importlib.util.find_spec("torchaudio"):
        sys.modules["torchaudio"] = types.ModuleType("torchaudio")  # imported, but not used by recurrent layers
        logging.disable(logging.WARNING)
    from speechbrain.nnet.RNN import LiGRU

    configure(case)
    time, batch, features, hidden, _ = case.shape
    module, (weights,) = LiGRU(hidden, (batch, time, features), re_init=False), case.weights()
    prefixes = {"w.weight": "W_", "u.weight": "U_", "norm.weight": "gain_", "norm.bias": "shift_"}
    own = {key: torch.tensor(stacked(weights, prefix, "hz")) for key, prefix in prefixes.items()}
    module.rnn[0].load_state_dict(module.rnn[0].state_dict() | own)
    module.to(case.device)
    return training(case, lambda x: module(x)[0], module.parameters(), batch_first=True)


def _torch_layer(case: Case) -> torch.nn.Module:
    _, _, features, hidden, directions = case.shape
    layer = getattr(torch.nn, case.cell.upper())(features, hidden, bidirectional=directions == 2)
    return _with_torch_keys(case, layer, ("_l0", "_l0_reverse"))


def _cell(case: Case, package: Any) -> torch.nn.Module:
    return _with_torch_keys(case, getattr(package, f"{case.cell.upper()}Cell")(*case.shape[2:4]))


def _of_cell(case: Case, cell: torch.nn.Module) -> Candidates:
    """Training goes through a loop, as in a decoder."""

    def loop(x: Tensor) -> Tensor:
        state, outputs = None, []
        for frame in x.unbind():
            outputs.append(_first(state := cell(frame, state)))
        return torch.stack(outputs)

    return training(case, loop, cell.parameters()) if case.job == "train" else _inference(case, cell, is_cell=True)


def _first(state: Any) -> Tensor:
    return state[0] if isinstance(state, tuple) else state


def _with_torch_keys(case: Case, module: torch.nn.Module, endings: tuple[str, ...] = ("",)) -> torch.nn.Module:
    configure(case)
    module.load_state_dict(
        {
            key + ending: torch.tensor(stacked(weights, prefix, TORCH_GATES[case.cell]))
            for weights, ending in zip(case.weights(), endings, strict=False)
            for key, prefix in TORCH_PREFIXES.items()
        }
    )
    return module.to(case.device)


def _inference(case: Case, module: torch.nn.Module, is_cell: bool = False) -> Candidates:
    """A step starts from the state that the one before it left."""
    module.eval()
    x = tensor(case, case.x()[0] if is_cell else case.x())

    def call(mode: Any) -> TimedCall:
        state = None

        @contextmanager
        def context() -> Iterator[None]:
            with mode(), autocast(case):
                yield

        def cell_step() -> Tensor:
            nonlocal state
            state = module(x, state)
            return state

        def layer_step() -> Tensor:
            nonlocal state
            output, state = module(x, state)
            return output

        run = (lambda: module(x)[0]) if case.job == "sequence" else cell_step if is_cell else layer_step
        return TimedCall(run, lambda output: [_first(output).cpu().float().numpy()], context)

    return {mode.__name__: call(mode) for mode in (torch.no_grad, torch.inference_mode)}
