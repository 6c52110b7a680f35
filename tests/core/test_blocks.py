"""Block reduction and the numerical primitives."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from moejax.core.blocks import Blocks, reduce_blocks
from moejax.core.numerics import logsumexp


@pytest.mark.parametrize("blocks_per_iteration", [1, 2, 4, 8])
def test_a_reduction_reads_only_the_blocks_in_its_span(blocks_per_iteration):
    blocks = Blocks(np.array([[1.0], [2], [4], [np.nan]]), 10, 13, blocks_per_iteration)
    assert [reduce_blocks(jnp.sum, blocks, span) for span in (None, (11, 99), (0, 10))] == [7, 6, 0]


def test_logsumexp_and_its_gradient_keep_double_precision(strict, rng):
    values = 3 * rng.normal(size=(7, 50)) + 1000
    chex.assert_trees_all_close(logsumexp(values) - 1000, special.logsumexp(values - 1000, 0), atol=1e-12, rtol=0)
    chex.assert_trees_all_close(jax.grad(lambda v: logsumexp(v).sum())(values), special.softmax(values, 0), rtol=1e-12)
