"""The protocol of an adaptation method, which maps a source mixture and a speaker's statistics to a mixture."""

from dataclasses import KW_ONLY
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moejax.adaptation.statistics import SpeakerStatistics
from moejax.core.linalg import einsum
from moejax.core.tree import AnyArray, Scalar, pytree_dataclass
from moejax.gmm.distribution import GMMParams, get_precision_diagonals


class SpeakerSummary(NamedTuple):
    """What a method has learned about a speaker. A field that the method lacks is `None`.

    Attributes:
        vector: The coordinates along the eigenvoices, `(rank,)`.
        mean_transforms: MLLR's map of the means for each regression class, `(n_classes, n_features, 1 + n_features)`.
        feature_transform: fMLLR's map of the features, `(n_features, 1 + n_features)`. Offsets come first.
    """

    vector: AnyArray = None
    mean_transforms: AnyArray = None
    feature_transform: AnyArray = None


class Estimate(NamedTuple):
    """The mixture that assigns samples to components, the one that predicts, the log prior and the summary."""

    aligning: GMMParams
    predictive: GMMParams
    log_prior: Scalar = 0.0
    summary: SpeakerSummary = SpeakerSummary()


@pytree_dataclass
class Method:
    """The settings that every method shares, all keyword-only.

    Args:
        outlier_rate: The prior probability that a sample is mismeasured. A broad background Gaussian takes those.
        feature_variance: Each feature's typical within-component variance, which scales that Gaussian and MLLR's
            prior; by default it is taken from the mixture.
        tol: EM has converged when the mean loss changes by less than this.
        max_steps: The maximum number of EM iterations.
    """

    _: KW_ONLY
    outlier_rate: Scalar = 0.0
    feature_variance: AnyArray = None
    tol: Scalar = 1e-4
    max_steps: Scalar = 100

    @property
    def updates_covariances(self) -> bool:
        return False

    def validate(self, source: GMMParams) -> None:
        """Raise `ValueError` if the method's settings do not suit `source`."""

    def prepare_source(self, source: GMMParams) -> GMMParams:
        """Return the same mixture in the form that `estimate` needs."""
        return source

    def create_summary(self, source: GMMParams) -> SpeakerSummary:
        """Return the summary of a speaker who does not differ from `source`."""
        return SpeakerSummary()

    def get_feature_variance(self, source: GMMParams) -> Array:
        if self.feature_variance is not None:
            return jnp.broadcast_to(self.feature_variance, source.means.shape[1:])
        return einsum("k,kd->d", source.weights, 1 / get_precision_diagonals(source))

    def estimate(self, source: GMMParams, statistics: SpeakerStatistics, component_labels: Array) -> Estimate:
        """Take the M-step."""
        raise NotImplementedError
