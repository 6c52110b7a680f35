"""Speaker-adaptive training: a mixture of what remains after each speaker's own fMLLR transform."""

import jax
import jax.numpy as jnp

from moejax.adaptation.componentwise import MAP, UPDATABLE_PARAMETERS
from moejax.adaptation.em import adapt_gmm, summarize_speaker
from moejax.adaptation.linear import FMLLR, apply_transform
from moejax.core.batch import Batch, as_array
from moejax.core.tree import AnyArray, Scalar
from moejax.gmm.distribution import GMMParams


def train_adaptively(
    params: GMMParams,
    speakers: Batch,
    method: FMLLR = FMLLR(),
    *,
    n_rounds: int = 4,
    tau: Scalar = 1.0,
    component_labels: AnyArray = None,
) -> tuple[GMMParams, jax.Array]:
    """Alternate between every speaker's transform and the mixture of all the transformed samples.

    Args:
        params: The speaker-independent mixture.
        speakers: `x` and optionally `y` and `sample_weight`, each with a leading speaker axis.
        method: Estimates the transforms. Adapt the result to a new speaker with the same method.
        n_rounds: The number of alternations; static under `jit`.
        tau: The weight, in samples, with which each component is held at its previous value in one round.
        component_labels: As for `adapt_gmm`.

    Returns:
        The canonical mixture, and the transforms `(n_speakers, n_features, 1 + n_features)` on which it was trained.

    References:
        Anastasakos, McDonough, Schwartz and Makhoul (1996); Gales (1998).
    """
    speakers = jax.tree.map(jnp.asarray, Batch(*map(as_array, speakers[:3])))
    if speakers.x.ndim != 3 or n_rounds < 1:
        raise ValueError(
            f"x must be (n_speakers, n_samples, n_features) and n_rounds positive; got {speakers.x.shape}, {n_rounds}."
        )
    retrain = MAP(tau, update=UPDATABLE_PARAMETERS, max_steps=3)

    def run_round(canonical: GMMParams, _: None) -> tuple[GMMParams, jax.Array]:
        def estimate_transform(batch: Batch) -> jax.Array:
            return summarize_speaker(
                canonical, batch, method, component_labels=component_labels
            ).params.feature_transform

        transforms = jax.vmap(estimate_transform)(speakers)
        normalized = speakers._replace(x=jax.vmap(apply_transform)(transforms, speakers.x))
        pooled = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), normalized)
        return adapt_gmm(canonical, pooled, retrain, component_labels=component_labels).params, transforms

    canonical, transforms = jax.lax.scan(run_round, jax.tree.map(jnp.asarray, params), length=n_rounds)
    return canonical, transforms[-1]
