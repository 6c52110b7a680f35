"""The parameters of a Gaussian mixture, its density and sampling. Helpers here take feature-major arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from moejax.core.batch import as_array, check_features
from moejax.core.linalg import cholesky, einsum, invert_lower, solve_lower
from moejax.core.numerics import HALF_LOG_2PI, LOG_ZERO, logsumexp, normalize_log_joint, sum_squares
from moejax.core.tree import AnyArray

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")


class GMMParams(NamedTuple):
    """A Gaussian mixture. A component of weight 0 is inactive, so the number of components can vary under `vmap`.

    Attributes:
        weights: `(n_components,)`.
        means: `(n_components, n_features)`.
        whitening: `P`, where `P'P` is the precision. It is lower triangular, `(n_components, n_features, n_features)`,
            for full and tied covariances, and its diagonal, `(n_components, n_features)`, for the other types.
    """

    weights: AnyArray
    means: AnyArray
    whitening: AnyArray

    @property
    def is_full(self) -> bool:
        """Whether `whitening` holds matrices and not diagonals."""
        return self.whitening.ndim > self.means.ndim


def has_matrix_covariance(covariance_type: str) -> bool:
    """Return whether `covariance_type` is stored as matrices. Raise `ValueError` if it is unknown."""
    if covariance_type not in COVARIANCE_TYPES:
        raise ValueError(f"covariance_type must be one of {COVARIANCE_TYPES}; got {covariance_type!r}.")
    return covariance_type in ("full", "tied")


def check_params(params: GMMParams, covariance_type: str | None = None) -> None:
    """Raise unless `params` is one mixture, without a run axis, that can have `covariance_type`."""
    if not isinstance(params, GMMParams):
        raise TypeError(f"params must be GMMParams, such as solution.params; got {type(params).__name__}.")
    weights, means, whitening = map(np.shape, params)
    if len(means) != 2 or weights != means[:1] or whitening not in (means, (*means, means[-1])):
        raise ValueError(
            f"params must be one mixture; got weights {weights}, means {means} and whitening {whitening}. "
            "Use select_best or vmap for a batch of mixtures."
        )
    if covariance_type is not None and has_matrix_covariance(covariance_type) != params.is_full:
        raise ValueError(
            f"covariance_type={covariance_type!r} does not match params with "
            f"{'full' if params.is_full else 'diagonal'} covariances. Initialize with the same covariance_type."
        )


def create_params(
    weights: Float[Array, " n_components"],
    means: Float[Array, "n_components n_features"],
    covariances: Float[Array, "n_components n_features *n_features"],
) -> GMMParams:
    """Create a mixture from its covariances.

    Args:
        weights: The mixing proportions.
        means: The component means.
        covariances: One matrix, or one vector of variances, for each component.

    Returns:
        The parameters.
    """
    params = GMMParams(*(jnp.asarray(as_array(values)) * 1.0 for values in (weights, means, covariances)))
    check_params(params)
    whitening = invert_lower(cholesky(params.whitening)) if params.is_full else params.whitening**-0.5
    return params._replace(whitening=whitening)


def get_covariances(params: GMMParams) -> Float[Array, "... n_features"]:
    """Compute the covariances.

    Args:
        params: A mixture, with any leading run axes.

    Returns:
        A matrix for each component or, for the types `"diag"` and `"spherical"`, a vector of variances.
    """
    if not params.is_full:
        return jnp.asarray(params.whitening) ** -2
    factors = invert_lower(jnp.asarray(params.whitening))
    return einsum("...ij,...kj->...ik", factors, factors)


def convert_to_full(params: GMMParams) -> GMMParams:
    """Return the same mixture with a matrix for each component's `whitening`."""
    return params if params.is_full else params._replace(whitening=jax.vmap(jnp.diag)(params.whitening))


def whiten(params: GMMParams, deviations: Array) -> Array:
    """Multiply deviations from the means, `(n_components, n_features, n)`, by each component's `P`."""
    if params.is_full:
        return einsum("kij,kjn->kin", params.whitening, deviations)
    return params.whitening[..., None] * deviations


