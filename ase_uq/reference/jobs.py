"""One reference calculation, in its own folder. This is what runs on a worker."""

from __future__ import annotations

import errno
import os
import signal
import threading
import time
import traceback
import warnings
from contextlib import chdir, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from ase import Atoms
from ase.geometry import find_mic
from ase.io.jsonio import write_json

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.example import is_left_out
from ase_uq.data.labels import attached_results, checked_labels
from ase_uq.errors import InputError
from ase_uq.learning.storage.folder import RESULT, JobResult, stored_result
from ase_uq.potentials.pretrained.hooks import parts
from ase_uq.potentials.pretrained.state import pass_state
from ase_uq.reference.oracles import Oracle, made_in, teacher_name
from ase_uq.storage.files import replacing
from ase_uq.storage.lock import locked

LOCK, STARTS = ".ase-uq-lock", ".ase-uq-starts"
MAX_STARTS = 5
"""A job that took its process down with it this often is given up."""
NO_FORCES = (
    "the oracle gives no forces, so its labels are energies only. Ask for them in its input: "
    "tprnfor for Quantum ESPRESSO (and tstress for the stress), or EnGrad for ORCA"
)
_PATIENCE = 2e6  # seconds; about the most that SQLite's timeout can hold
_GRACE = 2.0
_DISK_FULL = 74
"""The status with which a forked job says so."""


def result_of(atoms: Atoms) -> JobResult:
    """Return what the atoms' calculator gives, if it is fit to train on."""
    try:
        labels = checked_labels(attached_results(atoms), len(atoms))
    except InputError as error:
        return JobResult(cause=str(error))
    if "energy" not in labels:
        return JobResult(cause="the energy label is missing")
    if is_left_out(atoms) or not _converged(atoms.calc):
        return JobResult(cause="it did not converge")
    return JobResult(labels)


def run_job(oracle: Oracle, atoms: Atoms, folder: Path, time_limit: float | None) -> JobResult:
    """Label one structure, unless that has been done.

    The worker itself stores the result, and holds a lock meanwhile. So a label survives the
    death of the driver, and a resumed run waits for a job that is still going.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if time_limit is None:
        with locked(folder / LOCK, _PATIENCE):
            if _start(folder):
                # The working directory belongs to the process, so threads cannot each have one.
                own = threading.current_thread() is threading.main_thread()
                _calculate(oracle, atoms, folder, own)
    else:
        _run_in_child(oracle, atoms, folder, time_limit)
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


def _start(folder: Path) -> bool:
    """Count one more start, and return whether the job is to be run."""
    if (folder / RESULT).exists():
        return False
    with (folder / STARTS).open("ab") as starts:
        if starts.tell() >= MAX_STARTS:
            _store(folder, JobResult(cause=f"its process died {MAX_STARTS} times while running it"))
            return False
        starts.write(b".")
    return True


def _calculate(oracle: Oracle, atoms: Atoms, folder: Path, enter: bool) -> None:
    try:
        own, calculator = atoms.copy(), made_in(oracle, folder, enter)
        if not isinstance(calculator, UncertainCalculator):  # which sees to the state itself
            pass_state(calculator, own, must_arrive=True)
        notes = []
        with chdir(folder) if enter else nullcontext():
            own.calc = calculator
            result = result_of(own)
        if moved := _moved(atoms, own, getattr(calculator, "atoms", None)):
            cause = f"the oracle moved the atoms by {moved:.2g} Å; it must be a single point"
            result = JobResult(cause=cause)
        elif result.labels and "forces" not in result.labels:
            notes.append(NO_FORCES)
        result = replace(result, notes=notes, teacher=teacher_name(oracle, calculator))
    except (Exception, SystemExit) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            forget_start(folder)
            raise
        (folder / "ase-uq-traceback.txt").write_text(traceback.format_exc(), encoding="utf-8")
        result = JobResult(cause=f"{type(error).__name__}: {error}")
    _store(folder, result)


def _moved(before: Atoms, *after: Atoms | None) -> float:
    """Return how far in Å an atom or the cell is from where it was sent, beyond rounding."""
    gaps = [0.0]
    for atoms in after:
        if isinstance(atoms, Atoms) and np.array_equal(atoms.numbers, before.numbers):
            way = atoms.positions - before.positions
            gaps.append(find_mic(way, before.cell, before.pbc)[1].max() if way.any() else 0.0)
            gaps.append(abs(atoms.cell.array - before.cell.array)[before.pbc].max(initial=0))
    return max(gaps) * (max(gaps) > 1e-3)


def _store(folder: Path, result: JobResult) -> None:
    with replacing(folder / RESULT) as scratch:
        write_json(scratch, asdict(result))


def _converged(calculator: Any) -> bool:
    flag = getattr(calculator, "converged", None)
    flag = getattr(calculator, "results", {}).get("converged", flag() if callable(flag) else flag)
    return (flag is None or bool(flag)) and all(map(_converged, parts(calculator)))


def _run_in_child(oracle: Oracle, atoms: Atoms, folder: Path, limit: float) -> None:
    """Fork, since only a process can be stopped in compiled code, and a fork needs no pickling."""
    with locked(folder / LOCK, _PATIENCE):
        if (folder / RESULT).exists():
            return
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        _be_the_child(oracle, atoms, folder, limit)
    deadline, status, ended = time.monotonic() + limit + _GRACE, 0, 0
    try:
        while not ended and time.monotonic() < deadline:
            time.sleep(0.005)
            ended, status = os.waitpid(child, os.WNOHANG)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)  # with any program that the calculator started
        if not ended:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if ended and os.waitstatus_to_exitcode(status) == _DISK_FULL:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
    if not (folder / RESULT).exists():
        crash = JobResult(cause=f"its process died with status {os.waitstatus_to_exitcode(status)}")
        _store(folder, crash if ended else _too_slow(limit))


def _be_the_child(oracle: Oracle, atoms: Atoms, folder: Path, limit: float) -> NoReturn:
    """Keep to the limit even if the parent is killed."""
    try:
        os.setsid()
        with locked(folder / LOCK, _PATIENCE):
            if _start(folder):
                # In a new thread: OpenMP hangs in a thread that used it before the fork.
                worker = threading.Thread(target=_calculate, args=(oracle, atoms, folder, True))
                worker.start()
                worker.join(limit)
                if not (folder / RESULT).exists() and worker.is_alive():
                    _store(folder, _too_slow(limit))
                    os.killpg(0, signal.SIGKILL)
                if not (folder / RESULT).exists():  # any other error leaves its cause there
                    os._exit(_DISK_FULL)
    finally:
        os._exit(0)


def _too_slow(limit: float) -> JobResult:
    return JobResult(cause=f"it passed its time limit of {limit:g} s")
