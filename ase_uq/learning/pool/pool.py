"""Planning a round of learning from a pool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.keys import level_as_read, without_labels
from ase_uq.data.labels import (
    attached_results,
    check_structure,
    is_prediction,
    naming,
    with_results,
)
from ase_uq.data.theory import check_one_level
from ase_uq.errors import InputError
from ase_uq.learning.places import cells_at_worst, check_can_be_labelled, random_cell
from ase_uq.learning.pool import selection
from ase_uq.learning.run import Run
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import PoolPlan
from ase_uq.reference.jobs import Job
from ase_uq.structures.electronic_state import check_one_state
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.groups import FAMILIAR, GROUPS, NOVEL, ByFirstModel


class Pool:
    """Candidates for labelling, checked and grouped once. With ``labelled``, labels are theirs."""

    def __init__(self, run: Run, frames: Sequence[Atoms], labelled: bool) -> None:
        self.run = run
        self.frames = frames
        self.labelled = labelled
        self.executor = run.folder.store.labelling.executor
        for index, atoms in enumerate(frames):
            with naming(f"pool frame {index}"):
                check_structure(atoms)
                check_can_be_labelled(atoms, None if labelled else run.max_atoms)
                if labelled and (
                    atoms.calc is None or is_prediction(atoms, atoms.calc.results.get("energy"))
                ):
                    raise InputError(
                        "the energy label is missing, and there is no oracle to give one"
                    )
        potential = run.model.potential
        if potential.geometry_only:
            check_one_state(potential.electronic_state, pool=frames)
        if labelled:
            known = [*run.training(), *run.folder.initial[CALIBRATION]]
            check_one_level([*known, *frames], potential.level_of_theory)
        self.keys = structure_keys(frames)
        self._groups: np.ndarray | None = None

    def begin_round(
        self, task: str, size: int, strategy: str, request: list[Any] | None = None
    ) -> PoolPlan | None:
        """Choose up to ``size`` structures and commit them as a plan; None if none are left."""
        run = self.run
        folder = self.run.folder
        distinct = np.zeros(len(self.frames), dtype=bool)
        distinct[np.unique(self.keys, return_index=True)[1]] = True
        distinct &= ~np.isin(self.keys, run.initial_keys)
        spent = [key for plan in folder.plans for key in plan.keys]
        free = distinct & ~np.isin(self.keys, np.array(spent, dtype=np.int64))
        if not free.any():
            return None

        share = run.settings["calibration_share"]
        seed = run.settings["seed"]
        ranks = selection.lottery(self.keys, seed)
        groups = np.where(distinct, self.groups(), -1)
        reserves = selection.reserved_for_calibration(ranks, groups, share, run.needed)
        candidates = np.setdiff1d(np.flatnonzero(free), np.concatenate(reserves))
        reserves = [reserve[free[reserve]] for reserve in reserves]
        # Counted over all rounds, so that batches too small to divide still give the share.
        quota = int(share * (len(spent) + size) + 0.5) - int(share * len(spent) + 0.5)
        drawn = selection.draw(reserves, self._calibration_counts(), quota, size // 2, run.needed)
        chosen, flagged = self._select(candidates, size - len(drawn), strategy, free)
        left = [index for reserve in reserves for index in reserve.tolist() if index not in drawn]
        drawn += left[: size - len(drawn) - len(chosen)]

        indices = chosen + drawn
        roles = [TRAINING] * len(chosen) + [CALIBRATION] * len(drawn)
        pairs = zip(indices, roles, strict=True)
        jobs = [replace(self._job(index, role), role=role) for index, role in pairs]
        keys = self.keys[indices].tolist()
        plan = PoolPlan(
            task=task, keys=keys, pool_indices=indices, flagged=flagged, request=request
        )
        return folder.begin(plan, jobs)

    def groups(self) -> np.ndarray:
        if self._groups is None:
            grouping = self.run.grouping(self.frames)
            if isinstance(grouping, ByFirstModel):
                model = grouping.potential, grouping.space, grouping.neighbors
                distances = selection.locate_pool(*model, self.frames, self.executor)[1]
                self._groups = np.where(distances <= grouping.cutoff, FAMILIAR, NOVEL)
            else:
                self._groups = np.array(
                    [grouping(a) if grouping else FAMILIAR for a in self.frames]
                )
        return self._groups

    def _calibration_counts(self) -> list[int]:
        """Count each group's calibration structures. Only draws count for the novel one."""
        grouping = self.run.grouping()
        kept = self.run.calibration_by_job().items()
        initial, drawn = (
            [grouping(a) if grouping else FAMILIAR for job, a in kept if (job > 0) == bought]
            for bought in (False, True)
        )
        return [drawn.count(group) + (group == FAMILIAR) * initial.count(group) for group in GROUPS]

    def _select(
        self, candidates: np.ndarray, count: int, strategy: str, free: np.ndarray
    ) -> tuple[list[int], float | None]:
        """Return the structures to train on, and the flagged share of those not yet labelled."""
        run = self.run
        model = self.run.model
        reference = None if strategy == "random" else run.reference()
        if reference is None:
            rng = np.random.default_rng([run.settings["seed"], len(run.folder.records)])
            return rng.permutation(candidates)[:count].tolist(), None
        if model.calibrated and strategy == "diverse":
            points, distances, widths = selection.judge_pool(
                model.model, self.frames, self.executor
            )
        else:
            own = model.potential, reference.space, model.settings.neighbors
            points, distances = selection.locate_pool(*own, self.frames, self.executor)
            widths = distances
        unseen = np.zeros(len(distances), dtype=bool)
        flagged = np.ones(len(distances), dtype=bool)
        if model.calibrated:
            trusted = model.quantiles.trusted
            unseen = np.array([not trusted[atoms.numbers].all() for atoms in self.frames])
            flagged = unseen | (distances > model.model.quantiles(FAMILIAR).distance)
        order = candidates[
            np.lexsort([-own[candidates] for own in (distances, widths, 1 * unseen)])
        ]
        chosen = []
        if strategy == "diverse":
            chosen = selection.without_near_duplicates(order, count, points, distances)
        chosen += order[~np.isin(order, chosen)][: count - len(chosen)].tolist()
        return chosen, float(flagged[free].mean()) if model.calibrated else None

    def _job(self, index: int, role: str) -> Job:
        """Return what to label. A large structure gives its worst place to train on."""
        atoms = without_labels(self.frames[index])
        run = self.run
        if self.labelled:
            atoms.info |= level_as_read(self.frames[index])
            return Job(with_results(atoms, attached_results(self.frames[index])))
        if role == TRAINING and run.model.calibrated:
            return cells_at_worst(run.model, atoms, run.max_atoms, 1)[0]
        rng = np.random.default_rng([run.settings["seed"], index])
        return random_cell(atoms, run.max_atoms, rng)
