"""Measuring what a model has lost of the first one, on recalled structures that were held out.

A retraining fits the structures that it uses, so those show nothing. The held-out ones carry the
first model's predictions, and a change from those is compared with the errors that this model had
on its calibration set. Without real labels, a change for the better cannot be told from a loss.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

import numpy as np
from ase import Atoms

from ase_uq.data.labels import attached_results
from ase_uq.learning.recall.settings import RecallSettings
from ase_uq.potentials.base import Potential
from ase_uq.uncertainty.calibration import Calibration
from ase_uq.uncertainty.model import CalibratedModel


def loss_notes(
    first: Calibration, latest: Potential, held_out: Sequence[Atoms], settings: RecallSettings
) -> list[str]:
    """Say how far ``latest`` is from the first model, if that is well beyond that model's errors.

    The note is a clause to follow "note that".
    """
    force_changes = []
    energy_changes = []
    for atoms in held_out:
        old = attached_results(atoms)
        new = latest.predict(atoms)
        if "forces" in old and new.forces is not None:
            force_changes.append(np.linalg.norm(new.forces - old["forces"], axis=1).mean())
        if atoms.info.get("config_energy_weight", 1.0):
            energy_changes.append(abs(new.energy - old["energy"]) / len(atoms))

    # One outlier in a small calibration set would raise a mean error enough to hide a loss.
    errors = first.errors
    clauses = []
    if force_changes and np.isfinite(errors.force_errors).any():
        error = float(np.nanmedian(errors.force_errors))
        if _mean_of_worst(force_changes, settings) > settings.max_change_ratio * error:
            clauses.append(_clause("forces", "meV/Å", force_changes, error, settings))
    if energy_changes:
        error = float(np.median(errors.energy_errors / errors.sizes))
        allowed = settings.max_change_ratio * error + settings.energy_noise
        if _mean_of_worst(energy_changes, settings) > allowed:
            clauses.append(_clause("energies", "meV/atom", energy_changes, error, settings))
    if not clauses:
        return []
    return [
        f"the model may have lost accuracy on its old data. On {len(held_out)} structures like "
        f"them that it was not retrained on, {', and '.join(clauses)}. To keep the accuracy, pass "
        "those data as training= (--training)"
    ]


def bar_notes(
    first: CalibratedModel,
    latest: CalibratedModel,
    held_out: Sequence[Atoms],
    settings: RecallSettings,
) -> list[str]:
    """Say if the force bars have shrunk on the old kind of data, in a clause after "note that".

    The latest bars are calibrated on the run. Recalled labels carry the first model's errors, which
    that calibration cannot see.
    """
    ratios = []
    for old, new in zip(first.stream(held_out), latest.stream(held_out), strict=True):
        if old.force_uncertainty is not None and new.force_uncertainty is not None:
            is_bounded = np.isfinite(old.force_uncertainty) & (old.force_uncertainty > 0)
            ratios.extend(new.force_uncertainty[is_bounded] / old.force_uncertainty[is_bounded])
    if not ratios or np.median(ratios) >= settings.min_bar_ratio:
        return []
    return [
        f"the force bars on structures like the old data have shrunk to {np.median(ratios):.0%} of "
        "the first model's, so they may cover too few errors there. Calibrate on such structures "
        "before you rely on those bars"
    ]


def _mean_of_worst(changes: Sequence[float], settings: RecallSettings) -> float:
    count = ceil(settings.worst_share * len(changes))
    return float(np.sort(changes)[-count:].mean())


def _clause(
    name: str, unit: str, changes: Sequence[float], error: float, settings: RecallSettings
) -> str:
    """Describe the ``changes`` beside the first model's ``error``. Both are in eV, not meV."""
    return (
        f"its {name} have changed by {1e3 * np.mean(changes):.1f} {unit} on average and by "
        f"{1e3 * _mean_of_worst(changes, settings):.1f} in the worst {settings.worst_share:.0%} "
        f"(the first model's median error was {1e3 * error:.1f})"
    )
