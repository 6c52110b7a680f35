"""The acoustic front end: 25 ms frames every 10 ms, at 16 kHz."""

from collections.abc import Sequence
from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

from moejax.execution.mapping import map_samples
from moejax.speech.audio import SAMPLE_RATE

WINDOW, HOP, FFT_SIZE = 400, 160, 512
FRAME_SECONDS = HOP / SAMPLE_RATE
BANDS = {"total": (0, 8000), "sonorant": (60, 5000), "low": (60, 400), "high": (650, 3000)}
PAPER_FEATURES = (*(f"cepstrum{i}" for i in range(1, 11)), "crossings", *BANDS, "ratio")
N_MEL_CEPSTRA, N_MEL_BANDS = 16, 32
#: The offsets of the frames that the paper's front end adds to each one.
CONTEXT_OFFSETS = (-5, -2, 2, 5)
#: The wide front end describes each feature's trajectory by triangular basis functions with these peaks, in frames.
TRAJECTORY_KNOTS = (-10, -4, -1.5, 0, 1.5, 4, 10)
FRONT_ENDS = ("wide", "paper")
#: About the power that rounding to 16 bits leaves in a bin. It keeps the log of digital silence finite.
POWER_FLOOR = 1e-9
#: A recording is silent if its log energy varies by less than the first value (6.5 dB) and stays under the second
#: (-40 dB of full scale). Speech would be louder than it by the third (43 dB).
MAX_SILENT_RANGE, MAX_SILENT_LEVEL, SPEECH_TO_SILENCE_RATIO = 1.5, 1.4, 10.0


