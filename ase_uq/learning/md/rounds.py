"""The rounds of learning during MD, whichever engine moves the atoms."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from typing import Any, Protocol

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import as_example
from ase_uq.errors import AseUqError
from ase_uq.learning.measuring import largest_force_error, true_shares
from ase_uq.learning.places import (
    cells_at_worst,
    has_moved_on,
    heat_ahead,
    is_too_large,
    random_cell,
    shaken,
    squeezed,
    strain_ahead,
)
from ase_uq.learning.run import Run
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import Check, MDPlan, MDRecord, Walker
from ase_uq.structures.cutting.cutter import CORE
from ase_uq.structures.identity import shape_key, structure_keys

ADAPTATION_RATE = 0.02
"""γ of adaptive conformal inference (Gibbs and Candès, arXiv:2106.00170)."""
MAX_FAILURES_IN_A_ROW = 5
NEIGHBORS = 3
"""Labels from stops are far apart. Averaged over ten neighbours, a frame would stay novel after
its label was learned, and more would be bought right beside it."""
PATIENCE = 30
"""A run does not get on if so many labels have not won it as many steps."""
AHEAD, FIRST_AHEAD, DRAWS = (0.0, 1.0), (0.5, 0.0), (0.0, 0.8)
"""At a stop of a large structure: how far ahead of the run its other places are taken, more of
them at the first stop, and the random ones that renew the calibration."""


@dataclass
class Batch:
    """What is to be labelled in one round. A large structure gives a cell from a random place."""

    room: int
    taken: set[int]
    max_atoms: int | None
    rng: np.random.Generator
    chosen: list[tuple[Atoms, str]] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """Why the guard stopped each walker that it did."""

    @property
    def full(self) -> bool:
        return len(self.chosen) >= self.room

    def add(self, atoms: Atoms, role: str, kind: str) -> None:
        if self.full:
            return
        atoms = random_cell(atoms, self.max_atoms, self.rng)
        if CORE in atoms.info and shape_key(atoms) in (shape_key(own) for own, _ in self.chosen):
            atoms = shaken(atoms, self.rng)  # all places of a perfect crystal are the same
        if not self.holds(atoms):
            self.keys.append(int(structure_keys([atoms])[0]))
            self.taken.add(self.keys[-1])
            self.chosen.append((atoms, role))
            self.kinds.append(kind)

    def holds(self, atoms: Atoms) -> bool:
        """Tell whether this frame is to be labelled, or has had its turn."""
        return int(structure_keys([atoms])[0]) in self.taken

    def count(self, role: str) -> int:
        return sum(own == role for _, own in self.chosen)


class Planner(Protocol):
    """What the learner's loop needs of one kind of MD."""

    def begin_round(self) -> MDPlan | None:
        """Commit the next plan, or return None at the end."""

    def finish_round(self, plan: MDPlan) -> None:
        """Close a round whose jobs are done."""


