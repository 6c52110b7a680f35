"""The parameters of a hidden Markov model, and their estimation from labelled frames. Runs traced and in NumPy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from moejax.core.tree import AnyArray, get_namespace

#: The weights, in segments, with which a state's transitions and durations are shrunk towards those of all states.
TRANSITION_PRIOR, DURATION_PRIOR = 10.0, 10.0


class Durations(NamedTuple):
    """Whether a state is left after its first, second, ... frame. The last column serves every later frame.

    Attributes:
        log_exit: The log probability of leaving, `(n_states, n_durations)`.
        log_stay: That of staying, in the same shape.
    """

    log_exit: AnyArray
    log_stay: AnyArray


class HMM(NamedTuple):
    """A Markov chain over states.

    Attributes:
        log_initial: `(n_states,)`.
        log_transitions: From each row's state to each column's, `(n_states, n_states)`.
        durations: If given, transitions occur only where a state is left. Otherwise one occurs at every frame.
    """

    log_initial: AnyArray
    log_transitions: AnyArray
    durations: Durations | None = None


def _count_cells(rows: AnyArray, columns: AnyArray, weight: AnyArray, shape: tuple[int, int]) -> AnyArray:
    cells, size = rows * shape[1] + columns, shape[0] * shape[1]
    if get_namespace(cells, weight) is np:
        return np.bincount(cells, weight, size).reshape(shape)
    return jnp.bincount(cells, weight * 1.0, length=size).reshape(shape)


def estimate_hmm(states: AnyArray, is_first: AnyArray, n_states: int, n_durations: int = 12) -> HMM:
    """Estimate smoothed transitions and durations from consecutive labelled utterances.

    Args:
        states: Each frame's state, integers `(n_frames,)`.
        is_first: Whether each frame begins an utterance. The first must.
        n_states: The number of states, at least 2; static under `jit`.
        n_durations: Longer durations are modeled as geometric; static under `jit`.

    Returns:
        A model in which no state follows itself, and every other transition and duration is possible.
    """
    xp = get_namespace(states, is_first)
    previous, index = xp.roll(states, 1), xp.arange(len(states))
    is_change = (states != previous) & ~is_first
    age = index - xp.maximum.accumulate(xp.where(is_first | is_change, index, 0))
    age = xp.minimum(age, n_durations - 1)

    entries = _count_cells(0 * states, states, is_first | is_change, (1, n_states)) + 0.5
    background = entries * (1 - xp.eye(n_states))
    transitions = _count_cells(previous, states, is_change, (n_states, n_states))
    transitions = transitions + TRANSITION_PRIOR * background / background.sum(1, keepdims=True)
    # A recording may be cut anywhere, so it can begin with any state.
    initial = (_count_cells(0 * states, states, is_first, (1, n_states)) + TRANSITION_PRIOR * entries / entries.sum())[
        0
    ]

    exits = _count_cells(states, age, xp.roll(is_change, -1), (n_states, n_durations))
    frames = _count_cells(states, age, ~xp.roll(is_first, -1), (n_states, n_durations))
    pooled_hazard = (exits.sum(0, keepdims=True) + 0.1) / (frames.sum(0, keepdims=True) + 1)
    hazard = (exits + DURATION_PRIOR * pooled_hazard) / (frames + DURATION_PRIOR)
    log_stay = xp.log((frames - exits + DURATION_PRIOR * (1 - pooled_hazard)) / (frames + DURATION_PRIOR))
    log_transitions = xp.log(xp.maximum(transitions / transitions.sum(1, keepdims=True), 1e-30))
    return HMM(xp.log(initial / initial.sum()), log_transitions, Durations(xp.log(hazard), log_stay))
