"""A model of the reference for the states that a free energy compares, and labels that correct it.

The states are the windows of `free_energy_profile`, or the two phases of `melting_point`. The
rounds are those of any active learning in a run folder, and each has one of these stages:

- "training": the latest model explores the states, and its most unusual frames are labelled.
- "held out": random frames of the states calibrate the bars, on which the guard rests.
- "repair": the guard has stopped the run that was to give the result, and the model learns there.
- "correction": random frames of that run are labelled. They never train the model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import as_example
from ase_uq.errors import AseUqError, InputError
from ase_uq.learning.places import atom_distances, cells_at_worst
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING, RunFolder
from ase_uq.learning.storage.questions import default_folder
from ase_uq.learning.storage.records import Record, StatePlan
from ase_uq.learning.work import Callback, Start, Work
from ase_uq.observables.energy_gaps import GAPS
from ase_uq.reference.jobs import Job
from ase_uq.reference.labelling import Labelling
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import PathLike
from ase_uq.structures.identity import structure_keys
from ase_uq.workflows.numbers.stages import Stopped

Result = TypeVar("Result")
Draw = Callable[[int, int, np.random.Generator], list[Atoms]]
"""Returns so many random frames of a run, of which so many were drawn before."""
CORRECTION = "correction"
"""The stage and the role of the labels that correct a result."""
RANDOM_STREAM = 2**28
"""Joins the seed of a round's random numbers, to keep them apart from those of other tasks."""
FEWEST_LABELS = 50
"""A smaller budget cannot train a model, calibrate it and correct its result."""


@dataclass(frozen=True)
class StateLearningChoices(StoredChoices):
    """How the labels are spent. The shares are of the usual budget. All were set by hand."""

    training_batches: int = 4
    """The first batch is made by the user's model, and each later one by the latest model."""
    training_share: float = 0.44
    """All of those batches together take this share."""
    rattled_share: float = 0.3
    """This share of the first batch is rattled, since the user's model may be far off."""
    candidates: int = 12
    """A training frame is the most unusual of this many random frames of its state."""
    spare_held_out: int = 3
    """This many more frames are held out than the fewest that give a bar, as jobs may fail."""
    repair_labels: int = 8
    """The labels of one repair. Up to half of them are of frames that the guard objected to."""
    most_repairs: int = 12
    """A model that has been stopped this often will not be mended by more labels of this kind."""
    correction_share: float = 0.25
    """One batch of the correction takes this share, which no repair may spend."""
    most_missing_share: float = 0.2
    """If more of the correction's jobs give no label, the others are no fair sample."""


class States(Protocol):
    """The states of one calculation."""

    def rattled(self, count: int, rng: np.random.Generator) -> list[Atoms]:
        """Return structures to label that need no model."""

    def explore(
        self, model: UncertainCalculator, purpose: str, rng: np.random.Generator, known: list[Atoms]
    ) -> list[list[Atoms]]:
        """Return frames of each state that unguarded runs have reached.

        The ``purpose`` is "guide" for a quick look with the user's model, which may be slow,
        "training" for hot runs, or "held out" for runs at the conditions of the result. The
        model was trained on the ``known`` structures, as far as those are at hand.
        """


class Gaps(NamedTuple):
    """The labelled frames of a run, and the reference's energy less the model's for each, in eV."""

    frames: list[Atoms]
    values: np.ndarray
    missing: int
    """How many more frames were drawn, but have no usable label."""

    def described(self, scatter: float) -> str:
        """Say what a bar rests on, if the gaps scatter by this many kT."""
        if scatter > GAPS.largest_scatter:
            return (
                f"the model's energy errors scatter by {scatter:.2g} kT, which is too much to "
                "correct. The reference may be noisy, or the structure too large"
            )
        missing = f", and {self.missing} more gave no label" if self.missing else ""
        return f"{len(self.frames)} labelled frames of the run correct the model{missing}"


