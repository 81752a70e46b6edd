"""Passing a structure's total charge and spin multiplicity on to an ASE calculator.

ASE has no one convention for them. A calculator may read a parameter, the atoms' initial charges
and moments, or keys of ``atoms.info``. `pass_charge_and_spin` writes them where the calculator
will look, and refuses a structure whose state would silently be ignored.
"""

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

OPT_OUT_ATTRIBUTE = "sets_charge_and_spin"
"""The user sets this attribute on a calculator that handles charge and spin itself."""
READS_INITIAL_ARRAYS = {"TBLite", "XTB", "Gaussian"}
"""Classes that add up the atoms' initial charges and moments, unless a parameter is set."""
READS_INITIAL_MOMENTS = {
    "Abinit",
    "Aims",
    "Castep",
    "Espresso",
    "GAMESSUS",
    "GPAW",
    "MOPAC",
    "NWChem",
    "Psi4",
    "Siesta",
    "Vasp",
}
"""Classes that take the spin from the initial moments, but ignore the initial charges."""
OTHER_DFT_CODES = {"CP2K", "Castep", "GPAW", "Psi4", "Turbomole", "Vasp"}
"""DFT codes whose calculators do not derive from ASE's file-based calculator classes."""
INFO_KEYS = {"charge": "charge", "multiplicity": "spin"}
"""The keys of ``atoms.info`` under which most networks read the charge and the multiplicity."""
MACE_INPUTS = {"charge": "total_charge", "multiplicity": "total_spin"}
"""What a MACE model calls those two inputs."""
UMA_TASK_WITH_STATE = "omol"
"""The UMA task that reads them. Its other tasks were trained with 0 for both."""
PARAMETER_NAMES = {"charge": ("charge", "tot_charge"), "multiplicity": ("multiplicity", "mult")}
"""The names that calculators' parameters have for the two."""
NEUTRAL_SINGLET = {"charge": 0, "multiplicity": 1}
"""The state that every calculator assumes, so that it need not be passed."""


def pass_charge_and_spin(calculator: Any, atoms: Atoms, must_arrive: bool = False) -> None:
    """Restate the charge and spin on ``atoms``, a copy, in the form that the calculator reads.

    The calculator is not changed, so one can serve structures in several states. A parameter that
    contradicts the structure is refused. So is a state that cannot arrive, if it ``must_arrive``
    or the calculator runs an outside code. MACE and UMA refuse an ion unless they have an input for
    its charge. Any other force field or network is run anyway, and its error bars are relied on.
    """
    members = list(_with_inner_calculators(calculator))
    if any(getattr(member, OPT_OUT_ATTRIBUTE, False) for member in members):
        return
    states_spin = bool(charge_and_spin(atoms).keys() - {"total charge"})
    _pass_stated(calculator, atoms, must_arrive)
    for member in members:
        info_keys = _info_keys(member)
        # No keys means a UMA task that was trained with 0 for both the charge and the spin.
        if info_keys == {} and PRESETS["uma"].fits(member):
            atoms.info |= dict.fromkeys(INFO_KEYS.values(), 0)
        elif info_keys and "multiplicity" in info_keys and not states_spin:
            # By default, MACE and UMA take even an odd number of electrons for a singlet.
            atoms.info[info_keys["multiplicity"]] = lowest_multiplicity(atoms)