@cache
def get_filter_matrices() -> tuple[np.ndarray, ...]:
    """Return the maps from power to bands, from log power to cepstra, and from log mel bands to mel cepstra."""
    bins = np.arange(FFT_SIZE // 2 + 1)
    hertz = bins * SAMPLE_RATE / FFT_SIZE
    bands = [(hertz >= low) & (hertz <= high) for low, high in BANDS.values()]
    mel = np.log1p(hertz / 700)
    peaks, width = np.linspace(np.log1p(60 / 700), mel[-1], N_MEL_BANDS + 2, retstep=True)
    triangles = np.maximum(0, 1 - np.abs(mel - peaks[1:-1, None]) / width)
    # The real cepstrum is the inverse FFT of the log magnitude, whose inner bins each occur twice.
    cepstra = (
        np.cos(2 * np.pi * np.outer(np.arange(1, 11), bins) / FFT_SIZE) * np.where(bins % bins[-1], 1, 0.5) / FFT_SIZE
    )
    cosines = (
        np.cos(np.pi * np.outer(np.arange(N_MEL_CEPSTRA), np.arange(N_MEL_BANDS) + 0.5) / N_MEL_BANDS) / N_MEL_BANDS
    )
    return tuple(np.asarray(matrix, np.float32) for matrix in (np.vstack([bands, triangles]), cepstra, cosines))


def compute_frame_features(front_end: str, window: Array, frames: Array) -> Array:
    """Map `(n_frames, 400)` samples to the paper's 16 features or, for `"wide"`, mel cepstra and five of those."""
    filters, cepstra, cosines = get_filter_matrices()
    spectrum = jnp.fft.rfft(frames * window[None], FFT_SIZE)
    power = spectrum.real**2 + spectrum.imag**2 + POWER_FLOOR
    changes_sign = (frames[:, 1:] < 0) != (frames[:, :-1] < 0)
    crossings = changes_sign.astype(power.dtype) @ jnp.ones((WINDOW - 1, 1), power.dtype)
    if front_end == "wide":
        energies, mel = jnp.split(jnp.log(power @ filters.T), [len(BANDS)], 1)
        return jnp.hstack([mel @ cosines.T, crossings, energies])
    energies = jnp.log(power @ filters[: len(BANDS)].T)
    return jnp.hstack([jnp.log(power) @ cepstra.T, crossings, energies, energies[:, 2:3] - energies[:, 3:]])


def count_frames(n_samples: int) -> int:
    return -(-n_samples // HOP)


def compute_static_features(signals: Sequence[np.ndarray], front_end: str = "paper") -> list[np.ndarray]:
    """Return each signal's `(n_frames, n_features)`. Frame `i` is centered on `(i + 0.5) * 10` ms.

    The signals are concatenated with silence between them, so that their lengths never reach the compiler.
    """
    counts = np.array([count_frames(len(signal)) for signal in signals])
    first_frames = np.r_[0, np.cumsum(counts + 1)]
    concatenated = np.zeros(first_frames[-1] * HOP + WINDOW, np.float32)
    for signal, start in zip(signals, first_frames * HOP + (WINDOW - HOP) // 2, strict=False):
        concatenated[start : start + len(signal)] = signal
    frames = sliding_window_view(concatenated, WINDOW)[::HOP]
    features = map_samples(compute_frame_features, (front_end,), np.hamming(WINDOW), frames, FFT_SIZE, np.float32)
    return [features[first : first + count] for first, count in zip(first_frames, counts, strict=False)]


def _get_energy_range(static: np.ndarray, front_end: str) -> np.ndarray:
    """Return the log energy of an utterance's quiet frames and of its loud ones."""
    return np.quantile(static[:, PAPER_FEATURES.index("total") if front_end == "paper" else -len(BANDS)], [0.05, 0.95])


def is_silent(static: np.ndarray, front_end: str) -> bool:
    """Return whether an utterance holds only digital silence or faint steady noise."""
    quiet, loud = _get_energy_range(static, front_end)
    return bool(loud - quiet < MAX_SILENT_RANGE and loud < MAX_SILENT_LEVEL)


@cache
def _get_trajectory_basis() -> np.ndarray:
    """Return triangles that tile the context window, narrow at its center and wide at its edges."""
    offsets = np.arange(TRAJECTORY_KNOTS[0], TRAJECTORY_KNOTS[-1] + 1)
    basis = np.array([np.interp(offsets, TRAJECTORY_KNOTS, peak) for peak in np.eye(len(TRAJECTORY_KNOTS))])
    return (basis / basis.sum(1, keepdims=True)).astype(np.float32)


def add_context(static: np.ndarray, front_end: str) -> np.ndarray:
    """Return one utterance's features with their neighbors'. Its first and last frames are repeated beyond its ends."""
    if front_end == "paper":
        neighbors = np.clip(np.arange(len(static))[:, None] + (0, *CONTEXT_OFFSETS), 0, len(static) - 1)
        return static[neighbors].reshape(len(static), -1)
    # Relative to the loud frames, the recording level cancels. The first cepstrum is a level too.
    level = np.zeros(static.shape[1], np.float32)
    level[[0, -4, -3, -2, -1]] = _get_energy_range(static, front_end)[1] + SPEECH_TO_SILENCE_RATIO * is_silent(
        static, front_end
    )
    radius = int(TRAJECTORY_KNOTS[-1])
    trajectories = sliding_window_view(np.pad(static - level, ((radius, radius), (0, 0)), "edge"), 2 * radius + 1, 0)
    return (_get_trajectory_basis() @ trajectories.mT).reshape(len(static), -1)


def get_feature_names(front_end: str) -> list[str]:
    """Return the names of the columns of `add_context`."""
    if front_end == "paper":
        return [*PAPER_FEATURES, *(f"{name}@{offset:+d}" for offset in CONTEXT_OFFSETS for name in PAPER_FEATURES)]
    static_names, radius = (*(f"mel{i}" for i in range(N_MEL_CEPSTRA)), "crossings", *BANDS), len(TRAJECTORY_KNOTS) // 2
    return [f"{name}@{knot:+d}" for knot in range(-radius, radius + 1) for name in static_names]
