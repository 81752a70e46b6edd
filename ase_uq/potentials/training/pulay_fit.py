"""Measuring the Pulay stress of labels, from the errors that a model makes on them.

Among like structures, a model's energy error is the integral of its stress error over the volume.
That holds whether the model has followed the energies, the stresses or neither. What is left over
grows in proportion to the volume, and its slope is the Pulay stress that the model lacks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from ase import Atoms, units
from scipy.special import stdtrit

from ase_uq.data.example import Example, loss_weights
from ase_uq.potentials.pulay import PulayStress


@dataclass(frozen=True)
class PulaySettings:
    """Which labels can tell a Pulay stress, and when they have shown one."""

    vacuum: float = 5.0
    """Å. A wider empty layer is vacuum, and the volume of such a cell is no measure of strain."""
    phase_step: float = 0.1
    """Cells of one formula with a larger step in ln V between them may be different phases."""
    least_range: float = 1e-3
    """Cells with a smaller range of ln V have one volume."""
    most_in_series: int = 40
    """Structures of one series that are used, so that other series have a say."""
    most_atoms: int = 2000
    """No further series is begun beyond this, so that a measurement costs a few training steps."""
    fewest_spare: int = 4
    """Labels beyond the number of unknowns. Fewer cannot show their own scatter."""
    most_independent: int = 30
    """A model's errors on like structures are related, so more labels count only as this many."""
    chance: float = 1e-3
    """The odds that scatter alone passes for a Pulay stress in one measurement."""
    least_stress: float = 0.1 * units.GPa
    """A smaller one changes a lattice constant by under 0.1% in all but the softest solids."""
    room: float = 1.1
    """The stress stays constant up to this many times the largest volume that it was seen at."""


SETTINGS = PulaySettings()


class PulayFit:
    """The labels that can tell a Pulay stress: series of bulk cells of one formula, by volume.

    ``examples`` are keyed by their row. `rows` lists those that a model must be asked about, and is
    empty if the labels cannot tell.
    """

    def __init__(self, examples: Mapping[int, Example]) -> None:
        series = _series(examples)
        self.rows = [row for members in series for row in members]
        if len(self.rows) - len(series) - 2 < SETTINGS.fewest_spare:
            self.rows = []
            return
        chosen = [examples[row] for row in self.rows]
        self._sizes = np.array([len(example.atoms) for example in chosen])
        self._volumes = np.array([example.atoms.cell.volume for example in chosen]) / self._sizes
        owners = np.repeat(np.arange(len(series)), [len(members) for members in series])
        self._follows = np.diff(owners) == 0
        # Each series has its energy zero. A model's error also grows with the heat of a structure,
        # which must not count as an effect of thermal expansion.
        heat = np.array([_mean_square_force(example) for example in chosen])
        others = np.c_[np.eye(len(series))[owners], heat]
        self._explained = others @ np.linalg.pinv(others, rcond=1e-6)

    def revised(
        self,
        present: PulayStress,
        energy_errors: np.ndarray,
        stress_errors: np.ndarray,
        earlier: PulayStress,
    ) -> PulayStress:
        """Return the Pulay stress of the labels, given the errors of a model with ``present``.

        The errors are prediction less label for each of `rows`: the energies (S,) in eV, and the
        means (S,) of the diagonal of the stress in eV/Å³. Where the labels show none beyond doubt,
        the result is ``earlier``, which other labels have shown, or none if these rule that out.
        """
        excess, doubt = self._excess(energy_errors / self._sizes, stress_errors)
        measured = present.stress - excess
        if abs(measured) > max(doubt, SETTINGS.least_stress):
            return PulayStress(measured, SETTINGS.room * float(self._volumes.max()))
        return PulayStress() if abs(measured - earlier.stress) > doubt else earlier

    def _excess(self, energies: np.ndarray, stresses: np.ndarray) -> tuple[float, float]:
        """Return the model's Pulay stress less the labels', and how far chance could take that."""
        steps = np.diff(self._volumes) * self._follows
        work = np.r_[0.0, np.cumsum(steps * (stresses[1:] + stresses[:-1]) / 2)]
        left = work - energies
        left -= self._explained @ left
        volumes = self._volumes - self._explained @ self._volumes
        spread = volumes @ volumes
        if not spread > (SETTINGS.least_range * self._volumes.mean()) ** 2 / 2:
            return 0.0, np.inf
        slope = volumes @ left / spread
        residuals = left - slope * volumes
        leverages = np.diag(self._explained) + volumes**2 / spread
        spare = len(volumes) - leverages.sum()
        # The jackknife is the larger where the slope rests on a few outlying structures.
        usual = residuals @ residuals / spare / spread
        jackknife = np.sum((volumes * residuals / np.maximum(1 - leverages, 1e-6) / spread) ** 2)
        of_stresses = np.mean(np.diff(stresses)[self._follows] ** 2) / 2 / spare
        independent = min(spare, SETTINGS.most_independent)
        variance = (max(usual, jackknife) + of_stresses) * spare / independent
        return float(slope), float(stdtrit(independent, 1 - SETTINGS.chance / 2) * variance**0.5)


def _series(examples: Mapping[int, Example]) -> list[list[int]]:
    """Return the rows of each series in the order of their volumes, the longest series first."""
    formulas = defaultdict(list)
    for row, example in examples.items():
        atoms = example.atoms
        if example.stress is not None and atoms.pbc.all() and loss_weights(atoms)[[0, 2]].all():
            formulas[np.sort(atoms.numbers).tobytes()].append((np.log(atoms.cell.volume), row))
    candidates = []
    for members in formulas.values():
        volumes, rows = map(np.array, zip(*sorted(members), strict=True))
        ends = np.flatnonzero(np.diff(volumes) > SETTINGS.phase_step) + 1
        for part, its_rows in zip(np.split(volumes, ends), np.split(rows, ends), strict=True):
            if np.ptp(part) > SETTINGS.least_range:
                candidates.append(its_rows)
    series: list[list[int]] = []
    atom_count = 0
    for rows in sorted(candidates, key=len, reverse=True):
        places = np.linspace(0, len(rows) - 1, min(len(rows), SETTINGS.most_in_series))
        spaced = rows[places.round().astype(int)].tolist()
        bulk = [row for row in spaced if not _has_vacuum(examples[row].atoms)]
        if len(bulk) > 2:
            series.append(bulk)
            atom_count += len(bulk) * len(examples[bulk[0]].atoms)
        if atom_count > SETTINGS.most_atoms:
            break
    return series


def _has_vacuum(atoms: Atoms) -> bool:
    fractions = np.sort(atoms.get_scaled_positions(), axis=0)
    widest = np.diff(fractions, axis=0, append=fractions[:1] + 1).max(axis=0)
    return bool((widest / atoms.cell.reciprocal().lengths()).max() > SETTINGS.vacuum)


def _mean_square_force(example: Example) -> float:
    return 0.0 if example.forces is None else float(np.mean(np.nan_to_num(example.forces) ** 2))
