"""Getting the charge and spin that a structure states to an ASE calculator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import FileIOCalculator
from ase.calculators.genericfileio import GenericFileIOCalculator

from ase_uq.errors import InputError
from ase_uq.potentials.pretrained import hooks
from ase_uq.potentials.pretrained.presets import PRESETS
from ase_uq.structures.electronic_state import charge_and_multiplicity

OWN_WAY = "sets_charge_and_spin"
"""The attribute by which the user says that a calculator sees to the state itself."""
READ_ARRAYS = {"TBLite", "XTB", "Gaussian"}
"""Classes that add up the atoms' initial charges and moments, unless a parameter is set."""
READ_MOMENTS = {"Abinit", "Aims", "Castep", "Espresso", "GAMESSUS", "GPAW", "MOPAC", "NWChem"}
READ_MOMENTS |= {"Psi4", "Siesta", "Vasp"}
"""Classes that take the spin from the atoms' initial moments, and not the charge from theirs."""
OTHER_CODES = {"CP2K", "Castep", "GPAW", "Psi4", "Turbomole", "Vasp"}
"""DFT codes whose classes are not of ASE's kinds for programs with input files."""
READ_INFO = "mace", "uma"
"""Presets that read ``info["charge"]``, and the multiplicity from ``info["spin"]``."""
PARAMETERS = {"charge": ("charge", "tot_charge"), "multiplicity": ("multiplicity", "mult")}
NEUTRAL_SINGLET = {"charge": 0, "multiplicity": 1}


def pass_state(calculator: Any, atoms: Atoms, must_arrive: bool = False) -> None:
    """Restate the charge and spin on ``atoms``, a copy, in the form that the calculator reads.

    The calculator is not changed, so one can serve structures in several states. A parameter that
    contradicts the structure is refused. So is a state that cannot arrive, if it ``must_arrive``
    or the calculator runs an outside code. A force field or network is otherwise left to its bars.
    """
    stated, members = charge_and_multiplicity(atoms), list(_members(calculator))
    if not stated or any(getattr(member, OWN_WAY, False) for member in members):
        return
    in_info = charge_and_multiplicity(atoms, info_only=True)
    is_a_code = any(map(_is_a_code, members))
    for name, value in stated.items():
        # A force field may use initial charges and moments in its own way, or not at all.
        binding = name in in_info or is_a_code
        arrived = [_passed(member, atoms, name, value, binding) for member in members]
        if name == "multiplicity" and name not in in_info:
            arrived += [_is_among(member, READ_MOMENTS) for member in members]
        is_plain = value == NEUTRAL_SINGLET[name]
        if (must_arrive or is_a_code) and binding and not is_plain and not any(arrived):
            raise InputError(
                f"the structure states {name} {value:g}, which {type(calculator).__name__} is not "
                "known to read. Set it as a parameter, as in ORCA(charge=-1, mult=1). If the "
                f"calculator sees to that in another way, give it the attribute {OWN_WAY} = True"
            )


def _is_a_code(calculator: Any) -> bool:
    has_input_files = isinstance(calculator, FileIOCalculator | GenericFileIOCalculator)
    return has_input_files or _is_among(calculator, OTHER_CODES)


def _is_among(calculator: Any, class_names: set[str]) -> bool:
    return any(kind.__name__ in class_names for kind in type(calculator).__mro__)


def _members(calculator: Any) -> Iterator[Any]:
    yield calculator
    for part in hooks.parts(calculator):
        yield from _members(part)


def _passed(calculator: Any, atoms: Atoms, name: str, value: float, binding: bool) -> bool:
    """Return whether this calculator gets the value. No parameter may deny a binding one."""
    own = _parameter(getattr(calculator, "parameters", None), PARAMETERS[name])
    if own is not None:
        if binding and own != value:
            raise InputError(
                f"the structure states {name} {value:g}, but {type(calculator).__name__} is set "
                f"to {own:g}"
            )
        return True
    if _is_among(calculator, READ_ARRAYS):
        array = "initial_charges" if name == "charge" else "initial_magmoms"
        total = value - NEUTRAL_SINGLET[name]
        if not np.isclose(np.sum(atoms.arrays.get(array, 0)), total):
            # All on one atom, so that the sum is exact.
            atoms.arrays[array] = np.where(np.arange(len(atoms)) == 0, float(total), 0.0)
        return True
    key = "charge" if name == "charge" else "spin"
    if any(PRESETS[preset].fits(calculator) for preset in READ_INFO):
        atoms.info[key] = value
        return True
    if hooks.inner_networks(calculator):  # other networks mostly follow these two
        atoms.info.setdefault(key, value)
    return False


def _parameter(parameters: Any, keys: tuple[str, ...]) -> float | None:
    """Return the number under one of these keys, which may lie in a section, as in pw.x's input."""
    for key, value in parameters.items() if isinstance(parameters, Mapping) else ():
        if key in keys and isinstance(value, int | float | np.number):
            return float(value)
        if (inner := _parameter(value, keys)) is not None:
            return inner
    return None
