"""The vowel table, the splits of its speakers, and the inputs that each system receives."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from moejax.core.batch import Batch
from moejax.data.datasets import CATEGORIES, VOWELS, peterson_barney
from moejax.data.selection import find_column_name
from moejax.data.splits import draw_speakers
from moejax.experiments.nowlan import published

N_ENROLLMENT_VOWELS = 3
MIN_SPEAKERS = 6


@dataclass(frozen=True)
class VowelData:
    """Complete tokens. `table` has speaker, vowel and any category as categoricals, f1, f2 and `is_enrollment`.

    A new speaker enrolls with one token of each of the first three vowels.
    """

    table: pd.DataFrame
    is_original: bool = False

    @property
    def has_categories(self) -> bool:
        return "category" in self.table

    def get_codes(self, column: str) -> np.ndarray:
        return self.table[column].cat.codes.to_numpy(int)

    def get_labels(self, column: str) -> list:
        return list(self.table[column].cat.categories)

    def get_indicators(self, column: str) -> np.ndarray:
        return np.eye(len(self.get_labels(column)))[self.get_codes(column)]

    @cached_property
    def enrollment_formants(self) -> np.ndarray:
        """Each speaker's log formants of the enrollment tokens, `(n_speakers, 6)`; NaN for a token that is absent."""
        tokens = self.table[self.table.is_enrollment]
        formants = np.full((len(self.get_labels("speaker")), N_ENROLLMENT_VOWELS, 2), np.nan)
        formants[tokens.speaker.cat.codes, tokens.vowel.cat.codes] = np.log(tokens[["f1", "f2"]])
        return formants.reshape(len(formants), -1)

    def describe(self) -> dict[str, Any]:
        """Return what a report needs to know of the data, for `DataFrame.attrs`."""
        categories = self.table.groupby("speaker").category.first() if self.has_categories else None
        return {
            "is_original_data": self.is_original,
            "vowels": list(map(str, self.get_labels("vowel"))),
            "speakers": list(map(str, self.get_labels("speaker"))),
            "speaker_categories": None if categories is None else list(map(str, categories)),
        }

    def draw_test_tokens(self, is_new_speaker_test: bool, seed: int) -> np.ndarray:
        """Return a mask of the test speakers' tokens: the paper's numbers, or the same fraction of other data."""
        counts = published.NEW_SPEAKERS if is_new_speaker_test else published.TEST_SPEAKERS
        table = self.table if self.has_categories else self.table.assign(category="all")
        if not self.is_original:
            sizes = table.groupby("category").speaker.nunique()
            counts = dict(np.maximum((sizes * sum(counts.values()) / 75).round().astype(int), sizes == sizes.max()))
        return table.speaker.isin(draw_speakers(table, counts, seed)).to_numpy()


def _select_columns(data: pd.DataFrame) -> pd.DataFrame:
    has_category = any(str(name).casefold() == "category" for name in data)
    names = ["speaker", "vowel", "f1", "f2", *["category"] * has_category]
    table = pd.DataFrame({name: data[find_column_name(data, name)].to_numpy() for name in names})
    for name in ("f1", "f2"):
        if not pd.api.types.is_numeric_dtype(table[name]):
            raise ValueError(f"The column {name!r} must hold frequencies in Hz, but it holds text.")
        table[name] = table[name].astype(float).where((table[name] > 0) & np.isfinite(table[name]))
    if not 100 < table.f1.median() < 2000:
        raise ValueError(f"The formants must be in Hz, but the median of f1 is {table.f1.median():g}.")
    return table


