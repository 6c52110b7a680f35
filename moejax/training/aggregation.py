"""Sums and summaries by label."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from moejax.execution.storage import iterate_row_chunks


class ColumnSummary(NamedTuple):
    """Statistics of each label's values in each column, `(n_labels, n_columns)`; NaN where there are too few."""

    n_values: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray


def sum_by_label(labels: np.ndarray, weight: np.ndarray, values: np.ndarray, n_labels: int) -> np.ndarray:
    """Return the weighted sum of the rows of `values` that carry each label, `(n_labels, n_columns)`."""
    return sparse.csc_array((weight, labels, np.arange(len(labels) + 1)), (n_labels, len(labels))) @ values


def sum_outer_products(labels: np.ndarray, values: np.ndarray, n_labels: int) -> np.ndarray:
    """Return the sum of `v v'` over the rows that carry each label, `(n_labels, n_columns, n_columns)`."""
    parts = np.split(values[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels, minlength=n_labels))[:-1])
    return np.array([part.T @ part for part in parts])


def average_by_label(
    labels: np.ndarray, weight: np.ndarray, values: np.ndarray, n_labels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's weighted mean of `values`, which is 0 for an absent label, and its total weight."""
    counts = np.bincount(labels, weight, n_labels)
    return sum_by_label(labels, weight, values, n_labels) / np.maximum(counts, 1e-30)[:, None], counts


def summarize_by_label(labels: np.ndarray, values: np.ndarray, n_labels: int) -> ColumnSummary:
    """Summarize the values that are not NaN, in bounded memory. The variance is unbiased."""
    count, mean, squares = np.zeros((3, n_labels, values.shape[1]))
    low, high = np.full((2, *count.shape), np.nan)
    for rows in iterate_row_chunks(values):
        by_label = pd.DataFrame(values[rows], copy=False).groupby(
            pd.Categorical.from_codes(labels[rows], pd.RangeIndex(n_labels)), observed=False
        )
        low, high = np.fmin(low, by_label.min().to_numpy()), np.fmax(high, by_label.max().to_numpy())
        # Chan, Golub and LeVeque's update of the mean and the sum of squared deviations.
        chunk_count, shift = by_label.count().to_numpy(), np.nan_to_num(by_label.mean().to_numpy() - mean)
        fraction = chunk_count / np.maximum(count + chunk_count, 1)
        squares += chunk_count * np.nan_to_num(by_label.var(ddof=0).to_numpy()) + count * fraction * shift**2
        count, mean = count + chunk_count, mean + fraction * shift
    variance = np.where(low == high, 0, squares) / np.where(count > 1, count - 1, np.nan)
    return ColumnSummary(count, np.clip(mean, low, high), np.sqrt(variance), low, high)
