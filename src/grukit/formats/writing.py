"""From a network to the content of a file, in the format that the file's name asks for."""

from pathlib import Path

from grukit.extras import needs
from grukit.formats import own
from grukit.graph import Network
from grukit.graph.quantization import PRECISIONS


def is_onnx(path: Path) -> bool:
    if path.suffix.lower() not in (".onnx", ".safetensors"):
        raise ValueError(f"the name {path} must end in .safetensors or .onnx, which chooses the format")
    return path.suffix.lower() == ".onnx"


def encode(network: Network, path: Path, precision: str, lengths: bool) -> bytes:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r:.60}")
    if not is_onnx(path):
        if lengths:
            raise ValueError("lengths is an option of ONNX files: a model from a .safetensors file always takes them")
        return own.encode(network, precision)
    if precision != "float32":
        raise ValueError(f"ONNX files are written in float32: for {precision}, save as .safetensors")
    with needs("onnx", "Writing ONNX files"):
        from grukit.formats.onnx import writer
    return writer.encode(network, lengths)
