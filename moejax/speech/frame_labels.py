"""Each frame's phone. An empty interval is silence only where nobody speaks."""

import numpy as np
import pandas as pd

from moejax.speech.alignments import (
    SILENCE,
    Alignment,
    create_alignment,
    find_speaker_tiers,
    read_timed_labels,
    select_phone_tier,
)
from moejax.speech.audio import SAMPLE_RATE
from moejax.speech.corpus import Utterance
from moejax.speech.features import FRAME_SECONDS, HOP, count_frames
from moejax.speech.phones import is_vowel
from moejax.speech.textgrid import read_textgrid

#: By how many seconds an alignment may outlast its recording before the two are considered not to match.
MAX_OVERRUN_SECONDS = 0.1
#: A frame is audible speech if its power is above this fraction of the median labelled frame's: -12 dB. Where only
#: some phones are marked, a weak consonant must not pass for silence, and the second fraction applies: -30 dB.
SPEECH_POWER_RATIO, WEAK_SPEECH_POWER_RATIO = 0.06, 0.001


def _check_duration(utterance: Utterance, alignment: Alignment, seconds: float) -> None:
    if not seconds / 10 < alignment.ends[-1] <= seconds + MAX_OVERRUN_SECONDS:
        raise ValueError(
            f"{utterance.labels} ends at {alignment.ends[-1]:.2f} s, but {utterance.audio} lasts {seconds:.2f} s."
        )


def _is_speech(phones: np.ndarray) -> np.ndarray:
    return pd.notna(phones) & ~pd.Series(phones).str.lower().isin(["", SILENCE, "sp", "{sp}"]).to_numpy()


def _find_other_speakers_frames(phones: np.ndarray, others: list[np.ndarray], shares_channel: bool) -> np.ndarray:
    """Return the frames of other speakers: their turns and, on a shared channel, overlaps and their pauses."""
    is_own, is_other = _is_speech(phones), np.any([_is_speech(labels) for labels in others], 0)
    if not shares_channel:
        return is_other & ~is_own
    # A pause belongs to whoever spoke last, so that no frame occurs under two speakers.
    is_last_speaker = pd.Series(np.where(is_other, 0, np.where(is_own, 1, np.nan))).ffill().bfill()
    return is_last_speaker.to_numpy() != 1


def _find_unlabelled_speech(phones: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return the frames of the empty intervals that hold speech."""
    is_blank, is_speech = phones == "", _is_speech(phones)
    if not is_blank.any() or not is_speech.any():
        return np.zeros(len(phones), bool)
    power = np.pad(signal, (0, len(phones) * HOP - len(signal))).reshape(-1, HOP).var(1)
    relative_power = power / max(np.median(power[is_speech]), 1e-20)
    is_partial = (
        all(map(is_vowel, set(phones[is_speech])))
        or (is_blank & (relative_power > SPEECH_POWER_RATIO)).sum() > 0.2 * is_speech.sum()
    )
    is_audible = relative_power > (WEAK_SPEECH_POWER_RATIO if is_partial else SPEECH_POWER_RATIO)
    # The frames at an interval's edges hold the ends of its neighbors.
    is_interior = is_blank & np.r_[True, is_blank[:-1]] & np.r_[is_blank[1:], True]
    interval = np.cumsum(np.r_[True, is_blank[1:] != is_blank[:-1]])
    audible_count = np.bincount(interval, is_audible & is_interior)[interval]
    return is_blank & (audible_count >= (2 if is_partial else 10))


def label_frames(utterance: Utterance, signal: np.ndarray, sample_rate: int, tier_name: str | None) -> np.ndarray:
    """Return each frame's phone, or `None` for a frame that is left out."""
    path, times = utterance.labels, (np.arange(count_frames(len(signal))) + 0.5) * FRAME_SECONDS
    assert path is not None
    other_phones = []
    if path.suffix.lower() == ".textgrid":
        tiers = read_textgrid(path)
        tier = select_phone_tier(path, tiers, utterance.tier or tier_name)
        alignment, speaker_tiers = create_alignment(path, tier.items), find_speaker_tiers(tiers)
        if tier in speaker_tiers:
            other_phones = [
                create_alignment(path, other.items).at(times)
                for other in speaker_tiers
                if other is not tier and other.items
            ]
    else:
        alignment = read_timed_labels(path, sample_rate, utterance.audio)
    _check_duration(utterance, alignment, len(signal) / SAMPLE_RATE)
    phones = alignment.at(times)
    if other_phones:
        phones[_find_other_speakers_frames(phones, other_phones, shares_channel=utterance.channel is None)] = None
    phones[_find_unlabelled_speech(phones, signal)] = None
    return np.where(phones == "", SILENCE, phones)
