"""An index of a corpus: who speaks in each recording."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from moejax.speech.alignments import find_speaker_tiers, get_tier_speaker, select_phone_tier
from moejax.speech.audio import read_audio_info
from moejax.speech.corpus_files import Recording, find_recordings
from moejax.speech.textgrid import read_textgrid

_TIMIT_DIRECTORY = re.compile(r"(?:^|/)(dr[1-8])[-/]([fm])[a-z]{3}\d$")
_PARTITION = re.compile(r"(train|test|dev|valid|validation|eval)([-_](clean|other)\S*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Utterance:
    """One speaker's part of a recording.

    Attributes:
        speaker: The speaker's name.
        name: The recording's name, in lower case.
        audio: The recording.
        labels: Its label file, if it is used.
        dialect: Known for TIMIT only.
        sex: `"f"` or `"m"`; known for TIMIT only.
        tier: The speaker's phone tier, in a TextGrid with several speakers.
        channel: The speaker's channel, from 0; `None` is the mean of all.
    """

    speaker: str
    name: str
    audio: Path
    labels: Path | None
    dialect: str = ""
    sex: str = ""
    tier: str | None = None
    channel: int | None = None


def _name_from_directories(recording: Recording, root: Path, shared_depth: int) -> tuple[str, str, str]:
    """Return the speaker, dialect and sex that a recording's directories stand for."""
    if timit := _TIMIT_DIRECTORY.search(recording.audio.parent.as_posix().lower()):
        return timit[0].strip("/").replace("/", "-"), timit[1], timit[2]
    names = [(root.parent if root.is_file() else root).name, *recording.directories]
    partitions = [depth for depth, name in enumerate(names) if _PARTITION.fullmatch(name)]
    # Directories below a speaker's are sessions. Taking them for speakers would leak one across a split.
    if not partitions:
        return names[min(shared_depth + 1, len(names) - 1)], "", ""
    if partitions[0] > shared_depth + 1 or partitions[-1] == len(names) - 1:
        return next((name for name in names[: partitions[0]][::-1]), names[0]), "", ""  # As in ann/train.
    return names[partitions[-1] + 1], "", ""


def _name_from_pattern(recording: Recording, pattern: str | int) -> str:
    stem = recording.audio.stem
    if isinstance(pattern, int) or pattern.isdigit():
        return stem[: int(pattern)]
    try:
        match = re.search(pattern, stem)
    except re.error as error:
        raise ValueError(f"speaker_pattern={pattern!r} is not a regular expression: {error}.") from error
    if match is None or not match[match.lastindex or 0]:
        raise ValueError(f"The name of {recording.audio} does not match speaker_pattern={pattern!r}.")
    return match[match.lastindex or 0]


def _check_single_speaker(root: Path, utterances: list[Utterance]) -> None:
    """Raise if the file names of a directory that is taken for one speaker suggest several."""
    prefixes = [re.match(r"(.+?)[-_].", utterance.name) for utterance in utterances]
    distinct = sorted({prefix[1] for prefix in prefixes if prefix})
    if all(prefixes) and len(distinct) > 1:
        raise ValueError(
            f"{root} has no directory for each speaker, and its file names start with {distinct[:5]}. If those are "
            "speakers, pass speaker_pattern='^[^-_]+'; if all is one speaker's, pass speaker_name=."
        )


def _split_by_tier(
    utterance: Utterance, label_path: Path, tier_name: str | None, names_speakers: bool
) -> list[Utterance]:
    """Return an utterance for each speaker of a TextGrid that has several phone tiers.

    In a stereo file, the first half of the speakers have the first channel, as for the Montreal Forced Aligner.
    """
    tiers = read_textgrid(label_path)
    speaker_tiers = find_speaker_tiers(tiers)
    if len(speaker_tiers) < (1 if names_speakers else 2):
        return [utterance]
    selected = select_phone_tier(label_path, tiers, tier_name) if tier_name else None
    if selected is not None and selected not in speaker_tiers:
        return [utterance]
    n_channels, parts = read_audio_info(utterance.audio).channels, []
    for position, tier in enumerate(speaker_tiers):
        has_own_channel = 1 < n_channels <= len(speaker_tiers) and len(speaker_tiers) % n_channels == 0
        channel = position * n_channels // len(speaker_tiers) if has_own_channel else None
        if (selected is None or tier is selected) and any(label.strip() for *_, label in tier.items):
            parts.append(replace(utterance, speaker=str(get_tier_speaker(tier.name)), tier=tier.name, channel=channel))
    return parts


def index_corpus(
    path: str | Path,
    labelled: bool = True,
    *,
    tier: str | None = None,
    speaker_pattern: str | int | None = None,
    speaker_name: str | None = None,
) -> list[Utterance]:
    """List who speaks in the recordings under a directory, or in one recording.

    A TextGrid with tiers such as `Ann - phones` and `Bob - phones` names its speakers. Otherwise each first-level
    directory is a speaker; TIMIT's and LibriSpeech's layouts are recognized.

    Args:
        path: The directory or the recording.
        labelled: Whether every recording must have an alignment, which is then used.
        tier: Keep only the speaker of this tier.
        speaker_pattern: The speaker is part of the file name: the first so many characters, or what a regular
            expression (or its group) matches.
        speaker_name: All the recordings are this speaker's.

    Returns:
        The utterances, sorted by speaker and name.
    """
    root = Path(os.path.abspath(path))
    if not root.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    recordings = find_recordings(root, labelled)
    shared_depth = len(Path(os.path.commonpath([Path(*recording.directories) for recording in recordings])).parts)
    is_flat = len({recording.directories for recording in recordings}) == 1
    utterances = []
    for recording in recordings:
        speaker, dialect, sex = _name_from_directories(recording, root, shared_depth)
        speaker = speaker if speaker_pattern is None else _name_from_pattern(recording, speaker_pattern)
        parts = [
            Utterance(speaker, recording.name, recording.audio, recording.labels if labelled else None, dialect, sex)
        ]
        if labelled and recording.labels and recording.labels.suffix.lower() == ".textgrid":
            parts = _split_by_tier(
                parts[0],
                recording.labels,
                tier,
                names_speakers=is_flat and len(recordings) > 1 and speaker_pattern is None,
            )
        if speaker_name is not None and len(parts) > 1:
            raise ValueError(f"{recording.labels} has several speakers, so speaker_name= also needs tier=.")
        utterances += [replace(part, speaker=speaker_name or part.speaker) for part in parts]
    if (
        is_flat
        and speaker_pattern is None
        and speaker_name is None
        and not any(u.tier or u.dialect for u in utterances)
    ):
        _check_single_speaker(root, utterances)
    if not utterances:
        raise ValueError(f"{path} has no labelled speech.")
    return sorted(utterances, key=lambda utterance: (utterance.speaker, utterance.name, utterance.audio))
