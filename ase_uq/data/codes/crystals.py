"""Crystallographic files. ASE fills their shared and partly filled sites, or drops atoms."""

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
_CASTEP_MIXTURE = re.compile(
    r"^ *([A-Z][a-z]?)\b[^!#\n]*(?i:MIXTURE)[:= ]*\( *(\d+) +([\d.]+)", re.M
)


def cif_frames(path: Path) -> Iterator[Atoms]:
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
    shares = block.get("_atom_site_occupancy", [1.0] * len(rows))
    kinds = atoms.arrays.get("spacegroup_kinds", np.arange(len(atoms)))
    fractions = atoms.get_scaled_positions()
    names = defaultdict[int, list[str]](list)
    sites = defaultdict[int, dict[str, float]](lambda: defaultdict(float))
    for row, position in enumerate(rows.get_scaled_positions()):
        offsets = fractions - position
        offsets -= np.rint(offsets) * atoms.pbc
        kind = kinds[np.linalg.norm(offsets, axis=1).argmin()]
        share = shares[row] if isinstance(shares, list) else shares
        names[kind].append(str(labels[row]))
        sites[kind][rows.symbols[row]] += 1.0 if share in ("?", ".") else float(share)
    check_sites((f"site {'/'.join(names[kind])}", site) for kind, site in sites.items())
    for kind, site in sites.items():
        atoms.symbols[kinds == kind] = max(site, key=site.__getitem__)


def check_occupancies(path: Path, kind: str) -> None:
    """Refuse disorder in the formats whose occupancies ASE passes over: SHELX's and CASTEP's."""
    sites = defaultdict[str, dict[str, float]](dict)
    if kind == "res":
        for row, (label, element, share) in enumerate(_SHELX_ATOM.findall(whole_text(path))):
            # SHELX adds 10 to a value that is not refined.
            sites[f"atom {row} ({label})"][element] = round(float(share) % 10, 5)
    elif kind == "castep-cell":
        for element, number, share in _CASTEP_MIXTURE.findall(whole_text(path)):
            sites[f"mixture {number}"][element] = float(share)
    with naming(str(path)):
        check_sites(sites.items())
