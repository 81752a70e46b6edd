"""False stops of guards that were set from pilot runs, on 200 fresh runs of 2-fluoroethanol."""

import numpy as np
from common import cached
from systems import MOLECULE

from ase_uq import Guard

PILOTS = 59
FRESH = 200
STEPS = 500
RATE = 0.1


def measure() -> tuple[Guard, int]:
    calculator = MOLECULE.calculator(1)

    def dynamics(seed: int) -> object:
        atoms = MOLECULE.build()
        atoms.calc = calculator
        return MOLECULE.langevin(atoms, MOLECULE.run_temperature, seed)

    guard = Guard.from_pilot_runs(calculator, map(dynamics, range(PILOTS)), RATE, steps=STEPS)
    return guard, int(np.sum([guard.run(dynamics(1000 + i), STEPS).stopped for i in range(FRESH)]))


if __name__ == "__main__":
    guard, stops = cached("pilots", measure)
    print(f"{guard}, set for {RATE:.0%}: {stops / FRESH:.1%} of {FRESH} runs stop (target 15%)")
