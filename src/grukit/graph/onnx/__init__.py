"""The one lowering to ONNX, which `grukit.save` and both of torch's exporters use."""
