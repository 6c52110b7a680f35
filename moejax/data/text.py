"""Reading a file as text, for every reader."""

import unicodedata
from pathlib import Path

import charset_normalizer

#: UTF-16 is recognized by its byte-order mark.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
MAX_TABLE_BYTES = 4 << 30
MAX_LABEL_BYTES = 512 << 20


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the file's contents, or raise `ValueError` at once if it exceeds `max_bytes`."""
    if (size := path.stat().st_size) > max_bytes:
        raise ValueError(
            f"{path} has {size >> 20:,} MB, but the limit for this kind of file is {max_bytes >> 20:,} MB."
        )
    return path.read_bytes()


def decode_text(contents: bytes, path: Path, encoding: str | None = None) -> str:
    """Return `contents` as text in Unicode's composed form, with `\\n` line ends."""
    try:
        if encoding is None:
            match = charset_normalizer.from_bytes(
                contents, cp_isolation=ENCODINGS, threshold=float("inf"), preemptive_behaviour=False
            ).best()
            text = "\0" if match is None else str(match)
        else:
            text = contents.decode(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} cannot be read with encoding={encoding!r}: {str(error)[:100]}.") from error
    if "\0" in text:
        raise ValueError(
            f"{path} is not text in UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Pass encoding=."
        )
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text)


def read_text(path: Path, max_bytes: int, encoding: str | None = None) -> str:
    return decode_text(read_bytes(path, max_bytes), path, encoding)


def shorten(text: str) -> str:
    """Quote at most 40 characters of a user's text for an error message."""
    return repr(text if len(text) <= 40 else text[:37] + "...")
