"""fMLLR, regression classes and adaptive training, on data with a known transform."""

import jax
import numpy as np
import pytest
from scipy import optimize, stats

from moejax import Batch, adaptation, gmm

N_COMPONENTS, N_FEATURES = 12, 3


@pytest.fixture
def source(strict, rng):
    roots = np.eye(N_FEATURES) + 0.3 * rng.normal(size=(N_COMPONENTS, N_FEATURES, N_FEATURES))
    means = 5 + 4 * rng.normal(size=(N_COMPONENTS, N_FEATURES))
    return gmm.create_params(np.full(N_COMPONENTS, 1 / N_COMPONENTS), means, roots @ roots.mT)


def draw_speakers(rng, source, n_speakers, n_samples):
    """Return samples that follow `source` after each speaker's transform, their components, and the transforms."""
    y = rng.integers(N_COMPONENTS, size=(n_speakers, n_samples))
    noise = np.linalg.inv(source.whitening)[y] @ rng.normal(size=(*y.shape, N_FEATURES, 1))
    canonical = np.asarray(source.means)[y] + noise[..., 0]
    transforms = np.eye(N_FEATURES, N_FEATURES + 1, 1) + 0.12 * rng.normal(
        size=(n_speakers, N_FEATURES, N_FEATURES + 1)
    )
    return (canonical - transforms[:, None, :, 0]) @ np.linalg.inv(transforms[..., 1:]).mT, y, transforms


def test_fmllr_recovers_each_speakers_transform_and_equals_a_generic_optimizer(rng, source):
    x, y, expected = draw_speakers(rng, source, 3, 3000)
    method, covariances = adaptation.FMLLR(0.0), np.asarray(gmm.get_covariances(source))
    transforms = jax.vmap(lambda x, y: adaptation.summarize_speaker(source, Batch(x, y), method))(x, y).params
    np.testing.assert_allclose(transforms.feature_transform[..., 1:], expected[..., 1:], atol=0.02)

    def compute_loss(flat):
        transform = flat.reshape(N_FEATURES, -1)
        mapped = x[0] @ transform[:, 1:].T + transform[:, 0]
        densities = [stats.multivariate_normal(source.means[k], covariances[k]) for k in range(N_COMPONENTS)]
        total = sum(density.logpdf(mapped[y[0] == k]).sum() for k, density in enumerate(densities))
        return -total / len(mapped) - np.linalg.slogdet(transform[:, 1:])[1]

    best = optimize.minimize(compute_loss, expected[0].ravel())
    assert compute_loss(np.ravel(transforms.feature_transform[0])) < best.fun + 1e-6
    adapted, transform = adaptation.adapt_gmm(source, Batch(x[0], y[0]), method).params, transforms.feature_transform[0]
    mapped_density = gmm.log_prob(source, adaptation.apply_transform(transform, x[0]))
    np.testing.assert_allclose(gmm.log_prob(adapted, x[0]), mapped_density + np.linalg.slogdet(transform[:, 1:])[1])


def test_regression_classes_recover_two_transforms_and_an_empty_class_follows_the_shared_one(rng, source):
    classes, y = np.arange(N_COMPONENTS) // 6, np.arange(2400) % N_COMPONENTS
    expected = np.eye(N_FEATURES, N_FEATURES + 1, 1) + 0.2 * rng.normal(size=(2, N_FEATURES, N_FEATURES + 1))
    x = np.einsum("kdr,kr->kd", expected[classes], np.c_[np.ones(N_COMPONENTS), source.means])[y]
    method = adaptation.MLLR(1e-3, regression_classes=classes, n_regression_classes=3)
    transforms = adaptation.summarize_speaker(source, Batch(x, y), method).params.mean_transforms
    np.testing.assert_allclose(transforms[:2], expected, atol=0.01)
    shared = adaptation.summarize_speaker(source, Batch(x, y), adaptation.MLLR(1e-3)).params.mean_transforms
    np.testing.assert_allclose(transforms[2], shared[0])
    separated = source._replace(means=source.means + 100.0 * classes[:, None])
    assert np.ptp(np.asarray(adaptation.cluster_components(separated, 2)) ^ classes) == 0


@pytest.mark.slow
def test_adaptive_training_removes_the_speakers_from_the_covariances(rng, source):
    x, y, _ = draw_speakers(rng, source, 10, 600)
    retrain = adaptation.ML(update=("means", "covariances"))
    pooled = adaptation.adapt_gmm(source, Batch(x.reshape(-1, N_FEATURES), y.ravel()), retrain).params
    canonical, transforms = adaptation.train_adaptively(pooled, Batch(x, y), adaptation.FMLLR(1.0))
    assert transforms.shape == (10, N_FEATURES, N_FEATURES + 1)
    new_x, new_y, _ = draw_speakers(rng, source, 1, 3000)
    true_loss, canonical_loss, pooled_loss = (
        adaptation.adapt_gmm(params, Batch(new_x[0], new_y[0]), adaptation.FMLLR(1.0)).loss
        for params in (source, canonical, pooled)
    )
    assert canonical_loss < true_loss + 0.03 < pooled_loss - 0.1
