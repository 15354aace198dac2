"""How threads share a call: the cost model, thread groups, and the pool."""
