"""From a corpus to a table of frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from moejax.data.tokens import mark_utterances
from moejax.execution.progress import get_progress_callback
from moejax.execution.runtime import map_in_threads
from moejax.speech import features
from moejax.speech.audio import SAMPLE_RATE, read_audio, read_audio_info
from moejax.speech.corpus import Utterance, index_corpus
from moejax.speech.frame_labels import label_frames

#: The number of frames whose audio is in memory together.
CHUNK_FRAMES = 50_000
#: The key in `FrameTable.index.attrs` that lists the utterances without any speech.
SILENT_UTTERANCES = "silent_utterances"


class FrameTable(NamedTuple):
    """Frames in order of time.

    Attributes:
        X: The features and, last, `speaker`: ready for an estimator with `group_column="speaker"`.
        index: Each frame's `utterance` (its position in the corpus), `time` in seconds and `phone`.
    """

    X: pd.DataFrame
    index: pd.DataFrame

    def rows(self, chosen: Any) -> FrameTable:
        """Return the frames that the mask or slice `chosen` selects."""
        return FrameTable(self.X[chosen], self.index[chosen])


def _count_max_frames(utterance: Utterance) -> int:
    return features.count_frames(int(read_audio_info(utterance.audio).duration * SAMPLE_RATE) + 2)


def _read_utterance(utterance: Utterance, tier: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the samples, the indices of the frames to keep, and their phones."""
    signal, rate = read_audio(utterance.audio, utterance.channel)
    frame_indices = np.arange(features.count_frames(len(signal)))
    if utterance.labels is None:
        return signal, frame_indices, np.full(len(frame_indices), None)
    phones = label_frames(utterance, signal, rate, tier)
    return signal, frame_indices[pd.notna(phones)], phones[pd.notna(phones)]


def load_frames(
    corpus: str | Path | Sequence[Utterance], front_end: str = "wide", tier: str | None = None
) -> FrameTable:
    """Compute the features of every labelled frame, or of every frame of a recording without labels.

    Speech that a TextGrid leaves unlabelled, or gives to another speaker, is left out.

    Args:
        corpus: A directory, or utterances from `index_corpus`.
        front_end: `"paper"` is Bijl and Fallside's 16 features and the same at 2 and 5 frames on either side.
            `"wide"` is mel cepstra over 210 ms, and is much more accurate.
        tier: The TextGrid tier of the phones, if its name does not say so.

    Returns:
        The features, and each frame's utterance, time and phone.
    """
    if front_end not in features.FRONT_ENDS:
        raise ValueError(f"front_end must be one of {features.FRONT_ENDS}; got {front_end!r}.")
    utterances = index_corpus(corpus, tier=tier) if isinstance(corpus, str | Path) else corpus
    max_ends, names = np.cumsum(map_in_threads(_count_max_frames, utterances)), features.get_feature_names(front_end)
    x, n_frames, silent_utterances = np.empty((max_ends[-1], len(names)), np.float32), 0, []
    frame_indices: list[np.ndarray] = []
    phones: list[np.ndarray] = []
    for chunk in np.split(np.arange(len(utterances)), np.flatnonzero(np.diff(max_ends // CHUNK_FRAMES)) + 1):
        contents = map_in_threads(lambda index: _read_utterance(utterances[index], tier), chunk.tolist())
        signals, kept_frames, kept_phones = zip(*contents, strict=True)
        for index, static, kept in zip(
            chunk, features.compute_static_features(signals, front_end), kept_frames, strict=True
        ):
            x[n_frames : n_frames + len(kept)] = features.add_context(static, front_end)[kept]
            n_frames += len(kept)
            silent_utterances += [int(index)] * features.is_silent(static, front_end)
        frame_indices += kept_frames
        phones += kept_phones
        get_progress_callback()("reading recordings", int(chunk[-1]) + 1, len(utterances))

    lengths = np.array([len(kept) for kept in frame_indices])
    utterance_index = np.repeat(np.arange(len(utterances)), lengths)
    table = pd.DataFrame(x[:n_frames], columns=names, copy=False)
    table["speaker"] = pd.Categorical([utterance.speaker for utterance in utterances])[utterance_index]
    mark_utterances(table, utterance_index)
    time = ((np.concatenate(frame_indices) + 0.5) * features.FRAME_SECONDS).round(3)
    frame_index = pd.DataFrame(
        {"utterance": utterance_index, "time": time, "phone": pd.Categorical(np.concatenate(phones))}
    )
    frame_index.attrs[SILENT_UTTERANCES] = tuple(silent_utterances)
    return FrameTable(table, frame_index)
