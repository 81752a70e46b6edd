"""The verdict of an evaluation: a few plain sentences on whether to trust the error bars.

The bars of each quantity get one of four grades. It depends on whether their coverage is too low to
be chance, and on whether the shortfall is large enough to matter:

- "fails": both.
- "narrow": too low to be chance, but only a little.
- "doubtful": a large shortfall, which may be chance.
- "holds": neither.

What matters most is said first, with its size. A "constant bar" is a baseline that is the same for
every atom. The pinball loss is lowest for bars that are narrow and still cover.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ase_uq.evaluation.metrics import Coverage
from ase_uq.evaluation.records import Figures, Quantity
from ase_uq.uncertainty.conformal.quantile import scores_needed


@dataclass(frozen=True)
class VerdictThresholds:
    """When the verdict calls a finding real, or worth a sentence. All were set by hand."""

    significance: float = 0.01
    """Coverage is too low to be chance if valid bars would fall to it less often than this."""
    subset_significance: float = 0.05
    """The chance that valid bars are blamed in any subset. It is divided among the subsets."""
    serious_miss_ratio: float = 1.5
    """A shortfall matters if over this many times the stated share of errors miss their bars."""
    rounding_margin: float = 1e-9
    """Keeps a share that is exactly at that limit from passing it through rounding."""
    test_size_ratio: int = 2
    """A test needs this many times the fewest structures that a calibration at its α needs."""
    worse_group_ratio: float = 3.0
    """A group is named if its RMSE is over this many times that of the other groups."""
    notable_loss_change: float = 0.05
    """A bar is as sharp as a constant one if their pinball losses differ by under this share."""
    too_wide_factor: float = 0.5
    """Bars are called too wide if they would still cover when scaled by less than this."""
    useless_error_ratio: float = 0.8
    """A model predicts nothing if its mean force error reaches this share of the mean force."""
    useless_least_error: float = 0.01
    """That error must also reach this many eV/Å, since the forces may all be near zero."""
    ood_standard_errors: float = 3
    """The share of structures out of distribution is mentioned if it exceeds the expected share by
    this many standard errors."""
    ood_least_excess: float = 0.05
    """It must also exceed the expected share by this much."""
    most_named_subsets: int = 3
    """At most this many of the subsets in which a bar fails are named."""


THRESHOLDS = VerdictThresholds()


def verdict(evaluation: Figures) -> str:
    """Return a first sentence to act on, and then the reasons."""
    if evaluation.all_reused:
        return (
            f"This test proves nothing: all {evaluation.reused} structures were used for "
            "calibration or training. Use structures that are new to the model."
        )
    quantities = evaluation.quantities
    warning = _useless_model_warning(evaluation)
    if warning:
        covers = (
            f"{quantity.bar.coverage:.0%} of {name} errors" for name, quantity in quantities.items()
        )
        sentences = [warning, f"Its bars cover {' and '.join(covers)}.", *_worse_groups(evaluation)]
    else:
        grades = {name: _grade(evaluation, quantity.bar) for name, quantity in quantities.items()}
        sentences = [*_headline(evaluation, grades), *_worse_groups(evaluation)]
        if _has_enough_structures(evaluation):
            for name, quantity in quantities.items():
                if grades[name] == "holds" and not _failing_subsets(evaluation, name):
                    sentences.extend(_width_remarks(name, quantity))
    return " ".join([*sentences, *_circumstances(evaluation)])


def in_thousandths(value: float) -> str:
    """Format a value in eV as meV, or one in eV/Å as meV/Å, with at least three digits."""
    return f"{1e3 * value:.1f}" if abs(value) >= 0.01 else f"{1e3 * value:.3g}"


def _useless_model_warning(evaluation: Figures) -> str | None:
    """Return a warning if the force errors are about as large as the forces, or else None.

    Bars that are wide enough cover any error, so coverage alone would praise such a model.
    """
    labels = evaluation.details.force_labels
    errors = evaluation.details.force_residuals
    judged = np.isfinite(errors)
    if not judged.any():
        return None
    error = abs(errors[judged]).mean()
    force = abs(labels[judged]).mean()
    if error < max(THRESHOLDS.useless_error_ratio * force, THRESHOLDS.useless_least_error):
        return None
    return (
        "Do not trust this model on data like these: its force errors are as large as the forces "
        f"(on average {in_thousandths(error)} against {in_thousandths(force)} meV/Å). "
        "Check the labels, and train on structures like these."
    )


def _fewest_test_structures(evaluation: Figures) -> int:
    return THRESHOLDS.test_size_ratio * scores_needed(evaluation.alpha)


def _has_enough_structures(evaluation: Figures) -> bool:
    """Tell whether enough structures have finite bars for their coverage to mean something."""
    return evaluation.structures - evaluation.infinite_bars >= _fewest_test_structures(evaluation)


def _grade(
    evaluation: Figures, measured: Coverage, significance: float = THRESHOLDS.significance
) -> str:
    """Return "fails", "narrow", "doubtful" or "holds" for a measured coverage."""
    calibration_ratio = evaluation.calibration_structures / evaluation.structures
    most_missed = THRESHOLDS.serious_miss_ratio * evaluation.alpha + THRESHOLDS.rounding_margin
    is_serious = 1 - measured.coverage > most_missed
    if measured.chance(evaluation.alpha, calibration_ratio) < significance:
        return "fails" if is_serious else "narrow"
    return "doubtful" if is_serious else "holds"


class _Phrases(NamedTuple):
    """Parts of a sentence about the bars that have one grade. They are empty if none has it."""

    names: str
    """Such as "energy and force"."""
    coverages: str
    """Such as "71% of energy errors and 80% of force errors"."""
    factors: str
    """How many times as wide each would have to be, such as "1.8 and 1.3"."""


def _phrases_for(grade: str, evaluation: Figures, grades: dict[str, str]) -> _Phrases:
    bars = {name: evaluation.quantities[name].bar for name in grades if grades[name] == grade}
    coverages = (f"{bar.coverage:.0%} of {name} errors" for name, bar in bars.items())
    factors = (f"{bar.needed_factor:.3g}" for bar in bars.values())
    return _Phrases(" and ".join(bars), " and ".join(coverages), " and ".join(factors))


def _headline(evaluation: Figures, grades: dict[str, str]) -> Iterator[str]:
    """Yield the sentences on coverage, the worst news first. ``grades`` are by quantity."""
    target = f"{100 * (1 - evaluation.alpha):g}%"
    failing = _phrases_for("fails", evaluation, grades)
    if failing.names:
        yield (
            f"Do not trust the {failing.names} bars on data like these: they cover "
            f"{failing.coverages} instead of {target}, and would have to be {failing.factors} "
            "times as wide. Calibrate on structures like these, or train on them."
        )
    for name, grade in grades.items():
        weak = [] if grade == "fails" else _failing_subsets(evaluation, name)
        if weak:
            yield f"The {name} bars cover too little {', '.join(weak)}."
    if _has_enough_structures(evaluation):
        yield from _milder_grades(evaluation, grades, target)
    elif not failing.names:
        needed = _fewest_test_structures(evaluation)
        yield f"Too few structures with finite bars to tell; test on {needed} or more."


def _milder_grades(evaluation: Figures, grades: dict[str, str], target: str) -> Iterator[str]:
    """Yield a sentence each for the bars that are doubtful, that are narrow, and that hold."""
    doubtful = _phrases_for("doubtful", evaluation, grades)
    if doubtful.names:
        yield (
            f"The {doubtful.names} bars may be too narrow: they cover {doubtful.coverages} instead "
            f"of {target}. With {evaluation.structures} test and "
            f"{evaluation.calibration_structures} calibration structures that can be chance, and "
            "more of them would tell."
        )
    narrow = _phrases_for("narrow", evaluation, grades)
    if narrow.names:
        yield (
            f"The {narrow.names} bars are a little narrow: they cover {narrow.coverages} instead "
            f"of {target}, and would have to be {narrow.factors} times as wide."
        )
    holding = _phrases_for("holds", evaluation, grades)
    if holding.names:
        which = "" if set(grades.values()) == {"holds"} else f"{holding.names} "
        is_uneven = any(_failing_subsets(evaluation, name) for name in grades)
        where = "on average" if is_uneven else "on these data"
        yield (
            f"The {which}bars hold {where}: they cover {holding.coverages}, "
            f"against a target of {target}."
        )


def _failing_subsets(evaluation: Figures, name: str) -> list[str]:
    """Return a phrase for each group or subset in which these bars fail, the worst first."""
    total_count = evaluation.quantities[name].bar.count
    subsets = _coverage_by_subset(evaluation, name)
    failing = []
    for where, measured in subsets.items():
        significance = THRESHOLDS.subset_significance / len(subsets)
        if measured.count < total_count and _grade(evaluation, measured, significance) == "fails":
            failing.append((measured.coverage, where))
    worst = sorted(failing)[: THRESHOLDS.most_named_subsets]
    return [f"{where} ({coverage:.0%})" for coverage, where in worst]


def _coverage_by_subset(evaluation: Figures, name: str) -> dict[str, Coverage]:
    """Return the coverage in each group and subset, under a phrase such as "for Cu"."""
    quantity = evaluation.quantities[name]
    subsets = {}
    for key, group in evaluation.groups.items():
        if name in group.coverage:
            subsets[f"for {key}"] = group.coverage[name]
    for symbol, subset in quantity.by_element.items():
        subsets[f"for {symbol}"] = subset.bar
    for sizes, subset in quantity.by_size.items():
        subsets[f"for {sizes} atoms"] = subset.bar
    for distances, subset in quantity.by_distance.items():
        subsets[f"at distance {distances}"] = subset.bar
    return subsets


def _worse_groups(evaluation: Figures) -> Iterator[str]:
    """Yield a sentence for each quantity whose worst group has far larger errors than the rest."""
    for name in evaluation.quantities:
        comparisons = []
        for key, group in evaluation.groups.items():
            inside = evaluation.size(name, group.errors)
            outside = evaluation.size(name, group.others)
            if inside and outside:
                comparisons.append((inside.rmse, outside.rmse, key))
        group_rmse, rest_rmse, key = max(comparisons, default=(0.0, 0.0, ""))
        if rest_rmse > 0 and group_rmse > THRESHOLDS.worse_group_ratio * rest_rmse:
            yield (
                f"The {name} errors of {key} are {group_rmse / rest_rmse:.0f} times those of the "
                f"rest (RMSE {in_thousandths(group_rmse)} against {in_thousandths(rest_rmse)} "
                f"{evaluation.unit(name)})."
            )


def _width_remarks(name: str, quantity: Quantity) -> Iterator[str]:
    """Yield a sentence on whether bars that hold are too wide, or sharper than constant ones."""
    needed_factor = quantity.bar.needed_factor
    if 0 < needed_factor < THRESHOLDS.too_wide_factor:
        yield f"The {name} bars are {1 / needed_factor:.1f} times as wide as they need be."
    elif quantity.constant_bar.pinball_loss > 0:
        change = quantity.bar.pinball_loss / quantity.constant_bar.pinball_loss - 1
        if abs(change) < THRESHOLDS.notable_loss_change:
            yield f"The {name} bar is about as sharp as a constant one."
        else:
            comparison = "sharper" if change < 0 else "less sharp"
            direction = "lower" if change < 0 else "higher"
            yield (
                f"The {name} bar is {comparison} than a constant one "
                f"(pinball loss {abs(change):.0%} {direction})."
            )


def _circumstances(evaluation: Figures) -> Iterator[str]:
    """Yield a sentence for each fact about the test set that affects how to read the result."""
    # The bars came with the package, and this is the level of theory that they were made for.
    if evaluation.shipped_for:
        yield (
            f"These bars bound the gap to {evaluation.shipped_for}. Labels of another code or "
            "functional have another energy zero, which calibrating on them fits."
        )
    if evaluation.reused:
        yield (
            f"{evaluation.reused} more structures were used for calibration or training, or are "
            "repeats, and are left out."
        )
    if evaluation.infinite_bars:
        yield (
            f"{evaluation.infinite_bars} structures hold an element, a charge, a spin or a "
            "composition that was never trained on, or fragments far apart; their energy bars are "
            "infinite, and count as covering."
        )
    expected = 1 - evaluation.ood_quantile
    flagged = evaluation.out_of_distribution
    counts = evaluation.structures, evaluation.calibration_structures
    standard_error = (expected * (1 - expected) * sum(1 / count for count in counts)) ** 0.5
    margin = max(THRESHOLDS.ood_standard_errors * standard_error, THRESHOLDS.ood_least_excess)
    if flagged > expected + margin:
        yield (
            f"{flagged:.0%} of the structures are out of distribution, where {expected:.0%} is "
            "usual: they are unlike the calibration set, so their bars are rougher."
        )
