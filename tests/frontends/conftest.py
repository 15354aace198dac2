import pytest


@pytest.fixture
def x64():
    import jax  # not at the top, because the Keras layers are also tested where JAX is absent

    with jax.enable_x64():
        yield