def _pass_stated(calculator: Any, atoms: Atoms, must_arrive: bool) -> None:
    """Pass on the charge and multiplicity that the structure states, or refuse them."""
    stated = charge_and_multiplicity(atoms)
    if not stated:
        return
    members = list(_with_inner_calculators(calculator))
    in_info = charge_and_multiplicity(atoms, info_only=True)
    is_external_code = any(map(_is_external_code, members))
    for name, value in stated.items():
        # A force field may use initial charges and moments for another purpose, or not at all.
        binding = name in in_info or is_external_code
        arrived = [_pass_to_one(member, atoms, name, value, binding) for member in members]
        if name == "multiplicity" and name not in in_info:
            arrived += [_is_among(member, READS_INITIAL_MOMENTS) for member in members]
        if value == NEUTRAL_SINGLET[name] or any(arrived):
            continue
        if name == "charge" and any(_info_keys(member) is not None for member in members):
            raise InputError(
                f"the structure states charge {value:g}, but this {type(calculator).__name__} has "
                "no input for a charge. Use a model that has one, such as UMA's task omol. If it "
                "was trained on this very charge, give it the attribute "
                f"{OPT_OUT_ATTRIBUTE} = True"
            )
        if (must_arrive or is_external_code) and binding:
            raise InputError(
                f"the structure states {name} {value:g}, which {type(calculator).__name__} is not "
                "known to read. Set it as a parameter, as in ORCA(charge=-1, mult=1). If the "
                "calculator sees to that in another way, give it the attribute "
                f"{OPT_OUT_ATTRIBUTE} = True"
            )


def _info_keys(calculator: Any) -> dict[str, str] | None:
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
    # A MACE model reads an input only if it has an embedding for it, but PolarMACE needs none.
    if getattr(calculator, "model_type", None) != "PolarMACE":
        for model in getattr(calculator, "models", ()):
            read &= set(getattr(model, "embedding_specs", None) or ())
    return {name: keys[field] for name, field in MACE_INPUTS.items() if field in read}


def _is_external_code(calculator: Any) -> bool:
    """Tell whether the calculator runs an electronic-structure program."""
    has_input_files = isinstance(calculator, FileIOCalculator | GenericFileIOCalculator)
    return has_input_files or _is_among(calculator, OTHER_DFT_CODES)


def _is_among(calculator: Any, class_names: set[str]) -> bool:
    """Tell whether the calculator's class, or one of its bases, has one of these names."""
    return any(kind.__name__ in class_names for kind in type(calculator).__mro__)


def _with_inner_calculators(calculator: Any) -> Iterator[Any]:
    """Yield the calculator and, if it is a sum of calculators, all those inside it."""
    yield calculator
    for part in hooks.parts(calculator):
        yield from _with_inner_calculators(part)


def _pass_to_one(calculator: Any, atoms: Atoms, name: str, value: float, binding: bool) -> bool:
    """Write the charge or the multiplicity where one calculator reads it; tell if it arrives.

    If the value is ``binding``, a parameter of the calculator that contradicts it is refused.
    """
    configured = _find_parameter(getattr(calculator, "parameters", None), PARAMETER_NAMES[name])
    if configured is not None:
        if binding and configured != value:
            raise InputError(
                f"the structure states {name} {value:g}, but {type(calculator).__name__} is set "
                f"to {configured:g}"
            )
        return True
    if _is_among(calculator, READS_INITIAL_ARRAYS):
        array = "initial_charges" if name == "charge" else "initial_magmoms"
        total = value - NEUTRAL_SINGLET[name]
        if not np.isclose(np.sum(atoms.arrays.get(array, 0)), total):
            # All on one atom, so that the sum is exact.
            atoms.arrays[array] = np.where(np.arange(len(atoms)) == 0, float(total), 0.0)
        return True
    info_keys = _info_keys(calculator)
    if info_keys and name in info_keys:
        atoms.info[info_keys[name]] = value
        return True
    if info_keys is None and hooks.inner_networks(calculator):
        atoms.info.setdefault(INFO_KEYS[name], value)
    return False


def _find_parameter(parameters: Any, keys: tuple[str, ...]) -> float | None:
    """Return the number under one of these keys, which may lie in a section, as in pw.x's input."""
    if not isinstance(parameters, Mapping):
        return None
    for key, value in parameters.items():
        if key in keys and isinstance(value, int | float | np.number):
            return float(value)
        in_section = _find_parameter(value, keys)
        if in_section is not None:
            return in_section
    return None
