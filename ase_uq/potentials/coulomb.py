"""The Coulomb energy of Gaussian clouds of charge, in molecules and in periodic cells.

Two clouds of the width σ have the energy k q q′ erf(r / 2σ) / r. Beyond a few σ that is the energy
of point charges, and further in it is smooth, so that a local potential can learn the rest. In a
periodic cell, it is exactly the reciprocal part of an Ewald sum. Charges are in e, N counts atoms
and S structures.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from ase import Atoms, units

from ase_uq.errors import InputError
from ase_uq.runtime.compiling import compiled
from ase_uq.structures.electronic_state import charge_and_unpaired

COULOMB = units.Hartree * units.Bohr
"""eV Å. The energy of two unit charges is this divided by their distance."""
WIDTHS_PER_CUTOFF = 4.4
"""σ is a potential's cutoff divided by this. At the cutoff, the clouds then have 99.8% of the
energy of point charges. It is part of the meaning of a saved model."""
LAST_WAVE = 4.3
"""The Ewald sum ends where σk reaches this, and its terms have fallen by a factor of 10⁸."""
SLAB_GAP = 3.0
"""A slab is repeated with a vacuum of this many times its longer cell vector, or of 10 σ if that is
more. The images then interact only through their dipoles, to one part in 10⁸."""
ATOMS_AT_ONCE = 256
"""The phases of so many atoms are held in memory together."""


class Coulomb(NamedTuple):
    """The electrostatic part of the results of S structures with N atoms in all."""

    energies: np.ndarray
    """(N,) in eV."""
    forces: np.ndarray
    """(N, 3) in eV/Å."""
    virials: np.ndarray
    """(S, 3, 3) in eV: the derivative of the energy by the strain. It is zero for a molecule."""


def has_sum(atoms: Atoms) -> bool:
    """Tell whether `coulomb_of` takes the structure. A wire and a charged slab have no sum here."""
    directions = atoms.pbc.sum()
    return directions in (0, 3) or (directions == 2 and not charge_and_unpaired(atoms)[0])


def coulomb_of(atoms: Atoms, charges: np.ndarray, width: float) -> Coulomb:
    """Return the energy of clouds with these charges (N,) and this ``width`` σ in Å.

    It includes each cloud's energy in its own field, so it is near zero in neutral matter.
    """
    positions = np.ascontiguousarray(atoms.positions)
    if atoms.pbc.all():
        return ewald_sum(positions, atoms.cell.array, charges, width)
    if atoms.pbc.any():
        return _of_slab(atoms, charges, width)
    potentials, fields = direct_sum(positions, np.array([len(atoms)]), charges, width)
    potentials += COULOMB * charges / (width * math.sqrt(math.pi))
    return Coulomb(charges * potentials / 2, charges[:, None] * fields, np.zeros((1, 3, 3)))


def _of_slab(atoms: Atoms, charges: np.ndarray, width: float) -> Coulomb:
    """Sum over two directions, with the correction of Yeh and Berkowitz (1999) for the third."""
    if not has_sum(atoms):
        raise InputError(
            "this model has long-range electrostatics, which it cannot sum for a wire or a charged "
            "slab with open sides. Put the structure in a box with vacuum, and set pbc=True"
        )
    plane = atoms.cell.array[atoms.pbc]
    normal = np.cross(*plane) / np.linalg.norm(np.cross(*plane))
    heights = atoms.positions @ normal
    heights -= heights.mean()
    gap = max(SLAB_GAP * np.linalg.norm(plane, axis=1).max(), 10 * width)
    cell = np.vstack([plane, (np.ptp(heights) + gap) * normal])
    energies, forces, virials = ewald_sum(atoms.positions, cell, charges, width)
    dipole = charges @ heights
    field = -4 * np.pi * COULOMB * dipole / abs(np.linalg.det(cell))
    correction = -field * charges * heights / 2
    by_strain = correction.sum() * (2 * np.outer(normal, normal) - np.eye(3))
    forces += np.outer(charges * field, normal)
    return Coulomb(energies + correction, forces, virials + by_strain)


def ewald_sum(
    positions: np.ndarray,
    cell: np.ndarray,
    charges: np.ndarray,
    width: float,
    summed: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Coulomb:
    """Sum over all images of a cell (3, 3). A net charge gets a uniform background.

    If the cell is divided among processes, each passes its own atoms, and ``summed`` adds up an
    array over the processes. The virial is that of the whole cell.
    """
    volume = abs(np.linalg.det(cell))
    reciprocal = 2 * np.pi * np.linalg.inv(cell).T
    limits = (LAST_WAVE / width * np.linalg.norm(cell, axis=1) / (2 * np.pi)).astype(int)
    # A wave and its opposite give the same, so only half of the last index is needed.
    indices = [np.arange(-limits[0], limits[0] + 1), np.arange(-limits[1], limits[1] + 1)]
    indices.append(np.arange(limits[2] + 1))
    grid = np.stack(np.meshgrid(*indices, indexing="ij"), axis=-1)
    waves = grid @ reciprocal
    squares = (waves**2).sum(axis=-1)
    squares[limits[0], limits[1], 0] = np.inf  # the wave k = 0 is left to the background
    weights = 4 * np.pi * COULOMB / volume * np.exp(-(width**2) * squares) / squares
    weights *= np.where(grid[..., 2] > 0, 2, 1) * (width**2 * squares < LAST_WAVE**2)

    angles = positions @ reciprocal.T
    structure_factor = np.zeros(weights.shape, complex)
    for rows, first_two, third in _phases(angles, indices):
        structure_factor += (first_two.T @ (charges[rows, None] * third)).reshape(weights.shape)
    structure_factor = summed(structure_factor)
    total_charge = structure_factor[limits[0], limits[1], 0].real

    # The potential at an atom is the real part of Σ amplitude · phase, over all waves.
    amplitudes = (weights * structure_factor.conj()).reshape(-1, len(indices[2]))
    leading_indices = grid[:, :, 0, :2].reshape(-1, 2)
    potentials = np.empty(len(positions))
    by_angles = np.empty((len(positions), 3))
    for rows, first_two, third in _phases(angles, indices):
        terms = first_two * (third @ amplitudes.T)
        potentials[rows] = terms.real.sum(axis=1)
        by_angles[rows, :2] = -terms.imag @ leading_indices
        by_angles[rows, 2] = -((first_two @ amplitudes) * third).imag @ indices[2]
    background = -4 * np.pi * COULOMB * width**2 * total_charge / volume

    of_waves = weights * abs(structure_factor) ** 2 / 2
    flat_waves = waves.reshape(-1, 3)
    virial = (flat_waves.T * (2 * of_waves * (1 / squares + width**2)).ravel()) @ flat_waves
    virial -= (of_waves.sum() + background * total_charge / 2) * np.eye(3)
    forces = -charges[:, None] * (by_angles @ reciprocal)
    return Coulomb(charges * (potentials + background) / 2, forces, virial[None])


def _phases(
    angles: np.ndarray, indices: list[np.ndarray]
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield the rows of some atoms, and two factors of their phases exp(i k·r).

    The first factor is for all pairs of the first two ``indices``, and the other for the third. So
    the sums over atoms and waves become products of matrices.
    """
    for start in range(0, len(angles), ATOMS_AT_ONCE):
        rows = slice(start, start + ATOMS_AT_ONCE)
        first, second, third = (
            np.exp(1j * np.outer(angles[rows, axis], indices[axis])) for axis in range(3)
        )
        yield rows, (first[:, :, None] * second[:, None]).reshape(len(first), -1), third


