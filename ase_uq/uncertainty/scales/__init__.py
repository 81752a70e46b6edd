"""Error scales: guesses of the size of an error, which calibration turns into bars.

Every module in this folder is imported, so a new scale needs no entry anywhere else.
"""

from importlib import import_module
from pkgutil import iter_modules

from ase_uq.uncertainty.scales.base import SCALES, Scale

__all__ = ["SCALES", "Scale"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
