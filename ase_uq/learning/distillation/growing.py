"""Growing structures for a teacher to label, from the few that have real labels."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from ase import Atoms

from ase_uq.data.keys import without_labels
from ase_uq.errors import GeometryError
from ase_uq.learning.distillation import cells
from ase_uq.potentials.base import Potential
from ase_uq.structures import perturb
from ase_uq.structures.neighbors import find_pairs

KINDS = {"alike": 0.35, "small": 0.15, "vacancy": 0.12, "surface": 0.18, "further": 0.2}
"""How often a structure is like the labelled ones, a small strained cell, one with a defect, or
grown further from one that was grown before."""
WHOLE = 0.3
"""The share of the first kind that keeps the whole labelled cell."""
SIZES = (12, 28)
"""The range of the atoms that a small cell has at least. A teacher's time goes by the atom."""
HEAT = (0.015, 0.09)
"""The range of an atom's thermal amplitude along one axis, in bond lengths. That suits soft and
hard matter alike: crystals melt at about 0.05."""
STRAIN, RATTLED = 0.05, 0.25
"""The largest usual strain, and the share of structures that are rattled in the place of MD."""
STEPS, STEP, DAMPING = 50, 0.3, 0.95
"""Of MD: the steps, one step as an angle of the usual vibration, and the velocity that it keeps."""
CLOSEST, FURTHEST = 0.75, 1.5
"""A sound structure's nearest neighbours lie within these multiples of the labelled extremes."""
REACH = 6.0
"""Å within which a nearest neighbour is looked for."""


class Grower:
    """Draws structures around the ``frames``. Each comes with the index of its ancestor."""

    def __init__(self, frames: Sequence[Atoms], mover: Potential, rng: np.random.Generator) -> None:
        """``mover`` is a quick potential that moves the atoms, and may improve between draws."""
        self._frames = list(map(_bare, frames))
        self._mover = mover
        self._rng = rng
        lengths, shares = np.concatenate([_nearest(atoms) for atoms in frames], axis=1)
        bonded = np.isfinite(lengths)
        self._bond = float(np.median(lengths[bonded])) if bonded.any() else REACH
        self._range = CLOSEST * min(shares.min(), 1), FURTHEST * max(shares.max(), 1)
        self._units = [
            cells.folded(atoms, self._bond) if cells.can_be_cut(atoms, self._bond) else None
            for atoms in self._frames
        ]
        self._stiffness = float(np.median([self._stiffness_of(own) for own in self._frames[:30]]))
        forces = [np.sqrt(np.mean(self._forces(atoms) ** 2)) for atoms in self._frames]
        self._amplitudes = np.array(forces) / self._stiffness
        self._earlier: list[tuple[int, Atoms]] = []

    @property
    def largest_force(self) -> float:
        """eV/Å. A structure with a larger force is further uphill than any run will go."""
        return self._stiffness * self._bond

    def draw(self) -> tuple[int, Atoms] | None:
        """Return an ancestor and a new structure, or None if this one did not turn out sound."""
        rng = self._rng
        kind = rng.choice(list(KINDS), p=list(KINDS.values()))
        ancestor, atoms = self._start(kind)
        amplitude = self._bond * rng.uniform(*HEAT)
        if kind == "alike":
            own = max(self._amplitudes[ancestor], rng.choice(self._amplitudes))
            amplitude = np.clip(
                own * rng.uniform(0.8, 1.3), *self._bond * np.array([0.01, HEAT[1]])
            )
        with suppress(GeometryError):
            if rng.random() < RATTLED:
                self._rattle(atoms, amplitude)
            else:
                self._heat(atoms, amplitude)
            shares = _nearest(atoms)[1]
            if self._range[0] <= shares.min() and shares.max() <= self._range[1]:
                self._earlier += [(ancestor, atoms)] * int(kind != "alike")
                return ancestor, atoms.copy()
        return None

    def _start(self, kind: str) -> tuple[int, Atoms]:
        rng = self._rng
        if kind == "further" and self._earlier:
            ancestor, atoms = self._earlier[rng.integers(len(self._earlier))]
            return ancestor, atoms.copy()
        ancestor = int(rng.integers(len(self._frames)))
        size = rng.uniform(*SIZES)
        atoms = self._frames[ancestor]
        unit = self._units[ancestor]
        strain = STRAIN * rng.random() * (0.2 if kind == "alike" else 1)
        if unit is None or (kind == "alike" and rng.random() < WHOLE):
            atoms = atoms.copy()
        else:
            atoms = self._small_cell(kind, unit, size)
        perturb.strain(atoms, rng, shear=strain / 2, stretch=strain / 2)
        return ancestor, atoms

    def _small_cell(self, kind: str, unit: Atoms, size: float) -> Atoms:
        """Return a new cell of about ``size`` atoms, with the defect that ``kind`` names."""
        atoms = cells.repeated(unit, size)
        if kind == "surface":
            slab = cells.slab(unit, self._bond, SIZES[0], self._rng)
            if len(slab) <= max(2 * len(unit), 2 * SIZES[1]):
                return slab
        elif kind == "vacancy":
            perturb.make_vacancy(atoms, self._rng)
        return atoms

    def _rattle(self, atoms: Atoms, amplitude: float) -> None:
        """Move the atoms at random, and then a few steps downhill."""
        perturb.rattle(atoms, 1.5 * amplitude, self._rng)
        for _ in range(self._rng.integers(1, 10)):
            atoms.positions += self._limited(0.25 * self._forces(atoms) / self._stiffness)

    def _heat(self, atoms: Atoms, amplitude: float) -> None:
        """Run Langevin dynamics with equal masses, which samples the same structures."""
        moves = self._rng.normal(0, STEP * amplitude, (STEPS + 1, len(atoms), 3))
        move = moves[0]
        for kick in moves[1:]:
            move = DAMPING * move + (1 - DAMPING**2) ** 0.5 * kick
            move = self._limited(move + STEP**2 * self._forces(atoms) / self._stiffness)
            atoms.positions += move

    def _limited(self, moves: np.ndarray) -> np.ndarray:
        """Shorten moves (N, 3) to a tenth of a bond, since the mover may be far off."""
        lengths = np.linalg.norm(moves, axis=1, keepdims=True)
        return moves / np.maximum(10 * lengths / self._bond, 1)

    def _forces(self, atoms: Atoms) -> np.ndarray:
        return np.asarray(self._mover.predict(atoms).forces)

    def _stiffness_of(self, atoms: Atoms) -> float:
        """Return the usual spring constant of an atom, in eV/Å²."""
        moved = atoms.copy()
        shifts = perturb.rattle(moved, HEAT[0] * self._bond, self._rng)
        change = self._forces(moved) - self._forces(atoms)
        return max(float(-np.vdot(change, shifts) / np.vdot(shifts, shifts)), 0.1)


def _bare(atoms: Atoms) -> Atoms:
    """Return a copy without labels and constraints."""
    own = without_labels(atoms)
    own.constraints = []
    return own


def _nearest(atoms: Atoms) -> np.ndarray:
    """Return (2, N): each atom's shortest distance in Å, and as a share of the covalent bond."""
    pairs = find_pairs(atoms, REACH)
    found = np.full((2, len(atoms)), np.inf)
    lengths = pairs.distances()
    shares = pairs.in_bonds(atoms.numbers)
    for row, values in zip(found, (lengths, shares), strict=True):
        np.minimum.at(row, pairs.ends, values[:, None])
    return found
