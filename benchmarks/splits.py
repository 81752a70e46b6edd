"""The quality of error bars, averaged over many random splits of one set of held-out frames.

Coverage varies from one calibration set to the next, so the benchmarks report its mean over splits
into calibration and test frames. A `Study` makes that cheap by predicting each frame only once.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from ase_uq import Potential, UncertainCalculator
from ase_uq.data.labels import as_examples
from ase_uq.evaluation import metrics
from ase_uq.evaluation.quality import TestedBars, Trial
from ase_uq.uncertainty.calibrating import learning_share
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.scales import SCALES
from ase_uq.uncertainty.scoring import Residuals, Scorer, scored
from ase_uq.uncertainty.signals import Signals

Figures = dict[str, float]
"""Measures of the quality of bars, by name; see `_figures`."""
FIRST_CALIBRATION_FRAMES = 200
"""At most so many frames calibrate the calculator at first, which gives it the training set."""
MOST_ELEMENTS_SHOWN = 5
"""The coverage of forces is also given by element, unless there are more elements than this."""


class Study:
    """One model's predictions of held-out ``frames``, on which each split calibrates anew.

    A split calibrates as `UncertainCalculator.calibrate` would, and tests on the other frames. If
    there are ``shifted`` frames, from another distribution, every split tests on those instead.
    ``training`` is the model's training set, or None if the calculator is calibrated already.
    """

    def __init__(
        self,
        calculator: UncertainCalculator,
        training: Sequence[Atoms] | None,
        frames: Sequence[Atoms],
        shifted: Sequence[Atoms] = (),
    ) -> None:
        if training is not None:
            calculator.calibrate(
                frames[:: 1 + len(frames) // FIRST_CALIBRATION_FRAMES], training=training
            )
        self.calculator = calculator
        self.count = len(frames)
        self._examples = as_examples([*frames, *shifted], "held-out")
        # A learned scale is fitted anew for each split, on predictions that are made only once.
        structures = [example.atoms for example in self._examples]
        self._potential = _with_stored_predictions(calculator.potential, structures)
        self._neighbors = calculator.settings.neighbors
        self._signals, self._residuals = self._observe(self._examples)
        self._errors_by_scale: dict[type, CalibrationErrors] = {}

    @property
    def energy_mae(self) -> float:
        """The mean absolute error of the energies of all frames, in eV."""
        return float(abs(self._residuals.energies).mean())

    def with_neighbors(self, neighbors: int) -> "Study":
        """Return the same study, with latent distances averaged over this many neighbours."""
        other = copy.copy(self)
        other._neighbors = neighbors
        other._errors_by_scale = {}
        other._signals, _ = other._observe(self._examples)
        return other

    def means(
        self,
        method: str,
        size: int,
        splits: int = 20,
        groups: np.ndarray | None = None,
        curve: bool = False,
        forces: bool = True,
        **changes: object,
    ) -> dict[str, Figures]:
        """Return the figures of the "energy" bars and the "forces" bars, as means over the splits.

        ``method`` names the error scale. Each split calibrates on ``size`` frames, or on so many
        whole groups if ``groups`` gives each frame's. ``curve`` adds the area between the
        calibration curve and the ideal one, and the area that chance alone would give. Without
        ``forces``, only energies are judged. ``changes`` replace the calculator's conformal rules.
        """
        rules = replace(self.calculator.quantiles.rules, **changes)
        rng = np.random.default_rng(0)
        if groups is None:
            groups = np.arange(self.count)
        quantities = ("energy", "forces") if forces else ("energy",)
        samples = defaultdict(lambda: defaultdict(list))
        for _ in range(splits):
            drawn_groups = rng.permutation(np.unique(groups))[:size]
            drawn_frames = rng.permutation(np.flatnonzero(np.isin(groups, drawn_groups)))
            calibration, test = self._split(method, drawn_frames)
            for quantity in quantities:
                figures = self._judge(method, calibration, test, rules, quantity == "forces", curve)
                for figure, value in figures.items():
                    samples[quantity][figure].append(value)
        return {
            quantity: {figure: np.mean(values) for figure, values in by_figure.items()}
            for quantity, by_figure in samples.items()
        }

    def show(self, methods: Iterable[str], *arguments: object, **options: object) -> None:
        """Print `means` for each method."""
        for method in methods:
            for name, figures in self.means(method, *arguments, **options).items():
                text = ", ".join(f"{figure} {value:.4g}" for figure, value in figures.items())
                print(f"  {method:13} {name}: {text}", flush=True)

    def _split(self, method: str, drawn: np.ndarray) -> tuple[CalibrationErrors, CalibrationErrors]:
        """Return the errors that calibrate and those that test, if these frames were drawn."""
        errors, used_by_scale = self._scaled_errors(method, drawn)
        rows = np.arange(len(errors))
        calibration = errors.select(np.isin(rows, drawn[used_by_scale:]))
        has_shifted_frames = len(errors) > self.count
        is_test = rows >= self.count if has_shifted_frames else ~np.isin(rows, drawn)
        return calibration, errors.select(is_test)

    def _judge(
        self,
        method: str,
        calibration: CalibrationErrors,
        test: CalibrationErrors,
        rules: Any,
        of_forces: bool,
        curve: bool,
    ) -> Figures:
        """Calibrate the bars of energies or of forces for one split, and return their figures."""
        trusted = self.calculator.quantiles.trusted

        def bars_at(alpha: float) -> np.ndarray:
            quantiles = SCALES[method].quantiles(calibration, replace(rules, alpha=alpha), trusted)
            if of_forces:
                return quantiles.force_bars(test.force_scales, test.numbers)
            bars = quantiles.energy_bars(test.energy_scales, test.sizes)
            bars[test.owners[~trusted[test.numbers]]] = np.inf  # structures with an unseen element
            return bars

        if not curve:
            tried = TestedBars(bars_at(rules.alpha), np.empty(0))
            return _figures(Trial(test, tried, rules, of_forces))
        errors = test.force_errors if of_forces else test.energy_errors
        trial = Trial(test, TestedBars.of(errors, bars_at, rules.alpha), rules, of_forces)
        figures = _figures(trial)
        figures["area"] = metrics.miscalibration_area(metrics.LEVELS, trial.curve)
        figures["floor"] = metrics.sampling_floor(len(calibration), len(test))
        return figures

    def _observe(self, examples: list) -> tuple[Signals, Residuals]:
        """Return the signals and the true errors of these examples."""
        scorer = Scorer(self._potential, self.calculator.calibration.training, self._neighbors, "")
        return scorer.observe(examples, range(len(examples)))

    def _scaled_errors(self, method: str, drawn: np.ndarray) -> tuple[CalibrationErrors, int]:
        """Return all frames' errors with their scales, and how many ``drawn`` fitted the scale."""
        scale_type = SCALES[method]
        if scale_type.needs != "labels":  # then the result is the same for every split
            if scale_type not in self._errors_by_scale:
                errors = scored(scale_type(), self._signals, self._residuals)
                self._errors_by_scale[scale_type] = errors
            return self._errors_by_scale[scale_type], 0
        used = int(learning_share(self._signals.sizes[drawn]) * len(drawn))
        signals, residuals = self._observe([self._examples[row] for row in drawn[:used]])
        scale = scale_type.fitted(signals, *residuals.sizes())
        return scored(scale, self._signals, self._residuals), used


