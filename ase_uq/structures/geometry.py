"""Basic facts about a structure: whether it is usable, what it states, and whether it changed.

The calculator calls several of these functions at every step of MD, so they are kept cheap.
"""

from __future__ import annotations

import copy
from functools import lru_cache

import numpy as np
from ase import Atoms
from ase.calculators.calculator import equal
from ase.constraints import FixAtoms

from ase_uq.errors import GeometryError
from ase_uq.structures.disorder import check_order

MAX_COORDINATE = 1e10
"""Å. Beyond this, float64 no longer resolves a bond length well."""
MIN_CELL_WIDTH = 1e-6
"""Å. A periodic lattice with a singular value below this has no extent in some direction."""
STATE_KEYS = {
    **dict.fromkeys(("charge", "total_charge"), "total charge"),
    **dict.fromkeys(("multiplicity", "spin_multiplicity", "mult"), "multiplicity"),
    **dict.fromkeys(("spin", "total_spin"), "spin"),
}
"""The keys of ``info``, in any case, that state a charge or a spin, each with its quantity."""
_GEOMETRY_PARTS = ("cell", "pbc", "positions", "numbers")
_COMPARED_ARRAYS = ("initial_charges", "initial_magmoms", "tags")
"""The per-atom arrays, besides the geometry, that a potential's prediction may depend on."""
_ABSENT = np.empty(0)


def check_geometry(atoms: Atoms) -> None:
    """Raise `GeometryError` unless there are atoms, at finite positions, in a usable cell.

    A disordered structure raises `InputError`.
    """
    check_order(atoms)
    if not len(atoms):
        raise GeometryError("the structure has no atoms")
    usable = (np.abs(atoms.positions) < MAX_COORDINATE).all(axis=1)
    if not usable.all():
        atom = int(usable.argmin())
        raise GeometryError(
            f"the position of atom {atom} is NaN or beyond {MAX_COORDINATE:g} Å: "
            f"{atoms.positions[atom]}"
        )
    if not (np.abs(atoms.cell.array) < MAX_COORDINATE).all():
        raise GeometryError(f"the cell is NaN or beyond {MAX_COORDINATE:g} Å")
    inverse_lattice(atoms)


def inverse_lattice(atoms: Atoms) -> np.ndarray:
    """Return (3, 3) in 1/Å, which turns positions into fractions of the periodic cell vectors.

    The cell vectors of open directions may be anything, and are ignored.
    """
    return _cached_inverse(atoms.cell.array.tobytes(), tuple(atoms.pbc.tolist()))


@lru_cache(1024)  # for a small cell, this takes longer than finding the pairs
def _cached_inverse(cell: bytes, periodic: tuple[bool, ...]) -> np.ndarray:
    pbc = np.array(periodic)
    lattice = np.frombuffer(cell).reshape(3, 3) * pbc[:, None]
    if pbc.any() and np.linalg.svd(lattice[pbc], compute_uv=False)[-1] < MIN_CELL_WIDTH:
        raise GeometryError(
            f"the structure is periodic (pbc={pbc.tolist()}) but has no cell along a "
            "periodic direction; give it a cell, or set pbc=False"
        )
    inverse = np.linalg.pinv(lattice) * pbc
    inverse.setflags(write=False)
    return inverse


def has_stress(atoms: Atoms) -> bool:
    """Tell whether a stress is defined: some direction is periodic, and the cell has a volume."""
    return any(atoms.pbc.tolist()) and all(map(any, atoms.cell.array.tolist()))


def volume_of(atoms: Atoms) -> float:
    """Return the cell's volume in Å³. It is kept, as MD asks for it several times in each step."""
    return _cached_volume(atoms.cell.array.tobytes())


@lru_cache(16)
def _cached_volume(cell: bytes) -> float:
    return float(abs(np.linalg.det(np.frombuffer(cell).reshape(3, 3))))


def widest_gaps(atoms: Atoms) -> np.ndarray:
    """Return (3,) in Å: across each axis of the cell, the thickest layer that holds no atom."""
    fractions = np.sort(atoms.get_scaled_positions(), axis=0)
    gaps = np.diff(fractions, axis=0, append=fractions[:1] + 1).max(axis=0)
    return gaps / atoms.cell.complete().reciprocal().lengths()


