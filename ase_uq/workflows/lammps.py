"""Running a LAMMPS script with a model as its pair style: guarded, and learning with an oracle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError, MissingPackageError
from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import Outcome
from ase_uq.lammps.on_the_fly import OnTheFlyLearning
from ase_uq.lammps.pair_style import (
    INSTALL,
    attach_watched,
    check_accuracy,
    check_model,
    check_version,
    opened,
)
from ase_uq.lammps.ranks import communicator
from ase_uq.lammps.script import check_script, run_script
from ase_uq.lammps.watch import Watch
from ase_uq.learning.md.unbroken import TrajectoryPolicy, check_it_can_start
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.summary import Summary
from ase_uq.learning.work import Callback, Start
from ase_uq.reference.labelling import Labelling
from ase_uq.runtime.sizes import BUDGET
from ase_uq.workflows.md import work_for_one_run, write_to_label

LOG_BEGINS = b"LAMMPS ("


@dataclass(frozen=True)
class Learning:
    """How a run learns. The folder remembers ``max_labels``, so None means "as before"."""

    labelling: Labelling
    first: Start
    """The model's data and the options of its training. The script names the model itself."""
    directory: Path
    max_labels: int | None
    callback: Callback | None


@dataclass(frozen=True)
class LammpsRun:
    """A script, and how it is run."""

    script: Path
    guard: Guard | None
    to_label: Labelling
    """How a stop writes out the structures to label."""
    learning: Callable[[], AbstractContextManager[Learning]] | None = None
    """Only the first rank calls it, since it reads data and may start workers."""
    every: int = 10
    """Steps between bars."""
    single_precision: bool = False
    log: Path = Path("log.lammps")
    variables: Sequence[Sequence[str]] = ()
    """Pairs of a name and a value, as for ``lmp -var``."""


class LammpsOutcome(NamedTuple):
    """How a script ended."""

    stopped: bool
    """Whether the guard ended any of its runs."""
    learning: Summary | None
    """It is None without an oracle, and on all ranks but the first."""


def run_lammps(run: LammpsRun) -> LammpsOutcome:
    """Run a script that names ``pair_style ase_uq``. Every rank calls this."""
    check_script(run.script)
    _check_log(run.log, run.script)
    try:
        from lammps import lammps
    except ImportError:
        raise MissingPackageError(f"this needs LAMMPS's Python module; {INSTALL}") from None
    variables = [word for pair in run.variables for word in ("-var", *pair)]
    with ExitStack() as stack:
        lmp = lammps(cmdargs=["-log", str(run.log), *variables])
        stack.callback(lmp.close)
        check_version(lmp)
        styles = _PairStyles(lmp, run, stack)
        try:
            run_script(lmp, run.script, styles.attach)
        except Exception as error:
            if styles.latest and styles.latest.error:
                raise styles.latest.error from None
            if type(error) is not Exception and not type(error).__module__.startswith("lammps"):
                raise
            if not styles.stopped:  # after a stop, a script may well miss the results of its runs
                raise InputError(f"LAMMPS: {error}") from None
        return styles.conclude()


class _PairStyles:
    """What the script's ``pair_coeff`` lines share."""

    def __init__(self, lmp: Any, run: LammpsRun, stack: ExitStack) -> None:
        self._lmp = lmp
        self._run = run
        self._stack = stack
        self._watch = None
        if run.guard:
            self._watch = Watch(run.guard, communicator(lmp), Path(), True, on_stop=self._on_stop)
        self._first_model = ""
        self.latest: Any = None

    @property
    def stopped(self) -> bool:
        return bool(self._watch and self._watch.stops)

    def attach(self, model: str, elements: list[str]) -> None:
        run = self._run
        watch = self._watch
        calculator = opened(model)
        check_model(calculator, elements, run.guard, run.every)
        self._first_model = self._first_model or calculator.potential.fingerprint
        if watch and run.learning:
            if calculator.potential.fingerprint != self._first_model:
                raise InputError("with --oracle, all pair_coeff lines must name the same model")
            watch.learning = watch.learning or OnTheFlyLearning(
                watch.ranks, lambda: self._policy(calculator)
            )
        else:
            check_accuracy(calculator, run.guard)
        options = run.every, run.single_precision
        self.latest = attach_watched(self._lmp, calculator, elements, watch, *options)

    def conclude(self) -> LammpsOutcome:
        """Audit the run if it has an oracle."""
        if not self.latest:
            raise InputError(f"{self._run.script} never came to 'pair_style ase_uq'")
        summary = None
        if self._watch and self._watch.learning:
            summary = self._watch.learning.conclude(finished=not self.stopped)
        is_first_rank = self._lmp.extract_setting("world_rank") == 0
        return LammpsOutcome(self.stopped, summary if is_first_rank else None)

    def _policy(self, calculator: UncertainCalculator) -> TrajectoryPolicy:
        assert self._run.learning is not None
        assert self._run.guard is not None
        learning = self._stack.enter_context(self._run.learning())
        folder = RunFolder(learning.directory, learning.labelling)
        max_labels = learning.max_labels or folder.section("md").get("max_labels", BUDGET)
        check_it_can_start(calculator, max_labels)
        first = replace(learning.first, calc=calculator, needs_data=False)
        work = work_for_one_run(folder, first, learning.callback)
        return TrajectoryPolicy(work, self._run.guard, max_labels)

    def _on_stop(self, calculator: UncertainCalculator, outcome: Outcome) -> str:
        return write_to_label(calculator, outcome.atoms, Path("stopped"), self._run.to_label)[1]


def _check_log(log: Path, script: Path) -> None:
    """LAMMPS empties its log first of all, so that must be no script, model or data file."""
    if log.resolve() == script.resolve():
        raise InputError(f"{log} is the script; choose another --log")
    if log.is_file():
        with log.open("rb") as stream:
            beginning = stream.read(len(LOG_BEGINS))
        if not LOG_BEGINS.startswith(beginning):
            raise InputError(f"{log} exists, and is no log of LAMMPS; choose another --log")
