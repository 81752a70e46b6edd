"""Running one reference calculation (a job) in a folder of its own. A worker calls `run_job`.

The job leaves its result in that folder, and an error of the calculator becomes a result too. The
"oracle" is the function that makes that calculator. With a time limit, the calculation runs in a
forked process that can be killed.
"""

from __future__ import annotations

import errno
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import chdir, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.potentials.pretrained.boxes import right_handed
from ase_uq.potentials.pretrained.state import pass_charge_and_spin
from ase_uq.reference.inputs.oracle import InputCalculator, JobFailed
from ase_uq.reference.jobs import RESULT, JobResult, result_of, store_result, stored_result
from ase_uq.reference.motion import Shape, find_motion
from ase_uq.reference.oracles import Oracle, made_in, teacher_name
from ase_uq.storage.lock import locked

LOCK_FILE = ".ase-uq-lock"
"""The file in a job's folder that is locked while the job runs."""
STARTS = ".ase-uq-starts"
"""The file in a job's folder that grows by one byte each time the job is started."""
MAX_STARTS = 5
"""A job that took its process down with it this often is given up."""
NO_FORCES = (
    "the oracle gives no forces, so its labels are energies only. Ask for them in its input: "
    "tprnfor for Quantum ESPRESSO (and tstress for the stress), or EnGrad for ORCA"
)
"""The note for the user when a result has no forces."""
_LOCK_PATIENCE = 2e6
"""Seconds to wait for a job's lock. That is about the most that SQLite's timeout can hold."""
_GRACE_SECONDS = 2.0
"""How long after the time limit a forked job may take to end itself, before it is killed."""
_POLL_SECONDS = 0.005
"""The pause between two looks at whether a forked job has ended."""
_DISK_FULL_STATUS = 74
"""The exit status with which a forked job reports a full disk, where it cannot store a result."""


def run_job(
    oracle: Oracle,
    atoms: Atoms,
    folder: Path,
    time_limit: float | None,
    settings: Mapping[str, Any] | None = None,
) -> JobResult:
    """Label one structure, unless that has been done.

    The worker itself stores the result, and holds a lock meanwhile. So a label survives the
    death of the driver, and a resumed run waits for a job that is still going.
    """
    folder.mkdir(parents=True, exist_ok=True)
    calculate = partial(_calculate, oracle, atoms, settings or {}, folder)
    if time_limit is None:
        with locked(folder / LOCK_FILE, _LOCK_PATIENCE):
            if _register_start(folder):
                # The working directory belongs to the process, so threads cannot each have one.
                enter_folder = threading.current_thread() is threading.main_thread()
                calculate(enter_folder)
    else:
        _run_in_child(calculate, folder, time_limit)
    result = stored_result(folder)
    assert result is not None
    return result


def forget_start(folder: Path) -> None:
    """Take back the last start of a job that was stopped from outside."""
    if (folder / STARTS).exists() and not (folder / RESULT).exists():
        os.truncate(folder / STARTS, max((folder / STARTS).stat().st_size - 1, 0))


def was_cut_short(folder: Path) -> bool:
    """Tell whether a job without a result has been started before."""
    return (folder / STARTS).exists() and (folder / STARTS).stat().st_size > 0


def _register_start(folder: Path) -> bool:
    """Count one more start, and return whether the job is to be run."""
    if (folder / RESULT).exists():
        return False
    with (folder / STARTS).open("ab") as starts:
        if starts.tell() >= MAX_STARTS:
            store_result(
                folder, JobResult(cause=f"its process died {MAX_STARTS} times while running it")
            )
            return False
        starts.write(b".")
    return True


