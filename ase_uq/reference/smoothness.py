"""Finding labels that no smooth energy surface can have.

These are jumps of the energy or the stress between nearly equal structures, and exact zeros that a
parser gave for results which were never computed. ``checks.py`` uses them to keep such labels from
use. A label is the result of one reference calculation (a job), and all functions take the labels
by the number of their job.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from ase import Atoms, units

from ase_uq.data.example import Example
from ase_uq.structures.identity import kind_of
from ase_uq.structures.neighbors import find_pairs


@dataclass(frozen=True)
class SmoothnessLimits:
    """How far labels of nearly the same structure may differ.

    The limits are generous, since a false alarm stops a user's work. Those that give no reason were
    set by hand.
    """

    energy_comparison_distance: float = 0.5
    """Two energies are compared only if no atom or cell vector has moved further, in Å."""
    stiffness: float = 40.0
    """The largest spring constant between two such structures, in eV/Å². A double bond has this."""
    energy_jump: float = 0.3
    """An energy may always jump by this many eV, as a coarse k-mesh lets it."""
    energy_jump_per_atom: float = 0.05
    """It may also jump by this many eV per atom, if that is more."""
    unknown_stress: float = 100 * units.GPa
    """The stress in eV/Å³ that is assumed for a label without one: about all that matter bears."""
    stress_comparison_distance: float = 0.08
    """Two stresses are compared only if no atom or cell vector has moved further, in Å."""
    stress_jump: float = 1.0 * units.GPa
    """A stress may always jump by this many eV/Å³."""
    stress_stiffness: float = 1000 * units.GPa
    """It may also change by this many eV/Å³ for a move of 1 Å. Diamond's smallest cell has half of
    this."""
    fewest_peers: int = 4
    """A stress is compared with a model's only among at least this many near structures."""
    stress_scatters: float = 6.0
    """The model's error on one of those may be this many median deviations from the median
    error."""
    stress_change_share: float = 0.9
    """It may also deviate by this share of the change in stress that the model predicts."""
    trend_share: float = 0.5
    """A stress is right after all if a linear fit to the others misses it by less than this share
    of what the model does."""
    weakest_direction: float = 1e-3
    """That fit ignores a direction along which the structures spread by less than this share."""
    reversed_sign_factor: int = 3
    """The stress has the wrong sign if reversing it fits the model's this many times better."""
    interaction_range: float = 3.5
    """The distance in Å within which atoms surely exert forces on each other."""
    symmetry_tolerance: float = 1e-3
    """Symmetry explains zero forces if a trial repulsion on each atom sums to less than this, in
    Å."""
    dense_pairs_per_atom: int = 2
    """A cell with this many pairs per atom within that range cannot have a stress of exactly
    zero."""


LIMITS = SmoothnessLimits()


def energy_jumps(labels: Mapping[int, Example]) -> Iterator[tuple[int, float]]:
    """Yield each label whose energy jumps from those of all near structures, and the jump in eV.

    Between two structures, the energy can change by the work of the forces along the way. That is
    bounded by Σ (|F₁| + |F₂|) d + k d² / 2 over the atoms' moves d, with the stiffness k.
    """
    with_forces = {number: label for number, label in labels.items() if label.forces is not None}
    for numbers, points in _comparable_groups(with_forces):
        energies = np.array([labels[number].energy for number in numbers])
        size = len(labels[numbers[0]].atoms)
        jump = max(LIMITS.energy_jump, LIMITS.energy_jump_per_atom * size)
        if np.ptp(energies) < jump:
            continue
        force_sizes = np.array([_force_sizes(labels[number]) for number in numbers])
        for row, number in enumerate(numbers):
            moves = np.linalg.norm(points - points[row], axis=2)
            near = moves.max(axis=1) < LIMITS.energy_comparison_distance
            near[row] = False
            forces = force_sizes + force_sizes[row]
            work = (forces * moves + LIMITS.stiffness * moves**2 / 2).sum(axis=1)
            gaps = energies[row] - energies
            if near.any() and (abs(gaps) > jump + work)[near].all():
                yield number, float(gaps[near][0])


def stress_jumps(labels: Mapping[int, Example], errors: Mapping[int, np.ndarray]) -> dict[int, str]:
    """Return the cause for each stress that does not follow on from those of near structures.

    ``errors`` (6,) are a model's stress less the label's, where there is a model.
    """
    with_stress = {number: label for number, label in labels.items() if label.stress is not None}
    causes = {}
    for numbers, points in _comparable_groups(with_stress):
        stresses = np.array([labels[number].stress for number in numbers])
        predicted = stresses + [errors.get(number, np.full(6, np.nan)) for number in numbers]
        for row, number in enumerate(numbers):
            moves = np.linalg.norm(points - points[row], axis=2).max(axis=1)
            near = moves < LIMITS.stress_comparison_distance
            others = near & (np.arange(len(numbers)) != row)
            gaps = abs(stresses - stresses[row]).max(axis=1)
            is_too_far = gaps > LIMITS.stress_jump + LIMITS.stress_stiffness * moves
            row_among_near = int(near[:row].sum())
            if others.any() and is_too_far[others].all():
                size = gaps[others].min() / units.GPa
                causes[number] = f"the stress is {size:.3g} GPa from that of nearly the same cell"
                continue
            cause = _stress_fault_by_model(
                points[near], stresses[near], predicted[near], row_among_near
            )
            if cause:
                causes[number] = cause
    return causes


