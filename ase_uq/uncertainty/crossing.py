"""Calibration scores from cross-validation, for a potential with too few labels to split.

Each training structure is scored by the error of the fit that left its fold out. The bar is then
centred on the final fit, and the same errors chose the form of that fit. No coverage is proved for
this, so such a bar is an estimate.

The potential keeps these errors in ``held_out``, where a fold of -1 marks a structure that was
never left out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress, cycle

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import CrossValidationResiduals, Potential
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.scales import Scale
from ase_uq.uncertainty.scoring import Residuals, Scored, joined
from ase_uq.uncertainty.signals import Signals
from ase_uq.uncertainty.training_set import TrainingLatents


def rows_of(
    held_out: CrossValidationResiduals | None, frames: Sequence[Atoms]
) -> np.ndarray | None:
    """Return each frame's row in the cross-validation residuals.

    Return None unless the frames are exactly those that the potential was cross-validated on.
    """
    keys = structure_keys(frames).tolist()
    if held_out is None or set(keys) != set(held_out.keys.tolist()):
        return None
    # A geometry has a row for each of its charges and spins, and its frames take those in turn.
    turns = {key: cycle(np.flatnonzero(held_out.keys == key)) for key in keys}
    return np.array([next(turns[key]) for key in keys])


def score_folds(
    potential: Potential,
    scale: Scale,
    neighbors: int,
    frames: Sequence[Atoms],
    embed: Callable[[list[Atoms]], TrainingLatents],
) -> tuple[Scored, list[Atoms]]:
    """Score each fold, with latent distances measured from the other folds.

    ``embed`` makes training latents of some frames, and ``neighbors`` is the number of them that a
    distance is averaged over. Return the scores, and the scored frames in the same order.
    """
    held_out = potential.held_out
    rows = rows_of(potential.held_out, frames)
    assert held_out is not None
    assert rows is not None
    forces = np.split(held_out.forces, np.cumsum(held_out.sizes)[:-1])
    fold_scores = []
    scored_frames = []
    for fold in np.unique(held_out.folds[held_out.folds >= 0]):
        in_fold = held_out.folds[rows] == fold
        tested = list(compress(frames, in_fold))
        others = list(compress(frames, ~in_fold))
        predictions = potential.predict_all(tested)
        signals = Signals(potential, embed(others), neighbors, tested, predictions)
        fold_rows = rows[in_fold]
        residuals = Residuals(
            held_out.energies[fold_rows],
            np.concatenate([forces[row] for row in fold_rows]),
            held_out.stresses[fold_rows],
        )
        # Fixed atoms do not count if the potential was not trained on their forces.
        residuals.forces[~signals.judged] = np.nan
        fold_scores.append(Scored.of(scale, signals, residuals))
        scored_frames += tested
    return joined(fold_scores), scored_frames
