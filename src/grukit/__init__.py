"""Gated recurrent units from their equations. Names load on first use, so that importing this needs no torch."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = ["Model", "SoundStream", "Stream", "fuse", "load", "load_layers", "save", "unfuse"]

if TYPE_CHECKING:
    from grukit.formats import load, load_layers, save
    from grukit.nn import fuse, unfuse
    from grukit.runtime import Model, SoundStream, Stream

_HOMES = {
    "Model": "runtime",
    "SoundStream": "runtime",
    "Stream": "runtime",
    "fuse": "nn",
    "unfuse": "nn",
} | dict.fromkeys(("load", "load_layers", "save"), "formats")


def __getattr__(name: str) -> Any:
    if name in ("cells", "equations", "errors", "jax", "keras", "nn"):
        return importlib.import_module(f"grukit.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"grukit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'grukit' has no attribute {name!r}")
