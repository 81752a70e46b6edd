"""`audit`: label a random sample of a run, to test its bars and to make them a promise."""

from __future__ import annotations

import hashlib
import heapq
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import naming
from ase_uq.data.reading import Source, stream_structures
from ase_uq.errors import AseUqWarning, InputError, NearCopiesWarning, RunFolderError, check_counts
from ase_uq.evaluation.evaluation import Evaluation, evaluate
from ase_uq.learning.labelling.labeller import Labeller
from ase_uq.learning.labelling.oracles import Oracle, as_oracle
from ase_uq.learning.sampling import manual
from ase_uq.learning.storage.folder import CALIBRATION, RunFolder
from ase_uq.learning.storage.records import Plan, Record
from ase_uq.storage.files import PathLike, free_name
from ase_uq.structures.geometry import check_geometry
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.conformal.quantile import require_scores, scores_needed


@dataclass(frozen=True)
class Audit:
    """What an audit found. The first two are None until enough structures have a label."""

    evaluation: Evaluation | None
    """The true errors of the sample, beside the bars that the run had."""
    calculator: UncertainCalculator | None
    """The same potential, with bars that are a promise for the frames of this run."""
    labelled: list[Atoms] = field(repr=False)
    """Each has its place in the run as ``info["frame"]``."""
    directory: Path
    waiting: list[Atoms] = field(repr=False)
    """Structures that were written out and have no result yet, each with ``info["file"]``."""

    def __str__(self) -> str:
        parts = [] if self.evaluation is None else [self.evaluation.summary()]
        if self.waiting:
            place = Path(self.waiting[0].info["file"]).parent
            parts.append(f"{len(self.waiting)} structures in {place} wait for a single point.")
        return "\n\n".join(parts)


def audit(
    calc: UncertainCalculator,
    frames: Source,
    oracle: Oracle | str | None = None,
    *,
    labels: int = 40,
    seed: int = 0,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    results: Source | None = None,
    format: str = "extxyz",
    write_options: Mapping[str, Any] | None = None,
    **reading: Any,
) -> Audit:
    """Label random frames of a run, say whether its bars held, and calibrate new ones on them.

    Parameters
    ----------
    calc
        The model that made the run. It is not changed.
    frames
        The run: a trajectory file or a list. Frames that a guard did not trust are left out.
    oracle, executor, time_limit
        As for `ActiveLearner`. Without an oracle, the structures are written out in ``format``,
        with ``write_options`` for ASE's writer.
    labels
        How many frames. Asking again for more keeps the labels so far.
    directory
        Keeps the labels; the same call on it resumes. The default is a new ``ase-uq-audit``.
    results
        Your own single points of the structures that were written out. ``reading`` goes to
        `read_dataset`.
    """
    if not isinstance(calc, UncertainCalculator):
        raise InputError(f"calc must be an UncertainCalculator, not {type(calc).__name__}")
    check_counts(labels=labels)
    require_scores(labels, calc.settings.alpha, "labels")
    manual.check_format(format)
    if results is None and reading:
        raise InputError(f"audit takes no {min(reading)}, unless it reads results")
    labeller = Labeller(as_oracle(oracle), executor, time_limit)
    folder = RunFolder(free_name("ase-uq-audit") if directory is None else directory)
    if results is not None and not folder.started:
        raise InputError("to add results, name the directory that the structures were written to")
    if folder.started and "audit" not in folder.settings:
        raise RunFolderError(f"{folder.path} holds a learning run; give the audit a new folder")
    sample, name = _sample(calc, frames, labels, seed)
    with folder.open():
        folder.agree("audit", {"frames": name, "seed": seed})
        if plan := folder.open_plan():
            folder.finish(Record(plan=plan))
        if new := sample[sum(len(plan.roles) for plan in folder.plans) :]:
            plan = folder.begin(Plan(task="audit"), [(atoms, CALIBRATION) for atoms in new])
            folder.finish(Record(plan=plan))
        jobs = [job for plan in folder.plans for job in folder.jobs(plan)]
        if results is not None:
            for job, result in manual.matched_results(folder, jobs, results, reading):
                folder.commit(job, result)
        if labeller.oracle is not None:
            labeller.label(folder, jobs, essential=True)
        done = folder.labels.keys() | folder.failures.keys()
        open_jobs = [job for job in jobs if job.number not in done]
        waiting = manual.write_jobs(folder, open_jobs, format, write_options or {})
        labelled = folder.labelled()
    if waiting and len(labelled) < scores_needed(calc.settings.alpha):
        return Audit(None, None, labelled, folder.path, waiting)
    if missing := len(jobs) - len(labelled):
        warnings.warn(
            f"{missing} of the {len(jobs)} frames have no label. If those are the odd ones, the "
            "new bars are too narrow",
            AseUqWarning,
            stacklevel=2,
        )
    # The promise is for this run, however little it moved.
    with warnings.catch_warnings(action="ignore", category=NearCopiesWarning):
        evaluation, model = evaluate(calc, labelled), calc.model.calibrated_on(labelled)
    return Audit(evaluation, UncertainCalculator.of(model), labelled, folder.path, waiting)


def _sample(
    calc: UncertainCalculator, frames: Source, count: int, seed: int
) -> tuple[list[Atoms], str]:
    """Return the first frames of a random order that ``count`` does not change, and a digest."""
    trained = calc.calibration.training.keys, calc.potential.training_keys
    seen = {int(key) for keys in trained if keys is not None for key in keys}
    rng, content = np.random.default_rng(seed), hashlib.sha256()

    def candidates() -> Iterator[tuple[float, int, Atoms]]:
        for index, atoms in enumerate(_streamed(frames)):
            content.update(key := structure_keys([atoms])[0])
            if atoms.info.get("trusted", True) and int(key) not in seen:
                seen.add(int(key))
                yield rng.random(), index, without_labels(atoms)

    drawn = heapq.nsmallest(count, candidates())
    what = "different frames that are trusted and were not trained on"
    require_scores(len(drawn), calc.settings.alpha, what)
    for _, index, atoms in drawn:
        atoms.info["frame"] = index
        with naming(f"frame {index}"):
            check_geometry(atoms)
    return [atoms for *_, atoms in drawn], "#" + content.hexdigest()[:16]


def _streamed(source: Source) -> Iterator[Atoms]:
    items: Iterable[Any] = [source] if isinstance(source, str | os.PathLike | Atoms) else source
    for item in items:
        yield from [item] if isinstance(item, Atoms) else stream_structures([item])
