"""Finding a minimum: down to a point of rest, and on down wherever that is a saddle."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.filters import FrechetCellFilter, UnitCellFilter

from ase_uq.data.keys import without_labels
from ase_uq.data.labels import Example, with_results
from ase_uq.errors import InputError
from ase_uq.learning.run import Run
from ase_uq.learning.searching.curvature import curvature_at
from ase_uq.learning.searching.descent import Descent
from ase_uq.learning.searching.motions import Motions
from ase_uq.learning.searching.search import Ended, SearchFromStarts, largest
from ase_uq.structures.geometry import has_stress

KICK = 0.3
"""Å along an unstable mode."""
SHALLOW = 1e-3
"""eV. A way down that gains less is as good as flat."""
TIGHTER = 0.25
"""A residual force along a bond makes a free turn of that bond look unstable. So a mode that leads
nowhere is judged again at this share of fmax."""


@dataclass(frozen=True)
class Relaxed:
    """How a relaxation ended."""

    atoms: Atoms
    """The minimum, or else the lowest structure so far. It carries the reference's results."""
    converged: bool
    """Whether the reference's own forces are under ``fmax``, and no mode leads further down."""
    labels: int
    """The reference calls of this relaxation."""
    fmax: float
    """The reference's largest force in eV/Å."""
    reason: str

    def __str__(self) -> str:
        if self.atoms.calc is None:
            return self.reason
        energy = self.atoms.get_potential_energy()
        figures = f"{self.labels} labels, an energy of {energy:.4f} eV, and forces up to"
        return f"{self.reason}: {figures} {self.fmax:.3f} eV/Å"


class Relaxation(SearchFromStarts):
    """See `ActiveLearner.relax`."""

    task = "relax"

    def __init__(self, run: Run, start: Any, fmax: float, cell: bool) -> None:
        given = copy.copy(start) if isinstance(start, UnitCellFilter) else None
        start = start.atoms if given else start
        if not isinstance(start, Atoms):
            raise InputError(f"relax takes Atoms or a cell filter, not {type(start).__name__}")
        if (given or cell) and not has_stress(start):
            raise InputError("to relax the cell, the structure must be periodic")
        self._descent = Descent(self, given or (FrechetCellFilter(start.copy()) if cell else None))
        options = self._descent.cell if given else {} if cell else None
        super().__init__(run, [without_labels(start)], fmax, options)
        self._minimum: Example | None = None

    def needs(self, atoms: Atoms) -> list[str]:
        return ["forces"] if self._descent.cell is None else ["forces", "stress"]

    def search(self) -> None:
        descent = self._descent
        if not self.label(self.starts)[0]:
            raise Ended("the job of the start failed; mend that, and retry it")
        rest = descent.to_rest(list(self.known), self.fmax)
        while True:
            motions = Motions(rest.atoms, descent.cell)
            found = curvature_at(self, rest, motions, descent.surrogate(rest), wanted=0)
            if not len(found.unstable):
                break
            down = found.unstable[0] * np.sign(
                -found.unstable[0] @ motions.gradient(rest.atoms) or 1
            )
            kicked = self.label([motions.moved(KICK * down / largest(motions.in_space(down)))])[0]
            lower = kicked and descent.to_rest([kicked], self.fmax)
            if lower and descent.enthalpy(lower) < descent.enthalpy(rest) - SHALLOW:
                rest = lower
            elif lower and found.lowest * KICK**2 / 2 > -10 * SHALLOW:
                break
            elif descent.force(rest.atoms) > TIGHTER * self.fmax:
                rest = descent.to_rest(list(self.known), TIGHTER * self.fmax)
            else:
                raise Ended(f"it rests on a saddle, with a mode of {-found.frequency:.0f}i cm⁻¹")
        self._minimum = rest

    def outcome(self) -> Relaxed:
        if not self.known:
            return Relaxed(self.starts[0].copy(), False, self.labels, np.nan, self.reason)
        best = self._minimum or min(self.known, key=self._descent.enthalpy)
        atoms = with_results(best.atoms, best.atoms.calc.results)
        force = self._descent.force(best.atoms)
        return Relaxed(atoms, self.converged, self.labels, force, self.with_notes(self.reason))
