"""Adapting a network's nodes to many speakers at once, from several starts where that is needed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from moejax.adaptation import FMLLR, MAP, ML, MLLR, Cascade, Eigenvoices, Method
from moejax.adaptation.em import AdaptationEM
from moejax.adaptation.linear import cluster_components
from moejax.adaptation.statistics import SpeakerStatistics, create_empty_statistics
from moejax.core.batch import Batch
from moejax.core.solver import Solution
from moejax.core.tree import tree_repeat, tree_stack, tree_take
from moejax.execution.mapping import map_runs
from moejax.execution.packing import Segments
from moejax.execution.solving import solve_many
from moejax.gmm.distribution import GMMParams
from moejax.training.model_selection import find_best_runs
from moejax.training.network_missing import get_input_kernel
from moejax.training.network_state import choose_node_kernel, repeat_for_nodes
from moejax.training.speaker_population import SpeakerPopulation

#: The prior probability that a sample is mismeasured or mislabelled.
OUTLIER_RATE = 0.02
#: An unlabelled speaker with fewer samples is tried from several training speakers, if the model has at most
#: `MAX_SEARCH_MODEL_SIZE` covariance entries.
MIN_SAMPLES_WITHOUT_SEARCH, MAX_SEARCH_MODEL_SIZE = 200, 20_000
#: The advantage, in nats a sample, of the hypothesis that a speaker read the training speakers' word list.
WORD_LIST_BONUS = 0.5
#: Up to this many dimensions classes overlap heavily, and alignment takes many iterations.
MAX_LOW_DIMENSIONS = 4
MAX_REGRESSION_CLASSES = 8
#: The samples and the speakers that are adapted at one time, which bounds memory on a large corpus.
CHUNK_SAMPLES, CHUNK_SPEAKERS = 1 << 17, 96


class SpeakerChunk(NamedTuple):
    """Some consecutive speakers, the indices of their samples in order of speaker, and each one's number of samples."""

    speakers: np.ndarray
    samples: np.ndarray
    sizes: np.ndarray


class AdaptationTask(NamedTuple):
    """Nodes and speakers.

    Attributes:
        nodes: The source mixture.
        population: How speakers differ from it.
        unit_labels: The label under which each unit's samples come; -1 for a unit that is known to be absent.
        batch: Consecutive speakers' samples from `project_incomplete`, with label -1 where none is known.
        sizes: Each speaker's number of samples.
        has_free_frequencies: Whether EM estimates the class frequencies, for all speakers or for each.
    """

    nodes: GMMParams
    population: SpeakerPopulation
    unit_labels: np.ndarray
    batch: Batch
    sizes: np.ndarray
    has_free_frequencies: bool | np.ndarray = False

    def sum_by_speaker(self, values: np.ndarray) -> np.ndarray:
        """Return each speaker's weighted sum of `values`."""
        speaker_index = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return np.bincount(speaker_index, self.batch.sample_weight * values, len(self.sizes))


def iterate_speaker_chunks(speaker_index: np.ndarray, n_speakers: int) -> Iterator[SpeakerChunk]:
    order, sizes = np.argsort(speaker_index, kind="stable"), np.bincount(speaker_index, minlength=n_speakers)
    boundaries = np.r_[0, np.cumsum(sizes)]
    chunk_index = boundaries[:-1] // CHUNK_SAMPLES + np.arange(n_speakers) // CHUNK_SPEAKERS
    for speakers in np.split(np.arange(n_speakers), np.flatnonzero(np.diff(chunk_index)) + 1):
        yield SpeakerChunk(speakers, order[boundaries[speakers[0]] : boundaries[speakers[-1] + 1]], sizes[speakers])


def _cluster_nodes(n_classes: int, nodes: GMMParams) -> jax.Array:
    return cluster_components(nodes, n_classes)


