"""Where learning has moved a run onto the oracle's energy zero, and what its bars now speak of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.learning.run import Run
from ase_uq.learning.storage.records import MDRecord

LEAST_JUMP = 1e-3
"""eV for each atom. Any retraining may change an energy by this much."""


def energy_jumps(
    before: UncertainCalculator, after: UncertainCalculator, states: Sequence[Atoms]
) -> list[float] | None:
    """Return by how many eV the energy of each structure changes, or None if none is notable."""
    jumps = [
        after.get_potential_energy(atoms) - before.get_potential_energy(atoms) for atoms in states
    ]
    pairs = zip(jumps, states, strict=True)
    return jumps if any(abs(jump) > LEAST_JUMP * len(atoms) for jump, atoms in pairs) else None


def zero_changes(records: Sequence[MDRecord]) -> list[dict[str, Any]]:
    """Return each ``walker``, ``step`` and ``energy`` in eV of a change of the zero."""
    return [
        {"walker": index, "step": record.plan.walkers[index].step, "energy": jump}
        for record in records
        for index, jump in enumerate(record.energy_jumps or ())
    ]


def reference_of(run: Run) -> str:
    """Return what the latest model's bars bound the gap to."""
    model = run.model
    if model.calibrated and model.calibration.shipped_for:
        return model.calibration.shipped_for
    if model.calibrated and model.calibration.teacher:
        return model.calibration.teacher
    level = model.potential.level_of_theory
    stated = f" ({'/'.join(level.values())})" if level else ""
    has_learned = any(record.labelled for record in run.folder.records)
    return ("the oracle" if has_learned else "the model's own data") + stated


def notes_on(run: Run, changes: Sequence[dict[str, Any]], walkers: int) -> list[str]:
    """Say what has changed of the reference, in clauses that follow "note that"."""
    notes = []
    if changes:
        places = [
            f"{change['energy']:+.4g} eV after step {change['step']}"
            + (f" of walker {change['walker']}" if walkers > 1 else "")
            for change in changes
        ]
        jumps = ", and by ".join(places)
        notes.append(f"the energy zero changed to the oracle's, so the energy jumps by {jumps}")
    first = run.first
    reference = reference_of(run)
    if first.calibrated and first.calibration.shipped_for not in (None, reference):
        notes.append(f"the bars now bound the gap to {reference}")
    return notes + run.forgotten
