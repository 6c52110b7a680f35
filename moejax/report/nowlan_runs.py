"""Queries on the runs of `experiments.nowlan.reproduce`, shared by the tables and the verdicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from moejax.experiments.nowlan.config import SWEEPABLE_SETTINGS
from moejax.experiments.nowlan.data import load_vowels

ERROR_COLUMNS = {2: "train_error", 4: "test_error"}


def describe_data(runs: pd.DataFrame) -> dict[str, Any]:
    """Return the description of the data behind `runs`. For runs read back from a CSV, it has no labels."""
    if "is_original_data" in runs.attrs:
        return dict(runs.attrs)
    is_original = "data" not in runs
    return (
        load_vowels().describe()
        if is_original
        else {"is_original_data": False, "vowels": [], "speaker_categories": None}
    )


def label_variants(runs: pd.DataFrame) -> pd.Series:
    """Return each run's recipe, followed by its value of any setting that was swept."""
    labels = runs.recipe.astype("str")
    for name in (name for name in SWEEPABLE_SETTINGS if name in runs):
        labels += pd.Series(
            ["" if np.isnan(value) else f" {name}={value:g}" for value in runs[name]], runs.index, "str"
        )
    return labels.rename("recipe")


def compare_systems(row: pd.DataFrame, table: int) -> tuple[pd.Series, pd.Series, float]:
    """Return the errors of one row's mixtures and networks, and the p-value of their difference, or NaN."""
    mixture, network = (row[ERROR_COLUMNS[table]][row.system == system] for system in ("mixture", "network"))
    is_testable = len(network) > 1 and np.ptp(mixture.to_numpy() - network.to_numpy()) > 1e-9
    return (
        mixture,
        network,
        (stats.ttest_ind if table == 2 else stats.ttest_rel)(mixture, network).pvalue if is_testable else np.nan,
    )


def select_described_runs(runs: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the runs that have a value in `column`."""
    return runs[runs[column].notna() & (runs[column] != "")] if column in runs else runs[:0]


def select_median_runs(runs: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return, for each variant, the run of median loss among those that have a value in `column`."""
    candidates = select_described_runs(runs, column).sort_values("loss")
    by_variant = candidates.groupby(label_variants(candidates))
    return candidates[by_variant.cumcount() == by_variant.loss.transform("size") // 2].sort_index()


def parse_experts(column: pd.Series) -> np.ndarray:
    """Return the experts that a column lists for each vowel or speaker, `(n_runs, n_items)`."""
    return np.array([experts.split() for experts in column], int)


def compute_sharing_rate(runs: pd.DataFrame, vowels: Sequence[str], group: Sequence[str]) -> float:
    """Return the percentage of runs in which one expert takes all the vowels of `group`."""
    experts = parse_experts(runs.vowel_experts)[:, [vowels.index(vowel) for vowel in group]]
    return 100 * float((np.ptp(experts, axis=1) == 0).mean())
