"""Gradient solvers for any `Model`: L-BFGS, conjugate gradient and every Optax optimizer."""

from moejax.core.model import Model
from moejax.optimize.conjugate_gradient import ConjugateGradient
from moejax.optimize.lbfgs import LBFGS
from moejax.optimize.optax_solver import OptaxSolver

__all__ = ["LBFGS", "ConjugateGradient", "Model", "OptaxSolver"]
