"""The kernels of one frame of a graph."""