def _calculate(
    oracle: Oracle, atoms: Atoms, settings: Mapping[str, Any], folder: Path, enter_folder: bool
) -> None:
    """Run the calculator, and store its result or the cause of its failure.

    With ``enter_folder``, the job's folder is the working directory meanwhile. A full disk is no
    fault of the job, so that error is raised.
    """
    start = time.monotonic()
    try:
        atoms = right_handed(atoms)
        sent = atoms.copy()
        calculator = made_in(oracle, folder, enter_folder)
        if settings:
            calculator.set(**settings)
        if not isinstance(calculator, UncertainCalculator):  # that one reads the state itself
            pass_charge_and_spin(calculator, sent, must_arrive=True)
        with chdir(folder) if enter_folder else nullcontext():
            sent.calc = calculator
            result = result_of(sent)
        result = _mapped_back_to_job(result, atoms, sent)
        notes = [NO_FORCES] if result.labels and "forces" not in result.labels else []
        result = replace(result, notes=notes, teacher=teacher_name(oracle, calculator))
        if isinstance(calculator, InputCalculator):
            result = replace(result, info=calculator.label_info)
    except JobFailed as error:
        result = JobResult(cause=str(error))
    except (Exception, SystemExit) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            forget_start(folder)
            raise
        (folder / "ase-uq-traceback.txt").write_text(traceback.format_exc(), encoding="utf-8")
        result = JobResult(cause=f"{type(error).__name__}: {error}")
    store_result(folder, replace(result, seconds=time.monotonic() - start))


def _mapped_back_to_job(result: JobResult, job: Atoms, sent: Atoms) -> JobResult:
    """Undo any sorting, wrapping or turning by the calculator. Any other move is a failure.

    In ASE, a calculator's results belong to the copy of the structure that it holds.
    """
    if result.labels is None:
        return result
    computed = getattr(sent.calc, "atoms", None)
    if not isinstance(computed, Atoms) or len(computed) != len(job):
        computed = sent
    if _is_untouched(job, sent) and _is_untouched(job, computed):
        return result
    # The calculator may have been given the moments in another form.
    asked = Shape(Atoms(job.numbers, job.positions, cell=job.cell, pbc=job.pbc))
    motion = find_motion(asked, Shape(computed))
    if motion is None or find_motion(asked, Shape(sent)) is None:
        return JobResult(cause="the oracle moved the atoms; it must be a single point")
    return JobResult(motion.labels_for(job, computed, result.labels))


def _is_untouched(job: Atoms, atoms: Atoms) -> bool:
    return (
        np.array_equal(job.numbers, atoms.numbers)
        and np.array_equal(job.positions, atoms.positions)
        and np.array_equal(job.cell[job.pbc], atoms.cell[job.pbc])
    )


def _run_in_child(calculate: Callable[[bool], None], folder: Path, limit: float) -> None:
    """Run the calculation in a forked process, and kill that after ``limit`` seconds.

    Only a process can be stopped in compiled code, and a fork needs no pickling.
    """
    with locked(folder / LOCK_FILE, _LOCK_PATIENCE):
        if (folder / RESULT).exists():
            return
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        _child_main(calculate, folder, limit)
    deadline = time.monotonic() + limit + _GRACE_SECONDS
    status = 0
    ended = 0
    try:
        while not ended and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            ended, status = os.waitpid(child, os.WNOHANG)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)  # with any program that the calculator started
        if not ended:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if ended and os.waitstatus_to_exitcode(status) == _DISK_FULL_STATUS:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
    if not (folder / RESULT).exists():
        crash = JobResult(cause=f"its process died with status {os.waitstatus_to_exitcode(status)}")
        store_result(folder, crash if ended else _timeout_result(limit))


def _child_main(calculate: Callable[[bool], None], folder: Path, limit: float) -> NoReturn:
    """Do the work of the forked process, which keeps to the limit even if its parent is killed."""
    try:
        os.setsid()
        with locked(folder / LOCK_FILE, _LOCK_PATIENCE):
            if _register_start(folder):
                # In a new thread: OpenMP hangs in a thread that used it before the fork.
                worker = threading.Thread(target=calculate, args=(True,))
                worker.start()
                worker.join(limit)
                if not (folder / RESULT).exists() and worker.is_alive():
                    store_result(folder, _timeout_result(limit))
                    os.killpg(0, signal.SIGKILL)
                if not (folder / RESULT).exists():  # any other error leaves its cause there
                    os._exit(_DISK_FULL_STATUS)
    finally:
        os._exit(0)


def _timeout_result(limit: float) -> JobResult:
    return JobResult(cause=f"it passed its time limit of {limit:g} s")
