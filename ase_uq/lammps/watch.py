"""The guard in LAMMPS, and what follows its objection: a stop, or a better model."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.writing import frame_writer
from ase_uq.errors import AseUqError
from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import Objection, Outcome, exceeded, objection
from ase_uq.guard.stiffness import KnownStiffness, stiffness
from ase_uq.lammps.cell import Piece
from ase_uq.lammps.on_the_fly import OnTheFlyLearning
from ase_uq.lammps.ranks import on_first_rank
from ase_uq.storage.files import numbered, replacing
from ase_uq.uncertainty.bars import Bars

FILES = ("stopped", "last-trusted")


@dataclass
class Watch:
    """Holds each checked step against the guard. ``ranks`` is a communicator, or None."""

    guard: Guard
    ranks: Any
    directory: Path
    ends_all_runs: bool = False
    """Otherwise a ``fix halt`` ends the present one."""
    learning: OnTheFlyLearning | None = None
    """Gets the run past an objection."""
    on_stop: Callable[[UncertainCalculator, Outcome], str] | None = None
    """Runs on the first rank, and returns more to print."""
    outcome: Outcome | None = field(default=None, init=False)
    stops: int = field(default=0, init=False)
    _stopped: float = field(default=0.0, init=False)
    _trusted: Piece | None = field(default=None, init=False)
    _stiffness: KnownStiffness = field(default_factory=KnownStiffness, init=False)

    def limits(self, calculator: UncertainCalculator, piece: Piece) -> dict[str, float]:
        limits = self.guard.limits(calculator)
        now = piece.atoms
        # A shrink-wrapped face only follows the atoms.
        if self._trusted and (self._trusted.atoms.cell[now.pbc] != now.cell[now.pbc]).any():
            limits |= self.guard.cell_limits(calculator)
        return limits

    def passes(self, calculator: UncertainCalculator, piece: Piece, bars: Bars) -> bool:
        limits = self.limits(calculator, piece)
        strain = limits.pop("strain_error", None)
        if exceeded(bars, limits):
            return False
        measure = partial(self._measured_stiffness, calculator, piece)
        if strain is not None and not self._stiffness.keeps_within(bars, strain, measure):
            return False
        self._trusted = piece
        self.outcome = None
        if self.learning:
            self.learning.trusted(piece, bars, calculator)
        return True

    def stop(self, calculator: UncertainCalculator, piece: Piece) -> None:
        """Say why, and write the structures with their bars. That is worth a whole call in ASE."""
        before = self._stopped
        self._stopped = piece.checksum(self.ranks)
        if self.outcome and self.outcome.step == piece.step and abs(self._stopped - before) < 1e-6:
            return  # another run has begun where the last one stopped
        limits = self.limits(calculator, piece)
        self.stops = self.stops + 1
        frames = [own and own.whole(self.ranks) for own in (piece, self._trusted)]
        self.outcome = on_first_rank(self.ranks, lambda: self._told(calculator, frames, limits))

    def _measured_stiffness(self, calculator: UncertainCalculator, piece: Piece) -> float:
        """Gather the cell on the first rank, which measures its stiffness for all."""
        atoms: Any = piece.whole(self.ranks)
        return on_first_rank(self.ranks, lambda: stiffness(calculator.potential, atoms))

    def _told(
        self, model: UncertainCalculator, frames: list[Any], limits: dict[str, float]
    ) -> Outcome:
        atoms: Atoms = frames[0]
        try:
            atoms.calc = calculator = UncertainCalculator.of(model.model)
            found = objection(atoms, limits) or Objection("a bar is at its limit")
            frames = [own and calculator.snapshot(own) for own in frames]
        except AseUqError as error:
            found = Objection(str(error))
            atoms.calc = None
        paths = _claim_files(self.directory)
        for path, own, trusted in zip(paths, frames, (False, True), strict=True):
            if own:
                own.info["trusted"] = trusted
                with replacing(path) as scratch, frame_writer(scratch, append=True) as write:
                    write(own)
        ends = frames[0], frames[1], found.atom
        outcome = Outcome(True, atoms.info["step"], found.cause, *ends, advice=found.advice)
        more = self.on_stop(model, outcome) if self.on_stop and found.atom is not None else ""
        text = f"ase-uq: {outcome}. Atoms count from 0 in the order of their IDs; see {paths[0]}"
        print(f"{text}. {more}".strip(), file=sys.stderr)
        return outcome


def _claim_files(directory: Path) -> tuple[Path, ...]:
    """Return a pair of names that no earlier stop has, nor one of a run beside this one."""
    pairs = zip(*(numbered(directory / name, ".extxyz") for name in FILES), strict=True)
    while True:
        stopped, trusted = next(pairs)
        if not trusted.exists():
            with suppress(FileExistsError):
                stopped.touch(exist_ok=False)
                return stopped, trusted
