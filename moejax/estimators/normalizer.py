"""The vowel normalizations that phoneticians use."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from moejax import phonetics
from moejax.estimators import columns
from moejax.estimators.encoding import Encoding
from moejax.estimators.labels import format_labels
from moejax.estimators.sklearn_private import StrOptions, check_feature_names_in
from moejax.execution.storage import build_rows
from moejax.training.aggregation import summarize_by_label

METHODS = ("lobanov", "nearey", "nearey-intrinsic", "range", "watt-fabricius", "bark-difference", "delta-f")
_FORMANT_NAME = re.compile(r"f([0-9])(?![0-9]|.*(bw|band))", re.IGNORECASE)
#: The formants that a method is defined for, where it is not all of them.
_METHOD_FORMANTS = {"watt-fabricius": [1, 2], "bark-difference": [1, 2, 3], "delta-f": list(range(1, 10))}


def find_formant_names(names: Iterable[Any]) -> list[Any]:
    """Return the names such as `f1` or `F2_50`; none if one such as `f12` shows that they only number features."""
    is_numbering = any(re.fullmatch(r"[fF][0-9]{2}", str(name)) for name in names)
    return [] if is_numbering else [name for name in names if _FORMANT_NAME.match(str(name))]


class SpeakerNormaliser(TransformerMixin, BaseEstimator):
    """Normalize each speaker's formants by that speaker's own tokens.

    A speaker seen in `fit` keeps the statistics from then. A new speaker's come from the rows given to `transform`,
    which should cover the vowels evenly. The group column is dropped; other columns and missing values pass through.

    Args:
        method: `"lobanov"` (z-scores), `"nearey"` (logs minus the speaker's mean log of all formants),
            `"nearey-intrinsic"` (minus that of each formant), `"range"` (0 to 1, after Gerstman), `"watt-fabricius"`
            (F1 and F2 over the centroid of the vowel triangle), `"delta-f"` (over the mean spacing of the formants) or
            `"bark-difference"` (Z3 - Z1, Z3 - Z2 and Z2 - Z1 in place of F1, F2 and F3).
        group_column: The speaker's column; without it all rows are one speaker's.
        formant_columns: By default those named like `f1` or `F2_50`; if there are none, every numeric column, from F1.
        vowel_column: The vowels, which `"watt-fabricius"` needs.
        corner_vowels: For that method, the close front and the open vowel. By default each speaker's vowels with the
            largest F2 - F1 and the highest F1.
    """

    _parameter_constraints: ClassVar[dict] = {"method": [StrOptions(set(METHODS))]}

    def __init__(
        self,
        method: str = "lobanov",
        group_column: Any = None,
        *,
        formant_columns: Any = None,
        vowel_column: Any = None,
        corner_vowels: Any = None,
    ) -> None:
        self.method = method
        self.group_column = group_column
        self.formant_columns = formant_columns
        self.vowel_column = vowel_column
        self.corner_vowels = corner_vowels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Estimate each speaker's center and scale."""
        self._validate_params()
        if self.method == "watt-fabricius" and self.vowel_column is None:
            raise ValueError("method='watt-fabricius' needs a vowel_column.")
        table = columns.check_table(self, X, reset=True)
        positions = self._find_formants(table)
        self.encoding_ = Encoding(positions, [None] * len(positions))
        self.speakers_, self.centers_, self.scales_ = self._compute_statistics(table)
        return self

    def transform(self, X: Any) -> Any:
        """Return X with normalized formants: an array, or a DataFrame if some other column is not numeric."""
        check_is_fitted(self)
        table = columns.check_table(self, X, reset=False)
        values, (speaker_index, names) = self._encode(table), columns.factorize_groups(table, self.group_column)
        statistics = [self.speakers_, self.centers_, self.scales_]
        if (is_new := ~pd.Index(names).isin(self.speakers_)).any():
            new_statistics = self._compute_statistics(columns.select_rows(table, is_new[speaker_index]))
            statistics = list(map(np.concatenate, zip(statistics, new_statistics, strict=True)))
        centers, scales = (part[pd.Index(statistics[0]).get_indexer(names)] for part in statistics[1:])

        def normalize(rows: slice) -> np.ndarray:
            if self.method == "bark-difference":
                return phonetics.compute_bark_differences(values[rows])
            return (values[rows] - centers.take(speaker_index[rows], 0)) / scales.take(speaker_index[rows], 0)

        normalized, kept = build_rows(normalize, values), self._get_output_positions()
        if kept == self.encoding_.positions:
            return normalized
        output = table.copy(deep=False)
        for position, column in zip(self.encoding_.positions, normalized.T, strict=True):
            output.isetitem(position, column)
        output = output.iloc[:, kept]
        return output.to_numpy(float) if all(dtype.kind in "iuf" for dtype in output.dtypes) else output

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns of `transform`."""
        return check_feature_names_in(self, input_features)[self._get_output_positions()]

    def _get_column_names(self) -> pd.Index:
        return pd.Index(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def _get_output_positions(self) -> list[int]:
        return columns.find_feature_columns(pd.DataFrame(columns=self._get_column_names()), None, [self.group_column])

    def _get_formant_numbers(self, positions: list[int]) -> list[int]:
        matches = [_FORMANT_NAME.match(str(name)) for name in self._get_column_names()[positions]]
        numbers = [int(match[1]) for match in matches if match]
        return numbers if len(numbers) == len(positions) else list(range(1, len(positions) + 1))

    def _find_formants(self, table: pd.DataFrame) -> list[int]:
        """Return the positions of the columns to normalize; in order of formant, for a method that tells them apart."""
        positions = columns.find_feature_columns(table, self.formant_columns, [self.group_column, self.vowel_column])
        if self.formant_columns is None:
            named = table.columns.get_indexer_for(find_formant_names(table.columns[positions])).tolist()
            positions = named or [position for position in positions if table.dtypes.iloc[position].kind in "biuf"]
        if not positions:
            raise ValueError("X has no numeric column to normalize.")
        if (expected := _METHOD_FORMANTS.get(self.method)) is None:
            return positions
        numbered = sorted(zip(self._get_formant_numbers(positions), positions, strict=True))
        numbers = [number for number, _ in numbered if number in expected]
        if not numbers or (self.method != "delta-f" and numbers != expected):
            raise ValueError(
                f"method={self.method!r} needs one column for each of the formants {expected[:3]}; "
                f"got {table.columns[positions].tolist()}. Choose them with formant_columns."
            )
        return [position for number, position in numbered if number in expected]

    def _encode(self, table: pd.DataFrame) -> np.ndarray:
        """Return the formants, in logs for Nearey's methods."""
        values = self.encoding_.encode(table, float, allow_nan=True)
        if self.method not in ("lobanov", "range") and ((smallest := np.fmin.reduce(values, 1)) <= 0).any():
            row = np.argmax(smallest <= 0)
            raise ValueError(f"method={self.method!r} needs positive formants, but row {row} holds {smallest[row]}.")
        if self.method.startswith("nearey"):
            return build_rows(lambda rows: np.log(values[rows]), values)
        return values

    def _compute_statistics(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the speakers of `table`, and the center and the scale of each one's formants."""
        values, (speaker_index, speakers) = self._encode(table), columns.factorize_groups(table, self.group_column)
        summary = summarize_by_label(speaker_index, values, len(speakers))
        centers, scales = np.zeros_like(summary.mean), np.ones_like(summary.mean)
        match self.method:
            case "lobanov":
                centers, scales = summary.mean, summary.std
            case "range":
                centers, scales = summary.min, summary.max - summary.min
            case "nearey-intrinsic":
                centers = summary.mean
            case "nearey":
                centers += summary.mean.mean(1, keepdims=True)
            case "delta-f":
                numbers = np.array(self._get_formant_numbers(self.encoding_.positions))
                scales *= phonetics.compute_formant_spacing(summary.mean, numbers)[:, None]
            case "watt-fabricius":
                scales = self._compute_centroids(table, values, speaker_index, speakers)
        is_degenerate = ~((scales > 0) & np.isfinite(centers)) & (summary.n_values > 0)
        if is_degenerate.any():
            speaker, column = np.argwhere(is_degenerate)[0]
            name = table.columns[self.encoding_.positions[column]]
            raise ValueError(
                f"Speaker {speakers[speaker]!r} has only one sample, a constant column or a column without values, "
                f"so {name!r} cannot be normalized."
            )
        return speakers, centers, scales

    def _compute_centroids(
        self, table: pd.DataFrame, values: np.ndarray, speaker_index: np.ndarray, speakers: np.ndarray
    ) -> np.ndarray:
        vowel_index, vowels = columns.factorize_groups(table, self.vowel_column)
        means = summarize_by_label(speaker_index * len(vowels) + vowel_index, values, len(speakers) * len(vowels)).mean
        means = means.reshape(len(speakers), len(vowels), 2)
        if self.corner_vowels is None:
            criteria = means[..., 1] - means[..., 0], means[..., 0]
            extremes = [means[np.arange(len(means)), np.nan_to_num(value, nan=-np.inf).argmax(1)] for value in criteria]
            return phonetics.compute_vowel_centroid(*extremes)
        if np.shape(self.corner_vowels) != (2,):
            raise ValueError(f"corner_vowels must be a close front and an open vowel; got {self.corner_vowels!r}.")
        # A vowel that nobody has selects the column of NaN that is appended here.
        means = np.pad(means, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
        corners = means[:, pd.Index(vowels).get_indexer(format_labels(self.corner_vowels))]
        if np.isnan(corners).any():
            speaker, corner, _ = np.argwhere(np.isnan(corners))[0]
            raise ValueError(f"Speaker {speakers[speaker]!r} has no token of {self.corner_vowels[corner]!r}.")
        return phonetics.compute_vowel_centroid(corners[:, 0], corners[:, 1])
