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
from ase_uq.structures.electronic_state import charge_and_multiplicity, lowest_multiplicity
from ase_uq.structures.geometry import charge_and_spin

OWN_WAY = "sets_charge_and_spin"
"""The attribute by which the user says that a calculator sees to the state itself."""
READ_ARRAYS = {"TBLite", "XTB", "Gaussian"}
"""Classes that add up the atoms' initial charges and moments, unless a parameter is set."""
READ_MOMENTS = {"Abinit", "Aims", "Castep", "Espresso", "GAMESSUS", "GPAW", "MOPAC", "NWChem"}
READ_MOMENTS |= {"Psi4", "Siesta", "Vasp"}
"""Classes that take the spin from the atoms' initial moments, and not the charge from theirs."""
OTHER_CODES = {"CP2K", "Castep", "GPAW", "Psi4", "Turbomole", "Vasp"}
"""DFT codes whose classes are not of ASE's kinds for programs with input files."""
INFO_KEYS = {"charge": "charge", "multiplicity": "spin"}
"""The keys of ``info`` under which networks mostly read the two."""
MACE_INPUTS = {"charge": "total_charge", "multiplicity": "total_spin"}
UMA_TASK_WITH_STATE = "omol"
"""UMA's other tasks were trained with 0 for both the charge and the spin."""
PARAMETERS = {"charge": ("charge", "tot_charge"), "multiplicity": ("multiplicity", "mult")}
NEUTRAL_SINGLET = {"charge": 0, "multiplicity": 1}


def pass_state(calculator: Any, atoms: Atoms, must_arrive: bool = False) -> None:
    """Restate the charge and spin on ``atoms``, a copy, in the form that the calculator reads.

    The calculator is not changed, so one can serve structures in several states. A parameter that
    contradicts the structure is refused. So is a state that cannot arrive, if it ``must_arrive``
    or the calculator runs an outside code. MACE and UMA refuse an ion unless they have an input for
    its charge. A force field or network is otherwise left to its bars.
    """
    members = list(_members(calculator))
    if any(getattr(member, OWN_WAY, False) for member in members):
        return
    states_spin = bool(charge_and_spin(atoms).keys() - {"total charge"})
    _pass_stated(calculator, atoms, must_arrive)
    for member in members:
        inputs = _inputs(member)
        if inputs == {} and PRESETS["uma"].fits(member):
            atoms.info |= dict.fromkeys(INFO_KEYS.values(), 0)
        elif inputs and "multiplicity" in inputs and not states_spin:
            # Left to themselves, they take even an odd number of electrons for a singlet.
            atoms.info[inputs["multiplicity"]] = lowest_multiplicity(atoms)


def _pass_stated(calculator: Any, atoms: Atoms, must_arrive: bool) -> None:
    stated = charge_and_multiplicity(atoms)
    if not stated:
        return
    members = list(_members(calculator))
    in_info = charge_and_multiplicity(atoms, info_only=True)
    is_a_code = any(map(_is_a_code, members))
    for name, value in stated.items():
        # A force field may use initial charges and moments in its own way, or not at all.
        binding = name in in_info or is_a_code
        arrived = [_passed(member, atoms, name, value, binding) for member in members]
        if name == "multiplicity" and name not in in_info:
            arrived += [_is_among(member, READ_MOMENTS) for member in members]
        if value == NEUTRAL_SINGLET[name] or any(arrived):
            continue
        if name == "charge" and any(_inputs(member) is not None for member in members):
            raise InputError(
                f"the structure states charge {value:g}, but this {type(calculator).__name__} has "
                "no input for a charge. Use a model that has one, such as UMA's task omol. If it "
                f"was trained on this very charge, give it the attribute {OWN_WAY} = True"
            )
        if (must_arrive or is_a_code) and binding:
            raise InputError(
                f"the structure states {name} {value:g}, which {type(calculator).__name__} is not "
                "known to read. Set it as a parameter, as in ORCA(charge=-1, mult=1). If the "
                f"calculator sees to that in another way, give it the attribute {OWN_WAY} = True"
            )


def _inputs(calculator: Any) -> dict[str, str] | None:
    """Return the key of ``info`` for each quantity that a MACE or UMA reads; for others, None."""
    if PRESETS["uma"].fits(calculator):
        task = getattr(calculator, "task_name", UMA_TASK_WITH_STATE)
        return INFO_KEYS if task == UMA_TASK_WITH_STATE else {}
    if not PRESETS["mace"].fits(calculator):
        return None
    keys = getattr(calculator, "info_keys", None)
    if keys is None:
        keys = {MACE_INPUTS[name]: key for name, key in INFO_KEYS.items()}
    read = set(keys)
    if getattr(calculator, "model_type", None) != "PolarMACE":  # which needs no embedding for them
        for model in getattr(calculator, "models", ()):
            read &= set(getattr(model, "embedding_specs", None) or ())
    return {name: keys[field] for name, field in MACE_INPUTS.items() if field in read}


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
    inputs = _inputs(calculator)
    if inputs and name in inputs:
        atoms.info[inputs[name]] = value
        return True
    if inputs is None and hooks.inner_networks(calculator):
        atoms.info.setdefault(INFO_KEYS[name], value)
    return False


def _parameter(parameters: Any, keys: tuple[str, ...]) -> float | None:
    """Return the number under one of these keys, which may lie in a section, as in pw.x's input."""
    for key, value in parameters.items() if isinstance(parameters, Mapping) else ():
        if key in keys and isinstance(value, int | float | np.number):
            return float(value)
        if (inner := _parameter(value, keys)) is not None:
            return inner
    return None
