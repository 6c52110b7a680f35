"""The work of `moejax evaluate`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from moejax.cli.console import print_message, run_with_progress, save_results
from moejax.cli.outputs import check_not_input
from moejax.cli.sources import Options
from moejax.cli.task import Task, build_task
from moejax.data.tokens import find_tokens, mark_utterances
from moejax.estimators.folds import Dataset, HeldOutFit, adapt_model, fit_folds
from moejax.report import evaluation
lazy from moejax import plots
lazy from moejax.report.style import create_offscreen_axes
lazy from moejax.report.vowel_plots import find_formant_pair


class Protocol(NamedTuple):
    """The data, the splits for `cross_validate`, a sentence about them, and each row's index in its file."""

    data: Dataset
    cv: Any
    note: str
    file_index: pd.Index


def _plan_test(task: Task, options: Options) -> Protocol:
    test = build_task(options, task)
    if pd.api.types.is_numeric_dtype(test.y) != pd.api.types.is_numeric_dtype(task.y):
        raise ValueError(f"{task.y.name!r} is numeric in only one of {options['data']} and {options['test']}.")
    if group_column := task.estimator.group_column:
        # The test file's speakers count as new, whatever they are called.
        test.X[group_column] = "test: " + test.X[group_column].astype(str)
    X, y, units = (
        None if first is None else pd.concat([first, second], ignore_index=True)
        for first, second in zip(task[1:4], test[1:4], strict=True)
    )
    tokens = None if test.tokens is None else np.r_[np.full(len(task.y), -1), test.tokens]
    if task.origin["front_end"]:
        mark_utterances(X, np.r_[task.tokens, task.tokens.max() + 1 + test.tokens])
    split = np.arange(len(task.y)), np.arange(len(task.y), len(task.y) + len(test.y))
    return Protocol(
        Dataset(X, y, units=units, tokens=tokens),
        [split],
        f"Tested on {options['test']}.",
        task.X.index.append(test.X.index),
    )


def _plan_folds(task: Task, n_folds: int) -> Protocol:
    if task.speakers is not None and task.speakers.nunique() > 1:
        n_folds = min(n_folds, task.speakers.nunique())
        data = Dataset(task.X, task.y, task.speakers, units=task.units, tokens=task.tokens)
        return Protocol(data, n_folds, f"Over {n_folds} folds, with speakers held out.", task.X.index)
    if task.origin["front_end"]:
        raise ValueError("Recordings of one speaker leave no speaker to hold out; give --test.")
    X = task.X.drop(columns=task.estimator.group_column or [])
    task.estimator.set_params(group_column=None)
    tokens = (
        task.tokens if task.tokens is not None or not is_classifier(task.estimator) else find_tokens(X, task.y, None)
    )
    n_folds = min(n_folds, len(X) if tokens is None else len(np.unique(tokens)))
    note = f"Over {n_folds} folds, with {'rows' if tokens is None else 'whole tokens'} held out at random."
    return Protocol(Dataset(X, task.y, tokens=tokens), n_folds, note, X.index)


def _list_conditions(fit: HeldOutFit, data: Dataset, options: Options) -> dict[str, Any]:
    """Return the model under each kind of adaptation that applies, by the names in `evaluation.CONDITIONS`."""
    models = {"unadapted": fit.unadapted_model}
    can_adapt = (
        hasattr(fit.model, "voices_") and fit.model.group_column and not options["method"].startswith("backprop")
    )
    if can_adapt:
        models["without_labels"] = adapt_model(
            fit.unadapted_model, data, fit.held_out_rows, False, method=options["method"]
        )
    return models | ({"with_labels": fit.model} if options["adapt_rows"] else {})


