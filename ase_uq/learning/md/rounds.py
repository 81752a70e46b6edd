"""The rounds of learning during MD, whichever engine moves the atoms."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, pairwise
from typing import Any, Protocol

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import AseUqError
from ase_uq.learning.checking import Sample
from ase_uq.learning.md.energy_zero import energy_jumps
from ase_uq.learning.measuring import true_errors, true_shares
from ase_uq.learning.places import (
    cells_at_worst,
    has_moved_on,
    heat_ahead,
    is_too_large,
    random_cell,
    strain_ahead,
)
from ase_uq.learning.run import Run
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import Check, MDPlan, MDRecord, Record, Walker
from ase_uq.reference.jobs import Job
from ase_uq.structures.identity import shape_key, structure_keys
from ase_uq.structures.perturb import shaken, squeezed
from ase_uq.uncertainty.groups import GROUPS

ADAPTATION_RATE = 0.02
"""γ of adaptive conformal inference (Gibbs and Candès, arXiv:2106.00170)."""
MAX_FAILURES_IN_A_ROW = 5
NEIGHBORS = 3
"""Labels from stops are far apart. Averaged over ten neighbours, a frame would stay novel after
its label was learned, and more would be bought right beside it."""
PATIENCE = 30
"""A walker does not get on if so many of its own labels have not won it as many steps."""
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
    jobs: list[Job] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """Why the guard stopped each walker that it did."""

    @property
    def full(self) -> bool:
        return len(self.jobs) >= self.room

    def add(self, job: Job, role: str, kind: str) -> None:
        """Take a structure, unless the batch is full or the structure has had its turn."""
        if self.full:
            return
        if not job.is_small_cell:
            job = random_cell(job.atoms, self.max_atoms, self.rng)
        shapes = (shape_key(other.atoms) for other in self.jobs)
        if job.is_small_cell and shape_key(job.atoms) in shapes:
            # All places of a perfect crystal are the same.
            job = replace(job, atoms=shaken(job.atoms, self.rng))
        if not self.holds(job.atoms):
            self.keys.append(int(structure_keys([job.atoms])[0]))
            self.taken.add(self.keys[-1])
            self.jobs.append(replace(job, role=role))
            self.kinds.append(kind)

    def holds(self, atoms: Atoms) -> bool:
        """Tell whether this frame is to be labelled, or has had its turn."""
        return int(structure_keys([atoms])[0]) in self.taken

    def count(self, role: str) -> int:
        """Return how many of its jobs have this role."""
        return sum(job.role == role for job in self.jobs)


class Policy(Protocol):
    """Decides the rounds of MD: `ModelPolicy` if the goal is a model, `TrajectoryPolicy` if a trajectory."""

    def begin_round(self) -> MDPlan | None:
        """Commit the next plan, or return None at the end."""

    def finish_round(self, plan: MDPlan) -> None:
        """Close a round whose jobs are done."""


class Rounds:
    """Chooses the labels at a stop, and learns from them."""

    def __init__(self, run: Run, max_labels: int | None) -> None:
        self.run = run
        self.max_labels = max_labels
        self._earlier = len(run.folder.records)

    @property
    def records(self) -> list[MDRecord]:
        return [record for record in self.run.folder.records if isinstance(record, MDRecord)]

    @property
    def latest(self) -> list[MDRecord]:
        """The rounds since this object was made."""
        return [record for record in self.records if record.plan.round > self._earlier]

    @property
    def room(self) -> int:
        """The jobs that the budget has left."""
        budget = sys.maxsize if self.max_labels is None else self.max_labels
        return max(budget - sum(len(record.plan.jobs) for record in self.records), 0)

    @property
    def kinds(self) -> list[str]:
        """Why each job so far was chosen."""
        return [kind for record in self.records for kind in record.plan.kinds]

    @property
    def alpha(self) -> float:
        """The α that audits have moved the target to."""
        return self.records[-1].alpha if self.records else self.run.settings["alpha"]

    @property
    def stall(self) -> str | None:
        """Why more labels would not help, if the `latest` rounds show that."""
        plans = [record.plan for record in self.latest]
        plans = [plan for plan in plans if plan.stage is None and "zero" not in plan.kinds]
        histories = list(zip(*(plan.walkers for plan in plans), strict=True))
        for index, history in enumerate(histories):
            if (spent := _in_vain(history)) is not None:
                labels, steps = spent
                whose = f" of walker {index}" if len(histories) > 1 else ""
                return (
                    f"it does not get on: the last {labels} labels{whose} won {steps} steps. The "
                    f"guard still finds that {history[-1].reason}. Give it a wider limit, or train "
                    "for more steps"
                )
        return None

    def working_model(self) -> UncertainCalculator:
        """Return a copy of the latest model, at the `alpha` that audits have moved it to."""
        calculator = UncertainCalculator.of(self.run.model.model)
        if calculator.calibrated:
            fewest = min(calculator.model.quantiles(group).count for group in GROUPS)
            widest = max(0.5, self.run.settings["alpha"])
            calculator.set(alpha=float(np.clip(self.alpha, 1 / (fewest + 1), widest)))
        return calculator

    def sample(self, plan: MDPlan) -> Sample:
        """Return the usable labels of a round."""
        labels = self.run.folder.store.usable
        return Sample([labels[number] for number in plan.jobs if number in labels], len(plan.jobs))

    def new_batch(self, room: int) -> Batch:
        run = self.run
        plans = filter(None, (*run.folder.plans, run.folder.open_plan()))
        taken = {key for plan in plans for key in plan.keys}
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
            batch.add(Job(offender), TRAINING, "stop")
        elif not batch.full:
            self._add_places(batch, calculator, offender)
        self.add_lacking(batch, offender, trusted)

    def add_lacking(self, batch: Batch, atoms: Atoms, trusted: Sequence[Atoms] = ()) -> None:
        """Add the draws without which the next model would have no bars."""
        large = is_too_large(atoms, batch.max_atoms)
        for frame in trusted[: self._lacking(batch, large) * (not large)]:
            batch.add(Job(frame), CALIBRATION, "draw")
        for _ in range(self._lacking(batch, large)):
            batch.add(Job(atoms if large else shaken(atoms, batch.rng)), CALIBRATION, "draw")

    def add_around(self, batch: Batch, atoms: Atoms) -> None:
        """Add shaken copies, where a structure's own label did not satisfy the guard."""
        for role, kind in ((TRAINING, "scout"), (CALIBRATION, "draw")):
            batch.add(Job(shaken(atoms, batch.rng)), role, kind)

    def recalled_to_label(self, room: int) -> Batch:
        """Return the recalled structures whose labels must tell the oracle's energy zero."""
        run = self.run
        batch = self.new_batch(room)
        for atoms in run.memory.to_label(run.usable) if run.memory else ():
            if not is_too_large(atoms, batch.max_atoms):
                batch.add(Job(atoms), TRAINING, "zero")
        return batch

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
        return self.run.folder.begin(plan, batch.jobs, states)

    def finish(
        self,
        plan: MDPlan,
        effort: str = "brief",
        retire: Collection[int] | None = None,
        guard_factor: float = 1.0,
        harmless: bool | None = None,
        check: Check | None = None,
        waits: bool = False,
    ) -> None:
        """Learn from the audits and the other labels of a round. See `Run.learn` and `MDRecord`.

        If it ``waits``, the labels are left for the next round to learn.
        """
        run = self.run
        alpha = self.alpha
        covered = []
        audited = self._labels(plan, "audit")
        working_model = self.working_model() if audited else run.model
        for job in audited:
            errors = true_errors(working_model, job)
            covered.append(errors.share_covered(run.settings["force_coverage"]))
            alpha += ADAPTATION_RATE * (run.settings["alpha"] - (1 - covered[-1]))
        audits = [share for record in self.records for share in record.audits] + covered
        stops = self._labels(plan, "stop") if run.model.calibrated else []
        at_stops = [true_errors(run.model, job) for job in stops]
        shares = true_shares(run.model, stops)
        retire = self._due_to_retire(plan) if retire is None else retire
        zero_was_open = run.may_have_another_zero or "zero" in plan.kinds
        learned = Record(plan=plan)
        if not waits:
            learned = run.learn(plan, retire, NEIGHBORS, effort, guard_factor)
        record = MDRecord(
            **vars(learned),
            audits=covered,
            audit_coverage=float(np.mean(audits)) if audits else None,
            alpha=alpha,
            true_shares=shares,
            stop_errors=[errors.largest_force for errors in at_stops if len(errors.forces)],
            harmless=harmless,
            check=check,
            energy_jumps=self._energy_jumps(plan) if zero_was_open else None,
        )
        run.close(record)
        if plan.jobs:
            self._check_labels_arrive(plan)

    def _energy_jumps(self, plan: MDPlan) -> list[float] | None:
        """Return how the round's model changes the walkers' energies, if its zero is new."""
        run = self.run
        keeps_zero = run.lacks_its_data and not (
            run.memory and run.memory.has_another_zero(run.usable)
        )
        if keeps_zero or not (run.folder.round_path(plan.round) / "model.uq").exists():
            return None
        before = run.load(plan.round - 1)
        return energy_jumps(before, run.load(plan.round), run.folder.walkers(plan))

    def _labels(self, plan: MDPlan, kind: str) -> list[Job]:
        """Return the usable labels of a round that were chosen for this reason."""
        labels = self.run.folder.store.usable
        pairs = zip(plan.jobs, plan.kinds, strict=True)
        return [labels[number] for number, why in pairs if why == kind and number in labels]

    def _check_labels_arrive(self, plan: MDPlan) -> None:
        asked = [record for record in self.records if record.plan.jobs][-MAX_FAILURES_IN_A_ROW:]
        if len(asked) == MAX_FAILURES_IN_A_ROW and not any(record.labelled for record in asked):
            store = self.run.folder.store
            cause = (store.failures | store.held_back).get(plan.jobs[0], "it had been learned")
            raise AseUqError(
                f"the last {MAX_FAILURES_IN_A_ROW} rounds got no label, most recently because "
                f"{cause}. Run this again to try further"
            )

    def _add_places(self, batch: Batch, calculator: UncertainCalculator, offender: Atoms) -> None:
        """Add the worst place as it is. Other cells go ahead of the run, so that it stops less."""
        first, *others = cells_at_worst(calculator, offender, batch.max_atoms)
        heat = heat_ahead(calculator, offender)
        strain = strain_ahead(calculator, offender)
        lacking = self._lacking(batch, large=True)
        spare = batch.room - len(batch.jobs) - lacking
        batch.add(first, TRAINING, "stop")
        shares = [*AHEAD, *FIRST_AHEAD * bool(lacking)][: max(spare - 1, 0)]
        for share, cell in zip(shares, cycle([*others, first]), strict=False):
            ahead = squeezed(shaken(cell.atoms, batch.rng, heat, share * strain), batch.rng)
            batch.add(replace(cell, atoms=ahead), TRAINING, "scout")
        strain_tolerance = self.run.folder.section("md").get("strain_tolerance")
        renewed = len(DRAWS) * has_moved_on(calculator, offender, strain_tolerance)
        for share in islice(cycle(DRAWS), max(renewed, lacking)):
            cell = random_cell(offender, batch.max_atoms, batch.rng)
            ahead = shaken(cell.atoms, batch.rng, share * heat, share * strain)
            batch.add(replace(cell, atoms=ahead), CALIBRATION, "draw")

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
        jobs = run.folder.store.jobs
        if any(jobs[number].is_small_cell for number in frames if number > 0):
            return list(frames)[: -run.needed]
        bought = self.kinds + plan.kinds
        due = (bought.count("draw") + bought.count("audit")) // 2 - len(run.retired)
        return list(frames)[: max(0, min(due, len(frames) - 2 * run.needed))]


def _in_vain(history: Sequence[Walker]) -> tuple[int, int] | None:
    """Return the labels and steps of a stopped walker's last rounds, if it is out of patience."""
    last = history[-1]
    labels = 0
    for before, walker in reversed(list(pairwise(history))) if last.reason else ():
        labels += walker.labels
        steps = abs(last.step - before.step)
        if steps >= max(labels, PATIENCE):
            return None
        if labels >= PATIENCE:
            return labels, steps
    return None
