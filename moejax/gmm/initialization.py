"""Initial Gaussian mixtures from k-means on a standardized subsample."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.batch import Batch, prepare_batch, validate_batch
from moejax.core.blocks import round_up_to_power_of_two
from moejax.core.tree import AnyArray, Scalar, get_namespace
from moejax.gmm.distribution import GMMParams, has_matrix_covariance
from moejax.gmm.kmeans import Clustering, cluster_samples
from moejax.gmm.scaling import FeatureScale, compute_variance_floor, estimate_feature_scale, standardize
from moejax.gmm.subsampling import build_coreset, compute_sort_keys

#: For each method: whether seeds are drawn by squared distance, and the maximum number of Lloyd iterations.
INIT_METHODS = {"kmeans": (True, 50), "k-means++": (True, 0), "random_from_data": (False, 0), "random": (False, 0)}
#: Uniform draws stay inside this range, so that rounding cannot select a sample of weight 0.
UNIFORM_RANGE = (1e-6, 1 - 1e-5)


def get_subsample_size(n_components: int, min_size: int = 2048) -> int:
    """Return the number of samples on which k-means runs."""
    return min(32768, max(min_size, round_up_to_power_of_two(128 * n_components)))


def get_draw_shape(n_components: int) -> tuple[int, int, int]:
    """Return the number of k-means attempts, of centers, and of candidates for each center."""
    return 1 if n_components < 3 else 4, n_components, 2 + int(np.log(n_components))


def sort_samples(z: AnyArray, weight: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Put standardized feature-major samples in a canonical order, and scale the largest weight to 1."""
    xp = get_namespace(z, weight)
    order = xp.argsort(compute_sort_keys(z, weight))
    weight = xp.take_along_axis(weight, order, -1)
    return xp.take_along_axis(z, order[..., None, :], -1), weight / weight.max(-1, keepdims=True)


def convert_clustering(
    clustering: Clustering,
    feature_scale: FeatureScale,
    added_variance: AnyArray,
    n_active: AnyArray,
    sample_count: AnyArray,
    covariance_type: str,
    method: str,
) -> GMMParams:
    """Turn clusters of standardized samples into a mixture with their pooled diagonal covariance.

    All arrays may have the same leading run axes.
    """
    xp = get_namespace(clustering)
    centers, weights, variances = clustering
    if method == "random":
        # Random responsibilities put every mean within about a standard error of the grand mean.
        grand_mean = (weights[..., None] * centers).sum(-2, keepdims=True)
        variances = variances + (weights[..., None] * (centers - grand_mean) ** 2).sum(-2)
        centers = grand_mean + (centers - grand_mean) / xp.sqrt(sample_count)[..., None, None].astype(centers.dtype)
    component_index = xp.broadcast_to(xp.arange(weights.shape[-1]), weights.shape)
    weights = xp.where(component_index < xp.asarray(n_active)[..., None], weights + 1e-12, 0)
    means = feature_scale.center[..., None, :] + feature_scale.scale[..., None, :] * centers
    variances = variances * feature_scale.scale**2 + added_variance
    if covariance_type == "spherical":
        variances = xp.broadcast_to(variances.mean(-1, keepdims=True), variances.shape)
    whitening = xp.broadcast_to(variances[..., None, :] ** -0.5, means.shape)
    if has_matrix_covariance(covariance_type):
        identity = xp.eye(means.shape[-1], dtype=means.dtype)
        whitening = whitening[..., None] * xp.broadcast_to(identity, (*means.shape, len(identity)))
    return GMMParams(weights, means, whitening)


def init_params(
    key: Array,
    batch: Batch,
    n_components: int,
    *,
    covariance_type: str = "full",
    n_active: Scalar = None,
    method: str = "kmeans",
    added_variance: Scalar = 0.0,
) -> GMMParams:
    """Initialize a mixture. The result depends neither on the features' units nor on the order of the samples.

    Args:
        key: A PRNG key.
        batch: The samples `x` and, optionally, `sample_weight`.
        n_components: The number of components; static under `jit`.
        covariance_type: `"full"`, `"tied"`, `"diag"` or `"spherical"`.
        n_active: How many components have positive weight; by default all. It may be traced.
        method: `"kmeans"`, `"k-means++"`, `"random_from_data"` or `"random"`, as in scikit-learn.
        added_variance: Added to the initial variances, beyond the default floor.

    Returns:
        The initial parameters. They have zero derivative with respect to the batch.

    References:
        Arthur and Vassilvitskii (2007).
    """
    batch = validate_batch(batch)
    has_matrix_covariance(covariance_type)
    if method not in INIT_METHODS:
        raise ValueError(f"method must be one of {tuple(INIT_METHODS)}; got {method!r}.")
    if not 1 <= n_components <= batch.n_samples:
        raise ValueError(f"n_components must be from 1 to n_samples={batch.n_samples}; got {n_components}.")
    batch = Batch(batch.x, sample_weight=batch.sample_weight)
    n_active = n_components if n_active is None else n_active
    return _init_params(key, batch, n_active, added_variance, int(n_components), covariance_type, method)


@partial(jax.jit, static_argnames=("n_components", "covariance_type", "method"))
def _init_params(
    key: Array,
    batch: Batch,
    n_active: Scalar,
    added_variance: Scalar,
    n_components: int,
    covariance_type: str,
    method: str,
) -> GMMParams:
    dtype = jnp.promote_types(jnp.result_type(batch.x, float), jnp.float32)
    batch, added_variance = jax.lax.stop_gradient((prepare_batch(batch, dtype), added_variance))
    x, weight = build_coreset(batch.x, batch.sample_weight, get_subsample_size(n_components))
    feature_scale = estimate_feature_scale(x.T, weight)
    z, weight = sort_samples(standardize(x.T, weight, feature_scale), weight)
    uniforms = jax.random.uniform(key, get_draw_shape(n_components), jnp.float32, *UNIFORM_RANGE).astype(dtype)
    clustering = cluster_samples(z, weight, uniforms, n_active, *INIT_METHODS[method])
    floor = compute_variance_floor(z, weight, feature_scale, "diag", None, dtype).variance
    variance = floor + jnp.asarray(added_variance, dtype)
    sample_count = jnp.count_nonzero(weight)
    return convert_clustering(clustering, feature_scale, variance, n_active, sample_count, covariance_type, method)
