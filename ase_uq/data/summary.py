"""A summary of a data set: what it holds, and which frames deserve a second look.

It only reports. The checks that refuse labels are in ``suspects.py``.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units

from ase_uq.data.composition import unexplained
from ase_uq.data.example import has_converged
from ase_uq.data.keys import stored_keys
from ase_uq.data.labels import LABELS, attached_results
from ase_uq.data.splitting import looks_like_time_series
from ase_uq.data.suspects import suspects
from ase_uq.data.theory import mixture, stated_levels
from ase_uq.structures.electronic_state import charge_and_unpaired, state_in_words
from ase_uq.structures.identity import first_copies, structure_keys


@dataclass(frozen=True)
class OutlierReport:
    """Which energies and forces the summary lists as outliers. The values were set by hand."""

    factor: float = 10
    """An outlier lies this many times further from the median than is usual."""
    usual_quantile: float = 0.9
    """The quantile of the distances from the median that counts as usual."""
    margin: float = 1e-3
    """eV per atom, or eV/Å, that is added to the limit, in case most values are equal."""


OUTLIERS = OutlierReport()


def summarise(frames: Sequence[Atoms]) -> dict[str, Any]:
    """Describe frames from `read_dataset` in JSON types. Lists of frames are indices from 0."""
    results = [attached_results(atoms) for atoms in frames]
    sizes = np.array([len(atoms) for atoms in frames])
    distinct_rows = first_copies(frames, structure_keys(frames))
    summary: dict[str, Any] = {
        "frames": len(frames),
        "atoms_per_frame": _span(sizes, ""),
        "frames_by_element": dict(
            Counter(symbol for atoms in frames for symbol in sorted(set(atoms.symbols)))
        ),
        "periodic_frames": sum(bool(atoms.pbc.any()) for atoms in frames),
        "frames_by_label": {name: sum(name in labels for labels in results) for name in LABELS},
        "other_keys": sorted({key for atoms in frames for key in stored_keys(atoms)} - set(LABELS)),
        "time_series": looks_like_time_series(frames),
        "duplicate_frames": np.setdiff1d(np.arange(len(frames)), distinct_rows).tolist(),
        "unconverged_frames": [i for i, atoms in enumerate(frames) if not has_converged(atoms)],
        "levels_of_theory": sorted(
            {level for atoms in frames for level in stated_levels(atoms).values()}
        ),
        "mixed_levels": mixture(frames),
    }
    with_energy = [index for index, labels in enumerate(results) if "energy" in labels]
    if with_energy:
        energies = np.array([results[index]["energy"] for index in with_energy])
        numbers = [frames[index].numbers for index in with_energy]
        residuals = unexplained(numbers, energies) / sizes[with_energy]
        summary["energy_per_atom"] = _span(energies / sizes[with_energy], "eV")
        summary["energy_outlier_frames"] = _outliers(residuals, with_energy)
    with_forces = [index for index, labels in enumerate(results) if "forces" in labels]
    if with_forces:
        magnitudes = (np.linalg.norm(results[index]["forces"], axis=1) for index in with_forces)
        largest = np.array([values.max() for values in magnitudes])
        summary["largest_force"] = _span(largest, "eV/Å")
        summary["force_outlier_frames"] = _outliers(largest, with_forces)
    stresses = [abs(labels["stress"]).max() for labels in results if "stress" in labels]
    if stresses:
        summary["largest_stress"] = _span(np.array(stresses) / units.GPa, "GPa")
    summary["warnings"] = suspects(frames)
    states = sorted({charge_and_unpaired(atoms) for atoms in frames})
    if len({charge for charge, _ in states}) > 1 or len({spin // 2 for _, spin in states}) > 1:
        summary["states"] = [state_in_words(*state) for state in states]
    return summary


def _span(values: np.ndarray, unit: str) -> dict[str, Any]:
    return {"min": values.min().item(), "max": values.max().item(), "unit": unit}


def _outliers(values: np.ndarray, indices: list[int]) -> list[int]:
    """Return those of the frames' ``indices`` whose values lie far from the median."""
    deviations = abs(values - np.median(values))
    usual = np.quantile(deviations, OUTLIERS.usual_quantile, method="lower")
    limit = OUTLIERS.factor * usual + OUTLIERS.margin
    return [index for index, far in zip(indices, deviations > limit, strict=True) if far]
