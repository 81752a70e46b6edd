"""`Summary`: where a learning run stands, in figures and in words."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from ase import Atoms

from ase_uq.learning.md.campaign import Campaign
from ase_uq.learning.md.rounds import Rounds


@dataclass(frozen=True)
class Summary:
    """Where a run stands. The errors are those measured on fresh runs of the final model."""

    reason: str
    """Why it ended, in words."""
    finished: bool
    """False if MD ran out of labels before its last step, or fresh runs of the model failed."""
    rounds: int
    labels: int
    failed: int
    steps: int = 0
    """MD steps, over all walkers."""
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
    """These two are the shares that the bars covered before they were calibrated on those runs."""
    remark: str = ""
    """What the fresh runs showed, or why there were none."""

    def __str__(self) -> str:
        text = f"{self.reason}: {self.labels} labels in {self.rounds} rounds"
        text += f", {self.failed} failed jobs" * bool(self.failed)
        text += f", {self.steps} steps" * bool(self.steps)
        text += f" in all for {len(self.walkers)} walkers" * (len(self.walkers) > 1)
        if self.audit_coverage is not None:
            text += f"; {self.audit_coverage:.1%} of the audited bars held"
        return text + f". {self.remark}" * bool(self.remark)


def why_unfinished(rounds: Rounds) -> str:
    return rounds.stall or "the label budget is spent"


def of_md(campaign: Campaign) -> dict[str, Any]:
    """Return the fields of a `Summary` that are particular to MD."""
    md, check = campaign.md, campaign.check
    (walkers, states), last = md.walkers(), md.rounds.records[-1]
    reason = "MD reached its last step" if md.finished else why_unfinished(md.rounds)
    if all(walker.done for walker in walkers):
        reason = "the optimiser converged on the model"
    if check and check.missed:
        reason += ", but the model misses the tolerance"
    elif check and check.broke_off:
        reason += ", but fresh runs of the model broke down, so the bars hold only until then"
    measured = vars(check) if check else {}
    found = {
        entry.name: measured[entry.name] for entry in fields(Summary) if entry.name in measured
    }
    failed = check and (check.missed or check.broke_off)
    found |= {"reason": reason, "finished": md.finished and not failed}
    found |= {"steps": last.plan.step, "audit_coverage": last.audit_coverage, "walkers": states}
    return found | {"remark": _remark(campaign, last.plan.objections or 0)}


def _remark(campaign: Campaign, objections: int) -> str:
    if campaign.optimising:
        return "That is at ASE's default fmax; relax takes yours, and has the reference confirm it"
    if not campaign.md.finished and campaign.md.rounds.stall:
        return ""
    if not (check := campaign.check):
        cause = "The budget did not allow a test on fresh runs"
        if campaign.reserve and not campaign.md.run.model.calibrated:
            cause = "The run was too short for a test on fresh runs"
        return f"{cause}, so the error is not measured"
    text = f"On {len(check.jobs)} frames of fresh runs, the MAE is "
    text += f"{1e3 * check.energy_mae:.3g} meV"
    covered = f"{check.energy_coverage:.0%} of the energies"
    if check.force_mae is not None:
        text += f" and {1e3 * check.force_mae:.3g} meV/Å, and the largest force error is "
        text += f"{check.force_error:.2g} eV/Å"
        text += f" (tolerance {check.tolerance:g})" if check.tolerance else ""
        covered += f" and {check.force_coverage:.0%} of the forces"
    text += f". The bars covered {covered} there, and are now calibrated on those frames"
    times = "once" if objections == 1 else f"{objections} times"
    return text + f". The guard objected {times} in those runs" * bool(objections)
