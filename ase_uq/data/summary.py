"""What a data set holds, and which frames deserve a second look."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from ase import Atoms, units

from ase_uq.data.composition import unexplained
from ase_uq.data.keys import stored_keys
from ase_uq.data.labels import LABELS, attached_results, has_converged
from ase_uq.data.splitting import looks_like_time_series
from ase_uq.data.suspects import suspects
from ase_uq.data.theory import mixture, stated_levels
from ase_uq.errors import InputError
from ase_uq.structures.electronic_state import check_one_state
from ase_uq.structures.identity import structure_keys

OUTLIER_FACTOR = 10
"""An outlier lies this many times further from the median than nine frames in ten do."""


def summarise(frames: Sequence[Atoms]) -> dict[str, Any]:
    """Describe frames from `read_dataset` in JSON types. Lists of frames are indices from 0."""
    results = [attached_results(atoms) for atoms in frames]
    sizes = np.array([len(atoms) for atoms in frames])
    first = np.unique(structure_keys(frames), return_index=True)[1]
    summary: dict[str, Any] = {
        "frames": len(frames),
        "atoms_per_frame": _span(sizes, ""),
        "frames_by_element": dict(
            Counter(s for atoms in frames for s in sorted(set(atoms.symbols)))
        ),
        "periodic_frames": sum(bool(atoms.pbc.any()) for atoms in frames),
        "frames_by_label": {name: sum(name in own for own in results) for name in LABELS},
        "other_keys": sorted({key for atoms in frames for key in stored_keys(atoms)} - set(LABELS)),
        "time_series": looks_like_time_series(frames),
        "duplicate_frames": np.setdiff1d(np.arange(len(frames)), first).tolist(),
        "unconverged_frames": [i for i, atoms in enumerate(frames) if not has_converged(atoms)],
        "levels_of_theory": sorted({v for atoms in frames for v in stated_levels(atoms).values()}),
        "mixed_levels": mixture(frames),
    }
    if having := [index for index, own in enumerate(results) if "energy" in own]:
        energies = np.array([results[index]["energy"] for index in having])
        numbers = [frames[index].numbers for index in having]
        left = unexplained(numbers, energies) / sizes[having]
        summary["energy_per_atom"] = _span(energies / sizes[having], "eV")
        summary["energy_outlier_frames"] = _outliers(left, having)
    if having := [index for index, own in enumerate(results) if "forces" in own]:
        largest = np.array([np.linalg.norm(results[i]["forces"], axis=1).max() for i in having])
        summary["largest_force"] = _span(largest, "eV/Å")
        summary["force_outlier_frames"] = _outliers(largest, having)
    if stresses := [abs(own["stress"]).max() for own in results if "stress" in own]:
        summary["largest_stress"] = _span(np.array(stresses) / units.GPa, "GPa")
    summary["warnings"] = suspects(frames)
    try:
        check_one_state(data=frames)
    except InputError as error:
        summary["warnings"].append(str(error))
    return summary


def _span(values: np.ndarray, unit: str) -> dict[str, Any]:
    return {"min": values.min().item(), "max": values.max().item(), "unit": unit}


def _outliers(values: np.ndarray, indices: list[int]) -> list[int]:
    deviations = abs(values - np.median(values))
    limit = OUTLIER_FACTOR * np.quantile(deviations, 0.9, method="lower") + 1e-3
    return [index for index, far in zip(indices, deviations > limit, strict=True) if far]
