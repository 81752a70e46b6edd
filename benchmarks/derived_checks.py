"""The bars on derived quantities of models that had no part in fitting their weights.

    python derived_checks.py differences | vacancies | cost

Targets
- The vacancy's bar in 500 atoms is within 1.3 times that in 108, and under 1 eV for Cu and Al.
- With its bars, a table takes at most five times as long as without. Time it on an idle machine.
"""

import sys
import time
import warnings
from itertools import pairwise

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from common import DATA
from derived_data import SYSTEMS, model
from published import xtb

from ase_uq import (
    CalculatorPotential,
    UncertainCalculator,
    crystal_properties,
    energy_difference,
    read_dataset,
    train,
)
from ase_uq.observables.crystal import Crystal

CALIBRATION_FRAMES = 20


def differences():
    """Take differences of successive random frames. A wrapped or tuned model gets others."""
    cases = [("EMT", EMT, "Cu"), ("EMT", EMT, "Ni"), ("xTB", xtb, "aspirin")]
    cases += [("chgnet", None, "Si"), ("sevennet-l3i5", None, "Mo"), ("tuned", None, "Si")]
    for name, make, system in cases:
        frames = read_dataset(DATA / SYSTEMS[system])
        frames = [frames[index] for index in np.random.default_rng(1).permutation(len(frames))]
        if make:
            calc = UncertainCalculator(CalculatorPotential(make()))
            calc.calibrate(frames[:CALIBRATION_FRAMES])
        elif name == "tuned":
            calc = train(frames[:CALIBRATION_FRAMES], base="sevennet", max_seconds=90).calculator
        else:
            calc = UncertainCalculator.pretrained(name)
        errors = []
        bars = []
        for final, initial in pairwise(frames[CALIBRATION_FRAMES:][:21]):
            weight = len(final) / len(initial)
            found = energy_difference(calc, final, [(weight, initial)])
            true = final.get_potential_energy() - weight * initial.get_potential_energy()
            errors.append(abs(found.value - true) / len(final))
            bars.append(found.uncertainty / len(final))
        print(
            f"{name} on {system}: {np.less_equal(errors, bars).sum()} of {len(bars)} covered, "
            f"median bar {np.median(bars) / np.median(errors):.1f} times the median error"
        )


def vacancies():
    """Print SevenNet's unrelaxed vacancy in two sizes of cell."""
    for symbol in ("Cu", "Al"):
        for repeat in (3, 5):
            crystal = bulk(symbol, cubic=True).repeat(repeat)
            found = energy_difference(model(), crystal[1:], [(1 - 1 / len(crystal), crystal)])
            print(f"{symbol}, {len(crystal)} atoms: {found.value:.2f} ± {found.uncertainty:.2f} eV")


def cost():
    """Time a table, and the same calculations without any bars."""
    for atoms in (bulk("Cu"), bulk("Cu"), bulk("MgO", "rocksalt", a=4.25)):
        times = [time.process_time()]
        start = Crystal.of(atoms)
        crystal = start.at(start.relaxed(model()))
        crystal.elastic(model())
        times.append(time.process_time())
        crystal.vacancy(model(), None)
        for facet in crystal.facets:
            crystal.surface(model(), facet)
        times.append(time.process_time())
        crystal_properties(model(), atoms, rows=["bulk modulus"])
        times.append(time.process_time())
        crystal_properties(model(), atoms)
        times.append(time.process_time())
        moduli, defects, barred_moduli, barred = np.diff(times)
        print(
            f"{atoms.symbols}: the whole table {barred / (moduli + defects):.1f} times as long, "
            f"the moduli alone {barred_moduli / moduli:.1f} times"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"differences": differences, "vacancies": vacancies, "cost": cost}[sys.argv[1]]()