def _predict_fold(fit: HeldOutFit, data: Dataset, file_index: pd.Index, options: Options) -> pd.DataFrame:
    other_y, X = data.y.drop(data.y.index[fit.test_rows]), fit.X_test
    table = pd.DataFrame(
        {
            "row": file_index[fit.test_rows] + 1,
            "fold": fit.description["fold"],
            "truth": data.y.iloc[fit.test_rows].to_numpy(),
        }
    )
    table["baseline"] = other_y.mode().iloc[0] if is_classifier(fit.model) else other_y.mean()
    if fit.model.group_column:
        table.insert(1, "speaker", X[fit.model.group_column].to_numpy())
    for name, model in _list_conditions(fit, data, options).items():
        if getattr(model, "decoder_", None) is None:
            table[name] = model.predict(X)
        else:
            table["utterance"] = utterances = np.asarray(data.tokens)[fit.test_rows]
            table[name] = model.classes_[model.decode_proba(X, utterances).argmax(1)]
            table[f"{name}_decoded"] = model.decode(X, utterances)
    return table.assign(predicted=table["with_labels" if options["adapt_rows"] else "unadapted"])


def _draw_figures(
    fit: HeldOutFit, data: Dataset, predictions: pd.DataFrame, numeric_columns: list[str]
) -> dict[str, Any]:
    axes, model = {}, fit.model
    has_only_numbers = len(numeric_columns) == data.X.shape[1] - bool(model.group_column)
    if is_classifier(model) and len(model.classes_) <= 200:
        axes["confusion"] = plots.confusion(predictions.truth, predictions.predicted, ax=create_offscreen_axes())
        if formants := find_formant_pair(data.X):
            regions = model if len(numeric_columns) == 2 and has_only_numbers else None
            axes["vowels"] = plots.vowel_chart(
                data.X, data.y, regions, f1=formants[0], f2=formants[1], ax=create_offscreen_axes()
            )
    elif not is_classifier(model) and len(numeric_columns) == 1 and has_only_numbers:
        axes["regression"] = plots.regression(model, data.X, data.y, numeric_columns[0], ax=create_offscreen_axes())
    if hasattr(model, "loss_curve_"):
        axes["learning"] = plots.learning_curves([model.loss_curve_], ax=create_offscreen_axes())
    return {name: ax.figure for name, ax in axes.items()}


def run_evaluate(options: Options) -> None:
    output_directory = options["out"]
    for name in ("runs.csv", "predictions.csv", "speakers.csv", "tables.md", "tables.tex") if output_directory else ():
        check_not_input(output_directory / name, Path(options["data"]), options["test"])
    with run_with_progress():
        task = build_task(options)
        data, cv, note, file_index = (
            _plan_test(task, options) if options["test"] else _plan_folds(task, options["folds"])
        )
        fold_predictions, descriptions = [], []
        adapt_options = {"method": options["method"]} if hasattr(task.estimator, "adapt_each") else {}
        if not adapt_options and options["method"] != "auto":
            raise ValueError("--method applies only to --model gaussian.")
        for fit in fit_folds(
            task.estimator, data, cv, adapt_rows=options["adapt_rows"], out=output_directory, **adapt_options
        ):
            fold_predictions.append(_predict_fold(fit, data, file_index, options))
            descriptions.append(fit.description)
    predictions, runs = pd.concat(fold_predictions, ignore_index=True), pd.DataFrame(descriptions)
    if n_unseen := runs.n_unseen.sum():
        note += f" {n_unseen:,} scored rows have a class or category that their training rows lacked."
    is_classification = is_classifier(task.estimator)
    tables = evaluation.build_tables(predictions, is_classification, note)
    evidence = evaluation.build_adaptation_tables(predictions, is_classification)
    tables = [tables[0], *evidence, *tables[1:]]
    print_message("\n\n".join(map(str, tables)))
    if output_directory:
        runs = runs.merge(evaluation.score_folds(predictions, is_classification))
        frames = {"runs": runs, "predictions": predictions} | ({"speakers": evidence[1].frame} if evidence else {})
        save_results(
            output_directory, frames, tables, _draw_figures(fit, data, predictions, list(task.origin["ranges"]))
        )