def _with_stored_predictions(potential: Potential, structures: list[Atoms]) -> Potential:
    """Return a copy of the potential that looks up its predictions of these very objects."""
    stand_in = copy.copy(potential)
    stored = dict(zip(map(id, structures), potential.predict_all(structures), strict=True))
    stand_in.predict_all = lambda frames, device=None: [stored[id(atoms)] for atoms in frames]
    stand_in.has_complete_batches = lambda: True
    return stand_in


def _figures(trial: Trial) -> Figures:
    """Return the coverage in %, and measures of the finite bars.

    Those are the mean and the median bar and the pinball loss, in meV or meV/Å, and the rank
    correlation of bars and errors. For forces, the coverage of each element follows.
    """
    finite = np.isfinite(trial.bars)
    errors = trial.errors[finite]
    bars = trial.bars[finite]
    figures = {
        "coverage": 100 * trial.coverage().coverage,
        "width": 1e3 * bars.mean(),
        "median": 1e3 * np.median(bars),
        "pinball": 1e3 * metrics.pinball_loss(errors, bars, trial.rules.alpha),
        "rank": metrics.rank_correlation(errors, bars),
    }
    numbers = trial.scores.numbers[trial.rows] if trial.forces else []
    elements = np.unique(numbers)
    if 1 < len(elements) <= MOST_ELEMENTS_SHOWN:
        for number in elements:
            figures[chemical_symbols[number]] = 100 * trial.coverage(numbers == number).coverage
    return figures
