"""An evaluation in plain words: what matters most comes first, with its size."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ase_uq.evaluation.metrics import Coverage
from ase_uq.evaluation.records import Figures, Quantity
from ase_uq.uncertainty.conformal.quantile import scores_needed

UNLIKELY = 0.01
"""Coverage is too low to be chance if valid bars would fall to it less often than this."""
FALSE_ALARMS = 0.05
"""The chance that valid bars are blamed in any of the subsets."""
SERIOUS = 1.5
"""A shortfall matters if this many times the stated share of errors lie outside their bars."""
WORSE = 3.0
"""A group is named if its RMSE is this many times that of the others."""
NOTABLE = 0.05
"""A change in pinball loss that is worth a word."""
USELESS, LEAST_ERROR = 0.8, 0.01
"""A model predicts nothing if its force errors are this share of the forces, and this many eV/Å."""
MOST_NAMED = 3


def verdict(evaluation: Figures) -> str:
    """Return a first sentence to act on, and then the reasons."""
    if evaluation.all_reused:
        return (
            f"This test proves nothing: all {evaluation.reused} structures were used for "
            "calibration or training. Use structures that are new to the model."
        )
    quantities = evaluation.quantities
    if warning := _uselessness(evaluation):
        covers = (f"{own.bar.coverage:.0%} of {name} errors" for name, own in quantities.items())
        coverage = f"Its bars cover {' and '.join(covers)}."
        return " ".join(
            [warning, coverage, *_worse_groups(evaluation), *_circumstances(evaluation)]
        )
    grades = {name: _grade(evaluation, own.bar) for name, own in quantities.items()}
    sentences = [*_headline(evaluation, grades), *_worse_groups(evaluation)]
    if _enough(evaluation):
        sentences += [
            remark
            for name, own in quantities.items()
            if grades[name] == "holds" and not _weak_parts(evaluation, name)
            for remark in _width(name, own)
        ]
    return " ".join([*sentences, *_circumstances(evaluation)])


def milli(value: float) -> str:
    """Return a value in thousandths, with at least three digits."""
    return f"{1e3 * value:.1f}" if abs(value) >= 0.01 else f"{1e3 * value:.3g}"


def _uselessness(evaluation: Figures) -> str | None:
    """Bars that are wide enough cover any error, so coverage alone would praise such a model."""
    labels = evaluation.details.force_labels
    errors = evaluation.details.force_residuals
    judged = np.isfinite(errors)
    if not judged.any():
        return None
    error = abs(errors[judged]).mean()
    force = abs(labels[judged]).mean()
    if error < max(USELESS * force, LEAST_ERROR):
        return None
    return (
        "Do not trust this model on data like these: its force errors are as large as the forces "
        f"(on average {milli(error)} against {milli(force)} meV/Å). Check the labels, and train on "
        "structures like these."
    )


def _enough(evaluation: Figures) -> bool:
    return evaluation.structures - evaluation.infinite_bars >= 2 * scores_needed(evaluation.alpha)


def _grade(evaluation: Figures, own: Coverage, unlikely: float = UNLIKELY) -> str:
    ratio = evaluation.calibration_structures / evaluation.structures
    serious = 1 - own.coverage > SERIOUS * evaluation.alpha + 1e-9
    if own.chance(evaluation.alpha, ratio) < unlikely:
        return "fails" if serious else "narrow"
    return "doubtful" if serious else "holds"


def _headline(evaluation: Figures, grades: dict[str, str]) -> Iterator[str]:
    quantities = evaluation.quantities
    target = f"{100 * (1 - evaluation.alpha):g}%"

    def graded(grade: str) -> tuple[str, str, str]:
        bars = {name: quantities[name].bar for name in grades if grades[name] == grade}
        covers = (f"{bar.coverage:.0%} of {name} errors" for name, bar in bars.items())
        factors = (f"{bar.needed_factor:.3g}" for bar in bars.values())
        return " and ".join(bars), " and ".join(covers), " and ".join(factors)

    names, covers, factors = graded("fails")
    if names:
        yield (
            f"Do not trust the {names} bars on data like these: they cover {covers} instead of "
            f"{target}, and would have to be {factors} times as wide. Calibrate on structures "
            "like these, or train on them."
        )
    for name, grade in grades.items():
        if grade != "fails" and (weak := _weak_parts(evaluation, name)):
            yield f"The {name} bars cover too little {', '.join(weak)}."
    if not _enough(evaluation):
        if not names:
            needed = 2 * scores_needed(evaluation.alpha)
            yield f"Too few structures with finite bars to tell; test on {needed} or more."
        return
    names, covers, _ = graded("doubtful")
    if names:
        yield (
            f"The {names} bars may be too narrow: they cover {covers} instead of {target}. With "
            f"{evaluation.structures} test and {evaluation.calibration_structures} calibration "
            "structures that can be chance, and more of them would tell."
        )
    names, covers, factors = graded("narrow")
    if names:
        yield (
            f"The {names} bars are a little narrow: they cover {covers} instead of {target}, "
            f"and would have to be {factors} times as wide."
        )
    names, covers, _ = graded("holds")
    if names:
        which = "" if set(grades.values()) == {"holds"} else f"{names} "
        uneven = any(_weak_parts(evaluation, name) for name in grades)
        where = "on average" if uneven else "on these data"
        yield f"The {which}bars hold {where}: they cover {covers}, against a target of {target}."


def _weak_parts(evaluation: Figures, name: str) -> list[str]:
    """Return the groups and subsets in which the bars fail, the worst first."""
    own = evaluation.quantities[name]
    groups = evaluation.groups
    parts = {
        **{
            f"for {key}": part.coverage[name]
            for key, part in groups.items()
            if name in part.coverage
        },
        **{f"for {key}": part.bar for key, part in own.by_element.items()},
        **{f"for {key} atoms": part.bar for key, part in own.by_size.items()},
        **{f"at distance {key}": part.bar for key, part in own.by_distance.items()},
    }
    weak = sorted(
        (part.coverage, where)
        for where, part in parts.items()
        if part.count < own.bar.count
        and _grade(evaluation, part, FALSE_ALARMS / len(parts)) == "fails"
    )
    return [f"{where} ({coverage:.0%})" for coverage, where in weak[:MOST_NAMED]]


def _worse_groups(evaluation: Figures) -> Iterator[str]:
    for name in evaluation.quantities:
        sizes = {
            key: (evaluation.size(name, group.errors), evaluation.size(name, group.others))
            for key, group in evaluation.groups.items()
        }
        pairs = [(own.rmse, rest.rmse, key) for key, (own, rest) in sizes.items() if own and rest]
        own_error, others, key = max(pairs, default=(0.0, 0.0, ""))
        if own_error > WORSE * others > 0:
            yield (
                f"The {name} errors of {key} are {own_error / others:.0f} times those of the rest "
                f"(RMSE {milli(own_error)} against {milli(others)} {evaluation.unit(name)})."
            )


def _width(name: str, own: Quantity) -> Iterator[str]:
    if 0 < own.bar.needed_factor < 0.5:
        yield f"The {name} bars are {1 / own.bar.needed_factor:.1f} times as wide as they need be."
    elif own.constant_bar.pinball_loss > 0:
        change = own.bar.pinball_loss / own.constant_bar.pinball_loss - 1
        if abs(change) < NOTABLE:
            yield f"The {name} bar is about as sharp as a constant one."
        else:
            words = ("sharper", "lower") if change < 0 else ("less sharp", "higher")
            yield (
                f"The {name} bar is {words[0]} than a constant one "
                f"(pinball loss {abs(change):.0%} {words[1]})."
            )


def _circumstances(evaluation: Figures) -> Iterator[str]:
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
    noise = (expected * (1 - expected) * sum(1 / count for count in counts)) ** 0.5
    if flagged > expected + max(3 * noise, 0.05):
        yield (
            f"{flagged:.0%} of the structures are out of distribution, where {expected:.0%} is "
            "usual: they are unlike the calibration set, so their bars are rougher."
        )
