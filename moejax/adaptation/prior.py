"""The prior over speakers: how their component means differ from the source mixture's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from moejax.core.batch import Batch, as_array
from moejax.core.tree import AnyArray, Scalar, get_namespace
from moejax.gmm.distribution import GMMParams, unwhiten
from moejax.gmm.em import e_step

#: Assumed where the training data cannot tell: it corresponds to MAP's customary tau of about 10 samples.
DEFAULT_SPEAKER_VARIANCE_RATIO = 0.1


class SpeakerPrior(NamedTuple):
    """A speaker's means are `means + basis @ v` with `v ~ N(0, I)`, plus an independent residual for each component.

    Attributes:
        basis: The eigenvoices, `(n_components, n_features, rank)`.
        speaker_variance_ratio: The fraction of a component's variance that is that residual.
        effective_sample_ratio: How many independent samples one sample is worth. Adjacent frames are correlated.
    """

    basis: AnyArray
    speaker_variance_ratio: Scalar = DEFAULT_SPEAKER_VARIANCE_RATIO
    effective_sample_ratio: Scalar = 1.0


class SpeakerSubspace(NamedTuple):
    """Probabilistic PCA of the speakers' offsets.

    Attributes:
        basis: Maps a standard normal vector to offsets, `(n_components, n_features, rank)`.
        vectors: Each training speaker's standardized coordinates, `(n_speakers, rank)`.
        offsets: Each training speaker's denoised offsets, `(n_speakers, n_components, n_features)`.
    """

    basis: AnyArray
    vectors: AnyArray
    offsets: AnyArray


def fit_speaker_subspace(offsets: AnyArray, counts: AnyArray, rank: int) -> SpeakerSubspace:
    """Fit whitened `offsets` of the speakers' means, based on `counts` samples each. Runs traced and in NumPy.

    References:
        Tipping and Bishop (1999).
    """
    xp, (n_speakers, n_components, n_features) = get_namespace(offsets, counts), offsets.shape
    # Means of few samples are noisy, and count for less.
    median_count = xp.nanmedian(xp.where(counts > 0, counts, xp.nan))
    reliability = xp.sqrt(counts / (counts + median_count / 2))[..., None]
    scores, singular_values, axes = xp.linalg.svd((reliability * offsets).reshape(n_speakers, -1), full_matrices=False)
    variances = singular_values**2 / n_speakers + 1e-12
    residual_variances = variances[rank : n_speakers - 1]
    noise = xp.minimum(residual_variances.mean() if len(residual_variances) else 0, variances[:rank])
    axes = axes[:rank].reshape(rank, n_components, n_features) / xp.maximum(reliability.mean(0), 1e-3)[None]
    axes = axes.transpose(1, 2, 0)
    # Each direction loses all but the noise, so that the remaining variance is unbiased.
    denoised_scores = scores[:, :rank] * (singular_values[:rank] * (1 - xp.sqrt(noise / variances[:rank])))[None]
    return SpeakerSubspace(
        axes * xp.sqrt(variances[:rank] - noise)[None, None],
        scores[:, :rank] * n_speakers**0.5,
        xp.einsum("kdr,sr->skd", axes, denoised_scores),
    )


def estimate_speaker_prior(
    params: GMMParams,
    x: Float[Array, "n_speakers n_samples n_features"],
    rank: int,
    sample_weight: Float[Array, "n_speakers n_samples"] | None = None,
) -> SpeakerPrior:
    """Learn eigenvoices from training speakers, whose samples are aligned with the mixture by one E-step.

    Args:
        params: The speaker-independent mixture.
        x: Each training speaker's samples.
        rank: The number of eigenvoices; static under `jit`.
        sample_weight: 0 for the padding of speakers with fewer samples.

    Returns:
        A prior for `Eigenvoices` or `Cascade`.

    References:
        Kuhn, Junqua, Nguyen and Niedzielski (2000).
    """
    x = as_array(x)
    if x.ndim != 3 or not 1 <= rank < len(x) or rank > params.means.size:
        raise ValueError(f"x must be (n_speakers, n_samples, n_features) with n_speakers > rank={rank}; got {x.shape}.")
    statistics = jax.vmap(e_step, (None, 0))(params, Batch(x, sample_weight=sample_weight))
    offsets = statistics.first_moment / jnp.maximum(statistics.count, 1e-10)[..., None]
    return SpeakerPrior(unwhiten(params, fit_speaker_subspace(offsets, statistics.count, rank).basis))
