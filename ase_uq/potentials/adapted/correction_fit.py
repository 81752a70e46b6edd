"""The stages of `CorrectedPotential.fit`, and the result that is kept if Ctrl-C ends it early.

A correction is a small network that learns what a base potential lacks. It is first
cross-validated, to choose its strength (a factor from 0 to 1), and then trained on all labels. Its
error ratio is its held-out error over that of the base, and sets how steeply it fades far from the
labels. A poor base also gets rattled copies of the structures to train on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.potentials.adapted.correction import (
    Correction,
    Sample,
    cross_validated,
    label_error,
    new_network,
    with_rattled_copies,
)
from ase_uq.potentials.adapted.fading import Fading
from ase_uq.potentials.base import CrossValidationResiduals, Potential
from ase_uq.potentials.gmp_snn.potential import GMPPotential


class CorrectionFit:
    """One fit: a correction for each fold of the cross-validation, and then one on all labels."""

    def __init__(self, samples: Sequence[Sample], seed: int, options: Mapping[str, Any]) -> None:
        self._samples = samples
        self._seed = seed
        self._options = options
        self._by_fold: list[Correction] = []
        self._final_networks: list[GMPPotential] = []

    def run(self, base: Potential) -> tuple[Correction, CrossValidationResiduals]:
        """Run all stages, and return the correction with its cross-validation residuals."""
        self._samples = with_rattled_copies(self._samples, base, self._seed)
        strength, error_ratio, held_out = cross_validated(
            self._samples, self._seed, self._options, self._by_fold
        )
        correction = Correction.fitted(self._samples, self._train_final, strength, error_ratio)
        return correction, held_out

    def best_so_far(self) -> tuple[Correction, CrossValidationResiduals]:
        """Return the correction that fits the labels best, after `run` was interrupted.

        The candidates are those of the finished folds, and the unfinished one on all labels.
        The structures of an unfinished fold are scored by the errors of the uncorrected base.
        """
        finished = len(self._by_fold)
        without_copies = [sample._replace(copies=()) for sample in self._samples]
        strength, ratio, held_out = cross_validated(
            without_copies, self._seed, self._options, self._by_fold, cut_short=True
        )
        steepness = np.array(Fading.steepness_for(ratio))
        candidates = [
            replace(
                correction,
                fading=replace(correction.fading, steepness=steepness),
                strength=strength,
                error_ratio=ratio,
            )
            for correction in self._by_fold[: max(finished, 1)]
        ]
        # With rattled copies, a first network labels those, and the second is the correction.
        needed = 2 if any(sample.copies for sample in self._samples) else 1
        if sum(network.trained for network in self._final_networks) == needed:
            networks = iter(self._final_networks)
            candidates.append(
                Correction.fitted(self._samples, lambda _: next(networks), strength, ratio)
            )
        best = min(candidates, key=lambda correction: label_error(correction, self._samples))
        return best, held_out

    def _train_final(self, frames: list[Atoms]) -> GMPPotential:
        """Train a network on all labels. It is recorded first, so that an interrupt keeps it."""
        network = new_network(self._seed)
        self._final_networks.append(network)
        return network.fit(frames, **self._options)
