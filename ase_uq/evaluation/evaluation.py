"""`evaluate`: run a calculator on labelled frames, and measure its errors and its error bars.

The bars are compared with a baseline, the "constant bar", which is calibrated on the same data and
is the same for every atom. `records` defines the results, and `report` presents them.

Bars cover a share 1 - α of the errors, and the calibration curve shows the observed against the
stated coverage. A latent distance is the distance from the training set, as the network sees it.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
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
from ase_uq.evaluation.quality import TestedBars, Trial
from ase_uq.evaluation.records import Details, Figures, Group, Quantity, Subset
from ase_uq.evaluation.report.tables import as_text
from ase_uq.evaluation.report.verdict import verdict
from ase_uq.storage.files import PathLike, json_text, replacing
from ase_uq.structures.identity import first_copies, structure_keys
from ase_uq.uncertainty.calibration import GroupQuantiles
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.scales.simple import ConstantScale
from ase_uq.uncertainty.scoring import Residuals, Scorer, joined, scored
from ase_uq.uncertainty.signals import Signals

REPORT_MARKERS = {".html": b'class="verdict"', ".json": b'"verdict": ', ".txt": b"Verdict: "}
"""The suffix of each kind of report, and a text by which such a report is recognised."""


@dataclass(frozen=True)
class EvaluationSettings:
    """How finely an evaluation is broken down, and how much it scores. Set by hand."""

    bins: int = 4
    """Coverage is also given for this many ranges of size and of latent distance."""
    most_training_structures: int = 1000
    """The training error is measured on a random sample of at most this many structures."""


SETTINGS = EvaluationSettings()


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
        check_writable(path, REPORT_MARKERS)
        file = Path(path).expanduser()
        earlier = file.read_bytes() if file.exists() else b""
        if earlier and REPORT_MARKERS[file.suffix] not in earlier:
            raise InputError(f"{path} exists, and is no report; choose another name")
        write_report(self, file, title)

    def __str__(self) -> str:
        return as_text(self, subsets=True)


def write_report(evaluation: Evaluation, path: Path, title: str) -> None:
    """Write a report in the format that the suffix names, replacing any file at ``path``."""
    if path.suffix == ".html":
        from ase_uq.evaluation.report.page import as_html

        text = as_html(evaluation, title)
    elif path.suffix == ".json":
        text = json_text(evaluation.todict())
    else:
        text = str(evaluation)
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
    group_by, groups = grouped(frames, group_by)
    calibration = calculator.calibration
    check_one_level([example.atoms for example in examples], calibration.training.level_of_theory)
    rows = rows_with_energy(examples, "test")
    scored_set = _score(calculator, examples, rows, "test")
    check_against_model(examples, rows, scored_set.residuals, scored_set.errors.distances, "test")
    repeated = _already_seen(calculator, [examples[row] for row in rows])
    # This adds moved or near copies of training structures, which their latents reveal.
    repeated |= calibration.training.space.copies(scored_set.mean_latents)
    repeats = names[rows[repeated]].tolist()
    if repeats:
        _warn_of_repeats(repeats, len(examples), bool(repeated.all()))
        if not repeated.all():
            rows = rows[~repeated]
            scored_set = _score(calculator, examples, rows, "test")
    kept = [examples[row] for row in rows]
    evaluation = _measure(calculator, kept, scored_set, names[rows].tolist(), groups[rows])
    if training is not None:
        training_examples = as_examples(training, "training")
        rows = rows_with_energy(training_examples, "training")
        sample = np.random.default_rng(0).permutation(rows)[: SETTINGS.most_training_structures]
        trained = _score(calculator, training_examples, sample, "training")
        evaluation.errors["training"] = Accuracy(trained.residuals, trained.errors.sizes).errors()
    return replace(
        evaluation,
        reused=len(repeats),
        repeats=repeats,
        all_reused=bool(repeated.all()),
        group_by=group_by,
        shipped_for=calibration.shipped_for,
    )


def _warn_of_repeats(repeats: list[str], total: int, all_repeated: bool) -> None:
    consequence = "their coverage proves nothing" if all_repeated else "they are left out"
    warnings.warn(
        f"{len(repeats)} of the {total} test structures were used for calibration or "
        f"training, or are repeats, so {consequence} (the first is {repeats[0]})",
        AseUqWarning,
        stacklevel=3,
    )


class _ScoredSet(NamedTuple):
    """The errors and bars of S labelled structures."""

    errors: CalibrationErrors
    """The absolute errors and the latent distances."""
    residuals: Residuals
    """The signed errors."""
    mean_latents: np.ndarray
    """(S, D): the mean of each structure's atomic latent vectors."""
    out_of_distribution: np.ndarray
    """(S,): whether each structure is flagged."""
    energy: TestedBars
    constant_energy: TestedBars
    forces: TestedBars
    constant_forces: TestedBars


