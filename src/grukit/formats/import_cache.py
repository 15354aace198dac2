"""The graphs of ONNX files that take long to import, kept in the cache as model files, which hold no code."""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from grukit.cpu.codegen import cache
from grukit.errors import ModelError
from grukit.formats import model_file
from grukit.formats.common.safetensors_file import SafetensorsFile
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.graph import Graph, costs

GRAPHS = cache.Kind("graph", most_files=32, mode=0o600)  # They hold the user's weights, so they are private.
MOST_BYTES = 2**23  # of a file. A larger one spends its time on its weights
FEWEST_NODES = 100  # A smaller graph is imported about as fast as it is read back.


class _FileInMemory(SafetensorsFile):
    def __init__(self, content: bytes) -> None:
        self.metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        self._tensors = safetensors.numpy.load(content)
        self.names = list(self._tensors)

    def read(self, name: str) -> np.ndarray:
        return self._tensors[name]


@functools.cache
def _readers_digest() -> str:
    return cache.source_digest(Path(__file__).parent.rglob("*.py")).hex()


def key(path: Path, *options: Any) -> str | None:
    """It follows from the file's content, the options and grukit's source. None if the import is not to be cached."""
    with suppress(OSError, TypeError):  # The reader reports a missing file, and options that are not plain data.
        if path.suffix.lower() == ".onnx" and path.is_file() and path.stat().st_size <= MOST_BYTES:
            content = hashlib.sha256(path.read_bytes()).hexdigest()
            return cache.key(json.dumps([content, _readers_digest(), np.__version__, options]))
    return None


def read(key: str) -> Graph | None:
    content = cache.read(key, GRAPHS)
    return _graph(content) if content else None


def write(key: str, graph: Graph) -> None:
    """A model file unties the weights that different operations share, so such a graph is not kept."""
    if len(graph.nodes) >= FEWEST_NODES:
        with suppress(ModelError):  # It is past the limits of a model file.
            content = model_file.encode(graph, "float32")
            if costs.parameters(_graph(content)) == costs.parameters(graph):
                cache.write(key, content, GRAPHS)


def _graph(content: bytes) -> Graph:
    return model_file.ModelFileReader(_FileInMemory(content)).whole(UnrecordedSettings()).graph
