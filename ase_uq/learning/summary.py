"""`Summary`: where a learning run stands, in figures and in words."""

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
    labels: int
    failed: int
    held_back: int = 0
    """These three count the folder's labels, its failed jobs, and its labels that are in doubt."""
    steps: int = 0
    """MD steps, over all walkers."""
    retrainings: int = 0
    """The rounds of MD in which the guard objected and the model learned."""
    audit_coverage: float | None = None
    """The share of the audited bars that held."""
    walkers: list[Atoms] = field(default_factory=list, repr=False)
    """The last trusted state of each."""
    energy_mae: float | None = None
    """eV."""
    force_mae: float | None = None
    """eV/Å."""
    force_error: float | None = None
    """The largest of any atom, in eV/Å."""
    energy_coverage: float | None = None
    force_coverage: float | None = None
    """These two are the shares that the bars covered before they were calibrated on the check."""
    promise: bool = False
    """Whether the latest model's bars are a promise for the frames of the run."""
    check: Check | None = field(default=None, repr=False)
    """All that the final check measured."""
    remark: str = ""
    """What the final check showed, or why there was none, and then the ``notes``."""
    notes: list[str] = field(default_factory=list)
    """What a reader of the latest model's energies and bars should know."""
    reference: str | None = None
    """After MD: what the latest model's bars bound the gap to."""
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
