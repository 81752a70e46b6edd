"""`BuildPolicy`: which round a build takes next. It reads only the records, so a resume agrees.

A round's ``stage`` is one of these, in this order:

- "training": its labels train the model. The last such round trains at length.
- "held out": frames of fresh runs calibrate and test the model, and never train it. One of them is
  repeated on a denser k-mesh.
- "repair": the model has failed its check, and learns where it did.
- "end": it labels nothing, and records how the last check went.

The check has two parts. No true error on the held-out labels may pass the tolerance, and the guard
must have no objection to a long run of a large cell.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.dynamics import langevin
from ase_uq.errors import InputError
from ase_uq.guard.guard import Guard
from ase_uq.learning.md.fresh_runs import FreshRunChoices, FreshRuns
from ase_uq.learning.md.model_policy import GuardRelaxation
from ase_uq.learning.measuring import true_errors
from ase_uq.learning.places import cells_at_worst
from ase_uq.learning.run import Run
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import BuildPlan
from ase_uq.reference.inputs.base import KPTS
from ase_uq.reference.inputs.meshes import MeshedCell
from ase_uq.reference.jobs import Job
from ase_uq.structures.identity import structure_keys
from ase_uq.workflows.building.cells import large_cell, small_cells
from ase_uq.workflows.building.choices import BuildChoices, Conditions
from ase_uq.workflows.building.exploring import Explorer
from ase_uq.workflows.building.findings import MeshNoise, ratios_at_stops

BUILD_RANDOM_STREAM = 2**29
"""Joins the seed of a build's random numbers, to keep them apart from those of other tasks."""
DENSER_MESH = "denser mesh"
"""The role of the job that repeats a label on a denser mesh. It neither trains nor calibrates."""
FEWEST_PER_BATCH = 2
"""The fewest labels in each batch of training structures."""
EXTRA_JOBS = 2
"""The jobs that are kept for a finished output beside the input, and for the denser mesh."""


