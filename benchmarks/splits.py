"""The quality of bars over many calibration/test splits of one set of held-out frames."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from ase_uq import UncertainCalculator
from ase_uq.data.labels import as_examples
from ase_uq.evaluation import metrics
from ase_uq.evaluation.quality import TestedBars, Trial
from ase_uq.uncertainty.calibrating import learning_share
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.scales import SCALES
from ase_uq.uncertainty.scoring import Residuals, Scorer, scored
from ase_uq.uncertainty.signals import Signals

Figures = dict[str, float]


class Study:
    """Predicts the frames once. Each split then calibrates as `calibrate` would.

    ``shifted`` frames, if there are any, are the test set of every split.
    """

    def __init__(
        self,
        calculator: UncertainCalculator,
        training: Sequence[Atoms] | None,
        frames: Sequence[Atoms],
        shifted: Sequence[Atoms] = (),
    ) -> None:
        if training is not None:
            calculator.calibrate(frames[:: 1 + len(frames) // 200], training=training)
        self.calculator = calculator
        self.count = len(frames)
        self._examples = as_examples([*frames, *shifted], "held-out")
        # A learned scale is fitted anew for each split, on predictions that are made only once.
        atoms = [own.atoms for own in self._examples]
        self._potential = copy.copy(calculator.potential)
        known = dict(zip(map(id, atoms), calculator.potential.predict_all(atoms), strict=True))
        self._potential.predict_all = lambda frames, device=None: [known[id(own)] for own in frames]
        self._potential.has_complete_batches = lambda: True
        self._neighbors = calculator.settings.neighbors
        self._signals, self._residuals = self._observe(self._examples)
        self._fixed: dict[type, CalibrationErrors] = {}

    @property
    def energy_mae(self) -> float:
        return float(abs(self._residuals.energies).mean())

    def with_neighbors(self, neighbors: int) -> "Study":
        """Return the same predictions, with distances to another number of neighbours."""
        other = copy.copy(self)
        other._neighbors = neighbors
        other._fixed = {}
        other._signals = other._observe(self._examples)[0]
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
        """Calibrate on ``size`` frames or groups; return mean figures in %, meV and meV/Å."""
        rules = replace(self.calculator.quantiles.rules, **changes)
        rng = np.random.default_rng(0)
        kind = SCALES[method].quantiles
        trusted = self.calculator.quantiles.trusted
        groups = np.arange(self.count) if groups is None else groups
        rows = defaultdict(lambda: defaultdict(list))
        for _ in range(splits):
            order = rng.permutation(np.flatnonzero(np.isin(groups, _drawn(groups, size, rng))))
            scores, used = self._scores(method, order)
            everything = np.arange(len(scores))
            own = scores.select(np.isin(everything, order[used:]))
            shifted = len(scores) > self.count
            test = scores.select(
                everything >= self.count if shifted else ~np.isin(everything, order)
            )

            def bars_at(forces: bool, alpha: float, own=own, test=test) -> np.ndarray:
                quantiles = kind(own, replace(rules, alpha=alpha), trusted)
                if forces:
                    return quantiles.force_bars(test.force_scales, test.numbers)
                bars = quantiles.energy_bars(test.energy_scales, test.sizes)
                bars[test.owners[~trusted[test.numbers]]] = np.inf
                return bars

            for name in ("energy", "forces")[: 1 + forces]:
                of_forces = name == "forces"
                tried = TestedBars(bars_at(of_forces, rules.alpha), np.empty(0))
                if curve:
                    errors = test.force_errors if of_forces else test.energy_errors
                    tried = TestedBars.of(errors, partial(bars_at, of_forces), rules.alpha)
                trial = Trial(test, tried, rules, of_forces)
                figures = _figures(trial)
                if curve:
                    figures["area"] = metrics.miscalibration_area(metrics.LEVELS, trial.curve)
                    figures["floor"] = metrics.sampling_floor(len(own), len(test))
                for figure, value in figures.items():
                    rows[name][figure].append(value)
        return {name: {k: np.mean(v) for k, v in own.items()} for name, own in rows.items()}

    def show(self, methods: Iterable[str], *arguments: object, **options: object) -> None:
        """Print `means` for each method."""
        for method in methods:
            for name, figures in self.means(method, *arguments, **options).items():
                text = ", ".join(f"{figure} {value:.4g}" for figure, value in figures.items())
                print(f"  {method:13} {name}: {text}", flush=True)

    def _observe(self, examples: list) -> tuple[Signals, Residuals]:
        scorer = Scorer(self._potential, self.calculator.calibration.training, self._neighbors, "")
        return scorer.observe(examples, range(len(examples)))

    def _scores(self, method: str, order: np.ndarray) -> tuple[CalibrationErrors, int]:
        """Return the scores of all frames, and how many of ``order`` fitted the scale."""
        kind = SCALES[method]
        if kind.needs != "labels":
            if kind not in self._fixed:
                self._fixed[kind] = scored(kind(), self._signals, self._residuals)
            return self._fixed[kind], 0
        used = int(learning_share(self._signals.sizes[order]) * len(order))
        signals, residuals = self._observe([self._examples[row] for row in order[:used]])
        scale = kind.fitted(signals, *residuals.sizes())
        return scored(scale, self._signals, self._residuals), used


def _drawn(groups: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(np.unique(groups))[:size]


def _figures(trial: Trial) -> Figures:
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
    if 1 < len(elements := np.unique(numbers)) < 6:
        figures |= {
            chemical_symbols[z]: 100 * trial.coverage(numbers == z).coverage for z in elements
        }
    return figures
