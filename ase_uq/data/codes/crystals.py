"""Reading crystallographic files, and refusing those that describe a disordered structure.

Where a site is shared or partly filled, ASE silently fills it with one element or drops atoms,
which makes another compound. So the occupancies are checked here, for CIF, SHELX and CASTEP cells.
"""

from __future__ import annotations

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.io.cif import CIFBlock, parse_cif

from ase_uq.data.codes.steps import whole_text
from ase_uq.data.labels import naming
from ase_uq.structures.disorder import check_sites

_SHELX_ATOM = re.compile(r"^(([A-Z][a-z]?)\d*) +\d+(?: +-?\d+\.\d*){3} +(\d+\.\d*)", re.M)
"""An atom of a .res file. The groups are its label, its element and its occupancy."""
_CASTEP_MIXTURE = re.compile(
    r"^ *([A-Z][a-z]?)\b[^!#\n]*(?i:MIXTURE)[:= ]*\( *(\d+) +([\d.]+)", re.M
)
"""An atom of a .cell file on a shared site. The groups are its element, site and occupancy."""


def cif_frames(path: Path) -> Iterator[Atoms]:
    """Yield the structure of each block of a CIF that has one."""
    for block in parse_cif(io.StringIO(whole_text(path))):
        if not block.has_structure():
            continue
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "scaled_positions .* are equivalent")
            atoms = block.get_atoms(fractional_occupancies=False)
        with naming(str(path)):
            _fill_sites(block, atoms)
        yield atoms


def _fill_sites(block: CIFBlock, atoms: Atoms) -> None:
    """Give each site the one element that fills it, in place, or refuse the structure.

    Several rows may describe one site, each by any of its equivalent positions.
    """
    rows = block.get_unsymmetrized_structure()
    labels = np.atleast_1d(block.get("_atom_site_label", list(rows.symbols)))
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
        sites[site_index][rows.symbols[row]] += 1.0 if occupancy in ("?", ".") else float(occupancy)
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
