"""A rule for each ONNX operator, by kind. Importing this package fills the table of rules."""

from grukit.formats.onnx.operators import (
    indexing,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    shapes,
    spectra,
    windows,
)

__all__ = ["indexing", "norms", "pointwise", "products", "recurrent", "reductions", "shapes", "spectra", "windows"]
