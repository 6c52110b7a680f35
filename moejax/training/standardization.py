"""The features that experts and gates receive: standardized, without redundant columns, in a canonical order.

A fit then depends neither on the units or order of the user's columns nor on constant or aliased ones.
"""

from typing import Any, NamedTuple

import numpy as np

from moejax.core.batch import Batch
from moejax.core.blocks import iterate_chunks
from moejax.core.numerics import get_term_pairs
from moejax.core.standardizer import Standardizer
from moejax.execution.storage import build_rows, iterate_row_chunks
from moejax.moe.model import MixtureOfExperts
from moejax.moe.networks import MLP

#: A column is aliased if the earlier ones leave less than this fraction of its variance unexplained.
ALIAS_TOLERANCE = {np.dtype(np.float32): 1e-9, np.dtype(np.float64): 1e-12}
#: Linear models without a penalty are whitened if some column has less unexplained variance than this.
WHITENING_THRESHOLD = 1e-2
#: Beyond this many columns, only constant ones are dropped.
MAX_ALIAS_SEARCH_COLUMNS = 4096


class FeatureMap(NamedTuple):
    """The map `standardizer.transform(x)[:, indices] @ whitening`. `whitening` may be `None`."""

    standardizer: Standardizer
    indices: np.ndarray
    whitening: np.ndarray | None = None

    def transform(self, x: np.ndarray) -> np.ndarray:
        selected = Standardizer(self.standardizer.mean[self.indices], self.standardizer.std[self.indices])

        def transform_rows(rows: slice) -> np.ndarray:
            z = selected.transform(np.take(x[rows], self.indices, 1))
            return z if self.whitening is None else (z @ self.whitening).astype(x.dtype, copy=False)

        return build_rows(transform_rows, x)

    def unscale_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        """Convert `(a, b, 1 + n)` affine maps, intercept first, to the user's columns. An aliased column gets 0."""
        slopes = coefficients[..., 1:] if self.whitening is None else coefficients[..., 1:] @ self.whitening.T
        expanded = np.zeros((*coefficients.shape[:2], 1 + len(self.standardizer.mean)))
        expanded[..., 0], expanded[..., 1 + self.indices] = coefficients[..., 0], slopes
        return self.standardizer.unscale_coefficients(expanded)


