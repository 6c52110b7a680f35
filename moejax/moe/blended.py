"""Gaussian experts whose parameters, not outputs, the gate blends.

Speakers vary along a continuum. Averaging two experts' outputs gives a vowel with two modes, whereas averaging
their means gives the vowel of an intermediate speaker.
"""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.batch import Batch, validate_batch
from moejax.core.linalg import matmul
from moejax.core.model import Model
from moejax.core.numerics import encode_one_hot, logsumexp
from moejax.core.random import RandomSource, as_generator
from moejax.core.tree import PyTree, Scalar, get_float_dtype, get_namespace, pytree_dataclass, static_field
from moejax.moe.networks import MLP


@pytree_dataclass
class BlendedExperts(Model):
    """A Bayes classifier with equal priors and Student-t class densities, for standardized features.

    Args:
        n_experts: The number of experts, each with its own mean for every class.
        n_classes: The number of classes.
        n_modes: The densities summed for each class. They represent what the gate does not know of the speaker.
        degrees_of_freedom: Of Student's t, whose heavy tails tolerate a mismeasured token.
        generative_weight: The weight of `log p(x, y)` beside `log p(y | x)` in training.
        temperature: Softens the gate until it is nearly linear. A sharp gate memorizes single speakers.
    """

    n_experts: int = static_field()
    n_classes: int = static_field()
    n_modes: int = static_field(default=1)
    _: KW_ONLY
    degrees_of_freedom: Scalar = 8.0
    generative_weight: Scalar = 3.0
    temperature: Scalar = 50.0

    @property
    def gate_network(self) -> MLP:
        return MLP(self.n_experts)

    def init(self, key: RandomSource, batch: Batch) -> PyTree:
        """Start every expert at the origin with unit covariance."""
        generator, n_features, dtype = as_generator(key), batch.n_features, get_float_dtype(batch.x)
        modes = 0.1 * generator.normal(size=(self.n_modes, 1, n_features)).astype(dtype)
        return {
            "gate": self.gate_network.init_copies(generator, 1, batch.gate_x.shape[1], dtype),
            "means": np.zeros((self.n_classes, n_features), dtype),
            "mode_offsets": get_namespace(modes).tile(modes, (1, self.n_classes, 1)),
            "mode_logits": np.zeros(self.n_modes, dtype),
            "shared_offsets": np.zeros((n_features, self.n_experts), dtype),
            "class_offsets": np.zeros((self.n_classes, n_features, self.n_experts), dtype),
            "whitening": np.zeros((self.n_classes, n_features, n_features), dtype),
        }

    def compute_log_densities(self, params: PyTree, block: Batch) -> Array:
        """Return `log p(x | class, gate_x)` up to a constant, `(n_classes, n_samples)`."""
        n_features, freedom = block.n_features, self.degrees_of_freedom
        logits = self.gate_network.apply_copies(params["gate"], block.gate_x.T)[0]
        blend = self.temperature * (self.n_experts * jax.nn.softmax(logits / self.temperature, 0) - 1)
        offsets = params["shared_offsets"][None] + params["class_offsets"]
        centers = params["means"][None] + params["mode_offsets"]
        # One feature at a time, because XLA does not vectorize slices of one large array.
        deviations = [
            (feature[None] - matmul(offsets[:, j], blend))[None] - centers[..., j, None]
            for j, feature in enumerate(block.x.T)
        ]
        log_diagonal = jnp.diagonal(params["whitening"], axis1=1, axis2=2)
        whitening = jnp.tril(params["whitening"], -1) + jax.vmap(jnp.diag)(jnp.exp(log_diagonal))
        z = [sum(whitening[None, :, i, j, None] * deviations[j] for j in range(i + 1)) for i in range(n_features)]
        log_kernels = -0.5 * (freedom + n_features) * jnp.log(1 + sum(part**2 for part in z) / freedom)
        log_mode_weights = jax.nn.log_softmax(params["mode_logits"])[:, None, None]
        return logsumexp(log_kernels + log_mode_weights) + log_diagonal.sum(1, keepdims=True)

    def sum_log_likelihood(self, params: PyTree, block: Batch) -> Array:
        """Return the total of `log p(y | x) + generative_weight * log p(x, y)`."""
        log_densities = self.compute_log_densities(params, block)
        target_density = (log_densities * encode_one_hot(block.y.T, self.n_classes)).sum(0)
        return block.sample_weight @ ((1 + self.generative_weight) * target_density - logsumexp(log_densities))

    def predict(self, params: PyTree, batch: Batch) -> Array:
        """Return class probabilities, `(n_samples, n_classes)`."""
        return jax.nn.softmax(self.compute_log_densities(params, validate_batch(batch)), 0).T

    def compute_penalty(self, params: PyTree) -> Array:
        """Shrink the experts towards one shared set of classes."""
        mode_spread = ((params["mode_offsets"] - params["mode_offsets"].mean(1, keepdims=True)) ** 2).sum()
        gate = (self.gate_network.get_output_weights(params["gate"]) ** 2).sum()
        offsets = (params["class_offsets"] ** 2).sum() + 0.001 * (params["shared_offsets"] ** 2).sum()
        return offsets + 0.1 * (mode_spread + gate)

    def count_sample_values(self, batch: Batch) -> int:
        return max(128, 4 * self.n_modes * self.n_classes)
