"""A speaker's sufficient statistics."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moejax.core.linalg import invert_lower, matmul
from moejax.core.tree import AnyArray, get_namespace
from moejax.gmm.distribution import GMMParams, unwhiten, whiten
from moejax.gmm.statistics import Statistics


class SpeakerStatistics(NamedTuple):
    """Responsibility-weighted sums over one speaker's samples. Those of separate utterances add.

    Attributes:
        count: The sum of 1, `(n_components,)`.
        total: The sum of `x`, `(n_components, n_features)`.
        second_moment: The sum of `z z'` in the source's whitened coordinates; `None` unless covariances are updated.
    """

    count: AnyArray
    total: AnyArray
    second_moment: AnyArray = None


def create_empty_statistics(source: GMMParams, with_second_moment: bool) -> SpeakerStatistics:
    xp = get_namespace(source)
    second_moment = xp.zeros_like(source.whitening) if with_second_moment else None
    return SpeakerStatistics(xp.zeros_like(source.weights), xp.zeros_like(source.means), second_moment)


def convert_statistics(statistics: Statistics, params: GMMParams, source: GMMParams) -> SpeakerStatistics:
    """Express the statistics of an E-step under the full-covariance `params` as a speaker's, relative to `source`."""
    count, first_moment, second_moment = statistics
    total = count[:, None] * params.means + unwhiten(params, first_moment[..., None])[..., 0]
    matrix, offset = (
        matmul(source.whitening, invert_lower(params.whitening)),
        whiten(source, (params.means - source.means)[..., None]),
    )
    cross = (matmul(matrix, first_moment[..., None]) + 0.5 * count[:, None, None] * offset) * offset.mT
    return SpeakerStatistics(count, total, matmul(matmul(matrix, second_moment), matrix.mT) + cross + cross.mT)


def compute_mean_shifts(params: GMMParams, statistics: SpeakerStatistics) -> Array:
    """Return the mean of each component's samples minus its own mean; 0 where it has no samples."""
    count = statistics.count[:, None]
    return (statistics.total - count * params.means) / jnp.maximum(count, 1e-10)
