"""Suggesting a correction for a misspelled name."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


def describe_unknown_name(kind: str, name: Any, known_names: Iterable[Any]) -> str:
    """Return a message that suggests the closest of `known_names`, or else lists them."""
    candidates = {str(known).casefold(): known for known in known_names}
    if closest := get_close_matches(str(name).casefold(), candidates, 1, 0.5):
        return f"There is no {kind} {name!r}; did you mean {candidates[closest[0]]!r}?"
    return f"There is no {kind} {name!r} among {list(candidates.values())[:40]}."
