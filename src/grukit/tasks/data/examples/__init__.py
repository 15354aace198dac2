"""Labelled examples (texts, recordings or sequences of numbers) from tables, folders, arrays and memory."""
