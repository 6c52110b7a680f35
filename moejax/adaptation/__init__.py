"""Adapting a Gaussian mixture to a speaker, as pure functions. The source mixture is never changed."""

from moejax.adaptation.adaptive_training import train_adaptively
from moejax.adaptation.componentwise import MAP, ML
from moejax.adaptation.eigenvoices import Cascade, Eigenvoices
from moejax.adaptation.em import adapt_gmm, summarize_speaker
from moejax.adaptation.linear import FMLLR, MLLR, apply_transform, cluster_components
from moejax.adaptation.method import Method, SpeakerSummary
from moejax.adaptation.prior import SpeakerPrior, estimate_speaker_prior

__all__ = [
    "FMLLR",
    "MAP",
    "ML",
    "MLLR",
    "Cascade",
    "Eigenvoices",
    "Method",
    "SpeakerPrior",
    "SpeakerSummary",
    "adapt_gmm",
    "apply_transform",
    "cluster_components",
    "estimate_speaker_prior",
    "summarize_speaker",
    "train_adaptively",
]
