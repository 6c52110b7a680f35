"""Finding samples that are exact repeats."""

import numpy as np
import pandas as pd

from moejax.core.blocks import iterate_chunks


def index_distinct_samples(x: np.ndarray, *labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct combinations of features and `labels` in order of appearance, by a 64-bit hash.

    Returns:
        Each sample's number, and the first sample with each number.
    """
    labels_present = [values for values in labels if values is not None]
    multipliers = np.random.default_rng(0).integers(1, 2**63, x.shape[1] + len(labels_present), np.uint64) * 2 + 1
    hashes = np.zeros(len(x), np.uint64)
    for chunk in iterate_chunks(len(x), (1 << 16) // x.shape[1]):
        values = np.column_stack([x[chunk].astype(float), *(values[chunk] for values in labels_present)]) + 0.0
        mixed = values.view(np.uint64) ^ (values.view(np.uint64) >> np.uint64(32))
        mixed *= multipliers
        hashes[chunk] = (mixed ^ (mixed >> np.uint64(29))) @ multipliers
    sample_index = pd.factorize(hashes)[0]
    return sample_index, np.flatnonzero(np.diff(np.maximum.accumulate(sample_index), prepend=-1))
