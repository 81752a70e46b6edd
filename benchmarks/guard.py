"""Stability of unguarded MD, and the guard's trade-off between false stops and missed failures.

Runs are recorded unguarded. A guard would have stopped at the first frame over its limits, so
one record serves every limit. Training data and runs are not those the defaults were chosen on.
"""

import sys

import numpy as np
from ase import Atoms
from common import DOCS, cached
from matplotlib.figure import Figure
from systems import COPPER, MOLECULE, System

from ase_uq import Guard, UncertainCalculator

RUNS, STEPS, FAILURE = 20, 5000, 1.0
SEEDS = {"fluoroethanol": 1, "copper": 0}
HEATING_RATE = 1.0
"""K a step, from the training temperature."""


def record(system: System, calculator: UncertainCalculator, seed: int, heated: bool) -> np.ndarray:
    """Return largest novelty, whether the default guard objects, and true error, for each step.

    The reference is asked every 20th step, and at every step while the error is over a tenth of
    `FAILURE` (a third for the molecule). A heated run ends at its first failure.
    """
    atoms: Atoms = system.build()
    atoms.calc, reference, guard, rows, error = calculator, system.reference(), Guard(), [], 0.0
    dynamics = system.langevin(atoms, system.run_temperature, seed)
    watch = FAILURE / (3 if system is MOLECULE else 10)
    for step, _ in enumerate(dynamics.irun(20 * STEPS if heated else STEPS)):
        if step % 20 == 0 or error > watch or (heated and system is MOLECULE):
            error = np.linalg.norm(reference.get_forces(atoms) - atoms.get_forces(), axis=1).max()
        rows.append((calculator.bars().novelty.max(), guard.objection(atoms) is not None, error))
        if heated:
            dynamics.set_temperature(
                temperature_K=system.training_temperature + HEATING_RATE * step
            )
            if error > FAILURE:
                break
    return np.array(rows)


def measure(system: System) -> tuple[list[np.ndarray], list[np.ndarray], float]:
    calculator = system.calculator(SEEDS[system.name])
    runs = [record(system, calculator, 5000 + seed, False) for seed in range(RUNS)]
    ramps = [record(system, calculator, 6000 + seed, True) for seed in range(RUNS)]
    return runs, ramps, Guard().limits(calculator)["novelty"]


def main(systems: list[System]) -> None:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    limits = np.geomspace(1, 300, 400)
    for system, panel in zip(systems, figure.subplots(1, 2, sharey=True), strict=False):
        runs, ramps, default = cached(f"guard-{system.name}", lambda system=system: measure(system))
        worst = np.array([run[:, 2].max() for run in runs])
        failed = [ramp for ramp in ramps if ramp[-1, 2] > FAILURE]
        trusted = [
            ramp[: ramp[:, 1].argmax(), 2].max(initial=0) for ramp in failed if ramp[:, 1].any()
        ]
        print(
            f"{system.name}: {np.sum(worst <= FAILURE)} of {RUNS} unguarded runs "
            f"stay under {FAILURE} eV/Å "
            f"(worst {worst.max():.3f}). Guard(), at novelty {default:.1f}: "
            f"{sum(not run[:, 1].any() for run in runs)} finish, "
            f"{len(trusted)} of {len(failed)} heated runs "
            f"are stopped in time (worst trusted error {max(trusted):.3f} eV/Å)"
        )
        finished = [sum(run[:, 0].max() <= limit for run in runs) for limit in limits]
        caught = [sum(ramp[:, 0].max() > limit for ramp in failed) for limit in limits]
        panel.plot(limits, finished, label="cool runs that finish")
        panel.plot(limits, caught, label="heated runs stopped in time", ls="-.")
        panel.axvline(default, color="grey", ls="--", lw=1, label="Guard()")
        panel.set(xscale="log", xlabel="max_novelty", title=system.name, yticks=range(0, 21, 5))
        panel.xaxis.set_major_formatter("{x:g}")
    figure.axes[0].set_ylabel(f"of {RUNS} runs")
    figure.legend(handles=figure.axes[0].lines, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS / "guard-trade-off.png", dpi=110)


if __name__ == "__main__":
    main(
        [system for system in (MOLECULE, COPPER) if system.name in sys.argv[1:] or not sys.argv[1:]]
    )
