"""The methods that move every component by a shared affine map: MLLR for the means, and fMLLR for the features."""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.adaptation.method import Estimate, Method, SpeakerSummary
from moejax.adaptation.statistics import SpeakerStatistics, compute_mean_shifts
from moejax.core.linalg import cholesky, einsum, invert_lower, invert_positive, matmul, triangularize
from moejax.core.numerics import prepend_ones
from moejax.core.tree import AnyArray, Scalar, pytree_dataclass, static_field
from moejax.gmm.distribution import GMMParams, convert_to_full, get_covariances, whiten
from moejax.gmm.initialization import UNIFORM_RANGE, get_draw_shape
from moejax.gmm.kmeans import cluster_samples, compute_squared_distances

#: The conjugate-gradient iterations in one M-step of fMLLR.
N_FMLLR_ITERATIONS = 25


def create_identity_transform(source: GMMParams) -> Array:
    return jnp.eye(source.means.shape[1], source.means.shape[1] + 1, 1, source.means.dtype)


def apply_transform(transform: Array, x: Array) -> Array:
    """Apply an affine map.

    Args:
        transform: `(n_features, 1 + n_features)`, with the offset in its first column.
        x: `(n_samples, n_features)`.

    Returns:
        The mapped samples.
    """
    return matmul(transform, prepend_ones(jnp.asarray(x).T)).T


def estimate_mean_change(source: GMMParams, statistics: SpeakerStatistics, strength: Scalar, variance: Array) -> Array:
    """Return the affine map from each mean to its most probable change. `variance` scales the prior's features."""
    feature_std, center = jnp.sqrt(variance)[None], einsum("k,kd->d", source.weights, source.means)
    centered = (source.means - center[None]) / feature_std
    radius = jnp.sqrt(1e-10 + (source.weights * (centered**2).sum(1)).sum())
    regressors = prepend_ones((centered / radius).T)
    whitening = convert_to_full(source).whitening * feature_std[None]
    precisions = einsum("kij,kil->kjl", whitening, whitening) * statistics.count[:, None, None]

    def project_shifts(shifts: Array) -> Array:
        return einsum("kd,rk->dr", (precisions * shifts[:, None]).sum(2), regressors)

    # The normal matrix has n_features^4 entries, so it is applied and never formed.
    change, _ = jax.scipy.sparse.linalg.cg(
        lambda change: project_shifts(einsum("dr,rk->kd", change, regressors)) + strength * change,
        project_shifts(compute_mean_shifts(source, statistics) / feature_std),
        maxiter=60,
    )
    slopes = change[:, 1:] / (radius * feature_std)
    return jnp.hstack([change[:, :1] - matmul(slopes, center)[:, None], slopes]) * feature_std.T


def cluster_components(params: GMMParams, n_classes: int) -> Array:
    """Group components into regression classes by k-means on their means, in units of the typical variance.

    Args:
        params: The mixture.
        n_classes: The number of classes; static under `jit`.

    Returns:
        Each component's class, for `MLLR`.
    """
    params = jax.tree.map(jnp.asarray, params)
    z = (params.means * jax.lax.rsqrt(Method().get_feature_variance(params))[None]).T
    uniforms = np.random.default_rng(0).uniform(*UNIFORM_RANGE, get_draw_shape(n_classes)).astype(z.dtype)
    centers = cluster_samples(z, params.weights, jnp.asarray(uniforms), n_classes, True, 50).centers
    return compute_squared_distances(centers, z).argmin(0)