def placeholders(labels: Mapping[int, Example]) -> dict[int, str]:
    """Return the cause for each label whose forces or stress are zeros that stand for no result."""
    causes = {}
    for number, label in labels.items():
        no_forces = label.forces is not None and not np.nan_to_num(label.forces).any()
        no_stress = label.stress is not None and not label.stress.any()
        if no_forces and _lacks_symmetry(label.atoms):
            causes[number] = "all forces are exactly zero, which no symmetry explains"
        elif no_stress and label.atoms.pbc.all() and _is_dense(label.atoms):
            causes[number] = "the stress is exactly zero, as if it had not been computed"
    return causes


def _stress_fault_by_model(
    points: np.ndarray, stresses: np.ndarray, predicted: np.ndarray, row: int
) -> str | None:
    """Return what is wrong with one of the stresses (S, 6) of near structures, if anything.

    The model's own error is about the same for all of them. So it is the changes from one structure
    to another that are compared with those of the ``predicted`` stresses (S, 6). ``points`` are the
    structures' positions and cells.
    """
    if len(stresses) < LIMITS.fewest_peers or np.isnan(predicted).any():
        return None
    change = stresses - np.median(stresses, axis=0)
    expected = predicted - np.median(predicted, axis=0)
    errors = stresses - predicted
    deviations = np.linalg.norm(errors - np.median(errors, axis=0), axis=1)
    if deviations[row] < LIMITS.stress_jump / 2:
        return None
    misfit = np.linalg.norm(change - expected)
    misfit_if_reversed = np.linalg.norm(change + expected)
    if misfit_if_reversed < misfit / LIMITS.reversed_sign_factor:
        return "the stress seems to have the other sign, since it changes opposite to the model's"
    allowed = max(LIMITS.stress_jump, LIMITS.stress_scatters * np.median(deviations))
    if deviations[row] <= max(allowed, LIMITS.stress_change_share * np.linalg.norm(expected[row])):
        return None
    if _distance_from_trend(points, stresses, row) < LIMITS.trend_share * deviations[row]:
        return None  # it is the model that has the wrong stiffness
    size = deviations[row] / units.GPa
    return f"the stress is {size:.3g} GPa from what the model and the near labels give"


def _distance_from_trend(points: np.ndarray, stresses: np.ndarray, row: int) -> float:
    """Return by how many eV/Å³ one stress differs from a linear fit to the others."""
    others = np.arange(len(points)) != row
    offsets = (points - points[others].mean(axis=0)).reshape(len(points), -1)
    changes = stresses - stresses[others].mean(axis=0)
    slopes = np.linalg.lstsq(offsets[others], changes[others], rcond=LIMITS.weakest_direction)[0]
    return float(np.linalg.norm(changes[row] - offsets[row] @ slopes))


def _comparable_groups(labels: Mapping[int, Example]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield the S labels of each `kind_of` structure, with their points (S, N + 3, 3) in Å.

    Structures of one kind differ only in their geometry. The cell vectors count as three more
    atoms, on which the stress acts.
    """
    kinds = defaultdict(list)
    for number, label in labels.items():
        kinds[kind_of(label.atoms)].append(number)
    for numbers in kinds.values():
        frames = [labels[number].atoms for number in numbers]
        yield numbers, np.array([np.vstack([atoms.positions, atoms.cell]) for atoms in frames])


def _force_sizes(label: Example) -> np.ndarray:
    """Return (N + 3,) in eV/Å: the size of the force on each atom and on each cell vector."""
    on_atoms = np.linalg.norm(np.nan_to_num(np.asarray(label.forces)), axis=1)
    if not label.atoms.pbc.any():
        return np.append(on_atoms, np.zeros(3))
    stress = LIMITS.unknown_stress if label.stress is None else np.linalg.norm(label.stress)
    return np.append(on_atoms, stress * label.atoms.cell.complete().areas())


def _lacks_symmetry(atoms: Atoms) -> bool:
    """Tell whether a plain repulsion would move any atom, which symmetry may forbid."""
    pairs = find_pairs(atoms, LIMITS.interaction_range)
    pushes = pairs.vectors * (1 - pairs.distances() / LIMITS.interaction_range)[:, None] ** 2
    forces = np.zeros((len(atoms), 3))
    np.add.at(forces, pairs.ends[:, 0], -pushes)
    np.add.at(forces, pairs.ends[:, 1], pushes)
    return bool(abs(forces).max() > LIMITS.symmetry_tolerance)


def _is_dense(atoms: Atoms) -> bool:
    pair_count = len(find_pairs(atoms, LIMITS.interaction_range).ends)
    return pair_count >= LIMITS.dense_pairs_per_atom * len(atoms)
