"""Mixtures of experts, Gaussian-mixture networks and speaker adaptation in JAX.

Names load on first use, so that `moejax --help` and reading a table do not import JAX.
"""

lazy from moejax import adaptation, datasets, gaussian_network, gmm, hmm, moe, optimize, phonetics, plots, speech
lazy from moejax.core.batch import Batch
lazy from moejax.core.solver import Solution, Solver, Status
lazy from moejax.core.solving import select_best, solve
lazy from moejax.core.tree import pytree_dataclass
lazy from moejax.data.tables import read_table
lazy from moejax.estimators.comparison import compare
lazy from moejax.estimators.cross_validation import cross_validate
lazy from moejax.estimators.expert_classifier import MixtureOfExpertsClassifier
lazy from moejax.estimators.expert_regressor import MixtureOfExpertsRegressor
lazy from moejax.estimators.gaussian_mixture import GaussianMixture
lazy from moejax.estimators.gaussian_network import GaussianNetworkClassifier
lazy from moejax.estimators.normalizer import SpeakerNormaliser
lazy from moejax.estimators.speaker_measures import SpeakerMeasures
lazy from moejax.execution.checkpoint import resumable
lazy from moejax.execution.distributed import connect
lazy from moejax.execution.executable_cache import cache_compilations
lazy from moejax.execution.grid import run_grid
lazy from moejax.execution.solving import solve_many
lazy from moejax.report.progress import show_progress
lazy from moejax.serialization.files import load, save

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "GaussianMixture",
    "GaussianNetworkClassifier",
    "MixtureOfExpertsClassifier",
    "MixtureOfExpertsRegressor",
    "Solution",
    "Solver",
    "SpeakerMeasures",
    "SpeakerNormaliser",
    "Status",
    "adaptation",
    "cache_compilations",
    "compare",
    "connect",
    "cross_validate",
    "datasets",
    "gaussian_network",
    "gmm",
    "hmm",
    "load",
    "moe",
    "optimize",
    "phonetics",
    "plots",
    "pytree_dataclass",
    "read_table",
    "resumable",
    "run_grid",
    "save",
    "select_best",
    "show_progress",
    "solve",
    "solve_many",
    "speech",
]
