"""Finding which rows belong to one token or utterance, so that an evaluation never divides them."""

from typing import Any

import numpy as np
import pandas as pd

#: The key in `DataFrame.attrs` under which a table of frames lists the index at which each utterance starts.
UTTERANCE_STARTS = "utterance_starts"
#: Rows form tracks if neighbors' median squared distance is below this fraction of that of unrelated rows.
MAX_TRACK_STEP_RATIO = 0.15


def _find_tracks(x: np.ndarray, cell: np.ndarray) -> np.ndarray | None:
    """Number the runs of consecutive, nearly equal rows within one `cell`: a class of a speaker."""
    continues_cell = np.r_[False, cell[1:] == cell[:-1]]
    if continues_cell.mean() < 0.6:
        return None
    residuals = x - pd.DataFrame(x).groupby(cell).transform("mean").to_numpy()
    scale = np.nanstd(residuals, 0)
    z = np.nan_to_num(residuals[:, scale > 0] / scale[scale > 0])
    steps = np.r_[0, (np.diff(z, axis=0) ** 2).sum(1)]
    unrelated_distance = 2 * np.median((z**2).sum(1))
    if not np.median(steps[continues_cell]) < MAX_TRACK_STEP_RATIO * unrelated_distance:
        return None
    is_jump = steps > max(unrelated_distance / 2, 25 * np.median(steps[continues_cell]))
    tokens = np.cumsum(~continues_cell | is_jump)
    # Rows that are merely sorted by a feature form one run for each cell.
    return tokens if tokens[-1] >= 3 * (cell.max() + 1) else None


def mark_utterances(X: pd.DataFrame, utterance_index: Any) -> None:
    """Record in `X.attrs` where each utterance starts. The index of `X` must be increasing integers."""
    starts = X.index[np.diff(np.asarray(utterance_index), prepend=-1) != 0]
    X.attrs[UTTERANCE_STARTS] = " ".join(map(str, starts))  # Text, because pandas copies attrs in every operation.


def _find_marked_utterances(X: Any) -> np.ndarray | None:
    if isinstance(X, pd.DataFrame) and UTTERANCE_STARTS in X.attrs and X.index.dtype.kind == "i":
        return np.searchsorted(np.array(X.attrs[UTTERANCE_STARTS].split(), int), X.index, "right")
    return None


def find_utterance_starts(X: Any, x: np.ndarray) -> np.ndarray | None:
    """Return whether each row of a marked table begins a run of consecutive frames; `None` if they were shuffled."""
    if (utterances := _find_marked_utterances(X)) is None or len(x) < 2:
        return None
    is_first = np.r_[True, (np.diff(utterances) != 0) | (np.diff(X.index) != 1)]
    # The marks outlive `reset_index`, so the features must confirm the order.
    rows = np.linspace(1, len(x) - 1, min(len(x) - 1, 2000)).astype(int)
    steps, unrelated = (((x[rows] - x[other]) ** 2).mean(0) for other in (rows - 1, (rows + len(x) // 2) % len(x)))
    return is_first if is_first.mean() < 0.2 and np.mean(steps <= 0.6 * unrelated) > 0.5 else None


def find_tokens(X: Any, labels: Any, speakers: Any) -> np.ndarray | None:
    """Return each row's utterance or formant track, or `None` if the rows appear to be independent."""
    if (utterances := _find_marked_utterances(X)) is not None:
        return utterances
    if labels is None or np.ndim(labels) != 1 or not isinstance(X, pd.DataFrame | np.ndarray):
        return None
    x = pd.DataFrame(X).select_dtypes("number").to_numpy(float, na_value=np.nan)
    keys = [np.asarray(values) for values in (labels, speakers) if values is not None]
    return _find_tracks(x, pd.MultiIndex.from_arrays(keys).factorize()[0])
