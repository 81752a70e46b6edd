"""What is unfamiliar about a structure, and what to do about it, in a chemist's words."""

from __future__ import annotations

import numpy as np
from ase import Atoms

from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.signals.surroundings import neighbor_counts

NEXT_STEPS = (
    "To go on, learn there (learn_from_md, or ase-uq learn --md), or measure the true error with a "
    "few labels (audit, or ase-uq audit) and use the model that it returns"
)
FIXED_CELL = "keep the cell fixed, or accept a larger strain (--strain-tolerance)"
BETTER_MODEL = (
    "Train it further (learn_from_md, or ase-uq learn --md), correct it with labels "
    "(CorrectedPotential, or ase-uq train --base)"
)


def named(atoms: Atoms, atom: int) -> str:
    return f"atom {atom} ({atoms.symbols[atom]})"


def has_loose_ions(bars: Bars) -> bool:
    """Tell whether one structure has far fragments that may pull on each other unseen."""
    structure = bars.signals.apart.get(0)
    return bool(structure and structure.charged and bars.undetermined.of_fragments(structure).cause)


def unfamiliar(bars: Bars, atom: int) -> str:
    """Return a sentence on how this atom of one structure differs from the model's data."""
    if sentence := _unfamiliar_neighbors(bars, atom) or unfamiliar_cell(bars):
        return sentence
    if not bars.estimates.worst[atom]:
        return "It is like the calibration data, where the model's errors are that large too"
    rule = bars.calibration.rule
    signals = bars.signals
    measured = rule.formula.measured(signals)[atom, :-1]
    edges = rule.edges[signals.numbers[atom]]
    times = max((measured / (edges + 1e-12))[~rule.formula.squared].max(), 1.0)
    return f"Its surroundings lie {times:.1f} times as far from the training data as is usual"


def _unfamiliar_neighbors(bars: Bars, atom: int) -> str | None:
    atoms = bars.signals.frames[0]
    around = bars.signals.training.references.get("surroundings")
    if around is None:
        return None
    pairs = bars.signals.part.pairs
    numbers = atoms.numbers
    own = np.flatnonzero((pairs.ends == atom).any(axis=1))
    others = pairs.ends[own].sum(axis=1) - atom
    lengths = pairs.distances()[own]
    shortest = around.shortest[numbers[atom], numbers[others]]
    margins = lengths / np.minimum(shortest, around.reach)
    if len(own) and margins[row := margins.argmin()] < 0.98:
        ever = f"closer than {min(shortest[row], around.reach):.2f} Å"
        return (
            f"It is {lengths[row]:.2f} Å from {named(atoms, others[row])}, and in the training "
            f"data these elements are never {ever}"
        )
    count = neighbor_counts(numbers, pairs)[atom]
    fewest, most = around.neighbors[around.groups[numbers[atom]]]
    if not fewest - 0.4 < count < most + 0.4:
        span = " to ".join(dict.fromkeys(f"{own:.0f}" for own in (fewest, most)))
        return (
            f"Its coordination number is {count:.1f}, and in the training data that of "
            f"{atoms.symbols[atom]} is {span}"
        )
    return None


def unfamiliar_cell(bars: Bars) -> str | None:
    """Return a sentence on the density or the size, if the training set has none like it."""
    signals = bars.signals
    cells = bars.signals.training.references["cells"]
    count = len(signals.numbers)
    volume = signals.volumes[0] / count
    (low, high) = cells.volumes
    if volume < 0.995 * low or volume > 1.005 * high:
        span = " to ".join(dict.fromkeys(f"{end:.1f}" for end in (low, high)))
        return f"The volume is {volume:.1f} Å³ an atom, and in the training data it is {span}"
    if count > cells.largest and (signals.larger_cell[0] or signals.other_molecule[0]):
        return f"There are {count} atoms, and the training data have at most {cells.largest}"
    return None


def remedy(bars: Bars) -> str:
    """Return what to do about a starting structure that is not trusted."""
    if bars.foreign:
        return "use a model that was trained and calibrated on this charge and spin"
    if bars.unknown[0]:
        return "add structures with that element to the training and calibration data"
    if bars.calibration.shipped_for:
        return "relax it, or calibrate the model on labels of your own"
    if has_loose_ions(bars):
        return "keep the fragments within the model's reach"
    return (
        "either it is unlike the training data (relax it, or add such structures), or the limit "
        "is too tight for this model"
    )
