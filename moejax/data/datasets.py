"""The classic vowel measurements."""

from importlib.resources import files
from pathlib import Path

import pandas as pd

from moejax.data.text import MAX_TABLE_BYTES, read_text, shorten

VOWELS = ("IY", "IH", "EH", "AE", "AH", "AA", "AO", "UH", "UW", "ER")
CATEGORIES = ("man", "woman", "child")


def peterson_barney() -> pd.DataFrame:
    """Return Peterson and Barney's (1952) 1,520 tokens, in which 76 speakers say ten vowels twice.

    The columns are `speaker`, `category` (man, woman, child), `vowel` (ARPAbet) and `f0` to `f3` in Hz.
    """
    with files("moejax.data").joinpath("peterson_barney.csv").open() as stream:
        return pd.read_csv(stream, dtype={f"f{i}": float for i in range(4)})


def _read_fields(path: str | Path, names: list[str], first_line_pattern: str, description: str) -> pd.DataFrame:
    """Split the lines from the first that matches `first_line_pattern` into the named fields."""
    lines = pd.Series(read_text(Path(path), MAX_TABLE_BYTES).split("\n"), dtype=str).str.strip()
    lines = lines[lines.str.match(first_line_pattern, case=False).cummax() & (lines != "")]
    if lines.empty:
        raise ValueError(f"{path} is not {description}.")
    fields = lines.str.split()
    if (is_ragged := fields.str.len() != len(names)).any():
        index = is_ragged.idxmax()
        raise ValueError(f"{path}, line {index + 1}: {len(fields[index])} fields where {description} has {len(names)}.")
    table = pd.DataFrame(fields.tolist(), fields.index, names)
    for name in table.columns.difference(["token", "vowel"]):
        numbers = pd.to_numeric(table[name], errors="coerce")
        if numbers.hasnans:
            index = numbers.isna().idxmax()
            raise ValueError(
                f"{path}, line {index + 1}, column {name!r}: {shorten(table[name][index])} is not a number."
            )
        table[name] = numbers
    return table.reset_index(drop=True)


def read_peterson_barney(path: str | Path) -> pd.DataFrame:
    """Read Watrous's headerless `verified_pb.data` like `peterson_barney()`.

    The extra column `unanimous` is false where the file's `*` says that listeners disagreed.
    """
    names = ["group", "speaker", "number", "vowel", "f0", "f1", "f2", "f3"]
    table = _read_fields(path, names, r"\d+\s+\d+\s+\d+\s+\*?[a-z]{2}\s", "Peterson and Barney's file")
    return table.assign(
        category=table.group.map(dict(enumerate(CATEGORIES, 1))),
        unanimous=~table.vowel.str.startswith("*"),
        vowel=table.vowel.str.lstrip("*").str.upper(),
    )[["speaker", "category", "vowel", *names[4:], "unanimous"]]


def read_hillenbrand(path: str | Path) -> pd.DataFrame:
    """Read `vowdata.dat` of Hillenbrand et al. (1995). Its zeros, which mean unmeasurable, become NaN.

    The columns are `speaker`, `category` (man, woman, boy, girl), `vowel`, `duration` in ms, the
    steady-state `f0` to `f4` in Hz, and `f1_20` to `f3_80` at that percentage of the vowel.
    """
    measures = [
        "duration",
        *(f"f{i}" for i in range(5)),
        *(f"f{i}_{percent}" for percent in (20, 50, 80) for i in (1, 2, 3)),
    ]
    table = _read_fields(path, ["token", *measures], r"[mwbg]\d\d[a-z]{2}\s", "Hillenbrand's file")
    token = table.token.str.lower()
    category = token.str[0].map({"m": "man", "w": "woman", "b": "boy", "g": "girl"})
    labels = pd.DataFrame({"speaker": token.str[:3], "category": category, "vowel": token.str[3:]})
    return labels.join(table[measures].astype(float).where(table[measures] != 0))
