"""What runs one layer, behind one interface: the CPU kernels, Triton, cuDNN, or plain torch operations."""
