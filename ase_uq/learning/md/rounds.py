"""The rounds of learning during MD: which structures to label at a stop, and learning from them.

In a round, a `Batch` of structures is chosen and committed as a plan, the oracle labels it, and the
model is retrained and calibrated. Nothing here moves atoms, so ASE and LAMMPS share this code.

Each job has a role, training or calibration, and a kind that says why it was chosen:

- "stop": the guard objected to it.
- "scout": it lies beyond a stop, where the run is likely to go next.
- "draw": it is a random one, for calibration.
- "audit": it is a random trusted step, which tests whether the bars held.
- "step": the model had no bars yet, so every step was labelled.
- "zero": its label compares the oracle's energy zero with the model's.
- "check": it is a random frame for the final test.

A walker is one MD trajectory. If a structure is too large for the oracle, small cells are cut from
it, each around one atom, its "place". The "look-ahead" heat and strain take such a cell towards
where the run is heading. ``run.needed`` is the fewest calibration structures that give an error
bar, and α is the share of errors that the bars may miss.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, pairwise
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import AseUqError
from ase_uq.learning.checking import Sample
from ase_uq.learning.md.energy_zero import energy_jumps
from ase_uq.learning.measuring import true_errors, true_shares
from ase_uq.learning.places import (
    LookAheadChoices,
    PlaceChoices,
    cells_at_worst,
    has_left_calibration,
    heat_ahead,
    is_too_large,
    random_cell,
    strain_ahead,
)
from ase_uq.learning.run import Run
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import Check, MDPlan, MDRecord, Record, Walker
from ase_uq.reference.jobs import Job
from ase_uq.structures.identity import shape_key, structure_keys
from ase_uq.structures.perturb import shaken, squeezed
from ase_uq.uncertainty.groups import GROUPS

MAX_FAILURES_IN_A_ROW = 5
"""After this many rounds in which no job gave a label, the run ends with an error."""
BATCH_RANDOM_STREAM = 2**30
"""Joins the seed of a batch's random numbers, to keep them apart from those of any walker."""


@dataclass(frozen=True)
class MDRoundChoices(StoredChoices):
    """How rounds of MD choose and learn labels. Values without a reason were set by hand."""

    adaptation_rate: float = 0.02
    """γ of adaptive conformal inference (Gibbs and Candès, arXiv:2106.00170)."""
    largest_alpha: float = 0.5
    """Audits may raise the working α up to this, or up to the user's α if that is larger."""
    neighbors: int = 3
    """How many of the nearest training points a latent distance is averaged over. Labels from stops
    are far apart. With ten neighbours, a frame would stay novel after its label was learned, and
    more would be labelled right beside it."""
    patience: int = 30
    """A walker is stuck if this many of its labels have not gained it as many steps."""
    slow_patience: int = 9
    """It is slow if the same holds for this many. The run's old calibration structures then retire
    early, since their errors may be what keeps the guard from trusting it."""
    scout_strains: tuple[float, ...] = (0.0, 1.0)
    """At a stop of a large structure, one more training cell is cut for each of these shares of the
    look-ahead strain."""
    first_scout_strains: tuple[float, ...] = (0.5, 0.0)
    """More such cells, which are added while the calibration set is too small, as at first."""
    draw_look_aheads: tuple[float, ...] = (0.0, 0.8)
    """The shares of the look-ahead heat and strain that random calibration cells get in turn."""
    draws_per_retirement: int = 2
    """For this many new calibration structures, the oldest one moves to the training set."""
    calibration_reserve: int = 2
    """Retiring leaves at least this factor times the fewest structures that give a bar."""


