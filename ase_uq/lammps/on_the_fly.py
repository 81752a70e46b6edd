"""On-the-fly learning in LAMMPS: the first rank labels and retrains, and all load the new model.

This connects the pair style, which runs on every rank, to the serial `TrajectoryPolicy`, which does
the learning. To label a structure is to compute it with the reference method, usually DFT. The
guard trusts a step whose error bars are within its limits. The final audit labels a random sample
of the trusted steps, to measure the model's errors on this run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.guard.tolerance import force_errors
from ase_uq.guard.trajectories import MODEL_ID, model_id
from ase_uq.lammps.cell import LocalAtoms
from ase_uq.lammps.ranks import on_first_rank
from ase_uq.learning.md.report import FrameBars
from ase_uq.learning.md.reservoir import Reservoir
from ase_uq.learning.md.trajectory_policy import TrajectoryPolicy, TrustedFrames
from ase_uq.learning.places import random_cell
from ase_uq.learning.summary import Summary
from ase_uq.uncertainty.bars import Bars


class OnTheFlyLearning:
    """The learning of one LAMMPS run. Every rank must call each method.

    Only the first rank calls ``make_policy``, and holds the policy and its run folder.
    """

    def __init__(self, ranks: Any, make_policy: Callable[[], TrajectoryPolicy]) -> None:
        self._ranks = ranks
        self._step = 0
        self._start_is_checked = False

        def begin() -> tuple[int, int, int | None]:
            self._policy = make_policy()
            self._policy.begin_in("lammps")
            run = self._policy.work.run
            # ``needed`` is the fewest calibration structures that give a finite error bar, and
            # ``max_atoms`` is the most atoms in a cell that is labelled.
            return run.settings["seed"], run.needed, run.max_atoms

        seed, size, self._max_atoms = on_first_rank(ranks, begin)
        # Every rank draws alike, so that they agree on the few steps at which the cell is gathered.
        self._frames = TrustedFrames(Reservoir(size, np.random.default_rng(seed)))

    def latest_model(self) -> tuple[UncertainCalculator, int]:
        """Return the latest model, and the round that made it."""
        path = on_first_rank(self._ranks, lambda: self._policy.work.model_path)
        # The model's folder is named by the number of its round of learning.
        return UncertainCalculator.load(path), int(path.parent.name)

    def record_trusted_step(
        self, local: LocalAtoms, bars: Bars, calculator: UncertainCalculator
    ) -> None:
        """Note the bars of a step that the guard trusts, and offer it to the final audit."""
        self._check_start(local)
        self._step = local.step
        model_name = model_id(calculator)
        # These are the widest force bar and the largest expected force error of any atom on any
        # rank, in eV/Å.
        widest = bars.signals.largest(bars.force_uncertainty) if bars.has_forces else np.nan
        expected = bars.signals.largest(force_errors(bars))
        self._frames.bars.append(FrameBars(local.step, expected, widest, model_name))

        def audit_job() -> Any:
            atoms = local.gathered(self._ranks)
            if atoms is None:
                return None
            atoms.info[MODEL_ID] = model_name
            return random_cell(atoms, self._max_atoms, np.random.default_rng(local.step))

        # The sample calls this function only if it takes the step.
        self._frames.drawn.offer(audit_job)

    def learn_at(self, local: LocalAtoms, limits: dict[str, float]) -> None:
        """Label and retrain until this structure is within the limits, or no labels are left."""
        self._check_start(local)
        atoms: Atoms = local.gathered(self._ranks)  # type: ignore[assignment]
        on_first_rank(self._ranks, lambda: self._policy.learn_at(atoms, limits, self._frames))

    def conclude(self, finished: bool) -> Summary:
        """Audit the run and return its summary. ``finished`` is false if the guard stopped it."""
        frames = self._frames
        return on_first_rank(
            self._ranks, lambda: self._policy.conclude(frames, self._step, finished)
        )

    def _check_start(self, local: LocalAtoms) -> None:
        """Refuse a cell that cannot be cut for labelling, without waiting for the first stop."""
        if self._start_is_checked:
            return
        self._start_is_checked = True
        atoms: Any = local.gathered(self._ranks)
        on_first_rank(self._ranks, lambda: self._policy.work.prepare_to_learn([atoms]))
