"""Choosing whole speakers, and the rows of each speaker that are used for adaptation."""

from collections.abc import Mapping

import numpy as np
import pandas as pd


def draw_speakers(table: pd.DataFrame, counts: Mapping[str, int], seed: int) -> np.ndarray:
    """Return `counts[category]` random speakers of each category, sorted."""
    generator = np.random.default_rng(seed)
    drawn = [
        generator.choice(np.asarray(table.speaker[table.category == category].unique()), count, replace=False)
        for category, count in counts.items()
    ]
    return np.sort(np.concatenate(drawn))


def _select_first_rows(groups: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    rank = np.empty(len(groups), int)
    rank[order] = pd.Series(groups[order]).groupby(groups[order]).cumcount()
    return rank < count


def draw_rows(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return a mask of `count` random rows of each group."""
    return _select_first_rows(groups, np.random.default_rng(seed).permutation(len(groups)), count)


def split_for_adaptation(
    speakers: np.ndarray, tokens: np.ndarray | None, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of `count` rows of each speaker to adapt on, and of the rows that may be scored.

    Rows are taken token by token, in random order of tokens. No row of a token that is used for adaptation is scored.
    """
    if tokens is None:
        is_adapting = draw_rows(speakers, count, seed)
        return is_adapting, ~is_adapting
    token_index = pd.MultiIndex.from_arrays([speakers, np.asarray(tokens)]).factorize()[0]
    token_rank = np.random.default_rng(seed).permutation(token_index.max() + 1)
    is_adapting = _select_first_rows(speakers, np.argsort(token_rank[token_index], kind="stable"), count)
    return is_adapting, ~np.isin(token_index, token_index[is_adapting])
