"""Learning 2-fluoroethanol on the fly with xTB, from one structure: 20 ps at 500 K."""

import sys
import time

import ase.io
import numpy as np
from common import CACHE, report
from systems import MOLECULE, xtb

from ase_uq import ActiveLearner, Guard
from ase_uq.dynamics import Thermostat

STEPS, TEMPERATURE, AUDIT_RATE = 40_000, 500, 0.002
FRESH_RUNS, FRESH_STEPS = 20, 5000


def measure(seed: int) -> dict[str, float]:
    learner, start = (
        ActiveLearner(oracle=xtb, directory=CACHE / f"run-md-{seed}", seed=seed),
        time.time(),
    )
    summary = learner.learn_from_md(
        Thermostat(TEMPERATURE, MOLECULE.timestep),
        MOLECULE.build(),
        steps=STEPS,
        audit_rate=AUDIT_RATE,
    )
    seconds, reference = time.time() - start, xtb()
    frames = ase.io.read(learner.directory / "walker-0.extxyz", "::4")
    errors = [
        np.linalg.norm(a.get_forces() - reference.get_forces(a), axis=1).max() for a in frames
    ]
    finished = 0
    for run in range(FRESH_RUNS):
        atoms = MOLECULE.build()
        atoms.calc = learner.calculator
        dynamics = MOLECULE.langevin(atoms, TEMPERATURE, 7000 + 100 * seed + run)
        finished += not Guard().run(dynamics, FRESH_STEPS).stopped
    return {
        "steps labelled, audits included, % (1)": 100 * summary.labels / summary.steps,
        "audited force coverage, % (85 to 95)": 100 * summary.audit_coverage,
        "median of the largest force error in a frame, eV/Å": np.median(errors),
        "frames with a force error over 1 eV/Å, %": 100 * np.mean(np.array(errors) > 1),
        "mean temperature, K": np.mean([atoms.get_temperature() for atoms in frames]),
        "fresh guarded runs that finish, of 20 (18)": finished,
        "seconds of learning": seconds,
    }


if __name__ == "__main__":
    report("on-the-fly", measure, sys.argv[1:])
