"""Measuring the Pulay stress of labels, from the errors that a model makes on them.

The Pulay stress is the constant gap between a DFT code's stress and the strain derivative of its
energy. Among similar structures, a model's energy error is the integral of its stress error over
the volume, whether the model has followed the energies, the stresses or neither. What is left over
grows in proportion to the volume, and its slope is the Pulay stress that the model lacks. A
"series" here is a set of bulk cells of one formula and phase, in the order of their volumes.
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

    vacuum_gap: float = 5.0
    """Å. A wider empty layer is vacuum, and the volume of such a cell is no measure of strain."""
    phase_step: float = 0.1
    """Cells of one formula with a larger step in ln V between them may be different phases."""
    min_volume_range: float = 1e-3
    """Cells with a smaller range of ln V have one volume."""
    max_series_length: int = 40
    """The most structures that are used of one series, so that other series count too."""
    max_atoms: int = 2000
    """No series is added beyond this many atoms, so a measurement costs a few training steps."""
    min_degrees_of_freedom: int = 4
    """Labels needed beyond the number of unknowns. Fewer cannot show their scatter."""
    max_degrees_of_freedom: int = 30
    """A model's errors on like structures are related, so more labels count only as this many."""
    false_alarm_rate: float = 1e-3
    """The probability that scatter alone passes for a Pulay stress in one measurement."""
    min_stress: float = 0.1 * units.GPa
    """eV/Å³. A smaller one changes a lattice constant by under 0.1% in all but soft solids."""
    volume_margin: float = 1.1
    """The stress stays constant up to this many times the largest volume that it was seen at."""


PULAY_FIT = PulaySettings()


class PulayFit:
    """A regression for the Pulay stress, on those labels that can reveal one.

    ``examples`` are keyed by their row in the data set. `rows` lists the S of them that a model
    must predict. It is empty if the labels cannot reveal a Pulay stress.
    """

    def __init__(self, examples: Mapping[int, Example]) -> None:
        series = _series(examples)
        self.rows = [row for members in series for row in members]
        unknowns = len(series) + 2  # an energy zero for each series, the heat term and the slope
        if len(self.rows) - unknowns < PULAY_FIT.min_degrees_of_freedom:
            self.rows = []
            return
        chosen = [examples[row] for row in self.rows]
        self._sizes = np.array([len(example.atoms) for example in chosen])
        self._volumes = np.array([example.atoms.cell.volume for example in chosen]) / self._sizes
        owners = np.repeat(np.arange(len(series)), [len(members) for members in series])
        self._same_series = np.diff(owners) == 0
        """(S - 1,): whether each structure is in the same series as the next."""
        # Each series has its energy zero. A model's error also grows with the heat of a structure,
        # which must not count as an effect of thermal expansion.
        # The mean square force stands for that heat.
        heat = np.array([_mean_square_force(example) for example in chosen])
        nuisance = np.c_[np.eye(len(series))[owners], heat]
        self._nuisance_projector = nuisance @ np.linalg.pinv(nuisance, rcond=1e-6)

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
        the result is ``earlier``, the value from other labels. If these labels rule that value out,
        the result is zero.
        """
        excess, margin = self._excess(energy_errors / self._sizes, stress_errors)
        measured = present.stress - excess
        if abs(measured) > max(margin, PULAY_FIT.min_stress):
            return PulayStress(measured, PULAY_FIT.volume_margin * float(self._volumes.max()))
        if abs(measured - earlier.stress) > margin:
            return PulayStress()
        return earlier

    def _excess(self, energies: np.ndarray, stresses: np.ndarray) -> tuple[float, float]:
        """Return the model's Pulay stress minus the labels', and its confidence half-width.

        Both are in eV/Å³. ``energies`` (S,) are errors in eV per atom, and ``stresses`` in eV/Å³.
        """
        # The trapezoid rule gives the work of the stress errors along each series.
        steps = np.diff(self._volumes) * self._same_series
        work = np.r_[0.0, np.cumsum(steps * (stresses[1:] + stresses[:-1]) / 2)]
        unexplained = work - energies
        unexplained -= self._nuisance_projector @ unexplained
        volumes = self._volumes - self._nuisance_projector @ self._volumes
        sum_of_squares = volumes @ volumes
        if not sum_of_squares > (PULAY_FIT.min_volume_range * self._volumes.mean()) ** 2 / 2:
            return 0.0, np.inf

        slope = volumes @ unexplained / sum_of_squares
        residuals = unexplained - slope * volumes
        leverages = np.diag(self._nuisance_projector) + volumes**2 / sum_of_squares
        freedom = len(volumes) - leverages.sum()
        # Of these two estimates of the slope's variance, the jackknife's is the larger where the
        # slope rests on a few outlying structures.
        least_squares = residuals @ residuals / freedom / sum_of_squares
        left_out_shifts = volumes * residuals / np.maximum(1 - leverages, 1e-6) / sum_of_squares
        jackknife = np.sum(left_out_shifts**2)
        # The difference of two successive errors has twice the variance of one.
        stress_noise = np.mean(np.diff(stresses)[self._same_series] ** 2) / 2 / freedom
        independent = min(freedom, PULAY_FIT.max_degrees_of_freedom)
        variance = (max(least_squares, jackknife) + stress_noise) * freedom / independent
        t_quantile = stdtrit(independent, 1 - PULAY_FIT.false_alarm_rate / 2)
        return float(slope), float(t_quantile * variance**0.5)


def _series(examples: Mapping[int, Example]) -> list[list[int]]:
    """Return the rows of each series in the order of their volumes, the longest series first."""
    formulas = defaultdict(list)
    for row, example in examples.items():
        atoms = example.atoms
        if example.stress is None or not atoms.pbc.all():
            continue
        energy_weight, _, stress_weight = loss_weights(atoms)
        if energy_weight and stress_weight:
            formula = np.sort(atoms.numbers).tobytes()
            formulas[formula].append((np.log(atoms.cell.volume), row))
    candidates = []
    for members in formulas.values():
        volumes, rows = map(np.array, zip(*sorted(members), strict=True))
        phase_starts = np.flatnonzero(np.diff(volumes) > PULAY_FIT.phase_step) + 1
        phases = zip(np.split(volumes, phase_starts), np.split(rows, phase_starts), strict=True)
        for phase_volumes, phase_rows in phases:
            if np.ptp(phase_volumes) > PULAY_FIT.min_volume_range:
                candidates.append(phase_rows)
    series: list[list[int]] = []
    atom_count = 0
    for rows in sorted(candidates, key=len, reverse=True):
        indices = np.linspace(0, len(rows) - 1, min(len(rows), PULAY_FIT.max_series_length))
        spaced = rows[indices.round().astype(int)].tolist()
        bulk = [row for row in spaced if not _has_vacuum(examples[row].atoms)]
        if len(bulk) > 2:
            series.append(bulk)
            atom_count += len(bulk) * len(examples[bulk[0]].atoms)
        if atom_count > PULAY_FIT.max_atoms:
            break
    return series


def _has_vacuum(atoms: Atoms) -> bool:
    """Tell whether an empty layer wider than ``vacuum_gap`` lies parallel to a cell face."""
    fractions = np.sort(atoms.get_scaled_positions(), axis=0)
    widest = np.diff(fractions, axis=0, append=fractions[:1] + 1).max(axis=0)
    return bool((widest / atoms.cell.reciprocal().lengths()).max() > PULAY_FIT.vacuum_gap)


def _mean_square_force(example: Example) -> float:
    return 0.0 if example.forces is None else float(np.mean(np.nan_to_num(example.forces) ** 2))
