"""Class labels, speakers and categories as indices."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from moejax.data.limits import check_limit


def factorize_as_text(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's index among the sorted distinct texts, and those. 7, 7.0 and "7" have the same text."""
    codes, labels = pd.factorize(pd.Series(values), use_na_sentinel=False)
    texts = [str(int(label)) if isinstance(label, float) and label.is_integer() else str(label) for label in labels]
    text_index, distinct = pd.factorize(np.array(texts, object), sort=True)
    return text_index[codes], distinct


def format_labels(values: Any) -> np.ndarray:
    """Return labels as text, so that 7, 7.0 and "7" name the same speaker or category."""
    indices, texts = factorize_as_text(values)
    return texts[indices]


def check_labels(y: Any, n_samples: int, name: str = "y", *, allow_missing: bool = False) -> np.ndarray:
    """Return one label for each sample."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    y = column_or_1d(np.array(y, object) if allow_missing and isinstance(y, list) else y, warn=True)
    if len(y) != n_samples:
        raise ValueError(f"{name} has {len(y)} labels, but X has {n_samples} rows.")
    if allow_missing:
        return y
    if pd.isna(y).any():
        raise ValueError(f"{name} contains NaN at row {pd.isna(y).argmax()}.")
    check_classification_targets(pd.unique(y).repeat(3))
    return y


def index_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct labels, and each sample's index among them."""
    indices, distinct = pd.factorize(labels, sort=True)
    check_limit("classes", len(distinct))
    return np.asarray(distinct, labels.dtype), indices.astype(np.int32)


def find_label_indices(labels: np.ndarray, known: np.ndarray, what: str) -> np.ndarray:
    """Return each label's index in `known`, or -1 if it is missing. An unknown label is an error."""
    indices = pd.Index(known).get_indexer(labels)
    if (indices < 0).any() and len(unknown_labels := pd.unique(labels[(indices < 0) & pd.notna(labels)])):
        raise ValueError(
            f"{what} has labels that the model never saw: {unknown_labels.tolist()[:40]}; "
            f"it knows {known.tolist()[:100]}."
        )
    return indices.astype(np.int32)