@pytree_dataclass
class MLLR(Method):
    """Maximum likelihood linear regression: one affine map of all the means, with a normal prior at the identity.

    With regression classes each class has a map of its own, whose prior is centered on the shared one. A class
    without samples therefore follows the others.

    Args:
        strength: The weight of the prior, in samples.
        regression_classes: Each component's class, as from `cluster_components`.
        n_regression_classes: The number of those classes.

    References:
        Leggetter and Woodland (1995); Gales (1996).
    """

    strength: Scalar = 30.0
    _: KW_ONLY
    regression_classes: AnyArray = None
    n_regression_classes: int = static_field(default=1)

    def validate(self, source: GMMParams) -> None:
        expected = source.weights.shape if self.n_regression_classes > 1 else ()
        if jnp.shape(0 if self.regression_classes is None else self.regression_classes) != expected:
            raise ValueError(
                f"regression_classes must have shape {source.weights.shape}, and needs n_regression_classes above 1."
            )

    def create_summary(self, source: GMMParams) -> SpeakerSummary:
        return SpeakerSummary(
            mean_transforms=jnp.stack([create_identity_transform(source)] * self.n_regression_classes)
        )

    def estimate(self, source: GMMParams, statistics: SpeakerStatistics, component_labels: Array) -> Estimate:
        variance, identity = self.get_feature_variance(source), create_identity_transform(source)
        shared = identity + estimate_mean_change(source, statistics, self.strength, variance)
        moved = source._replace(means=apply_transform(shared, source.means))
        if self.regression_classes is None:
            return Estimate(moved, moved, summary=SpeakerSummary(mean_transforms=shared[None]))

        def refine(index: Array) -> Array:
            is_member = self.regression_classes == index
            own = SpeakerStatistics(statistics.count * is_member, statistics.total * is_member[:, None])
            change = estimate_mean_change(moved, own, self.strength, variance)
            return shared + matmul(change, jnp.vstack([jnp.eye(1, len(shared) + 1, dtype=shared.dtype), shared]))

        transforms = jax.lax.map(refine, jnp.arange(self.n_regression_classes, dtype=shared.dtype))
        own_transforms = transforms[self.regression_classes.astype(jnp.int32)]
        adapted = source._replace(means=einsum("kdr,rk->kd", own_transforms, prepend_ones(source.means.T)))
        return Estimate(adapted, adapted, summary=SpeakerSummary(mean_transforms=transforms))


def _maximize_transform(precisions: Array, means: Array, scatter: Array) -> Array:
    """Maximize `n log |A| - sum |W (1, x) - mean|^2 / 2` over `W = [b, A]`, in each component's metric.

    `scatter` is each component's sum of `(1, x)(1, x)'`, in coordinates in which the typical precision is about 1.
    """
    n_features, total = means.shape[1], scatter[:, 0, 0].sum()
    linear_term = einsum("ki,kr->ir", einsum("kij,kj->ki", precisions, means), scatter[:, 0])
    left_preconditioner = invert_positive(einsum("k,kij->ij", scatter[:, 0, 0] / total, precisions))
    identity = jnp.eye(n_features, n_features + 1, 1, means.dtype)
    right_preconditioner = invert_positive(scatter.sum(0) + total * matmul(identity.T, identity))

    def apply_quadratic(transform: Array) -> Array:
        return einsum("kij,kjr->ir", precisions, einsum("js,ksr->kjr", transform, scatter))

    def ascend(carry: tuple, _: None) -> tuple[tuple, None]:
        transform, quadratic_term, direction, previous_gradient, previous_norm = carry
        inverse = matmul(invert_positive(matmul(transform[:, 1:].T, transform[:, 1:])), transform[:, 1:].T)
        gradient = total * matmul(inverse.T, identity) + linear_term - quadratic_term
        scaled = matmul(matmul(left_preconditioner, gradient), right_preconditioner)
        beta = jnp.maximum(0, jnp.sum(scaled * (gradient - previous_gradient)) / previous_norm)
        direction = scaled + beta * direction
        relative, curvature = matmul(inverse, direction[:, 1:]), apply_quadratic(direction)
        # Newton's step along the line, short enough that the matrix cannot become singular.
        second_derivative = jnp.sum(direction * curvature) + total * jnp.maximum(jnp.sum(relative * relative.T), 0)
        step = jnp.sum(gradient * direction) / (second_derivative + 1e-30)
        step *= jax.lax.rsqrt(jnp.maximum(1, 4 * step**2 * jnp.sum(relative**2)))
        norm = jnp.sum(scaled * gradient) + 1e-30
        return (transform + step * direction, quadratic_term + step * curvature, direction, gradient, norm), None

    carry = identity, apply_quadratic(identity), 0 * identity, 0 * identity, jnp.ones((), means.dtype)
    return jax.lax.scan(ascend, carry, length=N_FMLLR_ITERATIONS)[0][0]


