"""Bijl and Fallside's tables, from the parts that `experiments.bijl` returns."""

from typing import Any

import numpy as np
import pandas as pd

from moejax.experiments.bijl.config import PUBLISHED_ACCURACY
from moejax.report.tables import Table, format_mean
lazy from moejax.report.result_plots import adaptation_curve
lazy from moejax.report.style import create_offscreen_axes

_TITLES = {
    "1": "Experiment 1: men, tested on new sentences",
    "2": "Experiment 2: the least number of frames for which a node is re-estimated",
    "3": "Experiment 3: men and women, tested on new sentences",
    "4": "Experiment 4: men of other dialects",
    "held-out": "Held-out speakers: every method, with the paper's front end and the wide one",
    "curve": "Accuracy against seconds of labelled adaptation speech (wide front end)",
}
_NOTE = "Percent of frames correct: mean ± standard error across speakers."


def _summarize(rows: pd.DataFrame, index: list[str], columns: pd.Series) -> pd.DataFrame:
    cells = rows.groupby([*index, columns.rename("column")], sort=False).accuracy.agg(format_mean).unstack(sort=False)
    return cells[columns.unique()].rename_axis(columns=None).reset_index()


def build_table(name: str, rows: pd.DataFrame) -> Table:
    """Return the table of one experiment, or of the `"curve"` or the `"claims"`."""
    if name == "claims":
        return Table("Section 3's claims about back-propagation", rows.round(2))
    rows = rows.reset_index(drop=True)
    labels = rows.labels.map({"broad": "five classes", "phones": "phones"})
    if name == "2":
        variants = rows.method.map({"ml": ", means", "ml-full": ", whole mixture"})
        frame = _summarize(rows[variants.notna()], ["min_frames"], (labels + variants).dropna())
        frame.insert(1, "1990, five classes", frame.min_frames.map(PUBLISHED_ACCURACY))
        frame["min_frames"] = ["infinite" if np.isinf(count) else f"{count:g}" for count in frame.min_frames]
        return Table(
            _TITLES[name],
            frame,
            _NOTE + " The paper had other speakers and classes, so only the trend compares.",
        )
    if name == "curve":
        return Table(_TITLES[name], _summarize(rows, ["labels", "method"], rows.seconds.map("{:g} s".format)), _NOTE)
    if "min_frames" in rows and rows.min_frames.nunique() > 1:
        rows = rows.assign(
            method=rows.method + rows.min_frames.map(", {:g} frames".format, na_action="ignore").fillna("")
        )
    rows = rows.sort_values("method", key=lambda method: method != "none", kind="stable")
    frame = _summarize(rows, ["method"], labels + ", " + rows.front_end if name == "held-out" else labels)
    if name == "1":
        frame.insert(
            1,
            "1990, five classes",
            frame.method.map({"none": PUBLISHED_ACCURACY[np.inf], "ml": PUBLISHED_ACCURACY[20]}),
        )
    return Table(_TITLES[name], frame, _NOTE)


def draw_figures(parts: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Draw the curves of accuracy against seconds of speech, if they were run."""
    curves = parts["curve"].groupby("labels") if "curve" in parts else []
    return {f"curve-{labels}": adaptation_curve(rows, ax=create_offscreen_axes()).figure for labels, rows in curves}