class StateLearner:
    """Spends the labels of one calculation, whose structure and conditions ``question`` names.

    ``usual_labels`` sets the size of the batches, unless the budget ``max_labels`` is smaller. The
    ``guide`` is the user's model, which makes the first structures.
    """

    def __init__(
        self,
        task: str,
        question: str,
        states: States,
        guide: UncertainCalculator,
        labelling: Labelling,
        directory: PathLike | None,
        max_labels: int | None,
        usual_labels: int,
        seed: int,
        callback: Callback | None,
    ) -> None:
        check_sizes(max_labels=max_labels)
        if max_labels is not None and max_labels < FEWEST_LABELS:
            raise InputError(
                f"this needs max_labels (--max-labels) of at least {FEWEST_LABELS}, to train a "
                "model and to correct its result"
            )
        self._task = task
        self._question = question
        self._states = states
        self._guide = guide
        self._seed = seed
        if directory is None:
            self.folder = default_folder(f"ase-uq-{task}", labelling, self._is_this_question)
        else:
            self.folder = RunFolder(directory, labelling)
        self._max_labels = max_labels or self.folder.section(task).get(question, usual_labels)
        self._batch_budget = min(self._max_labels, usual_labels)
        self._choices = self.folder.choices(StateLearningChoices)
        is_new = not self.folder.section("learner")
        self._work = Work(self.folder, Start(seed=seed if is_new else None), callback)
        self._run = self._work.run

    @property
    def labels(self) -> int:
        """How many jobs this calculation has asked for."""
        jobs = {number for plan in self._plans for number in plan.jobs}
        dft_input = self.folder.store.labelling.dft_input
        return len(jobs) + bool(dft_input and dft_input.finished_output())

    @property
    def model(self) -> UncertainCalculator:
        """A copy of the latest model, with the α of the user's."""
        model = UncertainCalculator.of(self._run.model.model)
        if 1 / (model.quantiles.count + 1) <= self._guide.settings.alpha:
            model.set(alpha=self._guide.settings.alpha)
        return model

    def run(self, start: Atoms, sample: Callable[[UncertainCalculator], Result]) -> Result:
        """Train a model, and call ``sample`` with it. Repair it as long as that is `Stopped`."""
        self._work.prepare_to_learn([start])
        with self._work.on(self._task):
            self.folder.remember(self._task, {self._question: self._max_labels})
            open_plan = self.folder.open_plan()
            if isinstance(open_plan, StatePlan):
                self._finish(open_plan)
            self._train()
            while True:
                try:
                    return sample(self.model)
                except Stopped as stop:
                    self._repair(stop)

    def gaps(self, draw: Draw, more: bool = False) -> Gaps:
        """Return the labels that correct the latest model, and buy a first batch if there is none.

        With ``more``, one more batch is bought, as far as the budget allows.
        """
        model = self.model
        fingerprint = model.potential.fingerprint

        def jobs_so_far() -> set[int]:
            return {job for plan in self._plans if plan.model == fingerprint for job in plan.jobs}

        count = min(self._correction_count, self._room)
        if count and (more or not jobs_so_far()):
            with self._work.on(self._task):
                frames = draw(count, len(jobs_so_far()), self._rng())
                self._round(CORRECTION, [Job(atoms) for atoms in frames], CORRECTION, fingerprint)
        drawn = jobs_so_far()
        usable = self.folder.store.usable
        frames = [usable[number].atoms for number in sorted(drawn & usable.keys())]
        missing = len(drawn) - len(frames)
        if not drawn or missing > self._choices.most_missing_share * len(drawn):
            raise Stopped(
                f"only {len(frames)} of {len(drawn)} frames of the correction have a usable label; "
                f"see {self.folder.path}, and run it again with more labels (--max-labels)"
            )
        predicted = [model.get_potential_energy(without_labels(atoms)) for atoms in frames]
        values = np.subtract([as_example(atoms).energy for atoms in frames], predicted)
        return Gaps(frames, values, missing)

    @property
    def can_buy_more(self) -> bool:
        """Whether the budget has room for enough labels to narrow the correction."""
        return self._room >= self._correction_count / 4

    @property
    def _room(self) -> int:
        """The number of jobs that the budget has left."""
        return max(self._max_labels - self.labels, 0)

    @property
    def _plans(self) -> list[StatePlan]:
        plans = (plan for plan in self.folder.plans if isinstance(plan, StatePlan))
        return [plan for plan in plans if plan.question == self._question]

    @property
    def _correction_count(self) -> int:
        return round(self._choices.correction_share * self._batch_budget)

    def _is_this_question(self, folder: RunFolder) -> bool:
        return self._question in folder.section(self._task)

    def _count(self, stage: str) -> int:
        return sum(plan.stage == stage for plan in self._plans)

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self._seed, RANDOM_STREAM, len(self.folder.records)])

    def _train(self) -> None:
        """Run the rounds that are still needed for a calibrated model."""
        choices = self._choices
        count = int(choices.training_share * self._batch_budget / choices.training_batches)
        while self._count("training") < choices.training_batches:
            has_model = self._run.model.potential.trained and self._count("training")
            frames = self._unusual_frames(count) if has_model else self._first_frames(count)
            self._round("training", [Job(atoms) for atoms in frames], TRAINING)
        while not (self._count("held out") and self._run.model.calibrated):
            if self._count("held out") > 1:
                raise AseUqError(f"too few jobs gave a usable label; see {self.folder.path}")
            rng = self._rng()
            count = self._run.needed + choices.spare_held_out
            frames = self._picked(self._explored("held out", rng), count, rng, lambda _: 0.0)
            for index, atoms in enumerate(frames, len(self.folder.store.jobs)):
                atoms.info["run"] = index  # so that each counts as an independent draw
            self._round("held out", [Job(atoms) for atoms in frames], CALIBRATION)

    def _repair(self, stop: Stopped) -> None:
        """Learn where a run was stopped, or raise the stop again if that cannot be done."""
        choices = self._choices
        count = min(choices.repair_labels, self._room - self._correction_count)
        if not stop.is_of_model or self._count("repair") >= choices.most_repairs:
            raise stop
        if count < 1:
            raise Stopped(f"{stop.cause}. Run it again with more labels (--max-labels)")
        model = self.model
        jobs = [
            cells_at_worst(model, without_labels(atoms), self._run.max_atoms, 1)[0]
            for atoms in stop.frames[: math.ceil(count / 2)]
        ]
        jobs += [Job(atoms) for atoms in self._unusual_frames(count - len(jobs))]
        self._round("repair", jobs, TRAINING)

    def _first_frames(self, count: int) -> list[Atoms]:
        """Return frames of the user's model, if it knows the elements, and rattled structures."""
        rng = self._rng()
        rattled = self._states.rattled(math.ceil(self._choices.rattled_share * count), rng)
        potential = self._guide.potential
        knows_elements = potential.elements is None or potential.elements >= set(rattled[0].numbers)
        groups = []
        if potential.trained and knows_elements:
            guide = UncertainCalculator.of(self._guide.model)
            groups = self._states.explore(guide, "guide", rng, [])
        return rattled + self._picked(groups, count - len(rattled), rng, lambda _: 0.0)

    def _explored(self, purpose: str, rng: np.random.Generator) -> list[list[Atoms]]:
        model = UncertainCalculator.of(self._run.model.model)
        return self._states.explore(model, purpose, rng, self._run.training())

    def _unusual_frames(self, count: int) -> list[Atoms]:
        """Return frames of hot runs, each with an atom that is far from the training data."""
        rng = self._rng()
        latents = self._run.training_latents()
        assert latents is not None

        def novelty(atoms: Atoms) -> float:
            return float(atom_distances(self._run.model, latents.space, atoms).max())

        return self._picked(self._explored("training", rng), count, rng, novelty)

    def _picked(
        self,
        groups: Sequence[list[Atoms]],
        count: int,
        rng: np.random.Generator,
        score: Callable[[Atoms], float],
    ) -> list[Atoms]:
        """Return frames from all groups evenly, each with the highest score among a few.

        Rattled structures make up for those that the runs did not give.
        """
        picked = []
        for place in (np.arange(count) + rng.random()) / max(count, 1):
            group = groups[int(place * len(groups))] if groups else []
            rows = rng.permutation(len(group))[: self._choices.candidates]
            if len(rows):
                picked.append(group.pop(max(rows, key=lambda row: score(group[row]))))
        return picked + self._states.rattled(count - len(picked), rng)

    def _round(self, stage: str, jobs: Sequence[Job], role: str, model: str = "") -> None:
        jobs = [replace(job, role=role, needs=["forces"]) for job in jobs]
        for job in jobs:
            job.atoms.arrays.pop("momenta", None)
        keys = structure_keys([job.atoms for job in jobs]).tolist()
        plan = StatePlan(
            task=self._task, question=self._question, stage=stage, model=model, keys=keys
        )
        self._finish(self.folder.begin(plan, jobs))

    def _finish(self, plan: StatePlan) -> None:
        """Have a round's jobs labelled, and learn from them."""
        self._work.label(plan)
        if plan.stage == CORRECTION:
            labelled = sorted(self.folder.store.usable.keys() & set(plan.jobs))
            self._run.close(Record(plan=plan, labelled=labelled))
            return
        is_last_batch = self._count("training") == self._choices.training_batches - 1
        effort = "full" if plan.stage == "training" and is_last_batch else "usual"
        self._run.close(self._run.learn(plan, effort=effort))
