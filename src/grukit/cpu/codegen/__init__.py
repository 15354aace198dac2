"""The IR builder, elementary functions, targets, and the compiler with its cache."""
