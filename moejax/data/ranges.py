"""Noticing rows that lie far outside the training data, as when the units differ."""

import numpy as np
import pandas as pd


def compute_usual_ranges(table: pd.DataFrame) -> dict[str, list[float]]:
    """Return, for each numeric column, the limits beyond which a value is far outside these rows."""
    numbers = table.iloc[:: 1 + len(table) // 100_000].select_dtypes("number")
    low, high = numbers.quantile(0.001), numbers.quantile(0.999)
    margin = (high - low) / 2
    # A positive measure in the wrong unit, such as kHz for Hz, is far off by ratio and not by difference.
    lower_limit = np.maximum(low - margin, (low / 3).where(low > margin / 10, -np.inf))
    return {name: [float(lower_limit[name]), float((high + margin)[name])] for name in numbers}


def is_out_of_range(table: pd.DataFrame, ranges: dict[str, list[float]]) -> np.ndarray:
    """Return whether each row has a value outside `ranges`."""
    is_outside = np.zeros(len(table), bool)
    for name, (low, high) in ranges.items():
        is_outside |= ((table[name] < low) | (table[name] > high)).to_numpy()
    return is_outside
