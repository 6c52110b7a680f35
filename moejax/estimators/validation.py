"""Checking users' arrays and settings, before anything is compiled."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import validate_data

from moejax.core.blocks import iterate_chunks
from moejax.core.random import derive_seeds
from moejax.data.limits import check_limit
from moejax.execution import distributed, runtime
from moejax.execution.storage import CHUNK_VALUES


def choose_dtype(requested: Any, input_dtype: Any) -> np.dtype:
    """Return the `dtype` parameter; if it is `None`, float32 for float32 input and float64 for any other."""
    if requested is None:
        return np.dtype(np.float32 if input_dtype == np.float32 else np.float64)
    if np.dtype(requested) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32, float64 or None; got {requested!r}.")
    return np.dtype(requested)


def check_numeric_array(estimator: Any, X: Any, *, reset: bool, min_samples: int = 1) -> np.ndarray:
    """Return `X` as a float array. A memory map is returned unread."""
    is_mapped = isinstance(X, np.memmap) and X.dtype.kind in "iuf"
    dtypes: Any = None if is_mapped else [np.float64, np.float32]
    array = validate_data(
        estimator, X, reset=reset, dtype=dtypes, ensure_all_finite=False, ensure_min_samples=min_samples
    )
    return X if is_mapped else array


def check_finite(
    x: np.ndarray, names: Any = None, *, allow_nan: bool = False, is_collective: bool = False, what: str = "X"
) -> bool:
    """Raise for an infinity, or for NaN unless it is allowed, naming the row and column. Return whether any is NaN.

    With `is_collective`, every process of a distributed job must make the same call, and each reads only its part.
    """

    def find_first_faults(chunk: slice) -> list[np.ndarray]:
        values = x[chunk]
        if np.isfinite(values.min()) and np.isfinite(values.max()):
            return [np.zeros((0, 2), int)] * 2
        return [np.argwhere(test(values))[:1] + np.array([chunk.start, 0]) for test in (np.isinf, np.isnan)]

    if x.size == 0:
        return False
    map_chunks: Any = distributed.map_across_processes if is_collective else runtime.map_in_threads
    faults = map_chunks(find_first_faults, list(iterate_chunks(len(x), CHUNK_VALUES // x.shape[1])))
    infinite, missing = (np.concatenate(positions) for positions in zip(*faults, strict=True))
    for description, positions in (("infinity", infinite), ("NaN", missing[:0] if allow_nan else missing)):
        if len(positions):
            row, column = positions[0].tolist()
            name = column if names is None else repr(str(names[column]))
            raise ValueError(f"{what} contains {description} at row {row}, column {name}.")
    return len(missing) > 0


def check_sample_weight(sample_weight: Any, n_samples: int) -> np.ndarray:
    """Return one non-negative weight for each sample."""
    if sample_weight is None:
        return np.broadcast_to(np.float32(1), n_samples)
    weight = np.full(n_samples, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weight = check_array(weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weight.shape != (n_samples,):
        raise ValueError(f"sample_weight has shape {weight.shape}, but X has {n_samples} rows.")
    if (weight < 0).any():
        raise ValueError(f"sample_weight is negative at row {np.argmax(weight < 0)}.")
    if not weight.any():
        raise ValueError("sample_weight is zero for every row; at least one weight must be non-zero.")
    return weight


def check_coverage(coverage: float) -> None:
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must lie between 0 and 1; got {coverage}.")


def check_alternative(estimator: Any, null_size: int, size: int | None, n_replicates: int) -> int:
    """Return the size of the alternative of a likelihood-ratio test."""
    check_limit("runs", n_replicates * estimator.n_init)
    if (size := null_size + 1 if size is None else size) <= null_size or n_replicates < 1:
        raise ValueError(
            f"The alternative must exceed {null_size}, and n_replicates be positive; got {size} and {n_replicates}."
        )
    return size


def get_local_seed(random_state: Any) -> int:
    """Return an integer for any of scikit-learn's kinds of `random_state`, without waiting for other processes."""
    return int(random_state if isinstance(random_state, Integral) else check_random_state(random_state).randint(2**31))


def get_base_seed(random_state: Any) -> int:
    """Return `get_local_seed`, on which all the processes of a distributed job agree."""
    seed = get_local_seed(random_state)
    return seed if isinstance(random_state, Integral) else distributed.broadcast_seed(seed)


def get_init_seeds(estimator: Any) -> np.ndarray:
    """Return a seed for each of `n_init` initializations. Raising `n_init` leaves the first ones unchanged."""
    check_limit("starts", estimator.n_init)
    return derive_seeds(get_base_seed(estimator.random_state), range(estimator.n_init))
