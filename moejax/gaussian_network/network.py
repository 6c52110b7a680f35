"""The whole pipeline: fit one mixture for each class, solve the readout, adapt to a speaker, predict."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from moejax.adaptation.em import adapt_gmm
from moejax.adaptation.method import Method
from moejax.core.batch import Batch, check_features, prepare_batch, validate_batch
from moejax.core.blocks import reduce_blocks, split_batch
from moejax.core.linalg import cholesky, einsum, invert_lower, matmul
from moejax.core.numerics import encode_one_hot, sum_squares
from moejax.core.solver import Solution, Status
from moejax.core.standardizer import Standardizer
from moejax.core.tree import AnyArray, Scalar, get_namespace
from moejax.gaussian_network.distances import merge_unit_nodes
from moejax.gaussian_network.readout import (
    DEFAULT_RIDGE,
    accumulate_normal_equations,
    compute_hidden_features,
    compute_node_posteriors,
    solve_readout,
)
from moejax.gaussian_network.transform import FeatureTransform, project_features
from moejax.gmm import em as gmm_em
from moejax.gmm.distribution import GMMParams, whiten_samples
from moejax.gmm.kernels import WhitenedKernel


class NetworkParams(NamedTuple):
    """A fitted network.

    Attributes:
        transform: From the features to the space of the Gaussians.
        nodes: All the classes' components as one mixture, in order of class.
        readout: The output weights, `(n_classes, 1 + 2 * n_nodes + n_features)`.
    """

    transform: FeatureTransform
    nodes: GMMParams
    readout: AnyArray


def get_default_covariance_prior(n_dimensions: int) -> float:
    """Return the weight, in samples, with which each covariance is shrunk towards the pooled one."""
    return 4 + n_dimensions**2 / 8


def count_active_components(class_counts: AnyArray, n_components: int, samples_per_component: float) -> AnyArray:
    """Return each class's number of components: one for every `samples_per_component`, from 1 to `n_components`."""
    return get_namespace(class_counts).clip(class_counts // samples_per_component, 1, n_components)


def merge_class_mixtures(mixtures: GMMParams, class_counts: AnyArray) -> GMMParams:
    """Concatenate mixtures that have a leading class axis, weighting each by its class's frequency."""
    frequencies = (class_counts / class_counts.sum()).astype(mixtures.weights.dtype)
    mixtures = mixtures._replace(weights=mixtures.weights * frequencies[:, None])
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), mixtures)


def _fit_transform(batch: Batch, class_weights: Array) -> FeatureTransform:
    """Standardize, and whiten by the pooled within-class covariance."""
    standardizer = Standardizer.fit(batch.x, batch.sample_weight)
    inputs = standardizer.transform(batch.x)
    class_means = matmul(class_weights, inputs) / jnp.maximum(class_weights.sum(1, keepdims=True), 1e-30)
    residuals = inputs - class_means[batch.y[:, 0].astype(jnp.int32)]
    covariance = einsum("n,ni,nj->ij", batch.sample_weight / batch.sample_weight.sum(), residuals, residuals)
    covariance += 1e-4 * jnp.eye(batch.n_features, dtype=covariance.dtype)
    return FeatureTransform(None, *standardizer, invert_lower(cholesky(covariance)))


def fit(
    key: Array,
    batch: Batch,
    n_classes: int,
    n_components: int = 3,
    *,
    solver: gmm_em.EM | None = None,
    ridge: Scalar = DEFAULT_RIDGE,
) -> Solution:
    """Whiten the features, fit a Gaussian mixture to each class, and solve the output weights by least squares.

    Every class reads all the samples through its weights, so the cost grows with `n_classes * n_samples`.
    `GaussianNetworkClassifier` sorts the samples by class on the host and avoids that.

    Args:
        key: A PRNG key for the initialization.
        batch: Features, integer labels `y` from 0, and optionally `sample_weight`.
        n_classes: The number of classes; static under `jit`.
        n_components: The Gaussians for each class; static under `jit`. A rare class uses fewer.
        solver: EM for each class; by default with a covariance prior and `tol=1e-3`.
        ridge: The readout's ridge penalty, relative to the total weight.

    Returns:
        A `Solution` whose `params` are `NetworkParams`. Its loss and history are the weighted means of the classes'
        EM losses; its status and counts are the worst class's.

    Example:
        >>> import jax
        >>> from moejax import Batch, gaussian_network
        >>> y = jax.numpy.arange(200) % 2
        >>> x = jax.random.normal(jax.random.key(0), (200, 2)) + 5 * y[:, None]
        >>> params = gaussian_network.fit(jax.random.key(1), Batch(x, y), n_classes=2).params
        >>> bool((gaussian_network.predict(params, x).argmax(1) == y).all())
        True

    References:
        Bijl and Fallside (1990).
    """
    batch = validate_batch(batch)
    if batch.y is None or batch.y.shape[1] != 1:
        raise ValueError(f"y must hold one integer label for each sample; got shape {np.shape(batch.y)}.")
    if solver is None:
        prior = get_default_covariance_prior(batch.n_features)
        solver = gmm_em.EM(tol=1e-3, max_steps=100, max_momentum=0.0, covariance_prior=prior)
    return _fit(key, Batch(batch.x, batch.y, batch.sample_weight), solver, ridge, n_classes, n_components)


