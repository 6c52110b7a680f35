"""Deciding whether a speaker's unlabelled samples may be used.

Without labels, EM assumes the training data's class frequencies. A speaker with very different ones, such as a study
of two vowels, would pull every class onto those samples. This likelihood-ratio test recognizes that case.
"""

import numpy as np

from moejax.training.aggregation import average_by_label, sum_by_label
from moejax.training.gmm_inference import draw_samples, score_samples
from moejax.training.network_state import repeat_for_nodes
from moejax.training.node_adaptation import AdaptationTask, adapt_nodes, create_method

#: The log-likelihood that free frequencies may gain for each sample, because speakers vary and the model is imperfect.
NATURAL_GAIN_PER_SAMPLE = 0.08
#: Classes are well separated if the likeliest one's mean posterior is at least this. A wrong assumption about
#: frequencies then changes few samples' classes, so free frequencies may also gain `CHANCE_GAIN_PER_CLASS`.
MIN_CONFIDENCE, CHANCE_GAIN_PER_CLASS = 0.8, 2.0
#: Where classes overlap, shrinking the model can imitate missing classes. So a speaker's samples must also have this
#: fraction of the model's variance, in every direction of its principal plane.
MIN_VARIANCE_RATIO = 0.5
#: Above this gain for each sample, few classes are present. That is expected of up to three samples, which are used
#: with free frequencies. It is not if the gain is nearly that of two samples in one class, `2 * log(n_classes)`.
MAX_FIXED_GAIN_PER_SAMPLE, REPEATED_CLASS_GAIN = 1.0, 1.8
N_REFERENCE_SAMPLES = 2048


def _compute_free_frequency_gain(task: AdaptationTask) -> np.ndarray:
    """Return the total log-likelihood that each speaker gains when the class frequencies are free.

    Both fits move the nodes only along the eigenvoices. A more flexible method could hide a missing class by moving
    it onto another.
    """
    methods = [create_method("eigenvoices", 0.0, task)]
    fixed, free = (adapt_nodes(task._replace(has_free_frequencies=free), methods).loss for free in (False, True))
    return (fixed - free) * task.sum_by_speaker(np.ones(1))


def _draw_reference_samples(task: AdaptationTask) -> tuple[np.ndarray, float]:
    """Return samples from the classes that may occur, and the mean posterior of their likeliest class."""
    labels = repeat_for_nodes(task.unit_labels, task.nodes)
    weights = task.nodes.weights * (labels >= 0)
    nodes = task.nodes._replace(weights=weights / weights.sum())
    x = draw_samples(nodes, 0, N_REFERENCE_SAMPLES)[0]
    (posteriors,) = score_samples(nodes, x, False, "responsibilities")
    return x, sum_by_label(labels + 1, np.ones(len(labels)), posteriors.T, labels.max() + 2).max(0).mean()


def _compute_variance_ratios(task: AdaptationTask, reference: np.ndarray) -> np.ndarray:
    """Return each speaker's smallest variance in the principal plane of `reference`, relative to that one's."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(reference.T)))
    z = task.batch.x[:, : len(axes)] @ (axes[:, -2:] / np.sqrt(variances[-2:]))
    speaker_index, weight = np.repeat(np.arange(len(task.sizes)), task.sizes), task.batch.sample_weight
    z -= average_by_label(speaker_index, weight, z, len(task.sizes))[0][speaker_index]
    products = (z[:, :, None] * z[:, None]).reshape(len(z), -1)
    covariances = average_by_label(speaker_index, weight, products, len(task.sizes))[0]
    return np.linalg.eigvalsh(covariances.reshape(-1, z.shape[1], z.shape[1]))[:, 0]


def drop_misleading_samples(task: AdaptationTask) -> AdaptationTask:
    """Give weight 0 to the unlabelled samples of each speaker whose class mix may be unlike the training data's."""
    is_unlabelled = task.batch.y < 0
    if not is_unlabelled.any():
        return task
    gain, n_samples = _compute_free_frequency_gain(task), task.sum_by_speaker(np.ones(1))
    excess_gain = gain - NATURAL_GAIN_PER_SAMPLE * n_samples
    has_few_classes = gain > MAX_FIXED_GAIN_PER_SAMPLE * n_samples
    reference, confidence = _draw_reference_samples(task)
    if confidence >= MIN_CONFIDENCE:
        n_classes = len(np.unique(task.unit_labels[task.unit_labels >= 0]))
        # Correlated frames are fewer independent samples, so their frequencies vary more by chance.
        is_rejected = excess_gain * task.population.prior.effective_sample_ratio > CHANCE_GAIN_PER_CLASS * n_classes
        is_rejected |= has_few_classes & (gain > REPEATED_CLASS_GAIN * np.log(n_classes))
    else:
        is_rejected = (excess_gain > 0) | (_compute_variance_ratios(task, reference) < MIN_VARIANCE_RATIO)
    is_misleading = is_unlabelled & np.repeat(is_rejected, task.sizes)
    batch = task.batch._replace(sample_weight=np.where(is_misleading, 0, task.batch.sample_weight))
    return task._replace(batch=batch, has_free_frequencies=has_few_classes)