def middle_of_vacuum(atoms: Atoms) -> np.ndarray:
    """Return (3,) in fractions of the cell: the middle of the widest gap across each axis.

    A gap that crosses the face of the cell may have its middle above 1.
    """
    heights = np.sort(atoms.get_scaled_positions(wrap=False) % 1, axis=0)
    gaps = np.diff(heights, axis=0, append=heights[:1] + 1)
    below_vacuum = heights[gaps.argmax(axis=0), range(3)]
    return below_vacuum + gaps.max(axis=0) / 2


def join_across_vacuum(atoms: Atoms, axes: np.ndarray) -> None:
    """Move atoms by cell vectors, so that along these ``axes`` (3,) no vacuum lies between them."""
    if not axes.any():
        return
    fractions = atoms.get_scaled_positions(wrap=False)
    middle = middle_of_vacuum(atoms)
    for axis in np.flatnonzero(axes):
        images = np.floor(fractions[:, axis] - middle[axis])
        atoms.positions -= np.outer(images - images[0], atoms.cell[axis])


def fixed_atoms(atoms: Atoms) -> np.ndarray:
    """Return the mask (N,) of the atoms that `FixAtoms` holds."""
    mask = np.zeros(len(atoms), dtype=bool)
    for constraint in atoms.constraints:
        if isinstance(constraint, FixAtoms):
            mask[constraint.index] = True
    return mask


def frozen_copy(atoms: Atoms, geometry_only: bool) -> Atoms:
    """Return a copy for `changes_between`, which later edits of the original cannot reach."""
    frozen = atoms.copy()
    if not geometry_only:
        frozen.info = copy.deepcopy(atoms.info)
    return frozen


def geometry_bytes(atoms: Atoms) -> tuple[bytes, ...]:
    """Return the cell, periodicity, positions and atomic numbers as bytes, for quick comparison."""
    arrays = atoms.arrays
    return (
        atoms.cell.array.tobytes(),
        atoms.pbc.tobytes(),
        arrays["positions"].tobytes(),
        arrays["numbers"].tobytes(),
    )


def charge_and_spin(atoms: Atoms) -> dict[str, float | str]:
    """Return what the structure states of its total charge and its spin, by quantity."""
    stated = {}
    arrays = atoms.arrays
    if "initial_charges" in arrays:
        charge = _rounded_total(arrays["initial_charges"])
        if charge:
            stated["total charge"] = charge
    # In a solid the initial moments are only a guess; in a molecule they set the state.
    if "initial_magmoms" in arrays and not atoms.pbc.any():
        moment = _rounded_total(np.linalg.norm(arrays["initial_magmoms"].sum(axis=0)))
        if moment:
            stated["total magnetic moment"] = moment
    for key, value in atoms.info.items():
        quantity = STATE_KEYS.get(str(key).lower())
        if quantity:
            stated[quantity] = _rounded_total(value)
    return stated


def changes_between(old: Atoms, new: Atoms, geometry_only: bool) -> list[str]:
    """Return the names of the parts in which two structures differ.

    Unlike ASE's comparison, this is exact and quick. Unless ``geometry_only`` is set, it also sees
    the initial charges and moments, the tags and ``info``.
    """
    parts = zip(_GEOMETRY_PARTS, geometry_bytes(old), geometry_bytes(new), strict=True)
    changes = [name for name, before, after in parts if before != after]
    if not geometry_only:
        for name in _COMPARED_ARRAYS:
            if old.arrays.get(name, _ABSENT).tobytes() != new.arrays.get(name, _ABSENT).tobytes():
                changes.append(name)
        if not equal(old.info, new.info):
            changes.append("info")
    return changes


def _rounded_total(value: object) -> float | str:
    """Return the sum to one decimal, and never as -0.0. Anything but numbers becomes text."""
    try:
        return round(float(np.sum(np.asarray(value, dtype=float))), 1) + 0.0
    except (TypeError, ValueError):
        return str(value)
