"""The work of `moejax normalize`, `measure` and `export`."""

from pathlib import Path

import numpy as np
import pandas as pd

from moejax.cli.console import format_names, print_message, run_with_progress, save_results, write_table
from moejax.cli.outputs import check_not_input, check_table_output
from moejax.cli.sources import DEFAULT_SPEAKER, Options, Source, read_source
from moejax.estimators.labels import format_labels
from moejax.estimators.normalizer import SpeakerNormaliser, find_formant_names
from moejax.estimators.speaker_measures import SpeakerMeasures
from moejax.report.tables import Table
from moejax.serialization.files import load
lazy from moejax.report.style import create_offscreen_figure
lazy from moejax.report.vowel_plots import find_formant_pair, speaker_charts

MAX_PANELS = 36


def _select_measurements(source: Source, options: Options) -> tuple[pd.DataFrame, str]:
    """Return the columns of --features, by default the formants, followed by the speakers; and that column's name."""
    names = options["features"].split(",") if options["features"] else find_formant_names(source.table.columns)
    if not names:
        raise ValueError(f"{source.path} has no column named like f1 or f2; name some with --features.")
    X, speakers = source.table[[source.find_column(name) for name in names]], source.find_speakers(options)
    if text := list(X.select_dtypes(exclude="number")):
        raise ValueError(f"{source.path}: the column {text[0]!r} holds text, not measurements.")
    if speakers is None:
        print_message(f"{source.path} has no speaker column, so it is taken as one speaker.", stderr=True)
    column = "speaker" if speakers is None else speakers.column
    return X.assign(**{column: DEFAULT_SPEAKER if speakers is None else speakers.labels}), column


def run_normalize(options: Options) -> None:
    if options["output"]:
        check_table_output(options["output"], options["data"])
    source = read_source(options["data"], options, None, False)
    X, group_column = _select_measurements(source, options)
    corners = options["corners"] and [name.strip() for name in options["corners"].split(",")]
    normalizer = SpeakerNormaliser(options["method"], group_column, formant_columns=list(X)[:-1], corner_vowels=corners)
    if options["method"] == "watt-fabricius":
        if options["target"] is None:
            raise ValueError("--method watt-fabricius needs the column of vowels as --target.")
        normalizer.vowel_column = source.find_column(options["target"], allows_text=True)
        X = X.join(source.table[normalizer.vowel_column])
    X = X[source.find_complete_rows(X.drop(columns=normalizer.formant_columns))]
    normalized = normalizer.set_output(transform="pandas").fit_transform(X)[X.columns[normalizer.encoding_.positions]]
    write_table(
        source.read_as_typed().join(normalized.add_suffix("_normalized"), suffixes=("_input", "")), options["output"]
    )


def run_measure(options: Options) -> None:
    for name in ("speakers.csv", "overlap.csv") if options["out"] else ():
        check_not_input(options["out"] / name, options["data"])
    with run_with_progress():
        source = read_source(options["data"], options, None, False)
        (X, group_column), y = (
            _select_measurements(source, options),
            source.table[source.find_column(options["target"], True)],
        )
        is_complete = source.find_complete_rows(pd.concat([X, y], axis=1))
        X, y = X[is_complete], format_labels(y[is_complete])
        measures = SpeakerMeasures(group_column, n_resamples=options["resamples"]).fit(X, y)
        tables = [Table("Each speaker's classes", measures.summary())]
        if options["pair"]:
            pairs = [[name.strip() for name in pair.split(",")] for pair in options["pair"]]
            if any(len(pair) != 2 for pair in pairs):
                raise ValueError(f"--pair takes two classes, as in LOT,THOUGHT; got {format_names(options['pair'])}.")
            tables.append(Table("Overlap", measures.overlap(pairs), "Low and high bound a 95% bootstrap interval."))
    print_message(tables[-1])
    if options["out"]:
        figures, is_shown = {}, X[group_column].isin(X[group_column].unique()[:MAX_PANELS]).to_numpy()
        if formants := find_formant_pair(X):
            figures["speakers"] = speaker_charts(
                X[is_shown], y[is_shown], group_column, f1=formants[0], f2=formants[1], figure=create_offscreen_figure()
            )
        frames = dict(zip(("speakers", "overlap"), (table.frame for table in tables), strict=False))
        save_results(options["out"], frames, tables, figures)


def run_export(model_path: Path, output: Path | None) -> None:
    if output:
        check_table_output(output, model_path)
    model, rows = load(model_path), []
    for speaker, speaker_model in getattr(model, "voices_", {}).items():
        quantities = speaker_model.summary._asdict() if speaker_model.summary else {}
        quantities["decoder_transform"] = speaker_model.decoder and speaker_model.decoder.feature_transform
        for name, values in quantities.items():
            for index, value in np.ndenumerate([] if values is None else values):
                rows.append((speaker, name, *(0,) * (3 - len(index)), *index, value))
    if not rows:
        raise ValueError(f"{model_path} has no speaker's vector or transform; run moejax adapt first.")
    write_table(pd.DataFrame(rows, columns=["speaker", "quantity", "class", "row", "column", "value"]), output)
