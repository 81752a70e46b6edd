"""`CorrectedPotential` on 30 labels, beside the base with offsets and the own potential.

    python correction.py PART [SYSTEM ...] [--base chgnet] [--keep FOLDER]

``accuracy`` draws the labels from a whole data set (Li3PS4, Si, Mo). ``shifted`` draws them from
cool crystals (Si, Mo), and tests on melts, surfaces and vacancies. ``learning`` counts the labels
that active learning needs from an xTB base.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.io import write
from common import load
from corpus import case_of
from systems import fluoroethanol, xtb

from ase_uq import (
    ActiveLearner,
    CalculatorPotential,
    CorrectedPotential,
    GMPPotential,
    Guard,
    UncertainCalculator,
)
from ase_uq.data.composition import energies_by_element
from ase_uq.dynamics import Thermostat

DATA_SETS = {"Li3PS4": "li3ps4", "Si": "silicon", "Mo": "molybdenum"}
LABELS = 30
TESTS = 40
TESTS_OF_A_GROUP = 6
wrapped = cache(CalculatorPotential)


def drawn(frames: list[Atoms], count: int, seed: int) -> list[Atoms]:
    return [frames[index] for index in np.random.default_rng(seed).permutation(len(frames))[:count]]


def energy_errors(results: Sequence, frames: list[Atoms]) -> np.ndarray:
    pairs = zip(results, frames, strict=True)
    return np.array([own.energy - atoms.get_potential_energy() for own, atoms in pairs])


def errors(results: Sequence, frames: list[Atoms], offsets: np.ndarray | None = None) -> str:
    """Return the RMSE in meV/atom and meV/Å, after taking off ``offsets`` (119,) in eV."""
    energies = energy_errors(results, frames)
    if offsets is not None:
        energies -= [offsets[atoms.numbers].sum() for atoms in frames]
    energies /= [len(atoms) for atoms in frames]
    forces = np.concatenate(
        [r.forces - a.get_forces() for r, a in zip(results, frames, strict=True)]
    )
    return ", ".join(f"{1e3 * np.sqrt(np.mean(own**2)):.1f}" for own in (energies, forces))


def tuned(title: str, frames: list[Atoms], arguments: argparse.Namespace) -> UncertainCalculator:
    base = wrapped(arguments.base)
    start = time.process_time()
    potential = CorrectedPotential(base, seed=arguments.seed).fit(frames)
    calculator = UncertainCalculator(potential).calibrate(frames)
    print(
        f"{title}, {arguments.base}: {(time.process_time() - start) / 60:.1f} core minutes with "
        f"bars (30); held-out error {potential.error_ratio:.2f} of the base's",
        flush=True,
    )
    if folder := arguments.keep:
        folder.mkdir(parents=True, exist_ok=True)
        write(folder / f"{title}-labels.traj", frames)
        calculator.save(folder / f"{title}.uq")
    return calculator


def compare(
    calculator: UncertainCalculator, frames: list[Atoms], tests: dict, others: dict
) -> list[bool]:
    """Print the errors on each test set, and return which energies the bars covered."""
    base = calculator.potential.base
    covered = []
    gaps = energy_errors(base.predict_all(frames), frames)
    offsets = energies_by_element([atoms.numbers for atoms in frames], gaps)
    for name, test in tests.items():
        results = list(calculator.predict(test))
        covered += list(abs(energy_errors(results, test)) <= [own.uncertainty for own in results])
        forces = [
            np.mean(np.linalg.norm(own.forces - a.get_forces(), axis=1) <= own.force_uncertainty)
            for own, a in zip(results, test, strict=True)
        ]
        bar = np.median([own.uncertainty / len(own.atoms) for own in results])
        rest = "".join(f"{k} {errors(own.predict_all(test), test)}; " for k, own in others.items())
        print(
            f"  {name}: tuned {errors(results, test)}; "
            f"base {errors(base.predict_all(test), test, offsets)}; {rest}"
            f"covered {np.mean(covered[-len(test) :]):.2f}, {np.mean(forces):.2f}; "
            f"median energy bar {1e3 * bar:.0f} meV/atom",
            flush=True,
        )
    return covered


def accuracy(arguments: argparse.Namespace) -> None:
    """Targets: a force error under both others, and at most 100 meV/Å for Li3PS4."""
    for name in arguments.systems or DATA_SETS:
        training, test = load(DATA_SETS[name])
        frames = drawn(training, LABELS, LABELS + arguments.seed)
        test = drawn(test, TESTS, 0)
        calculator = tuned(name, frames, arguments)
        if arguments.keep:
            write(arguments.keep / f"{name}-test.traj", test)
        compare(calculator, frames, {"test": test}, {"own": GMPPotential().fit(frames)})


def shifted(arguments: argparse.Namespace) -> None:
    """Target: no error above the base's."""
    for name in arguments.systems or ("Si", "Mo"):
        case = case_of(name)
        frames = drawn(case.training, LABELS, arguments.seed)
        tests = {group: drawn(own, TESTS_OF_A_GROUP, 0) for group, own in case.shifted.items()}
        covered = compare(tuned(f"cool-{name}", frames, arguments), frames, tests, {})
        print(f"  energies covered: {sum(covered)} of {len(covered)} (80%)")


def learning(arguments: argparse.Namespace) -> None:
    from tblite.ase import TBLite

    prior = CorrectedPotential(CalculatorPotential(TBLite(method="GFN1-xTB", verbosity=0)))
    for name, start in (("from GFN1", UncertainCalculator(prior)), ("from nothing", None)):
        with tempfile.TemporaryDirectory() as folder:
            learner = ActiveLearner(start, oracle=xtb, directory=folder, seed=arguments.seed)
            summary = learner.learn_from_md(
                Thermostat(500), fluoroethanol(), steps=2000, guard=Guard(tolerance=0.5)
            )
        print(f"{name}: {summary} (target: half the labels)", flush=True)


def main() -> None:
    parts = {own.__name__: own for own in (accuracy, shifted, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all")
    parser.add_argument("systems", nargs="*", metavar="SYSTEM")
    parser.add_argument("--base", default="sevennet")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the models and their structures")
    arguments = parser.parse_args()
    for name in [arguments.part] if arguments.part else parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
