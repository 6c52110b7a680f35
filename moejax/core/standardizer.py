"""Standardizing features. Runs both traced and in NumPy."""

from typing import NamedTuple

import numpy as np

from moejax.core.tree import AnyArray, get_namespace


class Standardizer(NamedTuple):
    """The map `(x - mean) / std`. A constant feature has `std` 1."""

    mean: AnyArray
    std: AnyArray

    @classmethod
    def fit(cls, x: AnyArray, sample_weight: AnyArray) -> Standardizer:
        """Estimate from weighted `(n_samples, n_features)`. In NumPy the statistics are float64."""
        xp = get_namespace(x, sample_weight)
        dtype = np.float64 if xp is np else x.dtype
        fraction = sample_weight / sample_weight.sum(dtype=dtype)
        # Measuring from one of the samples makes the variance of a constant feature exactly 0.
        origin = x[xp.argmax(sample_weight)].astype(dtype)
        deviations = x - origin[None]
        offset = xp.einsum("n,nd->d", fraction, deviations)
        deviations -= offset[None]
        variance = xp.einsum("n,nd,nd->d", fraction, deviations, deviations)
        return cls(origin + offset, xp.sqrt(xp.where(variance > 0, variance, 1)))

    def transform(self, x: AnyArray) -> AnyArray:
        """Standardize `(n_samples, n_features)`, keeping its dtype."""
        centered = x - self.mean.astype(x.dtype)[None]
        centered /= self.std.astype(x.dtype)[None]
        return centered

    def unscale_coefficients(self, coefficients: AnyArray) -> AnyArray:
        """Convert `(a, b, 1 + n_features)` affine maps of standardized features, intercept first, to raw features."""
        slopes = coefficients[..., 1:] / self.std[None, None]
        intercepts = coefficients[..., :1] - (slopes * self.mean[None, None]).sum(-1, keepdims=True)
        return get_namespace(coefficients, self).concatenate([intercepts, slopes], -1)
