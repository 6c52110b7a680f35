"""What phoneticians measure of a speaker, as pure functions: normalized formants, class moments and their overlap."""

from moejax.phonetics.normalization import compute_bark_differences, compute_formant_spacing, compute_vowel_centroid
from moejax.phonetics.overlap import Moments, bootstrap_moments, compute_affinity, compute_moments, compute_pillai

__all__ = [
    "Moments",
    "bootstrap_moments",
    "compute_affinity",
    "compute_bark_differences",
    "compute_formant_spacing",
    "compute_moments",
    "compute_pillai",
    "compute_vowel_centroid",
]
