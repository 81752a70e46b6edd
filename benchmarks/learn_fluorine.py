"""Learning fluorine from QM9 pools, starting from a model of 20,000 molecules without it."""

import shutil
import sys
from functools import cache

import numpy as np
from ase import Atoms
from common import CACHE, report, trained

from ase_uq import ActiveLearner, GMPPotential, UncertainCalculator, evaluate
from ase_uq.datasets import qm9


@cache
def molecules() -> tuple[list[Atoms], list[Atoms]]:
    """Return F- and F+: those without fluorine, and those with it."""
    frames = qm9()
    return [a for a in frames if 9 not in a.numbers], [a for a in frames if 9 in a.numbers]


def shuffled_molecules(seed: int) -> list[list[Atoms]]:
    rng = np.random.default_rng(seed)
    return [[frames[i] for i in rng.permutation(len(frames))] for frames in molecules()]


def first_model(seed: int) -> tuple[UncertainCalculator, float]:
    """Return it, and the seconds of its training."""
    minus = shuffled_molecules(seed)[0]
    potential, seconds = trained("qm9", GMPPotential(seed=seed), minus[:20_000])
    calculator = UncertainCalculator(potential, scale="latent")
    return calculator.calibrate(minus[20_000:21_000], training=minus[:20_000]), seconds


def measure(seed: int) -> dict[str, float]:
    minus, plus = shuffled_molecules(seed)
    training = minus[:20_000]
    calibration = minus[20_000:21_000]
    old_test = minus[21_000:24_000]
    new_test = plus[:900]
    new_pool = plus[900:]
    mixed_pool = minus[24_000:43_700] + new_pool[:300]
    base, seconds = first_model(seed)

    old_error = 1e3 * evaluate(base, old_test).energy.mae
    results = {
        "first model: seconds of training": seconds,
        "first model: F- MAE, meV (35)": old_error,
    }
    base.set(unseen_elements="distance", energy_score="total")
    for name, frames in (("F-", old_test), ("F+", new_test)):
        distances = np.array([base.get_property("latent_distance", atoms) for atoms in frames])
        results[f"{name} flagged by distance, %"] = 100 * np.mean(
            distances > base.quantiles.distance
        )
        results[f"{name} latent distance, mean"] = distances.mean()
        results[f"{name} latent distance, deviation"] = distances.std()
    results["F+ coverage by the paper's recipe, %"] = (
        100 * evaluate(base, new_test).energy.bar.coverage
    )
    base.set(unseen_elements="infinite", energy_score="per_atom")

    def learn(name: str, pool: list[Atoms], rounds: int, labels: int, selection: str) -> float:
        folder = CACHE / f"run-{name}-{seed}"
        shutil.rmtree(folder, ignore_errors=True)
        share = 0 if selection == "random" else None  # the baseline trains on all its labels
        learner = ActiveLearner(
            base,
            training=training,
            calibration=calibration,
            directory=folder,
            calibration_share=share,
            seed=seed,
        )
        learner.learn_from_pool(pool, rounds, labels // rounds, selection=selection)
        new, old = (evaluate(learner.calculator, test).energy for test in (new_test, old_test))
        results[f"{name}: F+ MAE, meV"] = 1e3 * new.mae
        results[f"{name}: F+ MAE over F- MAE"] = new.mae / old.mae
        results[f"{name}: F- MAE over the first model's"] = 1e3 * old.mae / old_error
        results[f"{name}: F+ coverage, %"] = 100 * new.bar.coverage
        results[f"{name}: F- coverage, %"] = 100 * old.bar.coverage
        return new.mae

    learn("fluorine-pool", new_pool, 2, 600, "diverse")
    chosen = learn("mixed-pool", mixed_pool, 2, 400, "diverse")
    results["mixed pool: F+ MAE over random's (0.4)"] = chosen / learn(
        "random", mixed_pool, 1, 400, "random"
    )
    return results


if __name__ == "__main__":
    report("fluorine", measure, sys.argv[1:])
