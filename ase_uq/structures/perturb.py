"""Random rattles, strains and defects.

Each function changes the structure in place. Seeded results depend on the order in which the
random numbers are drawn here.
"""

from __future__ import annotations

import numpy as np
from ase import Atoms

from ase_uq.structures.neighbors import find_pairs


def rattle(atoms: Atoms, amplitude: float, rng: np.random.Generator) -> np.ndarray:
    """Displace the atoms at random, as far as their constraints allow.

    ``amplitude`` is the standard deviation in Å along each axis. The result is the displacements
    (N, 3) in Å, as they were drawn.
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


def make_vacancy(atoms: Atoms, rng: np.random.Generator) -> None:
    """Remove one atom at random."""
    del atoms[int(rng.integers(len(atoms)))]


def cleave(atoms: Atoms, gap: float, rng: np.random.Generator) -> None:
    """Open ``gap`` Å of vacuum in a crystal, at a random height above a random face of its cell."""
    axis = rng.integers(3)
    atoms.translate(rng.random() * atoms.cell[axis])
    atoms.wrap()
    atoms.cell[axis] *= 1 + gap * np.linalg.norm(atoms.cell.reciprocal()[axis])
