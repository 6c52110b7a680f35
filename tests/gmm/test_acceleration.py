"""Momentum and the sparse kernel change the time that EM takes, and not where it ends."""

import chex
import jax
import numpy as np
import pytest
import sklearn.mixture

import moejax
from moejax import Batch, Status, gmm, solve


@pytest.mark.parametrize("covariance_type", ["full", "tied", "spherical"])
def test_momentum_reaches_the_plain_optimum_sooner_and_never_rises(strict, vowels, covariance_type):
    batch = Batch(np.log(vowels[["f1", "f2"]].to_numpy()))
    start = gmm.init_params(jax.random.key(0), batch, 4, covariance_type=covariance_type)
    plain, fast = (solve(gmm.EM(covariance_type, tol=1e-9, max_momentum=limit), start, batch) for limit in (0.0, 1.0))
    assert fast.n_evaluations < 0.7 * plain.n_evaluations
    assert fast.loss <= plain.loss + 1e-7
    assert (np.diff(fast.loss_history[: fast.n_evaluations]) <= 1e-12).all()
    assert -gmm.log_prob(fast.params, batch.x).mean() <= fast.loss + 1e-12
    covariances = np.asarray(gmm.get_covariances(fast.params))
    if covariance_type != "full":
        assert np.ptp(covariances, axis=0 if covariance_type == "tied" else 1).max() < 1e-12


def test_momentum_is_as_fast_on_nearly_dependent_features(strict, vowels):
    x, mixing = np.log(vowels[["f1", "f2"]].to_numpy()), np.array([[1.0, 1.0], [0.0, 1e-3]])
    start = gmm.init_params(jax.random.key(0), Batch(x), 4)
    mixed = gmm.create_params(start.weights, start.means @ mixing, mixing.T @ gmm.get_covariances(start) @ mixing)
    expected, solution = solve(gmm.EM(), start, Batch(x)), solve(gmm.EM(), mixed, Batch(x @ mixing))
    assert abs(solution.n_evaluations - expected.n_evaluations) <= 2


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-3), (np.float64, 1e-8)])
def test_wide_data_take_scikit_learns_steps(rng, dtype, tolerance):
    labels = np.sort(rng.integers(4, size=13_001))
    x = (rng.normal(size=(len(labels), 50)) + 0.7 * rng.normal(size=(4, 50))[labels]).astype(dtype)
    settings = {"weights_init": np.full(4, 0.25), "means_init": x[::4000], "precisions_init": [np.eye(50)] * 4}
    settings |= {"reg_covar": 1e-6, "max_iter": 3, "tol": 0, "init_params": "random"}
    with pytest.warns(sklearn.exceptions.ConvergenceWarning):
        ours = moejax.GaussianMixture(4, **settings).fit(x)
        expected = sklearn.mixture.GaussianMixture(4, **settings).fit(x.astype(float))
    for name in ("weights_", "means_", "covariances_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(expected, name), atol=tolerance)
    np.testing.assert_allclose(ours.score_samples(x), expected.score_samples(x), tolerance)


def test_the_sparse_kernel_stops_before_it_drops_a_component(strict, rng):
    batch = Batch(rng.normal(size=(300, 9)))
    start = gmm.create_params([0.5, 0.5], [np.zeros(9), np.full(9, 5.0)], [np.eye(9)] * 2)
    solution = solve(gmm.EM(kernel=gmm.SparseKernel()), start, batch)
    assert solution.status == Status.IMPRECISE
    chex.assert_trees_all_equal(solution.params, start)


def test_nearby_numbers_of_components_and_rows_compile_nothing(compilations, rng):
    x = rng.normal(size=(1400, 2))
    moejax.GaussianMixture(10, tol=1e-2).fit(x)
    compilations.clear()
    assert moejax.GaussianMixture(7, tol=1e-2).fit(x[:1200]).means_.shape == (7, 2)
    assert compilations == []
