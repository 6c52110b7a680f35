"""`cross_validate`: held-out scores for folds by seeds by settings."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring

from moejax.estimators.columns import convert_foreign_frame
from moejax.estimators.folds import Dataset, fit_folds


def _compute_log_density(model: Any, X: Any, y: Any) -> np.ndarray:
    """Return the log predictive density of each row; NaN for a model that has none."""
    if is_classifier(model) and hasattr(model, "predict_proba"):
        # A class that training lacked has probability 0; the floor keeps the mean finite.
        probabilities = np.pad(model.predict_proba(X), ((0, 0), (0, 1)))
        class_index = pd.Index(model.classes_).get_indexer(np.ravel(y))
        return np.log(np.maximum(probabilities[np.arange(len(probabilities)), class_index], 1e-15))
    if hasattr(model, "log_density"):
        return model.log_density(X, y)
    return model.score_samples(X) if hasattr(model, "score_samples") else np.full(np.shape(X)[0], np.nan)


def cross_validate(
    estimator: Any,
    X: Any,
    y: Any = None,
    groups: Any = None,
    cv: Any = 5,
    seeds: Any = 1,
    grid: Any = None,
    scoring: Any = None,
    adapt_rows: int = 0,
    *,
    sample_weight: Any = None,
    units: Any = None,
    tokens: Any = None,
    out: str | Path | None = None,
) -> pd.DataFrame:
    """Fit every fold, seed and setting, and score each on its held-out rows.

    Args:
        estimator: A moejax estimator, whose fits are batched, or any scikit-learn estimator or pipeline.
        X: The inputs.
        y: The targets.
        groups: The rows of a group stay on one side of each split; by default the estimator's `group_column`.
        cv: A number of shuffled folds, the same in every call; a scikit-learn splitter; or pairs of row indices.
        seeds: How many, counted from the estimator's `random_state`, or a list of them.
        grid: Settings to try, as for `GridSearchCV`. All use the same folds.
        scoring: A scikit-learn scorer, or a list or dict of them whose first is `test_score`. By default the
            estimator's `score`. `test_log_density` is always present.
        adapt_rows: Adapt to this many random labelled rows of each held-out group, and score the others.
        sample_weight: Weights, for fitting and scoring.
        units: Finer labels, for `GaussianNetworkClassifier`.
        tokens: Each row's token or utterance, which is never divided between scored rows and the others. By default
            the utterances of `speech.load_frames`, or the formant tracks that consecutive rows form.
        out: A directory that keeps finished runs, so that the same call resumes after an interruption.

    Returns:
        A row for each fit. `n_unseen` counts the scored rows whose class or category did not occur in training.
    """
    named = (
        scoring
        if isinstance(scoring, dict)
        else {name: name for name in scoring}
        if isinstance(scoring, list | tuple)
        else {}
    )
    scorers = {name: check_scoring(estimator, scorer) for name, scorer in (named or {"score": scoring}).items()}
    data, rows = Dataset(convert_foreign_frame(X), y, groups, sample_weight, units, tokens), []
    for description, model, test_rows, X_test, *_ in fit_folds(estimator, data, cv, seeds, grid, adapt_rows, out):
        y_test, weight = data.take("y", test_rows), data.take("sample_weight", test_rows)
        options = {} if weight is None else {"sample_weight": weight}
        scores = {f"test_{name}": scorer(model, X_test, y_test, **options) for name, scorer in scorers.items()}
        log_density = float(np.average(_compute_log_density(model, X_test, y_test), weights=weight))
        rows.append(
            description | {"test_score": next(iter(scores.values()))} | scores | {"test_log_density": log_density}
        )
    return pd.DataFrame(rows)
