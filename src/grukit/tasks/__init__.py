"""Training on people's own files: one trainer, and one module for each task."""
