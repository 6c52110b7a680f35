"""The simulations of Nowlan and Hinton (1991), "Evaluation of Adaptive Mixtures of Competing Experts"."""

from moejax.experiments.nowlan.config import Config, Route
from moejax.experiments.nowlan.tables import reproduce

__all__ = ["Config", "Route", "reproduce"]
