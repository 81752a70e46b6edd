"""`audit`: label a random sample of a run, to test its bars and to make them a promise."""

from __future__ import annotations

import hashlib
import heapq
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import accepted, naming, with_results
from ase_uq.data.reading import Source, stream_structures
from ase_uq.data.splitting import RUN_KEYS
from ase_uq.errors import InputError, NearCopiesWarning, RunFolderError
from ase_uq.evaluation.evaluation import Evaluation, evaluate
from ase_uq.learning.places import is_too_large, random_cell
from ase_uq.learning.pool import manual
from ase_uq.learning.run import becomes_a_base, learning_form
from ase_uq.learning.sizes import check_max_atoms, check_sizes
from ase_uq.learning.storage.folder import CALIBRATION
from ase_uq.learning.storage.records import Plan, Record
from ase_uq.reference.labeller import Labeller, forget_failures
from ase_uq.reference.oracles import Oracle, as_oracle
from ase_uq.reference.same_oracle import folder_for, same_oracle
from ase_uq.storage.files import PathLike
from ase_uq.structures.cutting.cutter import CORE
from ase_uq.structures.electronic_state import check_one_state
from ase_uq.structures.geometry import charge_and_spin, check_geometry
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.conformal.quantile import require_scores, scores_needed
from ase_uq.uncertainty.model import CalibratedModel

FOLDER = "ase-uq-audit"
FEWEST_ASIDE = 2
"""Labels that fit a pretrained model to the reference, and so cannot calibrate it."""


