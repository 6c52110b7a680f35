"""Hidden Markov models with optional explicit durations, as pure functions of each frame's log emissions."""

from moejax.hmm.inference import Path, Posterior, align, forward_backward, viterbi
from moejax.hmm.model import HMM, Durations, estimate_hmm

__all__ = ["HMM", "Durations", "Path", "Posterior", "align", "estimate_hmm", "forward_backward", "viterbi"]
