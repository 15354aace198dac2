"""Whole functions made of kernels, and their entry points from Python and C."""
