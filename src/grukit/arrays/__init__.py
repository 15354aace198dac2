"""What the layers of torch, JAX and Keras share: checks, first weights, and equations as array operations."""
