"""Every estimator trains from a memory map without copying it into memory."""

import tracemalloc

import numpy as np
import pytest
from sklearn.base import clone

import moejax
from moejax.execution import storage, workers

ESTIMATORS = [
    moejax.MixtureOfExpertsClassifier(2, hidden=(), max_iter=3, n_init=1, tol=1e9, random_state=0),
    moejax.MixtureOfExpertsRegressor(2, gate_columns=[3, 1], max_iter=3, n_init=1, tol=1e9, random_state=0),
    moejax.GaussianNetworkClassifier(1, group_column=0, calibrate=False, random_state=0),
    moejax.SpeakerNormaliser(group_column=0),
]


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_a_memory_map_gives_the_same_fit_in_a_fraction_of_its_size(estimator, rng, tmp_path, monkeypatch):
    y = rng.integers(2, size=600_000)
    x = rng.normal(size=(len(y), 60)) + y[:, None]
    x[:, 0] = rng.choice(50, len(y), p=np.r_[0.51, np.full(49, 0.01)])  # One speaker has half of the rows.
    np.save(tmp_path / "x.npy", x)
    is_transformer = hasattr(estimator, "transform")
    options = {} if is_transformer else {"sample_weight": np.arange(len(y)) > 0}
    method = next(name for name in ("transform", "predict_proba", "predict") if hasattr(estimator, name))
    expected = getattr(clone(estimator).fit(x, y, **options), method)(x[:50])

    monkeypatch.setattr(storage, "MAX_RESIDENT_MAP_BYTES", 1 << 20)
    monkeypatch.setattr(workers, "CHUNK_BYTES", 4 << 20)
    tracemalloc.start()
    model = clone(estimator).fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(getattr(model, method)(x[:50]), expected, 1e-6, 1e-8)
    assert peak_bytes < 0.9 * x.nbytes
