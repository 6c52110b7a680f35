"""The methods that re-estimate each component from its own samples: ML and MAP."""

import jax
import jax.numpy as jnp
from jax import Array

from moejax.adaptation.method import Estimate, Method
from moejax.adaptation.statistics import SpeakerStatistics, compute_mean_shifts
from moejax.core.tree import Scalar, pytree_dataclass, static_field, tree_where
from moejax.gmm.distribution import GMMParams, whiten
from moejax.gmm.statistics import Statistics, m_step

UPDATABLE_PARAMETERS = ("means", "covariances", "weights")
#: A re-estimated covariance keeps at least this fraction of the source's, so that repeated samples cannot collapse it.
MIN_VARIANCE_RATIO = 1e-6


def update_means(source: GMMParams, statistics: SpeakerStatistics, data_fraction: Array) -> GMMParams:
    return source._replace(means=source.means + data_fraction[:, None] * compute_mean_shifts(source, statistics))


def _update_covariances(
    source: GMMParams, statistics: SpeakerStatistics, tau: Scalar, about_new_means: bool, covariance_type: str | None
) -> Array:
    """Return the whitening after pooling the samples with `tau` pseudo-samples from each source component."""
    count = statistics.count
    shifts = whiten(source, compute_mean_shifts(source, statistics)[..., None])[..., 0]
    first_moment = count[:, None] * shifts * about_new_means
    identity = jnp.eye(shifts.shape[1], dtype=shifts.dtype)[None] if source.is_full else 1
    added = (tau + MIN_VARIANCE_RATIO * count).reshape(-1, *[1] * (source.whitening.ndim - 1))
    pooled = Statistics(count + tau, first_moment, statistics.second_moment + added * identity)
    return m_step(source, pooled, covariance_type).whitening


def _update_weights(source: GMMParams, pseudo_counts: Array, is_updated: Array, component_labels: Array) -> Array:
    """Redistribute weight among the updated components of each label, so that every label keeps its total."""
    n_components = len(source.weights)

    def sum_by_label(values: Array) -> Array:
        labels = component_labels.astype(jnp.int32)
        return jax.ops.segment_sum(jnp.where(is_updated, values, 0), labels, n_components)[labels]

    fractions = pseudo_counts / jnp.maximum(sum_by_label(pseudo_counts), 1e-10)
    return jnp.where(is_updated, fractions * sum_by_label(source.weights), source.weights)


@pytree_dataclass
class _ComponentwiseMethod(Method):
    """A method that re-estimates each component from its own samples."""

    update: tuple[str, ...] = static_field(default=("means",), kw_only=True)
    covariance_type: str | None = static_field(default=None, kw_only=True)

    @property
    def updates_covariances(self) -> bool:
        return "covariances" in self.update

    def validate(self, source: GMMParams) -> None:
        names = (self.update,) if isinstance(self.update, str) else self.update
        if not names or not set(names) <= set(UPDATABLE_PARAMETERS):
            raise ValueError(f"update must name some of {UPDATABLE_PARAMETERS}; got {self.update!r}.")


@pytree_dataclass
class ML(_ComponentwiseMethod):
    """Maximum likelihood: a component with enough samples is re-estimated, and the others stay unchanged.

    Args:
        min_count: The least total responsibility for which a component is re-estimated. A covariance also needs more
            samples than it has dimensions.
        update: Which of `"means"`, `"covariances"` and `"weights"` are re-estimated.
        covariance_type: `"tied"` or `"spherical"` keeps that constraint when covariances are updated.

    References:
        Bijl and Fallside (1990), section 4.
    """

    min_count: Scalar = 20.0

    def estimate(self, source: GMMParams, statistics: SpeakerStatistics, component_labels: Array) -> Estimate:
        count, updates_means = statistics.count, "means" in self.update
        is_updated = (count >= self.min_count) & (count > 1e-10)
        adapted = update_means(source, statistics, is_updated) if updates_means else source
        if self.updates_covariances:
            is_tied = self.covariance_type == "tied"
            total = count.sum() - (count > 0.5).sum() + 1 if is_tied else count
            is_determined = total >= jnp.maximum(self.min_count, (source.means.shape[1] if source.is_full else 1) + 1.5)
            whitening = _update_covariances(source, statistics, 0.0, updates_means, self.covariance_type)
            adapted = adapted._replace(whitening=tree_where(is_determined, whitening, source.whitening))
        if "weights" in self.update:
            adapted = adapted._replace(weights=_update_weights(source, count, is_updated, component_labels))
        return Estimate(adapted, adapted)


@pytree_dataclass
class MAP(_ComponentwiseMethod):
    """Maximum a posteriori: each component is pooled with `tau` pseudo-samples from its source distribution.

    The new mean is `(tau * mean + sum of x) / (tau + count)`.

    Args:
        tau: The weight of the prior, in samples. 0 is maximum likelihood.
        update: Which of `"means"`, `"covariances"` and `"weights"` are re-estimated.
        covariance_type: `"tied"` or `"spherical"` keeps that constraint when covariances are updated.

    References:
        Gauvain and Lee (1994).
    """

    tau: Scalar = 10.0

    def estimate(self, source: GMMParams, statistics: SpeakerStatistics, component_labels: Array) -> Estimate:
        count, updates_means = statistics.count, "means" in self.update
        adapted = (
            update_means(source, statistics, count / jnp.maximum(count + self.tau, 1e-10)) if updates_means else source
        )
        if self.updates_covariances:
            whitening = _update_covariances(source, statistics, self.tau, updates_means, self.covariance_type)
            adapted = adapted._replace(whitening=whitening)
        if "weights" in self.update:
            is_active = source.weights > 0
            pseudo_counts = count + self.tau * is_active.sum(dtype=count.dtype) * source.weights + 1e-10
            adapted = adapted._replace(weights=_update_weights(source, pseudo_counts, is_active, component_labels))
        return Estimate(adapted, adapted)
