"""Scoring a potential's own training structures, by their errors in cross-validation.

The bar is centred on the final fit, and the same errors chose its form. No coverage is proved for
that, so it is an estimate.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import CrossValidationResiduals, Potential
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.scales import Scale
from ase_uq.uncertainty.scoring import Residuals, Scored, joined
from ase_uq.uncertainty.signals import Signals
from ase_uq.uncertainty.training_set import TrainingLatents


def rows_of(held: CrossValidationResiduals | None, frames: Sequence[Atoms]) -> np.ndarray | None:
    """Return each frame's row, if the frames are all that the potential was cross-validated on."""
    keys = structure_keys(frames).tolist()
    if held is None or set(keys) != set(held.keys.tolist()):
        return None
    return np.array(list(map(held.keys.tolist().index, keys)))


def crossed(
    potential: Potential,
    scale: Scale,
    neighbors: int,
    frames: Sequence[Atoms],
    embedded: Callable[[list[Atoms]], TrainingLatents],
) -> tuple[Scored, list[Atoms]]:
    """Score each fold, with distances from the other folds. Also return the frames scored."""
    held = potential.held_out
    rows = rows_of(potential.held_out, frames)
    assert held is not None
    assert rows is not None
    forces = np.split(held.forces, np.cumsum(held.sizes)[:-1])
    parts = []
    order = []
    for fold in np.unique(held.folds[held.folds >= 0]):
        inside = held.folds[rows] == fold
        tested, others = (list(compress(frames, mask)) for mask in (inside, ~inside))
        predictions = potential.predict_all(tested)
        signals = Signals(potential, embedded(others), neighbors, tested, predictions)
        at = rows[inside]
        residuals = Residuals(
            held.energies[at], np.concatenate([forces[i] for i in at]), held.stresses[at]
        )
        residuals.forces[~signals.judged] = np.nan
        parts.append(Scored.of(scale, signals, residuals))
        order += tested
    return joined(parts), order
