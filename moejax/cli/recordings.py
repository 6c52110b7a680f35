"""What the commands write for recordings: TextGrids, and a row for each labelled interval."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from moejax.cli.console import print_message
from moejax.cli.sources import Source
from moejax.speech.alignments import create_alignment, read_timed_labels, select_phone_tier
from moejax.speech.audio import read_audio_info
from moejax.speech.corpus_files import PREDICTED_SUFFIX, find_recordings
from moejax.speech.features import FRAME_SECONDS
from moejax.speech.textgrid import read_textgrid
from moejax.speech.textgrid_writing import append_tier, create_tier, write_textgrid

#: Names of the class of silence, in order of preference.
SILENCE_LABELS = ("silence", "sil", "h#", "pau", "sp")


def _get_textgrid_path(source: Source, audio: Path, output: Path | None) -> Path:
    """Return a path beside the CSV for a single recording, or in a directory that mirrors the corpus."""
    if source.path.is_dir():
        path = (output.with_suffix("") if output else Path("predicted")) / os.path.relpath(audio, source.path)
        return path.with_name(f"{audio.stem}{PREDICTED_SUFFIX}.TextGrid")
    if output and output.suffix.lower() == ".textgrid":
        return output
    return (output or Path(audio.name)).with_suffix(f"{PREDICTED_SUFFIX}.TextGrid")


def write_textgrids(source: Source, name: str, labels: pd.Series, segments: pd.Series, output: Path | None) -> None:
    """Add the tier `name` to a copy of each recording's TextGrid. An interval begins where `segments` changes."""
    existing = {each.audio: each.textgrid for each in find_recordings(Path(os.path.abspath(source.path)), False)}
    grids = {}
    for index, frames in source.table.groupby("utterance").indices.items():
        audio, segment = source.utterances[index].audio, segments.iloc[frames].to_numpy()
        duration = max(read_audio_info(audio).duration, (len(frames) - 0.99) * FRAME_SECONDS)
        is_first = np.r_[True, segment[1:] != segment[:-1]]
        tier = create_tier(name, labels.iloc[frames].to_numpy(), is_first, FRAME_SECONDS, duration)
        tiers = read_textgrid(textgrid) if (textgrid := existing[audio]) else []
        grids[_get_textgrid_path(source, audio, output)] = append_tier(tiers, tier)
    for path, tiers in grids.items():
        write_textgrid(path, tiers)
    directory = output.with_suffix("") if output else "predicted"
    print_message(f"TextGrids are in {directory}." if source.path.is_dir() else f"The TextGrid is {path}.", stderr=True)


def average_over_intervals(
    source: Source, probabilities: pd.DataFrame, tier_name: str | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row that describes each labelled interval, and its frames' mean probabilities.

    An interval whose frames were all left out, because another speaker overlaps it, has NaN.
    """
    descriptions, means, frame_indices = [], [], source.table.groupby("utterance").indices
    for index, utterance in enumerate(source.utterances):
        path = Path(str(utterance.labels))
        if path.suffix.lower() == ".textgrid":
            tier = select_phone_tier(path, read_textgrid(path), utterance.tier or tier_name)
            alignment = create_alignment(path, tier.items)
        else:
            alignment = read_timed_labels(path, read_audio_info(utterance.audio).samplerate, utterance.audio)
        starts, ends, labels = (values[alignment.labels != ""] for values in alignment)
        frames = frame_indices.get(index, [])
        # An interval shorter than a frame takes the frame that holds its center.
        centers, half_widths = (starts + ends) / 2, np.maximum(ends - starts, FRAME_SECONDS) / 2
        first, stop = np.searchsorted(source.table.time.iloc[frames], [centers - half_widths, centers + half_widths])
        totals = np.pad(probabilities.iloc[frames].to_numpy(float), [(1, 0), (0, 0)]).cumsum(0)
        means.append((totals[stop] - totals[first]) / np.where(stop > first, stop - first, np.nan)[:, None])
        identity = {"speaker": utterance.speaker, "recording": utterance.audio.name}
        descriptions.append(pd.DataFrame(identity | {"start": starts, "end": ends, "label": labels}))
    return pd.concat(descriptions, ignore_index=True), pd.DataFrame(
        np.concatenate(means), columns=probabilities.columns
    )
