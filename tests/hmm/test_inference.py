import itertools

import jax
import numpy as np
import pytest
from hmmlearn.base import BaseHMM
from scipy import special

from moejax import hmm


class GivenEmissions(BaseHMM):
    def _compute_log_likelihood(self, X):
        return X


def score_segments(model, emissions, segments):
    """The log probability of `(state, duration)` pairs, apart from initial and transition probabilities."""
    total, start, (log_exit, log_stay) = 0.0, 0, model.durations
    for state, duration in segments:
        ages = np.minimum(np.arange(duration), log_exit.shape[1] - 1)
        total += emissions[start : start + duration, state].sum()
        total += log_stay[state, ages[:-1]].sum() + log_exit[state, ages[-1]]
        start += duration
    return total


@pytest.fixture
def duration_model(rng):
    return hmm.estimate_hmm(rng.integers(3, size=40).repeat(rng.integers(1, 5, 40))[:60], np.arange(60) % 30 == 0, 3, 3)


def test_padded_utterances_agree_with_hmmlearn(strict, rng):
    reference = GivenEmissions(5)
    reference.startprob_, reference.transmat_ = rng.dirichlet(np.ones(5)), rng.dirichlet(np.ones(5), 5)
    reference.transmat_[0] = [0.5, 0.5, 0, 0, 0]
    with np.errstate(divide="ignore"):
        model = hmm.HMM(np.log(reference.startprob_), np.log(reference.transmat_))
    emissions, lengths = 3 * rng.normal(size=(4, 50, 5)), np.array([50, 1, 17, 33])
    emissions[2, 17:] = np.nan
    paths, posteriors = (
        jax.vmap(function, (None, 0, 0))(model, emissions, lengths) for function in (hmm.viterbi, hmm.forward_backward)
    )
    for index, length in enumerate(lengths):
        log_probability, states = reference.decode(emissions[index, :length])
        assert paths.states[index].tolist() == [*states, *[-1] * (50 - length)]
        np.testing.assert_allclose(paths.log_probability[index], log_probability)
        log_likelihood, expected = reference.score_samples(emissions[index, :length])
        np.testing.assert_allclose(posteriors.log_likelihood[index], log_likelihood)
        np.testing.assert_allclose(
            posteriors.probabilities[index], np.pad(expected, [(0, 50 - length), (0, 0)]), 0, 1e-9
        )


def test_durations_agree_with_enumerating_every_path(strict, rng, duration_model):
    emissions, paths, scores = rng.normal(size=(7, 3)), list(itertools.product(range(3), repeat=7)), []
    for path in paths:
        segments = [(state, len(list(run))) for state, run in itertools.groupby(path)]
        transitions = sum(duration_model.log_transitions[a, b] for (a, _), (b, _) in itertools.pairwise(segments))
        scores.append(
            duration_model.log_initial[path[0]] + transitions + score_segments(duration_model, emissions, segments)
        )
    assert tuple(hmm.viterbi(duration_model, emissions).states.tolist()) == paths[np.argmax(scores)]
    posterior = hmm.forward_backward(duration_model, emissions)
    np.testing.assert_allclose(posterior.log_likelihood, special.logsumexp(scores))
    expected = np.einsum("p,pts->ts", special.softmax(scores), np.eye(3)[np.array(paths)])
    np.testing.assert_allclose(posterior.probabilities, expected, atol=1e-9)


def test_alignment_finds_the_best_boundaries_and_refuses_too_few_frames(strict, rng, duration_model):
    emissions, sequence = rng.normal(size=(14, 3)), [2, 0, 0, 1]
    candidates = [np.diff([0, *cuts, 12]) for cuts in itertools.combinations(range(1, 12), 3)]
    scores = [score_segments(duration_model, emissions, zip(sequence, sizes, strict=True)) for sizes in candidates]
    path = hmm.align(duration_model, emissions, np.array([*sequence, -1]), 12)
    np.testing.assert_allclose(path.log_probability, max(scores))
    sizes = np.bincount(path.states[:12])
    assert score_segments(duration_model, emissions, zip(sequence, sizes, strict=True)) == pytest.approx(max(scores))
    assert hmm.align(duration_model, emissions, np.array([*sequence, -1]), 3).log_probability == -np.inf


def test_estimation_recovers_durations_and_transitions_traced_or_not(rng):
    states = np.tile([0, 0, 1, 1, 1, 1, 2], 3000)
    is_first = np.arange(len(states)) % 700 == 0
    model = hmm.estimate_hmm(states, is_first, 3, 6)
    assert np.exp(model.log_transitions).round(2).tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert np.exp(model.durations.log_exit[1, :4]).round(2).tolist() == [0, 0, 0, 1]
    traced = jax.jit(hmm.estimate_hmm, static_argnums=(2, 3))(states, is_first, 3, 6)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-5), traced, model)
