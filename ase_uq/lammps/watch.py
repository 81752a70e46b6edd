"""The guard in LAMMPS: it checks a step on all MPI ranks, and reports a stop from the first.

The pair style calls `Watch.passes` at each step that has error bars. A step passes, and is then
trusted, if its bars are within the guard's limits. If it fails and retraining does not help, the
pair style calls `Watch.stop`, which writes the offending and the last trusted structure.
"""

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
from ase_uq.guard.stiffness import StiffnessCache, stiffness
from ase_uq.lammps.cell import LocalAtoms
from ase_uq.lammps.on_the_fly import OnTheFlyLearning
from ase_uq.lammps.ranks import on_first_rank
from ase_uq.storage.files import numbered, replacing
from ase_uq.uncertainty.bars import Bars

STOP_FILE_STEMS = ("stopped", "last-trusted")
"""The names, without ``.extxyz``, of the two files that a stop writes."""
CHECKSUM_TOLERANCE = 1e-6
"""Two structures whose checksums differ by less than this are the same but for rounding."""


@dataclass
class Watch:
    """Applies a `Guard` to the steps of a LAMMPS run. Every rank must call each method."""

    guard: Guard
    ranks: Any
    """The MPI communicator, or None if there is one rank."""
    directory: Path
    """Where a stop writes its structures."""
    ends_all_runs: bool = False
    """Whether a stop also skips the later runs of the script, and not only the present one."""
    learning: OnTheFlyLearning | None = None
    """If given, it retrains the model at an objection, so that the run can go on."""
    on_stop: Callable[[UncertainCalculator, Outcome], str] | None = None
    """It is called on the first rank at a stop, and returns more text to print."""
    outcome: Outcome | None = field(default=None, init=False)
    """The latest stop, or None if a step has passed since."""
    stops: int = field(default=0, init=False)
    _checksum_at_stop: float = field(default=0.0, init=False)
    _trusted: LocalAtoms | None = field(default=None, init=False)
    _stiffness: StiffnessCache = field(default_factory=StiffnessCache, init=False)

    def limits(self, calculator: UncertainCalculator, local: LocalAtoms) -> dict[str, float]:
        """Return the guard's limits, with the one on the strain if the box has changed."""
        limits = self.guard.limits(calculator)
        atoms = local.atoms
        # Only periodic axes count, since a shrink-wrapped face merely follows the atoms.
        periodic = atoms.pbc
        if self._trusted and (self._trusted.atoms.cell[periodic] != atoms.cell[periodic]).any():
            limits |= self.guard.cell_limits(calculator)
        return limits

    def passes(self, calculator: UncertainCalculator, local: LocalAtoms, bars: Bars) -> bool:
        """Tell whether a step is within the limits. If so, remember it as the last trusted one."""
        limits = self.limits(calculator, local)
        # The strain error is the pressure error over the cell's stiffness. The stiffness is costly
        # to measure, so this limit is checked last.
        strain = limits.pop("strain_error", None)
        if exceeded(bars, limits):
            return False
        measure = partial(self._measured_stiffness, calculator, local)
        if strain is not None and not self._stiffness.keeps_within(bars, strain, measure):
            return False
        self._trusted = local
        self.outcome = None
        if self.learning:
            self.learning.record_trusted_step(local, bars, calculator)
        return True

    def stop(self, calculator: UncertainCalculator, local: LocalAtoms) -> None:
        """Print why the run stops, and write the structures with their bars."""
        previous_checksum = self._checksum_at_stop
        self._checksum_at_stop = local.checksum(self.ranks)
        is_same_structure = abs(self._checksum_at_stop - previous_checksum) < CHECKSUM_TOLERANCE
        if self.outcome and self.outcome.step == local.step and is_same_structure:
            return  # another run has begun where the last one stopped
        limits = self.limits(calculator, local)
        self.stops += 1
        offender: Any = local.gathered(self.ranks)
        last_trusted = self._trusted.gathered(self.ranks) if self._trusted else None
        report = partial(self._report_stop, calculator, offender, last_trusted, limits)
        self.outcome = on_first_rank(self.ranks, report)

    def _measured_stiffness(self, calculator: UncertainCalculator, local: LocalAtoms) -> float:
        """Gather the cell on the first rank, which measures its stiffness for all."""
        atoms: Any = local.gathered(self.ranks)
        return on_first_rank(self.ranks, lambda: stiffness(calculator.potential, atoms))

    def _report_stop(
        self,
        calculator: UncertainCalculator,
        offender: Atoms,
        last_trusted: Atoms | None,
        limits: dict[str, float],
    ) -> Outcome:
        """Evaluate the whole cell in ASE to explain the stop, and then write and print it."""
        step = offender.info["step"]
        frames: list[Any] = [offender, last_trusted]
        try:
            in_ase = UncertainCalculator.of(calculator.model)
            offender.calc = in_ase
            found = objection(offender, limits) or Objection("a bar is at its limit")
            frames = [in_ase.snapshot(frame) if frame else frame for frame in frames]
        except AseUqError as error:
            found = Objection(str(error))
            offender.calc = None
        paths = _claim_files(self.directory)
        for path, frame, is_trusted in zip(paths, frames, (False, True), strict=True):
            if frame:
                frame.info["trusted"] = is_trusted
                with replacing(path) as scratch, frame_writer(scratch, append=True) as write:
                    write(frame)
        outcome = Outcome(
            stopped=True,
            step=step,
            cause=found.cause,
            atoms=frames[0],
            last_trusted=frames[1],
            worst_atom=found.atom,
            advice=found.advice,
        )
        more = self.on_stop(calculator, outcome) if self.on_stop and found.atom is not None else ""
        text = f"ase-uq: {outcome}. Atoms count from 0 in the order of their IDs; see {paths[0]}"
        print(f"{text}. {more}".strip(), file=sys.stderr)
        return outcome


def _claim_files(directory: Path) -> tuple[Path, ...]:
    """Return two unused paths for a stop, and create the first so that no other run takes them."""
    pairs = zip(*(numbered(directory / name, ".extxyz") for name in STOP_FILE_STEMS), strict=True)
    while True:
        stopped, trusted = next(pairs)
        if not trusted.exists():
            with suppress(FileExistsError):
                stopped.touch(exist_ok=False)
                return stopped, trusted
