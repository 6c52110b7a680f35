"""A saved model, and DATA under the names that it knows, for `adapt` and `predict`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from moejax.cli import sources
from moejax.cli.console import format_count, format_names, print_message
from moejax.cli.sources import DEFAULT_SPEAKER, Options, Source
from moejax.cli.task import check_bandwidth
from moejax.estimators.labels import find_label_indices, format_labels
from moejax.serialization.files import load

#: What is assumed of a model that was fitted in Python.
_DEFAULT_ORIGIN: dict[str, Any] = {"front_end": None, "phone_classes": None, "ranges": {}, "sample_rate": None}


class ModelInput(NamedTuple):
    """The model, what is known of its training data, DATA, and the model's columns of DATA.

    `names_speakers` is false if DATA has no speaker column, or is one speaker's recordings named after a directory.
    """

    model: Any
    origin: dict[str, Any]
    source: Source
    X: pd.DataFrame
    group_column: str | None
    names_speakers: bool

    def find_usable_rows(self) -> np.ndarray:
        """Return which rows have the values that the model needs."""
        optional = sources.list_optional_columns(self.model, self.X)
        return ~sources.find_lacking_values(self.X, optional).any(axis=1).to_numpy()


def get_adapted_groups(model: Any) -> list[str]:
    return list(getattr(model, "voices_", None) or getattr(model, "adapted_groups_", ()))


def _select_features(source: Source, names: list[str], numeric_names: Any) -> pd.DataFrame:
    for name in names:
        try:
            source.find_column(name, allows_text=True)
        except ValueError as error:
            raise ValueError(f"{error} --rename OLD=NEW matches a column to the model's.") from None
    X = pd.DataFrame(
        {name: source.table[source.find_column(name, allows_text=name not in numeric_names)] for name in names}
    )
    if text_names := [name for name in numeric_names if not pd.api.types.is_numeric_dtype(X[name])]:
        raise ValueError(f"{source.path}: the model needs numbers in {text_names[0]!r}, but that column holds text.")
    return X


def open_model_input(options: Options, is_labelled: bool) -> ModelInput:
    path = Path(options["model"])
    model = load(path)
    if not hasattr(model, "feature_names_in_") or not hasattr(model, "predict"):
        raise ValueError(f"{path} is not a predictor fitted to named columns, so it can be used only from Python.")
    origin = _DEFAULT_ORIGIN | getattr(model, "origin_", {})
    names, group_column = list(model.feature_names_in_), getattr(model, "group_column", None)
    group_column = names[group_column] if isinstance(group_column, int) else group_column
    source = sources.read_source(Path(options["data"]), options, origin["front_end"], is_labelled, None)
    check_bandwidth(source, origin["sample_rate"])
    X = _select_features(source, [name for name in names if name != group_column], origin["ranges"])
    if group_column is None:
        return ModelInput(model, origin, source, X, None, False)

    same_name = next((name for name in source.table if name.casefold() == group_column.casefold()), None)
    speakers = source.find_speakers(options | {"speaker": options["speaker"] or same_name})
    X[group_column] = DEFAULT_SPEAKER if speakers is None else speakers.labels
    is_named_by_directory = (
        bool(source.utterances)
        and X[group_column].nunique() == 1
        and not (
            options["speaker_name"]
            or options["speaker_pattern"]
            or source.utterances[0].tier
            or source.utterances[0].dialect
        )
    )
    if speakers is None:
        print_message(f"{source.path} has no speaker column, so it is taken as one speaker.", stderr=True)
    elif not source.utterances:
        labels = list(speakers.labels.dropna().unique())
        print_message(f"The rows are of {format_count(len(labels), 'speaker')}: {format_names(labels)}.", stderr=True)
    return ModelInput(model, origin, source, X[names], group_column, speakers is not None and not is_named_by_directory)


def resolve_speakers(model_input: ModelInput, options: Options) -> pd.DataFrame:
    """Give input that names no speaker the model's only adaptation, and report which speakers the model knows."""
    model, X, column = model_input.model, model_input.X, model_input.group_column
    if column is None:
        return X
    adapted, speakers = get_adapted_groups(model), list(dict.fromkeys(format_labels(X[column].dropna())))
    known = set(adapted) | set(getattr(model, "evidence_", ()))
    if options["speaker_name"] and adapted and options["speaker_name"] not in known:
        raise ValueError(f"The model is not adapted to {options['speaker_name']!r}, but to {format_names(adapted)}.")
    if not model_input.names_speakers and adapted and speakers[0] not in known:
        if len(adapted) > 1:
            raise ValueError(
                f"The model is adapted to several speakers ({format_names(adapted)}); choose one with --speaker-name."
            )
        X, speakers = X.assign(**{column: adapted[0]}), adapted
    for is_known, text in ((True, "Using the model's adaptation to"), (False, "The model is not adapted to")):
        if names := [speaker for speaker in speakers if (speaker in known) == is_known]:
            print_message(f"{text} {len(names):,} of {len(speakers):,} speakers: {format_names(names)}.", stderr=True)
    return X


def translate_labels(labels: pd.Series, known: np.ndarray, mapping: dict[str, str]) -> pd.Series:
    """Return the model's own label for each row, or `None` for a row without one or mapped to nothing."""
    text = pd.Series(format_labels(labels), labels.index).replace(mapping).mask(labels.isna()).replace("", None)
    indices = find_label_indices(text.to_numpy(object), format_labels(known), f"Column {labels.name!r} (see --map)")
    return pd.Series(np.where(indices < 0, np.array(None), known.astype(object)[indices]), labels.index, object)
