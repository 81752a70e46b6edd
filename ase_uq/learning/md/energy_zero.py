"""Reporting the jump in energy when a model takes on the energy zero of the oracle.

A pretrained model, or one that came without its data, may count energies from another zero than the
reference calculator that labels the run. Retraining then shifts all its energies in the middle of a
trajectory. The summary tells the user where that happened, and what the bars now refer to.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.learning.run import Run
from ase_uq.learning.storage.records import MDRecord

LEAST_REPORTED_ENERGY_JUMP = 1e-3
"""eV per atom. A smaller jump is not reported, since any retraining may cause one."""


def energy_jumps(
    before: UncertainCalculator, after: UncertainCalculator, states: Sequence[Atoms]
) -> list[float] | None:
    """Return by how many eV the energy of each structure changes, or None if none is notable."""
    jumps = [
        after.get_potential_energy(atoms) - before.get_potential_energy(atoms) for atoms in states
    ]
    pairs = zip(jumps, states, strict=True)
    if any(abs(jump) > LEAST_REPORTED_ENERGY_JUMP * len(atoms) for jump, atoms in pairs):
        return jumps
    return None


def zero_changes(records: Sequence[MDRecord]) -> list[dict[str, Any]]:
    """Return a dictionary for each jump: its ``walker``, its ``step`` and its ``energy`` in eV."""
    return [
        {"walker": index, "step": record.plan.walkers[index].step, "energy": jump}
        for record in records
        for index, jump in enumerate(record.energy_jumps or ())
    ]


def reference_name(run: Run) -> str:
    """Return the name of the reference that the latest model's errors are measured against."""
    model = run.model
    # For a calibration that came with the package, ``shipped_for`` names its level of theory.
    if model.calibrated and model.calibration.shipped_for:
        return model.calibration.shipped_for
    # A teacher is a model that gave the labels in place of the reference.
    if model.calibrated and model.calibration.teacher:
        return model.calibration.teacher
    level = model.potential.level_of_theory
    stated = f" ({'/'.join(level.values())})" if level else ""
    has_learned = any(record.labelled for record in run.folder.records)
    return ("the oracle" if has_learned else "the model's own data") + stated


def reference_notes(run: Run, changes: Sequence[dict[str, Any]], walker_count: int) -> list[str]:
    """Describe the `zero_changes` and any new reference, in clauses that follow "note that"."""
    notes = []
    if changes:
        descriptions = []
        for change in changes:
            description = f"{change['energy']:+.4g} eV after step {change['step']}"
            if walker_count > 1:
                description += f" of walker {change['walker']}"
            descriptions.append(description)
        jumps = ", and by ".join(descriptions)
        notes.append(f"the energy zero changed to the oracle's, so the energy jumps by {jumps}")
    first = run.first
    reference = reference_name(run)
    if first.calibrated and first.calibration.shipped_for not in (None, reference):
        notes.append(f"the bars now bound the gap to {reference}")
    # ``forgotten`` has notes on what retraining without the first model's data may have lost.
    return notes + run.forgotten
