"""Bijl and Fallside's network as pure functions."""

import chex
import jax
import numpy as np
from scipy import stats

from moejax import Batch, adaptation, gaussian_network, gmm, optimize, solve


def test_a_mixture_is_exactly_a_quadratic_perceptron(strict, rng):
    means, covariances = rng.normal(size=(4, 3)), np.array([np.cov(rng.normal(size=(3, 15))) for _ in range(4)])
    x, labels = 2 * rng.normal(size=(50, 3)), np.array([0, 1, 1, 0])
    densities = np.array([stats.multivariate_normal(means[k], covariances[k]).pdf(x) for k in range(4)]) / 4
    params = gaussian_network.convert_mixture(gmm.create_params(np.ones(4) / 4, means, covariances), labels, 2)
    outputs = gaussian_network.QuadraticPerceptron(4, 2).predict(params, Batch(x))
    chex.assert_trees_all_close(outputs.T, np.array([densities[labels == c].sum(0) for c in (0, 1)]), rtol=1e-9)


def test_backpropagation_teaches_the_perceptron_a_ring(rng):
    x = rng.normal(size=(300, 2)).astype(np.float32)
    model, batch = gaussian_network.QuadraticPerceptron(3, 2), Batch(x, ((x**2).sum(1) > 1.4).astype(int))
    params = solve(optimize.LBFGS(model, max_steps=200), model.init(jax.random.key(0), batch), batch).params
    assert np.mean(model.predict(params, batch).argmax(1) == batch.y) > 0.95


def test_the_whole_pipeline_runs_under_one_jit_and_adaptation_helps(vowels):
    x = np.log(vowels[["f1", "f2"]].to_numpy(np.float32)).reshape(76, 20, 2)
    y, is_test = vowels.vowel.factorize()[0].reshape(76, 20), np.arange(76) % 4 == 0

    def score_speaker(params, x, y):
        adapted = gaussian_network.adapt(params, Batch(x[::2], y[::2]), adaptation.MLLR(3.0)).params
        return [(gaussian_network.predict(p, x[1::2]).argmax(1) == y[1::2]).mean() for p in (params, adapted)]

    def run(key):
        params = gaussian_network.fit(key, Batch(x[~is_test].reshape(-1, 2), y[~is_test].ravel()), 10, 2).params
        return jax.vmap(score_speaker, (None, 0, 0))(params, x[is_test], y[is_test])

    before, after = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 2))
    assert before.shape == (2, 19) and 0.7 < before.mean() < after.mean() - 0.05
