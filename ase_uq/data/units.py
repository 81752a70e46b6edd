"""Stated units, and telling from an energy's size that it is not in eV."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
ASSUMED = "kcal/mol (assumed)"
"""Of an .npz that states no unit. The size of its energies has to agree."""


_SPELLINGS = {
    "au": units.Hartree,
    "atomic": units.Hartree,
    "eh": units.Hartree,
    "electronvolt": 1.0,
}
_LENGTHS = dict.fromkeys(("a", "å", "ang", "angs", "angst", "angstrom", "ångström", "aa"), 1.0)
_LENGTHS |= dict.fromkeys(("bohr", "a0", "au"), units.Bohr) | {"nm": 10.0}
_PRESSURES = {
    "gpa": 1.0,
    "mpa": 1e-3,
    "pa": 1e-9,
    "kbar": 0.1,
    "kb": 0.1,
    "bar": 1e-4,
    "atm": 1.01325e-4,
}
_SYSTEMS = {
    **dict.fromkeys(("metal", "ase"), "eV Å"),
    **dict.fromkeys(("au", "atomic", "atomic units"), "Hartree Bohr"),
    "real": "kcal/mol Å",
}
_QUANTITIES = {
    "energy": "e|energy|energies",
    "forces": "f|forces?",
    "stress": "stress(?:es)?",
    "length": "r|length|distance|pos(?:itions?)?",
}
_KEYS = {
    name: re.compile(rf"(?:{words})[-_]?units?|units?[-_](?:{words})", re.I)
    for name, words in _QUANTITIES.items()
}


def stated_units(info: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Return the key and the unit that a frame states for its energy, forces, stress and length."""
    keys = [key for key in info if "unit" in str(key).lower()]
    found = ((name, key) for key in keys for name, own in _KEYS.items() if own.fullmatch(str(key)))
    common = {
        name: (key, unit)
        for key in keys
        if str(key).lower() in ("unit", "units")
        for name, unit in _listed_units(str(key), info[key]).items()
    }
    return common | {name: (key, str(info[key])) for name, key in found}


def _listed_units(key: str, value: Any) -> dict[str, str]:
    """Return the unit of each quantity from a key that names none, as in ``units="eV, Å"``."""
    if isinstance(value, Mapping):
        stated = stated_units({f"{name}_unit": unit for name, unit in value.items()})
        return {name: unit for name, (_, unit) in stated.items()}
    if not isinstance(value, str):
        return {}
    text = _SYSTEMS.get(_plain(value), value)
    found = {}
    for word in [text] if quantity_of(text) else re.findall(r"[^\s,;]+", text):
        quantity = quantity_of(word)
        if quantity == "forces":  # "Hartree/Bohr" may as well name the units of energy and length
            found["energy"], _, found["length"] = _plain(word).rpartition("/")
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
    sizes = _SPELLINGS | {name.lower(): size for name, size in ENERGY_UNITS.items()}
    if (size := sizes.get(_plain(unit)) or sizes.get(_plain(unit).removesuffix("s"))) is None:
        raise InputError(f"unknown energy unit {unit!r}; use one of {', '.join(ENERGY_UNITS)}")
    return size


def in_ase_units(name: str, unit: str) -> float:
    """Return the size of a unit of the forces in eV/Å, of the stress in eV/Å³, or of length in Å.

    >>> round(in_ase_units("forces", "Ry/a.u."), 4), round(in_ase_units("stress", "kbar"), 6)
    (25.711, 0.000624)
    """
    text = _plain(unit)
    power = 3 if name == "stress" else 1
    if name == "length" and text.removesuffix("s") in _LENGTHS:
        return _LENGTHS[text.removesuffix("s")]
    if name == "stress" and text in _PRESSURES:
        return _PRESSURES[text] * units.GPa
    energy, _, length = (
        "au/au" + "3" * (power == 3) if text in ("au", "atomic") else text
    ).rpartition("/")
    if name != "length" and length.endswith("3") == (power == 3):
        with suppress(InputError, KeyError):
            return in_ev(energy) / _LENGTHS[length.removesuffix("3")] ** power
    example = {"forces": "eV/Å or Hartree/Bohr", "stress": "GPa, kbar or eV/Å^3", "length": "Å"}[
        name
    ]
    raise InputError(f"unknown unit of the {name}, {unit!r}; write it as {example}, say")


def _plain(unit: str) -> str:
    """Write "kcal mol-1 Å^-1" and "kcal/(mol*Å)" as "kcal/mol/å"."""
    text = re.sub(
        r"\*\*|[.^()]", "", unicodedata.normalize("NFKC", unit).lower().replace("−", "-")
    ).strip()
    text = re.sub(r"[ *]+(\w+)-(\d)", lambda own: f"/{own[1]}{own[2] * (own[2] != '1')}", text)
    return re.sub(r"[ _]per[ _]|(?<=mol)[ *-]|\s*/\s*", "/", text)


def unit_by_size(energies: Sequence[float], frames: Sequence[Atoms]) -> str | None:
    """Return the unit that the energies' size points to, or None if they can be in eV.

    No total energy lies far below that of the free atoms with all their electrons, for which
    the Thomas-Fermi expansion with Scott's and Schwinger's terms is good to about 2%.
    """
    numbers = [atoms.numbers for atoms in frames]
    hartrees = [np.sum(0.7687 * z ** (7 / 3) - 0.5 * z**2 + 0.2699 * z ** (5 / 3)) for z in numbers]
    ratios = -np.array(energies) / np.maximum(hartrees, 0.5)
    has_core = all(z.max() > 4 for z in numbers)
    # A solid's valence energy in eV can have that size by chance.
    if has_core and not frames[0].pbc.any() and (abs(ratios - 1.01) < 0.02).all():
        return "Hartree"
    if np.median(ratios) > 2 * units.Hartree and has_core:
        size = units.Hartree / np.median(ratios)
        return min(("kcal/mol", "kJ/mol", "meV"), key=lambda u: abs(np.log(in_ev(u) / size)))
    return None
