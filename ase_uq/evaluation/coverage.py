"""Accuracy and coverage on labelled frames, beside those of a constant bar."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.calibration import groups_of, score
from ase_uq.conformal.scores import Quantiles, Scores
from ase_uq.data.labels import as_examples


@dataclass(frozen=True)
class BarQuality:
    """The share of errors inside a bar, and its half-width (eV or eV/Å) where finite."""

    coverage: float
    mean_width: float
    median_width: float


@dataclass(frozen=True)
class Quantity:
    """Errors in eV or eV/Å (by component for forces), and how the two bars did."""

    mae: float
    rmse: float
    bar: BarQuality
    constant_bar: BarQuality


@dataclass(frozen=True)
class Evaluation:
    """Prints as a table."""

    structures: int
    alpha: float
    energy: Quantity
    forces: Quantity | None

    def todict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            f"Test on {self.structures} structures; "
            f"the bars aim at {100 * (1 - self.alpha):g}% coverage.",
            f"{'':15}{'MAE':>9}{'RMSE':>9}{'mean bar':>10}{'coverage':>10}"
            "   constant bar, its coverage",
        ]
        for name, row in (("energy (meV)", self.energy), ("forces (meV/Å)", self.forces)):
            if row is not None:
                lines.append(
                    f"{name:15}{1e3 * row.mae:9.1f}{1e3 * row.rmse:9.1f}"
                    f"{1e3 * row.bar.mean_width:10.1f}{row.bar.coverage:10.1%}"
                    f"{1e3 * row.constant_bar.mean_width:15.1f}{row.constant_bar.coverage:14.1%}"
                )
        return "\n".join(lines)


def evaluate(calculator: UncertainCalculator, frames: Iterable[Atoms]) -> Evaluation:
    """Measure errors and coverage on labelled frames that were not used to train or calibrate."""
    examples = as_examples(frames, "test")
    calibration, settings = calculator.calibration, calculator.settings
    scores, vectors = score(calculator.potential, calibration.reference, settings, examples, "test")
    groups = groups_of(examples, calibration.grouping)
    own = [
        (calculator.group_quantiles(g), scores.select(groups == g)) for g in set(groups.tolist())
    ]
    pooled = calculator.quantiles
    constant = [
        (Quantiles(calibration.scores.unscaled(), settings, pooled.trusted), scores.unscaled())
    ]
    energy = Quantity(*_errors(scores.energy_errors), energy_quality(own), energy_quality(constant))
    forces = None
    if pooled.has_forces and np.isfinite(vectors).any():
        errors = _errors(vectors[np.isfinite(vectors)])
        forces = Quantity(*errors, force_quality(own), force_quality(constant))
    return Evaluation(len(examples), settings.alpha, energy, forces)


def energy_quality(groups: Iterable[tuple[Quantiles, Scores]]) -> BarQuality:
    """Return how the energy bars do, given each group's quantiles and its test scores."""
    parts = []
    for quantiles, scores in groups:
        bars = np.full(len(scores), np.inf)
        finite = np.bincount(scores.owners, ~quantiles.trusted[scores.numbers]) == 0
        if finite.any():
            bars[finite] = quantiles.energy_bars(scores.energy_scales, scores.sizes)[finite]
        parts.append((scores.energy_errors <= bars, bars))
    return _quality(*map(np.concatenate, zip(*parts, strict=True)))


def force_quality(groups: Iterable[tuple[Quantiles, Scores]]) -> BarQuality:
    """Return how the force bars do, by atom or by structure as the settings say."""
    parts = []
    for quantiles, scores in groups:
        labelled = ~np.isnan(scores.force_errors)
        bars = quantiles.force_bars(scores.force_scales, scores.numbers)[labelled]
        covered, owners = scores.force_errors[labelled] <= bars, scores.owners[labelled]
        if quantiles.settings.force_coverage == "structure":
            covered = ~np.isin(np.unique(owners), owners[~covered])
        parts.append((covered, bars))
    return _quality(*map(np.concatenate, zip(*parts, strict=True)))


def _quality(covered: np.ndarray, bars: np.ndarray) -> BarQuality:
    finite = bars[np.isfinite(bars)] if np.isfinite(bars).any() else bars
    return BarQuality(float(covered.mean()), float(finite.mean()), float(np.median(finite)))


def _errors(errors: np.ndarray) -> tuple[float, float]:
    return float(np.mean(abs(errors))), float(np.sqrt(np.mean(errors**2)))