def create_method(name: str, strength: float, task: AdaptationTask, update: tuple[str, ...] = ("means",)) -> Method:
    """Return the pure method for one of the estimator's method names."""
    prior = task.population.prior._replace(basis=repeat_for_nodes(task.population.prior.basis, task.nodes))
    methods = {
        "ml": ML(strength, update=update),
        "map": MAP(strength, update=update),
        "mllr": MLLR(strength),
        "fmllr": FMLLR(strength),
        "eigenvoices": Eigenvoices(prior),
        "auto": Cascade(prior, strength),
    }
    if name == "mllr-classes":
        n_classes = min(MAX_REGRESSION_CLASSES, max(2, len(task.unit_labels) // 4))
        classes = map_runs(_cluster_nodes, (), (tree_stack([task.nodes]),), task.nodes.means.dtype, (n_classes,))[0]
        methods[name] = MLLR(strength, regression_classes=classes, n_regression_classes=n_classes)
    # The features are white within units.
    return replace(methods[name], outlier_rate=0.0 if name == "ml" else OUTLIER_RATE, feature_variance=1.0)


def _get_word_list_limits(task: AdaptationTask, total_weight: np.ndarray) -> np.ndarray:
    """Return the most samples that each node may claim from each speaker who read the word list."""
    nodes, list_counts = task.nodes, task.population.word_list_counts * (task.unit_labels >= 0)
    unit_weights = repeat_for_nodes(nodes.weights.reshape(len(list_counts), -1).sum(1), nodes)
    node_counts = repeat_for_nodes(list_counts, nodes) * nodes.weights / np.maximum(unit_weights, 1e-30)
    return 1.05 * np.ceil(total_weight / max(list_counts.sum(), 1))[:, None] * node_counts + 1e-6


def adapt_nodes(
    task: AdaptationTask,
    methods: list[Method],
    previous_statistics: SpeakerStatistics | None = None,
) -> Solution:
    """Adapt to every speaker by each of `methods`, which differ only in their leaves.

    Returns:
        The best run for each speaker and, varying faster, each method. Its `params` are an `AdaptationResult`.
    """
    nodes, population = task.nodes, task.population
    total_weight, labelled_weight = task.sum_by_speaker(np.ones(1)), task.sum_by_speaker(task.batch.y >= 0)
    uses_prior, is_low_dimensional = isinstance(methods[0], Eigenvoices), nodes.means.shape[1] <= MAX_LOW_DIMENSIONS
    needs_search = (labelled_weight < total_weight) & (total_weight < MIN_SAMPLES_WITHOUT_SEARCH)
    needs_search &= uses_prior and nodes.whitening.size <= MAX_SEARCH_MODEL_SIZE
    vectors = np.r_[0 * population.vectors[:1], population.vectors[: None if needs_search.any() else 0]]
    is_free = np.broadcast_to(task.has_free_frequencies, len(task.sizes))
    n_hypotheses = 1 + int((needs_search & ~is_free).any() and population.word_list_counts.any())
    shape = len(task.sizes), len(methods), n_hypotheses, len(vectors)
    speaker, method_index, is_word_list, vector_index = np.indices(shape).reshape(4, -1)
    n_runs = len(speaker)
    # A speaker's result must not depend on whether others in the batch need the search.
    is_unused = (~needs_search[speaker] & (is_word_list + vector_index > 0)) | (is_free[speaker] & (is_word_list > 0))

    has_unlabelled = (labelled_weight < total_weight)[speaker]
    max_steps = np.where(is_unused, 1, np.where(has_unlabelled, 40 if is_low_dimensional else 6, 3))
    run_methods = jax.tree.map(lambda *leaves: np.stack(leaves)[method_index], *methods)
    empty = create_empty_statistics(nodes, methods[0].updates_covariances)
    solvers = AdaptationEM(
        replace(run_methods, max_steps=max_steps),
        *tree_repeat((nodes, repeat_for_nodes(task.unit_labels, nodes)), n_runs),
        previous_statistics=tree_repeat(empty, n_runs)
        if previous_statistics is None
        else tree_take(previous_statistics, speaker),
        max_counts=np.where(is_word_list[:, None], _get_word_list_limits(task, total_weight)[speaker], 1e30),
        weight_adaptation_rate=is_free[speaker].astype(float),
        kernel=get_input_kernel(task.batch.x, nodes.means.shape[1], choose_node_kernel(nodes)),
    )
    start_means = nodes.means + np.einsum("kdr,sr->skd", repeat_for_nodes(population.prior.basis, nodes), vectors)
    # Until the speaker is known, no labelled sample should look like an outlier.
    is_widened = (labelled_weight > 0)[speaker] & (uses_prior and is_low_dimensional)
    starts = tree_repeat(nodes, n_runs)._replace(means=start_means[vector_index].astype(nodes.means.dtype))
    if is_widened.any():
        starts = starts._replace(
            whitening=np.where(is_widened[:, None, None, None], nodes.whitening / 2, nodes.whitening)
        )

    segments = Segments(task.batch, task.sizes)
    solutions = solve_many(solvers, starts, segments, batch_index=speaker, history_length=0, label="adapting")
    ranking_loss = np.where(is_unused, np.inf, solutions.loss - WORD_LIST_BONUS * is_word_list)
    return tree_take(solutions, find_best_runs(solutions._replace(loss=ranking_loss), n_hypotheses * len(vectors)))
