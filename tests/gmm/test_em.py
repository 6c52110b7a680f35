"""The pure Gaussian mixture functions against NumPy and SciPy."""

import chex
import jax
import numpy as np
import pytest
from scipy import special, stats

from moejax import Batch, Status, adaptation, gmm, solve
from moejax.gmm.distribution import COVARIANCE_TYPES, sample_with_components
from moejax.gmm.kernels import MarginalKernel

pytestmark = pytest.mark.usefixtures("strict")
X, WEIGHT = 2 * np.random.default_rng(0).normal(size=(70, 3)), np.random.default_rng(1).uniform(size=70)
WEIGHTS, MEANS = np.array([0.3, 0.7]), np.random.default_rng(2).normal(size=(2, 3))
FULL = np.array([np.cov(np.random.default_rng(seed).normal(size=(3, 9))) for seed in (3, 4)])
COVARIANCES = {
    "full": FULL,
    "tied": FULL[[0, 0]],
    "diag": FULL[:, [0, 1, 2], [0, 1, 2]],
    "spherical": np.full((2, 3), 2.0),
}
for_each_type = pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)


def create_start(covariance_type, shift=0.0):
    return gmm.create_params(WEIGHTS, MEANS + shift, COVARIANCES[covariance_type])


def constrain_covariances(covariance_type, scatter, weights):
    diagonal = scatter[:, [0, 1, 2], [0, 1, 2]]
    tied, spherical = np.tensordot(weights, scatter, 1)[None].repeat(2, 0), diagonal.mean(1)[:, None].repeat(3, 1)
    return {"full": scatter, "tied": tied, "diag": diagonal, "spherical": spherical}[covariance_type]


def compute_reference_step(covariance_type, x):
    """Return log densities and one EM step, a sample at a time, conditioning on the observed features."""
    log_joint, imputed, residual = np.zeros((2, 70)), np.zeros((2, 70, 3)), np.zeros((2, 70, 3, 3))
    for k, n in np.ndindex(2, 70):
        covariance, observed = COVARIANCES[covariance_type][k], ~np.isnan(x[n])
        covariance = covariance if covariance.ndim == 2 else np.diag(covariance)
        deviation, marginal = (x[n] - MEANS[k])[observed], covariance[np.ix_(observed, observed)]
        log_density = stats.multivariate_normal(cov=marginal).logpdf(deviation) if observed.any() else 0
        log_joint[k, n] = np.log(WEIGHTS[k]) + log_density
        gain = covariance[:, observed] @ np.linalg.inv(marginal)
        imputed[k, n], residual[k, n] = MEANS[k] + gain @ deviation, covariance - gain @ covariance[observed]
    posterior = special.softmax(log_joint, 0) * WEIGHT
    means = np.array([np.average(imputed[k], 0, posterior[k]) for k in range(2)])
    scatter = [
        np.cov(imputed[k].T, aweights=posterior[k], bias=True) + np.average(residual[k], 0, posterior[k])
        for k in range(2)
    ]
    weights = posterior.sum(1) / posterior.sum()
    covariances = constrain_covariances(covariance_type, np.array(scatter), weights)
    return special.logsumexp(log_joint, 0), (weights, means, covariances)


def get_moments(params):
    return params.weights, params.means, gmm.get_covariances(params)


@for_each_type
@pytest.mark.parametrize("kernel", [gmm.WhitenedKernel(), gmm.QuadraticKernel(), MarginalKernel(5)], ids=repr)
def test_every_kernel_gives_the_textbook_step(covariance_type, kernel, rng):
    is_missing = np.repeat(rng.uniform(size=(14, 3)) < 0.4, 5, 0) & isinstance(kernel, MarginalKernel)
    x = np.where(is_missing, np.nan, X)

    @jax.jit
    def step(params):
        prepared = kernel.prepare(params)
        log_joint, intermediates = kernel.evaluate(prepared, x.T)
        sums = kernel.accumulate(prepared, intermediates, jax.nn.softmax(log_joint, 0) * WEIGHT[None])
        return jax.nn.logsumexp(log_joint, 0), gmm.m_step(params, kernel.to_statistics(params, sums), covariance_type)

    log_density, params = step(create_start(covariance_type))
    expected = compute_reference_step(covariance_type, x)
    chex.assert_trees_all_close((log_density, get_moments(params)), expected, rtol=1e-9, atol=1e-12)


