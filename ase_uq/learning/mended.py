"""How a run that mends itself ended: in figures, in words and in a picture."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ase_uq.learning.storage.records import Check, MDRecord
from ase_uq.storage.files import json_text, replacing


class FrameBars(NamedTuple):
    """Of one trusted frame. Both are in eV/Å, for its worst atom."""

    step: int
    guard_force_error: float
    """What the guard holds against its tolerance."""
    force_uncertainty: float
    model_id: str


@dataclass(frozen=True, kw_only=True)
class Mended:
    reason: str
    finished: bool
    step: int
    labels: int
    failed: int
    stops: int
    """The rounds in which it learned."""
    check: Check | None
    """The audit: random frames, each judged by the model that made it."""
    cut: bool
    """Whether the audit's labels are of small cells."""
    promise: bool
    """Whether the bars of ``model`` are a promise for the frames of this run."""
    model: Path
    picture: Path

    def __str__(self) -> str:
        text = f"{'Done' if self.finished else 'Not finished'} at step {self.step}: {self.reason}. "
        text += f"It took {self.labels} labels" + f" and {self.failed} failed jobs" * bool(
            self.failed
        )
        text += f", and retrained {'once' if self.stops == 1 else f'{self.stops} times'}."
        files = f"The latest model is {self.model}, and {self.picture} shows the run."
        return "\n".join([text, self._audit(), files])

    def todict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("reason", "step", "labels", "failed")}
        own |= {"stopped": not self.finished, "retrainings": self.stops, "promise": self.promise}
        own |= {"model": str(self.model), "picture": str(self.picture)}
        return own | {"audit": self.check and self.check.todict()}

    def record(
        self, bars: Sequence[FrameBars], records: Sequence[MDRecord], audited: Sequence[int]
    ) -> None:
        """Write the picture, these figures and the bars. ``audited`` are steps."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        with (
            replacing(self.picture.with_name("bars.csv")) as scratch,
            scratch.open("w", newline="", encoding="utf-8") as stream,
        ):
            csv.writer(stream).writerows([FrameBars._fields, *bars])
        with replacing(self.picture.with_name("summary.json")) as scratch:
            scratch.write_text(json_text(self.todict()), encoding="utf-8")
        figure = Figure(figsize=(8, 5.5), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(5, 2))
        if bars:
            steps, expected, widest, _ = zip(*bars, strict=True)
            top.plot(steps, widest, color="0.8", lw=0.8, label="widest force bar of a frame")
            top.plot(steps, expected, lw=1, label="largest error that the guard expects")
        if stops := [(own.plan.step, error) for own in records for error in own.stop_errors]:
            label = "true error at a stop, before learning"
            top.plot(*np.transpose(stops), "x", color="tab:orange", label=label)
        if self.check and self.check.force_error is not None:
            top.plot(audited, self.check.largest, "o", color="black", label="true error, audited")
        if self.check and self.check.tolerance:
            top.axhline(self.check.tolerance, color="tab:red", ls="--", lw=1, label="tolerance")
        top.set(ylabel="force, worst atom (eV/Å)", yscale="log")
        if top.get_legend_handles_labels()[0]:
            figure.legend(loc="outside upper left", frameon=False, ncols=2)
        spent = sorted((own.plan.step, own.labels or 0) for own in records)
        bottom.step(*np.transpose([(0, 0), *spent, (self.step, self.labels)]), where="post")
        bottom.set(xlabel="step", ylabel="labels bought", ylim=(0, None))
        bottom.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        for panel in (top, bottom):
            panel.spines[["top", "right"]].set_visible(False)
        with replacing(self.picture) as scratch:
            figure.savefig(scratch, dpi=110)

    def _audit(self) -> str:
        if not (check := self.check):
            return "There were no labels or no frames for an audit, so the error is not measured."
        where = "small cells from random frames" if self.cut else "random frames"
        text = f"An audit of {len(check.jobs)} {where} found "
        if check.force_mae is None:
            text += f"an energy MAE of {1e3 * check.energy_mae:.3g} meV. The bars covered "
            text += f"{check.energy_coverage:.0%} of the energies."
        else:
            text += f"a force MAE of {1e3 * check.force_mae:.3g} meV/Å, and errors up to "
            text += f"{check.force_error:.2g} eV/Å"
            text += ", which is OVER the tolerance" * check.missed
            text += f". The bars covered {check.force_coverage:.0%} of the forces."
        if self.promise:
            return f"{text} The latest model's bars are a promise for the frames of this run."
        causes = ["the cells are not the run's own frames"] * self.cut
        causes += ["the model learned from the run"] * bool(self.stops)
        return (
            f"{text} That is an estimate" + f", since {' and '.join(causes)}" * bool(causes) + "."
        )
