"""The methods of `GaussianNetworkClassifier` that treat rows as the consecutive frames of utterances."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_consistent_length

from moejax.data.tokens import find_utterance_starts
from moejax.estimators.labels import find_label_indices
from moejax.estimators.network_base import NetworkEstimator
from moejax.training import decoding
from moejax.training.decoder_state import STATES_PER_UNIT, Decoder, Utterances, create_identity_adaptation


def find_first_frames(X: Any, x: np.ndarray, groups: Any, utterances: Any) -> np.ndarray | None:
    """Return whether each row begins an utterance, or `None` if nothing shows that the rows are frames in order."""
    if utterances is None:
        is_first = find_utterance_starts(X, x)
    else:
        check_consistent_length(x, utterances)
        is_first = np.diff(pd.factorize(np.asarray(utterances), use_na_sentinel=False)[0], prepend=-1) != 0
    return is_first if is_first is None or groups is None else is_first | np.r_[True, groups[1:] != groups[:-1]]


class SequenceMethods(NetworkEstimator):
    """In each, `utterances` labels the rows' utterances. A table from `speech.load_frames` needs none.

    Otherwise, by default, each speaker's consecutive rows are one utterance.
    """

    decoder_: Decoder | None = None

    def decode(self, X: Any, utterances: Any = None, *, units: bool = False, acoustic_scale: float = 1.0) -> np.ndarray:
        """Return each frame's class on the likeliest sequence of units.

        Args:
            X: Frames in order of time.
            utterances: Each frame's utterance.
            units: Whether to return the units themselves, such as phones, in place of their classes.
            acoustic_scale: The weight of the frames against the transitions. A larger one gives more segments.
        """
        unit_index = self._decode("states", X, utterances, acoustic_scale) // STATES_PER_UNIT
        return self.units_[unit_index] if units else self.classes_[self.network_.unit_classes.labels[unit_index]]

    def decode_proba(self, X: Any, utterances: Any = None, *, acoustic_scale: float = 1.0) -> np.ndarray:
        """Return each frame's probability of each class, given its whole utterance."""
        return self.network_.unit_classes.sum_by_class(self._decode("posteriors", X, utterances, acoustic_scale))

    def align(self, X: Any, transcripts: Sequence[Sequence[Any]], utterances: Any = None) -> np.ndarray:
        """Find when each of an utterance's known units is spoken.

        Args:
            X: Frames in order of time.
            transcripts: For each utterance, its units in order, silences included. Each lasts at least 3 frames.
            utterances: Each frame's utterance.

        Returns:
            Each frame's index into its utterance's transcript.
        """
        frames, adaptations = self._encode_utterances(X, utterances)
        starts = np.flatnonzero(frames.is_first)
        if len(transcripts) != len(starts) or any(isinstance(transcript, str) for transcript in transcripts):
            raise ValueError(f"transcripts must hold a list of units for each of the {len(starts)} utterances of X.")
        spans, unit_indices = list(map(slice, starts, [*starts[1:], len(frames.x)], strict=True)), []
        for index, (span, transcript) in enumerate(zip(spans, transcripts, strict=True)):
            name = f"Transcript {index}"
            decoding.check_alignment_size(len(frames.x[span]), len(transcript), name)
            unit_indices.append(find_label_indices(np.array(list(transcript), object), self.units_, name))
            if (unit_indices[-1] < 0).any():
                raise ValueError(f"{name} has a missing label at index {np.argmax(unit_indices[-1] < 0)}.")

        def align_utterance(index: int) -> np.ndarray:
            utterance = Utterances(*(values[spans[index]] for values in frames))
            own = [adaptations[utterance.speaker_index[0]]]
            utterance = utterance._replace(speaker_index=0 * utterance.speaker_index)
            emissions = decoding.decode_frames("emissions", self._get_decoder(), utterance, own)
            return decoding.align_units(self._get_decoder(), emissions, unit_indices[index])

        return np.concatenate(list(map(align_utterance, range(len(spans)))))

    def _get_decoder(self) -> Decoder:
        if self.decoder_ is None:
            raise ValueError(
                "This model has no decoder. Fit it to a table from speech.load_frames, or pass utterances to fit."
            )
        return self.decoder_

    def _encode_utterances(self, X: Any, utterances: Any) -> tuple[Utterances, list]:
        """Return the frames, and the decoder's adaptation to each of their speakers."""
        x, groups = self._encode(X, getattr(self, "voices_", ()), allow_nan=False)
        identity, (speaker_index, speakers) = create_identity_adaptation(self._get_decoder()), pd.factorize(groups)
        is_first = find_first_frames(X, x, groups, utterances)
        is_first = np.diff(speaker_index, prepend=-1) != 0 if is_first is None else is_first
        adaptations = [getattr(self.voices_.get(speaker), "decoder", None) or identity for speaker in speakers]
        return Utterances(x, is_first, speaker_index), adaptations

    def _decode(self, output: decoding.Output, X: Any, utterances: Any, acoustic_scale: float) -> np.ndarray:
        if not acoustic_scale > 0:
            raise ValueError(f"acoustic_scale must be positive; got {acoustic_scale}.")
        frames, adaptations = self._encode_utterances(X, utterances)
        return decoding.decode_frames(output, self._get_decoder(), frames, adaptations, acoustic_scale)
