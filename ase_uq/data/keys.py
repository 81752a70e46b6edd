"""Finding a frame's labels under the names that people give them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import all_properties

from ase_uq.data.labels import LABELS, attached_results, checked_labels
from ase_uq.errors import InputError

# The quantity, alone or with one word before or after it: REF_energy, forces_xtb, TotEnergy.
_WORDS = {"energy": "(?:tot|total_?)?energy", "forces": "forces?", "stress": "stress|virials?"}
_PATTERNS = {
    name: re.compile(rf"(?:{word})(?:_(?P<after>[^_]+))?|(?P<before>[^_]+)_(?:{word})", re.I)
    for name, word in _WORDS.items()
}
_OTHER_QUANTITIES = {
    *("free", "kinetic", "fermi", "cutoff", "tol", "unit", "units", "weight", "error", "std"),
    *("atomization", "formation", "binding", "cohesive", "adsorption", "relative", "max"),
    *("predicted", "uncertainty", "deviation"),
}
WRITTEN_BARS = (
    *("uncertainty", "force_uncertainty", "latent_distance", "out_of_distribution", "novelty"),
    *("energy_deviation", "force_deviation", "confidence"),
)


@dataclass(frozen=True)
class LabelKeys:
    """The keys that the user named; None means that the only candidate is taken."""

    energy: str | None = None
    forces: str | None = None
    stress: str | None = None


def find_labels(atoms: Atoms, keys: LabelKeys) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the frame's results under ASE's names, and the key that each label came from."""
    attached = attached_results(atoms)
    stored = {str(key): value for key, value in {**atoms.arrays, **atoms.info, **attached}.items()}
    found, sources = {}, {}
    for name in _WORDS:
        given = getattr(keys, name)
        candidates = [
            key for key in stored if (key == given if given else _spells(name, key, stored))
        ]
        values = [_label(name, key, stored[key], atoms) for key in candidates]
        if any(not np.allclose(value, values[0], rtol=0, atol=1e-6) for value in values[1:]):
            raise InputError(
                f"there is more than one {name} label ({', '.join(candidates)}); "
                f"choose with {name}_key= (--{name}-key)"
            )
        if candidates:
            found[name], sources[name] = values[0], candidates[0]
    energy_key = sources.get("energy", keys.energy or "energy")
    for key in (energy_key.replace("energy", "free_energy"), f"free_{energy_key}"):
        if key != energy_key and key in stored:
            found["free_energy"], sources["free_energy"] = (
                _label("energy", key, stored[key], atoms),
                key,
            )
            found.setdefault("energy", found["free_energy"])
    return {name: attached[name] for name in attached if name not in LABELS} | found, sources


def stored_keys(atoms: Atoms) -> list[str]:
    """Return the names of everything that the frame holds besides its geometry."""
    names = {**attached_results(atoms), **atoms.info, **atoms.arrays}
    return [str(name) for name in names if name not in ("numbers", "positions")]


def has_converged(atoms: Atoms) -> bool:
    """Tell whether the frame's calculation converged, as far as its keys say."""
    return str(atoms.info.get("converged")).lower() not in ("false", "f", "0")


def without_labels(atoms: Atoms) -> Atoms:
    """Return a copy with nothing that was computed for it, which a move would make wrong."""
    copy = atoms.copy()
    for holder in (copy.info, copy.arrays):
        for key in [key for key in holder if _is_result(str(key))]:
            del holder[key]
    return copy


@cache
def _is_result(key: str) -> bool:
    if key in (*all_properties, *WRITTEN_BARS, "trusted", "converged") or key.startswith(
        "predicted_"
    ):
        return key != "charge"
    matches = (pattern.fullmatch(key.replace("free_", "")) for pattern in _PATTERNS.values())
    return key == "energy_unit" or any(match and not _is_other(match) for match in matches)


def _is_other(match: re.Match[str]) -> bool:
    return (match["before"] or match["after"] or "").lower() in _OTHER_QUANTITIES


def unused_vectors(atoms: Atoms) -> list[str]:
    """Return the names of (N, 3) arrays that might be forces."""
    known = ("positions", "momenta", "initial_magmoms", "predicted_forces")
    return [
        key for key, values in atoms.arrays.items() if values.shape[1:] == (3,) and key not in known
    ]


def _spells(name: str, key: str, stored: Mapping[str, Any]) -> bool:
    match = _PATTERNS[name].fullmatch(key)
    if not match or _is_other(match):
        return False
    value = np.asarray(stored[key])
    if key == name or value.dtype.kind not in "fiu":
        return key == name and stored[key] is not None
    return {"energy": value.size == 1, "forces": value.ndim == 2, "stress": value.size in (6, 9)}[
        name
    ]


def _label(name: str, key: str, value: Any, atoms: Atoms) -> Any:
    label = checked_labels({name: value}, len(atoms))[name]
    if name == "stress" and "virial" in key.lower():
        # A molecule has a virial but no stress; zero stands for it, and is never trained on.
        return -label / atoms.cell.volume if atoms.cell.rank == 3 else np.zeros(6)
    return label
