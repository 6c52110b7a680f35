"""Mixtures of experts as pure functions: models, families, networks, EM, growth and pruning."""

from moejax.moe.class_families import Categorical, SquaredError
from moejax.moe.em import EM
from moejax.moe.families import Binomial, Gamma, Gaussian, NegativeBinomial, Poisson, StudentT
from moejax.moe.family import Family
from moejax.moe.fitting import fit
from moejax.moe.growth import grow, prune
from moejax.moe.inflated_families import UniformNoise, ZeroInflated
from moejax.moe.initialization import init_from_responsibilities
from moejax.moe.model import MixtureOfExperts
from moejax.moe.networks import MLP

__all__ = [
    "EM",
    "MLP",
    "Binomial",
    "Categorical",
    "Family",
    "Gamma",
    "Gaussian",
    "MixtureOfExperts",
    "NegativeBinomial",
    "Poisson",
    "SquaredError",
    "StudentT",
    "UniformNoise",
    "ZeroInflated",
    "fit",
    "grow",
    "init_from_responsibilities",
    "prune",
]
