"""The experiments of Bijl and Fallside (1990), "Using Probabilistically Conditioned Neural Networks"."""

from moejax.experiments.bijl.config import Config
from moejax.experiments.bijl.experiments import reproduce

__all__ = ["Config", "reproduce"]
