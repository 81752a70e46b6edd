"""The default bars outside the calibration data, with no labels from there.

``python shift.py`` scores the cases that the bars were designed on, and ``python shift.py unseen``
the others. Models train for 3,000 steps.
"""

import sys

import numpy as np
from ase import Atoms
from common import cached, trained
from shift_sets import SEEN, UNSEEN, Case

from ase_uq import GMPPotential, UncertainCalculator, evaluate

STEPS = 3000


def case_of(name: str) -> Case:
    return cached(f"shift-{name}", (SEEN | UNSEEN)[name])


def potential_of(name: str) -> GMPPotential:
    return trained(f"shift-{name}", GMPPotential(), case_of(name).training, max_steps=STEPS)[0]


def figures(calculator: UncertainCalculator, frames: list[Atoms]) -> list[float]:
    """For energies and then forces: coverage, worst error over bar, median bar over error."""
    energies, forces = [], []
    for atoms, own in zip(frames, calculator.predict(frames), strict=True):
        labels = atoms.calc.results
        energy = labels.get("free_energy", labels["energy"])
        energies.append([[abs(own.energy - energy), own.uncertainty]])
        if "forces" in labels:
            errors = np.linalg.norm(own.forces - labels["forces"], axis=1)
            forces.append(np.c_[errors, own.force_uncertainty])
    row = []
    for parts in (energies, forces):
        errors, bars = np.concatenate(parts).T if parts else np.full((2, 1), np.nan)
        covered = np.mean(errors <= bars) if parts else np.nan
        row += [covered, np.max(errors / bars), np.median(bars) / np.median(errors)]
    return row


def score(names: list[str]) -> None:
    rows = []
    print("set: energies covered, worst error over bar, median bar over error; the same for forces")
    for name in names:
        case = case_of(name)
        calculator = UncertainCalculator(potential_of(name))
        calculator.calibrate(case.calibration, training=case.training)
        for label, frames in case.shifted.items():
            rows.append(figures(calculator, frames))
            print(f"{name}, {label}:", *(f"{value:.3g}" for value in rows[-1]), flush=True)
        if case.test:
            result = evaluate(calculator, case.test)
            for kind, own in (("energies", result.energy), ("forces", result.forces)):
                print(
                    f"{name}, in distribution, {kind}: {own.bar.coverage:.1%} covered; pinball "
                    f"loss {own.bar.pinball_loss / own.constant_bar.pinball_loss:.2f} of a "
                    "constant bar's"
                )
    for kind, columns in zip(("energies", "forces"), np.split(np.array(rows), 2, 1), strict=True):
        covered, worst, widths = columns[~np.isnan(columns[:, 0])].T
        print(
            f"{kind}: {np.sum(covered >= 0.8)} of {len(covered)} sets are 80% covered (target 85% "
            f"of them); worst error {worst.max():.1f} bars (5); median width "
            f"{np.median(widths):.1f} (10)"
        )


if __name__ == "__main__":
    score(list(UNSEEN if sys.argv[1:] == ["unseen"] else SEEN))
