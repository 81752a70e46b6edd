"""Refusing structures whose sites are shared between elements, or are partly filled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError

FULL = 0.99
"""A site with this occupancy is full. Rounding and refinement leave values just under 1."""
_SHOWN = 12


def check_order(atoms: Atoms) -> None:
    """Raise `InputError` if the occupancies that ASE has read with these atoms show disorder.

    ASE puts the commonest element on every site, which makes another compound of it.
    """
    listed = atoms.info.get("occupancy")
    if isinstance(listed, Mapping):
        sites = {f"site {key}": site for key, site in listed.items() if isinstance(site, Mapping)}
        check_sites(sites.items(), "If you have ordered it, delete its info['occupancy']")
    for key in ("occupancy", "occupancies"):
        shares = atoms.arrays.get(key)
        if shares is None or shares.ndim != 1 or shares.dtype.kind != "f" or shares.max() > 1:
            continue
        # Programs that have no use for this column of a PDB file fill it with zeros.
        partial = np.flatnonzero((shares > 0) & (shares < FULL))
        check_sites(
            ((f"atom {index}", {atoms.symbols[index]: shares[index]}) for index in partial),
            f"If you have ordered it, delete its arrays[{key!r}]",
        )


def check_sites(sites: Iterable[tuple[str, Mapping[str, object]]], hint: str = "") -> None:
    """Raise `InputError` unless one element fills each site. A site is a name and its shares."""
    faults = []
    for name, site in sites:
        # A CIF has "?" or "." where it leaves the occupancy at 1.
        shares = {key: float(own) if isinstance(own, Real) else 1.0 for key, own in site.items()}
        present = [share for share in shares.values() if share > 0]
        if len(present) != 1 or present[0] < FULL:
            listed = " and ".join(f"{element} {share:g}" for element, share in shares.items())
            faults.append(f"{name} has {listed}")
    if not faults:
        return
    if len(faults) > _SHOWN:
        faults[_SHOWN:] = [f"and {len(faults) - _SHOWN} more"]
    message = (
        f"the structure is disordered, with shared or partly filled sites ({'; '.join(faults)}). "
        "A potential needs whole atoms. Order it in a supercell of that composition, with "
        "pymatgen's OrderDisorderedStructureTransformation or icet's special quasirandom "
        "structures, for example"
    )
    raise InputError(f"{message}. {hint}" if hint else message)