def estimate_feature_transform(source: GMMParams, statistics: SpeakerStatistics, strength: Scalar) -> Array:
    """Return fMLLR's map of the features, after adding `strength` pseudo-samples from the full-covariance `source`."""
    center = einsum("k,kd->d", source.weights, source.means)
    root = cholesky(einsum("k,kij->ij", source.weights, get_covariances(source)))
    to_white, n_features = invert_lower(root), len(center)
    means = matmul(source.means - center[None], to_white.T)
    whitening = einsum("kij,jl->kil", source.whitening, root)

    # Each component's sums of (1, z)(1, z)' in its own whitened coordinates, and the map from those to the shared ones.
    count = statistics.count
    first_moment = whiten(source, (statistics.total - count[:, None] * source.means)[..., None])
    top_row = jnp.concatenate([count[:, None, None], first_moment.mT], 2)
    moments = jnp.concatenate([top_row, jnp.concatenate([first_moment, statistics.second_moment], 2)], 1)
    identity = jnp.eye(n_features + 1, dtype=means.dtype)
    moments += ((strength + 1e-6) * source.weights)[:, None, None] * identity[None]
    to_shared = jnp.concatenate([means[..., None], invert_lower(whitening)], 2)
    to_shared = jnp.concatenate([jnp.broadcast_to(identity[None, :1], top_row.shape), to_shared], 1)

    scatter = matmul(matmul(to_shared, moments), to_shared.mT)
    white_transform = _maximize_transform(matmul(whitening.mT, whitening), means, scatter)
    matrix = matmul(matmul(root, white_transform[:, 1:]), to_white)
    return jnp.hstack([(center + matmul(root, white_transform[:, 0]) - matmul(matrix, center))[:, None], matrix])


def absorb_feature_transform(params: GMMParams, transform: Array) -> GMMParams:
    """Return the mixture of the samples whose image under `transform` follows the full-covariance `params`."""
    offset, matrix = transform[:, 0], transform[:, 1:]
    inverse = matmul(invert_positive(matmul(matrix.T, matrix)), matrix.T)
    whitening = triangularize(einsum("kij,jl->kil", params.whitening, matrix))
    return GMMParams(params.weights, matmul(params.means - offset[None], inverse.T), whitening)


@pytree_dataclass
class FMLLR(Method):
    """Feature-space, or constrained, MLLR: the affine map under which the speaker's samples best fit the mixture.

    It changes the covariances with the means, so the adapted mixture has full covariances whatever the source has.

    Args:
        strength: The weight, in samples, of a prior at the identity.

    References:
        Gales (1998); Povey and Saon (2006).
    """

    strength: Scalar = 30.0

    @property
    def updates_covariances(self) -> bool:
        return True

    def prepare_source(self, source: GMMParams) -> GMMParams:
        return convert_to_full(source)

    def create_summary(self, source: GMMParams) -> SpeakerSummary:
        return SpeakerSummary(feature_transform=create_identity_transform(source))

    def estimate(self, source: GMMParams, statistics: SpeakerStatistics, component_labels: Array) -> Estimate:
        transform = estimate_feature_transform(source, statistics, self.strength)
        adapted = absorb_feature_transform(source, transform)
        return Estimate(adapted, adapted, summary=SpeakerSummary(feature_transform=transform))
