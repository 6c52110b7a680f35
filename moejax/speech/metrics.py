"""Phone error rate."""

from typing import Any

import numpy as np
import pandas as pd


def _count_edits(reference: np.ndarray, hypothesis: np.ndarray) -> int:
    """Return Levenshtein's distance. A running minimum does each row's insertions at once."""
    costs = offsets = np.arange(len(hypothesis) + 1)
    for label in reference:
        costs = np.r_[costs[0] + 1, np.minimum(costs[1:] + 1, costs[:-1] + (hypothesis != label))]
        costs = np.minimum.accumulate(costs - offsets) + offsets
    return int(costs[-1])


def compute_phone_error_rate(reference: Any, predicted: Any, utterances: Any) -> float:
    """Compute the substitutions, deletions and insertions, as a percentage of the reference's segments.

    Equal neighbors are one segment, and silence counts like any other.

    Args:
        reference: Each frame's true label, in order of time.
        predicted: Each frame's predicted label.
        utterances: Each frame's utterance.

    Returns:
        The rate, which insertions can raise above 100.

    Example:
        >>> compute_phone_error_rate(["a", "a", "b", "b"], ["a", "c", "b", "b"], [0, 0, 0, 0])
        50.0
    """
    codes = pd.factorize(np.array([np.asarray(reference, object), np.asarray(predicted, object)]).ravel())[0]
    n_edits = n_segments = 0
    for frames in pd.Series(utterances).groupby(np.asarray(utterances), observed=True).indices.values():
        truth, guess = (labels[np.diff(labels, prepend=-2) != 0] for labels in codes.reshape(2, -1)[:, frames])
        n_edits, n_segments = n_edits + _count_edits(truth, guess), n_segments + len(truth)
    return 100 * n_edits / n_segments
