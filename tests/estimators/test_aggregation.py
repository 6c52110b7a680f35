import numpy as np
import pandas as pd

from moejax.execution import storage
from moejax.training.aggregation import summarize_by_label


def test_summaries_over_chunks_equal_those_of_pandas(rng, monkeypatch):
    monkeypatch.setattr(storage, "CHUNK_VALUES", 60)
    labels = np.r_[np.sort(rng.integers(3, size=200)), 4]
    values = np.c_[1e8 + rng.normal(size=201), np.full(201, 0.1), rng.normal(size=201)]
    values[(rng.uniform(size=201) < 0.3) | (labels == 1), 2] = np.nan
    summary, by_label = summarize_by_label(labels, values, 5), pd.DataFrame(values).groupby(labels)
    for name in "mean", "std", "min", "max":
        np.testing.assert_allclose(getattr(summary, name), by_label.agg(name).reindex(range(5)), 1e-7)
    np.testing.assert_array_equal(summary.n_values, by_label.count().reindex(range(5), fill_value=0))
    np.testing.assert_array_equal(summary.std[:3, 1], 0)
