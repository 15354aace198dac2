"""What `grukit compile` does: a model becomes files that run without Python, and those are checked against it."""
