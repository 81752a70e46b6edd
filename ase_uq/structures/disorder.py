"""Refusing structures whose sites are shared between elements, or are partly filled.

Crystallographic files often describe such disorder. A potential needs whole atoms, so the readers
of files and `check_geometry` refuse these structures with advice on how to order them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError

FULL_OCCUPANCY = 0.99
"""A site with this occupancy is full. Rounding and refinement leave values just under 1."""
_SITES_SHOWN = 12
"""The most disordered sites that the error lists."""


def check_order(atoms: Atoms) -> None:
    """Raise `InputError` if the occupancies that ASE has read with these atoms show disorder.

    ASE puts the commonest element on every site, which makes another compound of it.
    """
    listed = atoms.info.get("occupancy")
    if isinstance(listed, Mapping):
        sites = {f"site {key}": site for key, site in listed.items() if isinstance(site, Mapping)}
        check_sites(sites.items(), "If you have ordered it, delete its info['occupancy']")
    for key in ("occupancy", "occupancies"):
        occupancies = atoms.arrays.get(key)
        if occupancies is None:
            continue
        if occupancies.ndim != 1 or occupancies.dtype.kind != "f" or occupancies.max() > 1:
            continue  # the array means something else
        # Programs that have no use for this column of a PDB file fill it with zeros.
        partial = np.flatnonzero((occupancies > 0) & (occupancies < FULL_OCCUPANCY))
        check_sites(
            ((f"atom {index}", {atoms.symbols[index]: occupancies[index]}) for index in partial),
            f"If you have ordered it, delete its arrays[{key!r}]",
        )


def check_sites(sites: Iterable[tuple[str, Mapping[str, object]]], hint: str = "") -> None:
    """Raise `InputError` unless one element fills each site.

    A site is its name and the occupancy of each element on it. ``hint`` ends the message.
    """
    faults = []
    for name, site in sites:
        # A CIF has "?" or "." where it leaves the occupancy at 1.
        shares = {
            key: float(value) if isinstance(value, Real) else 1.0 for key, value in site.items()
        }
        present = [share for share in shares.values() if share > 0]
        if len(present) != 1 or present[0] < FULL_OCCUPANCY:
            listed = " and ".join(f"{element} {share:g}" for element, share in shares.items())
            faults.append(f"{name} has {listed}")
    if not faults:
        return
    if len(faults) > _SITES_SHOWN:
        faults[_SITES_SHOWN:] = [f"and {len(faults) - _SITES_SHOWN} more"]
    message = (
        f"the structure is disordered, with shared or partly filled sites ({'; '.join(faults)}). "
        "A potential needs whole atoms. Order it in a supercell of that composition, with "
        "pymatgen's OrderDisorderedStructureTransformation or icet's special quasirandom "
        "structures, for example"
    )
    raise InputError(f"{message}. {hint}" if hint else message)
