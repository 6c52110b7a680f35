"""The speakers, sentences and frames of the experiments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from moejax.data.names import describe_unknown_name
from moejax.estimators.gaussian_network import GaussianNetworkClassifier
from moejax.experiments.bijl.config import Config
from moejax.speech.corpus import Utterance, index_corpus
from moejax.speech.features import PAPER_FEATURES
from moejax.speech.frames import FrameTable
from moejax.speech.phones import map_phones


@dataclass(frozen=True)
class SpeakerSelection:
    """The utterances in use and the speakers of each experiment. `notes` list the departures from the paper."""

    utterances: list[Utterance]
    men: list[str]
    speakers: list[str]
    other_men: list[str]
    notes: list[str]


def select_speakers(corpus: str | Path, dialect: str | None = None) -> SpeakerSelection:
    """Select one dialect, by default DR2, or pool them all if that has fewer than two men."""
    utterances = index_corpus(corpus)
    speakers = pd.DataFrame(utterances).groupby("speaker")[["dialect", "sex"]].first()
    is_man, notes = speakers.sex != "f", []
    if dialect is not None and dialect.lower() not in set(speakers.dialect):
        raise ValueError(f"{corpus}: {describe_unknown_name('dialect', dialect, sorted(set(speakers.dialect) - {''}))}")
    is_selected = speakers.dialect == (dialect or "dr2").lower()
    if dialect is None and (is_selected & is_man).sum() < 2:
        is_selected[:] = True
        notes.append(
            "No dialect has several men, so experiments 1 to 3 pool the dialects and 4 holds out each man in turn."
        )
    else:
        notes.append(f"The dialect is {(dialect or 'dr2').upper()}; experiment 4 tests the men of the others.")
    if (speakers.sex == "").any():
        notes.append("Speakers whose sex the directories do not give count as men.")
    if len(speakers) < 2 or not (is_selected & is_man).any():
        raise ValueError(f"{corpus} needs at least two speakers, each in a directory, and a man among those selected.")
    men, selected, other_men = (
        list(speakers.index[mask]) for mask in (is_selected & is_man, is_selected, is_man & ~is_selected)
    )
    used = [utterance for utterance in utterances if (is_selected | is_man)[utterance.speaker]]
    return SpeakerSelection(used, men, selected, other_men, notes)


def get_sentence_types(utterances: Sequence[Utterance]) -> np.ndarray:
    """Return TIMIT's sentence types: `sa` only adapts, `sx` trains or adapts, and `si` tests.

    In another corpus, the last three tenths of a speaker's recordings are the `si`.
    """
    table = pd.DataFrame(utterances)
    if table.name.str.fullmatch(r"s[aix]\d+").all():
        types = table.name.str[:2]
    else:
        types = pd.Series(np.where(table.name.groupby(table.speaker).rank("first", pct=True) > 0.7, "si", "sx"))
    for speaker, speaker_types in types.groupby(table.speaker):
        if not {"si", "sx"} <= set(speaker_types):
            raise ValueError(f"Speaker {speaker!r} needs separate recordings to train on and to test.")
    return types.to_numpy(str)


class ExperimentData:
    """A corpus's frames under one front end and one set of labels, `"broad"` or `"phones"`."""

    def __init__(
        self, frames: FrameTable, sentence_types: np.ndarray, front_end: str, labels: str, config: Config = Config()
    ) -> None:
        self.X, self.front_end, self.labels, self.config = frames.X, front_end, labels, config
        self.utterance, self.speaker = frames.index.utterance.to_numpy(), frames.X.speaker
        self.sentence_type, self.phones = sentence_types[self.utterance], frames.index.phone.to_numpy()

    @cached_property
    def y(self) -> np.ndarray:
        return map_phones(self.phones) if self.labels == "broad" else self.phones

    def select_frames(self, speakers: Sequence[str], *sentence_types: str) -> np.ndarray:
        return self.speaker.isin(speakers).to_numpy() & np.isin(self.sentence_type, sentence_types)

    def fit_model(self, frames: np.ndarray, **parameters: Any) -> GaussianNetworkClassifier:
        if self.front_end == "paper":
            # The paper's maximum likelihood, except for a weak prior that admits rare phones.
            readout = "least_squares" if self.labels == "broad" else "bayes"
            parameters |= {"gaussian_columns": list(PAPER_FEATURES), "covariance_prior": 15, "readout": readout}
        model = GaussianNetworkClassifier(
            self.config.n_components,
            "speaker",
            log_columns=False,
            calibrate=False,
            decoder=False,
            random_state=self.config.seed,
            **parameters,
        )
        return model.fit(self.X[frames], self.y[frames], units=self.phones[frames])

    def get_adaptation_arguments(
        self, model: GaussianNetworkClassifier, frames: np.ndarray, is_labelled: bool = True
    ) -> tuple[Any, None, Any]:
        """Return `X`, `y` and `units` for `adapt`. Frames of a phone that training lacked cannot be labelled."""
        frames = frames & pd.Index(self.phones).isin(model.units_) if is_labelled else frames
        return self.X[frames], None, self.phones[frames] if is_labelled else None

    def score_model(
        self, model: GaussianNetworkClassifier, frames: np.ndarray, method: str, **settings: Any
    ) -> pd.DataFrame:
        """Return each speaker's percentage of frames correct."""
        is_correct = pd.Series(100.0 * (model.predict(self.X[frames]) == self.y[frames]))
        scores = is_correct.groupby(self.speaker[frames].to_numpy()).agg(accuracy="mean", frames="size")
        return (
            scores.rename_axis("speaker")
            .reset_index()
            .assign(method=method, labels=self.labels, front_end=self.front_end, **settings)
        )
