"""The units of labels: reading those that a frame states, and guessing those that it does not.

Files spell units in many ways, and `read_dataset` converts them all to ASE's eV and Å. Where no
unit is stated, the size of an energy can still show that it is not in eV.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units

from ase_uq.errors import InputError

ENERGY_UNITS = {
    "eV": 1.0,
    "meV": 1e-3,
    "kcal/mol": units.kcal / units.mol,
    "kJ/mol": units.kJ / units.mol,
    "Hartree": units.Hartree,
    "Ha": units.Hartree,
    "Rydberg": units.Rydberg,
    "Ry": units.Rydberg,
}
"""The size in eV of each energy unit that users can name."""
ASSUMED = "kcal/mol (assumed)"
"""The energy unit of an .npz that states none. The size of its energies has to agree with it."""


_OTHER_ENERGY_UNITS = {
    "au": units.Hartree,
    "atomic": units.Hartree,
    "eh": units.Hartree,
    "electronvolt": 1.0,
}
"""The size in eV of further spellings that occur in files."""
_LENGTH_UNITS = dict.fromkeys(("a", "å", "ang", "angs", "angst", "angstrom", "ångström", "aa"), 1.0)
_LENGTH_UNITS |= dict.fromkeys(("bohr", "a0", "au"), units.Bohr) | {"nm": 10.0}
"""The size of each length unit in Å."""
_PRESSURE_UNITS = {
    "gpa": 1.0,
    "mpa": 1e-3,
    "pa": 1e-9,
    "kbar": 0.1,
    "kb": 0.1,
    "bar": 1e-4,
    "atm": 1.01325e-4,
}
"""The size of each pressure unit in GPa."""
_UNIT_SYSTEMS = {
    **dict.fromkeys(("metal", "ase"), "eV Å"),
    **dict.fromkeys(("au", "atomic", "atomic units"), "Hartree Bohr"),
    "real": "kcal/mol Å",
}
"""The units of energy and length in each system of units, such as LAMMPS's "metal"."""
_QUANTITY_WORDS = {
    "energy": "e|energy|energies",
    "forces": "f|forces?",
    "stress": "stress(?:es)?",
    "length": "r|length|distance|pos(?:itions?)?",
}
_UNIT_KEY_PATTERNS = {
    name: re.compile(rf"(?:{words})[-_]?units?|units?[-_](?:{words})", re.I)
    for name, words in _QUANTITY_WORDS.items()
}
"""The keys of ``info`` that state a quantity's unit, such as ``energy_unit`` or ``units_f``."""


@dataclass(frozen=True)
class UnitGuess:
    """When the size of total energies shows their unit. The values were set by hand."""

    heaviest_light_element: int = 4
    """The guess needs an atom beyond this atomic number, whose core dominates the energy."""
    hartree_ratio: float = 1.01
    """An all-electron energy in Hartree is about this many times that of the free atoms."""
    hartree_tolerance: float = 0.02
    """How far that ratio may be off, which is the accuracy of the estimate for free atoms."""
    too_large_factor: float = 2
    """An energy of more than this many times the free atoms' energy in eV is in a smaller unit."""


UNIT_GUESS = UnitGuess()


