"""Stopping a simulation when its error bars grow."""

from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import Outcome, UncertaintyExceeded

__all__ = ["Guard", "Outcome", "UncertaintyExceeded"]
