"""Finding a frame's labels under the names that people give them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import all_properties

from ase_uq.data.example import ACCEPTED, WEIGHTS
from ase_uq.data.labels import LABELS, attached_results, checked_labels, is_prediction
from ase_uq.data.level_names import READ_KEYS
from ase_uq.data.properties import OWN_PROPERTIES
from ase_uq.data.theory import MIX_ACCEPTED
from ase_uq.data.units import stated_units
from ase_uq.errors import InputError

# The quantity, alone or with one word before or after it: REF_energy, forces_xtb, TotEnergy.
_WORDS = {
    "energy": "(?:tot|total_?)?energy",
    "forces": "forces?",
    "stress": "stress(?:es)?|virials?",
}
_PATTERNS = {
    name: re.compile(rf"(?:{word})(?:_(?P<after>[^_]+))?|(?P<before>[^_]+)_(?:{word})", re.I)
    for name, word in _WORDS.items()
}
_METHODS = re.compile(
    r"ref(erence)?|dft\w*|g?xtb|gfn\w*|qm|true|target|label|tot(al)?|pot(ential)?|aimd"
    r"|r?pbe\w*|lda|r?2?scan|hse\w*|b3lyp|wb97\w*|mp2|ccsd.*|vasp|castep|qe|cp2k|orca|gpaw|aims",
    re.I,
)
"""With any other word, a key is a label only in a pair, like ``my_energy`` and ``my_forces``."""
_NO_LABELS = ("predicted", "error", "std", "uncertainty")
GUARD_ERROR = "guard_force_error"
"""In ``info``: the largest force error in eV/Å that the guard expected of this frame."""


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
    spelled = _spelled(stored)
    found = {}
    sources = dict[str, str]()
    for name in _WORDS:
        if given := getattr(keys, name):
            candidates = [given] * (given in stored)
        else:
            candidates = _beside(sources.get("energy"), spelled[name], spelled["energy"])
            candidates = [key for key in candidates if not _is_stray(key, sources, spelled, stored)]
        values = [_label(name, key, stored[key], atoms) for key in candidates]
        # A stress and its virial are rounded to other digits.
        room = 1e-6 + (2e-3 * np.abs(values[0]).max() + 1e-5 if values and name == "stress" else 0)
        if any(not np.allclose(value, values[0], rtol=0, atol=room) for value in values[1:]):
            raise InputError(
                f"there is more than one {name} label ({', '.join(candidates)}); "
                f"choose with {name}_key= (--{name}-key)"
            )
        if candidates:
            found[name] = values[0]
            sources[name] = candidates[0]
    if key := _free_energy_key(sources.get("energy", keys.energy or "energy"), stored):
        found["free_energy"] = _label("energy", key, stored[key], atoms)
        sources["free_energy"] = key
        found.setdefault("energy", found["free_energy"])
    others = attached.keys() - {*LABELS, *sources.values()}
    return {name: attached[name] for name in attached if name in others} | found, sources


def label_keys(atoms: Atoms) -> list[str]:
    """Return the keys of ``info`` and ``arrays`` that would be taken for labels."""
    stored = {str(key): value for key, value in {**atoms.arrays, **atoms.info}.items()}
    spelled = _spelled(stored)
    free = (_free_energy_key(key, stored) for key in ("energy", *spelled["energy"]))
    return [*(key for own in spelled.values() for key in own), *filter(None, free)]


def stored_keys(atoms: Atoms) -> list[str]:
    """Return the names of everything that the frame holds besides its geometry."""
    names = {**attached_results(atoms), **atoms.info, **atoms.arrays}
    unlisted = "numbers", "positions", MIX_ACCEPTED, ACCEPTED
    return [str(name) for name in names if name not in unlisted]


def is_virial(key: str) -> bool:
    """Tell an energy from a stress, by its key. A ``virial_stress`` is a stress."""
    return "virial" in key.lower() and "stress" not in key.lower()


def without_labels(atoms: Atoms) -> Atoms:
    """Return a copy with nothing that was computed for it, which a move would make wrong."""
    copy = atoms.copy()
    stale = {*label_keys(atoms), *all_properties, *OWN_PROPERTIES} - {"charge"}
    stale |= {"trusted", "converged", "energy_unit", "labelled_by_model", ACCEPTED, GUARD_ERROR}
    stale |= {key for key, _ in stated_units(atoms.info).values()} | {*WEIGHTS, "config_weight"}
    stale |= level_as_read(atoms).keys()
    for holder in (copy.info, copy.arrays):
        for key in [
            k for k in holder if k in stale or str(k).startswith(("predicted_", "ase_uq_"))
        ]:
            del holder[key]
    return copy


def level_as_read(atoms: Atoms) -> dict[str, Any]:
    """Return the keys by which the reader of a code has named the level of this frame's labels."""
    if not {"xc_functional", "converged"} <= atoms.info.keys():
        return {}
    return {key: atoms.info[key] for key in READ_KEYS if key in atoms.info}


