"""grukit's model file: safetensors, with the graph and each cell's equations as JSON in its metadata."""

from grukit.formats.model_file.description import DESCRIPTION
from grukit.formats.model_file.reader import ModelFileReader
from grukit.formats.model_file.writer import encode

__all__ = ["DESCRIPTION", "ModelFileReader", "encode"]
