"""State dicts of PyTorch and SpeechBrain."""