def _find_independent_columns(gram: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns that earlier ones do not explain, and the unexplained fraction of each one's variance."""
    factor, residuals = np.zeros_like(gram), np.zeros(len(gram))
    for column in range(len(gram)):
        remainder = gram[column:, column] - factor[column:, :column] @ factor[column, :column]
        if remainder[0] > tolerance * gram[column, column] > 0:
            factor[column:, column], residuals[column] = (
                remainder / np.sqrt(remainder[0]),
                remainder[0] / gram[column, column],
            )
    return np.flatnonzero(residuals), residuals[residuals > 0]


def _fit_standardizer(x: np.ndarray, weight: np.ndarray) -> Standardizer:
    """Do what `Standardizer.fit` does in bounded memory, for samples of positive weight."""
    chunks, total, origin = iterate_row_chunks(x), weight.sum(dtype=float), x[0].astype(float)
    mean = origin + sum(weight[rows] @ (x[rows] - origin) for rows in chunks) / total
    variance = sum(weight[rows] @ (x[rows] - mean) ** 2 for rows in chunks) / total
    return Standardizer(mean, np.sqrt(np.where(variance > 0, variance, 1)))


def _fit_feature_map(
    x: np.ndarray, weight: np.ndarray, network: object, may_whiten: bool, is_shared: Any = False
) -> FeatureMap:
    """The features that `is_shared` marks come last, and are never mixed with the others."""
    standardizer, n_features = _fit_standardizer(x, weight), x.shape[1]
    is_shared = np.broadcast_to(is_shared, n_features)
    order = np.argsort(is_shared, kind="stable")
    if not isinstance(network, MLP) or n_features == 0:
        return FeatureMap(standardizer, order)  # A user's module may rely on the columns' positions.
    # With few samples any columns are dependent by chance, and under a penalty each still informs the fit.
    searches_aliases = n_features <= MAX_ALIAS_SEARCH_COLUMNS and (may_whiten or np.ceil(weight).sum() > 2 * n_features)
    gram, skewness, variance = (
        np.zeros((n_features * searches_aliases,) * 2),
        np.zeros(n_features),
        np.zeros(n_features),
    )
    for chunk in iterate_chunks(len(x), (1 << 18) // n_features):
        z = standardizer.transform(x[chunk].astype(float, copy=False))
        weighted = z * (weight[chunk] / weight.sum(dtype=float))[:, None]
        skewness += np.einsum("nd,nd,nd->d", weighted, z, z)
        variance += np.einsum("nd,nd->d", weighted, z)
        gram += weighted.T @ z if searches_aliases else 0
    indices, residuals = np.flatnonzero(variance), np.ones(1)
    if searches_aliases:
        independent, residuals = _find_independent_columns(gram[np.ix_(order, order)], ALIAS_TOLERANCE[x.dtype])
        indices = order[independent]
    indices = indices[np.lexsort((skewness[indices].round(6), is_shared[indices]))]
    if not may_whiten or residuals.min(initial=1) > WHITENING_THRESHOLD:
        return FeatureMap(standardizer, indices)
    is_same_kind = is_shared[indices, None] == is_shared[indices]
    variances, axes = np.linalg.eigh(gram[np.ix_(indices, indices)] * is_same_kind)
    return FeatureMap(standardizer, indices, axes / np.sqrt(np.maximum(variances, 1e-15)) @ axes.T * is_same_kind)


class Scaling(NamedTuple):
    """From the user's units to those in which a mixture of experts is trained."""

    x: FeatureMap
    gate_x: FeatureMap
    y: Standardizer

    @classmethod
    def fit(cls, model: MixtureOfExperts, batch: Batch, is_penalized: bool, is_shared: np.ndarray) -> Scaling:
        """Estimate from a canonical batch of samples with positive weight. `is_shared` marks features of `batch.x`."""
        may_whiten, weight, n_targets = model.is_linear and not is_penalized, batch.sample_weight, batch.y.shape[1]
        x_map = _fit_feature_map(batch.x, weight, model.expert, may_whiten, is_shared)
        if batch.gate_x is batch.x and isinstance(model.expert, MLP) == isinstance(model.gate_network, MLP):
            gate_map = x_map
        else:
            gate_map = _fit_feature_map(batch.gate_x, weight, model.gate_network, may_whiten)
        identity = Standardizer(np.zeros(n_targets), np.ones(n_targets))
        return cls(x_map, gate_map, Standardizer.fit(batch.y, weight) if model.family.is_location_scale else identity)

    def transform(self, batch: Batch) -> Batch:
        x = self.x.transform(batch.x)
        gate_x = x if batch.gate_x is batch.x and self.gate_x is self.x else self.gate_x.transform(batch.gate_x)
        return batch._replace(x=x, gate_x=gate_x, y=None if batch.y is None else self.y.transform(batch.y))

    @property
    def log_jacobian(self) -> float:
        """What a log density loses when it is converted to the user's units."""
        return float(np.log(self.y.std).sum())


def count_aliased_quadratic_terms(x: np.ndarray) -> int:
    """Count the squares and products of standardized `x` that other terms determine, as for an indicator column."""
    left, right = get_term_pairs(x.shape[1])
    gram = np.zeros((len(left),) * 2)
    for chunk in iterate_chunks(len(x), (1 << 20) // len(left)):
        augmented = np.c_[np.ones(chunk.stop - chunk.start), x[chunk]]
        terms = augmented[:, left] * augmented[:, right]
        gram += terms.T @ terms
    return len(left) - len(_find_independent_columns(gram, 100 * ALIAS_TOLERANCE[x.dtype])[0])
