"""Testing two labels (reference results) of near structures against each other, with no model.

On the straight segment between them, the energy changes by the mean of its slopes at the two ends,
up to a term of third order. The slopes come from the forces and the stress. A larger mismatch shows
noise, Pulay stress or forces of the wrong sign.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress

from ase_uq.data.example import Example
from ase_uq.structures.identity import kind_of


@dataclass(frozen=True)
class SegmentLimits:
    """Which labels are compared, and how large the term of third order may be."""

    longest_move: float = 1.0
    """Å. If an atom moves further, the slopes at the ends say little of the way between."""
    bond_length: float = 3.0
    """Å. A strain counts as the move by which it stretches a bond of this length."""
    anharmonic_move: float = 0.3
    """Å at which the term of third order may equal that of second order. For a Morse bond that
    takes about 1.2 Å, so this leaves a factor of four."""
    telling_energy: float = 0.02
    """eV. A smaller change of energy may be noise, and says nothing of the sign of the forces."""
    sign_factor: float = 3.0
    """Forces have the right sign if they fit the energies this many times better than reversed."""
    most_labels: int = 60
    """Only this many labels are compared in pairs, which bounds the cost."""


LIMITS = SegmentLimits()


class Segment(NamedTuple):
    """The straight way from one label to another. All energies are in eV."""

    length: float
    """Å: the longest move of an atom."""
    energy_change: float
    first_slope: float
    """The change of energy that the first label's forces and stress predict for the whole way."""
    last_slope: float
    """The same by the second label's."""
    third_order: float
    """How far a smooth surface may be from the mean of those two."""
    volume_change: float
    """Å³."""

    @property
    def mismatch(self) -> float:
        """The mean of the slopes, less the change of energy."""
        return (self.first_slope + self.last_slope) / 2 - self.energy_change


def segment_between(first: Example, last: Example) -> Segment | None:
    """Return the way between two labels, or None if they are too unlike to be compared."""
    if first.forces is None or last.forces is None or kind_of(first.atoms) != kind_of(last.atoms):
        return None
    cell_change = (last.atoms.cell.array - first.atoms.cell.array) * first.atoms.pbc[:, None]
    if cell_change.any() and (first.stress is None or last.stress is None):
        return None
    position_change = last.atoms.positions - first.atoms.positions
    first_slope, moves, strain = _slope(first, position_change, cell_change)
    length = max(np.linalg.norm(moves, axis=1).max(), LIMITS.bond_length * abs(strain).max())
    if length > LIMITS.longest_move:
        return None
    last_slope, _, _ = _slope(last, position_change, cell_change)
    force_changes = np.linalg.norm(np.nan_to_num(last.forces - first.forces), axis=1)
    second_order = force_changes @ np.linalg.norm(moves, axis=1) / 2
    second_order += np.sum(abs((_virial(last) - _virial(first)) * strain)) / 2
    return Segment(
        length=length,
        energy_change=last.energy - first.energy,
        first_slope=first_slope,
        last_slope=last_slope,
        third_order=second_order * length / LIMITS.anharmonic_move,
        volume_change=last.atoms.cell.volume - first.atoms.cell.volume,
    )


def segments_among(labels: Sequence[Example]) -> Iterator[Segment]:
    """Yield the segment between each two near labels. If there are many, the first ones count."""
    for first, last in combinations(labels[: LIMITS.most_labels], 2):
        segment = segment_between(first, last)
        if segment:
            yield segment


def has_right_sign(number: int, labels: Mapping[int, Example]) -> bool:
    """Tell whether the energy of the nearest label confirms the sign of one job's forces.

    The labels are given by the numbers of their jobs. Only jobs with nearby numbers are tried.
    """
    numbers = range(number - LIMITS.most_labels // 2, number + LIMITS.most_labels // 2)
    others = [labels[other] for other in numbers if other in labels]
    segments = filter(None, (segment_between(labels[number], other) for other in others))
    telling = [step for step in segments if abs(step.energy_change) > LIMITS.telling_energy]
    if not telling:
        return False
    nearest = min(telling, key=lambda segment: segment.length)
    one_reversed = nearest._replace(first_slope=-nearest.first_slope)
    both_reversed = one_reversed._replace(last_slope=-nearest.last_slope)
    if_reversed = min(abs(one_reversed.mismatch), abs(both_reversed.mismatch))
    return LIMITS.sign_factor * abs(nearest.mismatch) < if_reversed


def _slope(
    label: Example, position_change: np.ndarray, cell_change: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the label's slope in eV along a way, and that way as moves (N, 3) and a strain."""
    strain = np.linalg.pinv(label.atoms.cell.array) @ cell_change
    moves = position_change - label.atoms.positions @ strain
    work_of_forces = np.sum(np.nan_to_num(np.asarray(label.forces)) * moves)
    return float(np.sum(_virial(label) * strain) - work_of_forces), moves, strain


def _virial(label: Example) -> np.ndarray:
    """Return the stress times the volume (3, 3) in eV, which is zero if there is no stress."""
    if label.stress is None:
        return np.zeros((3, 3))
    return voigt_6_to_full_3x3_stress(label.stress) * label.atoms.cell.volume
