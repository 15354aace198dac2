"""The forecast task and its model."""
