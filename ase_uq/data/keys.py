"""Finding a frame's reference labels under the names that people give them.

Files call an energy ``energy``, ``REF_energy``, ``energy_xtb`` or ``TotEnergy``. The word beside
the quantity, such as "ref" or "xtb", is called the key's qualifier here. `find_labels` chooses
among such keys for `read_dataset`, and refuses a frame in which the choice is ambiguous.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import all_properties

from ase_uq.data.example import ACCEPTED, WEIGHT_KEYS
from ase_uq.data.labels import LABELS, attached_results, checked_labels, is_prediction
from ase_uq.data.level_names import READ_KEYS
from ase_uq.data.properties import ADDED_PROPERTIES
from ase_uq.data.theory import MIX_ACCEPTED
from ase_uq.data.units import stated_units
from ase_uq.errors import InputError

_QUANTITY_WORDS = {
    "energy": "(?:tot|total_?)?energy",
    "forces": "forces?",
    "stress": "stress(?:es)?|virials?",
}
_KEY_PATTERNS = {
    name: re.compile(rf"(?:{word})(?:_(?P<after>[^_]+))?|(?P<before>[^_]+)_(?:{word})", re.I)
    for name, word in _QUANTITY_WORDS.items()
}
"""A key is the quantity, alone or with one qualifier before or after it."""
_METHOD_QUALIFIERS = re.compile(
    r"ref(erence)?|dft\w*|g?xtb|gfn\w*|qm|true|target|label|tot(al)?|pot(ential)?|aimd"
    r"|r?pbe\w*|lda|r?2?scan|hse\w*|b3lyp|wb97\w*|mp2|ccsd.*|vasp|castep|qe|cp2k|orca|gpaw|aims",
    re.I,
)
"""Qualifiers that mark a label. With any other, a key is a label only in a pair, such as
``my_energy`` and ``my_forces``.
"""
_NON_LABEL_QUALIFIERS = ("predicted", "error", "std", "uncertainty")
"""Qualifiers that mark a model's output, which is never a label."""
GUARD_ERROR = "guard_force_error"
"""In ``info``: the largest force error in eV/Å that the MD guard expected of this frame."""


@dataclass(frozen=True)
class DuplicateTolerances:
    """How far the values under two keys may differ and still be the same label."""

    absolute: float = 1e-6
    """In the label's unit. It allows for the digits that a file keeps."""
    stress_relative: float = 2e-3
    """A share of the largest component, since a stress and its virial are rounded differently."""
    stress_absolute: float = 1e-5
    """In the unit of the stress, for the same reason."""


TOLERANCES = DuplicateTolerances()


@dataclass(frozen=True)
class LabelKeys:
    """The keys that the user named; None means that the only candidate is taken."""

    energy: str | None = None
    forces: str | None = None
    stress: str | None = None


