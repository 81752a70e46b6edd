"""Signals: what can be measured of a predicted structure without its label.

Every module in this folder is imported, so a new signal needs no entry anywhere else.
"""

from importlib import import_module
from pkgutil import iter_modules

from ase_uq.uncertainty.signals.base import Signals, signal

__all__ = ["Signals", "signal"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