@compiled
def _pair_terms(positions: np.ndarray, i: int, j: int, width: float) -> tuple[float, float]:
    """Return the energy of two unit clouds in eV, and its slope divided by their distance."""
    squared = 0.0
    for axis in range(3):
        squared += (positions[j, axis] - positions[i, axis]) ** 2
    r = math.sqrt(squared) + 1e-12
    energy = COULOMB * math.erf(r / (2 * width)) / r
    overlap = COULOMB * math.exp(-squared / (4 * width**2)) / (width * math.sqrt(math.pi))
    return energy, (overlap - energy) / r**2


@compiled
def direct_sum(
    positions: np.ndarray, sizes: np.ndarray, charges: np.ndarray, width: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the potential (N,) in V and the field (N, 3) in V/Å that each atom feels.

    They come from the other atoms of its molecule. ``sizes`` (S,) are the molecules' atom counts.
    """
    potentials = np.zeros(len(positions))
    fields = np.zeros(positions.shape)
    stop = 0
    for size in sizes:
        stop += size
        for i in range(stop - size, stop):
            for j in range(i + 1, stop):
                energy, slope = _pair_terms(positions, i, j, width)
                potentials[i] += energy * charges[j]
                potentials[j] += energy * charges[i]
                for axis in range(3):
                    gradient = slope * (positions[j, axis] - positions[i, axis])
                    fields[i, axis] += gradient * charges[j]
                    fields[j, axis] -= gradient * charges[i]
    return potentials, fields


@compiled
def potential_changes(
    positions: np.ndarray, sizes: np.ndarray, charges: np.ndarray, width: float, moves: np.ndarray
) -> np.ndarray:
    """Return the first-order change (N,) of the potentials of `direct_sum` as the atoms move."""
    changes = np.zeros(len(positions))
    stop = 0
    for size in sizes:
        stop += size
        for i in range(stop - size, stop):
            for j in range(i + 1, stop):
                _, slope = _pair_terms(positions, i, j, width)
                change = 0.0
                for axis in range(3):
                    offset = positions[j, axis] - positions[i, axis]
                    change += slope * offset * (moves[j, axis] - moves[i, axis])
                changes[i] += change * charges[j]
                changes[j] += change * charges[i]
    return changes