@for_each_type
def test_seven_unequal_chunks_give_the_step_of_the_whole(covariance_type):
    params, chunk_index = create_start(covariance_type), np.searchsorted([1, 3, 10, 11, 30, 55], np.arange(70), "right")
    parts = jax.jit(jax.vmap(lambda i: gmm.e_step(params, Batch(X, None, WEIGHT * (i == chunk_index)))))(np.arange(7))
    stepped = gmm.m_step(params, jax.tree.map(lambda leaf: leaf.sum(0), parts), covariance_type)
    expected = compute_reference_step(covariance_type, X)
    chex.assert_trees_all_close((gmm.log_prob(params, X), get_moments(stepped)), expected)


@for_each_type
def test_map_spans_maximum_likelihood_to_the_prior_and_ignores_a_shift(covariance_type):
    @jax.jit
    def adapt(tau, shift=0.0):
        update = "means", "covariances", "weights"
        method = adaptation.MAP(tau, update=update, covariance_type=covariance_type, max_steps=1)
        return adaptation.adapt_gmm(create_start(covariance_type, shift), Batch(X + shift, None, WEIGHT), method).params

    chex.assert_trees_all_close(get_moments(adapt(0.0, 0.0)), compute_reference_step(covariance_type, X)[1], atol=1e-5)
    chex.assert_trees_all_close(get_moments(adapt(1e9, 0.0)), (WEIGHTS, MEANS, COVARIANCES[covariance_type]), atol=1e-5)
    chex.assert_trees_all_close(adapt(10.0, 100.0).whitening, adapt(10.0, 0.0).whitening)


def test_an_inactive_component_changes_nothing():
    padded = gmm.create_params(np.r_[WEIGHTS, 0], MEANS[[0, 1, 1]], FULL[[0, 1, 1]])
    stepped = jax.jit(lambda params: gmm.m_step(params, gmm.e_step(params, Batch(X, None, WEIGHT))))(padded)
    expected = compute_reference_step("full", X)[1]
    chex.assert_trees_all_close(jax.tree.map(lambda leaf: leaf[:2], get_moments(stepped)), expected)
    chex.assert_tree_all_finite((stepped, jax.jit(jax.grad(lambda params: gmm.log_prob(params, X).sum()))(padded)))


def test_samples_have_their_components_moments():
    x, components = map(np.asarray, sample_with_components(jax.random.key(0), create_start("full"), 50_000))
    assert components.mean() == pytest.approx(0.7, abs=0.01)
    for k in range(2):
        moments = x[components == k].mean(0), np.cov(x[components == k].T)
        chex.assert_trees_all_close(moments, (MEANS[k], FULL[k]), atol=0.06)


def test_initialization_finds_separate_clusters_from_every_key():
    labels = np.arange(70) % 4
    x, keys = X / 10 + 10 * np.eye(4)[labels, :3], jax.random.split(jax.random.key(0), 10)
    expected = np.array([np.average(x[labels == k], 0, WEIGHT[labels == k]) for k in range(4)])
    for means in jax.jit(jax.vmap(lambda key: gmm.init_params(key, Batch(x, None, WEIGHT), 4).means))(keys):
        np.testing.assert_allclose(np.sort(means, 0), np.sort(expected, 0), atol=1e-9)


@pytest.mark.parametrize("covariance_type", ["diag", "tide"])
def test_a_covariance_type_that_the_params_contradict_raises(covariance_type):
    with pytest.raises(ValueError, match=covariance_type):
        solve(gmm.EM(covariance_type), create_start("full"), Batch(X))


def test_a_component_on_one_sample_is_collapsed():
    x = np.r_[X, [[50.0, 50, 50]]]
    params = gmm.create_params(WEIGHTS, np.array([[0.0, 0, 0], [50, 50, 50]]), FULL)
    assert solve(gmm.EM(), params, Batch(x)).status == Status.COLLAPSED
