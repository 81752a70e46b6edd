"""Writing a structure as the input of a DFT code, for users who run the reference themselves.

ASE's writers do the work. Each code takes its charge and spin multiplicity in other options, so
this module puts the structure's there, and asks the code for forces.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.io.espresso_namelist.namelist import Namelist

from ase_uq.data.writing import frame_writer
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.storage.files import replacing
from ase_uq.structures.electronic_state import charge_and_multiplicity

FORMATS_WITH_INFO = ("extxyz", "traj")
"""The formats that store ``atoms.info``, and so keep a stated charge and spin as they are."""
CHARGE_OPTIONS = ("charge", "tot_charge", "icharg")
"""The names of the total charge among the options of ASE's writers."""


def write_input(path: Path, atoms: Atoms, format: str, options: Mapping[str, Any]) -> None:
    """Write one structure. ``options`` go to ASE's writer, and must not contradict its state."""
    atoms = atoms.copy()
    options = copy.deepcopy(dict(options))
    state = charge_and_multiplicity(atoms)
    if format in STATE_WRITERS:
        STATE_WRITERS[format](atoms, options, state)
        if format != "espresso-in":
            options.setdefault("properties", ["energy", "forces"])
    elif format not in FORMATS_WITH_INFO and _is_charged_or_open_shell(state):
        words = " and ".join(f"{name} {value:g}" for name, value in state.items())
        message = f"the format {format} holds no charge or spin, so set {words} in your own input"
        warnings.warn(f"{path.name}: {message}", AseUqWarning, stacklevel=2)
    with replacing(path) as scratch:
        try:
            if format == "extxyz" and not options:
                with frame_writer(scratch, append=True) as write:
                    write(atoms)
            else:
                ase.io.write(scratch, atoms, format=format, **options)
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"cannot write it as {format}: {error}. Options for the writer, such as "
                "pseudopotentials, go in write_options (--write-options)"
            ) from error


def charge_in(options: Mapping[str, Any]) -> float:
    """Return the charge that a writer's options give to a structure that states none."""
    for name, value in options.items():
        if name in CHARGE_OPTIONS:
            return float(value)
        if isinstance(value, Mapping) and charge_in(value):
            return charge_in(value)
    return 0.0


def _is_charged_or_open_shell(state: Mapping[str, float]) -> bool:
    return state.get("charge", 0) != 0 or state.get("multiplicity", 1) != 1


def _set_option(section: Any, name: str, value: float | None) -> None:
    """Put a value among a writer's options, unless it is None. Refuse a different one there."""
    if value is not None and section.setdefault(name, value) != value:
        raise InputError(
            f"the structure needs {name}={value:g}, but write_options give {section[name]}"
        )


def _multiplicity(atoms: Atoms, options: Mapping[str, Any], state: Mapping[str, float]) -> int:
    """Return the stated multiplicity, or else the lowest that the number of electrons allows."""
    electrons = round(atoms.numbers.sum() - state.get("charge", charge_in(options)))
    return round(state.get("multiplicity", 1 + electrons % 2))


def _for_gaussian(atoms: Atoms, options: dict[str, Any], state: Mapping[str, float]) -> None:
    _set_option(options, "charge", state.get("charge"))
    _set_option(options, "mult", state.get("multiplicity"))
    options.setdefault("mult", _multiplicity(atoms, options, state))


def _for_gamess(atoms: Atoms, options: dict[str, Any], state: Mapping[str, float]) -> None:
    control = options.setdefault("contrl", {})
    _set_option(control, "icharg", state.get("charge"))
    _set_option(control, "mult", state.get("multiplicity"))
    control.setdefault("mult", _multiplicity(atoms, options, state))


def _for_nwchem(atoms: Atoms, options: dict[str, Any], state: Mapping[str, float]) -> None:
    _set_option(options, "charge", state.get("charge"))
    if "mult" in options.get("dft", {}):
        _set_option(options["dft"], "mult", state.get("multiplicity"))
    if "multiplicity" in state or not atoms.pbc.any():
        # The writer takes the multiplicity of every method from the sum of the moments.
        moments = np.zeros(len(atoms))
        moments[0] = _multiplicity(atoms, options, state) - 1
        atoms.arrays["initial_magmoms"] = moments


def _for_espresso(atoms: Atoms, options: dict[str, Any], state: Mapping[str, float]) -> None:
    names = ("tot_charge", "nspin", "tot_magnetization")
    flat = {name: options.pop(name) for name in names if name in options}
    namelist = Namelist(options.get("input_data") or {})
    namelist.to_nested("pw", **flat)
    namelist["control"].setdefault("tprnfor", options.pop("tprnfor", True))
    namelist["control"].setdefault("tstress", options.pop("tstress", bool(atoms.pbc.all())))
    system = namelist["system"]
    if state.get("charge") or "tot_charge" in system:
        _set_option(system, "tot_charge", state.get("charge"))
    unpaired = state.get("multiplicity", 1) - 1
    if "multiplicity" not in state and not atoms.pbc.any() and "tot_magnetization" not in system:
        unpaired = _multiplicity(atoms, system, state) - 1
    if unpaired:
        _set_option(system, "nspin", 2)
        _set_option(system, "tot_magnetization", unpaired)
    options["input_data"] = namelist


STATE_WRITERS = {
    "gaussian-in": _for_gaussian,
    "gamess-us-in": _for_gamess,
    "nwchem-in": _for_nwchem,
    "espresso-in": _for_espresso,
}
"""By format, what puts a structure's charge and multiplicity where ASE's writer finds them."""
