"""The `Summary` that learning during MD returns, and the sentence that reports its final check.

Both policies use it: the one that learns a model, and the one that finishes a trajectory.
"""

from __future__ import annotations

from typing import Any

from ase_uq.learning.md.energy_zero import reference_name, reference_notes, zero_changes
from ase_uq.learning.md.rounds import Rounds
from ase_uq.learning.storage.records import Check
from ase_uq.learning.summary import Summary
from ase_uq.learning.work import Work

LAST_STEP = "MD reached its last step"
"""The reason that a summary gives for a run that came to its end."""
CHECK_FIELDS = ("energy_mae", "force_mae", "force_error", "energy_coverage", "force_coverage")
"""The errors and coverages that the summary copies from the final `Check`."""


def md_summary(
    work: Work, rounds: Rounds, reached: str | None, check: Check | None, **fields: Any
) -> Summary:
    """Return the summary of a run. ``reached`` names its proper end, or is None if it fell short.

    ``fields`` are those of the `Summary` that depend on the policy.
    """
    reason = reached or rounds.stall or "the label budget is spent"
    has_failed = check is not None and (check.missed or check.broke_off)
    if check and check.missed:
        reason += ", but the model misses the tolerance"
    elif check and check.broke_off:
        reason += ", but fresh runs of the model broke down, so the bars hold only until then"
    records = rounds.records
    # These are the steps at which the model took on the energy zero of the reference.
    changes = zero_changes(records)
    return work.summary(
        reason,
        finished=reached is not None and not has_failed,
        retrainings=sum(bool(record.plan.reasons and record.plan.jobs) for record in records),
        audit_coverage=records[-1].audit_coverage if records else None,
        check=check,
        reference=reference_name(work.run),
        zero_changes=changes,
        notes=reference_notes(work.run, changes, len(fields.get("walkers", ()))),
        **{name: getattr(check, name, None) for name in CHECK_FIELDS},
        **fields,
    )


def describe_check(check: Check, frames: str) -> str:
    """Return the errors and the coverage that a check measured, as text for the user.

    ``frames`` names the structures that were checked, such as "audited frames".
    """
    text = f"On {len(check.jobs)} {frames}, the MAE is {1e3 * check.energy_mae:.3g} meV"
    covered = f"{check.energy_coverage:.0%} of the energies"
    if check.force_mae is not None:
        text += f" and {1e3 * check.force_mae:.3g} meV/Å, and the largest force error is "
        text += f"{check.force_error:.2g} eV/Å"
        if check.tolerance:
            over = "OVER the " if check.missed else ""
            text += f" ({over}tolerance {check.tolerance:g})"
        covered += f" and {check.force_coverage:.0%} of the forces"
    return f"{text}. The bars covered {covered} there"
