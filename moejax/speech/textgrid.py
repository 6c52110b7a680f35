"""Praat's TextGrid files: the long, short, chronological and binary formats.

The text formats follow Praat's manual, "TextGrid file formats": only free-standing numbers, quoted text and flags
such as `<exists>` are data, and everything else is comment.
"""

import re
import struct
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from moejax.data.text import MAX_LABEL_BYTES, decode_text, read_bytes, shorten

MAX_TIERS = 10_000
MAX_INTERVALS = 10_000_000

_BINARY_SIGNATURE = b"ooBinaryFile"
_CHRONOLOGICAL_SIGNATURE = "Praat chronological TextGrid text file"
_TOKEN = re.compile(
    r'"(?P<text>(?:[^"]++|"")*+)"(?!\S)|!.*|(?P<number>[-+\d]\S*)|<(?P<flag>[^\s>]*)>?|(?P<unclosed>")|\S+'
)

type Interval = tuple[float, float, str]


class Tier(NamedTuple):
    """A tier's name, its intervals or, with equal start and end, its points, and its own time range."""

    name: str
    has_intervals: bool
    items: list[Interval]
    start: float
    end: float


class _Reader:
    """The values of a TextGrid in order."""

    def fail(self, cause: str) -> NoReturn:
        raise NotImplementedError

    def read_real(self) -> float:
        raise NotImplementedError

    def read_integer(self) -> int:
        raise NotImplementedError

    def read_text(self) -> str:
        raise NotImplementedError

    def read_class_name(self) -> str:
        return self.read_text()

    def read_flag(self) -> bool:
        raise NotImplementedError

    def read_count(self, what: str, limit: int) -> int:
        if not 0 <= (count := self.read_integer()) <= limit:
            self.fail(f"it declares {count:,} {what}, but the limit is {limit:,}")
        return count

    def read_time_range(self) -> tuple[float, float]:
        start, end = self.read_real(), self.read_real()
        if not -np.inf < start <= end < np.inf:
            self.fail(f"the start time {start:g} does not precede the end time {end:g}")
        return start, end

    def read_tier_header(self) -> Tier:
        class_name = self.read_class_name().split(" ")[0]
        if class_name not in ("IntervalTier", "TextTier"):
            self.fail(f"the tier class {shorten(class_name)} is neither IntervalTier nor TextTier")
        return Tier(self.read_text(), class_name == "IntervalTier", [], *self.read_time_range())

    def read_item(self, tier: Tier) -> None:
        start, end = self.read_time_range() if tier.has_intervals else (self.read_real(),) * 2
        tier.items.append((start, end, self.read_text()))


class _TextReader(_Reader):
    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text, self._position = path, text, 0
        self._tokens: Iterator[re.Match] = (token for token in _TOKEN.finditer(text) if token.lastgroup)
        self._next_token = next(self._tokens, None)

    @property
    def is_exhausted(self) -> bool:
        return self._next_token is None

    def fail(self, cause: str) -> NoReturn:
        raise ValueError(f"{self._path}, line {self._text.count('\n', 0, self._position) + 1}: {cause}.")

    def _read_token(self, kind: str) -> str:
        token, self._next_token = self._next_token, next(self._tokens, None)
        self._position = len(self._text.rstrip()) if token is None else token.start()
        if token is None:
            self.fail(f"the file is truncated: it ends where a TextGrid has more {kind}")
        if token.lastgroup == "unclosed":
            self.fail("a quotation mark is not closed, or is not doubled inside a label")
        if token.lastgroup != kind:
            self.fail(f"a TextGrid has {'text' if kind == 'text' else f'a {kind}'} here, not {shorten(token[0])}")
        return token[kind]

    def read_real(self) -> float:
        numerator, _, denominator = (token := self._read_token("number")).partition("/")
        try:
            return float(numerator) / float(denominator or 1)
        except ValueError, ZeroDivisionError:
            self.fail(f"{shorten(token)} is not a number")

    def read_integer(self) -> int:
        if not (value := self.read_real()).is_integer():
            self.fail(f"{value:g} is not a count")
        return int(value)

    def read_text(self) -> str:
        return self._read_token("text").replace('""', '"')

    def read_flag(self) -> bool:
        if (flag := self._read_token("flag")) not in ("exists", "absent"):
            self.fail(f"the flag {shorten(flag)} is neither exists nor absent")
        return flag == "exists"


class _BinaryReader(_Reader):
    """Big-endian values. Text is 8-bit or, after a length of 0xFFFF, UTF-16."""

    def __init__(self, path: Path, contents: bytes) -> None:
        self._path, self._contents, self._position = path, contents, len(_BINARY_SIGNATURE)

    def fail(self, cause: str) -> NoReturn:
        raise ValueError(f"{self._path}, byte {self._position}: {cause}.")

    def _read_bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > len(self._contents):
            self.fail("the file is truncated")
        return self._contents[self._position - count : self._position]

    def read_real(self) -> float:
        return struct.unpack(">d", self._read_bytes(8))[0]

    def read_integer(self) -> int:
        return int.from_bytes(self._read_bytes(4), signed=True)

    def read_text(self) -> str:
        if (length := int.from_bytes(self._read_bytes(2))) != 0xFFFF:
            return self._read_bytes(length).decode("latin-1")
        encoded = bytearray()
        for _ in range(int.from_bytes(self._read_bytes(2))):
            encoded += self._read_bytes(2)
            encoded += self._read_bytes(2) if 0xD8 <= encoded[-2] <= 0xDB else b""  # A surrogate pair counts as one.
        return unicodedata.normalize("NFC", encoded.decode("utf-16-be", "replace"))

    def read_class_name(self) -> str:
        return self._read_bytes(self._read_bytes(1)[0]).decode("latin-1")

    def read_flag(self) -> bool:
        return self._read_bytes(1) != b"\0"


def _read_tiers(reader: _Reader) -> list[Tier]:
    if (class_name := reader.read_class_name()).split(" ")[0] != "TextGrid":
        reader.fail(f"the Praat object is a {shorten(class_name)}, not a TextGrid")
    reader.read_time_range()
    tiers = []
    for _ in range(reader.read_count("tiers", MAX_TIERS) if reader.read_flag() else 0):
        tiers.append(reader.read_tier_header())
        for _ in range(reader.read_count("intervals", MAX_INTERVALS)):
            reader.read_item(tiers[-1])
    return tiers


def _read_chronological_tiers(reader: _TextReader) -> list[Tier]:
    reader.read_time_range()
    tiers = [reader.read_tier_header() for _ in range(reader.read_count("tiers", MAX_TIERS))]
    while not reader.is_exhausted:
        if not 1 <= (number := reader.read_integer()) <= len(tiers):
            reader.fail(f"there is no tier {number}")
        reader.read_item(tiers[number - 1])
    return tiers


def read_textgrid(path: Path) -> list[Tier]:
    """Return the tiers of a TextGrid in any format that Praat writes. Raise `ValueError` for a damaged one."""
    contents = read_bytes(path, MAX_LABEL_BYTES)
    if contents.startswith(_BINARY_SIGNATURE):
        return _read_tiers(_BinaryReader(path, contents))
    text = decode_text(contents, path)
    reader, first_line = _TextReader(path, text), text.lstrip().partition("\n")[0]
    if "ooTextFile" not in first_line and _CHRONOLOGICAL_SIGNATURE not in first_line:
        reader.fail(f"a TextGrid starts with its file type, not {shorten(first_line)}")
    return _read_chronological_tiers(reader) if reader.read_text() == _CHRONOLOGICAL_SIGNATURE else _read_tiers(reader)