def find_labels(atoms: Atoms, keys: LabelKeys) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the frame's results under ASE's names, and the key that each label came from."""
    attached = attached_results(atoms)
    if is_prediction(atoms, attached.get("energy")) and label_keys(atoms):
        attached = {}  # a model's output, to which labels were added
    stored = {str(key): value for key, value in {**atoms.arrays, **atoms.info, **attached}.items()}
    qualified = _qualified_keys(stored)
    found = {}
    sources = dict[str, str]()
    for name in _QUANTITY_WORDS:
        given = getattr(keys, name)
        if given:
            candidates = [given] if given in stored else []
        else:
            matching = _matching_keys(sources.get("energy"), qualified[name], qualified["energy"])
            candidates = [
                key for key in matching if not _is_of_other_energy(key, sources, qualified, stored)
            ]
        if candidates:
            found[name] = _common_value(name, candidates, stored, atoms)
            sources[name] = candidates[0]
    free_key = _free_energy_key(sources.get("energy", keys.energy or "energy"), stored)
    if free_key:
        found["free_energy"] = _label_value("energy", free_key, stored[free_key], atoms)
        sources["free_energy"] = free_key
        found.setdefault("energy", found["free_energy"])
    others = attached.keys() - {*LABELS, *sources.values()}
    return {name: attached[name] for name in attached if name in others} | found, sources


def _common_value(name: str, candidates: list[str], stored: Mapping[str, Any], atoms: Atoms) -> Any:
    """Return the label that all candidate keys hold, or raise `InputError` if they differ."""
    first, *others = [_label_value(name, key, stored[key], atoms) for key in candidates]
    tolerance = TOLERANCES.absolute
    if name == "stress":
        tolerance += TOLERANCES.stress_relative * np.abs(first).max() + TOLERANCES.stress_absolute
    if any(not np.allclose(value, first, rtol=0, atol=tolerance) for value in others):
        raise InputError(
            f"there is more than one {name} label ({', '.join(candidates)}); "
            f"choose with {name}_key= (--{name}-key)"
        )
    return first


def label_keys(atoms: Atoms) -> list[str]:
    """Return the keys of ``info`` and ``arrays`` that would be taken for labels."""
    stored = {str(key): value for key, value in {**atoms.arrays, **atoms.info}.items()}
    qualified = _qualified_keys(stored)
    free_energy_keys = (_free_energy_key(key, stored) for key in ("energy", *qualified["energy"]))
    return [*(key for keys in qualified.values() for key in keys), *filter(None, free_energy_keys)]


def stored_keys(atoms: Atoms) -> list[str]:
    """Return the names of everything that the frame holds besides its geometry."""
    names = {**attached_results(atoms), **atoms.info, **atoms.arrays}
    # The two constants are this package's marks of what the user has accepted.
    unlisted = "numbers", "positions", MIX_ACCEPTED, ACCEPTED
    return [str(name) for name in names if name not in unlisted]


def is_virial(key: str) -> bool:
    """Tell whether a key names a virial, which is an energy. A ``virial_stress`` is a stress."""
    return "virial" in key.lower() and "stress" not in key.lower()


def without_labels(atoms: Atoms) -> Atoms:
    """Return a copy without any computed result, since moving its atoms would make those wrong."""
    copy = atoms.copy()
    stale = {*label_keys(atoms), *all_properties, *ADDED_PROPERTIES} - {"charge"}
    stale |= {"trusted", "converged", "energy_unit", "labelled_by_model", ACCEPTED, GUARD_ERROR}
    stale |= {key for key, _ in stated_units(atoms.info).values()} | {*WEIGHT_KEYS, "config_weight"}
    stale |= level_as_read(atoms).keys()
    for holder in (copy.info, copy.arrays):
        for key in list(holder):
            if key in stale or str(key).startswith(("predicted_", "ase_uq_")):
                del holder[key]
    return copy


def level_as_read(atoms: Atoms) -> dict[str, Any]:
    """Return the entries of ``info`` in which the reader of a code stated the level of theory."""
    if not {"xc_functional", "converged"} <= atoms.info.keys():
        return {}
    return {key: atoms.info[key] for key in READ_KEYS if key in atoms.info}


def unused_vectors(atoms: Atoms) -> list[str]:
    """Return the names of (N, 3) arrays that might be forces."""
    known = ("positions", "momenta", "initial_magmoms", "predicted_forces")
    return [
        key for key, values in atoms.arrays.items() if values.shape[1:] == (3,) and key not in known
    ]


def _qualified_keys(stored: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Return, for each quantity, the keys that may hold it, each with its qualifier or ""."""
    found: dict[str, dict[str, str]] = {name: {} for name in _QUANTITY_WORDS}
    for key, value in stored.items():
        parsed = _parse_key(key)
        if not parsed or value is None:
            continue
        name, qualifier = parsed
        values = np.asarray(value)
        if key == name or _has_form_of(name, values):
            found[name][key] = qualifier
    paired = {"", *set(found["energy"].values()).intersection(found["forces"].values())}
    return {
        name: {
            key: qualifier
            for key, qualifier in keys.items()
            if qualifier in paired or _METHOD_QUALIFIERS.fullmatch(qualifier)
        }
        for name, keys in found.items()
    }


