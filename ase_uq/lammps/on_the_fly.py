"""Learning on the fly in LAMMPS: the first rank labels and retrains, and all take the new model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.guard.tolerance import force_errors
from ase_uq.guard.trajectories import MODEL_ID, model_id
from ase_uq.lammps.cell import Piece
from ase_uq.lammps.ranks import on_first_rank
from ase_uq.learning.md.report import FrameBars
from ase_uq.learning.md.reservoir import Reservoir
from ase_uq.learning.md.unbroken import TrajectoryPolicy, TrustedFrames
from ase_uq.learning.places import random_cell
from ase_uq.learning.summary import Summary
from ase_uq.uncertainty.bars import Bars


class OnTheFlyLearning:
    """All ranks call each method. Only the first has the policy, which ``make`` gives."""

    def __init__(self, ranks: Any, make: Callable[[], TrajectoryPolicy]) -> None:
        self._ranks = ranks
        self._step = 0
        self._checked = False

        def begin() -> tuple[int, int, int | None]:
            self._policy = make()
            self._policy.begin_in("lammps")
            run = self._policy.work.run
            return run.settings["seed"], run.needed, run.max_atoms

        seed, size, self._max_atoms = on_first_rank(ranks, begin)
        # Every rank draws alike, so that they agree on the few steps at which the cell is gathered.
        self._frames = TrustedFrames(Reservoir(size, np.random.default_rng(seed)))

    def latest(self) -> tuple[UncertainCalculator, int]:
        """Return the latest model, and the round that made it."""
        path = on_first_rank(self._ranks, lambda: self._policy.work.model_path)
        return UncertainCalculator.load(path), int(path.parent.name)

    def trusted(self, piece: Piece, bars: Bars, calculator: UncertainCalculator) -> None:
        self._check_start(piece)
        self._step = piece.step
        maker = model_id(calculator)
        widest = bars.signals.largest(bars.force_uncertainty) if bars.has_forces else np.nan
        expected = bars.signals.largest(force_errors(bars))
        self._frames.bars.append(FrameBars(piece.step, expected, widest, maker))

        def cell() -> Any:
            if (atoms := piece.whole(self._ranks)) is None:
                return None
            atoms.info[MODEL_ID] = maker
            return random_cell(atoms, self._max_atoms, np.random.default_rng(piece.step))

        self._frames.drawn.offer(cell)

    def mend(self, piece: Piece, limits: dict[str, float]) -> None:
        self._check_start(piece)
        atoms: Atoms = piece.whole(self._ranks)  # type: ignore[assignment]
        on_first_rank(self._ranks, lambda: self._policy.learn_at(atoms, limits, self._frames))

    def conclude(self, finished: bool) -> Summary:
        """Audit the run."""
        frames = self._frames
        return on_first_rank(
            self._ranks, lambda: self._policy.conclude(frames, self._step, finished)
        )

    def _check_start(self, piece: Piece) -> None:
        """What cannot be cut is refused at the first step, and not at the first stop."""
        if not self._checked:
            self._checked, atoms = True, piece.whole(self._ranks)
            on_first_rank(self._ranks, lambda: self._policy.work.prepare_to_learn([atoms]))  # type: ignore[list-item]
