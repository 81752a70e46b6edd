"""Repeating a cell for MD, and telling one that is too small for it."""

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
MOST_ATOMS = 10**7
FEW_ATOMS = 4
"""A cell with fewer has hardly a wave in which neighbouring atoms move against each other."""
ENOUGH_WIDTH = 10.0
"""Å. An atom is then out of the reach of its images, for most models."""


def repeat_counts(atoms: Atoms, repeat: int | Sequence[int]) -> Repeat:
    """Return three counts. A single one is for each periodic axis that runs through no vacuum."""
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
    if len(atoms) * math.prod(counts) > MOST_ATOMS:
        raise InputError(f"that supercell would have over {MOST_ATOMS:,} atoms")
    return tuple(counts)


def supercell(atoms: Atoms, repeat: Repeat) -> Atoms:
    """Return the repeated cell, at rest. Copies with the same momenta would always move as one."""
    if repeat == ONCE:
        return atoms
    stated = charge_and_spin(Atoms(info=atoms.info))
    for quantity, value in stated.items():
        if value != (1 if quantity == "multiplicity" else 0):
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
    if len(atoms) >= FEW_ATOMS:
        return
    filled = filled_axes(atoms)
    if not filled.any():
        if len(atoms) == 1:
            raise InputError("a lone atom feels no force at any step, so its MD means nothing")
        return
    widths = 1 / atoms.cell.complete().reciprocal().lengths()
    counts = np.where(filled, np.maximum(np.ceil(ENOUGH_WIDTH / widths), 2), 1).astype(int).tolist()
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
