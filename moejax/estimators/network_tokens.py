"""The methods of `GaussianNetworkClassifier` that describe tokens and speakers."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from moejax.adaptation.method import SpeakerSummary
from moejax.data.names import describe_unknown_name
from moejax.estimators.columns import DEFAULT_GROUP
from moejax.estimators.labels import check_labels, find_label_indices, format_labels
from moejax.estimators.network_base import NetworkEstimator
from moejax.training import network_prediction, token_scores
from moejax.training.network_state import SpeakerModel


class TokenMethods(NetworkEstimator):
    """Each uses a row's adapted speaker, where the model has one."""

    def score_samples(self, X: Any) -> np.ndarray:
        """Return each row's log density in the units of X; with more columns than `dimensions`, that of its image."""
        return self._apply_by_speaker(
            X, lambda network, layers, x: token_scores.compute_log_densities(network.transform, layers.nodes, x)
        )

    def mahalanobis(self, X: Any) -> np.ndarray:
        """Return each row's distance from each class in standard deviations, `(n_samples, n_classes)`."""
        return self._apply_by_speaker(
            X, lambda network, layers, x: token_scores.compute_class_distances(network, layers.nodes, x)
        )

    def flag_outliers(self, X: Any, y: Any = None, false_alarm_rate: float = 0.001) -> np.ndarray:
        """Return whether each row is too far from its class to be one of its tokens, as a mistracked one is.

        Args:
            X: The rows.
            y: Their classes, where known. An unlabelled row is flagged only if it is far from every class.
            false_alarm_rate: The fraction of a Gaussian class's tokens that would be flagged.
        """
        distances, limits = self._measure_distances(X, y, false_alarm_rate)
        return distances > limits

    def score_tokens(self, X: Any, y: Any = None, false_alarm_rate: float = 0.001) -> pd.DataFrame:
        """Return each row's `log_density`, its `distance` from its class or else the nearest, and the flag `outlier`.

        The arguments are those of `flag_outliers`.
        """
        distances, limits = self._measure_distances(X, y, false_alarm_rate)
        scores = {"log_density": self.score_samples(X), "distance": distances, "outlier": distances > limits}
        return pd.DataFrame(scores, X.index if isinstance(X, pd.DataFrame) else None)

    def outlines(self, speaker: str | None = None) -> dict[Any, pd.DataFrame]:
        """Return each unit's two-sigma outline in a two-column model's own units, unadapted or for a speaker."""
        check_is_fitted(self)
        if self.network_.transform.projection.shape != (2, 2):
            raise ValueError("Only a model of two columns has outlines.")
        layers = self.network_.layers if speaker is None else self._get_speaker_model(speaker).layers
        names = self.encoding_.get_feature_names(getattr(self, "feature_names_in_", range(self.n_features_in_)))
        outlines = network_prediction.compute_outlines(self.network_.transform, layers.nodes, len(self.units_))
        return {unit: pd.DataFrame(points, columns=names) for unit, points in zip(self.units_, outlines, strict=True)}

    def summarize_speaker(self, speaker: Any = DEFAULT_GROUP) -> SpeakerSummary:
        """Return an adapted speaker's eigenvoice `vector` and affine maps; `None` for those that the method lacks.

        The maps act in the space of the Gaussians, into which `network_.transform` takes the features.
        """
        check_is_fitted(self)
        if (summary := self._get_speaker_model(speaker).summary) is None:
            raise ValueError(f"The adaptation to {speaker!r} has no vector or transform; adapt again with 'auto'.")
        return summary

    def _measure_distances(self, X: Any, y: Any, false_alarm_rate: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's distance from its class or else the nearest, and the distance that makes it an outlier."""
        if not 0 < false_alarm_rate < 1:
            raise ValueError(f"false_alarm_rate must lie between 0 and 1; got {false_alarm_rate}.")
        class_distances, x = self.mahalanobis(X), self._encode(X, self.voices_)[0]
        distances = class_distances.min(1)
        if y is not None:
            class_index = find_label_indices(check_labels(y, len(x), allow_missing=True), self.classes_, "y")
            distances = np.where(class_index < 0, distances, class_distances[np.arange(len(x)), class_index])
        return distances, token_scores.compute_distance_limits(self.network_.transform, x, false_alarm_rate)

    def _get_speaker_model(self, speaker: Any) -> SpeakerModel:
        if (name := format_labels([speaker])[0]) not in self.voices_:
            raise ValueError(describe_unknown_name("adapted speaker", name, self.voices_))
        return self.voices_[name]
