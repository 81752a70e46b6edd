"""`audit`: label a random sample of a run's frames, to test its bars and calibrate new ones.

Bars that are calibrated on a complete random sample are a "promise": the conformal guarantee holds
for the frames of that run. The labels are kept in a run folder, so an audit can be resumed or
enlarged.

To label a frame is to compute it with the oracle, which is the reference calculator. A label that
looks wrong is "held back": it is stored, but not used until the user accepts it.
"""

from __future__ import annotations

import heapq
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import accepted, naming, with_results
from ase_uq.data.reading import Source, stream_structures
from ase_uq.errors import HeldBackWarning, InputError, NearCopiesWarning
from ase_uq.evaluation.evaluation import Evaluation, evaluate
from ase_uq.learning.checking import Sample
from ase_uq.learning.first_model import first_model
from ase_uq.learning.places import random_cell
from ase_uq.learning.run import becomes_a_base
from ase_uq.learning.storage.folder import CALIBRATION, RunFolder
from ase_uq.learning.storage.questions import add_round, asking, default_folder, holds_any
from ase_uq.learning.storage.records import Plan
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.reference.same_oracle import same_oracle
from ase_uq.reference.store import Delivery, held_back_note, waiting_note
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import PathLike
from ase_uq.structures.electronic_state import check_one_state
from ase_uq.structures.geometry import check_geometry
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.conformal.quantile import require_scores, scores_needed

DEFAULT_FOLDER = "ase-uq-audit"
"""The name of the audit's run folder, if the user gives none."""
DEFAULT_LABEL_COUNT = 40
"""How many frames are labelled, if the user does not say."""
FEWEST_FITTING_LABELS = 2
"""At least this many labels fit a pretrained model to the reference, and so cannot calibrate it."""


@dataclass(frozen=True)
class Audit:
    """What an audit found.

    ``evaluation`` and ``calculator`` are None until enough structures have a label.
    """

    evaluation: Evaluation | None
    """The true errors of the sample, beside the bars that the run had."""
    calculator: UncertainCalculator | None
    """The same potential unless it was ``tuned``, with bars calibrated on the sample."""
    labelled: list[Atoms] = field(repr=False)
    """The labelled frames. Each has its index in the run as ``info["frame"]``."""
    directory: Path
    """The folder that keeps the labels."""
    waiting: list[Atoms] = field(repr=False)
    """Structures that were written out and have no result yet, each with ``info["file"]``."""
    missing: int = 0
    """How many of the drawn frames have no label, because their jobs failed or still wait."""
    tuned: int = 0
    """How many of the labels tuned a pretrained model. The new bars come from the others."""
    doubts: Sequence[str] = ()
    """Why the new bars are only an estimate."""

    @property
    def promise(self) -> bool:
        """Whether the new bars are a promise for the frames of this run."""
        return self.calculator is not None and not self.doubts

    def __str__(self) -> str:
        parts = [] if self.evaluation is None else [self.evaluation.summary()]
        if self.tuned:
            parts.append(
                f"The new model was tuned on {self.tuned} of the labels, and calibrated on the "
                "others. Its bars are for its own energies and forces, so predict the run again."
            )
        if self.promise:
            parts.append("The new bars are a promise for the frames of this run.")
        elif self.calculator is not None:
            parts.append(f"The new bars are only an estimate, since {' and '.join(self.doubts)}.")
        failed = self.missing - len(self.waiting)
        if failed:
            parts.append(f"Audit again to retry the {failed} that failed.")
        if self.waiting:
            parts.append(f"{waiting_note(self.waiting)}.")
        return "\n\n".join(parts)


