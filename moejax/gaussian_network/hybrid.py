"""The emissions of a decoder's states: a Gaussian for each, combined with a perceptron that sees neighboring frames."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from moejax.core.batch import Batch
from moejax.core.model import Model
from moejax.core.numerics import logsumexp
from moejax.core.tree import AnyArray, PyTree, get_namespace, pytree_dataclass, static_field
from moejax.gmm.distribution import GMMParams
from moejax.gmm.kernels import WhitenedKernel

#: The frames that the perceptron sees, relative to the one that it classifies.
CONTEXT_OFFSETS = (-3, 0, 3)
#: The standard deviation of the noise added to its inputs in training. They have unit variance within a state.
INPUT_NOISE = 0.6
#: The weights of the two log-likelihoods. They are far below 1, because neighboring frames overlap.
GAUSSIAN_SCALE, PERCEPTRON_SCALE = 0.11, 0.45


class AcousticModel(NamedTuple):
    """One Gaussian for each state, whose weight is the state's frequency, and the perceptron's two layers."""

    gaussians: GMMParams
    perceptron: PyTree


def stack_context(z: AnyArray, first: AnyArray, last: AnyArray) -> AnyArray:
    """Return each frame beside its neighbors. `first` and `last` are the indices that bound each frame's utterance."""
    xp = get_namespace(z, first, last)
    return xp.hstack([z[xp.clip(xp.arange(len(z)) + offset, first, last)] for offset in CONTEXT_OFFSETS])


@pytree_dataclass
class StateClassifier(Model):
    """A perceptron with a softmax over the states. `network` is a `moe.MLP`."""

    network: Any = static_field()
    noise_key_data: AnyArray = None

    def compute_log_posteriors(self, params: PyTree, x: Array, reverse_only: bool = False) -> Array:
        """Map feature-major inputs to `(n_states, n_samples)`."""
        dropout_key = None
        if self.noise_key_data is not None:
            noise_key, dropout_key = jax.random.split(jax.random.wrap_key_data(self.noise_key_data))
            x += INPUT_NOISE * jax.random.normal(noise_key, x.shape, x.dtype)
        logits = self.network.apply_copies(params, x, dropout_key, reverse_only)[0]
        return logits - logsumexp(logits)[None]

    def sum_log_likelihood(self, params: PyTree, block: Batch) -> Array:
        log_posteriors = self.compute_log_posteriors(params, block.x.T, reverse_only=True)
        is_target = jnp.arange(len(log_posteriors), dtype=block.x.dtype)[:, None] == block.y.T
        return jnp.where(is_target, log_posteriors, 0).sum(0) @ block.sample_weight

    def bind_dropout_key(self, key_data: Array) -> Self:
        return replace(self, noise_key_data=key_data)


def compute_log_emissions(
    classifier: StateClassifier, kernel: WhitenedKernel, model: AcousticModel, z: Array, length: Array
) -> Array:
    """Return `(n_frames, n_states)` for the first `length` frames of `z`, up to a constant for each frame."""
    log_frequencies = jnp.log(model.gaussians.weights)[:, None]
    gaussian = kernel.evaluate(kernel.prepare(model.gaussians), z.T)[0] - log_frequencies
    perceptron = (
        classifier.compute_log_posteriors(model.perceptron, stack_context(z, 0, length - 1).T) - log_frequencies
    )
    return (GAUSSIAN_SCALE * (gaussian - gaussian.max(0, keepdims=True)) + PERCEPTRON_SCALE * perceptron).T
