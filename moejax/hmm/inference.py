"""Viterbi, forced alignment and forward-backward. Each takes one utterance; `vmap` with `length` takes many.

A state with durations is a chain of substates, one for each frame of its age, that share its emission.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from moejax.core.batch import check_features
from moejax.core.linalg import matmul
from moejax.core.numerics import LOG_ZERO, logaddexp, logsumexp, normalize_log_joint
from moejax.core.tree import AnyArray, Scalar
from moejax.hmm.model import HMM, Durations


class Path(NamedTuple):
    """Each frame's state, with -1 beyond the utterance's length, and the joint log probability of that sequence."""

    states: AnyArray
    log_probability: AnyArray


class Posterior(NamedTuple):
    """Each frame's probability of each state, with 0 beyond the utterance's length, and the log-likelihood."""

    probabilities: AnyArray
    log_likelihood: AnyArray


class _Trellis(NamedTuple):
    """For each frame and state, the best score with which it can be left there, and the frame at which it began."""

    exit_scores: Array
    entry_frames: Array


def _prepare(model: HMM, log_emissions: AnyArray, length: Scalar) -> tuple[Any, Array, Array]:
    """Check the shapes. Return finite values, durations with the age first, and whether each frame is in range."""
    n_states = jnp.shape(model.log_initial)[-1]
    if jnp.shape(model.log_transitions) != (n_states, n_states):
        raise ValueError(
            f"log_transitions must have shape {(n_states, n_states)}; got {jnp.shape(model.log_transitions)}."
        )
    log_emissions = jnp.asarray(check_features(log_emissions, n_states, "log_emissions"))
    dtype, n_frames = jnp.result_type(log_emissions, float), len(log_emissions)
    durations = model.durations or Durations(jnp.zeros((n_states, 1)), jnp.full((n_states, 1), LOG_ZERO))
    model = model._replace(durations=Durations(*(jnp.asarray(values).T for values in durations)))
    is_valid = jnp.arange(n_frames) < (n_frames if length is None else length)
    log_emissions = jnp.where(is_valid[:, None], log_emissions, 0)
    model, log_emissions = jax.tree.map(
        lambda leaf: jnp.maximum(jnp.asarray(leaf, dtype), LOG_ZERO), (model, log_emissions)
    )
    return model, log_emissions, is_valid


def _advance_ages(entering: Array, staying: Array) -> tuple[Array, Array]:
    """Return the two ways into each age: from the previous age or by entry, and by remaining in the last."""
    is_last = (jnp.arange(len(staying)) == len(staying) - 1)[:, None]
    return jnp.concatenate([entering[None], staying[:-1]]), jnp.where(is_last, staying, LOG_ZERO)


def _select_best(scores: Array, values: Array) -> tuple[Array, Array]:
    """Return the maximum over the first axis and its value. XLA vectorizes two reductions, but not `argmax`."""
    best = scores.max(0)
    return best, jnp.where(scores == best[None], values, -1).max(0)


def _maximize_over_sources(exit_scores: Array, log_transitions: Array) -> Array:
    """Return `max_i exit_scores[i] + log_transitions[i, j]`.

    On a CPU, elementwise maxima of up to 16 overlapping slices are six times as fast as one reduction.
    """
    size = -(-len(exit_scores) // 16)
    starts = [min(start, len(exit_scores) - size) for start in range(0, len(exit_scores), size)]
    parts = [exit_scores[start : start + size, None] + log_transitions[start : start + size] for start in starts]
    return jax.lax.optimization_barrier(reduce(lambda a, b: jnp.where(a > b, a, b), parts)).max(0)


def _fill_trellis(
    log_initial: Array, durations: Any, enter: Callable[[Array], Array], emit: Callable, frames: Array
) -> tuple[_Trellis, Array]:
    """Run Viterbi's recursion. `enter(exit_scores)` scores entering each state, and `emit(frame)` its emission.

    Returns:
        The trellis, and what was subtracted from each frame's scores.
    """

    def advance(carry: tuple, indexed_frame: tuple) -> tuple[tuple, tuple]:
        (entering, scores, entry_frames), (index, frame) = carry, indexed_frame
        older, same = _advance_ages(entering, scores + durations.log_stay)
        entry_frames = jnp.where(
            same > older, entry_frames, jnp.vstack([0 * entry_frames[0] + index, entry_frames[:-1]])
        )
        scores = jnp.maximum(older, same) + emit(frame)[None]
        offset = scores.max()  # Without this, float32 would lose all precision in a long recording.
        scores = jnp.maximum(scores - offset, LOG_ZERO)
        leaving = _Trellis(*_select_best(scores + durations.log_exit, entry_frames))
        return (enter(leaving.exit_scores), scores, entry_frames), (leaving, offset)

    carry = log_initial, jnp.full_like(durations.log_exit, LOG_ZERO), jnp.zeros(durations.log_exit.shape, jnp.int32)
    return jax.lax.scan(advance, carry, (jnp.arange(len(frames), dtype=jnp.int32), frames))[1]


def _trace_back(
    trellis: _Trellis, find_previous: Callable[[Array, Array], Array], last: Array, is_valid: Array
) -> Array:
    """Follow the best path from the state `last`. `find_previous(exit_scores, state)` is a state's predecessor."""

    def retreat(carry: tuple[Array, Array], frame: tuple) -> tuple[tuple[Array, Array], Array]:
        (state, entry_frame), (index, row, is_in_range) = carry, frame
        ends_segment, is_last_segment = is_in_range & (index < entry_frame), entry_frame == len(is_valid)
        state = jnp.where(ends_segment & ~is_last_segment, find_previous(row.exit_scores, state), state)
        entry_frame = jnp.where(ends_segment, row.entry_frames[state], entry_frame)
        return (state, entry_frame), jnp.where(is_in_range, state, -1)

    carry = jnp.asarray(last, jnp.int32), jnp.int32(len(is_valid))
    return jax.lax.scan(retreat, carry, (jnp.arange(len(is_valid)), trellis, is_valid), reverse=True)[1]


