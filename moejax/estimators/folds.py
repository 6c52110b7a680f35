"""Fitting every fold, seed and setting of a cross-validation, as batched work."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GroupKFold, KFold, ParameterGrid, StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import has_fit_parameter

from moejax.core.blocks import iterate_chunks
from moejax.data.limits import check_limit
from moejax.data.splits import split_for_adaptation
from moejax.data.tokens import find_tokens
from moejax.estimators import columns, validation
from moejax.estimators.labels import format_labels
from moejax.estimators.sklearn_private import take_rows
from moejax.execution.checkpoint import resumable

#: The number of values of X, over all fits, that are in memory together.
CHUNK_VALUES = 16 << 20
#: The columns of a result that are neither settings nor scores.
FIT_COLUMNS = ("fold", "seed", "n_train", "n_test", "test_rows", "status", "n_unseen")


@dataclass(frozen=True)
class Dataset:
    """The arguments of `cross_validate` that have one entry for each row."""

    X: Any
    y: Any = None
    groups: Any = None
    sample_weight: Any = None
    units: Any = None
    tokens: Any = None

    def take(self, name: str, rows: np.ndarray) -> Any:
        return None if (values := getattr(self, name)) is None else take_rows(values, rows)


class HeldOutFit(NamedTuple):
    """A row of the result without its scores, the fitted model, and the rows on which to score it.

    `X_test` has each category that training lacked replaced by the reference category. `held_out_rows` are the
    test rows and those that `model` was adapted to.
    """

    description: dict[str, Any]
    model: Any
    test_rows: np.ndarray
    X_test: Any
    unadapted_model: Any
    held_out_rows: np.ndarray


def _find_parameters(estimator: Any, name: str) -> dict[str, Any]:
    """Return the parameters called `name` of the estimator and of any nested ones."""
    return {key: value for key, value in estimator.get_params().items() if key.rpartition("__")[2] == name}


def _find_speakers(estimator: Any, X: Any) -> pd.Series | None:
    """Return the column that the first `group_column` of the estimator, or of a pipeline, names."""
    column = next((value for value in _find_parameters(estimator, "group_column").values() if value is not None), None)
    table = X if isinstance(X, pd.DataFrame) or column is None else pd.DataFrame(X)
    return None if column is None else columns.check_complete(table.iloc[:, columns.find_column(table, column)])


def _create_splits(
    estimator: Any, data: Dataset, groups: Any, tokens: Any, cv: Any
) -> list[tuple[np.ndarray, np.ndarray]]:
    if isinstance(cv, Integral):
        if groups is None and tokens is not None:
            splitter, groups = StratifiedGroupKFold if is_classifier(estimator) else GroupKFold, tokens
        else:
            splitter = GroupKFold if groups is not None else StratifiedKFold if is_classifier(estimator) else KFold
        cv = splitter(cv, shuffle=True, random_state=0)
    rows = np.arange(np.shape(data.X)[0])
    splits = [(rows[train], rows[test]) for train, test in check_cv(cv).split(data.X, data.y, groups)]
    for kind, labels in (("group", groups), ("token", data.tokens)):
        for train, test in splits if labels is not None else ():
            if shared := set(np.asarray(labels)[train]) & set(np.asarray(labels)[test]):
                raise ValueError(
                    f"cv puts {kind} {min(shared)!r} on both sides of a split; use GroupKFold or an integer."
                )
    return splits


def _fit_models(models: list[Any], data: Dataset, train_rows: list[np.ndarray]) -> None:
    subsets = {
        id(rows): [data.take(name, rows) for name in ("X", "y", "sample_weight", "units")] for rows in train_rows
    }
    jobs = [(model, *subsets[id(rows)]) for model, rows in zip(models, train_rows, strict=True)]
    if hasattr(models[0], "_fit_together"):
        models[0]._fit_together([job if has_fit_parameter(models[0], "units") else job[:4] for job in jobs])
        return
    for model, X, y, sample_weight, units in jobs:
        prefix = f"{model.steps[-1][0]}__" if hasattr(model, "steps") else ""
        options = {"sample_weight": sample_weight, "units": units}
        model.fit(X, y, **{prefix + name: value for name, value in options.items() if value is not None})


def _replace_unseen_categories(model: Any, X: Any) -> tuple[Any, np.ndarray]:
    """Return `X` with the reference category in place of any that training lacked, and which rows had one."""
    is_unseen = np.zeros(np.shape(X)[0], bool)
    encodings = [getattr(model, name) for name in ("encoding_", "gate_encoding_") if hasattr(model, name)]
    for position, levels in (pair for encoding in encodings for pair in zip(*encoding, strict=True) if pair[1]):
        labels = format_labels(X.iloc[:, position] if isinstance(X, pd.DataFrame) else np.asarray(X)[:, position])
        if not (is_known := pd.Index(labels).isin(levels)).all():
            X = X.copy() if isinstance(X, pd.DataFrame) else pd.DataFrame(X).infer_objects()
            X.isetitem(position, np.where(is_known, labels, levels[0]))
            is_unseen |= ~is_known
    return X, is_unseen


def _has_unseen_label(model: Any, data: Dataset, rows: np.ndarray, name: str = "y") -> np.ndarray:
    known = getattr(model, "classes_" if name == "y" else "units_", None)
    labels = data.take(name, rows)
    return np.zeros(len(rows), bool) if known is None or labels is None else ~pd.Index(np.ravel(labels)).isin(known)


def adapt_model(model: Any, data: Dataset, rows: np.ndarray, uses_labels: bool = True, **options: Any) -> Any:
    """Adapt to those of `rows` whose categories, and labels if they are used, the model knows."""
    is_unseen = _replace_unseen_categories(model, data.take("X", rows))[1]
    names = ["y", *["units"] * (data.units is not None)] if uses_labels else []
    for name in names:
        is_unseen |= _has_unseen_label(model, data, rows, name)
    rows = rows[~is_unseen]
    return model.adapt(*(data.take(name, rows) for name in ("X", *names)), **options) if len(rows) else model


def fit_folds(
    estimator: Any,
    data: Dataset,
    cv: Any = 5,
    seeds: Any = 1,
    grid: Any = None,
    adapt_rows: int = 0,
    out: str | Path | None = None,
    **adapt_options: Any,
) -> Iterator[HeldOutFit]:
    """Yield each fit of a cross-validation. `cross_validate` documents the arguments."""
    check_consistent_length(*vars(data).values())
    speakers = _find_speakers(estimator, data.X)
    groups = speakers if data.groups is None else data.groups
    groups = None if groups is None else np.asarray(groups)
    if adapt_rows and (speakers is None or not hasattr(estimator, "adapt")):
        raise ValueError("adapt_rows needs an estimator with a group_column and an adapt method.")
    tokens = data.tokens
    if tokens is None and (adapt_rows or (groups is None and isinstance(cv, Integral))):
        tokens = find_tokens(data.X, data.y if is_classifier(estimator) else None, speakers)
    splits, settings = _create_splits(estimator, data, groups, tokens, cv), list(ParameterGrid(grid or {}))
    n_seeds = int(seeds) if isinstance(seeds, Integral) else len(seeds := list(seeds))
    check_limit("runs", len(settings) * len(splits) * n_seeds)
    seed_parameters = _find_parameters(estimator, "random_state")
    # Without a seed of its own the estimator counts from 0, so that a call can be repeated.
    base_seed = validation.get_base_seed(next(iter(seed_parameters.values()), None) or 0)
    seeds = list(range(base_seed, base_seed + n_seeds)) if isinstance(seeds, Integral) else seeds
    runs = list(product(settings, range(len(splits)), seeds))
    if not runs or adapt_rows < 0:
        raise ValueError("cross_validate needs at least one fold and one seed, and adapt_rows cannot be negative.")
    n_samples = np.shape(data.X)[0]
    is_adapting, is_scored = np.zeros(n_samples, bool), np.ones(n_samples, bool)
    if adapt_rows:
        is_adapting, is_scored = split_for_adaptation(format_labels(speakers), tokens, adapt_rows, seed=0)

    # Memory addresses, as in the repr of an optimizer, differ from one process to the next.
    description = re.sub(
        r"0x[0-9a-fA-F]+", "", repr((type(estimator).__name__, sorted(estimator.get_params().items()), settings))
    )
    with resumable(out, description, data.X, data.y, data.sample_weight, data.units, splits, seeds, adapt_rows):
        for chunk in iterate_chunks(len(runs), CHUNK_VALUES // np.prod(np.shape(data.X))):
            models = [
                clone(estimator).set_params(**dict.fromkeys(seed_parameters, seed) | setting)
                for setting, _, seed in runs[chunk]
            ]
            _fit_models(models, data, [splits[fold][0] for _, fold, _ in runs[chunk]])
            for (setting, fold, seed), model in zip(runs[chunk], models, strict=True):
                train, held_out = splits[fold]
                test = held_out[is_scored[held_out]]
                if len(test) == 0:
                    raise ValueError(
                        f"Adapting to {adapt_rows} rows of each speaker leaves no row of fold {fold} to score."
                    )
                unadapted = model
                if adapt_rows:
                    model = adapt_model(model, data, held_out[is_adapting[held_out]], **adapt_options)
                X_test, is_unseen = _replace_unseen_categories(model, data.take("X", test))
                n_unseen = int((is_unseen | _has_unseen_label(model, data, test)).sum())
                checksum = f"{zlib.crc32(np.sort(test).tobytes()):08x}"
                values = fold, seed, len(train), len(test), checksum, getattr(model, "status_", ""), n_unseen
                yield HeldOutFit(
                    setting | dict(zip(FIT_COLUMNS, values, strict=True)), model, test, X_test, unadapted, held_out
                )
