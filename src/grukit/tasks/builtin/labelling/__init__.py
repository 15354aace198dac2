"""The tasks that give a class or a number to each sequence, or to each of its steps: classify, tag and regress."""
