"""Bringing the contents of an older model file up to date. No other code knows an old format.

A file of format 1 that the second release saved again says version 2. So each step goes by what
the file holds, and not by its number.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ase_uq.potentials.base import REACH, State
from ase_uq.storage.arrays import ELEMENTS, prefixed, under
from ase_uq.uncertainty.signals.surroundings import ORDERS, WAVES

Arrays = dict[str, np.ndarray]
NOVELTY, HARMLESS_ERROR = (5.0, 30.0), 0.05
"""Within this range of novelty, a guarded run of format 1 may go as far as the model's usual force
error would grow to this many eV/Å."""
_OF_A_NETWORK = {"fixed_features": True, "ignores_stress": False}
_OF_THE_DATA = {"electronic_state": None, "level_of_theory": None}


def upgraded(header: dict[str, Any], arrays: Arrays) -> State:
    """Return the header and the arrays as the present format has them."""
    if header["format_version"] >= 3:
        return header, arrays
    for settings in _potentials(header):
        _upgrade_potential(settings)
    header["settings"].pop("search", None)
    if header["calibration"] is None:
        return header, arrays
    calibration, stored = header["calibration"], under("calibration", arrays)
    if "growth/usual" in stored:
        stored |= prefixed("rule", under("growth", stored))
        calibration["novelty_limit"] = None
    else:
        _from_format_1(calibration, stored, header)
    calibration["settings"].pop("search", None)
    calibration["guard_factor"] = calibration.pop("caution", 1.0)
    calibration["references"] = ["surroundings"]
    return header, arrays | prefixed("calibration", stored)


def _potentials(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the settings of each potential in a header: members, bases and first models too."""
    if isinstance(value, dict) and value.keys() == {"backend", "settings"}:
        yield value["settings"]
    if isinstance(value, dict | list):
        for inner in list(value.values() if isinstance(value, dict) else value):
            yield from _potentials(inner)


def _upgrade_potential(settings: dict[str, Any]) -> None:
    """A subclass is stored under its own name, so a potential is told by its settings."""
    lacking: dict[str, Any] = {}
    if {"descriptor", "hidden", "reference_energies"} <= settings.keys():
        lacking = _OF_A_NETWORK | _OF_THE_DATA
    elif {"calculator", "sha256"} <= settings.keys():
        lacking = {"conservative": True}
    elif {"path", "sha256"} <= settings.keys():  # GemNet-OC
        lacking = {"level_of_theory": None}
    settings |= lacking | settings


def _from_format_1(calibration: dict[str, Any], stored: Arrays, header: dict[str, Any]) -> None:
    """Add what the first release did not record."""
    lacking = {"noise": 0.0, "level_of_theory": None, "crossed": False, "teacher": None}
    calibration |= lacking | {"method": calibration["settings"]["scale"]} | calibration
    if not calibration.get("states"):
        stated = [settings.get("electronic_state") for settings in _potentials(header["potential"])]
        calibration["states"] = [state for state in stated if state][:1]
    no_stress = np.full(len(stored["scores/sizes"]), np.nan)
    stored.setdefault("scores/stress_errors", no_stress)
    stored.setdefault("scores/stress_scales", no_stress)
    stored.setdefault("own_keys", np.empty(0, np.int64))
    if calibration["method"].startswith("deviation"):
        stored.setdefault("scale/floors", np.zeros(2))
    stored |= prefixed("surroundings", _no_surroundings()) | prefixed("rule", _no_estimate())
    calibration["novelty_limit"] = _novelty_limit(stored["scores/force_errors"])


def _no_surroundings() -> Arrays:
    """Surroundings from which no atom is at any distance."""
    width = ORDERS * WAVES
    return {
        "reach": np.array(REACH),
        "codes": np.ones((ELEMENTS, 1)),
        "groups": np.zeros(ELEMENTS, int),
        "centres": np.zeros((1, width)),
        "whitening": np.zeros((1, width, width)),
        "shortest": np.full((ELEMENTS, ELEMENTS), 0.01),
        "neighbors": np.array([[0.0, 1000.0]]),
    }


def _no_estimate() -> Arrays:
    return {
        "usual": np.zeros(ELEMENTS),
        "edges": np.ones((ELEMENTS, 3)),
        "limits": np.ones(4),
        "sizes": np.ones(1, int),
        "size_risks": np.zeros(2),
        "volumes": np.full(2, np.nan),
    }


def _novelty_limit(force_errors: np.ndarray) -> float:
    if np.isnan(force_errors).all():
        return NOVELTY[0]
    return float(np.clip(HARMLESS_ERROR / (np.nanquantile(force_errors, 0.9) + 1e-12), *NOVELTY))
