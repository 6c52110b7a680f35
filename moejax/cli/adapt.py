"""The work of `moejax adapt`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from moejax.cli.console import print_message, run_with_progress
from moejax.cli.model_input import ModelInput, open_model_input, translate_labels
from moejax.cli.outputs import check_model_output
from moejax.cli.sources import Options, list_optional_columns, parse_pairs
from moejax.data.ranges import is_out_of_range
from moejax.serialization.files import save
from moejax.speech.phones import convert_to_arpabet, map_phones, match_phones


def _get_phone_labels(model_input: ModelInput, mapping: dict[str, str]) -> tuple[str, pd.Series]:
    model, phones = model_input.model, model_input.source.table.phone.astype(object).replace(mapping).replace("", None)
    has_units, classes = hasattr(model, "units_"), model_input.origin["phone_classes"]
    if classes is not None and not has_units:
        return "y", pd.Series(map_phones(phones.dropna(), classes), phones.dropna().index).reindex(phones.index)
    known = model.units_ if has_units else model.classes_
    distinct = list(phones.dropna().unique())
    # A phone of a known alphabet that training lacked has no node to move, so its frames are left out.
    absent = {phone: "" for phone, arpabet in convert_to_arpabet(distinct).items() if arpabet and phone not in known}
    return "units" if has_units else "y", translate_labels(phones, known, absent | match_phones(distinct, list(known)))


def _get_labels(model_input: ModelInput, options: Options) -> tuple[str, pd.Series]:
    """Return the name of `adapt`'s argument for the labels, and the labels."""
    model, source, mapping = model_input.model, model_input.source, parse_pairs(options["map"], "--map")
    if source.utterances:
        return _get_phone_labels(model_input, mapping)
    labels = source.table[source.find_column(options["target"], allows_text=is_classifier(model))]
    return "y", translate_labels(labels, model.classes_, mapping) if is_classifier(model) else labels


def _get_network_arguments(model: Any, options: Options) -> dict[str, Any]:
    arguments = {"method": options["method"], "update": [name.strip() for name in options["update"].split(",")]}
    if options["classes"]:
        names = pd.Series([name.strip() for name in options["classes"].split(",")], name="--classes")
        arguments["classes"] = translate_labels(names, model.classes_, parse_pairs(options["map"], "--map")).dropna()
    return arguments


def run_adapt(options: Options) -> None:
    check_model_output(Path(options["output"]), Path(options["model"]), Path(options["data"]))
    with run_with_progress():
        model_input = open_model_input(options, is_labelled=options["target"] is not None)
        model, X, source = model_input.model, model_input.X, model_input.source
        is_network = hasattr(model, "voices_")
        if not hasattr(model, "adapt"):
            raise ValueError(f"A {type(model).__name__} cannot be adapted.")
        if not is_network and (options["target"] is None or model.group_column is None):
            raise ValueError("A mixture of experts adapts only if it was fitted with --speaker, and needs --target.")
        arguments, required, n_labelled = _get_network_arguments(model, options) if is_network else {}, X, 0
        if options["target"] is not None:
            argument, labels = _get_labels(model_input, options)
            # In a table, a network also learns from the rows whose label is blank.
            is_blank = (
                source.table[source.find_column(options["target"], True)].isna()
                if is_network and not source.utterances
                else False
            )
            required = X.assign(
                **{f"a label in {options['target']}": labels.mask(is_blank, "") if np.any(is_blank) else labels}
            )
        is_used = source.find_complete_rows(required, list_optional_columns(model, X))
        if is_network and source.utterances:
            arguments["utterances"] = source.table.utterance[is_used]
        if options["target"] is not None:
            arguments[argument], n_labelled = labels[is_used].infer_objects(), labels[is_used].count()
        if (is_far := is_out_of_range(X[is_used], model_input.origin["ranges"])).mean() > 0.5:
            raise ValueError(
                f"{is_far.sum():,} of {len(is_far):,} rows lie far outside the training data; are the units the same?"
            )
        adapted = model.adapt(X[is_used], **arguments)
    save(adapted, options["output"])
    counts = {"labelled": n_labelled, "unlabelled": is_used.sum() - n_labelled}
    description = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    print_message(f"Adapted to {description} rows and saved as {options['output']}.")
