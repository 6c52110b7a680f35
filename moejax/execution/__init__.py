"""Running many fits on every core, device and host. This package knows no model."""

from moejax.execution.packing import Segments
from moejax.execution.planning import Plan

__all__ = ["Plan", "Segments"]
