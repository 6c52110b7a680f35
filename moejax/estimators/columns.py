"""The user's X as a table: its columns by name or position, and its group column."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data
lazy import narwhals

from moejax.data.names import describe_unknown_name
from moejax.estimators.labels import factorize_as_text
from moejax.execution.storage import is_large_map, take_rows

#: The name of the one group of a table without a group column.
DEFAULT_GROUP = ""


def convert_foreign_frame(X: Any) -> Any:
    """Convert a Polars, PyArrow or other data frame to pandas, keeping each column's type. Other input is unchanged."""
    if isinstance(X, pd.DataFrame | np.ndarray | list):
        return X
    frame = narwhals.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, narwhals.DataFrame):
        return X

    def convert(column: Any) -> Any:
        if column.dtype == narwhals.Enum:
            return pd.Categorical(column.to_list(), column.dtype.categories, ordered=True)
        return column.to_numpy()

    return pd.DataFrame({column.name: convert(column) for column in frame.iter_columns()})


def _convert_array(estimator: Any, X: Any) -> pd.DataFrame:
    array = check_array(X, dtype=None, ensure_all_finite=False, estimator=estimator)
    table = pd.DataFrame(array, copy=False)
    if array.dtype.kind in "OUS":
        group_column = getattr(estimator, "group_column", None)
        group_position = group_column % table.shape[1] if isinstance(group_column, Integral) else None
        # In an array of mixed types a column is numeric if every cell reads as a number. Speakers stay as typed.
        for position in set(range(table.shape[1])) - {group_position}:
            with suppress(ValueError):
                table.isetitem(position, array[:, position].astype(float))
    return table


def _restore_group_column(estimator: Any, table: pd.DataFrame, adapted_groups: Collection[str]) -> pd.DataFrame:
    """Assign rows that name no speaker to the model's only adapted speaker."""
    names, group_column = list(getattr(estimator, "feature_names_in_", ())), estimator.group_column
    name = names[group_column] if names and isinstance(group_column, Integral) else group_column
    if not adapted_groups or name not in names or name in table:
        return table
    if len(adapted_groups) > 1:
        raise ValueError(f"X has no column {name!r}, and the model is adapted to several: {list(adapted_groups)[:20]}.")
    table = table.copy(deep=False)
    table.insert(min(names.index(name), table.shape[1]), name, next(iter(adapted_groups)))
    return table


def check_table(estimator: Any, X: Any, *, reset: bool, adapted_groups: Collection[str] = ()) -> pd.DataFrame:
    """Return `X` as a DataFrame with the columns that the estimator was fitted on."""
    X = convert_foreign_frame(X)
    table = (
        _restore_group_column(estimator, X, adapted_groups)
        if isinstance(X, pd.DataFrame)
        else _convert_array(estimator, X)
    )
    if 0 in table.shape:
        raise ValueError(f"X has {table.shape[0]} rows and {table.shape[1]} columns; it needs at least one of each.")
    validate_data(estimator, table, reset=reset, skip_check_array=True)
    return table


def get_storage(table: pd.DataFrame) -> np.ndarray:
    """Return the large memory map of which `table` is a view; for any other table, its first column."""
    first_column = table.iloc[:, 0].to_numpy()
    return table.to_numpy() if is_large_map(first_column) else first_column


def select_rows(table: pd.DataFrame, is_selected: np.ndarray) -> pd.DataFrame:
    """Return `table[is_selected]`. The rows of a large memory map stay out of memory."""
    if not is_large_map(storage := get_storage(table)):
        return table[is_selected]
    return pd.DataFrame(take_rows(storage, np.flatnonzero(is_selected)), columns=table.columns, copy=False)


def find_column(table: pd.DataFrame, column: Any) -> int:
    """Return a column's position, from its name or position."""
    if isinstance(column, Integral):
        if not -table.shape[1] <= column < table.shape[1]:
            raise ValueError(f"There is no column {column}: X has {table.shape[1]}.")
        return int(column) % table.shape[1]
    if column not in table.columns:
        raise ValueError(describe_unknown_name("column", column, table.columns))
    return table.columns.get_loc(column)


def find_feature_columns(table: pd.DataFrame, columns: Any, reserved: Sequence[Any] = ()) -> list[int]:
    """Return the positions of `columns`. `None` is all but the `reserved` ones, which can never be features."""
    reserved_positions = {find_column(table, column) for column in reserved if column is not None}
    if columns is None:
        return [position for position in range(table.shape[1]) if position not in reserved_positions]
    positions = [find_column(table, column) for column in ([columns] if np.isscalar(columns) else columns)]
    if conflicts := reserved_positions.intersection(positions):
        raise ValueError(f"Column {table.columns[min(conflicts)]!r} has another role, so it cannot be a feature.")
    return positions


def check_complete(values: pd.Series) -> pd.Series:
    if values.hasnans:
        raise ValueError(f"X contains NaN at row {values.isna().argmax()}, column {values.name!r}.")
    return values


def factorize_groups(table: pd.DataFrame, column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's group as an index, and the sorted names. Without a `column` there is one group."""
    if column is None:
        return np.zeros(len(table), np.intp), np.array([DEFAULT_GROUP], object)
    return factorize_as_text(check_complete(table.iloc[:, find_column(table, column)]))


def get_groups(table: pd.DataFrame, column: Any) -> np.ndarray | None:
    """Return each row's group as text, or `None` without a group column."""
    if column is None:
        return None
    group_index, names = factorize_groups(table, column)
    return names[group_index]