def _has_form_of(name: str, values: np.ndarray) -> bool:
    """Tell whether the values are numbers in a shape that this quantity can have."""
    if values.dtype.kind not in "fiu":
        return False
    if name == "energy":
        return values.size == 1
    if name == "stress":
        return values.size in (6, 9)
    return values.ndim == 2


@lru_cache(maxsize=1024)
def _parse_key(key: str) -> tuple[str, str] | None:
    """Return the quantity and the qualifier of a key, or None if it names no label."""
    for name, pattern in _KEY_PATTERNS.items():
        match = pattern.fullmatch(key)
        if match:
            qualifier = (match["before"] or match["after"] or "").lower()
            return None if qualifier in _NON_LABEL_QUALIFIERS else (name, qualifier)
    return None


def _matching_keys(
    energy_key: str | None, keys: dict[str, str], energies: dict[str, str]
) -> list[str]:
    """Return those of the ``keys`` that can go with the chosen energy.

    For example, ``forces_xtb`` cannot if there is an ``energy_xtb`` that was not chosen. Both
    ``keys`` and ``energies`` map keys to their qualifiers.
    """
    if energy_key is None:
        return list(keys)
    chosen = energies.get(energy_key)
    same = [key for key, qualifier in keys.items() if qualifier == chosen]
    if len(energies) > 1 and same:
        return same
    return [
        key
        for key, qualifier in keys.items()
        if qualifier in ("", chosen) or qualifier not in energies.values()
    ]


def _is_of_other_energy(
    key: str,
    sources: dict[str, str],
    qualified: dict[str, dict[str, str]],
    stored: Mapping[str, Any],
) -> bool:
    """Tell whether plain forces or a plain stress belong to a plain energy that was not chosen.

    A plain key has no qualifier. ``sources`` holds the keys that were chosen so far. If the key may
    belong to either energy, it is refused until the user names it.
    """
    energies = qualified["energy"]
    chosen = sources.get("energy", "")
    plain = [energy_key for energy_key, qualifier in energies.items() if not qualifier]
    is_plain_key = (qualified["forces"] | qualified["stress"]).get(key) == ""
    if not is_plain_key or not energies.get(chosen):
        return False
    if not plain or np.allclose(stored[plain[0]], stored[chosen], rtol=0, atol=TOLERANCES.absolute):
        return False
    if key in qualified["stress"]:
        if "forces" in sources and qualified["forces"].get(sources["forces"]) == "":
            return False  # the user has said that the plain forces go with this energy
        if "" in qualified["forces"].values():
            return True  # the plain forces were not chosen either
    flag = "forces" if key in qualified["forces"] else "stress"
    raise InputError(
        f"{key!r} may belong to {plain[0]!r}, and not to {chosen!r}. If it goes with {chosen!r}, "
        f"say so with {flag}_key= (--{flag}-key); if not, remove it"
    )


def _free_energy_key(energy_key: str, stored: Mapping[str, Any]) -> str | None:
    """Return the key of the free energy that goes with this energy, if the frame has one."""
    names = {key.lower(): key for key in stored}
    energy = energy_key.lower()
    spellings = [energy.replace("energy", "free_energy"), f"free_{energy}"]
    rivals = _qualified_keys(stored)["energy"] if "free_energy" in names else {}
    if "energy" not in names and (rivals.get(energy_key) == "" or rivals.keys() <= {energy_key}):
        spellings.append("free_energy")  # otherwise it may belong to another energy
    return next((names[name] for name in spellings if name != energy and name in names), None)


def _label_value(name: str, key: str, value: Any, atoms: Atoms) -> Any:
    """Return a stored value as a checked label. A virial is converted to a stress."""
    label = checked_labels({name: value}, len(atoms))[name]
    if name == "stress" and is_virial(key):
        # A molecule has a virial but no stress; zero stands for it, and is never trained on.
        return -label / atoms.cell.volume if atoms.cell.rank == 3 else np.zeros(6)
    return label
