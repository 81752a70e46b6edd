"""`evaluate`: run a calculator on labelled frames, and measure its errors and bars."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.example import Example
from ase_uq.data.label_outliers import check_against_model
from ase_uq.data.labels import as_examples, as_frames, rows_with_energy
from ase_uq.data.theory import check_one_level
from ase_uq.data.writing import check_writable
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.evaluation.accuracy import Accuracy, grouped, names_of
from ase_uq.evaluation.quality import Trial, Tried
from ase_uq.evaluation.records import Details, Figures, Group, Quantity, Subset
from ase_uq.evaluation.report.tables import as_text
from ase_uq.evaluation.report.verdict import verdict
from ase_uq.storage.files import PathLike, json_text, replacing
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.calibration import GroupQuantiles
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.scales.simple import ConstantScale
from ase_uq.uncertainty.scoring import Residuals, Scorer, joined, scored
from ase_uq.uncertainty.signals import Signals

BINS = 4
MOST_TRAINING = 1000
REPORTS = {".html": b'class="verdict"', ".json": b'"verdict": ', ".txt": b"Verdict: "}
"""Each kind of report, and a text that tells it from other files."""


class Evaluation(Figures):
    """The errors and bars of a model on test structures. It prints as a table."""

    @property
    def verdict(self) -> str:
        """Whether to believe the bars, in a few sentences."""
        return verdict(self)

    def todict(self) -> dict[str, Any]:
        """Return all figures and the verdict, as plain types."""
        values = asdict(replace(self, details=None))  # type: ignore[arg-type]
        del values["details"]
        return values | {"verdict": self.verdict}

    def summary(self) -> str:
        """Return the errors, the bars and the verdict, without the subsets and worst structures."""
        return as_text(self, subsets=False)

    def save(self, path: PathLike, title: str = "Error bars") -> None:
        """Write a self-contained .html page with plots, the figures as .json, or a .txt table."""
        check_writable(path, REPORTS)
        file = Path(path).expanduser()
        earlier = file.read_bytes() if file.exists() else b""
        if earlier and REPORTS[file.suffix] not in earlier:
            raise InputError(f"{path} exists, and is no report; choose another name")
        write_report(self, file, title)

    def __str__(self) -> str:
        return as_text(self, subsets=True)


def write_report(evaluation: Evaluation, path: Path, title: str) -> None:
    """Write it in the form that the suffix names, in the place of whatever is there."""
    if path.suffix == ".html":
        from ase_uq.evaluation.report.page import as_html

        text = as_html(evaluation, title)
    else:
        text = json_text(evaluation.todict()) if path.suffix == ".json" else str(evaluation)
    with replacing(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8", errors="replace")


def evaluate(
    calculator: UncertainCalculator,
    frames: Iterable[Atoms],
    *,
    group_by: str | None = None,
    training: Iterable[Atoms] | None = None,
) -> Evaluation:
    """Measure a model's errors and bars on labelled frames.

    Frames that were used to train or calibrate are named and left out. The result prints as tables
    that end in a verdict, and `Evaluation.save` writes a report.

    Parameters
    ----------
    group_by
        A key of ``atoms.info``, or ``"file"``, by which the figures are split. Without it, they are
        split by ``config_type``, or else by file.
    training
        The training frames, to show their error beside the test error. At most 1,000 are scored.
    """
    frames = as_frames(frames, "test")
    examples = as_examples(frames, "test")
    names = np.array(names_of(frames))
    group_by, labels = grouped(frames, group_by)
    calibration = calculator.calibration
    check_one_level([own.atoms for own in examples], calibration.training.level_of_theory)
    rows = rows_with_energy(examples, "test")
    tested = _score(calculator, examples, rows, "test")
    check_against_model(examples, rows, tested.residuals, tested.errors.distances, "test")
    repeated = _seen(calculator, [examples[row] for row in rows])
    repeated |= calibration.training.space.copies(tested.means)
    if repeats := names[rows[repeated]].tolist():
        fate = "their coverage proves nothing" if repeated.all() else "they are left out"
        warnings.warn(
            f"{len(repeats)} of the {len(examples)} test structures were used for calibration or "
            f"training, or are repeats, so {fate} (the first is {repeats[0]})",
            AseUqWarning,
            stacklevel=2,
        )
        if not repeated.all():
            rows = rows[~repeated]
            tested = _score(calculator, examples, rows, "test")
    kept = [examples[row] for row in rows]
    evaluation = _measure(calculator, kept, tested, names[rows].tolist(), labels[rows])
    if training is not None:
        known = as_examples(training, "training")
        rows = rows_with_energy(known, "training")
        rows = np.random.default_rng(0).permutation(rows)[:MOST_TRAINING]
        tested = _score(calculator, known, rows, "training")
        evaluation.errors["training"] = Accuracy(tested.residuals, tested.errors.sizes).errors()
    return replace(
        evaluation,
        reused=len(repeats),
        repeats=repeats,
        all_reused=bool(repeated.all()),
        group_by=group_by,
        shipped_for=calibration.shipped_for,
    )


class _Tested(NamedTuple):
    """What is kept of S test structures once their signals are gone."""

    errors: CalibrationErrors
    residuals: Residuals
    means: np.ndarray
    """(S, D): each structure's mean latent."""
    flagged: np.ndarray
    """(S,): out of distribution."""
    energy: Tried
    constant_energy: Tried
    forces: Tried
    constant_forces: Tried


