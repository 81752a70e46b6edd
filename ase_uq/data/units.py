"""Energy units, and telling from an energy's size that it is not in eV."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase import units

from ase_uq.errors import InputError

ENERGY_UNITS = {
    "eV": 1.0,
    "meV": 1e-3,
    "kcal/mol": units.kcal / units.mol,
    "kJ/mol": units.kJ / units.mol,
    "Hartree": units.Hartree,
    "Ha": units.Hartree,
    "Rydberg": units.Rydberg,
    "Ry": units.Rydberg,
}
ASSUMED = "kcal/mol (assumed)"
"""Of an .npz that states no unit. The size of its energies has to agree."""


def in_ev(unit: str) -> float:
    """Return the size of an energy unit in eV."""
    for name, size in ENERGY_UNITS.items():
        if name.lower() == unit.strip().lower():
            return size
    raise InputError(f"unknown energy unit {unit!r}; use one of {', '.join(ENERGY_UNITS)}")


def unit_by_size(energies: Sequence[float], numbers: Sequence[np.ndarray]) -> str | None:
    """Return the unit that the energies' size points to, or None if they can be in eV.

    No total energy lies far below that of the free atoms with all their electrons, for which
    the Thomas-Fermi expansion with Scott's and Schwinger's terms is good to about 2%.
    """
    hartrees = [np.sum(0.7687 * z ** (7 / 3) - 0.5 * z**2 + 0.2699 * z ** (5 / 3)) for z in numbers]
    ratios = -np.array(energies) / np.maximum(hartrees, 0.5)
    has_core = all(z.max() > 4 for z in numbers)
    if has_core and (abs(ratios - 1.01) < 0.02).all():
        return "Hartree"
    if np.median(ratios) > 2 * units.Hartree and has_core:
        size = units.Hartree / np.median(ratios)
        return min(("kcal/mol", "kJ/mol", "meV"), key=lambda u: abs(np.log(in_ev(u) / size)))
    return None
