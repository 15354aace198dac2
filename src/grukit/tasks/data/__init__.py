"""Readers and splits: files go in, and arrays, texts and examples come out."""
