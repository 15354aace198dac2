"""What a run's model needs around it that is no graph: texts and tables in, and labels, texts and columns out."""
