"""Learning during MD from one structure, judged on fresh runs of the final model.

Name systems to run only those, and digits to run only those seeds.
"""

import shutil
import sys
import time
from functools import partial

import numpy as np
from ase import Atoms
from ase.calculators.emt import EMT
from audits import coverage
from common import CACHE, force_errors, report
from corpus.molecules import ring
from corpus.sampling import labelled
from systems import copper_gold, trifluoropropanol, xtb

from ase_uq import ActiveLearner, Guard, UncertainCalculator
from ase_uq.dynamics import Thermostat

RAMP = Thermostat(300, 5, 0.01, 0, 1800, 4000)
SYSTEMS = {
    "water": (lambda: [ring("H2O", n) for n in (3, 4)], xtb, Thermostat(200), 3000, 110),
    "ammonia": (lambda: [ring("NH3", 3)], xtb, Thermostat(120), 3000, 110),
    "trifluoropropanol": (lambda: [trifluoropropanol()], xtb, Thermostat(500), 10_000, 200),
    "copper-gold": (lambda: [copper_gold()], EMT, RAMP, 4000, 150),
    "copper-gold-held": (lambda: [copper_gold()], EMT, RAMP, 6000, 150),
}
"""The starts, the reference, the dynamics, the steps and the budget."""
RUNS = 4
FRAMES = 40


def fresh_run(name: str, start: Atoms, calculator: UncertainCalculator, seed: int) -> tuple:
    """Return whether `Guard()` lets it finish, and evenly spaced frames up to its end."""
    _, _, thermostat, steps, _ = SYSTEMS[name]
    atoms = start.copy()
    frames = []
    atoms.calc = calculator
    dynamics = thermostat(atoms, np.random.default_rng(seed))
    dynamics.attach(lambda: frames.append(atoms.copy()), interval=steps // FRAMES)
    return not Guard().run(dynamics, steps).stopped, frames[1:]


def large_melt(melt: Atoms, calculator: UncertainCalculator) -> bool:
    atoms = melt.repeat((2, 2, 4))
    atoms.calc = calculator
    dynamics = Thermostat(1800, 5, 0.01, 0)(atoms, np.random.default_rng(0))
    return not Guard().run(dynamics, 500).stopped


def measure(name: str, seed: int) -> dict[str, float]:
    build, reference, thermostat, steps, budget = SYSTEMS[name]
    shutil.rmtree(folder := CACHE / f"run-{name}-{seed}", ignore_errors=True)
    starts = build()
    learner = ActiveLearner(oracle=reference, directory=folder, seed=seed)
    seconds = -time.process_time()
    summary = learner.learn_from_md(thermostat, starts, steps=steps, max_labels=budget)
    seconds += time.process_time()
    print(f"{name}, seed {seed}: {summary}", flush=True)
    calculator = learner.calculator
    runs = [
        fresh_run(name, starts[i % len(starts)], calculator, 70 + 10 * seed + i)
        for i in range(RUNS)
    ]
    frames = labelled([atoms for _, own in runs for atoms in own], reference)
    covered = 100 * coverage(calculator, frames)
    results = {
        "labels": summary.labels,
        "finished": summary.finished,
        "energies covered, % (85 to 95)": covered[0],
        "forces covered, % (85 to 95)": covered[1],
        "force MAE, meV/Å": 1e3 * abs(force_errors(calculator.potential, frames)).mean(),
        f"fresh runs that finish under Guard(), of {RUNS}": sum(own for own, _ in runs),
        "seconds": seconds,
        "MB (20)": sum(own.stat().st_size for own in folder.rglob("*") if own.is_file()) / 1e6,
    }
    if thermostat is RAMP:
        results["512 atoms at 1800 K finish"] = large_melt(summary.walkers[0], calculator)
    return results


if __name__ == "__main__":
    seeds = [own for own in sys.argv[1:] if own.isdigit()]
    for system in [own for own in sys.argv[1:] if own in SYSTEMS] or SYSTEMS:
        print(f"== {system}")
        report(f"on-the-fly-{system}", partial(measure, system), seeds)
