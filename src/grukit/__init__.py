"""Gated recurrent units from their equations."""

__version__ = "0.1.0"