@dataclass(frozen=True)
class Audit:
    """What an audit found. The first two are None until enough structures have a label."""

    evaluation: Evaluation | None
    """The true errors of the sample, beside the bars that the run had."""
    calculator: UncertainCalculator | None
    """The same potential unless it was ``tuned``, with bars calibrated on the sample."""
    labelled: list[Atoms] = field(repr=False)
    """Each has its place in the run as ``info["frame"]``."""
    directory: Path
    waiting: list[Atoms] = field(repr=False)
    """Structures that were written out and have no result yet, each with ``info["file"]``."""
    missing: int = 0
    """How many of the drawn frames have no label, because their jobs failed or still wait."""
    tuned: int = 0
    """How many of the labels tuned a pretrained model. The new bars come from the others."""

    @property
    def promise(self) -> bool:
        """Whether the new bars are a promise for the frames of this run.

        The frames without a label may be the odd ones, so the rest are no random sample. Nor are
        cut cells the run's own frames.
        """
        return self.calculator is not None and not self.missing and not self._is_cut

    @property
    def _is_cut(self) -> bool:
        return any(CORE in atoms.info for atoms in self.labelled)

    def __str__(self) -> str:
        parts = [] if self.evaluation is None else [self.evaluation.summary()]
        if self.tuned:
            parts.append(
                f"The new model was tuned on {self.tuned} of the labels, and calibrated on the "
                "others. Its bars are for its own energies and forces, so predict the run again."
            )
        if self.promise:
            parts.append("The new bars are a promise for the frames of this run.")
        elif self.calculator is not None and not self.missing:
            parts.append(
                "The labels are of small cells that were cut from the frames. So the new bars are "
                "an estimate, and speak for the run's forces more than for its energies."
            )
        elif self.calculator is not None:
            drawn = self.missing + len(self.labelled)
            parts.append(
                f"{self.missing} of the {drawn} frames have no label, so the new bars are only an "
                "estimate."
            )
        if failed := self.missing - len(self.waiting):
            parts.append(f"Audit again to retry the {failed} that failed.")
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
    max_atoms: int | None = None,
    accept_labels: bool = False,
    tune: bool = True,
    max_steps: int | None = None,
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
        Keeps the labels; the same call resumes, and runs failed jobs again. The default is
        ``ase-uq-audit``, with a number for each other run, seed or oracle.
    max_atoms
        Of a larger frame, a small cell around a random atom is labelled. That gives an estimate.
    accept_labels
        Use labels that look as if they cannot be right, instead of refusing them.
    tune, max_steps
        A model from `UncertainCalculator.pretrained` is tuned on half of the labels, for so many
        steps. Without ``tune``, that half only fits its energy offsets.
    results
        Your own single points of the structures that were written out. ``reading`` goes to
        `read_dataset`.
    """
    if not isinstance(calc, UncertainCalculator):
        raise InputError(f"calc must be an UncertainCalculator, not {type(calc).__name__}")
    check_sizes(labels=labels, max_steps=max_steps)
    check_max_atoms(max_atoms)
    require_scores(labels, calc.settings.alpha, "labels")
    tune = tune and bool(calc.calibration.shipped_for) and becomes_a_base(calc.potential)
    if max_steps and not tune:
        raise InputError("max_steps is for tuning, which an audit does only to a pretrained model")
    manual.check_format(format)
    if results is None and reading:
        raise InputError(f"audit takes no {min(reading)}, unless it reads results")
    labeller = Labeller(as_oracle(oracle), executor, time_limit)
    sample, draw = _sample(calc, frames, labels, seed)
    if any(is_too_large(atoms, max_atoms) for atoms in sample):
        draw["max_atoms"] = max_atoms
        places = (np.random.default_rng([seed, atoms.info["frame"]]) for atoms in sample)
        sample = [random_cell(own, max_atoms, rng) for own, rng in zip(sample, places, strict=True)]
    _check_sample(calc, sample, tune)
    folder = folder_for("audit", draw, labeller, FOLDER, directory)
    if results is not None and not folder.started:
        raise InputError("to add results, name the directory that the structures were written to")
    with folder.open(), ExitStack() as stack:
        if folder.started and folder.settings["audit"].get("max_atoms") != draw.get("max_atoms"):
            raise RunFolderError(
                f"{folder.path} was begun with another max_atoms; use a new folder"
            )
        folder.agree("audit", draw)
        stack.enter_context(same_oracle(folder, labeller))
        if plan := folder.open_plan():
            folder.finish(Record(plan=plan))
        if new := sample[sum(len(plan.roles) for plan in folder.plans) :]:
            plan = folder.begin(Plan(task="audit"), [(atoms, CALIBRATION) for atoms in new])
            folder.finish(Record(plan=plan))
        jobs = [job for plan in folder.plans for job in folder.jobs(plan)]
        failed = folder.failures
        forget_failures(folder, [job for job in jobs if job.number in failed])
        if results is not None:
            reading["accept_labels"] = accept_labels
            for job, result in manual.matched_results(folder, jobs, results, reading):
                folder.commit(job, result)
        if labeller.oracle is not None:
            labeller.label(folder, jobs, essential=True)
        done = folder.labels.keys() | folder.failures.keys()
        open_jobs = [job for job in jobs if job.number not in done]
        waiting = manual.write_jobs(folder, open_jobs, format, write_options or {})
        labelled = folder.labelled()
    if accept_labels:
        labelled = accepted(labelled)
    missing = len(jobs) - len(labelled)
    aside, scored = _divided(calc, list(map(_alone, labelled)))
    if len(scored) < scores_needed(calc.settings.alpha):
        if not waiting:
            what = f"labels, since {missing} jobs failed (audit again to retry them)"
            require_scores(len(scored), calc.settings.alpha, what)
        return Audit(None, None, labelled, folder.path, waiting, missing)
    # The promise is for this run, however little it moved.
    with warnings.catch_warnings(action="ignore", category=NearCopiesWarning):
        evaluation = evaluate(calc, labelled)
        model = calc.model
        if tune:
            model = CalibratedModel(learning_form(calc.potential, seed), calc.settings)
            budget: dict[str, Any] = {"max_steps": max_steps} if max_steps else {}
            model.potential.retrain(aside, [], **budget)
        audited = UncertainCalculator.of(model.calibrated_on(scored, aside or None))
    return Audit(evaluation, audited, labelled, folder.path, waiting, missing, len(aside) * tune)


def _divided(calc: UncertainCalculator, sample: list[Atoms]) -> tuple[list[Atoms], list[Atoms]]:
    """Return the frames that serve as a training set, and those that set the quantiles.

    Only a shipped calibration needs the former: it knows neither the system nor its energy zero.
    """
    if not calc.calibration.shipped_for:
        return [], sample
    spare = len(sample) - scores_needed(calc.settings.alpha)
    count = max(min(len(sample) // 2, spare), FEWEST_ASIDE)
    return sample[:count], sample[count:]


def _check_sample(calc: UncertainCalculator, sample: list[Atoms], tune: bool) -> None:
    """Refuse a sample that would give no bars, before any of it is paid for."""
    alpha, (aside, scored) = calc.settings.alpha, _divided(calc, sample)
    if len(scored) < (needed := scores_needed(alpha)):
        raise InputError(
            f"an audit of a pretrained model needs {needed + FEWEST_ASIDE} labels (--labels) and "
            f"as many different frames: {needed} for alpha={alpha:g}, and {FEWEST_ASIDE} to fit "
            f"it to your reference. There are {len(sample)}"
        )
    if network := calc.potential.tunable():
        for atoms in sample:
            with naming(f"frame {atoms.info['frame']}"):
                network.graph(atoms)
    if tune or calc.potential.geometry_only or calc.potential.electronic_state:
        check_one_state(calc.potential.electronic_state, audited=sample)
    if calc.settings.unseen_elements == "infinite":
        known = np.flatnonzero(calc.quantiles.trusted)
        known = np.concatenate([atoms.numbers for atoms in aside]) if aside else known
        count = sum(bool(np.isin(atoms.numbers, known).all()) for atoms in scored)
        require_scores(count, alpha, "frames made of elements seen in training")


def _alone(atoms: Atoms) -> Atoms:
    """Return a copy that names no run. Frames that were drawn at random each count as one."""
    own = with_results(atoms, atoms.calc.results)
    own.info = {key: value for key, value in own.info.items() if key not in RUN_KEYS}
    return own


def _sample(
    calc: UncertainCalculator, frames: Source, count: int, seed: int
) -> tuple[list[Atoms], dict[str, Any]]:
    """Return the first frames of a random order that ``count`` does not change, and its draw.

    The draw holds all that decides the order: the run, which of its frames count, and the seed.
    """
    trained = calc.calibration.training.keys, calc.potential.training_keys
    seen = {int(key) for keys in trained if keys is not None for key in keys}
    rng, content, eligible = np.random.default_rng(seed), hashlib.sha256(), hashlib.sha256()

    def candidates() -> Iterator[tuple[float, int, Atoms]]:
        for index, atoms in enumerate(_streamed(frames)):
            content.update(key := structure_keys([atoms])[0])
            if atoms.info.get("trusted", True) and int(key) not in seen:
                seen.add(int(key))
                eligible.update(repr((index, charge_and_spin(atoms))).encode())
                yield rng.random(), index, without_labels(atoms)

    drawn = heapq.nsmallest(count, candidates())
    what = "different frames that are trusted and were not trained on"
    require_scores(len(drawn), calc.settings.alpha, what)
    for _, index, atoms in drawn:
        atoms.info["frame"] = index
        with naming(f"frame {index}"):
            check_geometry(atoms)
    digests = {"frames": content, "eligible frames": eligible}
    draw = {name: "#" + own.hexdigest()[:16] for name, own in digests.items()}
    return [atoms for *_, atoms in drawn], draw | {"seed": seed}


def _streamed(source: Source) -> Iterator[Atoms]:
    items: Iterable[Any] = [source] if isinstance(source, str | os.PathLike | Atoms) else source
    for item in items:
        yield from [item] if isinstance(item, Atoms) else stream_structures([item])