class Rounds:
    """Chooses the labels at a stop, and learns from them."""

    def __init__(self, run: Run) -> None:
        self.run, self._earlier = run, len(run.folder.records)

    @property
    def records(self) -> list[MDRecord]:
        return [record for record in self.run.folder.records if isinstance(record, MDRecord)]

    @property
    def latest(self) -> list[MDRecord]:
        """The rounds since this object was made."""
        return [record for record in self.records if record.plan.round > self._earlier]

    @property
    def spent(self) -> int:
        """The jobs so far."""
        return sum(len(record.plan.roles) for record in self.records)

    @property
    def kinds(self) -> list[str]:
        """Why each of them was chosen."""
        return [kind for record in self.records for kind in record.plan.kinds]

    @property
    def alpha(self) -> float:
        """The α that audits have moved the target to."""
        return self.records[-1].alpha if self.records else self.run.settings["alpha"]

    @property
    def stall(self) -> str | None:
        """Why more labels would not help, if the `latest` rounds show that."""
        labels, plans = 0, [record.plan for record in self.latest]
        for before, plan in reversed(list(pairwise(plans))):
            labels += sum(kind != "step" for kind in plan.kinds) * bool(plan.reasons)
            if (steps := abs(plans[-1].step - before.step)) >= max(labels, PATIENCE):
                return None
            if labels >= PATIENCE:
                cause = next(own.reasons[0] for own in reversed(plans) if own.reasons)
                return (
                    f"it does not get on: the last {labels} labels won {steps} steps. The guard "
                    f"still finds that {cause.partition('. ')[0]}. Give it a wider limit, or train "
                    "for more steps"
                )
        return None

    def new_batch(self, room: int) -> Batch:
        run = self.run
        taken = {key for plan in run.folder.plans for key in plan.keys}
        rng = np.random.default_rng([run.settings["seed"], 2**30, len(run.folder.records)])
        return Batch(room, taken.union(run.initial_keys.tolist()), run.max_atoms, rng)

    def add_stop(
        self,
        batch: Batch,
        calculator: UncertainCalculator,
        offender: Atoms,
        trusted: Sequence[Atoms] = (),
    ) -> None:
        """Add a structure that the guard objects to, or its worst places.

        The next model needs bars, so draws follow: from random places of a large structure, and
        else from the ``trusted`` frames.
        """
        if not is_too_large(offender, batch.max_atoms):
            batch.add(offender, TRAINING, "stop")
        elif not batch.full:
            self._add_places(batch, calculator, offender)
        self.add_lacking(batch, offender, trusted)

    def add_lacking(self, batch: Batch, atoms: Atoms, trusted: Sequence[Atoms] = ()) -> None:
        """Add the draws without which the next model would have no bars."""
        large = is_too_large(atoms, batch.max_atoms)
        for frame in trusted[: self._lacking(batch, large) * (not large)]:
            batch.add(frame, CALIBRATION, "draw")
        for _ in range(self._lacking(batch, large)):
            batch.add(atoms if large else shaken(atoms, batch.rng), CALIBRATION, "draw")

    def add_around(self, batch: Batch, atoms: Atoms) -> None:
        """Add shaken copies, where a structure's own label did not satisfy the guard."""
        for role, kind in ((TRAINING, "scout"), (CALIBRATION, "draw")):
            batch.add(shaken(atoms, batch.rng), role, kind)

    def commit(
        self, batch: Batch, walkers: Sequence[Walker], states: Sequence[Atoms], **fields: Any
    ) -> MDPlan:
        """Begin a round with these jobs. ``fields`` are further ones of the plan."""
        plan = MDPlan(
            task="md",
            keys=batch.keys,
            kinds=batch.kinds,
            reasons=batch.reasons,
            walkers=walkers,
            step=sum(walker.step for walker in walkers),
            own_file=fields.pop("own_file", None),
            **fields,
        )
        return self.run.folder.begin(plan, batch.chosen, states)

    def finish(
        self,
        plan: MDPlan,
        effort: str = "brief",
        retire: Collection[int] | None = None,
        guard_factor: float = 1.0,
        harmless: bool | None = None,
        check: Check | None = None,
    ) -> None:
        """Learn from the audits and the other labels of a round. See `Run.learn` and `MDRecord`."""
        run, labels, alpha = self.run, self.run.folder.labels, self.alpha
        covered, stops = [], []
        for job, kind in zip(run.folder.jobs(plan), plan.kinds, strict=True):
            if kind == "stop" and job.number in labels:
                stops.append(labels[job.number].atoms)
            if kind == "audit" and job.number in labels:
                covered.append(_coverage(job.atoms, labels[job.number].atoms, run.settings))
                alpha += ADAPTATION_RATE * (run.settings["alpha"] - (1 - covered[-1]))
        audits = [share for record in self.records for share in record.audits] + covered
        errors = [largest_force_error(run.model, atoms) for atoms in stops]
        shares = true_shares(run.model, stops)
        retire = self._due_to_retire(plan) if retire is None else retire
        learned = run.learn(plan, retire, NEIGHBORS, effort, guard_factor)
        record = MDRecord(
            **vars(learned),
            audits=covered,
            audit_coverage=float(np.mean(audits)) if audits else None,
            alpha=alpha,
            true_shares=shares,
            stop_errors=[error for error in errors if error is not None],
            harmless=harmless,
            check=check,
        )
        run.close(record)
        asked = [record for record in self.records if record.plan.roles][-MAX_FAILURES_IN_A_ROW:]
        all_failed = not any(record.labelled for record in asked)
        if plan.roles and len(asked) == MAX_FAILURES_IN_A_ROW and all_failed:
            raise AseUqError(
                f"the last {MAX_FAILURES_IN_A_ROW} rounds got no label, most recently because "
                f"{run.folder.failures[plan.first_job]}. Run this again to try further"
            )

    def _add_places(self, batch: Batch, calculator: UncertainCalculator, offender: Atoms) -> None:
        """Add the worst place as it is. Other cells go ahead of the run, so that it stops less."""
        first, *others = cells_at_worst(calculator, offender, batch.max_atoms)
        heat, strain = heat_ahead(calculator, offender), strain_ahead(calculator, offender)
        lacking = self._lacking(batch, large=True)
        spare = batch.room - len(batch.chosen) - lacking
        batch.add(first, TRAINING, "stop")
        shares = [*AHEAD, *FIRST_AHEAD * bool(lacking)][: max(spare - 1, 0)]
        for share, cell in zip(shares, cycle([*others, first]), strict=False):
            ahead = squeezed(shaken(cell, batch.rng, heat, share * strain), batch.rng)
            batch.add(ahead, TRAINING, "scout")
        renewed = len(DRAWS) * has_moved_on(calculator, offender)
        for share in islice(cycle(DRAWS), max(renewed, lacking)):
            cell = random_cell(offender, batch.max_atoms, batch.rng)
            batch.add(shaken(cell, batch.rng, share * heat, share * strain), CALIBRATION, "draw")

    def _lacking(self, batch: Batch, large: bool) -> int:
        """A large structure's bars are calibrated on its own cells, and not on the first set."""
        kept = [job for job in self.run.calibration_by_job() if job > 0 or not large]
        return max(self.run.needed - len(kept) - batch.count(CALIBRATION), 0)

    def _due_to_retire(self, plan: MDPlan) -> list[int]:
        """The model and its territory move on, so two new draws retire the oldest structure.

        Cut cells are dear and hold many atoms, so only the fewest that give bars are kept.
        """
        run = self.run
        frames = run.calibration_by_job()
        if any(CORE in atoms.info for atoms in frames.values()):
            return list(frames)[: -run.needed]
        bought = self.kinds + plan.kinds
        due = (bought.count("draw") + bought.count("audit")) // 2 - len(run.retired)
        return list(frames)[: max(0, min(due, len(frames) - 2 * run.needed))]


def _coverage(predicted: Atoms, labelled: Atoms, settings: Mapping[str, Any]) -> float:
    """Return the share of an audit's force bars that held, or else whether the energy's did."""
    truth, bars = as_example(labelled), predicted.info
    if truth.forces is None or "audit_force_uncertainty" not in bars:
        return float(
            abs(predicted.calc.results["energy"] - truth.energy) <= bars["audit_uncertainty"]
        )
    errors = np.linalg.norm(predicted.calc.results["forces"] - truth.forces, axis=1)
    held = (errors <= bars["audit_force_uncertainty"])[bars["audit_force_uncertainty"] >= 0]
    return float(held.all() if settings["force_coverage"] == "structure" else held.mean())
