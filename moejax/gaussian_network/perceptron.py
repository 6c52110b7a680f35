"""The quadratic perceptron, and its duality with Gaussian mixtures."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from moejax.core.batch import Batch, check_features, validate_batch
from moejax.core.linalg import einsum
from moejax.core.model import Model
from moejax.core.numerics import encode_one_hot, prepend_ones
from moejax.core.tree import PyTree, pytree_dataclass, static_field
from moejax.gmm.distribution import GMMParams, compute_log_coefficients, convert_to_full, whiten


@pytree_dataclass
class QuadraticPerceptron(Model):
    """`h_i = exp(-x' A_i x)` and `output_j = h' B_j h`, with a constant 1 before `x` and before `h`.

    Its parameters are `"hidden"` (the `A_i`) and `"output"` (the `B_j`). Its log-likelihood is minus half the squared
    error against one-hot targets, and any gradient solver trains it.

    Args:
        n_hidden: The number of hidden units.
        n_classes: The number of outputs.

    References:
        Bijl and Fallside (1990), equations 1 and 2.
    """

    n_hidden: int = static_field()
    n_classes: int = static_field()

    def init(self, key: Array, batch: Batch) -> PyTree:
        """Initialize `n_hidden` Gaussian units with identity covariance and means drawn from N(0, I)."""
        batch = validate_batch(batch)
        dtype = jnp.result_type(batch.x, float)
        means = jax.random.normal(key, (self.n_hidden, batch.n_features), jnp.float32).astype(dtype)
        hidden = _compute_quadratic_forms(GMMParams(None, means, jnp.ones_like(means)))
        return {"hidden": hidden, "output": jnp.zeros((self.n_classes, self.n_hidden + 1, self.n_hidden + 1), dtype)}

    def predict(self, params: PyTree, batch: Batch) -> Float[Array, "n_samples n_classes"]:
        """Compute the outputs for `batch.x`."""
        x = prepend_ones(jnp.asarray(check_features(batch.x, params["hidden"].shape[-1] - 1)).T)
        hidden = prepend_ones(jnp.exp(-einsum("in,kij,jn->kn", x, params["hidden"], x)))
        return einsum("in,cij,jn->nc", hidden, params["output"], hidden)

    def sum_log_likelihood(self, params: PyTree, block: Batch) -> Array:
        errors = self.predict(params, block) - encode_one_hot(block.y, self.n_classes, axis=1)
        return -0.5 * (errors**2).sum(1) @ block.sample_weight

    def compute_penalty(self, params: PyTree) -> Array:
        return (params["output"] ** 2).sum()


def _compute_quadratic_forms(params: GMMParams) -> Array:
    """Return `A` such that `(1, x)' A (1, x)` is half the squared Mahalanobis distance."""
    whitening = convert_to_full(params).whitening
    affine = jnp.concatenate([-whiten(params, params.means[..., None]), whitening], 2)
    return 0.5 * einsum("kdi,kdj->kij", affine, affine)


def convert_mixture(params: GMMParams, component_labels: Int[Array, " n_components"], n_classes: int) -> PyTree:
    """Express a Gaussian mixture exactly as a `QuadraticPerceptron`.

    Args:
        params: The mixture.
        component_labels: Each component's class.
        n_classes: The number of classes.

    Returns:
        Parameters under which output `j` is the weighted sum of the densities of class `j`'s components.

    References:
        Bijl and Fallside (1990), equation 4.
    """
    log_normalizers = compute_log_coefficients(params._replace(weights=jnp.ones_like(params.weights)))
    linear = encode_one_hot(jnp.asarray(component_labels, params.means.dtype)[None], n_classes) * params.weights[None]
    size = len(log_normalizers) + 1
    output = jnp.zeros((n_classes, size, size), linear.dtype).at[:, 0, 1:].set(linear)
    hidden = _compute_quadratic_forms(params).at[:, 0, 0].add(-log_normalizers)
    return {"hidden": hidden, "output": 0.5 * (output + output.mT)}
