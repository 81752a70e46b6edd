"""`CorrectedPotential` on pretrained models, beside the base with offsets and the own potential.

Name parts to run only those: accuracy, splits, shifted, student, learning.
"""

import sys
import tempfile
import time
from functools import cache

import numpy as np
from ase import Atoms
from ase.build import bulk
from audits import coverage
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
from ase_uq.data.properties import BARS
from ase_uq.dynamics import Thermostat, langevin

wrapped = cache(CalculatorPotential)


def drawn(frames: list[Atoms], count: int, seed: int) -> list[Atoms]:
    return [frames[index] for index in np.random.default_rng(seed).permutation(len(frames))[:count]]


def errors(results: list, frames: list[Atoms], offset: float = 0.0) -> str:
    """Return the RMSE in meV/atom and meV/Å."""
    pairs = list(zip(results, frames, strict=True))
    energies = np.array(
        [(own.energy - a.get_potential_energy()) / len(a) - offset for own, a in pairs]
    )
    forces = np.concatenate([own.forces - a.get_forces() for own, a in pairs])
    return ", ".join(f"{1e3 * np.sqrt(np.mean(own**2)):.1f}" for own in (energies, forces))


def compare(title: str, base: str, frames: list[Atoms], tests: dict) -> UncertainCalculator:
    start = time.process_time()
    potential = CorrectedPotential(wrapped(base)).fit(frames)
    calculator = UncertainCalculator(potential).calibrate(frames)
    form = f"kept {potential.correction.kept}, strength {potential.correction.strength}"
    print(f"{title}, {base}, {len(frames)} labels: {time.process_time() - start:.0f} s; {form}")
    own, of_base = GMPPotential().fit(frames), potential._of_base
    gaps = np.array([(of_base(a).energy - a.get_potential_energy()) / len(a) for a in frames])
    for name, test in tests.items():
        results = list(calculator.predict(test))
        bar = np.median([own.uncertainty / len(own.atoms) for own in results])
        print(
            f"  {name}: corrected {errors(results, test)}; base "
            f"{errors(list(map(of_base, test)), test, gaps.mean())}; own "
            f"{errors(own.predict_all(test), test)}; "
            f"covered {coverage(calculator, test).round(2)}; "
            f"energy bar {bar / np.quantile(abs(gaps - gaps.mean()), 0.9):.2f} of the base's",
            flush=True,
        )
    return calculator


def accuracy() -> None:
    for base, name, counts in (
        *(("chgnet", name, (10, 30)) for name in ("li3ps4", "silicon", "molybdenum")),
        ("sevennet", "li3ps4", (30,)),
    ):
        training, test = load(name)
        for count in counts:
            compare(name, base, drawn(training, count, count), {"test": drawn(test, 40, 0)})


def splits() -> None:
    """Pools the published sets, so that the 30 labels and 40 test structures are drawn alike."""
    for name in ("li3ps4", "silicon", "molybdenum"):
        pool, covered = [atoms for part in load(name) for atoms in part], []
        for seed in range(5):
            frames = drawn(pool, 70, seed)
            potential = CorrectedPotential(wrapped("chgnet")).fit(frames[:30])
            calculator = UncertainCalculator(potential).calibrate(frames[:30])
            covered.append(coverage(calculator, frames[30:]))
            print(f"{name}, split {seed}: {covered[-1].round(2)}", flush=True)
        print(f"{name}: energies and forces covered {np.mean(covered, 0).round(3)} (0.86 to 0.94)")


def shifted() -> None:
    for name in ("Si", "Mo"):
        case = case_of(name)
        tests = {group: drawn(frames, 5, 0) for group, frames in case.shifted.items()}
        compare(f"cool {name}", "chgnet", drawn(case.training, 30, 0), tests)


def student() -> None:
    """Also times the teacher, and runs MD with it."""
    training, test = load("silicon")
    teacher = compare("silicon", "chgnet", frames := drawn(training, 30, 30), {"test": test})
    pool = [atoms.copy() for atoms in frames * 5]
    for seed, atoms in enumerate(pool):
        atoms.rattle(0.06, seed=seed)
    with tempfile.TemporaryDirectory() as folder:
        learner = ActiveLearner(
            oracle=teacher, directory=folder, calibration_share=0, fit_options={"max_steps": 1}
        )
        learner.learn_from_pool(pool, 1, len(pool))
        quick = UncertainCalculator(GMPPotential().fit(learner.labelled + frames))
    print(f"student: {errors(quick.potential.predict_all(test), test)} (1.2 times the teacher's)")
    cells, times = [atoms for atoms in pool if len(atoms) == 64][:8], []
    for task in (
        wrapped("chgnet").calculator.get_forces,
        lambda atoms: [teacher.get_property(name, atoms) for name in ("forces", *BARS)],
        quick.get_forces,
    ):
        start = time.process_time()
        list(map(task, cells))
        times.append(time.process_time() - start)
    print(
        f"with bars over the base: {times[1] / times[0]:.2f} (1.15); "
        f"student {times[1] / times[2]:.0f} times quicker (100)"
    )
    atoms = bulk("Si", cubic=True)
    atoms.calc = teacher
    kelvin = [
        atoms.get_temperature()
        for _ in langevin(atoms, 1000, rng=np.random.default_rng(0)).irun(2000)
    ]
    print(
        f"2,000 steps at 1000 K: mean {np.mean(kelvin):.0f} K, "
        f"shortest bond {np.sort(atoms.get_all_distances(mic=True))[:, 1].min():.2f} Å"
    )


def learning() -> None:
    from tblite.ase import TBLite

    prior = CorrectedPotential(CalculatorPotential(TBLite(method="GFN1-xTB", verbosity=0)))
    for name, start in (("from GFN1", UncertainCalculator(prior)), ("from nothing", None)):
        with tempfile.TemporaryDirectory() as folder:
            learner = ActiveLearner(start, oracle=xtb, directory=folder)
            summary = learner.learn_from_md(
                Thermostat(500), fluoroethanol(), steps=2000, guard=Guard(tolerance=0.5)
            )
        print(f"{name}: {summary} (target: half the labels)", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("accuracy", "splits", "shifted", "student", "learning"):
        globals()[part]()
