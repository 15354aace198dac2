"""Turning the layers of a Keras model into the operations of a graph."""
