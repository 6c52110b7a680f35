"""The records that make up a fitted phone decoder."""

from typing import NamedTuple

import numpy as np

from moejax.adaptation.statistics import SpeakerStatistics
from moejax.gaussian_network.hybrid import AcousticModel, StateClassifier
from moejax.gaussian_network.transform import FeatureTransform
from moejax.hmm.model import HMM
from moejax.moe.networks import MLP

#: A unit's states are its beginning, middle and end, and are numbered consecutively.
STATES_PER_UNIT = 3
HIDDEN_SIZE, DROPOUT_RATE = 512, 0.2


class Decoder(NamedTuple):
    """The projection of the features, the emissions of the states in that space, and their transitions."""

    transform: FeatureTransform
    acoustic_model: AcousticModel
    hmm: HMM


class DecoderAdaptation(NamedTuple):
    """One speaker's fMLLR transform, the states' means after it, and the statistics behind both."""

    feature_transform: np.ndarray
    means: np.ndarray
    statistics: SpeakerStatistics | None


class Utterances(NamedTuple):
    """Frames in order of time, whether each begins an utterance, and each one's speaker as an index."""

    x: np.ndarray
    is_first: np.ndarray
    speaker_index: np.ndarray


def create_classifier(n_states: int) -> StateClassifier:
    return StateClassifier(MLP(n_states, (HIDDEN_SIZE,), "relu", dropout_rate=DROPOUT_RATE))


def create_identity_adaptation(decoder: Decoder) -> DecoderAdaptation:
    means = decoder.acoustic_model.gaussians.means
    return DecoderAdaptation(np.eye(means.shape[1], means.shape[1] + 1, 1, means.dtype), means, None)


def find_run_bounds(is_first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each frame, the index of the first and of the last frame of its run."""
    starts, run_index = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    return starts[run_index], np.r_[starts[1:], len(is_first)][run_index] - 1
