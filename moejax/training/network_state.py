"""The records that make up a fitted Gaussian network."""

from typing import NamedTuple

import numpy as np

from moejax.adaptation.method import SpeakerSummary
from moejax.adaptation.statistics import SpeakerStatistics
from moejax.gaussian_network.transform import FeatureTransform
from moejax.gmm.distribution import GMMParams
from moejax.gmm.kernels import WhitenedKernel
from moejax.training.aggregation import sum_by_label
from moejax.training.decoder_state import DecoderAdaptation
from moejax.training.gmm_inference import MIN_FAST_KERNEL_WORK, choose_precise_kernel
from moejax.training.speaker_population import SpeakerPopulation


class Layers(NamedTuple):
    """Hidden nodes, the same number for each unit, and their output weights. Without those, Bayes' rule decides."""

    nodes: GMMParams
    readout: np.ndarray | None


class UnitClasses(NamedTuple):
    """Each unit's commonest class and, only if some unit spans several, its `fractions` `(n_units, n_classes)`."""

    labels: np.ndarray
    n_classes: int
    fractions: np.ndarray | None = None

    def sum_by_class(self, unit_probabilities: np.ndarray) -> np.ndarray:
        """Convert `(n_samples, n_units)` to `(n_samples, n_classes)`."""
        if self.fractions is not None:
            return unit_probabilities @ self.fractions
        ones = np.ones(len(self.labels), unit_probabilities.dtype)
        return sum_by_label(self.labels, ones, unit_probabilities.T, self.n_classes).T


class FittedNetwork(NamedTuple):
    """A trained network.

    Attributes:
        transform: From the user's features to the space of the Gaussians.
        layers: The layers for a speaker of whom nothing is known.
        average_nodes: The nodes of the average speaker, from which eigenvoices depart.
        matched_readout: Output weights solved after adapting to each training speaker, or `None`.
        population: How speakers differ.
        unit_classes: Which class each unit belongs to.
        sharpness: The calibration of Bayes' rule, and that of the output weights.
        n_iterations: The most EM iterations that any unit took.
    """

    transform: FeatureTransform
    layers: Layers
    average_nodes: GMMParams
    matched_readout: np.ndarray | None
    population: SpeakerPopulation
    unit_classes: UnitClasses
    sharpness: np.ndarray
    n_iterations: int


class SpeakerModel(NamedTuple):
    """The layers for one speaker, the statistics, method and summary behind them, and the decoder's adaptation."""

    layers: Layers
    statistics: SpeakerStatistics | None
    method: str
    summary: SpeakerSummary | None = None
    decoder: DecoderAdaptation | None = None


def repeat_for_nodes(unit_values: np.ndarray, nodes: GMMParams) -> np.ndarray:
    """Repeat each unit's value for each of its nodes."""
    return np.repeat(unit_values, nodes.weights.shape[-1] // len(unit_values), 0)


def choose_node_kernel(nodes: GMMParams) -> WhitenedKernel:
    """Return a precise kernel from the nodes alone, so that a result does not depend on the number of samples."""
    return choose_precise_kernel(nodes, MIN_FAST_KERNEL_WORK * (len(nodes.weights) > 32))
