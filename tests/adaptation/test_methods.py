"""The adaptation methods against their formulas, and on hard inputs."""

import chex
import jax
import numpy as np
import pytest

from moejax import Batch, adaptation, gmm
from moejax.adaptation.statistics import SpeakerStatistics
from moejax.core.tree import tree_take

pytestmark = pytest.mark.usefixtures("strict")
ALL_PARAMETERS = "means", "covariances", "weights"


def create_mixture(rng, n_components, n_features):
    covariances = np.array([np.cov(rng.normal(size=(n_features, 5 * n_features))) for _ in range(n_components)])
    means = 3 * rng.normal(size=(n_components, n_features))
    return gmm.create_params(np.full(n_components, 1 / n_components), means, covariances)


def test_each_method_matches_its_formula(rng):
    source, count, deviations = create_mixture(rng, 6, 4), np.array([0.0, 3, 10, 25, 40, 7]), rng.normal(size=(6, 4))
    means, precisions = np.asarray(source.means), np.linalg.inv(gmm.get_covariances(source))
    statistics = SpeakerStatistics(count, count[:, None] * (means + deviations))

    def estimate_means(method):
        return method.estimate(source, statistics, np.arange(6)).aligning.means

    def compute_posterior_means(basis, prior_precision):
        weighted = count[:, None, None] * precisions @ basis
        precision = prior_precision * np.eye(basis.shape[2]) + (basis.mT @ weighted).sum(0)
        return means + basis @ np.linalg.solve(precision, np.einsum("kdr,kd->r", weighted, deviations))

    chex.assert_trees_all_close(estimate_means(adaptation.ML(10.0)), means + deviations * (count >= 10)[:, None])
    chex.assert_trees_all_close(
        estimate_means(adaptation.MAP(5.0)), (5 * means + statistics.total) / (5 + count[:, None])
    )
    basis, centered = rng.normal(size=(6, 4, 2)), means - means.mean(0)
    affine = np.array([np.kron(np.eye(4), np.r_[1, row / np.sqrt((centered**2).sum(1).mean())]) for row in centered])
    chex.assert_trees_all_close(
        estimate_means(adaptation.MLLR(30.0, feature_variance=1.0)), compute_posterior_means(affine, 30), atol=1e-4
    )
    eigenvoices = adaptation.Eigenvoices(adaptation.SpeakerPrior(basis, speaker_variance_ratio=1e-9))
    chex.assert_trees_all_close(estimate_means(eigenvoices), compute_posterior_means(basis, 1), atol=1e-4)


@pytest.mark.parametrize(
    "method",
    [adaptation.MAP(), adaptation.Cascade(adaptation.SpeakerPrior(np.ones((5, 13, 1))))],
    ids=["map", "cascade"],
)
def test_speakers_of_0_1_50_and_500_frames_equal_their_solo_runs(method, rng):
    source, sizes = create_mixture(rng, 5, 13), np.array([0, 1, 50, 500])
    x = np.asarray(source.means)[np.arange(500) % 5] + 0.5 + rng.normal(size=(4, 500, 13))
    batches = Batch(x, sample_weight=1.0 * (np.arange(500) < sizes[:, None]))
    together = jax.vmap(lambda batch: adaptation.adapt_gmm(source, batch, method))(batches).params
    chex.assert_trees_all_equal(tree_take(together, 0), source)
    for speaker in (1, 2, 3):
        alone = adaptation.adapt_gmm(source, Batch(x[speaker, : sizes[speaker]]), method).params
        chex.assert_trees_all_close(tree_take(together, speaker), alone, atol=1e-8)


def test_mllr_from_five_frames_stays_near_the_identity(rng):
    source = create_mixture(rng, 20, 13)
    adapted = adaptation.adapt_gmm(source, Batch(source.means[:5] + rng.normal(size=(5, 13))), adaptation.MLLR()).params
    assert 0 < np.abs(adapted.means - source.means).mean() < 0.15


@pytest.mark.parametrize("method", [adaptation.ML(1.0, update=ALL_PARAMETERS), adaptation.MAP(update=ALL_PARAMETERS)])
def test_covariances_from_fewer_frames_than_features_stay_well_conditioned(method, rng):
    source = create_mixture(rng, 3, 13)
    batch = Batch(source.means[:1] + rng.normal(size=(3, 13)), np.zeros(3, int))
    adapted = adaptation.adapt_gmm(source, batch, method).params
    assert np.linalg.eigvalsh(gmm.get_covariances(adapted)).min() > 0.01 and adapted.weights.min() > 0
    assert not np.allclose(adapted.means[0], source.means[0])


def test_an_estimated_prior_adapts_components_that_have_no_samples(rng):
    source = gmm.create_params(np.ones(3) / 3, 20 * np.eye(3)[:, :2], np.array([np.eye(2)] * 3))
    x = np.asarray(source.means)[np.arange(60) % 3] + rng.normal(size=(30, 60, 2)) + 2 * rng.normal(size=(30, 1, 1))
    method = adaptation.Eigenvoices(adaptation.estimate_speaker_prior(source, x, 1))
    adapted = adaptation.adapt_gmm(source, Batch(2 + rng.normal(size=(50, 2)) + source.means[:1]), method).params
    np.testing.assert_allclose(adapted.means - source.means, 2, atol=0.5)
