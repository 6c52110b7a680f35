"""The methods that use a prior over speakers: eigenvoices, alone or before the other methods."""

from dataclasses import field

import jax
import jax.numpy as jnp
from jax import Array

from moejax.adaptation.componentwise import update_means
from moejax.adaptation.linear import apply_transform, create_identity_transform, estimate_mean_change
from moejax.adaptation.method import Estimate, Method, SpeakerSummary
from moejax.adaptation.prior import SpeakerPrior
from moejax.adaptation.statistics import SpeakerStatistics, compute_mean_shifts
from moejax.core.linalg import cholesky, einsum, solve_cholesky, solve_lower
from moejax.core.tree import Scalar, pytree_dataclass
from moejax.gmm.distribution import GMMParams, whiten


def inflate_covariances(params: GMMParams, posterior_factor: Array, covariance_scale: Array) -> GMMParams:
    """Scale each covariance and add the posterior covariance of its mean, whose whitened root is `posterior_factor`."""
    if not params.is_full:
        variance_ratio = covariance_scale[:, None] + (posterior_factor**2).sum(2)
        return params._replace(whitening=params.whitening * jax.lax.rsqrt(variance_ratio))
    identity = jnp.eye(params.means.shape[1], dtype=posterior_factor.dtype)[None]
    covariance = covariance_scale[:, None, None] * identity + einsum("kdr,ker->kde", posterior_factor, posterior_factor)
    return params._replace(whitening=solve_lower(cholesky(covariance), params.whitening))


@pytree_dataclass
class Eigenvoices(Method):
    """Move the means along the prior's basis by the posterior mean of the speaker vector.

    The remaining uncertainty about that vector is added to the covariances.

    Args:
        prior: From `estimate_speaker_prior`.

    References:
        Kuhn, Junqua, Nguyen and Niedzielski (2000).
    """

    prior: SpeakerPrior = field()

    def validate(self, source: GMMParams) -> None:
        if jnp.shape(self.prior.basis)[:-1] != source.means.shape:
            raise ValueError(
                f"prior.basis must have shape {source.means.shape} + (rank,); got {self.prior.basis.shape}."
            )

    def create_summary(self, source: GMMParams) -> SpeakerSummary:
        return SpeakerSummary(jnp.zeros(self.prior.basis.shape[-1], source.means.dtype))

    def get_tau(self) -> Scalar:
        """Return the MAP prior weight that the speaker variance implies."""
        _, variance_ratio, sample_ratio = self.prior
        return (1 - variance_ratio) / (variance_ratio * sample_ratio)

    def discount_statistics(self, statistics: SpeakerStatistics) -> SpeakerStatistics:
        """Limit each component's evidence about shared parameters, since its samples share one residual."""
        discount = 1 / (self.prior.speaker_variance_ratio * (statistics.count + self.get_tau()))
        return SpeakerStatistics(statistics.count * discount, statistics.total * discount[:, None])

    def infer_speaker(self, source: GMMParams, statistics: SpeakerStatistics) -> tuple[Estimate, Array]:
        """Return the estimate without inflated covariances, and a root of each whitened mean's covariance."""
        basis = whiten(source, self.prior.basis)
        weighted_basis, rank = basis * statistics.count[:, None, None], basis.shape[2]
        factor = cholesky(jnp.eye(rank, dtype=basis.dtype) + einsum("kdr,kds->rs", weighted_basis, basis))
        shifts = whiten(source, compute_mean_shifts(source, statistics)[..., None])[..., 0]
        vector = solve_cholesky(factor, einsum("kdr,kd->r", weighted_basis, shifts))
        posterior_factor = solve_lower(factor, basis.reshape(-1, rank).T).T.reshape(basis.shape)
        log_prior = -0.5 * (vector**2).sum() - jnp.log(jnp.diagonal(factor)).sum()
        moved = source._replace(means=source.means + einsum("kdr,r->kd", self.prior.basis, vector))
        return Estimate(moved, moved, log_prior, SpeakerSummary(vector)), posterior_factor

    def estimate(self, source: GMMParams, statistics: SpeakerStatistics, component_labels: Array) -> Estimate:
        estimate, posterior_factor = self.infer_speaker(source, self.discount_statistics(statistics))
        inflated = inflate_covariances(estimate.aligning, posterior_factor, jnp.ones_like(statistics.count))
        return estimate._replace(predictive=inflated)


@pytree_dataclass
class Cascade(Eigenvoices):
    """Eigenvoices, then MLLR, then MAP, each moving only as far as the samples warrant. The estimators' `"auto"`.

    Args:
        prior: From `estimate_speaker_prior`.
        strength: The weight, in samples, of the MLLR stage's prior.
    """

    strength: Scalar = 30.0

    def create_summary(self, source: GMMParams) -> SpeakerSummary:
        return super().create_summary(source)._replace(mean_transforms=create_identity_transform(source)[None])

    def estimate(self, source: GMMParams, statistics: SpeakerStatistics, component_labels: Array) -> Estimate:
        discounted = self.discount_statistics(statistics)
        estimate, posterior_factor = self.infer_speaker(source, discounted)
        moved, variance = estimate.aligning, self.get_feature_variance(source)
        transform = create_identity_transform(source) + estimate_mean_change(moved, discounted, self.strength, variance)
        moved = moved._replace(means=apply_transform(transform, moved.means))
        data_fraction = statistics.count / (statistics.count + self.get_tau())
        predictive = inflate_covariances(
            update_means(moved, statistics, data_fraction),
            posterior_factor * (1 - data_fraction)[:, None, None],
            1 - self.prior.speaker_variance_ratio * data_fraction,
        )
        return Estimate(
            moved, predictive, estimate.log_prior, estimate.summary._replace(mean_transforms=transform[None])
        )
