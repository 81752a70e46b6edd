"""Running a LAMMPS script with a model as its pair style. This is the work of ``ase-uq lammps``.

A guard watches the model's error bars, and stops the script's runs when the forces become
unreliable. With an oracle, which is a reference calculator, the run instead labels structures
there, retrains and goes on. The coupling to LAMMPS itself is in `ase_uq.lammps`.
"""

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
    attach_checked_model,
    check_accuracy,
    check_model,
    check_version,
    opened,
)
from ase_uq.lammps.ranks import communicator
from ase_uq.lammps.script import check_script, run_script
from ase_uq.lammps.watch import Watch
from ase_uq.learning.md.trajectory_policy import TrajectoryPolicy, check_can_learn_on_the_fly
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.summary import Summary
from ase_uq.learning.work import Callback, Start
from ase_uq.reference.labelling import Labelling
from ase_uq.runtime.sizes import BUDGET
from ase_uq.workflows.md import work_for_one_run, write_to_label

LOG_FIRST_BYTES = b"LAMMPS ("
"""How every log file of LAMMPS begins."""


@dataclass(frozen=True)
class LearningOptions:
    """How a LAMMPS run learns on the fly."""

    labelling: Labelling
    """The oracle, and how its jobs are run."""
    start: Start
    """The model's data and the options of its training. The script names the model itself."""
    directory: Path
    """The run folder, which keeps the labels and the models."""
    max_labels: int | None
    """The budget of jobs. None means that of the folder's earlier run, or else the default."""
    callback: Callback | None
    """Called after each round of labelling and retraining."""


@dataclass(frozen=True)
class LammpsRun:
    """A LAMMPS input script, and the options with which it is run."""

    script: Path
    guard: Guard | None
    """The limits at which the run stops. With None, bars are computed and nothing stops it."""
    to_label: Labelling
    """How the structures to label are written out after a stop."""
    learning: Callable[[], AbstractContextManager[LearningOptions]] | None = None
    """Sets up on-the-fly learning. Only the first MPI rank calls it, since it reads data and may
    start workers."""
    every: int = 10
    """The steps between two computations of the error bars."""
    # Whether the model runs in float32, which saves about 40% of the time.
    single_precision: bool = False
    log: Path = Path("log.lammps")
    variables: Sequence[Sequence[str]] = ()
    """Pairs of a name and a value, as for ``lmp -var``."""


class LammpsOutcome(NamedTuple):
    """How a script ended."""

    stopped: bool
    """Whether the guard ended any of its runs."""
    learning: Summary | None
    """What was learned. It is None without an oracle, and on all MPI ranks but the first."""


def run_lammps(run: LammpsRun) -> LammpsOutcome:
    """Run a script that names ``pair_style ase_uq``. Every rank calls this."""
    check_script(run.script)
    _check_log(run.log, run.script)
    try:
        from lammps import lammps
    except ImportError:
        raise MissingPackageError(f"this needs LAMMPS's Python module; {INSTALL}") from None
    variables = []
    for name_and_value in run.variables:
        variables += ["-var", *name_and_value]
    with ExitStack() as stack:
        lmp = lammps(cmdargs=["-log", str(run.log), *variables])
        stack.callback(lmp.close)
        check_version(lmp)
        styles = _PairStyles(lmp, run, stack)
        try:
            run_script(lmp, run.script, styles.attach)
        except Exception as error:
            # An error within the pair style reaches here only as a general failure of LAMMPS.
            if styles.latest and styles.latest.error:
                raise styles.latest.error from None
            if not _is_lammps_error(error):
                raise
            if not styles.stopped:  # after a stop, a script may well miss the results of its runs
                raise InputError(f"LAMMPS: {error}") from None
        return styles.conclude()


def _is_lammps_error(error: Exception) -> bool:
    """Tell whether LAMMPS raised it: as a bare `Exception`, or as a class of its module."""
    return type(error) is Exception or type(error).__module__.startswith("lammps")


class _PairStyles:
    """Sets up a pair style for each ``pair_coeff`` line of the script.

    All of them share one `Watch`, which applies the guard and does the learning. ``latest`` is the
    pair style of the most recent line.
    """

    def __init__(self, lmp: Any, run: LammpsRun, stack: ExitStack) -> None:
        self._lmp = lmp
        self._run = run
        self._stack = stack
        self._watch = None
        if run.guard:
            self._watch = Watch(
                run.guard,
                communicator(lmp),
                # A stop writes its structures to the working directory.
                Path(),
                ends_all_runs=True,
                on_stop=self._write_structures_to_label,
            )
        self._first_fingerprint = ""
        self.latest: Any = None

    @property
    def stopped(self) -> bool:
        """Whether the guard has stopped any run."""
        return bool(self._watch and self._watch.stops)

    def attach(self, model: str, elements: list[str]) -> None:
        """Open the model of a ``pair_coeff`` line, check it, and make it LAMMPS's pair style."""
        run = self._run
        watch = self._watch
        calculator = opened(model)
        check_model(calculator, elements, run.guard, run.every)
        self._first_fingerprint = self._first_fingerprint or calculator.potential.fingerprint
        if watch and run.learning:
            if calculator.potential.fingerprint != self._first_fingerprint:
                raise InputError("with --oracle, all pair_coeff lines must name the same model")
            watch.learning = watch.learning or OnTheFlyLearning(
                watch.ranks, lambda: self._learning_policy(calculator)
            )
        else:
            check_accuracy(calculator, run.guard)
        self.latest = attach_checked_model(
            self._lmp, calculator, elements, watch, run.every, run.single_precision
        )

    def conclude(self) -> LammpsOutcome:
        """Return how the script ended. With an oracle, audit the run against it first."""
        if not self.latest:
            raise InputError(f"{self._run.script} never came to 'pair_style ase_uq'")
        summary = None
        if self._watch and self._watch.learning:
            summary = self._watch.learning.conclude(finished=not self.stopped)
        is_first_rank = self._lmp.extract_setting("world_rank") == 0
        return LammpsOutcome(self.stopped, summary if is_first_rank else None)

    def _learning_policy(self, calculator: UncertainCalculator) -> TrajectoryPolicy:
        """Open the run folder, and return what decides when to label and retrain."""
        assert self._run.learning is not None
        assert self._run.guard is not None
        learning = self._stack.enter_context(self._run.learning())
        folder = RunFolder(learning.directory, learning.labelling)
        max_labels = learning.max_labels or folder.section("md").get("max_labels", BUDGET)
        check_can_learn_on_the_fly(calculator, max_labels)
        # The model may come without its training data. Similar structures are then generated from
        # it.
        start = replace(learning.start, calc=calculator, needs_data=False)
        work = work_for_one_run(folder, start, learning.callback)
        return TrajectoryPolicy(work, self._run.guard, max_labels)

    def _write_structures_to_label(self, calculator: UncertainCalculator, outcome: Outcome) -> str:
        """Write out what to label of the structure that stopped a run, and return a note on it."""
        _, note = write_to_label(calculator, outcome.atoms, Path("stopped"), self._run.to_label)
        return note


def _check_log(log: Path, script: Path) -> None:
    """Refuse a log path that holds anything but an earlier log, since LAMMPS would empty it."""
    if log.resolve() == script.resolve():
        raise InputError(f"{log} is the script; choose another --log")
    if log.is_file():
        with log.open("rb") as stream:
            beginning = stream.read(len(LOG_FIRST_BYTES))
        if not LOG_FIRST_BYTES.startswith(beginning):
            raise InputError(f"{log} exists, and is no log of LAMMPS; choose another --log")
