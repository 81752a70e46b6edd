"""Making a first model from a base potential and a few labels, with bars if the labels allow.

The base is a pretrained network or a cheap calculator. A `CorrectedPotential` adapts it to the
labels. Training from a base, active learning and audits all begin this way.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.potentials.adapted.corrected import CorrectedPotential
from ase_uq.potentials.adapted.tuned import FEWEST
from ase_uq.potentials.base import Potential
from ase_uq.runtime.interrupts import interruptible
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.calibrating import check_alike
from ase_uq.uncertainty.conformal.quantile import scores_needed
from ase_uq.uncertainty.settings import Settings


def first_model(
    base: Potential,
    settings: Settings,
    training: Sequence[Atoms],
    calibration: Sequence[Atoms] | None = None,
    *,
    seed: int,
    fit_options: Mapping[str, Any],
    on_interrupt: Callable[[UncertainCalculator], None] | None = None,
) -> UncertainCalculator:
    """Tune or correct ``base`` on the ``training`` structures, and calibrate the result.

    The bars come from the ``calibration`` structures if there are enough of those for the α of the
    ``settings``. Otherwise they come from cross-validation on the training structures. If those
    are too few as well, the model has no bars. With ``calibration=None``, the fit is always
    cross-validated, which needs five different structures.

    After Ctrl-C, ``on_interrupt`` gets the best model so far, if there is one, and the
    `KeyboardInterrupt` is raised again.
    """
    potential = CorrectedPotential(base, seed=seed)
    calculator = UncertainCalculator(potential, **vars(settings))
    check_alike(potential, training=training, calibration=calibration or [])
    needed = scores_needed(settings.alpha)
    # FEWEST is the number of different structures that a cross-validated fit needs.
    can_cross_validate = len(set(structure_keys(training))) >= max(needed, FEWEST)

    def calibrate() -> UncertainCalculator:
        if calibration is not None and len(calibration) >= needed:
            return calculator.calibrate(calibration, training)
        # ``held_out`` has the cross-validation errors. A fold of -1 marks a structure with none.
        if potential.held_out and (potential.held_out.folds >= 0).sum() >= needed:
            return calculator.calibrate(training)
        return calculator

    try:
        with interruptible():
            if calibration is None or (len(calibration) < needed and can_cross_validate):
                potential.fit(training, **fit_options)
            else:
                potential.retrain(training, [], restart=True, **fit_options)
            return calibrate()
    except KeyboardInterrupt:
        if on_interrupt and potential.trained:
            on_interrupt(calibrate())
        raise
