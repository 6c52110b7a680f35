"""Bijl and Fallside's Gaussian network as pure functions: per-class mixtures, a readout and speaker adaptation."""

from moejax.gaussian_network.network import NetworkParams, adapt, compute_distances, fit, predict, predict_proba
from moejax.gaussian_network.perceptron import QuadraticPerceptron, convert_mixture
from moejax.gaussian_network.transform import FeatureTransform

__all__ = [
    "FeatureTransform",
    "NetworkParams",
    "QuadraticPerceptron",
    "adapt",
    "compute_distances",
    "convert_mixture",
    "fit",
    "predict",
    "predict_proba",
]
