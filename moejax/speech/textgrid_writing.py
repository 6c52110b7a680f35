"""Writing TextGrids, in Praat's long text format."""

from collections.abc import Sequence
from itertools import count, pairwise
from pathlib import Path

import numpy as np

from moejax.data.files import write_atomically
from moejax.speech.textgrid import Tier


def create_tier(name: str, labels: np.ndarray, is_first: np.ndarray, frame_seconds: float, duration: float) -> Tier:
    """Return a tier with an interval from each frame that `is_first` marks to the next."""
    starts = np.flatnonzero(is_first)
    times = pairwise(np.r_[(starts * frame_seconds).round(6), duration].tolist())
    return Tier(
        name, True, [(*span, str(label)) for span, label in zip(times, labels[starts], strict=True)], 0, duration
    )


def append_tier(tiers: Sequence[Tier], tier: Tier) -> list[Tier]:
    """Return `tiers` and then `tier`, with a number after its name if that is taken."""
    names = {existing.name for existing in tiers}
    candidates = (tier.name if number == 1 else f"{tier.name} {number}" for number in count(1))
    return [*tiers, tier._replace(name=next(name for name in candidates if name not in names))]


def _quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _format_tier(tier: Tier) -> list[str]:
    class_name, items = ("IntervalTier", "intervals") if tier.has_intervals else ("TextTier", "points")
    lines = [f'class = "{class_name}"', f"name = {_quote(tier.name)}", f"xmin = {tier.start}", f"xmax = {tier.end}"]
    lines.append(f"{items}: size = {len(tier.items)}")
    for number, (start, end, text) in enumerate(tier.items, 1):
        if tier.has_intervals:
            fields = [f"xmin = {start}", f"xmax = {end}", f"text = {_quote(text)}"]
        else:
            fields = [f"number = {start}", f"mark = {_quote(text)}"]
        lines += [f"{items} [{number}]:", *(f"    {field}" for field in fields)]
    return lines


def write_textgrid(path: str | Path, tiers: Sequence[Tier]) -> None:
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', ""]
    lines += [f"xmin = {min(tier.start for tier in tiers)}", f"xmax = {max(tier.end for tier in tiers)}"]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for number, tier in enumerate(tiers, 1):
        lines += [f"    item [{number}]:", *(" " * 8 + line for line in _format_tier(tier))]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("\n".join([*lines, ""]), "utf-8")