def load_vowels(data: pd.DataFrame | None = None) -> VowelData:
    """Validate a user's table, or load Peterson and Barney's. Incomplete rows are left out with a warning."""
    original = _select_columns(peterson_barney())
    table = original if data is None else _select_columns(data)
    is_original = table.astype(str).equals(original.astype(str))
    if n_incomplete := table.isna().any(axis=1).sum():
        warnings.warn(f"Left out {n_incomplete:,} of {len(table):,} rows that lack a formant or a label.", stacklevel=2)
        table = table.dropna(ignore_index=True)
    if table.speaker.nunique() < MIN_SPEAKERS or table.vowel.nunique() <= N_ENROLLMENT_VOWELS:
        raise ValueError(
            f"The experiments need at least {MIN_SPEAKERS} speakers and {N_ENROLLMENT_VOWELS + 1} vowels; "
            f"got {table.speaker.nunique()} and {table.vowel.nunique()}."
        )
    if "category" in table and (varies := table.groupby("speaker").category.nunique() > 1).any():
        raise ValueError(f"Each speaker must have one category, but speaker {varies.idxmax()!r} has several.")
    if "category" in table and table.category.nunique() == 1:
        table = table.drop(columns="category")
    for name, known_order in (("speaker", ()), ("vowel", VOWELS), ("category", CATEGORIES)):
        if name in table:
            labels = set(table[name])
            order = (
                [label for label in known_order if label in labels] if labels <= set(known_order) else sorted(labels)
            )
            table[name] = pd.Categorical(table[name], order)
    table["is_enrollment"] = (table.vowel.cat.codes < N_ENROLLMENT_VOWELS) & ~table.duplicated(["speaker", "vowel"])
    return VowelData(table, is_original)


def _get_speaker_inputs(data: VowelData, formants: pd.DataFrame, inputs: str) -> tuple[np.ndarray, np.ndarray]:
    """Return what is known of each token's speaker: indicators, and frequencies."""
    indicators = frequencies = np.empty((len(formants), 0))
    if inputs == "speaker" or "category" in inputs:
        indicators = data.get_indicators(inputs.removesuffix("+range"))
    if "range" in inputs:
        frequencies = np.hstack([formants.groupby(data.table.speaker).transform(end) for end in ("min", "max")])
    if inputs == "enrollment":
        frequencies = data.enrollment_formants[data.get_codes("speaker")]
    return indicators, frequencies


def _standardize(values: np.ndarray, is_training: np.ndarray) -> np.ndarray:
    """Standardize by each split's training tokens. An absent value becomes the mean."""
    training_values = np.where(is_training[..., None], values, np.nan)
    return np.nan_to_num(
        (values - np.nanmean(training_values, 1, keepdims=True)) / np.nanstd(training_values, 1, keepdims=True)
    )


def build_inputs(
    data: VowelData, inputs: str, system: str, is_training: np.ndarray, *, in_logs: bool, standardizes_range: bool
) -> Batch:
    """Return every token's inputs for each split, with a leading split axis and without targets.

    Args:
        data: The tokens.
        inputs: One of `published.INPUTS`, or `"enrollment"`.
        system: A single network receives all the inputs; a mixture's experts receive only the formants.
        is_training: `(n_splits, n_tokens)`. Scaling reads only these tokens.
        in_logs: Standardized log frequencies, as in the tuned recipe, and not the paper's kHz.
        standardizes_range: Whether the speaker's frequencies are standardized.
    """
    formants = np.log(data.table[["f1", "f2"]]) if in_logs else data.table[["f1", "f2"]] / 1000
    indicators, frequencies = _get_speaker_inputs(data, formants, inputs)
    x, indicators, frequencies = (
        np.broadcast_to(values, (len(is_training), *values.shape))
        for values in (formants.to_numpy(), indicators, frequencies)
    )
    x = _standardize(x, is_training) if in_logs else x
    frequencies = _standardize(frequencies, is_training) if in_logs or standardizes_range else frequencies
    speaker_x = np.concatenate([indicators, frequencies], 2)
    if system == "network":
        return Batch(np.concatenate([x, speaker_x], 2), gate_x=speaker_x[..., :0])
    if inputs == "formants" and not in_logs:
        return Batch(x, gate_x=_standardize(x, is_training) if standardizes_range else x)
    return Batch(x, gate_x=speaker_x)