def _score(
    calculator: UncertainCalculator, examples: list[Example], rows: np.ndarray, role: str
) -> _Tested:
    calibration = calculator.calibration
    settings = calculator.settings
    constant = replace(
        calibration,
        scale=ConstantScale(),
        errors=calibration.errors.unscaled(),
        settings=replace(settings, scale="constant"),
        grouping=None,
    )
    baseline = CalibratedModel(calculator.potential, constant.settings, constant)
    tries = [_trier(model) for model in (calculator.model, baseline)]
    scorer = Scorer(calculator.potential, calibration.training, settings.neighbors, role)
    parts = []
    for signals, residuals in scorer.in_chunks([examples[row] for row in rows], rows):
        errors = scored(calibration.scale, signals, residuals)
        (flagged, energy, forces), (_, *constants) = (trier(signals, errors) for trier in tries)
        tried = energy, constants[0], forces, constants[1]
        parts.append(_Tested(errors, residuals, signals.means, flagged, *tried))
    return joined(parts)


def _trier(model: CalibratedModel) -> Callable[..., tuple[np.ndarray, Tried, Tried]]:
    """Return what gives a chunk's flags, and tries its energy bars and its force bars."""
    alpha = model.settings.alpha

    @cache
    def quantiles(alpha: float) -> GroupQuantiles:
        settings = replace(model.settings, alpha=alpha)
        return model.calibration.quantiles_by_group(model.potential, settings)

    def tried(signals: Signals, errors: CalibrationErrors) -> tuple[np.ndarray, Tried, Tried]:
        bars = model.bars_of(signals)
        energy = Tried.of(errors.energy_errors, lambda a: bars.energy_bars(quantiles(a)), alpha)
        forces = Tried(np.empty(0), np.empty(0))
        if bars.has_forces:
            forces = Tried.of(errors.force_errors, lambda a: bars.force_bars(quantiles(a)), alpha)
        return bars.out_of_distribution, energy, forces

    return tried


def _seen(calculator: UncertainCalculator, examples: list[Example]) -> np.ndarray:
    """Mark (S,) the structures that the model has seen, or that stand earlier in the list."""
    keys = structure_keys(own.atoms for own in examples)
    calibration = calculator.calibration
    known = calibration.keys, calibration.training.keys, calculator.potential.training_keys
    seen = np.isin(keys, np.concatenate([own for own in known if own is not None]))
    return seen | ~np.isin(np.arange(len(keys)), np.unique(keys, return_index=True)[1])


