"""From the user's features to the network's inputs, and on to the space of the Gaussians."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moejax.core.linalg import einsum
from moejax.core.tree import AnyArray


class FeatureTransform(NamedTuple):
    """An optional logarithm, standardization and a linear projection.

    Attributes:
        log_threshold: A feature whose threshold is positive is taken in logs, continued as a straight line below the
            threshold. `None` takes no logs.
        mean: Subtracted next, `(n_features,)`.
        std: The divisor that follows, which gives the inputs.
        projection: `(n_dimensions, n_features)`. It whitens the inputs within classes and drops null directions.
    """

    log_threshold: AnyArray
    mean: AnyArray
    std: AnyArray
    projection: AnyArray


def standardize_features(transform: FeatureTransform, x: Array) -> Array:
    """Return the standardized inputs for `(n_samples, n_features)`, in the same shape."""
    x = x.T
    if transform.log_threshold is not None:
        is_logarithmic = transform.log_threshold[:, None] > 0
        threshold = jnp.where(is_logarithmic, transform.log_threshold[:, None], 1)
        x = jnp.where(is_logarithmic, jnp.log(jnp.maximum(x, threshold)) + jnp.minimum(x / threshold - 1, 0), x)
    return ((x - transform.mean[:, None]) / transform.std[:, None]).T


def project_features(transform: FeatureTransform, x: Array) -> Array:
    """Return the samples in the space of the Gaussians, `(n_samples, n_dimensions)`."""
    return einsum("df,fn->dn", transform.projection, standardize_features(transform, x).T).T
