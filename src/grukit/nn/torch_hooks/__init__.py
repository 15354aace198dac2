"""How layers meet torch: autograd, custom operators, ONNX export, other tools, and the private names."""
