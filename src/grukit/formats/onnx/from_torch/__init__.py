"""Any torch module as a graph, by way of the ONNX nodes that torch exports for it."""
