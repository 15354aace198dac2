"""ONNX tensors whose batch and time stay free, and their translation into frames."""
