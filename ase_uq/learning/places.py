"""Where in a large structure a label teaches most, and the small cells of those places."""

from __future__ import annotations

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from ase_uq.calculator import UncertainCalculator
from ase_uq.guard.stiffness import strain_error
from ase_uq.guard.tolerance import STRAIN_TOLERANCE, force_errors
from ase_uq.learning.pool.selection import NEAR_DUPLICATE
from ase_uq.reference.jobs import Job
from ase_uq.structures.cutting.cutter import Cutter
from ase_uq.structures.geometry import check_geometry

PLACES = 4
"""The most cells that are cut at one stop."""
APART, CANDIDATES = 5.0, 2000
"""Å between two places, and how many of the worst atoms are looked at."""
STRAIN = 0.025
"""About what a crystal expands by until it melts, and again as it does."""


def is_too_large(atoms: Atoms, max_atoms: int | None) -> bool:
    return max_atoms is not None and len(atoms) > max_atoms


def check_can_be_labelled(atoms: Atoms, max_atoms: int | None) -> None:
    """Refuse now what could not be cut later."""
    check_geometry(atoms)
    if max_atoms is not None and len(atoms) > max_atoms:
        Cutter(atoms, max_atoms)


def worst_places(calculator: UncertainCalculator, atoms: Atoms, count: int = PLACES) -> list[int]:
    """Return up to ``count`` atoms with the largest errors to expect, unlike each other."""
    bars = calculator.results_of(atoms).bars
    points = bars.signals.atom_points
    distances = bars.signals.atom_nearest
    order = np.lexsort([-distances, -force_errors(bars), ~bars.unseen])[:CANDIDATES]
    places = list[int]()
    while len(order) and len(places) < count:
        places.append(atom := int(order[0]))
        ways = atoms.positions[order] - atoms.positions[atom]
        apart = find_mic(ways, atoms.cell, atoms.pbc)[1] > APART
        gaps = np.linalg.norm(points[order] - points[atom], axis=1)
        order = order[apart & (gaps > NEAR_DUPLICATE * distances[order])]
    return places


def cells_at_worst(
    calculator: UncertainCalculator, atoms: Atoms, max_atoms: int | None, count: int = PLACES
) -> list[Job]:
    """Return the job of a small cell for each of the `worst_places`, or else that of the whole."""
    if max_atoms is None or len(atoms) <= max_atoms:
        return [Job(atoms.copy())]
    cutter = Cutter(atoms, max_atoms)
    return [Job(*cutter.around(atom)) for atom in worst_places(calculator, atoms, count)]


def random_cell(atoms: Atoms, max_atoms: int | None, rng: np.random.Generator) -> Job:
    """Return the job of a small cell around any atom, or else that of the whole structure."""
    if max_atoms is None or len(atoms) <= max_atoms:
        return Job(atoms.copy())
    return Job(*Cutter(atoms, max_atoms).around(int(rng.integers(len(atoms)))))


def has_moved_on(
    calculator: UncertainCalculator, atoms: Atoms, strain_tolerance: float | None
) -> bool:
    """Tell whether a structure has left the calibration data, and is not just odd in one place."""
    bars = calculator.results_of(atoms).bars
    if bars.estimates.worst.max() > 0.7 * force_errors(bars).max():
        return True
    return bool(strain_error(bars)[0] > 0.9 * (strain_tolerance or STRAIN_TOLERANCE))


def heat_ahead(calculator: UncertainCalculator, atoms: Atoms) -> float:
    """Return how hard to shake. A run that starts from rest has its first heat still ahead."""
    signals = calculator.results_of(atoms).bars.signals
    rule = calculator.calibration.rule
    return 2.0 if np.median(signals.nearby_force / rule.usual[atoms.numbers, 2]) < 0.5 else 1.0


def strain_ahead(calculator: UncertainCalculator, atoms: Atoms) -> float:
    """Return the strain that leads further from the volumes of the model's data."""
    volumes = calculator.calibration.training.references["cells"].volumes
    if not atoms.pbc.all() or np.isnan(volumes).any():
        return 0.0
    return STRAIN if atoms.cell.volume / len(atoms) > 0.99 * volumes[0] else -STRAIN