@jax.jit
def viterbi(model: HMM, log_emissions: Float[Array, "n_frames n_states"], length: Scalar = None) -> Path:
    """Find the likeliest sequence of states. With durations, the last state is left at the end of the utterance.

    Args:
        model: The transitions and any durations.
        log_emissions: Each state's log density of each frame.
        length: The number of frames that are not padding; by default all.

    Returns:
        The best path.

    Example:
        >>> import jax.numpy as jnp
        >>> from moejax import hmm
        >>> model = hmm.HMM(jnp.log(jnp.array([0.5, 0.5])), jnp.log(jnp.array([[0.9, 0.1], [0.1, 0.9]])))
        >>> evidence = jnp.log(jnp.array([[0.9, 0.1], [0.4, 0.6], [0.9, 0.1], [0.5, 0.5]]))
        >>> hmm.viterbi(model, evidence, length=3).states.tolist()
        [0, 0, 0, -1]

    References:
        Viterbi (1967); Rabiner (1989).
    """
    model, log_emissions, is_valid = _prepare(model, log_emissions, length)

    def enter(exit_scores: Array) -> Array:
        return _maximize_over_sources(exit_scores, model.log_transitions)

    def find_previous(exit_scores: Array, state: Array) -> Array:
        return jnp.argmax(exit_scores + model.log_transitions.T[state]).astype(jnp.int32)

    trellis, offsets = _fill_trellis(model.log_initial, model.durations, enter, lambda frame: frame, log_emissions)
    final_scores = trellis.exit_scores[is_valid.sum() - 1]
    log_probability = jnp.where(is_valid, offsets, 0).sum() + jnp.where(is_valid[0], final_scores.max(), 0)
    return Path(_trace_back(trellis, find_previous, final_scores.argmax(), is_valid), log_probability)


