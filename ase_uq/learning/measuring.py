"""A model's true errors on labels that it has not seen, beside what it expected."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import as_example, with_results
from ase_uq.guard.tolerance import force_errors
from ase_uq.structures.cutting.cutter import CORE


def true_errors(judges: Sequence[UncertainCalculator], frames: Sequence[Atoms]) -> dict[str, Any]:
    """Return the errors on labelled frames, each by its own model, and the shares that bars cover.

    ``largest`` holds each frame's largest force error. In a cut cell only the core's forces count.
    """
    energies, forces, largest = [], [], []
    for calculator, atoms in zip(judges, frames, strict=True):
        own, truth = next(calculator.predict([atoms])), as_example(atoms)
        energies.append((abs(own.energy - truth.energy), own.uncertainty))
        largest.append(0.0)
        if truth.forces is not None and own.force_uncertainty is not None:
            judged, errors = _judged(calculator, atoms), own.forces - truth.forces
            lengths = np.linalg.norm(errors, axis=1)
            forces.append(np.c_[abs(errors).mean(axis=1), lengths <= own.force_uncertainty][judged])
            largest[-1] = float(lengths[judged].max(initial=0))
    errors, bars = np.transpose(energies)
    found = {"energy_mae": errors.mean(), "energy_coverage": np.mean(errors <= bars)}
    if forces:
        mae, coverage = np.concatenate(forces).mean(axis=0)
        found |= {"force_mae": mae, "force_coverage": coverage, "force_error": max(largest)}
    return {name: float(value) for name, value in found.items()} | {"largest": largest}


def largest_force_error(calculator: UncertainCalculator, atoms: Atoms) -> float | None:
    """Return it in eV/Å, or None if there are no force bars or no force labels."""
    if not calculator.calibrated:
        return None
    return true_errors([calculator], [atoms]).get("force_error")


def true_shares(calculator: UncertainCalculator, frames: Sequence[Atoms]) -> list[float]:
    """Return each labelled frame's largest true force error, over what a guard expected of it."""
    if not frames or not calculator.calibrated or not calculator.quantiles.has_forces:
        return []
    guarded = [
        force_errors(calculator.results_of(atoms).bars)[_judged(calculator, atoms)].max(
            initial=1e-9
        )
        for atoms in frames
    ]
    expected = np.array(guarded) / calculator.calibration.guard_factor
    return (true_errors([calculator] * len(frames), frames)["largest"] / expected).tolist()


def with_its_bars(calculator: UncertainCalculator, atoms: Atoms) -> Atoms:
    """Return a copy with its predictions, and its bars in ``info`` (-1 on atoms not judged)."""
    results = calculator.results_of(atoms)
    bars, frame = results.bars, with_results(atoms, results.values[0])
    frame.info["audit_uncertainty"] = bars.uncertainty.item()
    if bars.has_forces:
        judged = _judged(calculator, atoms)
        frame.info["audit_force_uncertainty"] = np.where(judged, bars.force_uncertainty, -1)
    return frame


def _judged(calculator: UncertainCalculator, atoms: Atoms) -> np.ndarray:
    in_the_core = np.arange(len(atoms)) < atoms.info.get(CORE, len(atoms))
    return calculator.potential.judged_atoms(atoms) & in_the_core
