"""Relaxing on a surrogate, with one label wherever that comes to rest."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from ase import Atoms
from ase.filters import FrechetCellFilter, UnitCellFilter
from ase.optimize import LBFGS

from ase_uq.data.keys import without_labels
from ase_uq.data.labels import Example, with_results
from ase_uq.errors import InputError
from ase_uq.learning.run import Run
from ase_uq.learning.searching.search import Proposal, Search, largest
from ase_uq.learning.searching.surrogate import VALLEY, Surrogate
from ase_uq.structures.geometry import has_stress

FIRST_MOVE, LONGEST_MOVE, LARGEST_STRAIN = 0.4, 0.8, 0.15
"""Å that an atom may move in one round; and the strain that counts as a move of 1 Å."""
LEVEL = 0.01
"""eV. A label that lies this much over the best one is no minimum worth having."""
CELL_OPTIONS = ("mask", "hydrostatic_strain", "constant_volume", "scalar_pressure")


@dataclass(frozen=True)
class Relaxed:
    """How a relaxation ended."""

    atoms: Atoms
    """The minimum, or else the lowest structure so far. It carries the reference's results."""
    converged: bool
    """Whether the reference's own forces are under ``fmax``."""
    labels: int
    """The reference calls of this relaxation."""
    fmax: float
    """The reference's largest force in eV/Å."""
    reason: str

    def __str__(self) -> str:
        return (
            f"{self.reason}: {self.labels} labels, an energy of "
            f"{self.atoms.get_potential_energy():.4f} eV, and forces up to {self.fmax:.3f} eV/Å"
        )


class Relaxation(Search):
    """See `ActiveLearner.relax`."""

    task = "relax"

    def __init__(self, run: Run, start: Any, fmax: float, cell: bool) -> None:
        self._cell: dict[str, Any] | None = {} if cell else None
        if isinstance(start, UnitCellFilter):
            self._cell, start = {name: getattr(start, name) for name in CELL_OPTIONS}, start.atoms
        if not isinstance(start, Atoms):
            raise InputError(f"relax takes Atoms or a cell filter, not {type(start).__name__}")
        if self._cell is not None and not has_stress(start):
            raise InputError("to relax the cell, the structure must be periodic")
        super().__init__(run, [without_labels(start)], fmax, self._cell)

    def propose(self) -> Proposal:
        if not (labels := self._labels()):
            return [self.starts[0].copy()], []
        if self._minimum(labels):
            self.reason = "converged"
            return [], []
        atoms, limit = labels[0].atoms.copy(), self._limit()
        atoms.calc = Surrogate(labels, [atoms], VALLEY, self.prior, self._cell is not None)
        optimiser = LBFGS(self._movable(atoms), logfile=None, maxstep=min(0.1, limit / 3))
        for _ in optimiser.irun(fmax=self.fmax / 10, steps=100):
            if _move(labels[0].atoms, atoms) > limit:
                break
        for _ in takewhile(lambda own: own is None, self.results()[::-1]):  # after failed jobs
            atoms.positions = (atoms.positions + labels[0].atoms.positions) / 2
            atoms.cell = (atoms.cell.array + labels[0].atoms.cell.array) / 2
        if not self.is_new(atoms):
            self.reason = "it stands still; are the reference's forces noisier than fmax?"
            return [], []
        return [atoms.copy()], []

    def outcome(self) -> Relaxed:
        labels = self._labels()
        best = self._minimum(labels) or labels[0]
        atoms, force = with_results(best.atoms, best.atoms.calc.results), self._force(best)
        return Relaxed(atoms, force < self.fmax, len(self.results()), force, self.reason)

    def _labels(self) -> list[Example]:
        """Return the labels, the lowest first."""
        labels = [own for own in self.results() if own]
        if self._cell is not None and any(own.stress is None for own in labels):
            raise InputError("to relax the cell, the oracle must give the stress")
        return sorted(labels, key=self._enthalpy)

    def _minimum(self, labels: list[Example]) -> Example | None:
        low = (own for own in labels if self._enthalpy(own) < self._enthalpy(labels[0]) + LEVEL)
        return next((own for own in low if self._force(own) < self.fmax), None)

    def _limit(self) -> float:
        """Return the longest move, which grows while the labels fall and shrinks when they rise."""
        limit, lowest, last = FIRST_MOVE / 1.3, np.inf, None
        for own in self.results():
            if own and self._enthalpy(own) < lowest + 1e-3:
                limit, lowest, last = min(1.3 * limit, LONGEST_MOVE), self._enthalpy(own), own
            elif last:
                limit = max(0.6 * limit, 0.02)
        return limit

    def _movable(self, atoms: Atoms) -> Any:
        return atoms if self._cell is None else FrechetCellFilter(atoms, **self._cell)

    def _force(self, label: Example) -> float:
        return largest(self._movable(label.atoms).get_forces())

    def _enthalpy(self, label: Example) -> float:
        pressure = (self._cell or {}).get("scalar_pressure", 0.0)
        held = [own for own in label.atoms.constraints if hasattr(own, "adjust_potential_energy")]
        springs = sum(own.adjust_potential_energy(label.atoms) for own in held)
        return label.energy + springs + pressure * label.atoms.cell.volume


def _move(before: Atoms, after: Atoms) -> float:
    """Return the longest move of an atom in Å, besides that of the cell, or else the cell's."""
    strain = np.linalg.pinv(before.cell.array) @ (after.cell.array - before.cell.array)
    own = after.positions - before.positions - before.positions @ strain
    return max(largest(own), abs(strain).max() / LARGEST_STRAIN)
