"""`build_potential`: from a structure and a reference to a checked, fast potential.

The rounds are those of any active learning, in a run folder. ``building/policy.py`` decides what
each of them labels.
"""

from __future__ import annotations

import filecmp
import math
import shutil
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import check_structure
from ase_uq.data.reading import Source
from ase_uq.errors import InputError
from ase_uq.guard.tolerance import FORCE_TOLERANCE
from ase_uq.learning.md.settings import MDSettings
from ase_uq.learning.run import digest
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.questions import default_folder
from ase_uq.learning.work import Callback, Start, Work
from ase_uq.reference.jobs import JobResult
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import PathLike, replacing
from ase_uq.structures.identity import kind_of
from ase_uq.structures.supercells import FEWEST_ATOMS_FOR_MD
from ase_uq.workflows.building.choices import Conditions
from ase_uq.workflows.building.policy import BuildPolicy
from ase_uq.workflows.building.report import summarise
from ase_uq.workflows.building.result import REPORT_MARKER, Build
from ase_uq.workflows.outputs import check_output

DEFAULT_FOLDER = "ase-uq-build"
DEFAULT_LIMITS: dict[str, Any] = {
    "tolerance": FORCE_TOLERANCE,
    "max_labels": 100,
    "use_sevennet": True,
}
"""The settings that a resume may change, with the values of a new build that names none."""
SMALL_CELL_ATOMS = 32
"""By default, a smaller crystal is repeated up to this many atoms for the reference."""
WHOLE_CELL_ATOMS = 128
"""By default, a structure of up to this many atoms is labelled whole, and a larger one is cut."""


def build_potential(
    atoms: Atoms,
    oracle: Oracle | PathLike | None,
    *,
    temperature: float = 300.0,
    pressure: float | None = None,
    tolerance: float | None = None,
    max_labels: int | None = None,
    max_atoms: int | None = None,
    output: PathLike | None = None,
    force: bool = False,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    seed: int | None = None,
    use_sevennet: bool | None = None,
    guide: UncertainCalculator | None = None,
    fit_options: Mapping[str, Any] | None = None,
    propose: bool = False,
    results: Source | None = None,
    skip_missing: bool = False,
    callback: Callback | None = None,
) -> Build:
    """Train the built-in potential for MD of one system, and check it on fresh labels.

    The same call resumes. A build that has not converged goes on with a larger ``max_labels``.

    Parameters
    ----------
    atoms
        A crystal, a liquid or a molecule. It is not changed.
    oracle, executor, time_limit, seed, fit_options, callback
        As for `ActiveLearner`. The oracle is usually the path of a DFT input.
    temperature, pressure
        The conditions of the runs that the model is for, in K and GPa. Without a pressure, the cell
        is fixed.
    tolerance
        The largest force error of any atom, in eV/Å. The default is the guard's, 1.
    max_labels
        The budget of jobs (100). The build ends sooner once it has converged.
    max_atoms
        The most atoms in a job. The default is the structure's own number, but from 32 to 128.
    output, force
        The model file to write, with its report beside it as .html. Only with ``force`` does it
        replace a file that this build did not write.
    directory
        The run folder. The default is ``ase-uq-build``, with a number for each other build.
    use_sevennet, guide
        Whether SevenNet makes the first structures, if it is installed (True). A ``guide`` is
        another model, which takes its place.
    propose, results, skip_missing
        With ``propose``, the jobs are written out as folders to submit, and not run. Hand in their
        outputs as ``results``. With ``skip_missing``, jobs that still have none count as failed.
    """
    if not isinstance(atoms, Atoms):
        raise InputError(f"the structure must be Atoms, not {type(atoms).__name__}")
    labelling = Labelling(oracle, executor, time_limit, max_atoms)
    labelling.need_oracle("building a potential")
    is_by_hand = propose or results is not None or skip_missing
    labelling = labelling.by_hand() if is_by_hand else labelling
    start = _checked_start(atoms, labelling, temperature, pressure)
    identity = {
        "structure": digest([start], text=repr(kind_of(start))),
        "temperature": float(temperature),
        "pressure": "none" if pressure is None else float(pressure),
    }
    folder = _run_folder(directory, labelling, identity, len(start))
    given = {"tolerance": tolerance, "max_labels": max_labels, "use_sevennet": use_sevennet}
    conditions = Conditions(temperature, pressure, **_limits(folder, given))
    if output is not None:
        _check_outputs(Path(output).expanduser(), force, folder)
    if results is not None and not folder.started:
        raise InputError(f"nothing has been proposed in {folder.path}")

    work = Work(folder, Start(fit_options=fit_options, seed=seed), callback)
    work.prepare_to_learn([start])
    policy = BuildPolicy(work.run, start, conditions, guide)
    policy.check_budget()
    with work.on("build"):
        folder.agree("build", asdict(conditions) | identity, free=list(DEFAULT_LIMITS))
        _take_results(work, results, skip_missing)
        for _ in work.rounds(policy, by_hand=is_by_hand):
            pass
        build = summarise(policy, work.waiting)
    if output is not None and build.calculator is not None:
        _write_outputs(build, work.model_path, Path(output).expanduser())
    return build


