"""Relaxing a structure on a search's surrogate, until the reference's forces are small.

Each round fits a surrogate to the labels so far, runs L-BFGS on it from the lowest label within a
trust radius, and labels where that ends. A relaxation uses this, and so does a band for its ends.

A label (an `Example`) is a structure with the reference's results. The surrogate is a Gaussian
process through the labels. Its "flaws" are the noise and the Pulay stress that it finds in them.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE, LBFGS

from ase_uq.data.labels import Example
from ase_uq.errors import InputError
from ase_uq.learning.searching.flaws import largest_energy_jump
from ase_uq.learning.searching.search import (
    NEGLIGIBLE_MOVE,
    SearchEnded,
    SearchFromStarts,
    max_displacement,
    max_norm,
    total_energy,
)
from ase_uq.learning.searching.surrogate import Surrogate, SurrogateSettings
from ase_uq.learning.storage.choices import StoredChoices

STRAIN_PER_ANGSTROM = 0.15
"""The strain that counts as much as a displacement of 1 Å. It defines the unit of `move_between`,
and was set by hand."""
CELL_OPTIONS = ("mask", "hydrostatic_strain", "constant_volume", "scalar_pressure")
"""The attributes of an ASE cell filter that say how the cell may change."""
STANDS_STILL = "it stands still; are the reference's forces noisier than fmax?"
"""The reason that a search gives when it comes back to a structure that it has labelled."""


@dataclass(frozen=True)
class DescentSettings(StoredChoices):
    """How a descent steps. Values with no reason given were set by hand."""

    first_radius: float = 0.4
    """Å. The first trust radius, which is how far an atom may move in one round."""
    largest_radius: float = 0.8
    """Å. The trust radius grows no further."""
    smallest_radius: float = 0.02
    """Å. It shrinks no further."""
    radius_growth: float = 1.3
    """The factor on the radius after a round that has lowered the energy."""
    radius_shrinkage: float = 0.6
    """The factor after a round that has raised it, or whose job has failed."""
    tolerated_rise: float = 1e-3
    """eV. A smaller rise still counts as a lowering."""
    minimum_window: float = 0.01
    """eV. A label this far above the lowest is not taken as the minimum, whatever its forces."""
    jump_margin: float = 1.5
    """Where energies jump, both limits above grow by this many times the largest jump so far."""
    optimiser_steps: int = 100
    """The most L-BFGS steps on the surrogate in one round."""
    longest_optimiser_step: float = 0.1
    """Å that an atom may move in one of those steps."""
    steps_per_radius: float = 3.0
    """The steps are also so short that it takes this many to reach the trust radius."""
    fmax_divisor: float = 10.0
    """The steps end when the surrogate's forces are under the search's fmax divided by this."""


@dataclass
class Descent:
    """The way downhill for one search."""

    search: SearchFromStarts
    cell_filter: Any = None
    """An ASE filter that says how the cell may change and what counts as its force. With None, the
    cell is fixed."""
    _energy_jump: float = 0.0
    """eV by which the labels' energies have been seen to jump, as when the number of plane waves
    changes with the cell. A smaller difference does not tell which of two labels is the lower."""

    @property
    def cell_options(self) -> dict[str, Any] | None:
        """The options of the cell filter, or None if the cell is fixed."""
        if self.cell_filter is None:
            return None
        return {name: getattr(self.cell_filter, name) for name in CELL_OPTIONS}

    def relax(self, labels: list[Example], fmax: float) -> Example:
        """Descend from the lowest of these labels, and return one with forces under ``fmax``.

        The new labels are appended to ``labels``.
        """
        settings = self._settings
        radius = settings.first_radius
        failures = 0
        while True:
            relaxed = self._relaxed_among(labels, fmax)
            if relaxed:
                return relaxed
            best = min(self._lowest(labels, 0.0), key=lambda label: self.max_force(label.atoms))
            atoms = self._optimise_on_surrogate(best, radius)
            for _ in range(failures):  # each failed job halves the step
                atoms.positions = (atoms.positions + best.atoms.positions) / 2
                atoms.cell = (atoms.cell.array + best.atoms.cell.array) / 2
            if any(max_displacement(atoms, label.atoms) < NEGLIGIBLE_MOVE for label in labels):
                raise SearchEnded(STANDS_STILL)

            (new,) = self.search.label([atoms])
            if new and self.cell_filter is not None:
                self.fit_surrogate(new)  # the flaws that it finds decide which label is the lower
            lowest = self._lowest([best, new], settings.tolerated_rise) if new else []
            if any(label is new for label in lowest):
                radius = min(settings.radius_growth * radius, settings.largest_radius)
            else:
                radius = max(settings.radius_shrinkage * radius, settings.smallest_radius)
            if new:
                labels.append(new)
                failures = 0
            else:
                failures += 1

    def fit_surrogate(self, around: Example) -> Surrogate:
        """Fit a surrogate to the labels nearest to one, and update the search's Pulay stress."""
        search = self.search
        labels = search.labels_nearest_first(around.atoms)
        cell_moves = self.cell_filter is not None
        if cell_moves and any(label.stress is None for label in labels):
            raise InputError("to relax the cell, the oracle must give the stress")
        settings = SurrogateSettings.of(search.folder)
        kernel = settings.fit.minimum_kernel
        surrogate = Surrogate(labels, [around.atoms], kernel, settings, search.prior, cell_moves)
        search.pulay = surrogate.flaws.pulay
        if cell_moves:
            self._energy_jump = largest_energy_jump(labels, search.pulay)
        return surrogate

    def max_force(self, atoms: Atoms) -> float:
        """Return the largest force in eV/Å, as an optimiser on the user's cell filter sees it."""
        if self.cell_filter is None:
            return max_norm(atoms.get_forces())
        if "stress" not in atoms.calc.results and not isinstance(atoms.calc, Surrogate):
            raise InputError("to relax the cell, the oracle must give the stress")
        cell_filter = copy.copy(self.cell_filter)
        cell_filter.atoms = atoms
        return max_norm(cell_filter.get_forces())

    def enthalpy(self, label: Example) -> float:
        """Return E + pV in eV, which is lowest where the reference's forces and stress balance.

        If the cell moves, p is the applied pressure plus the Pulay stress. Otherwise it is zero.
        """
        options = self.cell_options
        pressure = options["scalar_pressure"] + self.search.pulay if options else 0.0
        return total_energy(label) + pressure * label.atoms.cell.volume

    @property
    def _settings(self) -> DescentSettings:
        return self.search.folder.choices(DescentSettings)

    def _relaxed_among(self, labels: list[Example], fmax: float) -> Example | None:
        """Return the lowest label with forces under ``fmax``, unless another lies clearly lower."""
        for label in self._lowest(labels, self._settings.minimum_window):
            if self.max_force(label.atoms) < fmax:
                return label
        return None

    def _lowest(self, labels: list[Example], window: float) -> list[Example]:
        """Return, from the lowest up, the labels that may be within so many eV of the lowest."""
        ordered = sorted(labels, key=self.enthalpy)
        margin = window + self._settings.jump_margin * self._energy_jump
        ceiling = self.enthalpy(ordered[0]) + margin
        return [label for label in ordered if self.enthalpy(label) <= ceiling]

    def _optimise_on_surrogate(self, start: Example, radius: float) -> Atoms:
        """Descend from a label, until that converges or leaves the trust radius in Å."""
        surrogate = self.fit_surrogate(start)
        atoms, went_downhill = self._optimise(LBFGS, surrogate, start, radius)
        if not went_downhill:  # where the curvature is negative, L-BFGS climbs
            atoms, _ = self._optimise(FIRE, surrogate, start, radius)
        return atoms

    def _optimise(
        self, method: Any, surrogate: Surrogate, start: Example, radius: float
    ) -> tuple[Atoms, bool]:
        """Return where an ASE optimiser ends, and whether the first force points that way."""
        settings = self._settings
        atoms = start.atoms.copy()
        atoms.calc = surrogate
        options = self.cell_options
        movable = atoms if options is None else FrechetCellFilter(atoms, **options)
        maxstep = min(settings.longest_optimiser_step, radius / settings.steps_per_radius)
        fmax = self.search.fmax / settings.fmax_divisor
        first_positions = movable.get_positions()
        first_forces = movable.get_forces()
        optimiser = method(movable, logfile=None, maxstep=maxstep)
        # The optimiser's criterion is out of reach, since the user's filter defines the forces.
        for _ in optimiser.irun(1e-9, steps=settings.optimiser_steps):
            if move_between(start.atoms, atoms) > radius or self.max_force(atoms) < fmax:
                break
        work = np.vdot(first_forces, movable.get_positions() - first_positions)
        return atoms.copy(), bool(work >= 0)


def move_between(before: Atoms, after: Atoms) -> float:
    """Return the size in Å of a move that may also strain the cell.

    It is the larger of two: the longest displacement of an atom beyond what the strain carries it,
    and the largest component of the strain in units of `STRAIN_PER_ANGSTROM`.
    """
    strain = np.linalg.pinv(before.cell.array) @ (after.cell.array - before.cell.array)
    displacements = after.positions - before.positions - before.positions @ strain
    return max(max_norm(displacements), abs(strain).max() / STRAIN_PER_ANGSTROM)
