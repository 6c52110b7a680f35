"""Families that mix another with a fixed distribution, in a learned proportion that all the experts share."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.numerics import LOG_ZERO, logaddexp
from moejax.core.tree import AnyArray, Scalar, pytree_dataclass
from moejax.moe.family import Family, FamilyParams, clip_params

#: The properties that an inflated family takes from the one that it wraps.
_DELEGATED = ("is_location_scale", "exposure_name", "default_exposure", "support", "is_discrete")


class _InflatedFamily(Family):
    family: Family
    parameter_name: ClassVar[str]
    initial_logit: ClassVar[float]

    def __init_subclass__(cls) -> None:
        for name in _DELEGATED:
            setattr(cls, name, property(lambda self, name=name: getattr(self.family, name)))  # type: ignore[misc]

    def compute_fixed_log_density(self, y: Array) -> Array:
        raise NotImplementedError

    def is_valid_target(self, y: AnyArray, exposure: AnyArray, n_outputs: int, axis: int = -1) -> AnyArray:
        return self.family.is_valid_target(y, exposure, n_outputs, axis)

    def log_prob(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        logit = params[self.parameter_name]
        own = self.family.compute_log_terms(outputs, y, exposure, params)
        return (logaddexp(own, self.compute_fixed_log_density(y) + logit) - jax.nn.softplus(logit)).sum(axis)

    def compute_mean(self, outputs: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        return self.family.compute_mean(outputs, exposure, params, axis)

    def apply_link(self, y: AnyArray, exposure: AnyArray) -> AnyArray:
        return self.family.apply_link(y, exposure)

    def init_params(self, residual_std: AnyArray) -> FamilyParams:
        return self.family.init_params(residual_std) | {self.parameter_name: 0 * residual_std[:1] + self.initial_logit}

    def constrain_params(self, params: FamilyParams) -> FamilyParams:
        return clip_params(self.family.constrain_params(params), **{self.parameter_name: (-20.0, 20.0)})

    def describe_distribution(self, mean: np.ndarray, exposure: Any, params: FamilyParams) -> tuple[str, tuple]:
        return self.family.describe_distribution(mean, exposure, params)


@pytree_dataclass
class ZeroInflated(_InflatedFamily):
    """A count that is 0 with the learned probability `logit_zero_probability`, and otherwise follows `family`.

    Args:
        family: `Poisson()`, `NegativeBinomial()` or `Binomial()`.

    References:
        Lambert (1992).
    """

    family: Family

    parameter_name: ClassVar[str] = "logit_zero_probability"
    initial_logit: ClassVar[float] = -1.5

    def compute_fixed_log_density(self, y: Array) -> Array:
        return jnp.where(y == 0, 0, LOG_ZERO).astype(y.dtype)

    def compute_mean(self, outputs: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        return jax.nn.sigmoid(-params[self.parameter_name]) * self.family.compute_mean(outputs, exposure, params, axis)

    def describe_distribution(self, mean: np.ndarray, exposure: Any, params: FamilyParams) -> tuple[str, tuple]:
        """Describe the counts that are not structural zeros."""
        return self.family.describe_distribution(mean * (1 + np.exp(params[self.parameter_name])), exposure, params)


@pytree_dataclass
class UniformNoise(_InflatedFamily):
    """A target that is an outlier with the learned probability `logit_noise_probability`, or else follows `family`.

    Means, intervals and samples are those of the targets that are not outliers.

    Args:
        family: A continuous family.
        target_range: The largest target minus the smallest. An outlier's density is its reciprocal.

    References:
        Banfield and Raftery (1993).
    """

    family: Family
    target_range: Scalar

    parameter_name: ClassVar[str] = "logit_noise_probability"
    initial_logit: ClassVar[float] = -2.5

    def compute_fixed_log_density(self, y: Array) -> Array:
        return jnp.full_like(y, -jnp.log(self.target_range))
