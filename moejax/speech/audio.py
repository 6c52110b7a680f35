"""Reading recordings."""

from math import gcd
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
lazy import scipy.signal

SAMPLE_RATE = 16_000
#: In order of preference, where one recording has several files.
AUDIO_SUFFIXES = (
    ".wav",
    ".flac",
    ".sph",
    ".aiff",
    ".aif",
    ".aifc",
    ".au",
    ".snd",
    ".caf",
    ".w64",
    ".rf64",
    ".nist",
    ".ogg",
    ".oga",
    ".opus",
    ".mp3",
)


def read_audio_info(path: Path) -> Any:
    """Return soundfile's description of the file, with its `duration`, `samplerate` and `channels`."""
    try:
        return soundfile.info(path)
    except soundfile.SoundFileError as error:
        raise ValueError(f"{path} cannot be read as audio: {error}") from error


def read_audio(path: Path, channel: int | None = None) -> tuple[np.ndarray, int]:
    """Return one channel, or by default their mean, at 16 kHz, and the file's own sample rate."""
    try:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise ValueError(f"{path} cannot be read as audio: {error}") from error
    samples = samples.mean(1) if channel is None and samples.shape[1] > 1 else samples[:, channel or 0]
    if len(samples) == 0 or not np.isfinite(samples.sum()):
        raise ValueError(f"{path} is empty, or holds samples that are not numbers.")
    if rate != SAMPLE_RATE:
        divisor = gcd(SAMPLE_RATE, rate)
        samples = scipy.signal.resample_poly(samples, SAMPLE_RATE // divisor, rate // divisor)
    return samples, rate
