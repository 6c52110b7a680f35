"""The work of `moejax predict`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from moejax.cli.console import print_message, run_with_progress, write_table
from moejax.cli.model_input import open_model_input, resolve_speakers, translate_labels
from moejax.cli.outputs import check_table_output
from moejax.cli.recordings import SILENCE_LABELS, average_over_intervals, write_textgrids
from moejax.cli.sources import Options, Source, parse_pairs
from moejax.data.ranges import is_out_of_range
from moejax.estimators.labels import format_labels
from moejax.execution.distributed import is_writer


def _predict_quantities(model: Any, X: pd.DataFrame) -> pd.DataFrame:
    low, high = model.predict_interval(X)
    columns = {
        name: pd.DataFrame(values, X.index)
        for name, values in (("predicted", model.predict(X)), ("low_95", low), ("high_95", high))
    }
    named = [
        table.add_prefix(f"{name}_") if table.shape[1] > 1 else table.set_axis([name], axis=1)
        for name, table in columns.items()
    ]
    return pd.concat(named, axis=1)


def _predict_classes(
    model: Any, X: pd.DataFrame, source: Source, mapping: dict[str, str]
) -> tuple[pd.Series, pd.DataFrame]:
    """Return each row's class and each class's probability, under the names that `mapping` gives."""
    is_decoded = bool(source.utterances) and getattr(model, "decoder_", None) is not None
    probabilities = model.decode_proba(X, source.table.utterance) if is_decoded else model.predict_proba(X)
    classes = list(format_labels(getattr(model, "classes_", range(probabilities.shape[1]))))
    is_silent = np.zeros(len(X), bool)
    if source.silent_utterances:
        if (silence := next((label for label in SILENCE_LABELS if label in classes), None)) is None:
            audio = source.utterances[source.silent_utterances[0]].audio
            raise ValueError(f"{audio} is silent, and the model has no class for silence.")
        is_silent = source.table.utterance[X.index].isin(source.silent_utterances).to_numpy()
        probabilities[is_silent] = np.array(classes) == silence
        n_silent = len(source.silent_utterances)
        print_message(f"{n_silent:,} of {len(source.utterances):,} recordings are silent.", stderr=True)
    table = pd.DataFrame(probabilities, X.index, pd.Series(classes).replace(mapping), copy=False)
    if not table.columns.is_unique:  # Classes that are mapped to one label pool their probabilities.
        table = table.T.groupby(level=0, sort=False).sum().T
    predicted = table.idxmax(axis=1)
    if is_decoded:
        decoded = pd.Series(format_labels(model.decode(X, source.table.utterance)), X.index).replace(mapping)
        predicted = decoded.mask(is_silent, predicted)
    return predicted.rename("predicted"), table


def _score_tokens(model: Any, X: pd.DataFrame, source: Source, options: Options) -> pd.DataFrame:
    """Return each row's density, its distance from its class or else the nearest, and whether that is too far."""
    if options["target"] is None:
        return model.score_tokens(X)
    column = source.table[source.find_column(options["target"], allows_text=True)].loc[X.index]
    mapping = {new: old for old, new in parse_pairs(options["map"], "--map").items()}
    return model.score_tokens(X, translate_labels(column, model.classes_, mapping))


def _describe_frames(source: Source) -> pd.DataFrame:
    recordings = pd.Categorical([utterance.audio.name for utterance in source.utterances])
    return source.table[["speaker", "time"]].assign(recording=recordings[source.table.utterance.to_numpy()])


def run_predict(options: Options) -> None:
    if output := options["output"]:
        check_table_output(output, Path(options["model"]), Path(options["data"]))
    with run_with_progress():
        model_input = open_model_input(options, is_labelled=options["intervals"])
        model, source, X = model_input.model, model_input.source, resolve_speakers(model_input, options)
        has_token_scores = hasattr(model, "flag_outliers") and not source.utterances
        if source.utterances and options["where"]:
            raise ValueError("--where does not apply when predicting recordings, whose TextGrids need every frame.")
        if (options["intervals"] and not source.utterances) or (options["target"] and not has_token_scores):
            raise ValueError("--intervals is for recordings, and --target for a table and a gaussian model.")
        is_usable = model_input.find_usable_rows()
        if not is_usable.any():
            raise ValueError(f"{source.path}: no row has every column in use.")
        usable_X = X if is_usable.all() else X[is_usable]
        if hasattr(model, "predict_proba"):
            predicted, probabilities = _predict_classes(model, usable_X, source, parse_pairs(options["map"], "--map"))
            predictions = pd.concat([predicted, probabilities.add_prefix("p_")], axis=1)
        else:
            predictions = _predict_quantities(model, usable_X)
        is_far = is_out_of_range(X, model_input.origin["ranges"])
        predictions = predictions.reindex(X.index).assign(far_from_training=is_far)
        counts = {"lack a column in use, and have no prediction": np.sum(~is_usable)}
        counts["lie far outside the training data"] = is_far.sum()
        if has_token_scores:
            predictions = predictions.join(_score_tokens(model, usable_X, source, options))
            counts["are too far from their class, and are marked as outliers"] = predictions.outlier.sum()
    for description, count in counts.items():
        if count:
            print_message(f"{count:,} of {len(X):,} rows {description}.", stderr=True)
    if options["intervals"]:
        intervals, means = average_over_intervals(source, probabilities, options["tier"])
        write_table(intervals.assign(predicted=means.dropna().idxmax(axis=1)).join(means.add_prefix("p_")), output)
    elif not source.utterances:
        write_table(source.read_as_typed().join(predictions, suffixes=("_input", "")), output)
    elif is_writer():
        write_textgrids(source, "predicted", predicted, predicted, output)
        if output is None or output.suffix.lower() != ".textgrid":
            write_table(_describe_frames(source).join(predictions), output)
