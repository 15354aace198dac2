"""Generators of the inner loops: matrix products, fused pointwise loops, and the scan forward and backward."""
