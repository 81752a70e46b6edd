"""The model electron density of each element, from which GMP features are computed.

An atom's density is a sum of a few Gaussians, ρ(r) = Σ B exp(-β r²), with r in Å. GMP stands for
Gaussian multipole.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers, chemical_symbols

from ase_uq.errors import InputError

DEFAULT_TABLE = Path(__file__).with_name("densities.json")
"""Valence densities of the free atoms from H to Rn, made by `fit_densities.py`."""
DensitySource = str | os.PathLike[str] | Mapping[str, Any] | None
"""The path of a JSON table, its content, or None for the default table."""


class DensityTable:
    """The Gaussians of each element's model density.

    The source holds ``{"elements": {symbol: {"B": [...], "beta": [...]}}}``.
    """

    def __init__(self, source: DensitySource = None) -> None:
        path = None if isinstance(source, Mapping) else Path(source or DEFAULT_TABLE)
        try:
            content: Any = source if path is None else json.loads(path.read_bytes())
            self._gaussians = {
                atomic_numbers[symbol]: np.array([entry["B"], entry["beta"]], dtype=float)
                for symbol, entry in content["elements"].items()
            }
            for number, gaussians in self._gaussians.items():
                _check_gaussians(number, gaussians)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path or 'the mapping'} is not a density table: {error!r}") from None

    @property
    def numbers(self) -> list[int]:
        """The atomic numbers that the table covers."""
        return sorted(self._gaussians)

    def __getitem__(self, number: int) -> np.ndarray:
        """Return B (electrons/Å³) and β (1/Å²) of one element, shape (2, Gaussians)."""
        if number not in self._gaussians:
            raise InputError(
                f"the density table has no {chemical_symbols[number]}; "
                "pass one that does as GMPDescriptor(densities=...)"
            )
        return self._gaussians[number]

    def charge(self, number: int) -> float:
        """Return the integral of one element's density, in electrons."""
        heights, exponents = self[number]
        return float(heights @ (np.pi / exponents) ** 1.5)

    def todict(self) -> dict[str, Any]:
        """Return the table as JSON types, in the form that the constructor reads."""
        return {
            "elements": {
                chemical_symbols[number]: {"B": heights.tolist(), "beta": exponents.tolist()}
                for number, (heights, exponents) in self._gaussians.items()
            }
        }


def _check_gaussians(number: int, gaussians: np.ndarray) -> None:
    """Raise ValueError unless these are a row of finite B and a row of positive β."""
    if gaussians.ndim != 2 or not np.isfinite(gaussians).all() or gaussians[1].min() <= 0:
        raise ValueError(f"{chemical_symbols[number]} needs finite B and positive beta")
