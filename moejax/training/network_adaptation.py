"""Adapting a fitted Gaussian network to speakers, by any of the estimator's methods."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moejax.adaptation.statistics import SpeakerStatistics, create_empty_statistics
from moejax.core.batch import Batch
from moejax.core.tree import tree_stack, tree_take
from moejax.execution.packing import Segments
from moejax.training.backpropagation import backpropagate
from moejax.training.class_mix import drop_misleading_samples
from moejax.training.duplicates import index_distinct_samples
from moejax.training.network_missing import project_incomplete
from moejax.training.network_state import FittedNetwork, Layers, SpeakerModel
from moejax.training.node_adaptation import AdaptationTask, adapt_nodes, create_method, iterate_speaker_chunks

#: Each method's one setting. For `"auto"` it is the prior of the MLLR stage.
DEFAULT_STRENGTHS = {
    "auto": 30.0,
    "ml": 20.0,
    "map": 10.0,
    "mllr": 30.0,
    "mllr-classes": 30.0,
    "fmllr": 30.0,
    "eigenvoices": 0.0,
    "backprop": 0.0,
    "backprop-volume": 0.02,
}
#: The methods that start from the average speaker's nodes.
PRIOR_METHODS = ("auto", "eigenvoices")


class AdaptationConfig(NamedTuple):
    """How to adapt.

    Attributes:
        method: A key of `DEFAULT_STRENGTHS`.
        strengths: One adaptation is made for each.
        update: The parameters that `"ml"` and `"map"` re-estimate.
        unit_labels: The label under which each unit's samples come; -1 for a unit that is known to be absent.
        unadapted: The layers for a speaker whose samples cannot be used.
        readout: The output weights for adapted nodes.
    """

    method: str
    strengths: np.ndarray
    update: tuple[str, ...]
    unit_labels: np.ndarray
    unadapted: Layers
    readout: np.ndarray | None


def _adapt_by_em(
    network: FittedNetwork,
    config: AdaptationConfig,
    batch: Batch,
    sizes: np.ndarray,
    previous: Sequence[SpeakerStatistics | None],
) -> list[SpeakerModel]:
    source = network.average_nodes if config.method in PRIOR_METHODS else network.layers.nodes
    batch = batch._replace(x=project_incomplete(network.transform, batch.x))
    task = AdaptationTask(source, network.population, config.unit_labels, batch, sizes)
    if config.method in PRIOR_METHODS:
        task = drop_misleading_samples(task)
    methods = [create_method(config.method, strength, task, config.update) for strength in config.strengths]
    empty = create_empty_statistics(source, methods[0].updates_covariances)
    results = adapt_nodes(task, methods, tree_stack([statistics or empty for statistics in previous])).params

    models = []
    for run in range(len(sizes) * len(methods)):
        nodes, statistics, summary = tree_take(results, run)
        layers = Layers(nodes, config.readout) if statistics.count.any() else config.unadapted
        models.append(SpeakerModel(layers, statistics, config.method, summary))
    return models


def adapt_network(
    network: FittedNetwork,
    config: AdaptationConfig,
    batch: Batch,
    speaker_index: np.ndarray,
    previous: Sequence[SpeakerStatistics | None],
) -> list[list[SpeakerModel]]:
    """Return, for each speaker, a model for each strength. `previous` has each speaker's earlier statistics."""
    if config.method in PRIOR_METHODS:
        # These methods weigh the evidence against a prior, and a repeated sample is no new evidence.
        distinct = index_distinct_samples(batch.x, batch.y, speaker_index)[1]
        batch, speaker_index = tree_take((batch, speaker_index), distinct)
    n_strengths, models = len(config.strengths), []
    for speakers, samples, sizes in iterate_speaker_chunks(speaker_index, len(previous)):
        if config.method.startswith("backprop"):
            run_speakers, penalties = (
                np.repeat(np.arange(len(sizes)), n_strengths),
                np.tile(config.strengths, len(sizes)),
            )
            segments = Segments(tree_take(batch, samples), sizes)
            adapted = backpropagate(network.transform, network.layers, segments, run_speakers, penalties)
            models += [SpeakerModel(layers, None, config.method) for layers in adapted]
        else:
            models += _adapt_by_em(
                network, config, tree_take(batch, samples), sizes, [previous[index] for index in speakers]
            )
    return [models[start : start + n_strengths] for start in range(0, len(models), n_strengths)]
