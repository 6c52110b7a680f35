import jax
import numpy as np
import pytest
from scipy import special

from moejax.core.linalg import sum_weighted_terms
from moejax.core.numerics import compute_log_gamma, logaddexp, logsumexp


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_log_gamma_and_its_derivative_equal_scipys(dtype, tolerance):
    z = np.r_[np.geomspace(1e-6, 1e15, 300), np.arange(1, 20), 7.999].astype(dtype)
    with jax.enable_x64(True):
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(compute_log_gamma)))(z)
    assert values.dtype == dtype
    np.testing.assert_allclose(values, special.gammaln(z.astype(float)), tolerance, tolerance)
    np.testing.assert_allclose(slopes, special.digamma(z.astype(float)), tolerance, tolerance)


def test_logaddexp_has_the_right_curvature_at_a_tie():
    first, second = np.float32([0, 3, -200]), np.float32([0, 1, 5])
    np.testing.assert_allclose(logaddexp(first, second), np.logaddexp(first, second), 1e-6)
    curvature = jax.vmap(jax.grad(jax.grad(logaddexp)))(first, second)
    np.testing.assert_allclose(curvature, special.expit(first - second) * special.expit(second - first), atol=1e-6)


def test_logsumexp_of_one_value_is_the_identity():
    values = np.float32([[2, -3]])
    np.testing.assert_array_equal(logsumexp(values), values[0])
    np.testing.assert_array_equal(jax.grad(lambda values: logsumexp(values).sum())(values), [[1, 1]])


@pytest.mark.parametrize("shape", [(3, 2, 64), (3, 2, 50), (40, 64)])
def test_weighted_sums_equal_the_matrix_product(shape):
    generator = np.random.default_rng(0)
    weights, terms = generator.normal(size=shape), generator.normal(size=(5, shape[-1]))
    np.testing.assert_allclose(jax.jit(sum_weighted_terms)(weights, terms), weights @ terms.T, atol=1e-5)