def stated_units(info: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Return the key and the unit that a frame states for its energy, forces, stress and length.

    A key that names its quantity, such as ``energy_unit``, overrides a general ``units``.
    """
    keys = [key for key in info if "unit" in str(key).lower()]
    stated = {}
    for key in keys:
        if str(key).lower() in ("unit", "units"):
            for name, unit in _listed_units(str(key), info[key]).items():
                stated[name] = (key, unit)
    for key in keys:
        for name, pattern in _UNIT_KEY_PATTERNS.items():
            if pattern.fullmatch(str(key)):
                stated[name] = (key, str(info[key]))
    return stated


def _listed_units(key: str, value: Any) -> dict[str, str]:
    """Return the unit of each quantity from a key that names none, as in ``units="eV, Å"``."""
    if isinstance(value, Mapping):
        stated = stated_units({f"{name}_unit": unit for name, unit in value.items()})
        return {name: unit for name, (_, unit) in stated.items()}
    if not isinstance(value, str):
        return {}
    text = _UNIT_SYSTEMS.get(_normalised(value), value)
    found = {}
    words = [text] if quantity_of(text) else re.findall(r"[^\s,;]+", text)
    for word in words:
        quantity = quantity_of(word)
        if quantity == "forces":  # "Hartree/Bohr" may as well name the units of energy and length
            found["energy"], _, found["length"] = _normalised(word).rpartition("/")
        elif quantity:
            found[quantity] = word
        elif key.lower() == "units" and word != "and":
            return {"energy": value}  # it is refused as unknown, where a label needs it
    return found


def quantity_of(unit: str) -> str | None:
    """Return what a text is a unit of: "energy", "length", "forces", "stress" or nothing."""
    if unit == "Au":  # gold
        return None
    with suppress(InputError):
        in_ev(unit)
        return "energy"
    for name in ("length", "forces", "stress"):
        with suppress(InputError):
            in_ase_units(name, unit)
            return name
    return None


def stray_unit(info: Mapping[str, Any]) -> str | None:
    """Return an energy unit other than eV that stands alone, which ASE reads as a true flag."""
    flags = (str(key).strip("(),;") for key, value in info.items() if value is True)
    return next(
        (flag for flag in flags if quantity_of(flag) == "energy" and in_ev(flag) != 1), None
    )


def in_ev(unit: str) -> float:
    """Return the size of an energy unit in eV."""
    sizes = _OTHER_ENERGY_UNITS | {name.lower(): size for name, size in ENERGY_UNITS.items()}
    text = _normalised(unit)
    size = sizes.get(text) or sizes.get(text.removesuffix("s"))
    if size is None:
        raise InputError(f"unknown energy unit {unit!r}; use one of {', '.join(ENERGY_UNITS)}")
    return size


def in_ase_units(name: str, unit: str) -> float:
    """Return the size of a unit of the forces in eV/Å, of the stress in eV/Å³, or of length in Å.

    >>> round(in_ase_units("forces", "Ry/a.u."), 4), round(in_ase_units("stress", "kbar"), 6)
    (25.711, 0.000624)
    """
    text = _normalised(unit)
    power = 3 if name == "stress" else 1
    if name == "length" and text.removesuffix("s") in _LENGTH_UNITS:
        return _LENGTH_UNITS[text.removesuffix("s")]
    if name == "stress" and text in _PRESSURE_UNITS:
        return _PRESSURE_UNITS[text] * units.GPa
    if text in ("au", "atomic"):
        text = "au/au3" if name == "stress" else "au/au"
    energy, _, length = text.rpartition("/")
    if name != "length" and length.endswith("3") == (power == 3):
        with suppress(InputError, KeyError):
            return in_ev(energy) / _LENGTH_UNITS[length.removesuffix("3")] ** power
    examples = {"forces": "eV/Å or Hartree/Bohr", "stress": "GPa, kbar or eV/Å^3", "length": "Å"}
    raise InputError(f"unknown unit of the {name}, {unit!r}; write it as {examples[name]}, say")


def _normalised(unit: str) -> str:
    """Write "kcal mol-1 Å^-1" and "kcal/(mol*Å)" as "kcal/mol/å"."""
    text = unicodedata.normalize("NFKC", unit).lower().replace("−", "-")
    text = re.sub(r"\*\*|[.^()]", "", text).strip()
    text = re.sub(r"[ *]+(\w+)-(\d)", _as_divisor, text)
    return re.sub(r"[ _]per[ _]|(?<=mol)[ *-]|\s*/\s*", "/", text)


def _as_divisor(negative_power: re.Match[str]) -> str:
    """Write " mol-1" as "/mol", and " å-3" as "/å3"."""
    unit, power = negative_power.groups()
    return f"/{unit}" if power == "1" else f"/{unit}{power}"


def unit_by_size(energies: Sequence[float], frames: Sequence[Atoms]) -> str | None:
    """Return the unit that the energies' size points to, or None if they can be in eV.

    No total energy lies far below that of the free atoms with all their electrons.
    """
    numbers = [atoms.numbers for atoms in frames]
    hartrees = [_free_atoms_energy(elements) for elements in numbers]
    ratios = -np.array(energies) / np.maximum(hartrees, 0.5)  # a hydrogen atom has 0.5 Hartree
    has_core = all(elements.max() > UNIT_GUESS.heaviest_light_element for elements in numbers)
    fits_hartree = (abs(ratios - UNIT_GUESS.hartree_ratio) < UNIT_GUESS.hartree_tolerance).all()
    # A solid's valence energy in eV can have that size by chance.
    if has_core and fits_hartree and not frames[0].pbc.any():
        return "Hartree"
    # The ratio is about 1 for energies in Hartree, and about `units.Hartree` for those in eV.
    if has_core and np.median(ratios) > UNIT_GUESS.too_large_factor * units.Hartree:
        size = units.Hartree / np.median(ratios)
        return min(("kcal/mol", "kJ/mol", "meV"), key=lambda unit: abs(np.log(in_ev(unit) / size)))
    return None


def _free_atoms_energy(z: np.ndarray) -> float:
    """Return minus the all-electron energy, in Hartree, of free atoms with these atomic numbers.

    This is the Thomas-Fermi expansion with Scott's and Schwinger's terms, good to about 2%.
    """
    return np.sum(0.7687 * z ** (7 / 3) - 0.5 * z**2 + 0.2699 * z ** (5 / 3))
