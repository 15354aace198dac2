"""Any cell as a function of JAX arrays. On a CPU it runs grukit's kernels, and elsewhere a `lax.scan`.

`init` draws a cell's weights, and `run` takes it through a batch of sequences.
"""

from grukit.extras import needs

with needs("jax", "grukit.jax"):
    from grukit.jax.functions import init, run, update_statistics

__all__ = ["init", "run", "update_statistics"]
