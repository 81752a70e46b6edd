"""`Summary`: the result that a task of active learning returns, in figures and in words.

A label is one result of the oracle, which is the reference calculator. The "bars" are the model's
error bars, and the final check compares them with labels of random frames.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ase import Atoms

from ase_uq.learning.storage.records import Check


@dataclass(frozen=True)
class Summary:
    """Where a run stands. After MD, the errors are those that its final check measured."""

    reason: str
    """Why it ended, in words."""
    finished: bool
    """False if MD did not reach its last step, or the model failed the final check."""
    rounds: int
    """The finished rounds in the run folder."""
    labels: int
    """The labels in the run folder."""
    failed: int
    """The reference calculations that failed."""
    held_back: int = 0
    """The labels that are not used, because they look wrong."""
    steps: int = 0
    """The MD steps, summed over all walkers (the trajectories that run side by side)."""
    retrainings: int = 0
    """The rounds of MD in which the guard objected and the model learned."""
    audit_coverage: float | None = None
    """The share of the audited bars that held."""
    walkers: list[Atoms] = field(default_factory=list, repr=False)
    """The last trusted state of each walker."""
    energy_mae: float | None = None
    """The mean absolute error of the energies, in eV."""
    force_mae: float | None = None
    """The mean absolute error of the force components, in eV/Å."""
    force_error: float | None = None
    """The largest force error of any atom, in eV/Å."""
    energy_coverage: float | None = None
    """The share of the check's energies that the bars covered, before they were calibrated on
    it."""
    force_coverage: float | None = None
    """The same share for the atoms' forces."""
    promise: bool = False
    """Whether the bars were calibrated on a complete random sample of the run's frames, so that
    their coverage is guaranteed for those frames."""
    check: Check | None = field(default=None, repr=False)
    """All that the final check measured."""
    remark: str = ""
    """What the final check showed, or why there was none, and then the ``notes``."""
    notes: list[str] = field(default_factory=list)
    """What a reader of the latest model's energies and bars should know."""
    reference: str | None = None
    """After MD: the name of the reference that the latest model's errors are measured against."""
    zero_changes: list[dict[str, Any]] = field(default_factory=list)
    """Where the model took the oracle's energy zero: the ``walker``, the last ``step`` on the old
    zero, and the jump of the ``energy`` in eV."""

    def __str__(self) -> str:
        text = f"{self.reason}: {self.labels} labels in {self.rounds} rounds"
        if self.failed:
            text += f", {self.failed} failed jobs"
        if self.held_back:
            text += f", {self.held_back} labels held back"
        if self.steps:
            text += f", {self.steps} steps"
        if len(self.walkers) > 1:
            text += f" in all for {len(self.walkers)} walkers"
        if self.audit_coverage is not None:
            text += f"; {self.audit_coverage:.1%} of the audited bars held"
        return f"{text}. {self.remark}" if self.remark else text
