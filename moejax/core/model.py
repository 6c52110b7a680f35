"""The protocol of a model that gradient solvers can train."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from moejax.core.batch import Batch, prepare_batch, validate_batch
from moejax.core.tree import PyTree, get_float_dtype


class Model:
    """A log-likelihood that adds over samples. A subclass is a `pytree_dataclass` and defines `sum_log_likelihood`."""

    def validate(self, params: PyTree, batch: Batch) -> Batch:
        """Check the shapes of `params` and `batch`, and return the canonical batch."""
        return validate_batch(batch)

    def sum_log_likelihood(self, params: PyTree, block: Batch) -> Array:
        """Return the weighted total log-likelihood of a block that is canonical and masked."""
        raise NotImplementedError

    def log_likelihood(self, params: PyTree, batch: Batch) -> Array:
        """Compute the weighted total log-likelihood.

        Args:
            params: The model's parameters.
            batch: Features and targets.

        Returns:
            A scalar: the sum over samples, not the mean.
        """
        batch = prepare_batch(self.validate(params, batch), jnp.result_type(get_float_dtype(params)))
        return self.sum_log_likelihood(params, batch)

    def compute_gradient(self, params: PyTree, block: Batch) -> tuple[Array, PyTree]:
        """Return `sum_log_likelihood` and its gradient. Solvers call this, so a model may supply a faster one."""
        return jax.value_and_grad(self.sum_log_likelihood)(params, block)

    def compute_penalty(self, params: PyTree) -> Array:
        """Return the quantity that a solver's `penalty / 2` multiplies; by default the sum of squared parameters."""
        return jnp.asarray(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params)))

    def bind_dropout_key(self, key_data: Array) -> Self:
        """Return the model in training mode, with dropout drawn from `key_data`."""
        return self

    def is_collapsed(self, params: PyTree) -> Array | bool:
        """Return whether a scale parameter has shrunk so far that the likelihood is an artifact."""
        return False

    def count_sample_values(self, batch: Batch) -> int:
        """Estimate how many intermediate values a gradient holds for each sample."""
        return 128