def report_path(output: Path) -> Path:
    """Return where the report of this model file goes."""
    return output.with_suffix(".html")


def _checked_start(
    atoms: Atoms, labelling: Labelling, temperature: float, pressure: float | None
) -> Atoms:
    """Return the structure that the runs start from, if the conditions can apply to it."""
    if not 0 < temperature < math.inf:
        raise InputError(f"the temperature must be above zero, not {temperature}")
    start = labelling.in_state_of_input(without_labels(atoms))
    start.arrays.pop("momenta", None)
    check_structure(start)
    labelling.check_covers(start)
    # A crystal's cell may be too small for MD. It is repeated before any is run.
    repeated = (
        start.repeat(np.where(start.pbc, 2, 1)) if len(start) < FEWEST_ATOMS_FOR_MD else start
    )
    settings = {"temperature": temperature, "pressure": pressure}
    MDSettings.resolved(settings, [start], FORCE_TOLERANCE).check_can_run(repeated)
    return start


def _run_folder(
    directory: PathLike | None, labelling: Labelling, identity: Mapping[str, Any], size: int
) -> RunFolder:
    """Return the build's folder, with the default ``max_atoms`` for a structure of this size."""

    def is_this_build(folder: RunFolder) -> bool:
        return identity.items() <= folder.section("build").items()

    if directory is None:
        folder = default_folder(DEFAULT_FOLDER, labelling, is_this_build)
    else:
        folder = RunFolder(directory, labelling)
    if folder.store.labelling.max_atoms is None:
        max_atoms = min(max(size, SMALL_CELL_ATOMS), WHOLE_CELL_ATOMS)
        folder.store.labelling = replace(folder.store.labelling, max_atoms=max_atoms)
    return folder


def _limits(folder: RunFolder, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a resume may change: as given, as stored, or else the defaults."""
    stored = DEFAULT_LIMITS | folder.section("build")
    limits = {name: stored[name] if value is None else value for name, value in given.items()}
    check_sizes(max_labels=limits["max_labels"])
    if not 0 < limits["tolerance"] < math.inf:
        raise InputError(f"the tolerance must be above zero, not {limits['tolerance']}")
    return limits


def _take_results(work: Work, results: Source | None, skip_missing: bool) -> None:
    """Store the results that the user has computed, and give up on the others if so asked."""
    store = work.store
    if results is not None:
        store.hand_in(results, {})
    plan = work.folder.open_plan()
    if skip_missing and plan:
        settled = store.labels.keys() | store.failures.keys()
        missing = [job for job in work.folder.jobs(plan) if job.number not in settled]
        if len(missing) == len(plan.jobs):
            raise InputError(f"no job of round {plan.round} has a result, so none can be skipped")
        store.commit([(job, JobResult(cause="no result was handed in")) for job in missing])


def _check_outputs(output: Path, force: bool, folder: RunFolder) -> None:
    """Refuse to replace a model or a report that is not from this build."""
    report = report_path(output)
    if report == output:
        raise InputError(f"{output} is the name of the report; name the model, as in model.uq")
    models = folder.path.glob("rounds/*/model.uq")
    is_own = output.is_file() and any(filecmp.cmp(output, path, shallow=False) for path in models)
    check_output(output, force or is_own)
    is_report = report.is_file() and REPORT_MARKER.encode() in report.read_bytes()
    check_output(report, force or is_report)


def _write_outputs(build: Build, model: Path, output: Path) -> None:
    with replacing(output) as scratch:
        shutil.copyfile(model, scratch)
    with replacing(report_path(output)) as scratch:
        scratch.write_text(build.as_html(output.name), encoding="utf-8", errors="replace")
