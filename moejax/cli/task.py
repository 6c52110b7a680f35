"""The estimator and the data that the options of `fit` and `evaluate` describe."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from moejax.cli import sources
from moejax.cli.console import format_count, print_message
from moejax.cli.outputs import is_recordings
from moejax.cli.sources import DEFAULT_SPEAKER, Options, Source
from moejax.data import ranges, selection
from moejax.data.tokens import mark_utterances
from moejax.estimators.expert_classifier import MixtureOfExpertsClassifier
from moejax.estimators.expert_regressor import MixtureOfExpertsRegressor
from moejax.estimators.formulas import find_variables, split_formula
from moejax.estimators.gaussian_network import GaussianNetworkClassifier
from moejax.speech.audio import SAMPLE_RATE
from moejax.speech.features import PAPER_FEATURES, get_feature_names

_ESTIMATORS = {
    "experts": MixtureOfExpertsClassifier,
    "regression": MixtureOfExpertsRegressor,
    "gaussian": GaussianNetworkClassifier,
}
#: Each option that is simply an estimator's parameter.
_PARAMETERS = {
    "experts": "n_experts",
    "components": "n_components",
    "family": "family",
    "penalty": "penalty",
    "starts": "n_init",
    "max_iter": "max_iter",
    "seed": "random_state",
    "hidden": "hidden",
    "gate_features": "gate_columns",
    "formula": "formula",
    "gate_formula": "gate_formula",
    "shared": "shared_columns",
    "shared_scale": "shared_scale",
    "noise": "noise",
    "offset": "offset_column",
    "trials": "trials_column",
}


class Task(NamedTuple):
    """An unfitted estimator with its data. `origin` goes into the model file, for `adapt` and `predict`."""

    estimator: Any
    X: pd.DataFrame
    y: pd.Series
    units: Any
    speakers: Any
    tokens: Any
    origin: dict[str, Any]


def check_bandwidth(source: Source, training_rate: int | None) -> None:
    """Raise if a recording lacks frequencies that the model was trained on."""
    if training_rate and source.utterances:
        rate, path = source.get_lowest_sample_rate()
        if rate < training_rate:
            raise ValueError(
                f"{path} is sampled at {rate / 1000:g} kHz, a bandwidth of {rate / 2000:g} kHz, "
                "but the model was trained at "
                f"{training_rate / 1000:g} kHz, a bandwidth of {training_rate / 2000:g} kHz. "
                "Fit a model to such recordings."
            )


def _find_columns(source: Source, names: str) -> list[str]:
    return [source.find_column(name) for name in names.split(",") if name.strip()]


def _choose_model_type(options: Options, y: pd.Series, has_speakers: bool) -> str:
    is_numeric = pd.api.types.is_numeric_dtype(y) and y.dtype != bool
    if options["model"] is None and is_numeric:
        raise ValueError(
            f"{y.name!r} is numeric: choose --model regression for a quantity, or experts or gaussian for classes."
        )
    if options["model"] == "regression" and not is_numeric:
        raise ValueError(f"--model regression needs a numeric target, but {y.name!r} is not.")
    if options["model"] != "regression" and is_numeric and (y.dropna() % 1).any():
        raise ValueError(f"{y.name!r} holds fractions, which cannot be classes; use --model regression, or --text.")
    return options["model"] or ("gaussian" if has_speakers else "experts")


def _get_parameters(options: Options, model_type: str, source: Source) -> dict[str, Any]:
    parameters = {}
    for option, parameter in _PARAMETERS.items():
        if (value := options[option]) is not None:
            if parameter not in _ESTIMATORS[model_type]().get_params():
                raise ValueError(f"--{option.replace('_', '-')} does not apply to --model {model_type}.")
            parameters[parameter] = source.find_column(value) if parameter.endswith("_column") else value
    if "gate_columns" in parameters:
        parameters["gate_columns"] = _find_columns(source, parameters["gate_columns"])
    if "shared_columns" in parameters:
        names = parameters["shared_columns"]
        parameters["shared_columns"] = names.split(",") if "formula" in parameters else _find_columns(source, names)
    if "n_experts" in parameters:
        if not re.fullmatch(r"[1-9][0-9]*(, *[1-9][0-9]*)*", parameters["n_experts"]):
            raise ValueError(f"--experts takes positive integers, such as 4 or 2,3; got {parameters['n_experts']!r}.")
        sizes = tuple(map(int, parameters["n_experts"].split(",")))
        parameters["n_experts"] = sizes if len(sizes) > 1 else sizes[0]
    if "hidden" in parameters:
        parameters["hidden"] = (parameters["hidden"],) if parameters["hidden"] else ()
    return parameters


def _choose_features(options: Options, source: Source, target: str, reserved: list[str], model_type: str) -> list[str]:
    if options["formula"]:
        if options["features"] or "~" in options["formula"].strip().removeprefix("~"):
            raise ValueError("--formula takes only the terms, as in 'x + C(site)', and replaces --features.")
        formulas = [split_formula(text)[1] for text in (options["formula"], options["gate_formula"] or "1")]
        return [source.find_column(name) for terms in formulas for name in find_variables(terms)]
    if options["features"]:
        return _find_columns(source, options["features"])
    # A numeric column with a stray word is judged by its numbers, and reported if it would be a feature.
    table = source.table.assign(
        **{name: pd.to_numeric(source.table[name], errors="coerce") for name in source.column_errors if name != target}
    )
    features, exclusions = selection.choose_default_features(
        table, target, [name for name in reserved if name in table], model_type != "regression"
    )
    features = [source.find_column(name) for name in features]
    print_message(f"Features: {', '.join(features) or 'none'}.", stderr=True)
    if exclusions:
        print_message(
            "Not used: " + ", ".join(f"{name} ({reason})" for name, reason in exclusions.items()) + ".", stderr=True
        )
    if not features:
        raise ValueError(f"{source.path} has no numeric column to learn from; name some with --features.")
    return features


def _build_estimator(
    options: Options, source: Source, target: str, speakers: Any, front_end: str | None
) -> tuple[Any, list[str]]:
    """Return the estimator, and the columns that it reads besides the speaker's."""
    model_type = _choose_model_type(options, source.table[target], speakers is not None)
    parameters = _get_parameters(options, model_type, source)
    exposure = [parameters[name] for name in ("offset_column", "trials_column") if name in parameters]
    reserved = exposure if speakers is None else [speakers.column, *exposure]
    features = (
        get_feature_names(front_end) if front_end else _choose_features(options, source, target, reserved, model_type)
    )
    # Frames of one speaker are no more alike than frames of two, so experts divide them freely.
    is_grouped = model_type == "gaussian" or (options["speaker"] and not front_end)
    parameters["group_column"] = ("speaker" if speakers is None else speakers.column) if is_grouped else None
    if "gate_columns" in parameters:
        parameters["expert_columns"] = features
    if front_end == "paper" and model_type == "gaussian":
        parameters["gaussian_columns"] = list(PAPER_FEATURES)
    shared = [] if "formula" in parameters else parameters.get("shared_columns", [])
    inputs = list(dict.fromkeys([*features, *shared, *parameters.get("gate_columns", []), *exposure]))
    if target in inputs:
        raise ValueError(f"The target {target!r} cannot also be a feature.")
    return _ESTIMATORS[model_type](**parameters), inputs


