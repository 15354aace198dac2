"""The inputs of classify, tag, regress and transcribe: texts, recordings and arrays."""
