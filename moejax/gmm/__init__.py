"""Gaussian mixtures as pure functions: densities, sampling, initialization and EM."""

from moejax.gmm.distribution import GMMParams, create_params, get_covariances, log_prob, predict_proba, sample
from moejax.gmm.em import EM, e_step, fit
from moejax.gmm.initialization import init_params
from moejax.gmm.kernels import QuadraticKernel, WhitenedKernel
from moejax.gmm.sparse_kernel import SparseKernel
from moejax.gmm.statistics import Statistics, m_step

__all__ = [
    "EM",
    "GMMParams",
    "QuadraticKernel",
    "SparseKernel",
    "Statistics",
    "WhitenedKernel",
    "create_params",
    "e_step",
    "fit",
    "get_covariances",
    "init_params",
    "log_prob",
    "m_step",
    "predict_proba",
    "sample",
]
