"""The structure of a pw.x input, in any of the ways in which that can state a cell.

ASE reads only ``ibrav = 0``. The lattices here are those of pw.x's description of its input.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from ase import Atoms, units
from ase.geometry import cellpar_to_cell

from ase_uq.data.codes.namelists import Card, Namelist, as_text, number, parse

_FACE_CENTRED = [(1, 0, 1), (1, 1, 0), (0, 1, 1)]
_BODY_CENTRED = [(1, 1, 1), (-1, 1, 1), (-1, -1, 1)]
_BASE_CENTRED = [(1, 1, 0), (-1, 1, 0), (0, 0, 2)]
HALF_STEPS = {
    2: [(-1, 0, 1), (0, 1, 1), (-1, 1, 0)],
    3: _BODY_CENTRED,
    -3: [(-1, 1, 1), (1, -1, 1), (1, 1, -1)],
    7: [(1, -1, 1), (1, 1, 1), (-1, -1, 1)],
    9: _BASE_CENTRED,
    -9: [(1, -1, 0), (1, 1, 0), (0, 0, 2)],
    91: [(2, 0, 0), (0, 1, -1), (0, 1, 1)],
    10: _FACE_CENTRED,
    11: _BODY_CENTRED,
    13: [(1, 0, -1), (0, 2, 0), (1, 0, 1)],
    -13: _BASE_CENTRED,
}
"""For each centred lattice's ``ibrav``, its vectors in halves of the conventional ones."""
CUBIC = (1, 2, 3, -3)
HEXAGONAL = 4
RHOMBOHEDRAL = (5, -5)
TETRAGONAL = (6, 7)
UNIQUE_AXIS_C = (12, 13)
UNIQUE_AXIS_B = (-12, -13)
TRICLINIC = 14
LATTICE_SETTINGS = ("celldm", "a", "b", "c", "cosab", "cosac", "cosbc")
"""The settings from which pw.x makes a cell."""


def structure_of(system: Namelist, cards: Mapping[str, Card], elements: Mapping[str, str]) -> Atoms:
    """Return an input's structure. ``elements`` gives the element of each species' label."""
    ibrav = int(system["ibrav"])
    system = dict(system)
    for index, value in enumerate(system.pop("celldm", "").replace(",", " ").split(), 1):
        system[f"celldm({index})"] = value
    dimensions = _dimensions(system, ibrav)
    lattice_constant = dimensions[0]
    if ibrav:
        cell = _bravais_cell(ibrav, dimensions)
    else:
        unit, rows = cards["CELL_PARAMETERS"]
        unit = unit or ("alat" if lattice_constant else "bohr")
        cell = _vectors(rows[:3]) * _length_of(unit, lattice_constant)
    unit, rows = cards["ATOMIC_POSITIONS"]
    rows = rows[: int(system["nat"])]
    positions = _vectors([row[1:] for row in rows])
    if unit == "crystal":
        positions = positions @ cell
    else:
        positions *= _length_of(unit or "alat", lattice_constant or float(np.linalg.norm(cell[0])))
    return Atoms([elements[row[0].lower()] for row in rows], positions, cell=cell, pbc=True)


def with_explicit_cell(text: str) -> str:
    """Return an input with its cell and its positions in Å, which is the form that ASE reads."""
    namelists, cards = parse(text)
    system = namelists["system"]
    rows = cards["ATOMIC_POSITIONS"].rows[: int(system["nat"])]
    atoms = structure_of(system, cards, {row[0].lower(): "X" for row in rows})
    kept = {key: system[key] for key in system if key.partition("(")[0] not in LATTICE_SETTINGS}
    pairs = zip(rows, atoms.positions.astype(str).tolist(), strict=True)
    positions = [[row[0], *position, *row[4:]] for row, position in pairs]
    cards["ATOMIC_POSITIONS"] = Card("angstrom", positions)
    cards["CELL_PARAMETERS"] = Card("angstrom", atoms.cell.array.astype(str).tolist())
    return as_text(namelists | {"system": kept | {"ibrav": "0"}}, cards)


def starting_magnetizations(text: str) -> list[float]:
    """Return each atom's starting magnetisation. ASE gives all species of an element the same."""
    namelists, cards = parse(text)
    system = namelists["system"]
    labels = [row[0].lower() for row in cards["ATOMIC_SPECIES"].rows]
    rows = cards["ATOMIC_POSITIONS"].rows[: int(system["nat"])]
    keys = [f"starting_magnetization({labels.index(row[0].lower()) + 1})" for row in rows]
    return [number(system.get(key, "0")) for key in keys]


def _vectors(rows: list[list[str]]) -> np.ndarray:
    return np.array([[number(word) for word in row[:3]] for row in rows]).reshape(len(rows), 3)


def _length_of(unit: str, lattice_constant: float) -> float:
    """Return a unit of length in Å."""
    return {"angstrom": 1.0, "bohr": units.Bohr, "alat": lattice_constant}[unit]


def _dimensions(system: Namelist, ibrav: int) -> list[float]:
    """Return pw.x's six ``celldm``, with the first in Å. Those that are not given are zero."""
    if "a" not in system:
        values = [number(system.get(f"celldm({index})", "0")) for index in range(1, 7)]
        return [values[0] * units.Bohr, *values[1:]]
    a, b, c, cos_ab, cos_ac, cos_bc = (
        number(system.get(name, "0")) for name in LATTICE_SETTINGS[1:]
    )
    if ibrav == TRICLINIC:
        return [a, b / a, c / a, cos_bc, cos_ac, cos_ab]
    return [a, b / a, c / a, cos_ab, cos_ac, 0.0]


def _bravais_cell(ibrav: int, dimensions: list[float]) -> np.ndarray:
    """Return the cell vectors (3, 3) in Å of a lattice."""
    a, b_over_a, c_over_a, *cosines = dimensions
    if ibrav in RHOMBOHEDRAL:
        return a * _rhombohedral_cell(cosines[0], along_z=ibrav > 0)
    if ibrav in (*CUBIC, HEXAGONAL, *TETRAGONAL):
        b_over_a = 1.0
    if ibrav in CUBIC:
        c_over_a = 1.0
    if ibrav == HEXAGONAL:
        cosines = [0.0, 0.0, -0.5]
    elif ibrav in UNIQUE_AXIS_C:
        cosines = [0.0, 0.0, cosines[0]]
    elif ibrav in UNIQUE_AXIS_B:
        cosines = [0.0, cosines[1], 0.0]
    elif ibrav != TRICLINIC:
        cosines = [0.0, 0.0, 0.0]
    conventional = cellpar_to_cell([a, a * b_over_a, a * c_over_a, *np.degrees(np.arccos(cosines))])
    return np.array(HALF_STEPS.get(ibrav, 2 * np.eye(3))) / 2 @ conventional


def _rhombohedral_cell(cosine: float, along_z: bool) -> np.ndarray:
    """Return three unit vectors with this cosine between them, around z or else around (111)."""
    x = np.sqrt((1 - cosine) / 2)
    y = np.sqrt((1 - cosine) / 6)
    z = np.sqrt((1 + 2 * cosine) / 3)
    if along_z:
        return np.array([(x, -y, z), (0, 2 * y, z), (-x, -y, z)])
    diagonal = z - 2 * np.sqrt(2) * y
    elsewhere = z + np.sqrt(2) * y
    return np.where(np.eye(3, dtype=bool), diagonal, elsewhere) / np.sqrt(3)
