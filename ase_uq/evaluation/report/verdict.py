"""An evaluation in plain words."""

from __future__ import annotations

from collections.abc import Iterator

from ase_uq.conformal.quantile import scores_needed
from ase_uq.evaluation.records import Figures, Quantity

UNLIKELY = 0.01
"""A coverage that valid bars would fall to less often than this is called too low."""
NOTABLE = 0.05
"""A change in pinball loss that is worth a word."""


def verdict(evaluation: Figures) -> str:
    """Return a first sentence to act on, and then the reasons."""
    kinds = {"energy": evaluation.energy, "force": evaluation.forces}
    present = {name: quantity for name, quantity in kinds.items() if quantity is not None}
    alpha, ratio = evaluation.alpha, evaluation.calibration_structures / evaluation.structures
    short = [name for name, own in present.items() if own.bar.chance(alpha, ratio) < UNLIKELY]
    covers = " and ".join(
        f"{own.bar.coverage:.0%} of {name} errors" for name, own in present.items()
    )
    covers = f"{covers}, against a target of {100 * (1 - alpha):g}%"
    finite = evaluation.structures - evaluation.infinite_bars
    needed = 2 * scores_needed(alpha)
    if short:
        sentences = [
            f"Do not trust the {' and '.join(short)} bars on data like these.",
            f"The bars cover {covers}, and chance does not explain that.",
            "Calibrate on structures like these, or train on them.",
        ]
    elif evaluation.reused > 0.1 * evaluation.structures:
        sentences = ["This test proves nothing; use structures that are new to the model."]
    elif finite < needed:
        sentences = [f"Too few structures with finite bars to tell; test on {needed} or more."]
    else:
        sentences = [f"The bars hold on these data: they cover {covers}."]
    if evaluation.reused:
        sentences.append(
            f"{evaluation.reused} of the {evaluation.structures} structures were used for "
            "calibration or training, or are repeats."
        )
    for name, own in present.items():
        if finite >= needed and name not in short:
            sentences += _remarks(name, own, alpha, ratio)
    if evaluation.infinite_bars:
        sentences.append(
            f"{evaluation.infinite_bars} structures hold an element, a charge or a spin that was "
            "never trained on; their bars are infinite, and count as covering."
        )
    expected, flagged = 1 - evaluation.ood_quantile, evaluation.out_of_distribution
    noise = (expected * (1 - expected) * (1 + 1 / ratio) / evaluation.structures) ** 0.5
    if flagged > expected + max(3 * noise, 0.05):
        sentences.append(
            f"{flagged:.0%} of the structures are out of distribution, where {expected:.0%} is "
            "usual: they are unlike the calibration set, so no coverage is promised for them."
        )
    return " ".join(sentences)


def _remarks(name: str, own: Quantity, alpha: float, ratio: float) -> Iterator[str]:
    subsets = {
        **{f"for {key}": part for key, part in own.by_element.items()},
        **{f"for {key} atoms": part for key, part in own.by_size.items()},
        **{f"at distance {key}": part for key, part in own.by_distance.items()},
    }
    if weak := [
        f"{where} ({part.bar.coverage:.0%})"
        for where, part in subsets.items()
        if part.bar.chance(alpha, ratio) < UNLIKELY / len(subsets)
    ]:
        yield f"The {name} bars cover too little {', '.join(weak)}."
    if own.constant_bar.pinball_loss > 0:
        change = own.bar.pinball_loss / own.constant_bar.pinball_loss - 1
        if abs(change) < NOTABLE:
            yield f"The {name} bar is about as sharp as a constant one."
        else:
            words = ("sharper", "lower") if change < 0 else ("less sharp", "higher")
            yield (
                f"The {name} bar is {words[0]} than a constant one "
                f"(pinball loss {abs(change):.0%} {words[1]})."
            )