class _ChunkBars(NamedTuple):
    """One model's flags and bars, for a chunk of structures."""

    out_of_distribution: np.ndarray
    energy: TestedBars
    forces: TestedBars


class _BarTester:
    """Computes a model's bars at every level of the calibration curve, chunk by chunk."""

    def __init__(self, model: CalibratedModel) -> None:
        self._model = model
        self._quantiles_by_alpha: dict[float, GroupQuantiles] = {}

    def test(self, signals: Signals, errors: CalibrationErrors) -> _ChunkBars:
        """Return the bars for a chunk's signals, and which of its errors they cover."""
        bars = self._model.bars_of(signals)

        def energy_bars(alpha: float) -> np.ndarray:
            return bars.energy_bars(self._quantiles(alpha))

        def force_bars(alpha: float) -> np.ndarray:
            return bars.force_bars(self._quantiles(alpha))

        model_alpha = self._model.settings.alpha
        energy = TestedBars.of(errors.energy_errors, energy_bars, model_alpha)
        forces = TestedBars(np.empty(0), np.empty(0))
        if bars.has_forces:
            forces = TestedBars.of(errors.force_errors, force_bars, model_alpha)
        return _ChunkBars(bars.out_of_distribution, energy, forces)

    def _quantiles(self, alpha: float) -> GroupQuantiles:
        """Return the conformal factors for this α. They are computed once for all chunks."""
        if alpha not in self._quantiles_by_alpha:
            model = self._model
            settings = replace(model.settings, alpha=alpha)
            quantiles = model.calibration.quantiles_by_group(model.potential, settings)
            self._quantiles_by_alpha[alpha] = quantiles
        return self._quantiles_by_alpha[alpha]


def _score(
    calculator: UncertainCalculator, examples: list[Example], rows: np.ndarray, role: str
) -> _ScoredSet:
    """Predict the examples in ``rows``, with both kinds of bar. Messages call the set ``role``."""
    calibration = calculator.calibration
    model_tester = _BarTester(calculator.model)
    constant_tester = _BarTester(_with_constant_bars(calculator))
    scorer = Scorer(calculator.potential, calibration.training, calculator.settings.neighbors, role)
    chunks = []
    for signals, residuals in scorer.in_chunks([examples[row] for row in rows], rows):
        errors = scored(calibration.scale, signals, residuals)
        model_bars = model_tester.test(signals, errors)
        constant_bars = constant_tester.test(signals, errors)
        chunks.append(
            _ScoredSet(
                errors=errors,
                residuals=residuals,
                mean_latents=signals.means,
                out_of_distribution=model_bars.out_of_distribution,
                energy=model_bars.energy,
                constant_energy=constant_bars.energy,
                forces=model_bars.forces,
                constant_forces=constant_bars.forces,
            )
        )
    return joined(chunks)


def _with_constant_bars(calculator: UncertainCalculator) -> CalibratedModel:
    """Return the baseline: the same potential and calibration errors, with a constant scale."""
    calibration = calculator.calibration
    constant = replace(
        calibration,
        scale=ConstantScale(),
        errors=calibration.errors.unscaled(),
        settings=replace(calculator.settings, scale="constant"),
        # The baseline has no separate quantiles for familiar and novel structures.
        grouping=None,
    )
    return CalibratedModel(calculator.potential, constant.settings, constant)


def _already_seen(calculator: UncertainCalculator, examples: list[Example]) -> np.ndarray:
    """Return a mask (S,) of the structures that the model has seen, or that repeat earlier ones."""
    frames = [example.atoms for example in examples]
    keys = structure_keys(frames)
    calibration = calculator.calibration
    key_sets = calibration.keys, calibration.training.keys, calculator.potential.training_keys
    known_keys = np.concatenate([key_set for key_set in key_sets if key_set is not None])
    is_duplicate = ~np.isin(np.arange(len(keys)), first_copies(frames, keys))
    return np.isin(keys, known_keys) | is_duplicate


class _TrialPair(NamedTuple):
    """The model's bar and the constant bar, compared with the same errors."""

    model: Trial
    constant: Trial


