"""Nowlan and Hinton's tables, from the runs that `experiments.nowlan.reproduce` returns."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from moejax.data.datasets import CATEGORIES
from moejax.experiments.nowlan import published
from moejax.report import nowlan_runs
from moejax.report.nowlan_runs import ERROR_COLUMNS, describe_data, label_variants, parse_experts
from moejax.report.nowlan_verdicts import build_verdicts
from moejax.report.tables import Table, format_estimate, format_mean
lazy from moejax.report.result_plots import plot_table_errors
lazy from moejax.report.style import create_offscreen_axes
lazy from moejax.report.vowel_plots import expert_shares

_TITLES = {2: "Table 2: percent error on the training data", 4: "Table 4: percent error on held-out speakers"}
_NOTES = {
    2: "Mean ± standard error; p is a two-sided t-test of our mixture against our network.",
    4: "Mean ± standard error over splits; p is a paired t-test. Splits share speakers, so both are optimistic. "
    "The speaker row is the new-speaker test: three labelled tokens, scored on the others.",
}
_PLURALS = {"man": "men", "woman": "women", "child": "children"}


def errors(runs: pd.DataFrame, table: int) -> Table:
    """Return table 2 or 4. On Peterson and Barney's data, each row has the published figures beside it."""
    is_original, runs = describe_data(runs)["is_original_data"], runs[runs.table == table]
    rows = []
    for (variant, inputs), row in runs.groupby([label_variants(runs), "inputs"], sort=False):
        mixture, network, p = nowlan_runs.compare_systems(row, table)
        figures = [format_estimate(*figure) for figure in published.ERRORS[table, inputs] if is_original]
        rows.append(
            [
                f"{variant}: {inputs}",
                *figures,
                format_mean(mixture),
                format_mean(network),
                "" if np.isnan(p) else f"{p:.2g}",
            ]
        )
    header = ["recipe: inputs", *["1991 mixture", "1991 network"] * is_original, "our mixture", "our network", "p"]
    return Table(_TITLES[table], pd.DataFrame(rows, columns=header), _NOTES[table])


def _build_speaker_table(runs: pd.DataFrame) -> Table | None:
    """Return table 3, for each variant's run of median loss."""
    data, typical_runs = describe_data(runs), nowlan_runs.select_median_runs(runs, "speaker_experts")
    if typical_runs.empty or data["speaker_categories"] is None:
        return None
    present = set(data["speaker_categories"])
    categories = [name for name in CATEGORIES if name in present] + sorted(present - set(CATEGORIES))
    rows: list[list] = [
        ["1991", expert, *row] for expert, row in published.SPEAKERS_BY_EXPERT.items() if data["is_original_data"]
    ]
    for variant, experts in zip(label_variants(typical_runs), parse_experts(typical_runs.speaker_experts), strict=True):
        percentages = 100 * pd.crosstab(
            experts, np.array(data["speaker_categories"]), margins=True, normalize="columns"
        )
        percentages = percentages[[*categories, "All"]].sort_values("All", ascending=False).round(1)
        rows += [["ours" if len(typical_runs) == 1 else f"ours, {variant}", *row] for row in percentages.itertuples()]
    header = ["source", "expert", *(f"% {_PLURALS.get(name, name)}" for name in categories), "% all"]
    purities = ", ".join(f"{purity:.0f}" for purity in typical_runs.purity)
    note = f"Ours is the run of median loss. {purities}% of its speakers are in the majority category of their expert."
    return Table("Table 3: speakers by expert", pd.DataFrame(rows, columns=header), note)


def _build_vowel_table(runs: pd.DataFrame) -> Table | None:
    vowels, described = describe_data(runs)["vowels"], nowlan_runs.select_described_runs(runs, "vowel_experts")
    rows = []
    for variant, variant_runs in described.groupby(label_variants(described), sort=False):
        shared = {
            pair: nowlan_runs.compute_sharing_rate(variant_runs, vowels, pair) for pair in combinations(vowels, 2)
        }
        rows += [
            [variant, " ".join(pair), round(shared[pair])]
            for pair in sorted(shared, key=lambda pair: -shared[pair])[:6]
        ]
    frame = pd.DataFrame(rows, columns=["recipe", "vowels", "% of runs"])
    return Table("Vowels that most often share an expert when the gate sees only formants", frame) if rows else None


def _build_gate_table(runs: pd.DataFrame) -> Table | None:
    mixtures = nowlan_runs.select_described_runs(runs, "alive_experts")
    if mixtures.empty:
        return None
    names = {
        "gate_sharpness": "largest gate output",
        "alive_experts": "active experts",
        "parameters": "parameters",
        "effective_parameters": "after pruning",
    }
    means = mixtures.groupby([label_variants(mixtures), "inputs"], sort=False)[list(names)].mean()
    frame = means.round(dict(zip(names, (2, 1, 0, 0), strict=True))).rename(columns=names).reset_index()
    return Table("The mixtures after training", frame, "Means over runs.")


def _build_status_table(runs: pd.DataFrame) -> Table:
    counts = runs.groupby(["recipe", "status"]).size().rename("runs").reset_index()
    return Table("What stopped the runs", counts, "The paper's gradient threshold of 1e-8 is beyond float32.")


def build_summary_tables(runs: pd.DataFrame) -> list[Table]:
    """Return every table that these runs allow besides tables 2 and 4, ending with the verdicts."""
    builders = (_build_speaker_table, _build_vowel_table, _build_gate_table, _build_status_table, build_verdicts)
    return [table for build in builders if (table := build(runs)) is not None]


def build_tables(runs: pd.DataFrame) -> list[Table]:
    """Return every table that these runs allow."""
    return [errors(runs, table) for table in ERROR_COLUMNS if (runs.table == table).any()] + build_summary_tables(runs)


def draw_figures(runs: pd.DataFrame) -> dict[str, Any]:
    """Draw each table's errors, and which expert takes which vowel and speaker in a typical run."""
    data, axes = describe_data(runs), {}
    for table, column in ERROR_COLUMNS.items():
        if len(rows := runs[runs.table == table]):
            figures = {
                inputs: value
                for (key, inputs), value in published.ERRORS.items()
                if key == table and data["is_original_data"]
            }
            axes[f"table-{table}"] = plot_table_errors(
                rows.assign(recipe=label_variants(rows)), figures, column, ax=create_offscreen_axes(8)
            )
    for name in ("vowel", "speaker"):
        if len(typical_runs := nowlan_runs.select_median_runs(runs, f"{name}_experts")):
            experts = parse_experts(typical_runs[f"{name}_experts"])[0]
            labels = pd.Series(pd.Categorical(data[f"{name}s"], data[f"{name}s"]), name=name)
            axes[f"{name}s-by-expert"] = expert_shares(
                np.eye(experts.max() + 1)[experts], labels, ax=create_offscreen_axes()
            )
    return {name: ax.figure for name, ax in axes.items()}
