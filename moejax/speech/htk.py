"""HTK label files and master label files, after the HTK Book's chapter on transcriptions, and TIMIT's `.phn` files.

A line is `start end name [score] {auxname [auxscore]}`. `///` separates alternatives, of which the first is read.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from moejax.data.text import MAX_LABEL_BYTES, decode_text, read_text, shorten
from moejax.speech.textgrid import Interval

HTK_TICKS_PER_SECOND = 1e7
_FIELD = re.compile(r""""((?:\\.|[^"\\])+)"(?!\S)|'((?:\\.|[^'\\])+)'(?!\S)|(\S+)""")
_TIME = re.compile(r"\d+\.?\d*([eE][-+]?\d+)?")
_SCORE = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")
_STATE = re.compile(r"s\d+")

type NumberedLine = tuple[int, str]


def _unescape(field: str, path: Path) -> str:
    """Resolve backslash escapes. HTK writes each byte outside ASCII as three octal digits."""
    if "\\" not in field:
        return field

    def resolve(match: re.Match) -> bytes:
        return bytes([int(match[1], 8)]) if match[1] else match[2]

    # A backslash before anything else is part of the label, as in X-SAMPA's r\.
    return decode_text(re.sub(rb"""\\(?:([0-3][0-7]{2})|(["'\\ ]))""", resolve, field.encode()), path)


def _strip_context(name: str) -> str:
    """Return the center phone of `left-center+right`, of a biphone, or of a full-context label."""
    if name.lower() == "ax-h":
        return name  # The one TIMIT phone with a hyphen.
    match = re.match(r"(?:[^-+]+-(?=[^-+]))?(ax-h|[^-+]+)(?:\+.|$)", name)
    return match[1] if match else name


def parse_label_lines(
    path: Path, lines: Iterable[NumberedLine], ticks_per_second: float, is_htk: bool
) -> list[Interval]:
    """Return the intervals in seconds. The states of a model are joined into one interval."""
    intervals: list[Interval] = []
    model_name = None
    for line_number, line in lines:
        if line.strip() == "///":
            break
        if not line.strip():
            continue
        fields = [match[match.lastindex or 0] for match in _FIELD.finditer(line)] if is_htk else line.split()
        if len(fields) < 3 or not all(map(_TIME.fullmatch, fields[:2])):
            raise ValueError(
                f"{path}, line {line_number}: {shorten(line)} is not 'start end label'; is it a transcript?"
            )
        start, end, name = float(fields[0]), float(fields[1]), fields[2]
        if is_htk:
            auxiliary = next((field for field in fields[3:] if not _SCORE.fullmatch(field)), None)
            is_state = bool(_STATE.fullmatch(name) or re.search(r"\[\d+\]$", name)) and bool(auxiliary or model_name)
            if is_state and auxiliary is None:
                intervals[-1] = (intervals[-1][0], end, intervals[-1][2])
                continue
            model_name = auxiliary if is_state else None
            name = _strip_context(_unescape(model_name or name, path))
        intervals.append((start, end, name))
    # Ticks are whole, so a fraction means that the times are in seconds.
    unit = ticks_per_second if all(end.is_integer() for _, end, _ in intervals) else 1
    return [(start / unit, end / unit, name) for start, end, name in intervals]


def read_label_file(path: Path, ticks_per_second: float, is_htk: bool) -> list[Interval]:
    return parse_label_lines(path, enumerate(read_text(path, MAX_LABEL_BYTES).split("\n"), 1), ticks_per_second, is_htk)


class MasterLabelFile(NamedTuple):
    """Each entry's pattern without its extension and its lines, listed under the pattern's file name or under `*`."""

    path: Path
    entries: dict[str, list[tuple[str, list[NumberedLine]]]]

    def find_lines(self, recording: Path) -> list[NumberedLine] | None:
        """Return the lines for `recording`: the first entry whose pattern matches, or the only one of its name."""
        name, candidates = recording.with_suffix("").as_posix(), self.entries.get(recording.stem, [])
        for pattern, lines in [*candidates, *self.entries.get("*", [])]:
            if fnmatchcase(name, pattern) or fnmatchcase("/" + name, "*/" + re.sub(r"^[.*]/", "", pattern)):
                return lines
        # An absolute pattern names a directory on the machine that wrote the file.
        is_movable = len(candidates) == 1 and not candidates[0][0].startswith("*")
        return candidates[0][1] if is_movable else None


@lru_cache(maxsize=4)
def _parse_master_label_file(path: Path, modification_time: int) -> MasterLabelFile:
    lines = [
        (number, line) for number, line in enumerate(read_text(path, MAX_LABEL_BYTES).split("\n"), 1) if line.strip()
    ]
    if not lines or lines[0][1].strip() != "#!MLF!#":
        raise ValueError(f"{path}, line 1: a master label file starts with #!MLF!#.")
    entries = defaultdict(list)
    entry_lines: list[NumberedLine] | None = None
    for number, line in lines[1:]:
        if entry_lines is None:
            if not (match := re.fullmatch(r'"([^"]+)"', line.strip())):
                raise ValueError(
                    f"{path}, line {number}: {shorten(line)} is not a quoted file name followed by its labels."
                )
            pattern, entry_lines = re.sub(r"\.[^./]*$", "", match[1]), []
            stem = PurePosixPath(pattern).name
            entries["*" if re.search(r"[*?]", stem) else stem].append((pattern, entry_lines))
        elif line.strip() == ".":
            entry_lines = None
        else:
            entry_lines.append((number, line))
    if entry_lines is not None:
        raise ValueError(
            f"{path}, line {lines[-1][0]}: the file is truncated: its last entry does not end with a period."
        )
    return MasterLabelFile(path, dict(entries))


def read_master_label_file(path: Path) -> MasterLabelFile:
    return _parse_master_label_file(path, path.stat().st_mtime_ns)


def read_master_label_entry(path: Path, recording: Path | None) -> list[Interval]:
    """Return the intervals of `recording`, which may be `None` if the file has only one entry."""
    master = read_master_label_file(path)
    if recording is None:
        entries = [lines for group in master.entries.values() for _, lines in group]
        if len(entries) != 1:
            raise ValueError(f"{path} has {len(entries)} entries. Pass recording=.")
        return parse_label_lines(path, entries[0], HTK_TICKS_PER_SECOND, is_htk=True)
    if (lines := master.find_lines(recording)) is None:
        raise ValueError(f"{path} has no entry for {recording}.")
    return parse_label_lines(path, lines, HTK_TICKS_PER_SECOND, is_htk=True)
