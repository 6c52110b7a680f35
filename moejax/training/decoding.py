"""Decoding and aligning utterances of any length, in overlapping windows that share one compiled program."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moejax import hmm
from moejax.core.blocks import iterate_chunks
from moejax.core.tree import tree_stack, tree_take
from moejax.execution.mapping import map_runs
from moejax.gaussian_network.hybrid import compute_log_emissions
from moejax.gmm.kernels import WhitenedKernel
from moejax.training.decoder_state import STATES_PER_UNIT, Decoder, DecoderAdaptation, Utterances, create_classifier
from moejax.training.network_state import choose_node_kernel
from moejax.training.network_transform import project_samples

#: Frames in a window, and those at each end of it that only give context. Paths merge within a fraction of that.
WINDOW_SIZE, WINDOW_MARGIN = 512, 64
WINDOWS_PER_CHUNK = 64
#: Subtracted from the log emission of a state that a frame's label excludes.
LABEL_PENALTY = 100.0
#: Posteriors are calibrated at this fraction of the acoustic scale that gives the best path.
POSTERIOR_SCALE = 0.6
#: The largest product of an utterance's frames and phones that can be aligned: about three minutes of speech.
MAX_ALIGNMENT_CELLS = 40_000_000

type Output = Literal["states", "posteriors", "emissions"]


class Constraints(NamedTuple):
    """Each frame's label, or -1 where none is known, and the label of each state, or -1 for one that is absent."""

    frame_labels: np.ndarray
    state_labels: np.ndarray


def _decode_window(
    output: Output, kernel: WhitenedKernel, decoder: Decoder, state_labels: jax.Array, scale: jax.Array, window: tuple
) -> jax.Array:
    (z, labels, length, adaptation), model = window, decoder.acoustic_model
    z = adaptation.feature_transform[None, :, 0] + z @ adaptation.feature_transform[:, 1:].T
    model = model._replace(gaussians=model.gaussians._replace(means=adaptation.means))
    emissions = scale * compute_log_emissions(create_classifier(len(state_labels)), kernel, model, z, length)
    is_allowed = (state_labels[None] >= 0) & ((labels[:, None] < 0) | (labels[:, None] == state_labels[None]))
    emissions -= LABEL_PENALTY * ~is_allowed
    if output == "states":
        return hmm.viterbi(decoder.hmm, emissions, length).states
    if output == "posteriors":
        probabilities = hmm.forward_backward(decoder.hmm, POSTERIOR_SCALE * emissions, length).probabilities
        return probabilities.reshape(len(z), -1, STATES_PER_UNIT).sum(2)
    return emissions


def _list_windows(is_first: np.ndarray) -> np.ndarray:
    """Return each window's first frame and end, and those of the part that is kept, `(n_windows, 4)`."""
    windows, starts = [], np.flatnonzero(is_first)
    for start, stop in zip(starts.tolist(), [*starts[1:].tolist(), len(is_first)], strict=True):
        kept_start = start
        while kept_start < stop:
            window_start = max(start, kept_start - WINDOW_MARGIN)
            window_stop = min(stop, window_start + WINDOW_SIZE)
            kept_stop = stop if window_stop == stop else window_stop - WINDOW_MARGIN
            windows.append((window_start, window_stop, kept_start, kept_stop))
            kept_start = kept_stop
    return np.array(windows)


def decode_frames(
    output: Output,
    decoder: Decoder,
    utterances: Utterances,
    adaptations: Sequence[DecoderAdaptation],
    acoustic_scale: float = 1.0,
    constraints: Constraints | None = None,
) -> np.ndarray:
    """Return each frame's state on the best path, its posterior of each unit, or its log emission of each state."""
    gaussians, n_frames = decoder.acoustic_model.gaussians, len(utterances.x)
    frame_labels, state_labels = constraints or (np.full(n_frames, -1, np.int32), np.zeros(len(gaussians.weights)))
    speakers = tree_stack([adaptation._replace(statistics=None) for adaptation in adaptations])
    z, windows, parts = project_samples(decoder.transform, utterances.x), _list_windows(utterances.is_first), []
    for chunk in iterate_chunks(len(windows), WINDOWS_PER_CHUNK):
        start, stop, kept_start, kept_stop = windows[chunk].T
        frames = start[:, None] + np.arange(WINDOW_SIZE)
        clipped = np.minimum(frames, stop[:, None] - 1)
        inputs = z[clipped], frame_labels[clipped], stop - start, tree_take(speakers, utterances.speaker_index[start])
        shared, static = (decoder, state_labels, acoustic_scale), (output, choose_node_kernel(gaussians))
        results = map_runs(_decode_window, shared, (inputs,), z.dtype, static, fast_compile=False)
        parts.append(results[(frames >= kept_start[:, None]) & (frames < kept_stop[:, None])])
    return np.concatenate(parts)


def _align_states(model: hmm.HMM, emissions: jax.Array, states: jax.Array, length: jax.Array) -> jax.Array:
    return jnp.floor_divide(hmm.align(model, emissions, states, length).states, STATES_PER_UNIT)


def check_alignment_size(n_frames: int, n_units: int, name: str) -> None:
    if not 0 < STATES_PER_UNIT * n_units <= n_frames:
        raise ValueError(
            f"{name} has {n_units:,} phones in {n_frames:,} frames; it needs at least one phone, and "
            f"{STATES_PER_UNIT} frames for each."
        )
    if n_frames * n_units > MAX_ALIGNMENT_CELLS:
        raise ValueError(
            f"{name} has {n_frames:,} frames and {n_units:,} phones, whose product is over the limit of "
            f"{MAX_ALIGNMENT_CELLS:,}. Cut the recording into parts of up to three minutes."
        )


def align_units(decoder: Decoder, emissions: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return each frame's index into the known `units` of one utterance."""
    states = (STATES_PER_UNIT * units[:, None] + np.arange(STATES_PER_UNIT)).ravel().astype(np.int32)
    padded_states = np.pad(states, (0, -len(states) % (WINDOW_SIZE // 2)), constant_values=-1)
    padded_emissions = np.pad(emissions, [(0, -len(emissions) % WINDOW_SIZE), (0, 0)])
    inputs = padded_emissions[None], padded_states[None], np.array([len(emissions)])
    return map_runs(_align_states, (decoder.hmm,), inputs, emissions.dtype)[0, : len(emissions)]
