"""The structure in a CP2K input, and placing a job's atoms so that they fit its Poisson solver."""

from __future__ import annotations

from pathlib import Path
from typing import cast

import ase.io
import numpy as np
from ase import Atoms, units
from ase.geometry import cellpar_to_cell

from ase_uq.errors import InputError
from ase_uq.reference.inputs.base import text_if_any
from ase_uq.reference.inputs.cp2k_kinds import Kinds
from ase_uq.reference.inputs.cp2k_sections import Section, keyword_of, number, words_of
from ase_uq.reference.inputs.meshes import GAMMA, MeshedCell
from ase_uq.reference.motion import EXACT
from ase_uq.structures.electronic_state import MOLECULE_VACUUM
from ase_uq.structures.geometry import widest_gaps

UNITS = {"ANGSTROM": 1.0, "BOHR": units.Bohr, "NM": 10.0, "PM": 0.01, "M": 1e10}
UNITS |= {"DEG": 1.0, "RAD": 180 / np.pi}
"""The size of each of CP2K's units of length in Å, and of angle in degrees."""
ASE_FORMATS = {"CIF": "cif", "PDB": "proteindatabank"}
"""ASE's names for the formats of coordinate files that it reads here."""
CENTRE_TOLERANCE = 0.25
"""Å. The wavelet solver needs the atoms in the middle of the box. Within this they are left where
they are, since a shift against the grid changes the energy slightly."""
MT_MARGIN = 1.0
"""Å. The MT solver is right only for charges within half the box of each other. The nuclei must
stay under that by this much, which leaves a little room for the electrons."""
PRINTED_CELL_DECIMALS = 3
"""A log gives the cell vectors in Å to this many decimals."""


def structure_of(subsys: Section, folder: Path, kinds: Kinds) -> tuple[Atoms, list[str]]:
    """Return the periodic structure of &SUBSYS, and the name of each atom's kind."""
    cell = _cell_of(subsys.get("CELL"), folder)
    names, positions = _coordinates(subsys, folder, cell)
    atoms = Atoms([kinds.element_of(name) for name in names], positions, cell=cell, pbc=True)
    repeats = [int(count) for count in subsys.get("CELL").values("MULTIPLE_UNIT_CELL")] or [1]
    return atoms.repeat(np.resize(repeats, 3)), names * int(np.resize(repeats, 3).prod())


def periodic_axes(section: Section) -> np.ndarray:
    """Return (3,): the axes along which a &CELL or a &POISSON is periodic."""
    return np.array([axis in section.word("PERIODIC", "XYZ") for axis in "XYZ"])


def write_structure(subsys: Section, atoms: Atoms, names: list[str]) -> None:
    """Put a job's cell and atoms into &SUBSYS, and remove all that describes the old ones."""
    cell = Section("CELL")
    for keyword, vector in zip("ABC", atoms.cell, strict=True):
        cell.set(keyword, _row(vector))
    cell.set("PERIODIC", subsys.get("CELL").word("PERIODIC", "XYZ"))
    pairs = zip(names, atoms.positions, strict=True)
    coordinates = Section("COORD", lines=[f"{name} {_row(position)}" for name, position in pairs])
    centring = subsys.get("TOPOLOGY").all("CENTER_COORDINATES")
    subsys.sections = [cell, coordinates]
    if centring:
        subsys.sections.append(Section("TOPOLOGY", sections=centring))


def is_as_printed(atoms: Atoms, original: Atoms) -> bool:
    """Tell whether these are the ``original`` atoms as read from a log, which rounds their cell.

    That rounding can change the energy by more than a repeated calculation may differ.
    """
    rounded = original.cell.array.round(PRINTED_CELL_DECIMALS)
    if len(atoms) != len(original) or abs(atoms.cell.array - rounded).max() > 1e-9:
        return False
    return bool(np.ptp(atoms.positions - original.positions, axis=0).max() < EXACT)


def axes_without_vacuum(atoms: Atoms, axes: np.ndarray) -> str:
    """Return the letters of those ``axes`` (3,) across which a periodic cell has no vacuum."""
    is_filled = widest_gaps(atoms) < MOLECULE_VACUUM
    return "".join("XYZ"[axis] for axis in np.flatnonzero(axes & is_filled))


