"""Turns the NumPy and torch code of a task into a graph, by running it on stand-ins for its arrays.

So a feature or a model is written once, for training and for the model file.
"""
