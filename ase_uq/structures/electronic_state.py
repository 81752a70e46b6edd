"""The total charge and the spin that a structure states."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError

CHARGE_KEYS = ("charge", "total_charge")
MULTIPLICITY_KEYS = ("multiplicity", "spin_multiplicity", "mult")


def check_one_state(
    known: Mapping[str, Any] | None = None, /, **sets: Iterable[Atoms]
) -> dict[str, Any]:
    """Refuse a mix of total charges or multiplicities, and return the one state.

    ``known`` is the state of a model's training data. Keywords name the sets in the error.
    """
    first = {name: (value, "the training data") for name, value in (known or {}).items()}
    for role, frames in sets.items():
        for index, atoms in enumerate(frames):
            place = f"{role} frame {index}"
            for quantity, value in electronic_state(atoms):
                expected, origin = first.setdefault(quantity, (value, place))
                if value != expected:
                    raise InputError(
                        f"{place} has {quantity} {value}, against {expected} in {origin}. GMP sees "
                        "neither charge nor spin, so use one model for each charge and spin state"
                    )
    return {name: value for name, (value, _) in first.items()}


def is_free_atom(atoms: Atoms) -> bool:
    """Tell an isolated atom, in a box or not, from a crystal with one atom in its cell."""
    return len(atoms) == 1 and bool((atoms.cell.lengths()[atoms.pbc] > 7).all())


def electronic_state(atoms: Atoms) -> Iterator[tuple[str, float | str]]:
    """Yield the total charge, and what is known of the spin, by name."""
    info = {str(key).lower(): value for key, value in atoms.info.items()}
    charges = [info[key] for key in CHARGE_KEYS if key in info]
    # ASE's extxyz reader moves a ``charge`` in the comment line into the results.
    if "charge" in getattr(atoms.calc, "results", {}):
        charges.append(atoms.calc.results["charge"])
    yield "total charge", _rounded(charges[0] if charges else atoms.get_initial_charges().sum())
    if is_free_atom(atoms):
        return  # free atoms, given for their reference energies, each have their own spin
    yield "multiplicity", _rounded(next((info[k] for k in MULTIPLICITY_KEYS if k in info), 1))
    if "spin" in info:
        yield "spin", _rounded(info["spin"])
    if not atoms.pbc.any():
        # In a solid the initial moments are only a guess; in a molecule they set the state.
        moment = abs(atoms.get_initial_magnetic_moments().sum())
        yield "total magnetic moment", _rounded(moment)


def _rounded(value: object) -> float | str:
    try:
        return round(float(np.sum(np.asarray(value, dtype=float))), 1) + 0.0
    except (TypeError, ValueError):
        return str(value)
