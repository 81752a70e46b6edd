"""Stopping a simulation when its error bars grow."""

from ase_uq.guard.guard import Guard
from ase_uq.guard.observer import Outcome, UncertaintyExceeded

__all__ = ["Guard", "Outcome", "UncertaintyExceeded"]