def unwhiten(params: GMMParams, z: Array) -> Array:
    """Invert `whiten`."""
    return solve_lower(params.whitening, z) if params.is_full else z / params.whitening[..., None]


def whiten_samples(params: GMMParams, x: Array) -> Array:
    """Map `(n_features, n_samples)` to each component's coordinates, `(n_components, n_features, n_samples)`."""
    return whiten(params, x[None] - params.means[..., None])


def get_precision_diagonals(params: GMMParams) -> AnyArray:
    return (params.whitening**2).sum(-2) if params.is_full else params.whitening**2


def compute_log_determinants(params: GMMParams) -> Array:
    """Return `log |P|` for each component."""
    diagonals = jnp.diagonal(params.whitening, axis1=1, axis2=2) if params.is_full else params.whitening
    return jnp.log(diagonals).sum(1)


def compute_log_coefficients(params: GMMParams) -> Array:
    """Return the log of each component's weight times its normalizing constant."""
    is_active = params.weights > 0
    log_weights = jnp.where(is_active, jnp.log(jnp.where(is_active, params.weights, 1)), LOG_ZERO)
    return log_weights + compute_log_determinants(params) - params.means.shape[1] * HALF_LOG_2PI


def compute_log_joint(params: GMMParams, x: Array) -> Array:
    """Return `log p(component, x)`, `(n_components, n_samples)`, for samples-first `x`."""
    check_params(params)
    x = jnp.asarray(check_features(x, params.means.shape[1]))
    return compute_log_coefficients(params)[:, None] - 0.5 * sum_squares(whiten_samples(params, x.T))


def log_prob(params: GMMParams, x: Float[Array, "n_samples n_features"]) -> Float[Array, " n_samples"]:
    """Compute the log density `log sum_k w_k N(x | mean_k, covariance_k)`.

    Args:
        params: The mixture.
        x: The samples.

    Returns:
        The log density of each sample.

    Example:
        >>> params = create_params([1.0], [[0.0]], [[1.0]])
        >>> round(float(log_prob(params, [[0.0]])[0]), 4)
        -0.9189
    """
    return logsumexp(compute_log_joint(params, x))


def predict_proba(params: GMMParams, x: Float[Array, "n_samples n_features"]) -> Float[Array, "n_samples n_components"]:
    """Compute the responsibilities `p(component | x)`.

    Args:
        params: The mixture.
        x: The samples.

    Returns:
        Probabilities that sum to 1 for each sample.
    """
    return normalize_log_joint(compute_log_joint(params, x))[1].T


def sample_with_components(key: Array, params: GMMParams, n_samples: int) -> tuple[Array, Array]:
    """Return `sample`'s draws and the index of the component that generated each."""
    check_params(params)
    component_key, noise_key = jax.random.split(key)
    params = jax.tree.map(jnp.asarray, params)
    n_components, n_features = params.means.shape
    components = jax.random.choice(component_key, n_components, (n_samples,), p=params.weights)
    noise = jax.random.normal(noise_key, (n_features, n_samples), params.means.dtype)

    def fill_component(x: Array, indexed_component: tuple[Array, GMMParams]) -> tuple[Array, None]:
        index, component = indexed_component
        deviations = unwhiten(jax.tree.map(lambda leaf: leaf[None], component), noise[None])[0]
        return jnp.where((components == index)[None], deviations + component.means[:, None], x), None

    return jax.lax.scan(fill_component, noise, (jnp.arange(n_components), params))[0].T, components


def sample(key: Array, params: GMMParams, n_samples: int) -> Float[Array, "n_samples n_features"]:
    """Draw independent samples from the mixture.

    Args:
        key: A PRNG key.
        params: The mixture.
        n_samples: The number of samples; static under `jit`.

    Returns:
        The samples.
    """
    return sample_with_components(key, params, n_samples)[0]
