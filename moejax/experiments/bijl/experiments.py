"""The paper's four experiments, and a comparison of every method on held-out speakers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from moejax.adaptation.componentwise import UPDATABLE_PARAMETERS
from moejax.estimators.gaussian_network import GaussianNetworkClassifier
from moejax.execution.checkpoint import resumable
from moejax.experiments.bijl.claims import measure_claims
from moejax.experiments.bijl.config import EXPERIMENTS, Config
from moejax.experiments.bijl.data import ExperimentData, SpeakerSelection, get_sentence_types, select_speakers
from moejax.speech.features import FRAME_SECONDS
from moejax.speech.frames import load_frames

LABEL_SETS = ("broad", "phones")
METHODS = ("ml", "map", "mllr", "eigenvoices", "auto", "backprop", "backprop-volume")
#: The paper's rule re-estimates a class's whole mixture. The variant without a suffix moves only the means.
RULE_VARIANTS = {"ml": ("means",), "ml-full": UPDATABLE_PARAMETERS}
CURVE_SECONDS = (0.5, 1, 2, 4, 8, 16)


def _run_paper_methods(
    data: ExperimentData, training: np.ndarray, speakers: list[str], is_sweep: bool
) -> Iterator[pd.DataFrame]:
    """Score the unadapted network, and the paper's adaptation during running and during training."""
    adaptation, test = data.select_frames(speakers, "sa", "sx"), data.select_frames(speakers, "si")
    model = data.fit_model(training)
    arguments = data.get_adaptation_arguments(model, adaptation)
    thresholds = (
        np.atleast_1d(data.config.swept_min_frames if is_sweep else data.config.min_frames).astype(float).tolist()
    )
    for name, update in RULE_VARIANTS.items() if is_sweep else [("ml", RULE_VARIANTS["ml"])]:
        for threshold, adapted in zip(
            thresholds, model.adapt_each(*arguments, "ml", thresholds, update=update), strict=True
        ):
            yield data.score_model(adapted, test, name, min_frames=threshold)
    yield data.score_model(model, test, "none")
    if is_sweep:
        return
    turn = pd.Series(data.utterance).groupby(data.speaker.to_numpy()).rank("dense").to_numpy()
    for threshold in thresholds:
        online = model
        for index in np.unique(turn[adaptation]):
            utterances = data.get_adaptation_arguments(model, adaptation & (turn == index))
            online = online.adapt(*utterances, "ml", strength=threshold, online=True)
        yield data.score_model(online, test, "ml-online", min_frames=threshold)
    yield data.score_model(model.adapt(*arguments), test, "auto")
    if data.labels == "broad":
        model = data.fit_model(training, adapt_in_training="ml")
        for threshold, adapted in zip(thresholds, model.adapt_each(*arguments, "ml", thresholds), strict=True):
            yield data.score_model(adapted, test, "ml-in-training", min_frames=threshold)


def _iterate_folds(
    data: ExperimentData, speakers: list[str]
) -> Iterator[tuple[GaussianNetworkClassifier, np.ndarray, np.ndarray]]:
    """Yield four folds of speakers sorted by name: a model trained without `sa`, adaptation and test frames."""
    for held_out in (fold.tolist() for fold in np.array_split(speakers, min(4, len(speakers)))):
        model = data.fit_model(data.select_frames([name for name in speakers if name not in held_out], "sx", "si"))
        yield model, data.select_frames(held_out, "sa", "sx"), data.select_frames(held_out, "si")


def _run_held_out(data: ExperimentData, speakers: list[str]) -> Iterator[pd.DataFrame]:
    for model, adaptation, test in _iterate_folds(data, speakers):
        yield data.score_model(model, test, "none")
        methods = [
            method for method in METHODS if method != "eigenvoices" or model.network_.population.prior.basis.any()
        ]
        for method, is_labelled in product(methods, (True, False)):
            if is_labelled or "backprop" not in method:
                adapted = model.adapt(*data.get_adaptation_arguments(model, adaptation, is_labelled), method)
                yield data.score_model(adapted, test, method if is_labelled else f"{method}-unlabelled")


