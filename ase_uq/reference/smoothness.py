"""Labels that no smooth energy surface can have: jumps between near structures, and bare zeros."""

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
    """How far labels of nearly the same structure may differ."""

    near: float = 0.5
    """Å. Two energies are compared only if no atom or cell vector has moved further."""
    stiffness: float = 40.0
    """eV/Å² that the forces between two such structures may change by. A double bond has this."""
    energy_jump: float = 0.3
    energy_jump_per_atom: float = 0.05
    """eV that an energy may jump by in any case, and for each atom, as a coarse k-mesh lets it."""
    very_near: float = 0.08
    """Å. The same as ``near``, for two stresses."""
    stress_jump: float = 1.0 * units.GPa
    """eV/Å³ that a stress may jump by in any case."""
    stress_stiffness: float = 1000 * units.GPa
    """eV/Å³ that it may change by for a move of 1 Å. Diamond's smallest cell has half of this."""
    fewest_peers: int = 4
    scatters: float = 6.0
    """A model's error on the stress may be this many times as far from the usual as is usual."""
    reach: float = 3.5
    """Å within which atoms surely feel each other."""


LIMITS = SmoothnessLimits()


def energy_jumps(labels: Mapping[int, Example]) -> Iterator[tuple[int, float]]:
    """Yield each label that no path joins to any near one, and its energy over theirs in eV."""
    with_forces = {number: label for number, label in labels.items() if label.forces is not None}
    for numbers, points in _alike(with_forces):
        energies = np.array([labels[number].energy for number in numbers])
        size = len(labels[numbers[0]].atoms)
        jump = max(LIMITS.energy_jump, LIMITS.energy_jump_per_atom * size)
        if np.ptp(energies) < jump:
            continue
        slopes = np.array([_slopes(labels[number]) for number in numbers])
        for row, number in enumerate(numbers):
            moves = np.linalg.norm(points - points[row], axis=2)
            near = moves.max(axis=1) < LIMITS.near
            near[row] = False
            work = ((slopes + slopes[row]) * moves + LIMITS.stiffness * moves**2 / 2).sum(axis=1)
            gaps = energies[row] - energies
            if near.any() and (abs(gaps) > jump + work)[near].all():
                yield number, float(gaps[near][0])


def stress_jumps(labels: Mapping[int, Example], errors: Mapping[int, np.ndarray]) -> dict[int, str]:
    """Return the cause for each stress that does not follow on from those of near structures.

    ``errors`` (6,) are a model's stress less the label's, where there is a model.
    """
    with_stress = {number: label for number, label in labels.items() if label.stress is not None}
    causes = {}
    for numbers, points in _alike(with_stress):
        stresses = np.array([labels[number].stress for number in numbers])
        predicted = stresses + [errors.get(number, np.full(6, np.nan)) for number in numbers]
        for row, number in enumerate(numbers):
            moves = np.linalg.norm(points - points[row], axis=2).max(axis=1)
            near = moves < LIMITS.very_near
            others = near & (np.arange(len(numbers)) != row)
            gaps = abs(stresses - stresses[row]).max(axis=1)
            is_too_far = gaps > LIMITS.stress_jump + LIMITS.stress_stiffness * moves
            place = int(near[:row].sum())
            if others.any() and is_too_far[others].all():
                size = gaps[others].min() / units.GPa
                causes[number] = f"the stress is {size:.3g} GPa from that of nearly the same cell"
            elif cause := _against_the_model(stresses[near], predicted[near], place):
                causes[number] = cause
    return causes


def placeholders(labels: Mapping[int, Example]) -> dict[int, str]:
    """Return the cause for each label with the bare zeros that a parser gives for what it lacks."""
    causes = {}
    for number, label in labels.items():
        no_forces = label.forces is not None and not np.nan_to_num(label.forces).any()
        no_stress = label.stress is not None and not label.stress.any()
        if no_forces and _is_lopsided(label.atoms):
            causes[number] = "all forces are exactly zero, which no symmetry explains"
        elif no_stress and label.atoms.pbc.all() and _is_dense(label.atoms):
            causes[number] = "the stress is exactly zero, as if it had not been computed"
    return causes


def _against_the_model(stresses: np.ndarray, predicted: np.ndarray, row: int) -> str | None:
    """Judge one of the stresses (S, 6) of near structures by how the model's changes among them."""
    if len(stresses) < LIMITS.fewest_peers or np.isnan(predicted).any():
        return None
    change = stresses - np.median(stresses, axis=0)
    expected = predicted - np.median(predicted, axis=0)
    errors = stresses - predicted
    misses = np.linalg.norm(errors - np.median(errors, axis=0), axis=1)
    if misses[row] < LIMITS.stress_jump / 2:
        return None
    if np.linalg.norm(change + expected) < np.linalg.norm(change - expected) / 3:
        return "the stress seems to have the other sign, since it changes opposite to the model's"
    allowed = max(LIMITS.stress_jump, LIMITS.scatters * np.median(misses))
    if misses[row] > max(allowed, 0.9 * np.linalg.norm(expected[row])):
        size = misses[row] / units.GPa
        return f"the stress is {size:.3g} GPa from what the model and the near labels give"
    return None


def _alike(labels: Mapping[int, Example]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield the S labels of each `kind_of` structure, with their points (S, N + 3, 3) in Å.

    The cell vectors count as three more atoms, on which the stress acts.
    """
    kinds = defaultdict(list)
    for number, label in labels.items():
        kinds[kind_of(label.atoms)].append(number)
    for numbers in kinds.values():
        frames = [labels[number].atoms for number in numbers]
        yield numbers, np.array([np.vstack([atoms.positions, atoms.cell]) for atoms in frames])


def _slopes(label: Example) -> np.ndarray:
    """Return (N + 3,) in eV/Å: the size of the force on each atom and on each cell vector."""
    on_atoms = np.linalg.norm(np.nan_to_num(np.asarray(label.forces)), axis=1)
    if not label.atoms.pbc.any():
        return np.append(on_atoms, np.zeros(3))
    # A label without a stress may be under any that matter bears.
    stress = 100 * units.GPa if label.stress is None else np.linalg.norm(label.stress)
    return np.append(on_atoms, stress * label.atoms.cell.complete().areas())


def _is_lopsided(atoms: Atoms) -> bool:
    """Tell whether a plain repulsion would move any atom, which symmetry may forbid."""
    pairs = find_pairs(atoms, LIMITS.reach)
    pushes = pairs.vectors * (1 - pairs.distances() / LIMITS.reach)[:, None] ** 2
    forces = np.zeros((len(atoms), 3))
    np.add.at(forces, pairs.ends[:, 0], -pushes)
    np.add.at(forces, pairs.ends[:, 1], pushes)
    return bool(abs(forces).max() > 1e-3)


def _is_dense(atoms: Atoms) -> bool:
    return len(find_pairs(atoms, LIMITS.reach).ends) >= 2 * len(atoms)
