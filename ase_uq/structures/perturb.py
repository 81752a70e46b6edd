"""Random rattles, strains and defects.

`shaken` and `squeezed` return copies, and the others change the structure in place. Seeded results
depend on the order in which the random numbers are drawn here.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ase import Atoms

from ase_uq.structures.neighbors import find_pairs


@dataclass(frozen=True)
class Distortions:
    """How far `shaken` and `squeezed` move atoms. The values were set by hand."""

    shake: float = 0.025
    """An atom is shaken by this share of the distance to its nearest neighbour."""
    longest_bond: float = 3.5
    """Å. If the nearest neighbour is further away, it counts as this far."""
    longest_contact: float = 4.5
    """Å. Atoms that are further apart are never squeezed together."""
    squeezed_contacts: int = 3
    """How many of the closest contacts of each pair of elements are shortened."""
    squeeze: float = 0.12
    """The largest share of its length that a contact loses."""
    soft_contact: float = 0.9
    """A contact beyond this share of ``longest_bond``, as between like ions, is soft."""
    soft_factor: float = 2
    """A soft contact may lose this many times as much."""


DISTORTIONS = Distortions()


def rattle(atoms: Atoms, amplitude: float | np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Displace the atoms at random, as far as their constraints allow.

    ``amplitude`` is the standard deviation in Å along each axis, for all atoms or as (N, 1) for
    each. The result is the displacements (N, 3) in Å, as they were drawn.
    """
    displacements = rng.normal(0, amplitude, (len(atoms), 3))
    atoms.set_positions(atoms.positions + displacements)
    return displacements


def rattle_without_collisions(
    atoms: Atoms,
    amplitude: float,
    rng: np.random.Generator,
    *,
    closest: float,
    attempts: int = 20,
    shrinkage: float = 0.75,
) -> None:
    """Rattle the atoms, and draw back those that come within ``closest`` Å of another.

    The displacements of such atoms are multiplied by ``shrinkage`` until none is left, or until
    ``attempts`` sets of positions have been tried.
    """
    start = atoms.get_positions()
    displacements = rattle(atoms, amplitude, rng)
    for _ in range(attempts - 1):
        colliding = np.unique(find_pairs(atoms, closest).ends)
        if not len(colliding):
            return
        displacements[colliding] *= shrinkage
        atoms.set_positions(start + displacements)


def strain(
    atoms: Atoms,
    rng: np.random.Generator,
    *,
    shear: float,
    stretch: float,
    largest_stretch: float = np.inf,
) -> None:
    """Strain the cell at random, and move the atoms with it. A molecule is left as it is.

    The strain is (A + Aᵀ) / 2 + s·I. The entries of A (3, 3) are normal with the standard deviation
    ``shear``. The isotropic part s is normal with the standard deviation ``stretch``, and is
    clipped to ± ``largest_stretch``.
    """
    entries = rng.normal(0, shear, (3, 3))
    isotropic = np.clip(rng.normal(0, stretch), -largest_stretch, largest_stretch)
    tensor = (entries + entries.T) / 2 + isotropic * np.eye(3)
    if atoms.pbc.any():
        atoms.set_cell(atoms.cell.array @ (np.eye(3) + tensor), scale_atoms=True)


def shaken(
    atoms: Atoms, rng: np.random.Generator, heat: float = 1.0, stretch: float = 0.0
) -> Atoms:
    """Return a copy with small random displacements, like a frame that MD may soon reach.

    ``heat`` multiplies the displacements, and ``stretch`` is an isotropic strain.
    """
    pairs = find_pairs(atoms, DISTORTIONS.longest_bond)
    shortest = np.full(len(atoms), DISTORTIONS.longest_bond)
    np.minimum.at(shortest, pairs.ends, pairs.distances()[:, None])
    copy = atoms.copy()
    rattle(copy, heat * DISTORTIONS.shake * shortest[:, None], rng)
    if stretch:
        copy.set_cell(copy.cell * (1 + stretch), scale_atoms=True)
    return copy


def squeezed(atoms: Atoms, rng: np.random.Generator) -> Atoms:
    """Return a copy with its closest contacts shortened, like the rare hard collisions of MD."""
    copy = atoms.copy()
    pairs = find_pairs(atoms, DISTORTIONS.longest_contact)
    lengths = pairs.distances()
    order = np.argsort(lengths)
    is_unmoved = np.ones(len(atoms), dtype=bool)
    # One integer names the two elements of each pair.
    element_pairs = np.sort(atoms.numbers[pairs.ends[order]], axis=1) @ [1000, 1]
    for element_pair in np.unique(element_pairs):
        for pair in order[element_pairs == element_pair][: DISTORTIONS.squeezed_contacts]:
            ends = pairs.ends[pair]
            if is_unmoved[ends].all():
                most = DISTORTIONS.squeeze
                if lengths[pair] > DISTORTIONS.soft_contact * DISTORTIONS.longest_bond:
                    most *= DISTORTIONS.soft_factor
                move = rng.uniform(0, most) / 2 * pairs.vectors[pair]
                copy.positions[ends] += [move, -move]
                is_unmoved[ends] = False
    return copy


def make_vacancy(atoms: Atoms, rng: np.random.Generator) -> None:
    """Remove one atom at random."""
    del atoms[int(rng.integers(len(atoms)))]


def cleave(atoms: Atoms, gap: float, rng: np.random.Generator) -> None:
    """Open ``gap`` Å of vacuum in a crystal, at a random height above a random face of its cell."""
    axis = rng.integers(3)
    atoms.translate(rng.random() * atoms.cell[axis])
    atoms.wrap()
    atoms.cell[axis] *= 1 + gap * np.linalg.norm(atoms.cell.reciprocal()[axis])