@jax.jit
def align(
    model: HMM,
    log_emissions: Float[Array, "n_frames n_states"],
    sequence: Int[Array, " n_segments"],
    length: Scalar = None,
) -> Path:
    """Find the likeliest boundaries of a known sequence of states. Memory grows with `n_frames * n_segments`.

    Args:
        model: Only its durations are used; without any, all are equally likely.
        log_emissions: Each state's log density of each frame.
        sequence: The states in order, followed by -1 as padding.
        length: The number of frames that are not padding; by default all.

    Returns:
        A path whose `states` are indices into `sequence`. If there are fewer frames than segments they are all -1,
        and the log probability is `-inf`.
    """
    zeros = jnp.zeros((jnp.shape(model.log_initial)[-1], 1))
    model = model._replace(durations=model.durations or Durations(zeros, zeros))
    model, log_emissions, is_valid = _prepare(model, log_emissions, length)
    sequence = jnp.asarray(sequence)
    position, last = jnp.arange(len(sequence)), (sequence >= 0).sum() - 1

    def enter(exit_scores: Array) -> Array:
        return jnp.where((position > 0) & (position <= last), jnp.roll(exit_scores, 1), LOG_ZERO)

    log_initial = jnp.where(position == 0, 0, LOG_ZERO).astype(log_emissions.dtype)
    durations = jax.tree.map(lambda leaf: leaf[:, sequence], model.durations)
    trellis, offsets = _fill_trellis(log_initial, durations, enter, lambda frame: frame[sequence], log_emissions)
    states = _trace_back(trellis, lambda _, state: state - 1, last, is_valid)
    log_probability = jnp.where(is_valid, offsets, 0).sum() + trellis.exit_scores[is_valid.sum() - 1, last]
    is_possible = (last >= 0) & (last < is_valid.sum()) & (log_probability > 0.5 * LOG_ZERO)
    return Path(jnp.where(is_possible, states, -1), jnp.where(is_possible, log_probability, -jnp.inf))


@jax.jit
def forward_backward(model: HMM, log_emissions: Float[Array, "n_frames n_states"], length: Scalar = None) -> Posterior:
    """Compute each frame's posterior over the states, given the whole utterance.

    Transitions are a matrix product, so a path is dropped where it trails the best by 80 nats, or 700 in float64.

    Args:
        model: The transitions and any durations.
        log_emissions: Each state's log density of each frame.
        length: The number of frames that are not padding; by default all.

    Returns:
        The posteriors and the log-likelihood.

    References:
        Baum, Petrie, Soules and Weiss (1970); Eisner (2016).
    """
    has_durations = model.durations is not None
    model, log_emissions, is_valid = _prepare(model, log_emissions, length)
    (log_exit, log_stay), transitions = model.durations, jnp.exp(model.log_transitions)

    @jax.checkpoint
    def advance(carry: tuple[Array, Array], frame: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        scores, same = _advance_ages(carry[0], carry[1] + log_stay)
        if has_durations:
            scores = scores.at[-1].set(logaddexp(scores[-1], same[-1]))
        scores += frame[None]
        offset = jax.lax.stop_gradient(scores.max())
        exit_scores = logsumexp(scores - offset + log_exit)
        total, exits = normalize_log_joint(exit_scores)
        entering = matmul(exits, transitions)
        is_possible = entering > 1e3 * jnp.finfo(entering.dtype).tiny
        entering = jnp.where(is_possible, jnp.log(jnp.where(is_possible, entering, 1)) + total, LOG_ZERO)
        return (entering, scores - offset), (offset, total)

    def run_forward(log_emissions: Array) -> Array:
        carry = model.log_initial, jnp.full_like(log_exit, LOG_ZERO)
        offsets, totals = jax.lax.scan(advance, carry, log_emissions)[1]
        return jnp.where(is_valid, offsets, 0).sum() + jnp.where(is_valid[0], totals[is_valid.sum() - 1], 0)

    # The backward pass is the reverse-mode derivative of the forward pass.
    log_likelihood, probabilities = jax.value_and_grad(run_forward)(log_emissions)
    return Posterior(probabilities, log_likelihood)