def _measure(
    calculator: UncertainCalculator,
    examples: list[Example],
    tested: _Tested,
    names: list[str],
    kinds: np.ndarray,
) -> Evaluation:
    calibration = calculator.calibration
    settings = calculator.settings
    structures = [example.atoms for example in examples]
    pooled = calculator.quantiles
    scores = tested.errors
    errors = tested.residuals

    def trials(own: Tried, constant: Tried, forces: bool) -> tuple[Trial, Trial]:
        return Trial(scores, own, pooled.rules, forces), Trial(
            scores, constant, pooled.rules, forces
        )

    energy = trials(tested.energy, tested.constant_energy, forces=False)
    forces = None
    labelled = errors.forces[~np.isnan(errors.forces)]
    if pooled.has_forces and len(labelled):
        forces = trials(tested.forces, tested.constant_forces, forces=True)
    labels = np.array([example.energy for example in examples])
    periodic = any(a.pbc.any() for a in structures)
    accuracy = Accuracy(errors, scores.sizes)
    judged = {"energy": energy[0]} | ({"force": forces[0]} if forces else {})
    force_labels = [
        np.full((len(own.atoms), 3), np.nan) if own.forces is None else own.forces
        for own in examples
    ]
    return Evaluation(
        structures=len(examples),
        reused=0,
        calibration_structures=pooled.count,
        alpha=settings.alpha,
        scale=calibration.method,
        force_coverage=settings.force_coverage,
        out_of_distribution=float(tested.flagged.mean()),
        ood_quantile=settings.ood_quantile,
        infinite_bars=int(np.isinf(energy[0].bars).sum()),
        energy=_quantity(errors.energies, *energy),
        forces=forces and _quantity(labelled, *forces),
        details=Details(
            _curves(energy),
            forces and _curves(forces),
            labels,
            errors.energies,
            scores.sizes,
            [atoms.numbers for atoms in structures],
            calibration.errors.distances,
            pooled.distance,
            np.concatenate(force_labels),
            errors.forces,
            kinds,
        ),
        energy_per_atom=_quantity(errors.energies / scores.sizes, *energy, True)
        if periodic
        else None,
        errors={"test": accuracy.errors()},
        groups={
            kind: _group(kinds == kind, accuracy, judged) for kind in np.unique(kinds).tolist()
        },
        worst=accuracy.worst(names, periodic),
    )


def _group(chosen: np.ndarray, accuracy: Accuracy, trials: dict[str, Trial]) -> Group:
    masks = {name: chosen[trial.owners] for name, trial in trials.items()}
    coverage = {name: trials[name].coverage(mask) for name, mask in masks.items() if mask.any()}
    return Group(accuracy.errors(chosen), accuracy.errors(~chosen), coverage)


def _curves(trials: tuple[Trial, Trial]) -> dict[str, np.ndarray]:
    own, constant = trials
    arrays = {name: getattr(own, name) for name in ("errors", "distances", "bars", "curve")}
    return arrays | {"constant_bars": constant.bars, "constant_curve": constant.curve}


def _quantity(errors: np.ndarray, own: Trial, constant: Trial, per_atom: bool = False) -> Quantity:
    def subsets(masks: dict[str, np.ndarray]) -> dict[str, Subset]:
        return {
            name: Subset(own.coverage(mask), constant.coverage(mask))
            for name, mask in masks.items()
            if mask.any()
        }

    scores = own.scores
    elements = {}
    for number in np.unique(scores.numbers):
        atoms = scores.numbers == number  # for energies, the structures that hold the element
        holders = np.isin(own.rows, scores.owners[atoms])
        elements[chemical_symbols[number]] = atoms[own.rows] if own.forces else holders
    return Quantity(
        mae=float(np.mean(abs(errors))),
        rmse=float(np.sqrt(np.mean(errors**2))),
        bar=own.quality(per_atom),
        constant_bar=constant.quality(per_atom),
        by_element=subsets(elements),
        by_size=subsets(_bins(scores.sizes[own.owners], "d")),
        by_distance=subsets(_bins(own.distances, ".3g")),
    )


def _bins(values: np.ndarray, style: str) -> dict[str, np.ndarray]:
    """Return masks of about equal counts, each named for its range. Equal values stay together."""
    edges = np.unique(np.quantile(values, np.linspace(0, 1, BINS + 1)[1:], method="lower"))
    masks: dict[str, np.ndarray] = {}
    for low, high in pairwise([-np.inf, *edges]):
        mask = (low < values) & (values <= high)
        name = " to ".join(dict.fromkeys(format(v, style) for v in (values[mask].min(), high)))
        masks[name] = masks.get(name, False) | mask
    return masks
