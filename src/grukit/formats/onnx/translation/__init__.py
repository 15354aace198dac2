"""From the nodes of an ONNX graph to a model: which axes are time and batch, loops as cells, and layers in a row."""
