"""The hidden features, and the outputs that are linear in them. Helpers here return feature-major arrays."""

import jax
import jax.numpy as jnp
from jax import Array

from moejax.core.batch import Batch
from moejax.core.linalg import einsum, matmul
from moejax.core.model import Model
from moejax.core.numerics import encode_one_hot, normalize_log_joint, prepend_ones
from moejax.core.tree import AnyArray, PyTree, Scalar, get_namespace, pytree_dataclass, static_field
from moejax.gaussian_network.transform import FeatureTransform, project_features, standardize_features
from moejax.gmm.distribution import GMMParams, compute_log_determinants
from moejax.gmm.kernels import WhitenedKernel

DEFAULT_RIDGE = 1e-5


def compute_node_posteriors(
    kernel: WhitenedKernel, transform: FeatureTransform, nodes: GMMParams, x: Array, softness: float = 1.0
) -> Array:
    """Return `softmax(softness * log p(node, x))`, `(n_nodes, n_samples)`."""
    log_joint = kernel.evaluate(kernel.prepare(nodes), project_features(transform, x).T)[0]
    return normalize_log_joint(softness * log_joint)[1]


def compute_hidden_features(kernel: WhitenedKernel, transform: FeatureTransform, nodes: GMMParams, x: Array) -> Array:
    """Return a constant, the hidden values, their squares and the inputs, `(n_hidden_features, n_samples)`.

    The hidden values are the nodes' posteriors, softened in many dimensions, where they would be one-hot.
    """
    hidden = compute_node_posteriors(kernel, transform, nodes, x, softness=min(1.0, 8 / nodes.means.shape[1]))
    return prepend_ones(jnp.concatenate([hidden, hidden**2, standardize_features(transform, x).T]))


def accumulate_normal_equations(
    kernel: WhitenedKernel, n_classes: int, params: tuple[FeatureTransform, GMMParams], block: Batch
) -> tuple[Array, Array]:
    """Return one block's part of `F F'` and `F T'`, for hidden features `F` and one-hot targets `T`."""
    features = compute_hidden_features(kernel, *params, block.x)
    weighted = features * block.sample_weight[None]
    return einsum("fn,gn->fg", weighted, features), einsum("fn,cn->fc", weighted, encode_one_hot(block.y.T, n_classes))


def solve_readout(gram: AnyArray, cross: AnyArray, ridge: Scalar = DEFAULT_RIDGE) -> AnyArray:
    """Return the output weights `(n_classes, n_hidden_features)`. `ridge` is relative to the total weight."""
    xp = get_namespace(gram, cross, ridge)
    return xp.linalg.solve(gram + ridge * gram[0, 0] * xp.eye(len(gram), dtype=gram.dtype), cross).T


@pytree_dataclass
class BackpropagatedNetwork(Model):
    """The network under squared error. Gradient solvers update its `means`, `whitening` and `readout` together."""

    transform: FeatureTransform
    node_weights: AnyArray
    kernel: WhitenedKernel = static_field(default=WhitenedKernel())

    def get_nodes(self, params: PyTree) -> GMMParams:
        return GMMParams(self.node_weights, params["means"], get_namespace(params).tril(params["whitening"]))

    def sum_log_likelihood(self, params: PyTree, block: Batch) -> Array:
        transform = jax.lax.stop_gradient(self.transform)
        outputs = matmul(
            params["readout"], compute_hidden_features(self.kernel, transform, self.get_nodes(params), block.x)
        )
        return -0.5 * ((outputs - encode_one_hot(block.y.T, len(outputs))) ** 2).sum(0) @ block.sample_weight

    def compute_penalty(self, params: PyTree) -> Array:
        """Return the nodes' total log volume, in place of weight decay."""
        return -compute_log_determinants(self.get_nodes(params)).sum()
