"""Active learning of a new element: fluorine, for a model of 20,000 QM9 molecules without it.

    python learn_fluorine.py [SEED ...]

F- stands for the molecules without fluorine, and F+ for those with it. The first model should flag
F+ as unfamiliar. It then learns from a pool of F+, and from a pool in which F+ is rare, where its
choice is compared with a random one. A number in brackets after a figure's name is its target.
"""

import shutil
import sys
from functools import cache

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers
from common import CACHE, report, trained

from ase_uq import ActiveLearner, GMPPotential, UncertainCalculator, evaluate
from ase_uq.datasets import qm9

FLUORINE = atomic_numbers["F"]
# The uses of the shuffled F- molecules.
TRAINING = slice(20_000)
CALIBRATION = slice(20_000, 21_000)
TEST = slice(21_000, 24_000)
POOL = slice(24_000, 43_700)
FLUORINATED_TEST_SIZE = 900
"""So many of the shuffled F+ molecules are tested on. The others can be chosen for labelling."""
FLUORINATED_IN_MIXED_POOL = 300
"""With the F- `POOL`, they make a pool of 20,000."""


@cache
def molecules() -> tuple[list[Atoms], list[Atoms]]:
    """Return F- and F+: those without fluorine, and those with it."""
    frames = qm9()
    without_fluorine = [atoms for atoms in frames if FLUORINE not in atoms.numbers]
    with_fluorine = [atoms for atoms in frames if FLUORINE in atoms.numbers]
    return without_fluorine, with_fluorine


def shuffled_molecules(seed: int) -> list[list[Atoms]]:
    """Return F- and F+, each in a random order."""
    rng = np.random.default_rng(seed)
    return [[frames[i] for i in rng.permutation(len(frames))] for frames in molecules()]


def first_model(seed: int) -> tuple[UncertainCalculator, float]:
    """Return the calibrated model that has seen no fluorine, and the seconds of its training."""
    plain, _ = shuffled_molecules(seed)
    potential, seconds = trained("qm9", GMPPotential(seed=seed), plain[TRAINING])
    calculator = UncertainCalculator(potential, scale="latent")
    return calculator.calibrate(plain[CALIBRATION], training=plain[TRAINING]), seconds


def detection(
    model: UncertainCalculator, plain: list[Atoms], fluorinated: list[Atoms]
) -> dict[str, float]:
    """Return how well the latent distance alone tells F+ from F-, with no look at the elements."""
    results = {}
    model.set(unseen_elements="distance", energy_score="total")
    for name, frames in (("F-", plain), ("F+", fluorinated)):
        distances = np.array([model.get_property("latent_distance", atoms) for atoms in frames])
        flagged = distances > model.quantiles.distance
        results[f"{name} flagged by distance, %"] = 100 * np.mean(flagged)
        results[f"{name} latent distance, mean"] = distances.mean()
        results[f"{name} latent distance, deviation"] = distances.std()
    coverage = evaluate(model, fluorinated).energy.bar.coverage
    results["F+ coverage by the paper's recipe, %"] = 100 * coverage
    model.set(unseen_elements="infinite", energy_score="per_atom")
    return results


def measure(seed: int) -> dict[str, float]:
    """Return all figures of one seed, by name."""
    plain, fluorinated = shuffled_molecules(seed)
    old_test = plain[TEST]
    new_test = fluorinated[:FLUORINATED_TEST_SIZE]
    new_pool = fluorinated[FLUORINATED_TEST_SIZE:]
    mixed_pool = plain[POOL] + new_pool[:FLUORINATED_IN_MIXED_POOL]
    base, seconds = first_model(seed)

    old_error = 1e3 * evaluate(base, old_test).energy.mae
    results = {
        "first model: seconds of training": seconds,
        "first model: F- MAE, meV (35)": old_error,
    }
    results |= detection(base, old_test, new_test)

    def learn(name: str, pool: list[Atoms], rounds: int, labels: int, selection: str) -> float:
        """Learn from a pool, add its figures to the results, and return the F+ MAE in eV."""
        folder = CACHE / f"run-{name}-{seed}"
        shutil.rmtree(folder, ignore_errors=True)
        share = 0 if selection == "random" else None  # the baseline trains on all its labels
        learner = ActiveLearner(
            base,
            training=plain[TRAINING],
            calibration=plain[CALIBRATION],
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

    learn("fluorine-pool", new_pool, rounds=2, labels=600, selection="diverse")
    chosen_error = learn("mixed-pool", mixed_pool, rounds=2, labels=400, selection="diverse")
    random_error = learn("random", mixed_pool, rounds=1, labels=400, selection="random")
    results["mixed pool: F+ MAE over random's (0.4)"] = chosen_error / random_error
    return results


if __name__ == "__main__":
    report("fluorine", measure, sys.argv[1:])