def fit_to_solver(atoms: Atoms, solver: str, axes: np.ndarray) -> None:
    """Centre the atoms along the open ``axes`` if the solver needs it, or refuse a small box."""
    fractions = atoms.get_scaled_positions(wrap=False)
    widths = MeshedCell.of(atoms, GAMMA).plane_spacings
    if solver == "WAVELET":
        offsets = axes * (1 - fractions.min(axis=0) - fractions.max(axis=0)) / 2
        if (abs(offsets) * widths).max() > CENTRE_TOLERANCE:
            atoms.positions += offsets @ atoms.cell.array
    needed = 2 * (np.ptp(fractions, axis=0) * widths + MT_MARGIN)
    if solver == "MT" and (needed > widths)[axes].any():
        raise InputError(
            f"CP2K's Poisson solver MT needs a box of twice the size of the molecule, which is "
            f"{needed[axes].max():.1f} Å or more for this {atoms.get_chemical_formula()}. Give the "
            "input or the structure a larger cell"
        )


def _cell_of(section: Section, folder: Path) -> np.ndarray:
    """Return the cell vectors (3, 3) in Å."""
    if section.values("CELL_FILE_NAME"):
        if section.word("CELL_FILE_FORMAT") != "CIF":
            raise ValueError("of cell files, only CIF is read. Put the vectors into &CELL")
        return _read_with_ase(_named_file(section, "CELL_FILE_NAME", folder), "CIF").cell.array
    if section.values("ABC"):
        angles = _measures(section.values("ALPHA_BETA_GAMMA")) or [90.0, 90.0, 90.0]
        return cellpar_to_cell([*_measures(section.values("ABC")), *angles])
    vectors = [_measures(section.values(keyword)) for keyword in "ABC"]
    if not all(len(vector) == 3 for vector in vectors):
        raise ValueError("it has no whole &CELL, and the k-points of the jobs follow from that")
    return np.array(vectors)


def _coordinates(subsys: Section, folder: Path, cell: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the names and the positions (N, 3) in Å, from &COORD or else from its file."""
    section = subsys.get("COORD")
    lines = [line for line in section.lines if keyword_of(line) not in ("UNIT", "SCALED")]
    if lines:
        names, positions = _names_and_vectors(lines)
        if section.says_yes("SCALED"):
            return names, positions @ cell
        return names, positions * _size_of(section.word("UNIT", "ANGSTROM"))
    topology = subsys.get("TOPOLOGY")
    if not topology.values("COORD_FILE_NAME"):
        raise ValueError("it has no atoms. Give it those of a structure that it was tested on")
    path = _named_file(topology, "COORD_FILE_NAME", folder)
    file_format = topology.word("COORD_FILE_FORMAT")
    if file_format == "XYZ":
        count, _, *lines = text_if_any(path).splitlines()
        return _names_and_vectors(lines[: int(count)])
    if file_format not in ASE_FORMATS:
        raise ValueError("its COORD_FILE_FORMAT must be XYZ, CIF or PDB. Or use &COORD")
    atoms = _read_with_ase(path, file_format)
    return list(atoms.symbols), atoms.positions


def _names_and_vectors(lines: list[str]) -> tuple[list[str], np.ndarray]:
    rows = [words_of(line) for line in lines]
    vectors = [[number(row[column]) for column in (1, 2, 3)] for row in rows]
    return [row[0] for row in rows], np.array(vectors)


def _named_file(section: Section, keyword: str, folder: Path) -> Path:
    path = folder / section.values(keyword)[0]
    if not path.is_file():
        raise ValueError(f"its structure is in {path}, which does not exist")
    return path


def _read_with_ase(path: Path, file_format: str) -> Atoms:
    try:
        return cast(
            Atoms, ase.io.read(path, format=ASE_FORMATS[file_format], do_not_split_by_at_sign=True)
        )
    except Exception as error:  # ASE's readers raise errors of any kind
        raise ValueError(f"{path} is no readable {file_format} file") from error


def _measures(words: list[str]) -> list[float]:
    """Return numbers in Å or degrees. A unit in brackets holds for all numbers after it."""
    size = 1.0
    measures = []
    for word in words:
        if word.startswith("["):
            size = _size_of(word)
        else:
            measures.append(size * number(word))
    return measures


def _size_of(unit: str) -> float:
    name = unit.strip("[] ").upper()
    if name not in UNITS:
        raise ValueError(f"the unit {unit} is not known here")
    return UNITS[name]


def _row(vector: np.ndarray) -> str:
    return " ".join(f"{value:.10f}" for value in vector)
