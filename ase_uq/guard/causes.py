"""The sentences that tell a user why the guard stopped a run, and what to do about it.

`limits.py` decides whether a structure is trusted. The functions here only explain the decision, by
comparing the structure's distances, coordination numbers and volume with the training data.

`Bars` holds the error bars of that one structure, so index 0 selects it. Its ``signals`` are the
quantities that hint at an error without a reference calculation, such as distances from the
training data. Their ``training.references`` hold statistics of those data.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ase import Atoms

from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.signals.surroundings import neighbor_counts

LEARN_OR_AUDIT_ADVICE = (
    "To go on, learn there (learn_from_md, or ase-uq learn --md), or measure the true error with a "
    "few labels (audit, or ase-uq audit) and use the model that it returns"
)
FIXED_CELL_ADVICE = "keep the cell fixed, or accept a larger strain (--strain-tolerance)"
BETTER_MODEL_ADVICE = (
    "Train it further (learn_from_md, or ase-uq learn --md), correct it with labels "
    "(CorrectedPotential, or ase-uq train --base)"
)


@dataclass(frozen=True)
class UnfamiliarityThresholds:
    """How far outside the training data a value must lie for a message to mention it.

    They were set by hand. They change the wording of a stop, and never whether a run stops.
    """

    short_distance: float = 0.98
    """A distance is unfamiliar below this fraction of the shortest one in the training data."""
    coordination_margin: float = 0.4
    """Neighbours by which a coordination number must lie outside the training range."""
    small_volume: float = 0.995
    """A volume per atom is unfamiliar below this factor times the smallest in the training data."""
    large_volume: float = 1.005
    """A volume per atom is unfamiliar above this factor times the largest in the training data."""


THRESHOLDS = UnfamiliarityThresholds()


def atom_name(atoms: Atoms, atom: int) -> str:
    """Return an atom as messages name it, such as ``atom 3 (Cu)``."""
    return f"atom {atom} ({atoms.symbols[atom]})"


def has_ions_out_of_range(bars: Bars) -> bool:
    """Tell whether a structure has charged fragments whose interaction the model cannot see."""
    # This is None unless the structure has fragments beyond the model's cutoff from each other.
    structure = bars.signals.apart.get(0)
    return bool(structure and structure.charged and bars.undetermined.of_fragments(structure).cause)


def describe_unfamiliar_atom(bars: Bars, atom: int) -> str:
    """Return a sentence on how this atom of a single structure differs from the model's data."""
    sentence = _describe_unfamiliar_neighbors(bars, atom) or describe_unfamiliar_cell(bars)
    if sentence:
        return sentence
    # This estimate is zero for an atom that lies within the calibration data.
    if not bars.estimates.worst[atom]:
        return "It is like the calibration data, where the model's errors are that large too"
    rule = bars.calibration.rule
    signals = bars.signals
    # The last column is a force, and the others measure how far the atom is from the data. A
    # signal's edge is the value at which the calibration data end.
    measured = rule.formula.measured(signals)[atom, :-1]
    calibration_edges = rule.edges[signals.numbers[atom]]
    ratios = measured / (calibration_edges + 1e-12)
    # Signals that enter the error estimate as a square are left out.
    times = max(ratios[~rule.formula.squared].max(), 1.0)
    return f"Its surroundings lie {times:.1f} times as far from the training data as is usual"


def _describe_unfamiliar_neighbors(bars: Bars, atom: int) -> str | None:
    """Return a sentence on a short distance or an odd coordination number, if the atom has one."""
    atoms = bars.signals.frames[0]
    training = bars.signals.training.references.get("surroundings")
    if training is None:
        return None
    pairs = bars.signals.part.pairs
    numbers = atoms.numbers
    pair_rows = np.flatnonzero((pairs.ends == atom).any(axis=1))
    neighbors = pairs.ends[pair_rows].sum(axis=1) - atom
    distances = pairs.distances()[pair_rows]
    shortest_known = training.shortest[numbers[atom], numbers[neighbors]]
    # ``reach`` is the radius in Å within which the training atoms' neighbours were recorded.
    ratios = distances / np.minimum(shortest_known, training.reach)
    if len(pair_rows) and ratios.min() < THRESHOLDS.short_distance:
        closest = ratios.argmin()
        return (
            f"It is {distances[closest]:.2f} Å from {atom_name(atoms, neighbors[closest])}, and in "
            "the training data these elements are never closer than "
            f"{min(shortest_known[closest], training.reach):.2f} Å"
        )
    coordination = neighbor_counts(numbers, pairs)[atom]
    fewest, most = training.neighbors[training.groups[numbers[atom]]]
    margin = THRESHOLDS.coordination_margin
    if not fewest - margin < coordination < most + margin:
        return (
            f"Its coordination number is {coordination:.1f}, and in the training data that of "
            f"{atoms.symbols[atom]} is {_range_text(fewest, most, decimals=0)}"
        )
    return None


def _range_text(low: float, high: float, decimals: int) -> str:
    """Return "low to high", or one number if both round to the same."""
    low_text = f"{low:.{decimals}f}"
    high_text = f"{high:.{decimals}f}"
    return low_text if low_text == high_text else f"{low_text} to {high_text}"


def describe_unfamiliar_cell(bars: Bars) -> str | None:
    """Return a sentence on the density or the size, if the training set has none like it."""
    signals = bars.signals
    cells = bars.signals.training.references["cells"]
    count = len(signals.numbers)
    volume = signals.volumes[0] / count
    low, high = cells.volumes
    if volume < THRESHOLDS.small_volume * low or volume > THRESHOLDS.large_volume * high:
        span = _range_text(low, high, decimals=1)
        return f"The volume is {volume:.1f} Å³ an atom, and in the training data it is {span}"
    # These signals mark a cell that outgrows narrow training cells, and a molecule of a new size.
    if count > cells.largest and (signals.larger_cell[0] or signals.other_molecule[0]):
        return f"There are {count} atoms, and the training data have at most {cells.largest}"
    return None


def advice_for_start(bars: Bars) -> str:
    """Return what to do about a starting structure that is not trusted."""
    if bars.foreign:
        return "use a model that was trained and calibrated on this charge and spin"
    if bars.unknown[0]:
        return "add structures with that element to the training and calibration data"
    # The calibration came with the package, and was not made from the user's data.
    if bars.calibration.shipped_for:
        return "relax it, or calibrate the model on labels of your own"
    if has_ions_out_of_range(bars):
        return "keep the fragments within the model's reach"
    return (
        "either it is unlike the training data (relax it, or add such structures), or the limit "
        "is too tight for this model"
    )
