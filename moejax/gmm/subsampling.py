"""Small weighted subsamples that depend neither on zero-weight samples nor on how repeats are written.

These functions have static shapes, and run both traced and in NumPy.
"""

import numpy as np

from moejax.core.tree import AnyArray, get_namespace


def compute_sort_keys(z: AnyArray, weight: AnyArray) -> AnyArray:
    """Project standardized `(..., n_features, n_samples)` on a direction with which no lattice of values aligns.

    Each feature's coefficient follows from its rank in skewness, so the keys do not depend on the order of features.
    """
    xp = get_namespace(z, weight)
    coefficients = xp.asarray(np.random.default_rng(0).uniform(1, 2, z.shape[-2]), z.dtype)
    ranks = xp.argsort(xp.argsort(xp.einsum("...dn,...dn,...n->...d", z * z, z, weight), stable=True))
    return (z * coefficients[ranks][..., None]).sum(-2)


def sample_strided(x: AnyArray, weight: AnyArray, size: int) -> tuple[AnyArray, AnyArray]:
    """Return `size` samples, evenly spaced among those of positive weight, with weights of the same total."""
    if len(x) <= size:
        return x, weight
    xp = get_namespace(x, weight)
    rank = xp.cumsum(weight > 0)
    stride = xp.maximum(rank[-1] / size, 1)
    target_ranks = xp.floor(xp.arange(size) * stride) + 1
    indices = xp.minimum(xp.searchsorted(rank, target_ranks.astype(rank.dtype)), len(x) - 1)
    return x[indices], xp.where(target_ranks <= rank[-1], weight[indices] * stride, 0).astype(weight.dtype)


def build_coreset(x: AnyArray, weight: AnyArray, size: int) -> tuple[AnyArray, AnyArray]:
    """Return `size` reweighted samples that do not depend on the order of `x`; any surplus has weight 0.

    If at most `size` samples are distinct, all are kept. Otherwise samples far from the mean are favored, so that
    small clusters survive (Bachem, Lucic and Krause 2018).
    """
    if len(x) <= size:
        return x, weight
    xp = get_namespace(x, weight)
    is_observed = (weight > 0)[:, None] & ~xp.isnan(x)
    fraction = weight / xp.maximum(weight.sum(), 1e-30)
    z = xp.where(is_observed, x, 0).astype(weight.dtype)
    z = xp.where(is_observed, z - xp.einsum("n,nd->d", fraction, z)[None], 0)
    variance = xp.einsum("n,nd,nd->d", fraction, z, z)
    z = z / xp.sqrt(xp.where(variance > 0, variance, 1))[None]
    keys = xp.where(weight > 0, compute_sort_keys(z.T, weight), xp.inf)
    order = xp.argsort(keys)
    keys, sorted_weight = keys[order], weight[order]

    distinct_rank = xp.cumsum(xp.append(keys[1:] != keys[:-1], True) & (sorted_weight > 0))
    distinct = xp.minimum(xp.searchsorted(distinct_rank, xp.arange(1, size + 1)), len(x) - 1)
    distinct_weight = xp.diff(xp.cumsum(sorted_weight)[distinct], prepend=0)

    importance = (x.shape[1] + xp.einsum("nd,nd->n", z, z))[order]
    cumulative = xp.cumsum(sorted_weight * importance)
    interval = cumulative[-1] / size
    sampled = xp.minimum(xp.searchsorted(cumulative, (xp.arange(size) + 0.5) * interval), len(x) - 1)

    keeps_all = distinct_rank[-1] <= size
    indices = order[xp.where(keeps_all, distinct, sampled)]
    return x[indices], xp.where(keeps_all, distinct_weight, interval / importance[sampled]).astype(weight.dtype)
