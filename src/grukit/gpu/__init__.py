"""From a cell's plan to Triton kernels. Only `launch` imports Triton; the rest writes text."""
