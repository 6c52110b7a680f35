"""Intervals, likelihood-ratio tests and the linear classifier's coefficients."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special, stats

import moejax
from moejax import MixtureOfExpertsClassifier, MixtureOfExpertsRegressor


def draw_two_lines(rng, n_samples, gap=3.0):
    x = rng.normal(size=(n_samples, 1))
    expert = (rng.uniform(size=n_samples) < special.expit(0.5 + x[:, 0])).astype(int)
    return x, gap * expert + x[:, 0] + (0.5 + 0.5 * expert * (gap > 0)) * rng.normal(size=n_samples), expert


@pytest.mark.slow
def test_95_percent_intervals_cover_93_to_97_percent(rng):
    truth, model, is_covered = [0, 1, 3, 1, 0.5, 1, 0.5, 1], MixtureOfExpertsRegressor(2), []
    for _ in range(1000):
        x, y, expert = draw_two_lines(rng, 500)
        intervals = model.fit(x, y, start=expert).confidence_intervals()
        is_covered.append((intervals.low < truth) & (truth < intervals.high))
    assert np.min(np.mean(is_covered, 0)) >= 0.93 and np.max(np.mean(is_covered, 0)) <= 0.97


def test_bootstrap_draws_give_the_intervals_and_agree_with_the_hessian(rng):
    x, y, expert = draw_two_lines(rng, 500)
    model = MixtureOfExpertsRegressor(2, random_state=0).fit(x, y, start=expert)
    draws, intervals = model.bootstrap(x, y, 150), model.confidence_intervals(x, y, bootstrap=150, coverage=0.9)
    np.testing.assert_allclose(intervals.low, draws.quantile(0.05))
    np.testing.assert_allclose(draws.std(), model.summary().std_error, 0.25)
    assert model.criteria(x, y)["entropy"] == pytest.approx(stats.entropy(model.responsibilities(x, y), axis=1).sum())
    effects = model.marginal_effects(x, y, bootstrap=20)
    slope = np.mean(model.predict(x + 1e-4) - model.predict(x - 1e-4)) / 2e-4
    assert effects.effect.item() == pytest.approx(slope, 1e-4) and 0.02 < effects.std_error.item() < 0.2


@pytest.mark.parametrize("gap", [0.0, 3.0])
def test_the_likelihood_ratio_test_rejects_only_a_false_null(rng, gap):
    x, y, _ = draw_two_lines(rng, 200, gap)
    null = MixtureOfExpertsRegressor(1, gate_columns=[], random_state=0).fit(x, y)
    residuals = (y - x[:, 0])[:, None]
    results = (
        null.likelihood_ratio_test(x, y, n_replicates=39),
        moejax.GaussianMixture(1, random_state=0).fit(residuals).likelihood_ratio_test(residuals, n_replicates=39),
    )
    for result in results:
        assert (result.p == 1 / 40) if gap else (result.p > 0.05)
        assert 0.5 < result.replicates.mean() < 7
    if gap:
        alternative = MixtureOfExpertsRegressor(2, gate_columns=[], random_state=0).fit(x, y)
        assert results[0].statistic == pytest.approx(2 * (alternative.log_likelihood_ - null.log_likelihood_), abs=0.05)


def test_a_linear_classifier_equals_multinomial_regression(rng):
    x = rng.normal(size=(600, 2))
    y = np.array(list("abc"))[(x @ [[0, 1, -1], [0, 0.5, 1]] + rng.gumbel(size=(600, 3))).argmax(1)]
    expected = sm.MNLogit(y, sm.add_constant(x)).fit(disp=0)
    table = MixtureOfExpertsClassifier(hidden=(), penalty=0.0, tol=1e-8, random_state=0).sweep(x, y, [1, 2])
    model = table.model[0]
    assert model.n_experts == 1 and table.bic[0] == pytest.approx(expected.bic)
    np.testing.assert_allclose(model.coef_[0, 1:], np.asarray(expected.params)[1:].T, atol=1e-5)
    np.testing.assert_allclose(model.summary().std_error, np.asarray(expected.bse).T.ravel(), 1e-3)
    assert model.summary().output.tolist() == list("bbbccc")
    np.testing.assert_allclose(model.marginal_effects(x).effect, expected.get_margeff().margeff.ravel(), atol=1e-5)