@partial(jax.jit, static_argnames=("n_classes", "n_components"))
def _fit(key: Array, batch: Batch, solver: gmm_em.EM, ridge: Scalar, n_classes: int, n_components: int) -> Solution:
    batch = prepare_batch(batch, jnp.promote_types(jnp.result_type(batch.x, float), jnp.float32))
    is_member = encode_one_hot(batch.y.T, n_classes)
    class_weights = is_member * batch.sample_weight[None]
    class_counts = class_weights.sum(1)
    transform = _fit_transform(batch, class_weights)
    z = project_features(transform, batch.x)

    def fit_class(arguments: tuple[Array, Array, Array]) -> Solution:
        class_key, weight, n_active = arguments
        # A class without samples is fitted to all of them, and then gets weight 0.
        weight = jnp.where(weight.sum() > 0, weight, batch.sample_weight)
        return gmm_em.fit(class_key, Batch(z, sample_weight=weight), n_components, solver=solver, n_active=n_active)

    n_active = count_active_components(class_counts, n_components, 2 * batch.n_features + 10)
    fits = jax.lax.map(fit_class, (jax.random.split(key, n_classes), class_weights, n_active))
    nodes = merge_class_mixtures(fits.params, class_counts)
    blocks = split_batch(batch, 1024 * z.dtype.itemsize)
    gram, cross = reduce_blocks(
        partial(accumulate_normal_equations, WhitenedKernel(), n_classes, (transform, nodes)), blocks
    )
    params = NetworkParams(transform, nodes, solve_readout(gram, cross, ridge))

    frequencies, n_evaluations = class_counts / class_counts.sum(), fits.n_evaluations.max()
    has_failed = (fits.status == Status.NON_FINITE).any() | (is_member.sum(0) != 1).any()
    status = jnp.where(has_failed, Status.NON_FINITE, fits.status.max())
    histories = jnp.where(jnp.isnan(fits.loss_history), fits.loss[:, None], fits.loss_history)
    history = jnp.where(jnp.arange(histories.shape[1]) < n_evaluations, matmul(frequencies, histories), jnp.nan)
    return Solution(params, matmul(frequencies, fits.loss), status, fits.n_iterations.max(), n_evaluations, history)


def _check_samples(params: NetworkParams, x: AnyArray) -> Array:
    return jnp.asarray(check_features(x, params.transform.mean.shape[-1]), jnp.result_type(params.transform.mean))


def predict(params: NetworkParams, x: Float[Array, "n_samples n_features"]) -> Float[Array, "n_samples n_classes"]:
    """Compute the least-squares outputs. They estimate the class probabilities, but may lie outside [0, 1].

    Args:
        params: The network.
        x: The samples.

    Returns:
        One output for each class; the largest is the prediction.
    """
    features = compute_hidden_features(WhitenedKernel(), params.transform, params.nodes, _check_samples(params, x))
    return matmul(params.readout, features).T


def predict_proba(
    params: NetworkParams, x: Float[Array, "n_samples n_features"]
) -> Float[Array, "n_samples n_classes"]:
    """Compute class probabilities by Bayes' rule from the classes' mixtures, without the readout.

    Args:
        params: The network.
        x: The samples.

    Returns:
        Probabilities that sum to 1 for each sample.
    """
    posteriors = compute_node_posteriors(WhitenedKernel(), params.transform, params.nodes, _check_samples(params, x))
    return posteriors.reshape(len(params.readout), -1, posteriors.shape[1]).sum(1).T


def compute_distances(
    params: NetworkParams, x: Float[Array, "n_samples n_features"]
) -> Float[Array, "n_samples n_classes"]:
    """Compute the Mahalanobis distance from each class, leaving out small nodes that lie far from the rest of it.

    Args:
        params: The network.
        x: The samples.

    Returns:
        Distances whose squares are about chi-squared, with `n_features` degrees of freedom, for the class's own tokens.
    """
    z = project_features(params.transform, _check_samples(params, x))
    return jnp.sqrt(sum_squares(whiten_samples(merge_unit_nodes(len(params.readout), params.nodes), z.T))).T


def adapt(params: NetworkParams, batch: Batch, method: Method) -> Solution:
    """Adapt the hidden nodes to one speaker, keeping the readout. `vmap` over `batch` adapts to many.

    Args:
        params: The network.
        batch: The speaker's features and, if known, class labels `y`; -1 marks an unlabelled sample.
        method: A method from `moejax.adaptation`. The paper's is `ML`.

    Returns:
        A `Solution` whose `params` are the adapted `NetworkParams`.
    """
    batch = prepare_batch(batch, jnp.result_type(params.transform.mean), params.transform.mean.shape[-1])
    n_nodes, n_classes = len(params.nodes.weights), len(params.readout)
    batch = batch._replace(x=project_features(params.transform, batch.x))
    solution = adapt_gmm(params.nodes, batch, method, component_labels=np.arange(n_nodes) // (n_nodes // n_classes))
    return solution._replace(params=params._replace(nodes=solution.params))