class BuildPolicy:
    """Decides the rounds that lead from a structure to a checked model."""

    def __init__(
        self, run: Run, atoms: Atoms, conditions: Conditions, guide: UncertainCalculator | None
    ) -> None:
        self.run = run
        self.atoms = atoms
        self.conditions = conditions
        self._guide = guide
        self.choices = run.folder.choices(BuildChoices)
        self._store = run.folder.store

    @property
    def plans(self) -> list[BuildPlan]:
        """The plans of the build's finished rounds."""
        return [plan for plan in self.run.folder.plans if isinstance(plan, BuildPlan)]

    @property
    def ending(self) -> BuildPlan | None:
        """The plan that records the check of the latest model, if that has had one."""
        last = self.run.folder.plans[-1] if self.run.folder.plans else None
        is_end = isinstance(last, BuildPlan) and last.stage == "end"
        return last if isinstance(last, BuildPlan) and is_end else None

    @property
    def held_out(self) -> list[Job]:
        """The usable labels that the model never trains on."""
        return self.run.bought(CALIBRATION)

    @property
    def fewest_held_out(self) -> int:
        """The fewest held-out labels that can both calibrate the bars and test them."""
        return self.run.needed + self.choices.fewest_tested

    @property
    def largest_error(self) -> float:
        """The largest true force error on the held-out labels, in eV/Å."""
        return max(true_errors(self.run.model, job).largest_force for job in self.held_out)

    @property
    def mesh_noise(self) -> MeshNoise | None:
        """What the denser mesh has changed, if both labels are there."""
        labels = self._store.usable
        for plan in self.plans:
            if DENSER_MESH in plan.roles and {plan.jobs[0], plan.jobs[-1]} <= labels.keys():
                return MeshNoise.between(labels[plan.jobs[0]], labels[plan.jobs[-1]])
        return None

    @property
    def is_under_noise(self) -> bool:
        """Whether the tolerance is under the reference's own noise, so that no label can help."""
        noise = self.mesh_noise
        return noise is not None and noise.largest_force > self.conditions.tolerance

    @property
    def trained_volumes(self) -> list[float]:
        """Å³ for each atom, in each training structure that has a cell."""
        frames = [atoms for atoms in self.run.training() if atoms.cell.rank == 3]
        return [atoms.get_volume() / len(atoms) for atoms in frames]

    @property
    def room(self) -> int:
        """The number of jobs that the budget has left."""
        spent = sum(len(plan.jobs) for plan in self.plans)
        dft_input = self._store.labelling.dft_input
        if dft_input is not None and dft_input.finished_output():
            spent += 1
        return max(self.conditions.max_labels - spent, 0)

    @property
    def can_repair(self) -> bool:
        """Whether a failed check is to be followed by more labels."""
        has_patience = self._count("repair") < self.choices.most_repairs
        return self.room > 0 and has_patience and not self.is_under_noise

    @cached_property
    def large_cell(self) -> Atoms:
        """The start of the guarded run."""
        return large_cell(self.atoms, self.choices)

    @property
    def large_steps(self) -> int:
        """The length of the guarded run."""
        choices = self.choices
        steps = choices.large_steps * choices.large_atoms // len(self.large_cell)
        return int(np.clip(steps, choices.large_steps, choices.longest_run))

    def check_budget(self) -> None:
        """Refuse a budget that cannot give a tested model."""
        fewest = self.fewest_held_out + FEWEST_PER_BATCH * self.choices.training_batches
        if self.conditions.max_labels < fewest + EXTRA_JOBS:
            raise InputError(
                f"a build needs max_labels (--max-labels) of at least {fewest + EXTRA_JOBS}, to "
                "train a model and to test its bars"
            )

    def begin_round(self) -> BuildPlan | None:
        """Commit the next plan, or return None at the end."""
        ending = self.ending
        if ending and ending.tolerance == self.conditions.tolerance:
            has_passed = not ending.objections and self.largest_error <= ending.tolerance
            if has_passed or not self.can_repair:
                return None
        if self._count("training") < self.choices.training_batches:
            return self._plan_training()
        if len(self.held_out) < self.fewest_held_out or not self.run.model.calibrated:
            return self._plan_held_out()
        return self._plan_from_check()

    def finish_round(self, plan: BuildPlan) -> None:
        """Learn from a round whose jobs are done."""
        is_last_training = self._count("training") == self.choices.training_batches - 1
        effort = "full" if plan.stage == "training" and is_last_training else "usual"
        guard_factor = 1.0 if plan.stage == "end" else self._guard_factor(plan)
        self.run.close(self.run.learn(plan, effort=effort, guard_factor=guard_factor))

    def _guard_factor(self, plan: BuildPlan) -> float:
        """Return the factor on the guard's expected errors, as learning during MD measures it.

        Noisy labels make the guard overstate the errors of unusual frames. Each batch of training
        labels shows by how much, since the model of the round before had not seen it.
        """
        if len(self.held_out) < self.fewest_held_out:
            return 1.0
        run = self.run
        relaxation = run.folder.choices(GuardRelaxation)
        training = run.bought(TRAINING)
        ratios: list[float] = []
        for later in reversed([*self.plans, plan]):
            seen = [job for job in training if job.round < later.round]
            unseen = [job for job in training if job.round == later.round]
            if seen and unseen and len(ratios) < relaxation.recent_stops:
                model = run.load(later.round - 1)
                tolerance = self.choices.margin * self.conditions.tolerance
                ratios = ratios_at_stops(model, seen, self.held_out, unseen, tolerance) + ratios
        return relaxation.factor(ratios)

    @cached_property
    def _cells(self) -> list[Atoms]:
        assert self.run.max_atoms is not None
        return small_cells(self.atoms, self.run.max_atoms, self.choices)

    def _count(self, stage: str) -> int:
        return sum(plan.stage == stage for plan in self.plans)

    def _explorer(self) -> Explorer:
        """Return the explorer of the next round, whose number fixes its random numbers."""
        run = self.run
        seed = [run.settings["seed"], BUILD_RANDOM_STREAM, len(run.folder.records)]
        assert run.max_atoms is not None
        rng = np.random.default_rng(seed)
        volumes = self.trained_volumes
        return Explorer(self._cells, self.conditions, run.max_atoms, self.choices, rng, volumes)

    def _training_jobs(self, count: int) -> list[Job]:
        latents = self.run.training_latents()
        if latents is None:
            return self._explorer().first_jobs(count, self._guide)
        model = UncertainCalculator.of(self.run.model.model)
        return self._explorer().training_jobs(model, latents.space, count)

    @property
    def _held_out_count(self) -> int:
        """How many labels are held out: a third of a small budget, and no more than is usual."""
        third = self.conditions.max_labels // 3
        return max(min(third, self.choices.held_out_labels), self.fewest_held_out)

    def _plan_training(self) -> BuildPlan | None:
        choices = self.choices
        assert self.run.max_atoms is not None
        size = min(len(self._cells[0]), self.run.max_atoms)
        wanted = max(choices.training_labels, choices.training_atoms // size)
        spare = max(int(choices.spare_share * self.conditions.max_labels), EXTRA_JOBS)
        affordable = self.conditions.max_labels - self._held_out_count - spare
        count = max(min(wanted, affordable) // choices.training_batches, FEWEST_PER_BATCH)
        return self._commit("training", self._training_jobs(min(count, self.room)), TRAINING)

    def _plan_held_out(self) -> BuildPlan | None:
        """Commit the held-out frames, or replacements for those whose jobs have failed."""
        if self._count("held out") > self.choices.held_out_retries or not self.room:
            return None
        count = min(max(self._held_out_count - len(self.held_out), 1), self.room)
        model = UncertainCalculator.of(self.run.model.model)
        jobs = self._store.with_meshes(self._explorer().held_out_jobs(model, count))
        for index, job in enumerate(jobs, len(self._store.jobs)):
            job.atoms.info["run"] = index  # so that each counts as an independent draw
        jobs = [replace(job, role=CALIBRATION) for job in jobs]
        if count < self.room and not self._count("held out"):
            jobs += self._on_denser_mesh(jobs[0])
        return self._commit("held out", jobs)

    def _on_denser_mesh(self, job: Job) -> list[Job]:
        """Return the same job with more k-points, or nothing if it has none or cannot have more."""
        dft_input = self._store.labelling.dft_input
        if dft_input is None or KPTS not in job.settings:
            return []
        cell = MeshedCell.of(job.atoms, job.settings[KPTS])
        denser = [math.ceil(self.choices.denser_mesh * count) for count in cell.mesh]
        mesh = np.where(cell.sampled, denser, 1).tolist()
        try:
            dft_input.files(job.atoms, tuple(mesh))
        except InputError:  # its method works at Γ alone
            return []
        if not cell.sampled.any():
            return []
        return [replace(job, settings={KPTS: mesh}, role=DENSER_MESH)]

    def _plan_from_check(self) -> BuildPlan | None:
        """Check the model, and commit either a repair or the end."""
        count = min(self.choices.repair_labels, self.room) if self.can_repair else 0
        if count and self.largest_error > self.conditions.tolerance:
            return self._commit("repair", self._training_jobs(count), TRAINING)
        model = UncertainCalculator.of(self.run.model.model)
        has_margin = count and self._count("repair") < self.choices.repairs_with_margin
        guard = Guard(
            tolerance=(self.choices.margin if has_margin else 1) * self.conditions.tolerance
        )
        offenders, broke_off = self._guarded_run(model, guard, max(count, 1))
        if count and offenders:
            frames = map(without_labels, filter(self._explorer().is_within_reach, offenders))
            jobs = [cells_at_worst(model, atoms, self.run.max_atoms, 1)[0] for atoms in frames]
            return self._commit("repair", jobs or self._training_jobs(count), TRAINING)
        objections = []
        if offenders:
            offenders[0].calc = model
            objection = guard.objection(offenders[0])
            objections.append(objection.cause if objection else "the cell's size is too uncertain")
        elif broke_off:
            objections.append("the dynamics blew up")
        return self._commit("end", [], objections=objections, tolerance=self.conditions.tolerance)

    def _guarded_run(
        self, model: UncertainCalculator, guard: Guard, most_offenders: int
    ) -> tuple[list[Atoms], bool]:
        """Run the large cell. Return the frames that the guard objects to, and if it broke off."""
        rng = self._explorer().rng

        def make_dynamics(atoms: Atoms) -> Any:
            atoms.calc = model
            conditions = self.conditions
            return langevin(atoms, conditions.temperature, rng=rng, pressure=conditions.pressure)

        choices = self.run.folder.choices(FreshRunChoices)
        runs = FreshRuns(guard, make_dynamics, [self.large_cell], self.large_steps, 1, rng, choices)
        runs.run(1, most_offenders)
        return runs.offenders, runs.broke_off

    def _commit(
        self, stage: str, jobs: Sequence[Job], role: str | None = None, **fields: Any
    ) -> BuildPlan:
        """Begin a round with these jobs. ``fields`` are further fields of its plan."""
        jobs = [replace(job, role=role or job.role, needs=["forces"]) for job in jobs]
        for job in jobs:
            job.atoms.arrays.pop("momenta", None)
        keys = structure_keys([job.atoms for job in jobs]).tolist()
        return self.run.folder.begin(
            BuildPlan(task="build", stage=stage, keys=keys, **fields), jobs
        )
