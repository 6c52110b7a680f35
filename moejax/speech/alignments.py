"""Which phone is spoken when, from any kind of label file."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moejax.speech import htk
from moejax.speech.textgrid import Interval, Tier, read_textgrid

SILENCE = "sil"
#: The Montreal Forced Aligner and FAVE call a speaker's tier `Name - phones`.
_PHONE_TIER = re.compile(r"(?:(?P<speaker>.+?)(?: - |[-_:]))?(?:phones?|phonemes?|segments?|mau)", re.IGNORECASE)


class Alignment(NamedTuple):
    """Intervals in order, in seconds."""

    starts: np.ndarray
    ends: np.ndarray
    labels: np.ndarray

    def at(self, times: np.ndarray) -> np.ndarray:
        """Return the label at each time, or `None` outside every interval."""
        index = np.searchsorted(self.starts, times, "right") - 1
        return np.where((index >= 0) & (times < self.ends[index]), self.labels[index], np.array(None))


def create_alignment(path: Path, intervals: list[Interval]) -> Alignment:
    """Sort and check intervals. An empty label stays empty."""
    if not intervals:
        raise ValueError(f"{path} has no intervals.")
    starts, ends, labels = zip(*sorted(intervals), strict=True)
    alignment = Alignment(np.array(starts), np.array(ends), np.array([label.strip() for label in labels], object))
    is_invalid = (alignment.ends < alignment.starts) | np.r_[False, alignment.starts[1:] < alignment.ends[:-1] - 0.005]
    if is_invalid.any():
        raise ValueError(
            f"{path}: the interval at {starts[is_invalid.argmax()]:.3f} s runs backwards or overlaps another."
        )
    return alignment


def get_tier_speaker(name: str) -> str | None:
    """Return the speaker in a tier name such as `Ann - phones`."""
    return match["speaker"] if (match := _PHONE_TIER.fullmatch(name.strip())) else None


def find_speaker_tiers(tiers: list[Tier]) -> list[Tier]:
    """Return the phone tiers whose names give a speaker, in the order of the file."""
    return [tier for tier in tiers if tier.has_intervals and get_tier_speaker(tier.name)]


def select_phone_tier(path: Path, tiers: list[Tier], name: str | None) -> Tier:
    """Return the interval tier called `name`; by default the one whose name says phones, or the only one."""
    tiers = [tier for tier in tiers if tier.has_intervals]
    if name is None:
        matches = [tier for tier in tiers if _PHONE_TIER.fullmatch(tier.name.strip())] or tiers
    else:
        exact = [tier for tier in tiers if tier.name == name]
        matches = exact or [tier for tier in tiers if tier.name.strip().casefold() == name.strip().casefold()]
    if len(matches) == 1:
        return matches[0]
    if len(Counter(tier.name for tier in matches)) == 1:
        raise ValueError(f"{path} has {len(matches)} tiers called {matches[0].name!r}. Rename all but one.")
    names = [tier.name for tier in tiers][:20]
    raise ValueError(f"{path} has the interval tiers {names}. Say which one holds the phones: pass tier=.")


def read_timed_labels(path: Path, sample_rate: int, recording: Path | None) -> Alignment:
    """Read any kind of label file but a TextGrid."""
    match path.suffix.lower():
        case ".mlf":
            return create_alignment(path, htk.read_master_label_entry(path, recording))
        case ".phn":
            return create_alignment(path, htk.read_label_file(path, sample_rate, is_htk=False))
        case _:
            return create_alignment(path, htk.read_label_file(path, htk.HTK_TICKS_PER_SECOND, is_htk=True))


def read_alignment(
    path: str | Path, sample_rate: int = 16_000, tier: str | None = None, *, recording: str | Path | None = None
) -> Alignment:
    """Read a TextGrid, a TIMIT `.phn` file, an HTK `.lab` file or an entry of a master label file.

    Args:
        path: The file, of at most 512 MB.
        sample_rate: That of the recording, in whose samples a `.phn` file counts.
        tier: The TextGrid tier of the phones, if its name does not say so.
        recording: The recording whose entry of an `.mlf` file is read.

    Returns:
        The intervals in seconds. An empty label becomes `sil`.
    """
    path = Path(path)
    if path.suffix.lower() == ".textgrid":
        alignment = create_alignment(path, select_phone_tier(path, read_textgrid(path), tier).items)
    else:
        alignment = read_timed_labels(path, sample_rate, None if recording is None else Path(recording))
    return alignment._replace(labels=np.where(alignment.labels == "", SILENCE, alignment.labels))