def build_task(options: Options, training: Task | None = None) -> Task:
    """Read DATA and build the estimator. Given the `training` task, read --test in the same way."""
    path = Path(options["data"] if training is None else options["test"])
    front_end = options["front_end"] if is_recordings(Path(options["data"])) else None
    phone_classes = sources.parse_phone_classes(options["target"]) if front_end else None
    source = sources.read_source(path, options, front_end, True, phone_classes)
    target = (
        "label" if front_end else source.find_column(options["target"], allows_text=options["model"] != "regression")
    )
    speakers = source.find_speakers(options, exclude=[target])
    if speakers is not None and not front_end:
        print_message(
            f"Speakers are in the column {speakers.column}: {format_count(speakers.labels.nunique(), 'speaker')}.",
            stderr=True,
        )
    if training is None:
        estimator, inputs = _build_estimator(options, source, target, speakers, front_end)
        origin = {"target": target, "front_end": front_end, "phone_classes": phone_classes}
        origin["ranges"] = ranges.compute_usual_ranges(source.table[inputs])
        origin["sample_rate"] = min(source.get_lowest_sample_rate()[0], SAMPLE_RATE) if front_end else None
    else:
        estimator, origin = training.estimator, training.origin
        inputs = [name for name in training.X if name != estimator.group_column]
        check_bandwidth(source, origin["sample_rate"])

    X = source.table[[source.find_column(name) for name in inputs]].set_axis(inputs, axis=1)
    y, speaker_labels = source.table[target], None if speakers is None else speakers.labels.rename(speakers.column)
    if estimator.group_column:
        X[estimator.group_column] = DEFAULT_SPEAKER if speakers is None else speaker_labels
    units = source.table.phone if front_end and isinstance(estimator, GaussianNetworkClassifier) else None
    tokens = source.table.utterance if front_end else None
    if not front_end and "folds" in options and options["model"] != "regression":
        tokens = selection.find_token_column(source.table, target, speaker_labels)
    is_complete = source.find_complete_rows(
        pd.concat([X, y, speaker_labels], axis=1), sources.list_optional_columns(estimator, X)
    )
    X, y, units, speaker_labels, tokens = [
        values if values is None or is_complete.all() else values[is_complete]
        for values in (X, y, units, speaker_labels, tokens)
    ]
    if front_end:
        mark_utterances(X, tokens)
    return Task(estimator, X, y, units, speaker_labels, tokens, origin)
