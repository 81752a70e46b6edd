"""Going downhill on a surrogate, with one label wherever that comes to rest."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.filters import FrechetCellFilter
from ase.optimize import LBFGS

from ase_uq.data.labels import Example
from ase_uq.errors import InputError
from ase_uq.learning.searching.search import Ended, SearchFromStarts, gap, largest, total_energy
from ase_uq.learning.searching.surrogate import VALLEY, Surrogate

FIRST_MOVE, LONGEST_MOVE, LARGEST_STRAIN = 0.4, 0.8, 0.15
"""Å that an atom may move in one round; and the strain that counts as a move of 1 Å."""
LEVEL = 0.01
"""eV. A label that lies this much over the best one is no minimum worth having."""
CELL_OPTIONS = ("mask", "hydrostatic_strain", "constant_volume", "scalar_pressure")
STANDS_STILL = "it stands still; are the reference's forces noisier than fmax?"


@dataclass
class Descent:
    """``cell_filter`` says how the cell may change, and what counts as its force."""

    search: SearchFromStarts
    cell_filter: Any = None

    @property
    def cell(self) -> dict[str, Any] | None:
        own = self.cell_filter
        return None if own is None else {name: getattr(own, name) for name in CELL_OPTIONS}

    def to_rest(self, labels: list[Example], fmax: float) -> Example:
        """Go on from the lowest of these labels, and add to them, until forces are under fmax."""
        limit = FIRST_MOVE
        failures = 0
        while not (found := self.at_rest(labels, fmax)):
            best = min(labels, key=self.enthalpy)
            atoms = self._step(best, limit)
            for _ in range(failures):
                atoms.positions = (atoms.positions + best.atoms.positions) / 2
                atoms.cell = (atoms.cell.array + best.atoms.cell.array) / 2
            if any(gap(atoms, own.atoms) < 1e-4 for own in labels):
                raise Ended(STANDS_STILL)
            (new,) = self.search.label([atoms])
            if new and self.cell is not None:
                self.surrogate(new)  # its Pulay stress decides which label is the lower
            fell = new and self.enthalpy(new) < self.enthalpy(best) + 1e-3
            limit = min(1.3 * limit, LONGEST_MOVE) if fell else max(0.6 * limit, 0.02)
            failures = 0 if new else failures + 1
            labels += filter(None, [new])
        return found

    def at_rest(self, labels: list[Example], fmax: float) -> Example | None:
        """Return the lowest label with small forces, unless another lies clearly lower."""
        ordered = sorted(labels, key=self.enthalpy)
        low = (own for own in ordered if self.enthalpy(own) < self.enthalpy(ordered[0]) + LEVEL)
        return next((own for own in low if self.force(own.atoms) < fmax), None)

    def surrogate(self, around: Example) -> Surrogate:
        labels = sorted(self.search.known, key=lambda own: gap(own.atoms, around.atoms))
        if self.cell is not None and any(own.stress is None for own in labels):
            raise InputError("to relax the cell, the oracle must give the stress")
        found = Surrogate(labels, [around.atoms], VALLEY, self.search.prior, self.cell is not None)
        self.search.pulay = found.flaws.pulay
        return found

    def force(self, atoms: Atoms) -> float:
        """Return the largest in eV/Å, as the user's own filter would."""
        if self.cell_filter is None:
            return largest(atoms.get_forces())
        if "stress" not in atoms.calc.results and not isinstance(atoms.calc, Surrogate):
            raise InputError("to relax the cell, the oracle must give the stress")
        own = copy.copy(self.cell_filter)
        own.atoms = atoms
        return largest(own.get_forces())

    def enthalpy(self, label: Example) -> float:
        """Return what is lowest where the reference's forces and stress vanish, in eV."""
        pressure = self.cell["scalar_pressure"] + self.search.pulay if self.cell else 0.0
        return total_energy(label) + pressure * label.atoms.cell.volume

    def _step(self, start: Example, limit: float) -> Atoms:
        atoms = start.atoms.copy()
        atoms.calc = self.surrogate(start)
        movable = atoms if self.cell is None else FrechetCellFilter(atoms, **self.cell)
        for _ in LBFGS(movable, logfile=None, maxstep=min(0.1, limit / 3)).irun(1e-9, steps=100):
            if (
                move_between(start.atoms, atoms) > limit
                or self.force(atoms) < self.search.fmax / 10
            ):
                break
        return atoms.copy()


def move_between(before: Atoms, after: Atoms) -> float:
    """Return the longest move of an atom in Å, besides that of the cell, or else the cell's."""
    strain = np.linalg.pinv(before.cell.array) @ (after.cell.array - before.cell.array)
    own = after.positions - before.positions - before.positions @ strain
    return max(largest(own), abs(strain).max() / LARGEST_STRAIN)