def unused_vectors(atoms: Atoms) -> list[str]:
    """Return the names of (N, 3) arrays that might be forces."""
    known = ("positions", "momenta", "initial_magmoms", "predicted_forces")
    return [
        key for key, values in atoms.arrays.items() if values.shape[1:] == (3,) and key not in known
    ]


def _spelled(stored: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Return, for each label, the keys that spell it, each with the word beside it or ""."""
    found: dict[str, dict[str, str]] = {name: {} for name in _WORDS}
    for key, value in stored.items():
        if (parsed := _parsed(key)) and value is not None:
            name = parsed[0]
            values = np.asarray(value)
            fits = {"energy": values.size == 1, "stress": values.size in (6, 9)}
            if key == name or (values.dtype.kind in "fiu" and fits.get(name, values.ndim == 2)):
                found[name][key] = parsed[1]
    paired = {"", *set(found["energy"].values()).intersection(found["forces"].values())}
    return {
        name: {key: word for key, word in own.items() if word in paired or _METHODS.fullmatch(word)}
        for name, own in found.items()
    }


@lru_cache(maxsize=1024)
def _parsed(key: str) -> tuple[str, str] | None:
    for name, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(key):
            word = (match["before"] or match["after"] or "").lower()
            return None if word in _NO_LABELS else (name, word)
    return None


def _beside(energy_key: str | None, keys: dict[str, str], energies: dict[str, str]) -> list[str]:
    """Return the keys that can go with this energy: not ``forces_xtb`` if ``energy_xtb`` lost."""
    if energy_key is None:
        return list(keys)
    word = energies.get(energy_key)
    if len(energies) > 1 and (same := [key for key in keys if keys[key] == word]):
        return same
    return [key for key, own in keys.items() if own in ("", word) or own not in energies.values()]


def _is_stray(
    key: str, sources: dict[str, str], spelled: dict[str, dict[str, str]], stored: Mapping[str, Any]
) -> bool:
    """Tell whether plain forces or a plain stress belong to a plain energy that was not chosen.

    Where they may belong to either, they are refused until the user names them.
    """
    energies = spelled["energy"]
    chosen = sources.get("energy", "")
    plain = [own for own, word in energies.items() if not word]
    if (spelled["forces"] | spelled["stress"]).get(key, "energy") or not energies.get(chosen):
        return False
    if not plain or np.allclose(stored[plain[0]], stored[chosen], rtol=0, atol=1e-6):
        return False
    if key in spelled["stress"]:
        if "forces" in sources and not spelled["forces"].get(sources["forces"], "named"):
            return False  # the user has said that the plain forces go with this energy
        if "" in spelled["forces"].values():
            return True  # the plain forces have lost too
    flag = "forces" if key in spelled["forces"] else "stress"
    raise InputError(
        f"{key!r} may belong to {plain[0]!r}, and not to {chosen!r}. If it goes with {chosen!r}, "
        f"say so with {flag}_key= (--{flag}-key); if not, remove it"
    )


def _free_energy_key(energy_key: str, stored: Mapping[str, Any]) -> str | None:
    names = {key.lower(): key for key in stored}
    energy = energy_key.lower()
    spellings = [energy.replace("energy", "free_energy"), f"free_{energy}"]
    rivals = _spelled(stored)["energy"] if "free_energy" in names else {}
    if "energy" not in names and (rivals.get(energy_key) == "" or rivals.keys() <= {energy_key}):
        spellings.append("free_energy")  # otherwise it may belong to another energy
    return next((names[name] for name in spellings if name != energy and name in names), None)


def _label(name: str, key: str, value: Any, atoms: Atoms) -> Any:
    label = checked_labels({name: value}, len(atoms))[name]
    if name == "stress" and is_virial(key):
        # A molecule has a virial but no stress; zero stands for it, and is never trained on.
        return -label / atoms.cell.volume if atoms.cell.rank == 3 else np.zeros(6)
    return label
