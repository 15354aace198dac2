"""The tensors of a file that `torch.save` wrote, at any depth of nesting. No code from the file runs."""

import pickle
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from grukit.errors import ModelError
from grukit.formats.common.size_limits import check_growth
from grukit.graph.torch_keys import UNLIKE_TORCH

MAX_ITEMS, MAX_DEPTH = 1_000_000, 32

# Checkpoints often keep such objects beside the weights. They are never built: an `_Unread` stands in for each.
_BESIDE = ["argparse.Namespace", "types.SimpleNamespace", "collections.defaultdict", "datetime.datetime"]
_BESIDE += [f"pathlib.{module}{kind}Path" for module in ("", "_local.") for kind in ("Posix", "Windows")]
_BESIDE += [f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")]
_BESIDE += ["numpy.dtype", "numpy.ndarray", "builtins.dict", "builtins.list", "builtins.int", "builtins.float"]


class _Unread:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class TorchSaveFile:
    """`groups` holds the tensors by the path of the dict that they are in, and then by their key."""

    def __init__(self, path: Path) -> None:
        stand_ins: list[Any] = [(type("Unread", (_Unread,), {}), name) for name in _BESIDE]
        quiet, allowing = warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(stand_ins)
        file = path.open("rb")  # If torch were given the path, it would choose the format by the suffix.
        try:
            with quiet, allowing, file:
                content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL ([\w.]+)", str(error))
            raise ModelError(
                f"it holds {f'the object {named[1]:.200}' if named else 'more than tensors, or is damaged'}, which "
                "cannot be read without running code: save model.state_dict() instead"
            ) from error
        except MemoryError:
            raise
        except Exception as error:  # torch's errors for a damaged file have no common class.
            if "TorchScript" not in str(error):
                raise ModelError(f"it is damaged, or not from torch.save ({error!r:.200})") from error
            raise ModelError("it is TorchScript, which is code: save the module's state_dict() instead") from error
        self._left = MAX_ITEMS
        self._read, self._stored = 0, path.stat().st_size
        self.groups: dict[str, dict[str, torch.Tensor]] = {}
        # Release 0.1.0 marked a layer that differs from torch's in the metadata. Each is here as (path, key prefix).
        self.unlike_torch: set[tuple[str, str]] = set()
        for path_in_file, key, tensor in self._tensors(content, "", 0):
            self.groups.setdefault(path_in_file, {})[key] = tensor

    def _tensors(self, value: Any, path: str, depth: int) -> Iterator[tuple[str, str, torch.Tensor]]:
        if not isinstance(value, dict | list | tuple):
            return
        metadata = getattr(value, "_metadata", None) or {}  # A state dict has an entry here for each module.
        if not isinstance(metadata, dict) or not all(isinstance(each, dict) for each in metadata.values()):
            raise ModelError("the metadata of its state dict is damaged: copy or save it again")
        self._left -= len(value) + len(metadata)
        if self._left < 0 or depth > MAX_DEPTH:
            raise ModelError(f"it nests more than {MAX_ITEMS:,} items, or deeper than {MAX_DEPTH} levels")
        self.unlike_torch |= {(path, name and f"{name}.") for name, entry in metadata.items() if UNLIKE_TORCH in entry}
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, torch.Tensor):
                yield path, str(key), each
            elif isinstance(each, dict | list | tuple) and not _is_log(each):
                yield from self._tensors(each, f"{path}{key}.", depth + 1)

    def array(self, group: str, key: str) -> np.ndarray:
        tensor = self.groups[group][key].detach()
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            raise ModelError(f"{key} is sparse, quantised or without values: save plain float weights")
        self._read += tensor.numel() * tensor.element_size()  # An expanded tensor has more elements than it stores.
        check_growth(f"the tensor {key!r:.200}", self._read, self._stored)
        if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool):
            raise ModelError(f"{key} holds {tensor.dtype} values: use the model as it was before quantisation")
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _is_log(value: Any) -> bool:
    """A list of losses may be long, and holds no state dict."""
    return isinstance(value, list) and all(isinstance(each, int | float | str) for each in value[:100])