def audit(
    calc: UncertainCalculator,
    frames: Source,
    oracle: Oracle | str | None = None,
    *,
    labels: int | None = None,
    seed: int | None = None,
    alpha: float | None = None,
    force_coverage: str | None = None,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    max_atoms: int | None = None,
    accept_labels: bool = False,
    tune: bool | None = None,
    max_steps: int | None = None,
    results: Source | None = None,
    format: str | None = None,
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
    labels, seed
        How many frames (40), and the seed of their choice (0). Asking again for more keeps the
        labels so far.
    alpha, force_coverage
        For the old bars and the new. By default they are those of ``calc``.
    directory
        Keeps the labels; the same call resumes, and runs failed jobs again. It remembers the
        settings, ``max_atoms`` and ``format`` for a call that leaves them out. The
        default is ``ase-uq-audit``, with a number for each other run or oracle.
    max_atoms
        Of a larger frame, a small cell around a random atom is labelled. That gives an estimate.
    accept_labels
        Use labels that look as if they cannot be right, instead of refusing them.
    tune, max_steps
        A model from `UncertainCalculator.pretrained` is tuned on half of the labels, for so many
        steps. With ``tune=False``, that half only fits its energy offsets.
    results
        Your own single points of the structures that were written out. ``reading`` goes to
        `read_dataset`.
    """
    if not isinstance(calc, UncertainCalculator):
        raise InputError(f"calc must be an UncertainCalculator, not {type(calc).__name__}")
    labelling = Labelling(oracle, executor, time_limit, max_atoms, format, write_options)
    folder = None if directory is None else RunFolder(directory, labelling)
    bar_settings = {"alpha": alpha, "force_coverage": force_coverage}
    call = _with_remembered(folder, {"labels": labels, "seed": seed, "tune": tune} | bar_settings)
    labels = DEFAULT_LABEL_COUNT if call.get("labels") is None else call["labels"]
    seed = call.get("seed", 0)
    calc = UncertainCalculator.of(calc.model)
    calc.set(**{name: call[name] for name in bar_settings if name in call})
    check_sizes(labels=labels, max_steps=max_steps)
    require_scores(labels, calc.settings.alpha, "labels")
    # Tuning is for a pretrained network whose calibration came with the package.
    can_tune = bool(calc.calibration.shipped_for) and becomes_a_base(calc.potential)
    tune = can_tune and call.get("tune", True)
    if max_steps and not tune:
        raise InputError("max_steps is for tuning, which an audit does only to a pretrained model")
    if results is None and reading:
        raise InputError(f"audit takes no {min(reading)}, unless it reads results")
    max_atoms = folder.store.labelling.max_atoms if folder else max_atoms
    jobs = [
        _job_for_frame(atoms, max_atoms, seed)
        for atoms in _random_frames(calc, frames, labels, seed)
    ]
    _check_sample(calc, [job.atoms for job in jobs], tune)
    folder = folder or default_folder(DEFAULT_FOLDER, labelling, lambda old: holds_any(old, jobs))
    if results is not None and not folder.started:
        raise InputError("to add results, name the directory that the structures were written to")
    with asking(folder), same_oracle(folder.store):
        folder.remember("audit", call)
        if results is not None:
            folder.store.hand_in(results, reading | {"accept_labels": accept_labels})
        delivery = _request_labels(folder, jobs, Judge(calc), accept_labels)
    sample = _labelled_sample(jobs, delivery)
    labelled = [job.atoms for job in sample.labelled]
    if accept_labels:
        labelled = accepted(labelled)
    without_bars = Audit(
        evaluation=None,
        calculator=None,
        labelled=labelled,
        directory=folder.path,
        waiting=delivery.waiting,
        missing=sample.missing,
    )
    fitting, scored = _split_for_fitting(calc, sample.as_calibration())
    if len(scored) < scores_needed(calc.settings.alpha):
        if not delivery.waiting:
            what = f"labels, since {sample.missing} jobs failed (audit again to retry them)"
            require_scores(len(scored), calc.settings.alpha, what)
        return without_bars
    # The promise is for this run, however little it moved.
    with warnings.catch_warnings(action="ignore", category=NearCopiesWarning):
        evaluation = evaluate(calc, labelled)
        if tune:
            budget = {"max_steps": max_steps} if max_steps else {}
            audited = first_model(
                calc.potential, calc.settings, fitting, scored, seed=seed, fit_options=budget
            )
        else:
            audited = UncertainCalculator.of(calc.model.calibrated_on(scored, fitting or None))
    return replace(
        without_bars,
        evaluation=evaluation,
        calculator=audited,
        tuned=len(fitting) if tune else 0,
        doubts=sample.why_no_promise(calc.settings.alpha),
    )


def _with_remembered(folder: RunFolder | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments, with those of the folder's last audit in the place of None."""
    remembered = folder.section("audit") if folder else {}
    return remembered | {name: value for name, value in arguments.items() if value is not None}


def _job_for_frame(atoms: Atoms, max_atoms: int | None, seed: int) -> Job:
    """Return the job for a frame, or for a random small cell of it if it is too large."""
    rng = np.random.default_rng([seed, atoms.info["frame"]])
    return replace(random_cell(atoms, max_atoms, rng), role=CALIBRATION)


def _request_labels(
    folder: RunFolder, jobs: list[Job], judge: Judge, accept_labels: bool
) -> Delivery:
    """Get the jobs' labels, and stop with an error if one looks wrong and is not accepted.

    Such a label cannot just be left out, since that could hide the model's worst error.
    """
    store = folder.store
    new = [job for job, stored in zip(jobs, store.find(jobs), strict=True) if stored is None]
    if new:
        add_round(folder, Plan(task="audit"), new)
    with warnings.catch_warnings(action="ignore", category=HeldBackWarning):
        # With ``essential``, even one failed job is an error if the folder has no label at all.
        delivery = store.request(jobs, judge, essential=True, retry=True)
    if delivery.held_back and accept_labels:
        store.accept(delivery.held_back)
        return store.request(jobs, judge)
    if delivery.held_back:
        note = held_back_note(delivery.held_back, folder.path)
        raise InputError(f"{note}. The audit also takes accept_labels=True (--accept-labels)")
    return delivery


def _labelled_sample(jobs: Sequence[Job], delivery: Delivery) -> Sample:
    """Put the stored labels on this run's frames. Another task may first have asked for them."""
    labelled = []
    for job, stored in zip(jobs, delivery.jobs, strict=True):
        if stored.number in delivery.labels:
            label = delivery.labels[stored.number]
            atoms = with_results(job.atoms, label.results)
            numbering = {"job": label.number, "round": label.round, "role": CALIBRATION}
            atoms.info = label.atoms.info | job.atoms.info | numbering
            labelled.append(replace(label, atoms=atoms, core_atoms=job.core_atoms))
    return Sample(labelled, len(jobs))


def _split_for_fitting(
    calc: UncertainCalculator, sample: list[Atoms]
) -> tuple[list[Atoms], list[Atoms]]:
    """Split the sample into frames that serve as a training set, and frames that calibrate.

    Only a model with a calibration that is shipped with the package needs the former, since that
    knows neither the user's system nor its energy zero.
    """
    if not calc.calibration.shipped_for:
        return [], sample
    spare = len(sample) - scores_needed(calc.settings.alpha)
    count = max(min(len(sample) // 2, spare), FEWEST_FITTING_LABELS)
    return sample[:count], sample[count:]


def _check_sample(calc: UncertainCalculator, sample: list[Atoms], tune: bool) -> None:
    """Refuse a sample that would give no bars, before any of it is paid for."""
    alpha = calc.settings.alpha
    fitting, scored = _split_for_fitting(calc, sample)
    needed = scores_needed(alpha)
    if len(scored) < needed:
        raise InputError(
            f"an audit of a pretrained model needs {needed + FEWEST_FITTING_LABELS} labels "
            f"(--labels) and as many different frames: {needed} for alpha={alpha:g}, and "
            f"{FEWEST_FITTING_LABELS} to fit it to your reference. There are {len(sample)}"
        )
    network = calc.potential.tunable()
    if network:
        for atoms in sample:
            with naming(f"frame {atoms.info['frame']}"):
                network.graph(atoms)  # raises an error if the network cannot take the frame
    if tune or calc.potential.geometry_only or calc.potential.electronic_state:
        check_one_state(calc.potential.electronic_state, audited=sample)
    if calc.settings.unseen_elements == "infinite":
        # Only frames of known elements can calibrate. ``trusted`` is a mask by atomic number.
        known = np.flatnonzero(calc.quantiles.trusted)
        known = np.concatenate([atoms.numbers for atoms in fitting]) if fitting else known
        count = sum(bool(np.isin(atoms.numbers, known).all()) for atoms in scored)
        require_scores(count, alpha, "frames made of elements seen in training")


def _random_frames(calc: UncertainCalculator, frames: Source, count: int, seed: int) -> list[Atoms]:
    """Draw ``count`` distinct frames that a guard trusted and the model was not trained on.

    Each frame gets a random number, and those with the smallest are taken. So a larger ``count``
    gives the same frames and some more.
    """
    trained = calc.calibration.training.keys, calc.potential.training_keys
    seen = {int(key) for keys in trained if keys is not None for key in keys}
    rng = np.random.default_rng(seed)

    def candidates() -> Iterator[tuple[float, int, Atoms]]:
        for index, atoms in enumerate(_stream_frames(frames)):
            key = int(structure_keys([atoms])[0])
            if atoms.info.get("trusted", True) and key not in seen:
                seen.add(key)
                yield rng.random(), index, without_labels(atoms)

    drawn = heapq.nsmallest(count, candidates())
    what = "different frames that are trusted and were not trained on"
    require_scores(len(drawn), calc.settings.alpha, what)
    for _, index, atoms in drawn:
        atoms.info["frame"] = index
        with naming(f"frame {index}"):
            check_geometry(atoms)
    return [atoms for *_, atoms in drawn]


def _stream_frames(source: Source) -> Iterator[Atoms]:
    items: Iterable[Any] = [source] if isinstance(source, str | os.PathLike | Atoms) else source
    for item in items:
        if isinstance(item, Atoms):
            yield item
        else:
            yield from stream_structures([item])
