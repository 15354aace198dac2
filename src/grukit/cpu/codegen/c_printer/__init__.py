"""Prints what the IR builder emits as portable C99, so that the C source and the objects have the same kernels.

`parsing` turns the IR into a tree of statements, `simplifying` removes what a compiler would warn of, `lane_loops`
groups vector instructions into loops over their lanes, and `printing` writes that in the words of `spelling`.
"""
