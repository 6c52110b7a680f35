"""One interface for random draws, so that each initializer is written once.

Under `jit` an initializer draws from a JAX key. On the host it draws from a NumPy generator, because compiling
JAX's generator takes longer than a small fit.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

#: A JAX PRNG key or, outside JAX transformations, a NumPy generator.
type RandomSource = Array | np.random.Generator | KeyGenerator


class KeyGenerator:
    """The methods of `numpy.random.Generator` that initializers use, drawing from a JAX key.

    Values are drawn in float32, so that a key gives the same initialization in either precision.
    """

    def __init__(self, key: Array) -> None:
        self._key = key
        self._draw_count = 0

    def split_key(self) -> Array:
        self._draw_count += 1
        return jax.random.fold_in(self._key, self._draw_count)

    def uniform(self, low: float, high: float, size: tuple[int, ...]) -> Array:
        return jax.random.uniform(self.split_key(), size, jnp.float32, low, high)

    def normal(self, size: tuple[int, ...]) -> Array:
        return jax.random.normal(self.split_key(), size, jnp.float32)


def as_generator(source: RandomSource) -> np.random.Generator | KeyGenerator:
    """Wrap a JAX key in a `KeyGenerator`; return a generator unchanged."""
    return source if isinstance(source, np.random.Generator | KeyGenerator) else KeyGenerator(source)


def draw_key(source: RandomSource) -> Array:
    """Return a new JAX key derived from `source`."""
    generator = as_generator(source)
    if isinstance(generator, KeyGenerator):
        return generator.split_key()
    return jax.random.key(generator.integers(2**31))


def derive_seeds(seed: int, run_indices: range | list[int] | np.ndarray) -> np.ndarray:
    """Return a uint32 seed for each run. A run's seed does not depend on which other runs are requested."""
    return np.array([np.random.SeedSequence([seed, run]).generate_state(1)[0] for run in run_indices], np.uint32)
