"""A verdict on each of Nowlan and Hinton's claims, computed from the runs of their own architecture."""

from collections.abc import Iterator

import pandas as pd

from moejax.experiments.nowlan import published
from moejax.report import nowlan_runs
from moejax.report.tables import Table

SIGNIFICANCE_LEVEL = 0.05
#: What counts as a mixing proportion "near 1", and as experts that follow the speaker categories.
MIN_SHARP_GATE, MIN_PURITY = 0.9, 70

type Finding = tuple[str, float, str]


def _judge(fraction: float) -> str:
    """Name the fraction of the evidence that supports a claim."""
    return "holds" if fraction >= 0.9 else "holds in part" if fraction >= 0.2 else "does not hold"


def _assess_errors(runs: pd.DataFrame, table: int, claim: str) -> Iterator[Finding]:
    rows = {
        inputs: nowlan_runs.compare_systems(row, table)
        for inputs, row in runs[runs.table == table].groupby("inputs", sort=False)
    }
    rows = {inputs: row for inputs, row in rows.items() if len(row[1]) > 1}
    if rows:
        better = [
            inputs
            for inputs, (mixture, network, p) in rows.items()
            if mixture.mean() < network.mean() and p < SIGNIFICANCE_LEVEL
        ]
        names = f" ({', '.join(better)})" if better else ""
        yield (
            claim,
            len(better) / len(rows),
            f"significantly lower error for {len(better)} of {len(rows)} inputs{names}",
        )


def _assess_claims(runs: pd.DataFrame, vowels: list[str]) -> Iterator[Finding]:
    yield from _assess_errors(runs, 2, "mixtures fit better than one network")
    yield from _assess_errors(runs, 4, "mixtures generalize better")
    mixtures = nowlan_runs.select_described_runs(runs, "alive_experts")
    sharpness = mixtures.groupby("inputs").gate_sharpness.mean()
    evidence = f"its largest output averages {sharpness.min():.2f} to {sharpness.max():.2f}"
    yield "the gate is nearly always near 1", (sharpness >= MIN_SHARP_GATE).mean(), evidence
    if len(formant_runs := nowlan_runs.select_described_runs(runs, "vowel_experts")) and set(
        published.FRONT_VOWELS
    ) <= set(vowels):
        rate = nowlan_runs.compute_sharing_rate(formant_runs, vowels, published.FRONT_VOWELS)
        yield "the front vowels share an expert", rate / 100, f"in {rate:.0f}% of the runs"
    if len(median_run := nowlan_runs.select_median_runs(runs, "purity")):
        purity = median_run.purity.item()
        yield (
            "experts follow the speaker categories",
            float(purity >= MIN_PURITY),
            f"the median run's purity is {purity:.0f}",
        )
    is_pruned = mixtures.effective_parameters < mixtures.parameters / 2
    # The paper says "very often", which is taken as half of the runs.
    yield (
        "under half the parameters survive, very often",
        2 * is_pruned.mean(),
        f"in {100 * is_pruned.mean():.0f}% of the runs",
    )


def build_verdicts(runs: pd.DataFrame) -> Table | None:
    """Return the verdicts for each variant of the `paper` and `replication` recipes."""
    vowels, runs = nowlan_runs.describe_data(runs)["vowels"], runs[runs.recipe != "tuned"]
    rows = [
        (variant, claim, _judge(fraction), evidence)
        for variant, variant_runs in runs.groupby(nowlan_runs.label_variants(runs), sort=False)
        for claim, fraction, evidence in _assess_claims(variant_runs, vowels)
    ]
    return (
        Table("Verdicts on the paper's claims", pd.DataFrame(rows, columns=["recipe", "claim", "verdict", "evidence"]))
        if rows
        else None
    )
