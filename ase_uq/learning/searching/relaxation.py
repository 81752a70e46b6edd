"""The search behind `ActiveLearner.relax`: a local minimum of the reference, from few labels.

It descends to a stationary point (see `descent`), and checks the curvature there (see `curvature`).
If a mode is unstable, it pushes the structure along that mode and descends again.

A label (an `Example`) is a structure with the reference's results. The search moves on a surrogate,
which is a Gaussian process through the labels so far.
"""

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
from ase_uq.learning.searching.motions import Motions, MotionSettings
from ase_uq.learning.searching.search import SearchEnded, SearchFromStarts, max_norm
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.structures.geometry import has_stress


@dataclass(frozen=True)
class SaddleEscapeSettings(StoredChoices):
    """How a relaxation leaves a saddle point. The values were set by hand."""

    kick: float = 0.3
    """Å that the furthest atom is pushed along an unstable mode."""
    smallest_gain: float = 1e-3
    """eV. A descent after that push must gain more than this to count as a lower minimum."""
    flat_mode_gain: float = 0.01
    """eV. A mode that leads no lower counts as flat if its curvature promised less than this over
    the length of the push."""
    tighter_fmax_share: float = 0.25
    """A residual force along a bond makes a free rotation of that bond look unstable. So if a mode
    leads no lower and is not flat, it is judged again after relaxing to this share of fmax."""


@dataclass(frozen=True)
class Relaxed:
    """The result of a relaxation."""

    atoms: Atoms
    """The minimum, or else the lowest structure so far. It carries the reference's results."""
    converged: bool
    """Whether the reference's forces are under ``fmax``, and no mode leads further down."""
    labels: int
    """The reference calls of this relaxation."""
    fmax: float
    """The reference's largest force in eV/Å."""
    reason: str
    """Why the relaxation ended."""

    def __str__(self) -> str:
        if self.atoms.calc is None:
            return self.reason
        energy = self.atoms.get_potential_energy()
        figures = f"{self.labels} labels, an energy of {energy:.4f} eV, and forces up to"
        return f"{self.reason}: {figures} {self.fmax:.3f} eV/Å"


class Relaxation(SearchFromStarts):
    """The search for a minimum near ``start``, which is `Atoms` or an ASE cell filter.

    ``fmax`` is in eV/Å. With ``cell``, the cell of plain `Atoms` relaxes too.
    """

    task = "relax"

    def __init__(self, run: Run, start: Any, fmax: float, cell: bool) -> None:
        cell_filter = None
        if isinstance(start, UnitCellFilter):
            cell_filter = copy.copy(start)
            start = start.atoms
        if not isinstance(start, Atoms):
            raise InputError(f"relax takes Atoms or a cell filter, not {type(start).__name__}")
        if (cell_filter or cell) and not has_stress(start):
            raise InputError("to relax the cell, the structure must be periodic")
        # The options go into the name, so that each way to treat the cell is a separate search.
        if cell_filter:
            self._descent = Descent(self, cell_filter)
            options = self._descent.cell_options
        elif cell:
            self._descent = Descent(self, FrechetCellFilter(start.copy()))
            options = {}
        else:
            self._descent = Descent(self)
            options = None
        super().__init__(run, [without_labels(start)], fmax, options)
        self._minimum: Example | None = None

    def needs(self, atoms: Atoms) -> list[str]:
        """Ask for the stress too if the cell relaxes."""
        return ["forces"] if self._descent.cell_filter is None else ["forces", "stress"]

    def search(self) -> None:
        """Descend, and go on descending from every saddle, until no mode leads further down."""
        settings = self.folder.choices(SaddleEscapeSettings)
        descent = self._descent
        if not self.label(self.starts)[0]:
            raise SearchEnded("the job of the start failed; fix that, and retry it")
        point = descent.relax(list(self.known_labels), self.fmax)
        tighter_fmax = settings.tighter_fmax_share * self.fmax
        while True:
            motions = Motions(
                point.atoms, self.folder.choices(MotionSettings), descent.cell_options
            )
            # ``wanted`` is the number of unstable modes to confirm, and a minimum has none.
            curvature = curvature_at(self, point, motions, descent.fit_surrogate(point), wanted=0)
            if not len(curvature.unstable):
                break
            other = self._relax_after_kick(point, motions, curvature.unstable[0], settings.kick)
            promised_gain = -curvature.lowest * settings.kick**2 / 2
            if other and descent.enthalpy(other) < descent.enthalpy(point) - settings.smallest_gain:
                point = other
            elif other and promised_gain < settings.flat_mode_gain:
                break
            elif descent.max_force(point.atoms) > tighter_fmax:
                point = descent.relax(list(self.known_labels), tighter_fmax)
            else:
                raise SearchEnded(
                    f"it rests on a saddle, with a mode of {-curvature.frequency:.0f}i cm⁻¹"
                )
        self._minimum = point

    def outcome(self) -> Relaxed:
        """Return the minimum, or else the lowest label so far, or else the start."""
        calls = self.reference_calls
        if not self.known_labels:
            return Relaxed(self.starts[0].copy(), False, calls, np.nan, self.reason)
        best = self._minimum or min(self.known_labels, key=self._descent.enthalpy)
        atoms = with_results(best.atoms, best.atoms.calc.results)
        force = self._descent.max_force(best.atoms)
        return Relaxed(atoms, self.converged, calls, force, self.with_pulay_note(self.reason))

    def _relax_after_kick(
        self, saddle: Example, motions: Motions, mode: np.ndarray, kick: float
    ) -> Example | None:
        """Push a saddle downhill along a mode and relax it. Return None if the first job fails."""
        force_along_mode = -mode @ motions.gradient(saddle.atoms)
        downhill = -mode if force_along_mode < 0 else mode
        step = kick * downhill / max_norm(motions.cartesian(downhill))
        kicked = self.label([motions.moved(step)])[0]
        if not kicked:
            return None
        return self._descent.relax([kicked], self.fmax)
