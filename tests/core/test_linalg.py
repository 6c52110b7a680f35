"""The factorizations that replace batched LAPACK."""

import chex
import jax
import jax.test_util
import numpy as np
import pytest

from moejax.core.linalg import cholesky, solve_cholesky, solve_lower


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_factorizations_match_numpy_and_differentiate(strict, rng, size):
    roots, right = rng.normal(size=(2, 3, size, 20)), rng.normal(size=(2, 3, size, 4))
    matrices = roots @ roots.mT
    factors = jax.jit(jax.vmap(cholesky))(matrices)
    chex.assert_trees_all_close(factors, np.linalg.cholesky(matrices))
    chex.assert_trees_all_close(solve_lower(factors, right), np.linalg.solve(factors, right))
    chex.assert_trees_all_close(solve_cholesky(factors, right[..., 0]), np.linalg.solve(matrices, right)[..., 0])
    jax.test_util.check_grads(jax.jit(lambda r: solve_lower(cholesky(r @ r.mT), right)), (roots,), 1, ["rev"])


def test_lapack_never_gets_a_stack_which_could_deadlock():
    text = jax.jit(jax.vmap(lambda a: solve_lower(cholesky(a), a))).trace(np.ones((4, 5, 9, 9), np.float32))
    calls = [line for line in text.lower(lowering_platforms=("cpu",)).as_text().splitlines() if "@lapack" in line]
    assert len(calls) == 2 and all("tensor<9x9xf32>" in line and "x9x9x" not in line for line in calls)
