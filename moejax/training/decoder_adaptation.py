"""Adapting a phone decoder to speakers: assign each frame to a state, then apply fMLLR and MAP."""

from collections.abc import Sequence

import jax
import numpy as np

from moejax.adaptation.linear import estimate_feature_transform
from moejax.adaptation.statistics import SpeakerStatistics
from moejax.core.tree import tree_stack
from moejax.execution import runtime
from moejax.execution.mapping import map_runs
from moejax.gmm.distribution import GMMParams
from moejax.training.aggregation import sum_by_label, sum_outer_products
from moejax.training.decoder_state import Decoder, DecoderAdaptation, Utterances, create_identity_adaptation
from moejax.training.decoding import Constraints, decode_frames
from moejax.training.network_transform import project_samples

#: The weights, in frames, of the priors of the transform and of each state's mean.
FMLLR_STRENGTH, MAP_TAU = 300.0, 15.0
#: A decoded label is right about half the time, and would otherwise confirm itself.
DECODED_MAP_TAU = 1e4
#: How often unlabelled frames are decoded, each time under the previous adaptation.
N_DECODING_PASSES = 2


def accumulate_statistics(gaussians: GMMParams, z: np.ndarray, states: np.ndarray) -> SpeakerStatistics:
    """Sum one speaker's frames by state. With known states this takes none of an E-step's work for the other states."""
    n_states, whitening = len(gaussians.weights), gaussians.whitening
    second_moment = whitening @ sum_outer_products(states, z - gaussians.means[states], n_states) @ whitening.mT
    total = sum_by_label(states, np.ones(len(z), z.dtype), z, n_states)
    return SpeakerStatistics(np.bincount(states, minlength=n_states).astype(z.dtype), total, second_moment)


def estimate_adaptation(gaussians: GMMParams, statistics: SpeakerStatistics, tau: float) -> DecoderAdaptation:
    batched, count = tree_stack([(statistics, FMLLR_STRENGTH)]), statistics.count[:, None]
    transform = map_runs(estimate_feature_transform, (gaussians,), batched, count.dtype, fast_compile=False)[0]
    total = statistics.total @ transform[:, 1:].T + count * transform[:, 0]
    return DecoderAdaptation(transform, (total + tau * gaussians.means) / (count + tau), statistics)


def adapt_decoder(
    decoder: Decoder,
    utterances: Utterances,
    constraints: Constraints,
    previous: Sequence[DecoderAdaptation | None],
) -> tuple[list[DecoderAdaptation], np.ndarray]:
    """Return each speaker's adaptation and each frame's state. The frames add to those behind `previous`."""
    gaussians, z = decoder.acoustic_model.gaussians, project_samples(decoder.transform, utterances.x)
    adaptations = [earlier or create_identity_adaptation(decoder) for earlier in previous]
    order, is_labelled = np.argsort(utterances.speaker_index, kind="stable"), constraints.frame_labels >= 0
    speaker_frames = np.split(order, np.cumsum(np.bincount(utterances.speaker_index))[:-1])

    def adapt_speaker(speaker: int) -> DecoderAdaptation:
        frames, earlier = speaker_frames[speaker], previous[speaker]
        statistics = accumulate_statistics(gaussians, z[frames], states[frames])
        statistics = statistics if earlier is None else jax.tree.map(np.add, statistics, earlier.statistics)
        return estimate_adaptation(
            gaussians, statistics, MAP_TAU if is_labelled[frames].mean() > 0.5 else DECODED_MAP_TAU
        )

    for _ in range(1 if is_labelled.all() else N_DECODING_PASSES):
        states = decode_frames("states", decoder, utterances, adaptations, constraints=constraints)
        with runtime.limit_blas_threads():
            adaptations = runtime.map_in_threads(adapt_speaker, range(len(previous)))
    return adaptations, states
