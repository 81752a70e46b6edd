"""Planning one round of active learning from a pool of candidate structures.

A round's batch has two parts. Random draws go to the calibration set, and the structures that the
model is least sure of go to the training set. Where the run has calibration groups (familiar and
novel structures), each group gets its share of the draws. The algorithms are in ``selection.py``.

The oracle is the reference calculator. A group's "reserve" is its random share of the pool that is
set aside for calibration. ``run.needed`` is the fewest calibration structures that give a bar.
"""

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
from ase_uq.learning.places import PlaceChoices, cells_at_worst, check_can_be_labelled, random_cell
from ase_uq.learning.pool import selection
from ase_uq.learning.run import Run
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import PoolPlan
from ase_uq.reference.jobs import Job
from ase_uq.structures.identity import rows_by_state, structure_keys
from ase_uq.uncertainty.groups import FAMILIAR, GROUPS, NOVEL, ByFirstModel, Grouping


class Pool:
    """The S candidates for labelling, which are checked and grouped once.

    With ``labelled``, the frames carry their labels already, and no oracle is needed.
    """

    def __init__(self, run: Run, frames: Sequence[Atoms], labelled: bool) -> None:
        labelling = run.folder.store.labelling
        self.run = run
        self.frames = frames
        self.labelled = labelled
        self.executor = labelling.executor
        for index, atoms in enumerate(frames):
            with naming(f"pool frame {index}"):
                check_structure(atoms)
                check_can_be_labelled(atoms, None if labelled else run.max_atoms)
                if not labelled:
                    labelling.check_covers(atoms)
                if labelled and (not _has_label(atoms)):
                    raise InputError(
                        "the energy label is missing, and there is no oracle to give one"
                    )
        potential = run.model.potential
        run.check_states(pool=frames)
        if labelled:
            known = [*run.training(), *run.folder.initial[CALIBRATION]]
            check_one_level([*known, *frames], potential.level_of_theory)
        self.keys = structure_keys(frames)
        """(S,): a hash of each structure, by which copies are recognised."""
        # A geometry is labelled once. If it comes in several states, its hash picks one at random.
        self._one_of_each = [
            rows[self.keys[rows[0]] % len(rows)] for rows in rows_by_state(frames, self.keys)
        ]
        self._groups: np.ndarray | None = None

    def begin_round(
        self, task: str, size: int, strategy: str, request: list[Any] | None = None
    ) -> PoolPlan | None:
        """Choose up to ``size`` structures and store them as a round's plan; None if none are left.

        ``strategy`` is one of `selection.STRATEGIES`. ``task`` and ``request`` go into the plan.
        """
        folder = self.run.folder
        is_distinct = np.zeros(len(self.frames), dtype=bool)
        is_distinct[self._one_of_each] = True
        is_distinct &= ~np.isin(self.keys, self.run.initial_keys)
        used_keys = [key for plan in folder.plans for key in plan.keys]
        is_available = is_distinct & ~np.isin(self.keys, np.array(used_keys, dtype=np.int64))
        if not is_available.any():
            return None

        reserves = self._calibration_reserves(is_distinct)
        candidates = np.setdiff1d(np.flatnonzero(is_available), np.concatenate(reserves))
        reserves = [reserve[is_available[reserve]] for reserve in reserves]
        drawn = self._draw_for_calibration(reserves, size, len(used_keys))
        chosen, flagged_share = self._select_for_training(
            candidates, size - len(drawn), strategy, is_available
        )
        # When the candidates for training run out, the reserves fill up the batch.
        left = [index for reserve in reserves for index in reserve.tolist() if index not in drawn]
        drawn += left[: size - len(drawn) - len(chosen)]

        indices = chosen + drawn
        roles = [TRAINING] * len(chosen) + [CALIBRATION] * len(drawn)
        pairs = zip(indices, roles, strict=True)
        jobs = [replace(self._job(index, role), role=role) for index, role in pairs]
        keys = self.keys[indices].tolist()
        plan = PoolPlan(
            task=task, keys=keys, pool_indices=indices, flagged=flagged_share, request=request
        )
        return folder.begin(plan, jobs)

    def groups(self) -> np.ndarray:
        """Return the calibration group (S,) of each structure, which is `FAMILIAR` or `NOVEL`."""
        if self._groups is None:
            grouping = self.run.grouping(self.frames)
            if isinstance(grouping, ByFirstModel):  # computed in batches, since it is costly
                _, distances = selection.latents_and_distances(
                    grouping.potential,
                    grouping.space,
                    grouping.neighbors,
                    self.frames,
                    self.executor,
                )
                self._groups = np.where(distances <= grouping.cutoff, FAMILIAR, NOVEL)
            else:
                self._groups = np.array([_group_of(atoms, grouping) for atoms in self.frames])
        return self._groups

    def _calibration_reserves(self, is_distinct: np.ndarray) -> list[np.ndarray]:
        """Return, for each group, the indices that are set aside for calibration in all rounds."""
        settings = self.run.settings
        ranks = selection.random_ranks(self.keys, settings["seed"])
        groups = np.where(is_distinct, self.groups(), -1)
        share = settings["calibration_share"]
        return selection.reserved_for_calibration(ranks, groups, share, self.run.needed)

    def _draw_for_calibration(
        self, reserves: Sequence[np.ndarray], batch_size: int, used_count: int
    ) -> list[int]:
        """Return this batch's calibration structures. Earlier rounds have chosen ``used_count``."""
        share = self.run.settings["calibration_share"]
        # Counted over all rounds, so that batches too small to divide still give the share.
        quota = int(share * (used_count + batch_size) + 0.5) - int(share * used_count + 0.5)
        return selection.draw_from_reserves(
            reserves,
            self._calibration_counts(),
            quota,
            most=batch_size // 2,
            needed=self.run.needed,
            rules=self.run.folder.choices(selection.PoolSelectionRules),
        )

    def _calibration_counts(self) -> list[int]:
        """Count each group's calibration structures. Initial ones count only if familiar."""
        grouping = self.run.grouping()
        counted = []
        for number, atoms in self.run.calibration_by_job().items():
            group = _group_of(atoms, grouping)
            # The structures that the run began with have negative numbers.
            was_drawn = number > 0
            if was_drawn or group == FAMILIAR:
                counted.append(group)
        return [counted.count(group) for group in GROUPS]

    def _select_for_training(
        self, candidates: np.ndarray, count: int, strategy: str, is_available: np.ndarray
    ) -> tuple[list[int], float | None]:
        """Return the indices of ``count`` candidates to train on, and the flagged share.

        That is the share of the available structures which are novel to the model. It is None if
        the model is not calibrated, or the choice is random.
        """
        run = self.run
        model = run.model
        latents = None if strategy == "random" else run.training_latents()
        if latents is None:
            rng = np.random.default_rng([run.settings["seed"], len(run.folder.records)])
            return rng.permutation(candidates)[:count].tolist(), None
        if model.calibrated and strategy == "diverse":
            points, distances, widths = selection.latents_distances_and_bars(
                model.model, self.frames, self.executor
            )
        else:
            points, distances = selection.latents_and_distances(
                model.potential, latents.space, model.settings.neighbors, self.frames, self.executor
            )
            widths = distances

        has_new_element = np.zeros(len(distances), dtype=bool)
        flagged_share = None
        if model.calibrated:
            # ``trusted`` marks the known elements, and ``distance`` is where novel structures
            # begin.
            is_known = model.quantiles.trusted
            has_new_element = np.array([not is_known[atoms.numbers].all() for atoms in self.frames])
            is_far = distances > model.model.quantiles(FAMILIAR).distance
            flagged_share = float((has_new_element | is_far)[is_available].mean())

        # The last key counts most: new elements come first, then wide bars, then large distances.
        sort_keys = distances, widths, has_new_element.astype(int)
        order = candidates[np.lexsort([-key[candidates] for key in sort_keys])]
        chosen = []
        if strategy == "diverse":
            rules = run.folder.choices(selection.PoolSelectionRules)
            chosen = selection.without_near_duplicates(order, count, points, distances, rules)
        chosen += order[~np.isin(order, chosen)][: count - len(chosen)].tolist()
        return chosen, flagged_share

    def _job(self, index: int, role: str) -> Job:
        """Return the job that labels one structure of the pool.

        If the structure is too large for the oracle, a small cell is cut from it: around its most
        uncertain atom for training, and otherwise around a random atom.
        """
        atoms = without_labels(self.frames[index])
        run = self.run
        if self.labelled:
            atoms.info |= level_as_read(self.frames[index])
            return Job(with_results(atoms, attached_results(self.frames[index])))
        if role == TRAINING and run.model.calibrated:
            choices = run.folder.choices(PlaceChoices)
            return cells_at_worst(run.model, atoms, run.max_atoms, 1, choices)[0]
        rng = np.random.default_rng([run.settings["seed"], index])
        return random_cell(atoms, run.max_atoms, rng)


def _has_label(atoms: Atoms) -> bool:
    """Tell whether the structure carries results, and they are not a model's prediction."""
    return atoms.calc is not None and not is_prediction(atoms, atoms.calc.results.get("energy"))


def _group_of(atoms: Atoms, grouping: Grouping | None) -> int:
    return grouping(atoms) if grouping else FAMILIAR