def _run_curve(data: ExperimentData, speakers: list[str]) -> Iterator[pd.DataFrame]:
    """Adapt on the first so many seconds of each speaker."""
    for model, adaptation, test in _iterate_folds(data, speakers):
        elapsed = pd.Series(adaptation * FRAME_SECONDS).groupby(data.speaker.to_numpy()).cumsum().to_numpy()
        for method, seconds in product(("ml", "map", "mllr", "auto"), CURVE_SECONDS):
            adapted = model.adapt(*data.get_adaptation_arguments(model, adaptation & (elapsed <= seconds)), method)
            yield data.score_model(adapted, test, method, seconds=seconds)


def _run_experiment(name: str, data: ExperimentData, selection: SpeakerSelection) -> Iterator[pd.DataFrame]:
    if name == "held-out":
        yield from _run_held_out(data, selection.speakers)
    elif name != "4":
        speakers = selection.speakers if name == "3" else selection.men
        yield from _run_paper_methods(data, data.select_frames(speakers, "sx"), speakers, is_sweep=name == "2")
    else:
        if len(selection.men) < 2 and not selection.other_men:
            raise ValueError("Experiment 4 needs two men.")
        for held_out in [selection.other_men] if selection.other_men else [[man] for man in selection.men]:
            training = data.select_frames([man for man in selection.men if man not in held_out], "sx", "si")
            yield from _run_paper_methods(data, training, held_out, is_sweep=False)


def _run_claims(data: ExperimentData, speakers: list[str]) -> pd.DataFrame:
    held_out = speakers[: max(1, len(speakers) // 4)]
    training = data.select_frames(speakers[len(held_out) :], "sx", "si")
    masks = (training, data.select_frames(held_out, "sa", "sx"), data.select_frames(held_out, "si"))
    return measure_claims(data.fit_model(training), *((data.X[mask], data.y[mask]) for mask in masks))


def reproduce_parts(
    selection: SpeakerSelection, config: Config, out: str | Path | None = None
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each experiment's name and rows as it finishes; after `"held-out"`, also `"curve"` and `"claims"`."""
    sentence_types = get_sentence_types(selection.utterances)
    names = [name for name in EXPERIMENTS if name in map(str, config.experiments)]
    front_ends = ("paper", "wide") if "held-out" in names else ("paper",)
    frames = {front_end: load_frames(selection.utterances, front_end) for front_end in front_ends}
    datasets = {
        key: ExperimentData(frames[key[0]], sentence_types, *key, config) for key in product(front_ends, LABEL_SETS)
    }
    with resumable(
        out, "bijl", repr(replace(config, experiments=names)), frames["paper"], selection.men, selection.speakers
    ):
        for name in names:
            used = [data for data in datasets.values() if data.front_end == "paper" or name == "held-out"]
            parts = [part.assign(experiment=name) for data in used for part in _run_experiment(name, data, selection)]
            yield name, pd.concat(parts, ignore_index=True)
        if "held-out" in names:
            yield (
                "curve",
                pd.concat(
                    [part for labels in LABEL_SETS for part in _run_curve(datasets["wide", labels], selection.speakers)]
                ),
            )
            yield "claims", _run_claims(datasets["paper", "broad"], selection.speakers)


def reproduce(
    corpus: str | Path,
    experiments: Sequence[str] | Config | None = None,
    dialect: str | None = None,
    out: str | Path | None = None,
    *,
    config: Config = Config(),
    **settings: Any,
) -> pd.DataFrame:
    """Run the experiments on a corpus.

    Args:
        corpus: A directory of aligned recordings.
        experiments: Their names, or a `Config`.
        dialect: A TIMIT dialect region.
        out: A directory that keeps finished runs, so that the same call resumes after an interruption.
        config: The configuration.
        **settings: Any other fields of `Config`. They override those of `config`.

    Returns:
        A row for each speaker and setting.
    """
    if isinstance(experiments, Config):
        config, experiments = experiments, None
    config = replace(
        config, experiments=experiments or config.experiments, dialect=dialect or config.dialect, **settings
    )
    parts = reproduce_parts(select_speakers(corpus, config.dialect), config, out)
    return pd.concat([rows for name, rows in parts if name in EXPERIMENTS], ignore_index=True)
