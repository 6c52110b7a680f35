"""`SpeakerMeasures`: what each speaker's classes are, and how much they overlap."""

from collections.abc import Iterable, Sequence
from itertools import combinations, combinations_with_replacement
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from moejax.data.limits import check_limit
from moejax.estimators import columns, validation
from moejax.estimators.encoding import Encoding
from moejax.estimators.labels import check_labels, find_label_indices, index_labels
from moejax.estimators.sklearn_private import POSITIVE_INTEGER
from moejax.training.class_overlap import measure_overlap

_OVERLAP_COLUMNS = [f"{name}{end}" for name in ("pillai", "affinity") for end in ("", "_low", "_high")]


class SpeakerMeasures(BaseEstimator):
    """Measure each speaker's classes from labelled tokens, in the units of X. A row with a missing value is left out.

    Args:
        group_column: The speaker's column; without it all rows are one speaker's. The other columns are measured.
        n_resamples: The bootstrap resamples behind each interval of `overlap`.
        random_state: Seeds those.

    Attributes:
        classes_: The classes.
    """

    _parameter_constraints: ClassVar[dict] = {"n_resamples": [POSITIVE_INTEGER], "random_state": ["random_state"]}

    def __init__(self, group_column: Any = None, *, n_resamples: int = 1000, random_state: Any = 0) -> None:
        self.group_column = group_column
        self.n_resamples = n_resamples
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Sort the tokens by speaker and class."""
        self._validate_params()
        check_limit("starts", self.n_resamples)
        table = columns.check_table(self, X, reset=True)
        self.classes_, class_index = index_labels(check_labels(y, len(table)))
        encoding = Encoding.fit(table, columns.find_feature_columns(table, None, [self.group_column]))
        if text := [table.columns[position] for position, levels in zip(*encoding, strict=True) if levels]:
            raise ValueError(f"Column {text[0]!r} holds text; every column but group_column must be a measurement.")
        x, groups = encoding.encode(table, float, allow_nan=True), columns.get_groups(table, self.group_column)
        if not (is_complete := ~np.isnan(x).any(1)).any() or x.shape[1] == 0:
            raise ValueError("No row of X has a value in every measured column.")
        speaker_index, speakers = pd.factorize(np.full(len(x), "", object) if groups is None else groups)
        cells, cell_index, counts = np.unique(
            (speaker_index * len(self.classes_) + class_index)[is_complete], return_inverse=True, return_counts=True
        )
        self._names = encoding.get_feature_names(table.columns)
        self._tokens = np.split(x[is_complete][np.argsort(cell_index, kind="stable")], np.cumsum(counts)[:-1])
        speaker_index, class_index = np.divmod(cells, len(self.classes_))
        self._cells = pd.DataFrame({"speaker": speakers[speaker_index], "class": class_index, "n": counts})
        return self

    def summary(self) -> pd.DataFrame:
        """Return a row for each speaker and class: `n`, each column's `mean_*`, and the unbiased `cov_*_*`."""
        check_is_fitted(self)
        means = np.array([tokens.mean(0) for tokens in self._tokens])
        deviations = [tokens - mean for tokens, mean in zip(self._tokens, means, strict=True)]
        freedom = (self._cells.n - 1).replace(0, np.nan).to_numpy()
        covariances = np.array([values.T @ values for values in deviations]) / freedom[:, None, None]
        pairs = combinations_with_replacement(enumerate(self._names), 2)
        measures = {f"mean_{name}": means[:, index] for index, name in enumerate(self._names)}
        measures |= {f"cov_{first}_{second}": covariances[:, i, j] for (i, first), (j, second) in pairs}
        return self._cells.assign(**{"class": self.classes_[self._cells["class"]]}).join(pd.DataFrame(measures))

    def overlap(self, pairs: Iterable[Sequence[Any]] | None = None, coverage: float = 0.95) -> pd.DataFrame:
        """Return Pillai's trace and the Bhattacharyya affinity for each speaker and pair of classes.

        Args:
            pairs: Pairs of classes; by default all.
            coverage: That of the percentile intervals, in the columns `*_low` and `*_high`.

        Returns:
            A row for each speaker who has both classes. Its measures are NaN unless each class has more tokens than
            there are columns.
        """
        check_is_fitted(self)
        validation.check_coverage(coverage)
        if pairs is None:
            check_limit("runs", len(self._cells) * len(self.classes_) // 2)
            indices = np.array(list(combinations(range(len(self.classes_)), 2)), int)
        else:
            indices = find_label_indices(np.array([[a, b] for a, b in pairs], object).ravel(), self.classes_, "pairs")
        cells = self._cells.reset_index(names="cell")
        first, second = (
            cells.rename(columns={"class": side, "n": f"n_{side}", "cell": f"cell_{side}"})
            for side in ("first", "second")
        )
        table = first.merge(pd.DataFrame(indices.reshape(-1, 2), columns=["first", "second"])).merge(second)
        is_measurable = (table[["n_first", "n_second"]] > len(self._names)).all(axis=1).to_numpy()
        values = np.full((len(table), 2, 3), np.nan)
        cell_pairs = table[["cell_first", "cell_second"]].to_numpy()[is_measurable]
        seed = validation.get_local_seed(self.random_state)
        values[is_measurable] = measure_overlap(self._tokens, cell_pairs, self.n_resamples, coverage, seed)
        table = table.assign(first=self.classes_[table["first"]], second=self.classes_[table["second"]])
        measures = pd.DataFrame(values.reshape(len(table), len(_OVERLAP_COLUMNS)), columns=_OVERLAP_COLUMNS)
        return table[["speaker", "first", "second", "n_first", "n_second"]].join(measures)
