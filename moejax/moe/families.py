"""The families of regressions."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.numerics import HALF_LOG_2PI, compute_log1p, compute_log_gamma
from moejax.core.tree import AnyArray, Scalar, get_namespace, pytree_dataclass
from moejax.moe.family import Family, FamilyParams, clip_params, sum_to_shape

#: A larger log rate would overflow, and turn its expert's zero responsibility into a NaN gradient.
MAX_LOG_RATE = 60.0


def _get_max_log_shape(values: Array) -> float:
    """Return the largest log of a shape parameter at which differences of log-gamma values keep half their digits."""
    return -0.45 * float(np.log(jnp.finfo(values.dtype).eps))


@pytree_dataclass
class Gaussian(Family):
    """Normal errors, with a learned `log_scale` for each expert and output.

    Args:
        min_log_scale: A lower bound that keeps the likelihood of an exact fit finite.
    """

    min_log_scale: Scalar = -14.0

    is_location_scale: ClassVar[bool] = True

    def log_prob(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        z = (y - outputs) * jnp.exp(-params["log_scale"])
        return -(0.5 * z**2 + (params["log_scale"] + HALF_LOG_2PI)).sum(axis)

    def init_params(self, residual_std: AnyArray) -> FamilyParams:
        return {"log_scale": get_namespace(residual_std).log(residual_std)}

    def constrain_params(self, params: FamilyParams) -> FamilyParams:
        return clip_params(params, log_scale=(self.min_log_scale, np.inf))

    def update_params(self, params: FamilyParams, scores: dict[str, tuple], count: Array, gain: Array) -> FamilyParams:
        count, gain = (sum_to_shape(values, params["log_scale"]) for values in (count, gain))
        # The mean squared residual that remains after the step, in units of the current variance.
        variance_ratio = (scores["log_scale"][0] + count - 2 * gain) / jnp.maximum(count, 1e-10)
        change = jnp.where(count > 1e-10, 0.5 * jnp.log(jnp.maximum(variance_ratio, 1e-4)), 0)
        return {"log_scale": params["log_scale"] + change}

    def describe_distribution(self, mean: np.ndarray, exposure: Any, params: FamilyParams) -> tuple[str, tuple]:
        return "norm", (mean, np.exp(params["log_scale"]))


@pytree_dataclass
class StudentT(Family):
    """Heavy-tailed errors, with a learned `log_scale` and `log_dof` for each expert and output.

    Args:
        min_log_scale: A lower bound that keeps the likelihood of an exact fit finite.

    References:
        Lange, Little and Taylor (1989).
    """

    min_log_scale: Scalar = -14.0

    is_location_scale: ClassVar[bool] = True

    def log_prob(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        log_scale, half_dof = params["log_scale"], 0.5 * jnp.exp(params["log_dof"])
        constant = (
            compute_log_gamma(half_dof + 0.5)
            - compute_log_gamma(half_dof)
            - 0.5 * jnp.log(half_dof)
            - HALF_LOG_2PI
            - log_scale
        )
        squares = ((y - outputs) * jnp.exp(-log_scale - 0.5 * params["log_dof"])) ** 2
        return (constant - (half_dof + 0.5) * compute_log1p(squares)).sum(axis)

    def init_params(self, residual_std: AnyArray) -> FamilyParams:
        return {"log_scale": get_namespace(residual_std).log(0.8 * residual_std), "log_dof": 0 * residual_std + 2}

    def constrain_params(self, params: FamilyParams) -> FamilyParams:
        max_log_dof = _get_max_log_shape(params["log_dof"])
        return clip_params(params, log_scale=(self.min_log_scale, np.inf), log_dof=(-1.0, max_log_dof))

    def describe_distribution(self, mean: np.ndarray, exposure: Any, params: FamilyParams) -> tuple[str, tuple]:
        return "t", (np.exp(params["log_dof"]), mean, np.exp(params["log_scale"]))


class _LogLinkFamily(Family):
    """`Batch.exposure` is an offset on the log scale."""

    exposure_name: ClassVar[str | None] = "offset"

    def compute_mean(self, outputs: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        return jnp.exp(outputs + exposure)


@pytree_dataclass
class Gamma(_LogLinkFamily):
    """Positive targets with a log link. The learned `log_scale` is that of the coefficient of variation."""

    support: ClassVar[str] = "positive numbers"

    def is_valid_target(self, y: AnyArray, exposure: AnyArray, n_outputs: int, axis: int = -1) -> AnyArray:
        return y > 0

    def log_prob(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        log_shape, log_y = -2 * params["log_scale"], jnp.log(jnp.where(y > 0, y, 1))
        shape, log_ratio = jnp.exp(log_shape), jnp.minimum(log_y - outputs - exposure, MAX_LOG_RATE / 3)
        return (shape * (log_ratio - jnp.exp(log_ratio) + log_shape) - compute_log_gamma(shape) - log_y).sum(axis)

    def apply_link(self, y: AnyArray, exposure: AnyArray) -> AnyArray:
        xp = get_namespace(y, exposure)
        return xp.log(xp.where(y > 0, y, 1)) - exposure

    def init_params(self, residual_std: AnyArray) -> FamilyParams:
        return {"log_scale": 0.5 * get_namespace(residual_std).log(residual_std**2 / (1 + 0.5 * residual_std))}

    def constrain_params(self, params: FamilyParams) -> FamilyParams:
        return clip_params(params, log_scale=(-0.7 * _get_max_log_shape(params["log_scale"]), 5.0))

    def describe_distribution(self, mean: np.ndarray, exposure: Any, params: FamilyParams) -> tuple[str, tuple]:
        shape = np.exp(-2 * params["log_scale"])
        return "gamma", (shape, 0, mean / shape)


@pytree_dataclass
class Poisson(_LogLinkFamily):
    """Counts with a log link. `Batch.exposure` is an offset on the log scale; by default 0."""

    support: ClassVar[str] = "non-negative integers"
    is_discrete: ClassVar[bool] = True

    def is_valid_target(self, y: AnyArray, exposure: AnyArray, n_outputs: int, axis: int = -1) -> AnyArray:
        return (y >= 0) & (y == y.round())

    def log_prob(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        log_rate = jnp.minimum(outputs + exposure, MAX_LOG_RATE)
        return (y * log_rate - jnp.exp(log_rate) - compute_log_gamma(y + 1)).sum(axis)

    def apply_link(self, y: AnyArray, exposure: AnyArray) -> AnyArray:
        return get_namespace(y, exposure).log(y + 0.5) - exposure

    def describe_distribution(self, mean: np.ndarray, exposure: Any, params: FamilyParams) -> tuple[str, tuple]:
        return "poisson", (mean,)


@pytree_dataclass
class NegativeBinomial(Poisson):
    """Overdispersed counts, of variance `mean + dispersion * mean^2`, with a learned `log_dispersion`."""

    def log_prob(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        size = jnp.exp(-params["log_dispersion"])
        log_odds = jnp.minimum(outputs + exposure + params["log_dispersion"], MAX_LOG_RATE / 2)
        log_coefficient = compute_log_gamma(y + size) - compute_log_gamma(size) - compute_log_gamma(y + 1)
        return (log_coefficient + y * log_odds - (y + size) * compute_log1p(jnp.exp(log_odds))).sum(axis)

    def init_params(self, residual_std: AnyArray) -> FamilyParams:
        return {"log_dispersion": get_namespace(residual_std).log(0.3 * residual_std**2 + 1e-3)}

    def constrain_params(self, params: FamilyParams) -> FamilyParams:
        return clip_params(params, log_dispersion=(-_get_max_log_shape(params["log_dispersion"]), 10.0))

    def describe_distribution(self, mean: np.ndarray, exposure: Any, params: FamilyParams) -> tuple[str, tuple]:
        size = np.exp(-params["log_dispersion"])
        return "nbinom", (size, size / (size + mean))


@pytree_dataclass
class Binomial(Family):
    """Successes with a logit link. `Batch.exposure` is the number of trials; by default 1."""

    exposure_name: ClassVar[str | None] = "trials"
    default_exposure: ClassVar[float] = 1.0
    support: ClassVar[str] = "integers from 0 to the number of trials"
    is_discrete: ClassVar[bool] = True

    def is_valid_target(self, y: AnyArray, exposure: AnyArray, n_outputs: int, axis: int = -1) -> AnyArray:
        return (y >= 0) & (y <= exposure) & (y == y.round())

    def log_prob(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        log_coefficient = (
            compute_log_gamma(exposure + 1) - compute_log_gamma(y + 1) - compute_log_gamma(exposure - y + 1)
        )
        return (y * outputs - exposure * jax.nn.softplus(outputs) + log_coefficient).sum(axis)

    def compute_mean(self, outputs: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        return exposure * jax.nn.sigmoid(outputs)

    def apply_link(self, y: AnyArray, exposure: AnyArray) -> AnyArray:
        return get_namespace(y, exposure).log((y + 0.5) / (exposure - y + 0.5))

    def describe_distribution(self, mean: np.ndarray, exposure: Any, params: FamilyParams) -> tuple[str, tuple]:
        return "binom", (exposure.astype(int), np.clip(mean / np.maximum(exposure, 1), 0, 1))
