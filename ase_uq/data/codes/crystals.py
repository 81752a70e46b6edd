"""Reading crystallographic files, and refusing those that describe a disordered structure.

Where a site is shared or partly filled, ASE silently fills it with one element or drops atoms,
which makes another compound. So the occupancies are checked here, for CIF, SHELX and CASTEP cells.
ASE also reads a CIF's ``CU`` as carbon, so the elements are settled before it builds the crystal.
"""

from __future__ import annotations

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Set
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.io.cif import CIFBlock, parse_cif

from ase_uq.data.codes.steps import Unreadable, whole_text
from ase_uq.data.codes.symbols import (
    element_of_type,
    elements_of_labels,
    formula_readings,
    without_isotope,
)
from ase_uq.data.labels import naming
from ase_uq.errors import AseUqWarning
from ase_uq.structures.disorder import check_sites

_SHELX_ATOM = re.compile(r"^(([A-Z][a-z]?)\d*) +\d+(?: +-?\d+\.\d*){3} +(\d+\.\d*)", re.M)
"""An atom of a .res file. The groups are its label, its element and its occupancy."""
_CASTEP_MIXTURE = re.compile(
    r"^ *([A-Z][a-z]?)\b[^!#\n]*(?i:MIXTURE)[:= ]*\( *(\d+) +([\d.]+)", re.M
)
"""An atom of a .cell file on a shared site. The groups are its element, site and occupancy."""
_TYPE = "_atom_site_type_symbol"
_LABEL = "_atom_site_label"
_FORMULA = "_chemical_formula_sum"
_UNSTATED = ("?", ".")
"""What a CIF has in the place of a value that it does not state."""
_GROUP_WITH_HYDROGEN = re.compile("WAT|OW|O-?H|NH", re.I)
"""The start of a name for a site of water, hydroxide or ammonium."""


def cif_frames(path: Path) -> Iterator[Atoms]:
    """Yield the structure of each block of a CIF that has one."""
    for written in filter(_has_sites, parse_cif(io.StringIO(whole_text(path)))):
        block = CIFBlock(written.name, {**written, _TYPE: [*_elements(written)]})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "scaled_positions .* are equivalent")
            atoms = block.get_atoms(fractional_occupancies=False)
        with naming(str(path)):
            _fill_sites(block, atoms)
        _warn_of_missing_hydrogen(path, block, atoms)
        yield atoms


def _has_sites(block: CIFBlock) -> bool:
    """Tell whether a block lists atoms with their names and coordinates."""
    has_positions = "_atom_site_fract_x" in block or "_atom_site_cartn_x" in block
    names = _column(block, _TYPE) + _column(block, _LABEL)
    return has_positions and any(name not in _UNSTATED for name in names)


def _column(block: CIFBlock, tag: str) -> list[str]:
    """Return the values of a tag as text. A missing tag has none."""
    return [str(value) for value in np.atleast_1d(block.get(tag, []))]


def _elements(block: CIFBlock) -> list[str]:
    """Return the element of each row, or refuse names that contradict the stated formula."""
    labels = _column(block, _LABEL) or _column(block, _TYPE)
    types = _column(block, _TYPE) or ["?"] * len(labels)
    # An element in its usual spelling is a label that has only one reading.
    names = [
        label if symbol in _UNSTATED else element_of_type(symbol)
        for label, symbol in zip(labels, types, strict=True)
    ]
    formula = " ".join(_column(block, _FORMULA))
    readings = formula_readings(formula)
    if not readings:
        return elements_of_labels(names)
    faults = []
    for stated in readings:
        elements = elements_of_labels(names, stated)
        found = set(map(without_isotope, elements))
        # The formulas of minerals often leave hydrogen out.
        if stated <= found <= stated | {"H"}:
            return elements
        faults.append(_contradiction(formula, stated, found))
    raise Unreadable(faults[0])


def _contradiction(formula: str, stated: Set[str], found: Set[str]) -> str:
    """Say how the elements of the sites differ from those of the formula."""
    if found == stated - {"H"}:
        return (
            f"its formula {formula} has hydrogen, and its sites have none. Add those atoms, or "
            f"correct its {_FORMULA}"
        )
    return (
        f"its sites hold {', '.join(sorted(found))}, but its formula is {formula}. Correct its "
        f"{_TYPE} or its {_FORMULA}"
    )


def _warn_of_missing_hydrogen(path: Path, block: CIFBlock, atoms: Atoms) -> None:
    """Warn of a site that is named for water or the like, in a structure without hydrogen."""
    groups = list(filter(_GROUP_WITH_HYDROGEN.match, _column(block, _LABEL)))
    if groups and "H" not in atoms.symbols:
        warnings.warn(
            f"{path}: the site {groups[0]} is read as one atom. Its name suggests a group with "
            "hydrogen, of which the file lists none",
            AseUqWarning,
            stacklevel=2,
        )


def _fill_sites(block: CIFBlock, atoms: Atoms) -> None:
    """Give each site the one element that fills it, in place, or refuse the structure.

    Several rows may describe one site, each by any of its equivalent positions.
    """
    rows = block.get_unsymmetrized_structure()
    labels = np.atleast_1d(block.get(_LABEL, list(rows.symbols)))
    occupancies = block.get("_atom_site_occupancy", [1.0] * len(rows))
    site_of_atom = atoms.arrays.get("spacegroup_kinds", np.arange(len(atoms)))
    fractions = atoms.get_scaled_positions()
    names = defaultdict[int, list[str]](list)
    sites = defaultdict[int, dict[str, float]](lambda: defaultdict(float))
    for row, position in enumerate(rows.get_scaled_positions()):
        offsets = fractions - position
        offsets -= np.rint(offsets) * atoms.pbc
        # The row describes the site of the nearest atom.
        site_index = site_of_atom[np.linalg.norm(offsets, axis=1).argmin()]
        occupancy = occupancies[row] if isinstance(occupancies, list) else occupancies
        names[site_index].append(str(labels[row]))
        # A CIF has "?" or "." where it leaves the occupancy at 1.
        sites[site_index][rows.symbols[row]] += 1.0 if occupancy in _UNSTATED else float(occupancy)
    check_sites((f"site {'/'.join(names[site_index])}", site) for site_index, site in sites.items())
    for site_index, site in sites.items():
        atoms.symbols[site_of_atom == site_index] = max(site, key=site.__getitem__)


def check_occupancies(path: Path, kind: str) -> None:
    """Refuse disorder in the formats whose occupancies ASE passes over: SHELX's and CASTEP's."""
    sites = defaultdict[str, dict[str, float]](dict)
    if kind == "res":
        for row, (label, element, occupancy) in enumerate(_SHELX_ATOM.findall(whole_text(path))):
            # SHELX adds 10 to a value that is not refined.
            sites[f"atom {row} ({label})"][element] = round(float(occupancy) % 10, 5)
    elif kind == "castep-cell":
        for element, number, occupancy in _CASTEP_MIXTURE.findall(whole_text(path)):
            sites[f"mixture {number}"][element] = float(occupancy)
    with naming(str(path)):
        check_sites(sites.items())
