"""The translate task and its model."""
