"""Finding a table's speakers and features for a user who has not named them, and selecting its rows."""

import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from moejax.data.names import describe_unknown_name

_SUFFIX = r"([ _.]?(id|num|no|number|name|index))?"
_SPEAKER = re.compile(rf"(speaker|talker|subject|participant){_SUFFIX}", re.IGNORECASE)
_TOKEN = re.compile(
    rf"(token|segment|interval|utterance|item|trial){_SUFFIX}|(vowel|phone)[ _.]?(id|index)|id", re.IGNORECASE
)
_ROW_NUMBER = re.compile(r"unnamed: \d+|row([ _.]?(names?|number|id))?|index", re.IGNORECASE)
_TIME = re.compile(r"((rel|prop|start|end)[ _.]?)?time([ _.]?(s|ms))?|beg|start|end|frame|tmin|tmax", re.IGNORECASE)
_FORMANT = re.compile(r"f(\d+)([ _.@(].*|hz|bark|mel)?", re.IGNORECASE)
_DURATION = re.compile(r"dur(ation)?([ _.(].*)?", re.IGNORECASE)
#: A measurement beyond F1 and F2 is not a default feature if it is missing in more than this fraction of the rows.
MAX_MISSING_FRACTION = 0.1
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


class Speakers(NamedTuple):
    """The column that names the speaker, and each row's speaker."""

    column: str
    labels: pd.Series


def is_identifier_name(name: str) -> bool:
    """Return whether a column of this name holds speakers or token identifiers."""
    return bool(_SPEAKER.fullmatch(name) or _TOKEN.fullmatch(name)) or name.lower() in ("name", "file_name")


def find_column_name(table: pd.DataFrame, name: str) -> str:
    """Return the column called `name` or, failing that, the only one that differs from it in letter case alone."""
    matches = (
        [name] if name in table else [column for column in table if str(column).casefold() == name.strip().casefold()]
    )
    if len(matches) != 1:
        raise ValueError(describe_unknown_name("column", name, table.columns))
    return matches[0]


def _get_formant_number(name: str) -> int | None:
    return int(match[1]) if (match := _FORMANT.fullmatch(name)) else None


def _has_formants(table: pd.DataFrame) -> bool:
    return {1, 2} <= set(map(_get_formant_number, table))


def find_speakers(table: pd.DataFrame, column: str | None = None) -> Speakers | None:
    """Return the speakers in `column`; by default in the first column named like a speaker, or in FAVE's `name`."""
    names = {name.lower(): name for name in table}
    column = column or next((name for name in table if _SPEAKER.fullmatch(name)), None)
    column = column or (
        names.get("name") if _has_formants(table) and not table[names.get("name", table.columns[0])].is_unique else None
    )
    if column is None:
        return None
    labels = table[column]
    if column.lower() == "speaker_num" and "file_name" in names:
        labels = table[names["file_name"]].astype("str") + ":" + labels.astype("str")  # new-fave counts within a file.
    return Speakers(column, labels)


def find_token_column(table: pd.DataFrame, target: str, speakers: pd.Series | None) -> pd.Series | None:
    """Return each row's token if a column names one, as in formant tracks. All the rows of a token share its target."""
    scope = [table[name] for name in table if name.lower() in ("file", "file_name", "filename")]
    scope += [] if speakers is None else [speakers]
    for name in filter(_TOKEN.fullmatch, table.columns.drop(target)):
        tokens = table.groupby([*scope, table[name], table[target]], dropna=False, sort=False).ngroup()
        if 2 * table[target].nunique() < tokens.nunique() < len(table):
            return tokens
    return None


def _is_row_counter(values: pd.Series) -> bool:
    if len(values) < 5 or (values.astype(float) % 1).any():
        return False
    if values.is_unique:
        return values.is_monotonic_increasing or values.max() - values.min() == len(values) - 1
    return values.nunique() > 20 and values.diff().iloc[1:].isin([0, 1]).all()  # It counts tokens of several rows.


def _is_target_copy(values: pd.Series, target: pd.Series, is_classification: bool) -> bool:
    """Return whether the column is the target under other labels, or in other units."""
    if not is_classification:
        return abs(values.rank().corr(target.rank())) > 1 - 1e-9
    return values.nunique() <= target.nunique() and target.groupby(values).nunique().max() == 1


def _find_exclusion_reason(
    column: pd.Series, target: pd.Series, is_classification: bool, has_formants: bool
) -> str | None:
    name, values = str(column.name), column.dropna()
    if not pd.api.types.is_numeric_dtype(values):
        return "text"
    if values.nunique() < 2:
        return "constant"
    if _SPEAKER.fullmatch(name):
        return "names the speaker"
    if _ROW_NUMBER.fullmatch(name) or _TOKEN.fullmatch(name) or _is_row_counter(values):
        return "row number"
    if _is_target_copy(values, target[values.index], is_classification):
        return "the target's twin"
    if is_classification and _TIME.fullmatch(name):
        return "position in the recording"
    if has_formants and not (_FORMANT.fullmatch(name) or _DURATION.fullmatch(name)):
        return "not a formant or duration"
    if has_formants and _get_formant_number(name) not in (1, 2) and column.isna().mean() > MAX_MISSING_FRACTION:
        return "often missing"
    return None


def choose_default_features(
    table: pd.DataFrame, target: str, reserved: Sequence[str], is_classification: bool
) -> tuple[list[str], dict[str, str]]:
    """Return the numeric columns that are safe to learn from, and why each of the others is not."""
    sample, has_formants = table.iloc[:: 1 + len(table) // 100_000], _has_formants(table.drop(columns=target))
    candidates = table.columns.drop([target, *reserved])
    reasons = {
        name: _find_exclusion_reason(sample[name], sample[target], is_classification, has_formants)
        for name in candidates
    }
    return [name for name in candidates if reasons[name] is None], {
        name: reason for name, reason in reasons.items() if reason
    }


def parse_condition(condition: str) -> tuple[str, str, str]:
    """Split a condition such as `stress=1`, `vowel!=AH0|ER0` or `dur>=0.05` into its column, operator and value."""
    match = re.fullmatch(r"\s*(.+?)\s*(==|!=|<=|>=|=|<|>)\s*(.*?)\s*", condition)
    if match is None:
        raise ValueError(f"A condition has the form COLUMN=VALUE, with =, !=, <, <=, > or >=; got {condition!r}.")
    return match[1], match[2], match[3]


def evaluate_condition(values: pd.Series, comparison: str, text: str) -> np.ndarray:
    """Return whether each of `values` meets the condition. With = and !=, `text` may list alternatives with |."""
    alternatives = pd.Series(
        [part.strip().strip("'") if part.strip()[:1] == "'" else part.strip() for part in text.split("|")]
    )
    is_numeric = pd.api.types.is_numeric_dtype(values) and values.dtype != bool
    if is_numeric:
        alternatives = pd.to_numeric(alternatives, errors="coerce")
    if alternatives.hasnans or (comparison in _COMPARISONS and not (is_numeric and len(alternatives) == 1)):
        raise ValueError(
            f"The {'numeric' if is_numeric else 'text'} column {values.name!r} "
            f"cannot be compared with {comparison}{text}."
        )
    if comparison in _COMPARISONS:
        return _COMPARISONS[comparison](values, alternatives[0]).to_numpy()
    return (values if is_numeric else values.astype("str")).isin(alternatives).to_numpy() != (comparison == "!=")
