"""Choosing among initializations, and information criteria."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from moejax.core.solver import Solution
from moejax.core.solving import find_best_index


def find_best_runs(solutions: Solution, n_init: int, collapse_count: Any = 0) -> np.ndarray:
    """Return the index of the best run among each `n_init` consecutive runs."""
    loss, status, collapse_count = (
        values.reshape(-1, n_init) for values in np.broadcast_arrays(solutions.loss, solutions.status, collapse_count)
    )
    best = find_best_index(solutions._replace(loss=loss, status=status), 1, collapse_count)
    return best + n_init * np.arange(len(best))


def compute_criteria(
    scores: Sequence[np.ndarray],
    weight: np.ndarray,
    n_parameters: int,
    n_samples: float,
) -> dict[str, float]:
    """Return the criteria from each case's log density, its largest log joint and its responsibilities' entropy."""
    weight = np.asarray(weight, float)
    log_likelihood, classification_likelihood, entropy = (
        float((np.where(weight > 0, score, 0) * weight).sum()) for score in scores
    )
    complexity = n_parameters * float(np.log(n_samples))
    return {
        "log_likelihood": log_likelihood,
        "parameters": n_parameters,
        "aic": 2 * n_parameters - 2 * log_likelihood,
        "bic": complexity - 2 * log_likelihood,
        "icl": complexity - 2 * classification_likelihood,
        "entropy": entropy,
    }


def summarize_likelihood_ratios(statistics: np.ndarray) -> dict[str, Any]:
    """Return a bootstrap test's result from the observed statistic, followed by those of the replicates.

    References:
        McLachlan (1987).
    """
    observed, replicates = np.maximum(statistics[0], 0), np.maximum(statistics[1:], 0)
    # A replicate that failed counts against the alternative.
    p = (1 + np.count_nonzero(~(replicates < observed))) / len(statistics)
    return {"statistic": float(observed), "p": p, "replicates": replicates}


def draw_bootstrap_weights(weight: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return a bootstrap sample as weights. Integer weights are resampled as that many copies."""
    weight = np.asarray(weight, float)
    copies = weight if (weight == weight.round()).all() else (weight > 0).astype(float)
    counts = generator.multinomial(round(copies.sum()), copies / copies.sum())
    return counts * weight / np.maximum(copies, 1)
