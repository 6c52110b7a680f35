"""Tables of how well held-out rows were predicted."""

import numpy as np
import pandas as pd

from moejax.report.tables import Table, format_estimate, format_mean
from moejax.speech.metrics import compute_phone_error_rate

#: The columns of a table of predictions that hold each kind of adaptation, and their titles.
CONDITIONS = {
    "unadapted": "unadapted",
    "without_labels": "adapted without labels",
    "with_labels": "adapted with labels",
}


def score_folds(predictions: pd.DataFrame, is_classification: bool) -> pd.DataFrame:
    """Return the percent correct, or the RMS error, of rows with `fold`, `truth`, `predicted` and `baseline`."""
    estimates = predictions[["predicted", "baseline"]]
    if is_classification:
        scores = 100 * estimates.eq(predictions.truth, axis=0).groupby(predictions.fold).mean()
    else:
        scores = np.sqrt((estimates.sub(predictions.truth, axis=0) ** 2).groupby(predictions.fold).mean())
    return scores.rename(columns={"predicted": "test_score", "baseline": "baseline_score"}).reset_index()


def build_tables(predictions: pd.DataFrame, is_classification: bool, note: str) -> list[Table]:
    """Return the model beside a simple baseline and, for classes, each one's recall."""
    scores = score_folds(predictions, is_classification)[["test_score", "baseline_score"]]
    if not is_classification:
        frame = pd.DataFrame({"": ["model", "baseline: the training mean"], "RMS error": scores.mean().to_numpy()})
        return [Table("Held-out error", frame, note)]
    frame = pd.DataFrame(
        {
            "": ["model", "baseline: the commonest class"],
            "accuracy (%)": scores.apply(format_mean).to_numpy(),
        }
    )
    is_correct = (100.0 * (predictions.predicted == predictions.truth)).groupby(predictions.truth.rename("class"))
    recall = pd.DataFrame({"rows": is_correct.size(), "recall (%)": is_correct.mean().round(1)}).reset_index()
    return [Table("Held-out accuracy", frame, note), Table("Recall of each class", recall)]


def _score_speaker(rows: pd.DataFrame, is_classification: bool) -> dict[tuple[str, str], float]:
    """Return one speaker's score for each measure and condition."""
    scores = {}
    for name in (name for name in CONDITIONS if name in rows):
        if is_classification:
            scores["accuracy (%)", name] = 100 * (rows[name] == rows.truth).mean()
        else:
            scores["RMS error", name] = np.sqrt(((rows[name] - rows.truth) ** 2).mean())
        if f"{name}_decoded" in rows:
            error_rate = compute_phone_error_rate(rows.truth, rows[f"{name}_decoded"], rows.utterance)
            scores["phone error rate (%)", name] = error_rate
    return scores


def build_adaptation_tables(predictions: pd.DataFrame, is_classification: bool) -> list[Table]:
    """Return the unadapted beside the adapted scores, overall and for each speaker; nothing if none was adapted."""
    if "speaker" not in predictions or not {"without_labels", "with_labels", "utterance"} & set(predictions):
        return []
    by_speaker = predictions.groupby("speaker", observed=True)
    scores = pd.DataFrame({speaker: _score_speaker(rows, is_classification) for speaker, rows in by_speaker}).T
    overall = pd.DataFrame({"": pd.Series(CONDITIONS)})
    for measure in scores.columns.unique(0):
        changes = scores[measure].drop(columns="unadapted").sub(scores[measure].unadapted, axis=0)
        decimals = 1 if is_classification else 4
        overall[measure] = scores[measure].mean().round(decimals)
        overall[f"change in {measure}"] = pd.Series(
            {name: format_estimate(change.mean(), change.sem(), decimals) for name, change in changes.items()}
        )
    speakers = scores.round(1 if is_classification else 4).set_axis([f"{m}: {c}" for m, c in scores.columns], axis=1)
    note = "Means over speakers. A change is paired by speaker, with its standard error."
    return [
        Table("Adaptation", overall.loc[scores.columns.unique(1)], note),
        Table("Each speaker", speakers.reset_index(names="speaker")),
    ]