def _measure(
    calculator: UncertainCalculator,
    examples: list[Example],
    scored_set: _ScoredSet,
    names: list[str],
    groups: np.ndarray,
) -> Evaluation:
    """Compute all figures of the scored examples, whose names and groups (S,) are given."""
    settings = calculator.settings
    quantiles = calculator.quantiles
    residuals = scored_set.residuals
    sizes = scored_set.errors.sizes

    def trial_pair(model: TestedBars, constant: TestedBars, forces: bool) -> _TrialPair:
        return _TrialPair(
            Trial(scored_set.errors, model, quantiles.rules, forces),
            Trial(scored_set.errors, constant, quantiles.rules, forces),
        )

    energy = trial_pair(scored_set.energy, scored_set.constant_energy, forces=False)
    model_trials = {"energy": energy.model}
    forces = None
    force_residuals = residuals.forces[~np.isnan(residuals.forces)]
    if quantiles.has_forces and len(force_residuals):
        forces = trial_pair(scored_set.forces, scored_set.constant_forces, forces=True)
        model_trials["force"] = forces.model
    is_periodic = any(example.atoms.pbc.any() for example in examples)
    energy_per_atom = None
    if is_periodic:
        energy_per_atom = _quantity(residuals.energies / sizes, energy, per_atom=True)
    accuracy = Accuracy(residuals, sizes)
    return Evaluation(
        structures=len(examples),
        reused=0,
        calibration_structures=quantiles.count,
        alpha=settings.alpha,
        scale=calculator.calibration.method,
        force_coverage=settings.force_coverage,
        out_of_distribution=float(scored_set.out_of_distribution.mean()),
        ood_quantile=settings.ood_quantile,
        infinite_bars=int(np.isinf(energy.model.bars).sum()),
        energy=_quantity(residuals.energies, energy),
        forces=None if forces is None else _quantity(force_residuals, forces),
        details=Details(
            energy=_plot_arrays(energy),
            forces=None if forces is None else _plot_arrays(forces),
            labels=np.array([example.energy for example in examples]),
            residuals=residuals.energies,
            sizes=sizes,
            numbers=[example.atoms.numbers for example in examples],
            calibration_distances=calculator.calibration.errors.distances,
            cutoff=quantiles.distance,
            force_labels=np.concatenate([_force_labels(example) for example in examples]),
            force_residuals=residuals.forces,
            groups=groups,
        ),
        energy_per_atom=energy_per_atom,
        errors={"test": accuracy.errors()},
        groups={
            name: _group(groups == name, accuracy, model_trials)
            for name in np.unique(groups).tolist()
        },
        worst=accuracy.worst(names, is_periodic),
    )


def _force_labels(example: Example) -> np.ndarray:
    """Return the reference forces (N, 3), or NaN if the example has none."""
    if example.forces is None:
        return np.full((len(example.atoms), 3), np.nan)
    return example.forces


def _group(chosen: np.ndarray, accuracy: Accuracy, trials: dict[str, Trial]) -> Group:
    """Return the errors and the coverage of the structures in the mask ``chosen`` (S,)."""
    masks = {name: chosen[trial.owners] for name, trial in trials.items()}
    coverage = {name: trials[name].coverage(mask) for name, mask in masks.items() if mask.any()}
    return Group(accuracy.errors(chosen), accuracy.errors(~chosen), coverage)


def _plot_arrays(trials: _TrialPair) -> dict[str, np.ndarray]:
    return {
        "errors": trials.model.errors,
        "distances": trials.model.distances,
        "bars": trials.model.bars,
        "curve": trials.model.curve,
        "constant_bars": trials.constant.bars,
        "constant_curve": trials.constant.curve,
    }


def _quantity(residuals: np.ndarray, trials: _TrialPair, per_atom: bool = False) -> Quantity:
    """Return the errors of energies or of forces, and the quality of both kinds of bar."""
    model, constant = trials

    def subsets(masks: dict[str, np.ndarray]) -> dict[str, Subset]:
        return {
            name: Subset(model.coverage(mask), constant.coverage(mask))
            for name, mask in masks.items()
            if mask.any()
        }

    return Quantity(
        mae=float(np.mean(abs(residuals))),
        rmse=float(np.sqrt(np.mean(residuals**2))),
        bar=model.quality(per_atom),
        constant_bar=constant.quality(per_atom),
        by_element=subsets(_element_masks(model)),
        by_size=subsets(_range_masks(model.scores.sizes[model.owners], "d")),
        by_distance=subsets(_range_masks(model.distances, ".3g")),
    )


def _element_masks(trial: Trial) -> dict[str, np.ndarray]:
    """Return masks of the atoms of each element, or for energies of the structures that hold it."""
    scores = trial.scores
    masks = {}
    for number in np.unique(scores.numbers):
        is_element = scores.numbers == number
        if trial.forces:
            mask = is_element[trial.rows]
        else:
            mask = np.isin(trial.rows, scores.owners[is_element])
        masks[chemical_symbols[number]] = mask
    return masks


def _range_masks(values: np.ndarray, number_format: str) -> dict[str, np.ndarray]:
    """Return masks of about equal counts, each named for its range. Equal values stay together."""
    levels = np.linspace(0, 1, SETTINGS.bins + 1)[1:]
    upper_edges = np.unique(np.quantile(values, levels, method="lower"))
    masks: dict[str, np.ndarray] = {}
    for low, high in pairwise([-np.inf, *upper_edges]):
        mask = (low < values) & (values <= high)
        first = format(values[mask].min(), number_format)
        last = format(high, number_format)
        name = first if first == last else f"{first} to {last}"
        # Two ranges can round to the same name, and are then merged.
        masks[name] = masks.get(name, False) | mask
    return masks
