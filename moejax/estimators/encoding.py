"""Encoding a table's columns as numbers: categories as indicators, and dates and durations in days."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from moejax.data.limits import check_limit
from moejax.estimators import validation
from moejax.estimators.columns import check_complete, get_storage
from moejax.estimators.labels import find_label_indices, format_labels
from moejax.execution.storage import build_rows

_TIME_TYPES = ("datetime64", "datetime", "date", "timedelta64", "timedelta")


def _is_time(values: pd.Series) -> bool:
    return values.dtype.kind in "mM" or (values.dtype == object and pd.api.types.infer_dtype(values) in _TIME_TYPES)


def _convert_to_numbers(values: pd.Series, dtype: Any) -> np.ndarray:
    if _is_time(values):
        is_duration = pd.api.types.infer_dtype(values).startswith("timedelta")
        elapsed = (
            pd.to_timedelta(values) if is_duration else pd.to_datetime(values, utc=True) - pd.Timestamp(0, tz="UTC")
        )
        values = elapsed / pd.Timedelta(days=1)
    return values.to_numpy(dtype, na_value=np.nan)


def _find_levels(values: pd.Series) -> list[str] | None:
    """Return a column's categories with the reference level first, or `None` if it is numeric."""
    if pd.api.types.is_numeric_dtype(values.infer_objects()) or _is_time(values):
        return None
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    if is_categorical and values.cat.ordered:
        levels = list(format_labels(check_complete(values).cat.remove_unused_categories().cat.categories))
    else:
        levels = sorted(set(format_labels(check_complete(values))))
    check_limit("categories in a column", len(levels), f"column {values.name!r} has")
    if not is_categorical and len(levels) > 20:
        words = [level for level in levels if pd.isna(pd.to_numeric(level, errors="coerce"))]
        if 0 < len(words) < len(levels) / 4:
            raise ValueError(f"Column {values.name!r} holds numbers, but also {words[0]!r}.")
    return levels


class Encoding(NamedTuple):
    """Some columns of X as features.

    Attributes:
        positions: The columns.
        levels: For each, its categories, or `None` if it is numeric. Each category but the first has an indicator.
    """

    positions: list[int]
    levels: list[list[str] | None]

    @classmethod
    def fit(cls, table: pd.DataFrame, positions: list[int]) -> Encoding:
        check_limit("feature columns", len(positions))
        dtypes = table.dtypes.tolist()
        levels = [
            None if dtypes[position].kind in "biuf" else _find_levels(table.iloc[:, position]) for position in positions
        ]
        encoding = cls(positions, levels)
        check_limit("feature columns", sum(encoding.get_widths()), "with indicators there are")
        return encoding

    def get_widths(self) -> list[int]:
        """Return the number of features that each column gives."""
        return [1 if levels is None else len(levels) - 1 for levels in self.levels]

    def get_feature_names(self, column_names: Sequence[Any]) -> list[str]:
        return [
            f"{column_names[position]}{suffix}"
            for position, levels in zip(self.positions, self.levels, strict=True)
            for suffix in ([""] if levels is None else [f"={level}" for level in levels[1:]])
        ]

    def is_single_precision(self, table: pd.DataFrame) -> bool | None:
        """Return whether float32 holds every numeric column exactly and some column is float32; `None` if undecided."""
        dtypes, has_float32 = table.dtypes.tolist(), False
        for position in (position for position, levels in zip(*self, strict=True) if levels is None):
            if dtypes[position] == np.float32:
                has_float32 = True
            elif dtypes[position].kind not in "biu" or table.iloc[:, position].astype(float).abs().max() > 2**24:
                return False
        return has_float32 or None

    def encode(self, table: pd.DataFrame, dtype: Any, allow_nan: bool = False) -> np.ndarray:
        """Return `(n_samples, n_features)`. An infinity, an unknown category and by default NaN are errors."""
        x = self._encode_numeric(table, dtype)
        if x is None:
            x = np.hstack(
                [_encode_column(table.iloc[:, position], levels, dtype) for position, levels in zip(*self, strict=True)]
            )
        validation.check_finite(x, self.get_feature_names(table.columns.tolist()), allow_nan=allow_nan)
        return x

    def _encode_numeric(self, table: pd.DataFrame, dtype: Any) -> np.ndarray | None:
        """Return the features if every column holds plain numbers; without a copy, if they lead and have `dtype`."""
        dtypes = table.dtypes.tolist()
        if any(self.levels) or not all(dtypes[position].kind in "biuf" for position in self.positions):
            return None
        if self.positions == list(range(len(self.positions))) and all(dtypes[i] == dtype for i in self.positions):
            return (table if len(self.positions) == len(dtypes) else table.iloc[:, : len(self.positions)]).to_numpy()
        return build_rows(
            lambda rows: table.iloc[rows, self.positions].to_numpy(dtype, na_value=np.nan), get_storage(table)
        )


def _encode_column(values: pd.Series, levels: list[str] | None, dtype: Any) -> np.ndarray:
    if levels is None:
        return _convert_to_numbers(values, dtype)[:, None]
    indices = find_label_indices(
        format_labels(check_complete(values)), np.array(levels, object), f"Column {values.name!r}"
    )
    return (indices[:, None] == np.arange(1, len(levels))).astype(dtype)


def choose_table_dtype(requested: Any, table: pd.DataFrame, *encodings: Encoding) -> np.dtype:
    """Return the `dtype` parameter or, by default, the narrowest float type that holds every column in use."""
    verdicts = {encoding.is_single_precision(table) for encoding in encodings} - {None}
    return validation.choose_dtype(requested, np.float32 if verdicts == {True} else np.float64)
