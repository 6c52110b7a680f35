"""Learning from the training speakers how speakers differ. The samples are already white within units."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from moejax.adaptation.prior import DEFAULT_SPEAKER_VARIANCE_RATIO, SpeakerPrior, fit_speaker_subspace
from moejax.core.batch import Batch
from moejax.training.aggregation import average_by_label

MAX_RANK = 8
#: The residual covariance is estimated on speakers who total about this many samples, and at most this many values.
RESIDUAL_SAMPLE_COUNT, RESIDUAL_VALUE_COUNT = 200_000, 2 << 20
N_START_VECTORS = 12


class SpeakerPopulation(NamedTuple):
    """What the training speakers show.

    Attributes:
        prior: Its basis has one entry for each unit, not for each node.
        vectors: Some training speakers' vectors, from which adaptation without labels starts.
        word_list_counts: Each unit's samples per speaker if all the speakers read one word list; otherwise zeros.
    """

    prior: SpeakerPrior
    vectors: np.ndarray
    word_list_counts: np.ndarray


class PopulationFit(NamedTuple):
    """The population, each speaker's `offsets` of each unit, and the matrix that whitens what those leave."""

    population: SpeakerPopulation
    offsets: np.ndarray
    residual_whitening: np.ndarray


def create_default_population(n_units: int, n_dimensions: int) -> SpeakerPopulation:
    """Return the population of a model that has seen too few speakers."""
    prior = SpeakerPrior(np.zeros((n_units, n_dimensions, 1)), np.array(DEFAULT_SPEAKER_VARIANCE_RATIO), np.array(1.0))
    return SpeakerPopulation(prior, np.zeros((1, 1)), np.zeros(n_units))


def _estimate_variance_ratios(
    residuals: np.ndarray, weight: np.ndarray, cell: np.ndarray, n_cells: int
) -> tuple[float, float]:
    """Return the last two fields of `SpeakerPrior`. The covariance of a cell's two halves is the speaker effect."""
    is_second_half = 2 * pd.Series(cell).groupby(cell).cumcount().to_numpy() >= np.bincount(cell)[cell]
    means, counts = average_by_label(2 * cell + is_second_half, weight, residuals, 2 * n_cells)
    has_both = (counts[::2] > 0) & (counts[1::2] > 0)
    if has_both.sum() < 20:
        return DEFAULT_SPEAKER_VARIANCE_RATIO, 1.0
    first, second = means[::2][has_both], means[1::2][has_both]
    pair_size = 1 / (1 / counts[::2][has_both] + 1 / counts[1::2][has_both])
    variance_ratio = float(np.clip(np.average((first * second).mean(1), weights=pair_size), 0.01, 0.7))
    noise_variance = np.mean(pair_size * ((first - second) ** 2).mean(1))
    return variance_ratio, min(1.0, (1 - variance_ratio) / max(noise_variance, 1e-6))


def _select_residual_samples(speaker_index: np.ndarray, cell: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of some speakers' samples; if those speakers have too many, of each cell's first ones."""
    indices = np.flatnonzero(speaker_index % (1 + len(cell) // count) == 0)
    if len(indices) <= 2 * count:
        return indices
    cell = cell[indices]
    rank = pd.Series(cell).groupby(cell).cumcount().to_numpy()
    return indices[rank < np.bincount(cell)[cell] * count / len(indices)]


def fit_population(batch: Batch, speaker_index: np.ndarray, n_units: int) -> PopulationFit:
    """Fit a low-rank model to the speakers' mean of each unit, which `batch.y` labels."""
    z, units, weight = batch.x, batch.y, batch.sample_weight.astype(batch.x.dtype)
    n_speakers, n_dimensions = speaker_index.max() + 1, batch.n_features
    cell = speaker_index * n_units + units
    means, counts = average_by_label(cell, weight, z, n_speakers * n_units)
    means, counts = means.reshape(n_speakers, n_units, n_dimensions), counts.reshape(n_speakers, n_units)
    unit_means = np.einsum("su,sud->ud", counts, means) / counts.sum(0)[:, None]
    sample_count = min(RESIDUAL_SAMPLE_COUNT, RESIDUAL_VALUE_COUNT // n_dimensions)
    sampled = _select_residual_samples(speaker_index, cell, sample_count)
    deviations, weight, cell = z[sampled] - unit_means[units[sampled]], weight[sampled], cell[sampled]

    rank = int(np.clip(min((n_speakers - 1) // 3, n_units * n_dimensions // 3), 1, MAX_RANK))
    whitening = np.eye(n_dimensions)
    for _ in range(2):
        subspace = fit_speaker_subspace((means - unit_means) @ whitening.T, counts, rank)
        unwhitening = np.linalg.inv(whitening)
        basis, offsets = unwhitening @ subspace.basis, subspace.offsets @ unwhitening.T
        residuals = deviations - offsets.reshape(-1, n_dimensions)[cell]
        covariance = (residuals.T * weight) @ residuals / weight.sum() + 1e-4 * np.eye(n_dimensions)
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))

    ratios = _estimate_variance_ratios(residuals @ whitening.T, weight, cell, n_speakers * n_units)
    # The sign of a principal axis is arbitrary, so the starts are ordered along the first by its skewness.
    first_scores = subspace.vectors[:, 0] * np.sign((subspace.vectors[:, 0] ** 3).sum())
    start_speakers = np.argsort(first_scores)[np.linspace(0, n_speakers - 1, N_START_VECTORS).astype(int)]
    usual_counts = np.median(counts, 0)
    is_word_list = n_speakers >= 5 and np.mean(counts == usual_counts) > 0.9
    prior = SpeakerPrior(basis, *map(np.array, ratios))
    population = SpeakerPopulation(prior, subspace.vectors[start_speakers], usual_counts * is_word_list)
    return PopulationFit(population, offsets.astype(z.dtype), whitening.astype(z.dtype))
