"""Building a supercell for MD, and refusing or warning of a cell that is too small for MD."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import numpy as np
from ase import Atoms

from ase_uq.errors import AseUqWarning, InputError, check_counts
from ase_uq.structures.geometry import charge_and_spin
from ase_uq.structures.vacuum import filled_axes

Repeat = tuple[int, ...]
"""How often a cell is repeated along each of its three axes."""
ONCE: Repeat = (1, 1, 1)
"""The counts that leave a cell as it is."""
MOST_SUPERCELL_ATOMS = 10**7
"""A larger supercell is refused before it is built."""
FEWEST_ATOMS_FOR_MD = 4
"""A cell with fewer has hardly a wave in which neighbouring atoms move against each other."""
SUGGESTED_WIDTH = 10.0
"""Å that a suggested supercell spans. For most models, an atom then does not see its images."""


def repeat_counts(atoms: Atoms, repeat: int | Sequence[int]) -> Repeat:
    """Check the user's ``repeat``, and return one count for each axis.

    A single number applies to each periodic axis that runs through no vacuum.
    """
    counts = np.ravel(repeat).tolist()
    if len(counts) not in (1, 3):
        raise InputError(f"repeat takes one number or three, and not {len(counts)}")
    for count in counts:
        check_counts(repeat=count)
    if len(counts) == 1:
        filled = filled_axes(atoms)
        counts = np.where(filled if filled.any() else atoms.pbc, counts[0], 1).tolist()
    if not atoms.pbc.any() or (np.greater(counts, 1) & ~atoms.pbc).any():
        raise InputError(f"only a periodic direction can be repeated, and pbc={atoms.pbc.tolist()}")
    if len(atoms) * math.prod(counts) > MOST_SUPERCELL_ATOMS:
        raise InputError(f"that supercell would have over {MOST_SUPERCELL_ATOMS:,} atoms")
    return tuple(counts)


def supercell(atoms: Atoms, repeat: Repeat) -> Atoms:
    """Return the repeated cell, without momenta, since copies with equal ones would move as one."""
    if repeat == ONCE:
        return atoms
    stated = charge_and_spin(Atoms(info=atoms.info))
    for quantity, value in stated.items():
        neutral_singlet_value = 1 if quantity == "multiplicity" else 0
        if value != neutral_singlet_value:
            raise InputError(
                f"the cell states a {quantity} of {value}, which may not be that of a supercell. "
                "Repeat it yourself, and state the supercell's"
            )
    try:
        repeated = atoms.repeat(repeat)
    except NotImplementedError:
        raise InputError(
            "of all constraints, only FixAtoms can be repeated. Repeat the cell yourself, and then "
            "constrain it"
        ) from None
    repeated.arrays.pop("momenta", None)
    return repeated


def check_large_enough(atoms: Atoms) -> None:
    """Refuse MD of a single atom, and warn of a crystal's cell that has hardly more."""
    if len(atoms) >= FEWEST_ATOMS_FOR_MD:
        return
    filled = filled_axes(atoms)
    if not filled.any():
        if len(atoms) == 1:
            raise InputError("a lone atom feels no force at any step, so its MD means nothing")
        return
    widths = 1 / atoms.cell.complete().reciprocal().lengths()
    needed = np.maximum(np.ceil(SUGGESTED_WIDTH / widths), 2)
    counts = np.where(filled, needed, 1).astype(int).tolist()
    remedy = (
        f"Repeat it, with --repeat {' '.join(map(str, counts))} in ase-uq md, or with "
        f"atoms.repeat({tuple(counts)})"
    )
    if len(atoms) == 1:
        raise InputError(
            "this cell is too small for MD: its one atom moves with all its images, and so feels "
            f"no force at any step. {remedy}"
        )
    message = f"a cell of {len(atoms)} atoms is too small for most of its vibrations. {remedy}"
    warnings.warn(message, AseUqWarning, stacklevel=2)