@dataclass
class Batch:
    """The structures that are to be labelled in one round."""

    room: int
    """The most jobs that it may hold."""
    taken: set[int]
    """The `structure_keys` of all structures that the run has, or has asked for."""
    max_atoms: int | None
    """The most atoms that the oracle takes. A larger structure gives a cell from a random place."""
    rng: np.random.Generator
    jobs: list[Job] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    """The structure key of each job."""
    kinds: list[str] = field(default_factory=list)
    """Why each job was chosen."""
    reasons: list[str] = field(default_factory=list)
    """Why the guard stopped each walker that it did."""

    @property
    def full(self) -> bool:
        """Whether there is no room for another job."""
        return len(self.jobs) >= self.room

    def add(self, job: Job, role: str, kind: str) -> None:
        """Add a job, unless the batch is full or the run has asked for this structure before."""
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
        """Tell whether this structure is in the batch, or was known to the run before."""
        return int(structure_keys([atoms])[0]) in self.taken

    def count(self, role: str) -> int:
        """Return how many of its jobs have this role."""
        return sum(job.role == role for job in self.jobs)


class Rounds:
    """The MD rounds of one run folder, within a budget of ``max_labels`` jobs."""

    def __init__(self, run: Run, max_labels: int | None) -> None:
        self.run = run
        self.max_labels = max_labels
        self._rounds_before = len(run.folder.records)
        self.choices = run.folder.choices(MDRoundChoices)
        self.place_choices = run.folder.choices(PlaceChoices)
        self._look_ahead = run.folder.choices(LookAheadChoices)

    @property
    def records(self) -> list[MDRecord]:
        """The records of the finished MD rounds."""
        return [record for record in self.run.folder.records if isinstance(record, MDRecord)]

    @property
    def recent_records(self) -> list[MDRecord]:
        """The records of the rounds since the run began, or since it was last resumed."""
        return [record for record in self.records if record.plan.round > self._rounds_before]

    @property
    def room(self) -> int:
        """The number of jobs that the budget has left."""
        budget = sys.maxsize if self.max_labels is None else self.max_labels
        return max(budget - sum(len(record.plan.jobs) for record in self.records), 0)

    @property
    def kinds(self) -> list[str]:
        """Why each job so far was chosen."""
        return [kind for record in self.records for kind in record.plan.kinds]

    @property
    def alpha(self) -> float:
        """The working miscoverage rate α, which audits have moved away from the user's."""
        return self.records[-1].alpha if self.records else self.run.settings["alpha"]

    @property
    def stall(self) -> str | None:
        """Why more labels would not help, if the `recent_records` show a stuck walker."""
        histories = _histories([record.plan for record in self.recent_records])
        for index, history in enumerate(histories):
            spent = _spent_without_progress(history, self.choices.patience)
            if spent is not None:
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
            # Familiar and novel structures may be calibrated as two groups. The smaller one counts.
            fewest = min(calculator.model.quantiles(group).count for group in GROUPS)
            smallest_alpha = 1 / (fewest + 1)  # a smaller one would give infinite bars
            largest_alpha = max(self.choices.largest_alpha, self.run.settings["alpha"])
            calculator.set(alpha=float(np.clip(self.alpha, smallest_alpha, largest_alpha)))
        return calculator

    def sample(self, plan: MDPlan) -> Sample:
        """Return the usable labels of a round."""
        labels = self.run.folder.store.usable
        return Sample([labels[number] for number in plan.jobs if number in labels], len(plan.jobs))

    def new_batch(self, room: int) -> Batch:
        """Return an empty batch for up to ``room`` jobs, with random numbers fixed by the round."""
        run = self.run
        plans = filter(None, (*run.folder.plans, run.folder.open_plan()))
        taken = {key for plan in plans for key in plan.keys}
        rng = np.random.default_rng(
            [run.settings["seed"], BATCH_RANDOM_STREAM, len(run.folder.records)]
        )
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
        self.add_missing_calibration(batch, offender, trusted)

    def add_missing_calibration(
        self, batch: Batch, atoms: Atoms, trusted: Sequence[Atoms] = ()
    ) -> None:
        """Add the calibration structures without which the next model would have no bars.

        They are ``trusted`` frames as far as those go, and then rattled copies or cut cells of
        ``atoms``.
        """
        large = is_too_large(atoms, batch.max_atoms)
        if not large:
            for frame in trusted[: self._missing_calibration_count(batch, large)]:
                batch.add(Job(frame), CALIBRATION, "draw")
        for _ in range(self._missing_calibration_count(batch, large)):
            # The batch cuts a large structure at a new random place each time.
            frame = atoms if large else shaken(atoms, batch.rng)
            batch.add(Job(frame), CALIBRATION, "draw")

    def add_rattled_copies(self, batch: Batch, atoms: Atoms) -> None:
        """Add two rattled copies of a structure whose label did not satisfy the guard."""
        for role, kind in ((TRAINING, "scout"), (CALIBRATION, "draw")):
            batch.add(Job(shaken(atoms, batch.rng)), role, kind)

    def energy_zero_batch(self, room: int) -> Batch:
        """Return a batch whose labels will compare the oracle's energy zero with the model's.

        Its structures are among those that stand in for the data of a model that came without any
        (``run.memory``). The batch is empty for any other model, and once the zero is known.
        """
        run = self.run
        batch = self.new_batch(room)
        candidates = run.memory.to_label(run.usable) if run.memory else []
        for atoms in candidates:
            if not is_too_large(atoms, batch.max_atoms):
                batch.add(Job(atoms), TRAINING, "zero")
        return batch

    def commit(
        self, batch: Batch, walkers: Sequence[Walker], states: Sequence[Atoms], **fields: Any
    ) -> MDPlan:
        """Begin a round with these jobs, and with the walkers and their atoms as they now stand.

        ``fields`` are further fields of the `MDPlan`.
        """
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
        postpones: bool = False,
    ) -> None:
        """Measure the old model's errors on a round's labels, retrain, and write the record.

        ``effort``, ``retire`` and ``guard_factor`` go to `Run.learn`, and ``harmless`` and
        ``check`` to the `MDRecord`. With ``postpones``, the labels are left for the next round to
        learn.
        """
        run = self.run
        covered, alpha = self._score_audits(plan)
        audits = [share for record in self.records for share in record.audits] + covered
        stops = self._labels_of_kind(plan, "stop") if run.model.calibrated else []
        at_stops = [true_errors(run.model, job) for job in stops]
        shares = true_shares(run.model, stops)
        retire = self._due_to_retire(plan) if retire is None else retire
        zero_was_open = run.may_have_another_zero or "zero" in plan.kinds
        learned = Record(plan=plan)
        if not postpones:
            learned = run.learn(plan, retire, self.choices.neighbors, effort, guard_factor)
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

    def _score_audits(self, plan: MDPlan) -> tuple[list[float], float]:
        """Return the share of bars that held at each audit, and the working α after them.

        Each audit makes one update of adaptive conformal inference: α += γ (target - missed).
        """
        settings = self.run.settings
        alpha = self.alpha
        covered = []
        audited = self._labels_of_kind(plan, "audit")
        model = self.working_model() if audited else self.run.model
        for job in audited:
            share = true_errors(model, job).share_covered(settings["force_coverage"])
            covered.append(share)
            alpha += self.choices.adaptation_rate * (settings["alpha"] - (1 - share))
        return covered, alpha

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

    def _labels_of_kind(self, plan: MDPlan, kind: str) -> list[Job]:
        """Return the usable labels of a round that were chosen for this reason."""
        labels = self.run.folder.store.usable
        pairs = zip(plan.jobs, plan.kinds, strict=True)
        return [labels[number] for number, why in pairs if why == kind and number in labels]

    def _check_labels_arrive(self, plan: MDPlan) -> None:
        """Raise an error if the last few rounds with jobs have all failed to give a label."""
        asked = [record for record in self.records if record.plan.jobs][-MAX_FAILURES_IN_A_ROW:]
        if len(asked) == MAX_FAILURES_IN_A_ROW and not any(record.labelled for record in asked):
            store = self.run.folder.store
            cause = (store.failures | store.held_back).get(plan.jobs[0], "it had been learned")
            raise AseUqError(
                f"the last {MAX_FAILURES_IN_A_ROW} rounds got no label, most recently because "
                f"{cause}. Run this again to try further"
            )

    def _add_places(self, batch: Batch, calculator: UncertainCalculator, offender: Atoms) -> None:
        """Add small cells from a large structure that the guard objects to.

        The cell around the worst atom is added as it is. Further cells are heated and strained
        ahead of the run, so that it will stop less often.
        """
        worst, *others = cells_at_worst(
            calculator, offender, batch.max_atoms, choices=self.place_choices
        )
        heat = heat_ahead(calculator, offender, self._look_ahead)
        strain = strain_ahead(calculator, offender, self._look_ahead)
        missing = self._missing_calibration_count(batch, large=True)
        spare = batch.room - len(batch.jobs) - missing
        batch.add(worst, TRAINING, "stop")

        shares = list(self.choices.scout_strains)
        if missing:
            shares += self.choices.first_scout_strains
        shares = shares[: max(spare - 1, 0)]
        for share, cell in zip(shares, cycle([*others, worst]), strict=False):
            # The cell is rattled and strained, and then its closest contacts are shortened.
            ahead = squeezed(shaken(cell.atoms, batch.rng, heat, share * strain), batch.rng)
            batch.add(replace(cell, atoms=ahead), TRAINING, "scout")

        draws = missing
        strain_tolerance = self.run.folder.section("md").get("strain_tolerance")
        if has_left_calibration(calculator, offender, strain_tolerance, self._look_ahead):
            draws = max(len(self.choices.draw_look_aheads), missing)
        for share in islice(cycle(self.choices.draw_look_aheads), draws):
            cell = random_cell(offender, batch.max_atoms, batch.rng)
            ahead = shaken(cell.atoms, batch.rng, share * heat, share * strain)
            batch.add(replace(cell, atoms=ahead), CALIBRATION, "draw")

    def _missing_calibration_count(self, batch: Batch, large: bool) -> int:
        """Return how many more calibration structures the next model needs in order to have bars.

        For a large structure only the run's cells count, and not the initial set, whose numbers are
        negative.
        """
        kept = [job for job in self.run.calibration_by_job() if job > 0 or not large]
        return max(self.run.needed - len(kept) - batch.count(CALIBRATION), 0)

    def _due_to_retire(self, plan: MDPlan) -> list[int]:
        """Return the oldest calibration jobs, which are now to move to the training set.

        Old structures go out of date as the model and the run move on. Cut cells are expensive and
        hold many atoms, so of them only the fewest that give bars are kept.
        """
        run = self.run
        frames = run.calibration_by_job()
        jobs = run.folder.store.jobs
        if any(jobs[number].is_small_cell for number in frames if number > 0):
            return list(frames)[: -run.needed]
        histories = _histories([*(record.plan for record in self.recent_records), plan])
        if any(_spent_without_progress(one, self.choices.slow_patience) for one in histories):
            return [number for number in list(frames)[: -run.needed] if number > 0]
        bought = self.kinds + plan.kinds
        draws = bought.count("draw") + bought.count("audit")
        due = draws // self.choices.draws_per_retirement - len(run.retired)
        surplus = len(frames) - self.choices.calibration_reserve * run.needed
        return list(frames)[: max(0, min(due, surplus))]


def _histories(plans: Sequence[MDPlan]) -> list[Sequence[Walker]]:
    """Return each walker's states after those of these rounds that were meant to move it on."""
    moving = [plan for plan in plans if plan.stage is None and "zero" not in plan.kinds]
    return list(zip(*(plan.walkers for plan in moving), strict=True))


def _spent_without_progress(history: Sequence[Walker], patience: int) -> tuple[int, int] | None:
    """Return the labels and the steps of a walker's last rounds if it is stuck, and else None.

    ``history`` has the walker's state after each round.
    """
    last = history[-1]
    if not last.reason:
        return None
    labels = 0
    for before, walker in reversed(list(pairwise(history))):
        labels += walker.labels
        steps = abs(last.step - before.step)
        if steps >= max(labels, patience):
            return None
        if labels >= patience:
            return labels, steps
    return None
