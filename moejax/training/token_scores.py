"""How well each sample fits a Gaussian network: its density, and its distance from each class."""

from typing import Literal

import jax
import numpy as np
lazy import scipy.special

from moejax.core.numerics import logsumexp, sum_squares
from moejax.core.tree import tree_stack, tree_take
from moejax.execution.mapping import map_runs, map_samples
from moejax.gaussian_network.distances import merge_unit_nodes
from moejax.gaussian_network.transform import FeatureTransform
from moejax.gmm.distribution import GMMParams
from moejax.gmm.kernels import WhitenedKernel
from moejax.gmm.subspace_kernel import SubspaceKernel
from moejax.training.network_missing import get_input_kernel, has_missing, project_incomplete
from moejax.training.network_state import FittedNetwork

type Score = Literal["log_density", "squared_distances", "log_joint"]


def _score_block(kernel: WhitenedKernel, name: Score, nodes: GMMParams, z: jax.Array) -> jax.Array:
    log_joint, intermediates = kernel.evaluate(kernel.prepare(nodes), z.T)
    if name == "squared_distances":
        return sum_squares(intermediates[0] if isinstance(kernel, SubspaceKernel) else intermediates).T
    return logsumexp(log_joint) if name == "log_density" else log_joint.T


def score_nodes(name: Score, transform: FeatureTransform, nodes: GMMParams, x: np.ndarray) -> np.ndarray:
    """Score samples in the space of the Gaussians, integrating over the features that they lack."""
    z = project_incomplete(transform, x)
    kernel = get_input_kernel(z, nodes.means.shape[1], WhitenedKernel())
    return map_samples(_score_block, (kernel, name), nodes, z, kernel.count_sample_values(nodes), z.dtype)


def compute_log_densities(transform: FeatureTransform, nodes: GMMParams, x: np.ndarray) -> np.ndarray:
    """Return the log density of the observed features; if the projection drops any direction, that of its image."""
    log_densities = score_nodes("log_density", transform, nodes, x)
    if transform.projection.shape[0] < transform.projection.shape[1]:
        return log_densities
    divisors = transform.std
    if transform.log_threshold is not None:
        divisors = divisors * np.where(transform.log_threshold > 0, np.maximum(x, transform.log_threshold), 1)
    log_jacobian = np.linalg.slogdet(transform.projection)[1] - np.where(np.isnan(x), 0, np.log(divisors)).sum(1)
    return log_densities + log_jacobian


def compute_class_distances(network: FittedNetwork, nodes: GMMParams, x: np.ndarray) -> np.ndarray:
    """Return the Mahalanobis distance from the nearest unit of each class, `(n_samples, n_classes)`."""
    labels, n_classes, fractions = network.unit_classes
    units = map_runs(merge_unit_nodes, (), (tree_stack([nodes]),), nodes.means.dtype, (len(labels),))
    squares = score_nodes("squared_distances", network.transform, tree_take(units, 0), x).T
    is_member = labels[:, None] == np.arange(n_classes) if fractions is None else fractions > 0
    # Classes come first in memory, so that NumPy's reductions over them run along the samples.
    return np.sqrt([squares[members].min(0, initial=np.inf) for members in is_member.T]).T


def compute_distance_limits(transform: FeatureTransform, x: np.ndarray, false_alarm_rate: float) -> np.ndarray:
    """Return the distance that a Gaussian sample with each row's observed features exceeds at this rate."""
    n_missing = (np.isnan(x) & transform.projection.any(0)).sum(1) if has_missing(x) else np.zeros(len(x), int)
    freedom = len(transform.projection) - n_missing
    limits = scipy.special.chdtri(np.arange(1, len(transform.projection) + 1), false_alarm_rate)
    return np.sqrt(np.r_[np.inf, limits])[np.maximum(freedom, 0)]
