"""Testing whether one model is better than another."""

import numpy as np
import pandas as pd
from scipy import stats

from moejax.estimators.folds import FIT_COLUMNS


def _split_by_setting(results: pd.DataFrame) -> list[pd.DataFrame]:
    settings = [name for name in results if name not in FIT_COLUMNS and not name.startswith("test_")]
    if not settings:
        return [results]
    return [rows for _, rows in results.groupby(results[settings].map(repr).sum(axis=1), sort=False)]


def compare(first: pd.DataFrame, second: pd.DataFrame | None = None, score: str = "test_score") -> pd.Series:
    """Test the difference between two models' cross-validated scores.

    Seeds are averaged within a fold, since they bring no new data. The error is corrected for training sets that
    overlap.

    Args:
        first: A result of `cross_validate`.
        second: Another on the same folds; omit it if `first` holds two settings.
        score: The column to compare.

    Returns:
        The first model's mean score minus the second's, with its `std_error`, `t`, `p` and 95% interval.

    References:
        Nadeau and Bengio (2003).
    """
    models = [rows for results in (first, second) if results is not None for rows in _split_by_setting(results)]
    if len(models) != 2:
        raise ValueError(f"compare needs the rows of exactly two models; got {len(models)}.")
    first_folds, second_folds = (
        rows.groupby(["fold", "test_rows"])[[score, "n_train", "n_test"]].mean() for rows in models
    )
    if not first_folds.index.equals(second_folds.index) or len(first_folds) < 2:
        raise ValueError("The two models must be scored on the same rows of the same folds, and on at least two folds.")
    differences, n_folds = first_folds[score] - second_folds[score], len(first_folds)
    mean = differences.mean()
    std_error = np.sqrt(differences.var() * (1 / n_folds + first_folds.n_test.mean() / first_folds.n_train.mean()))
    t, half_width = mean / max(std_error, 1e-300), stats.t.ppf(0.975, n_folds - 1) * std_error
    test = {"difference": mean, "std_error": std_error, "t": t, "p": 2 * stats.t.sf(abs(t), n_folds - 1)}
    return pd.Series(test | {"low": mean - half_width, "high": mean + half_width, "folds": n_folds})
