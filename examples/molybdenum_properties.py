"""A table of molybdenum's properties with bars, from the DFT data of Zuo et al. (arXiv:1906.08888).

    python examples/molybdenum_properties.py mlearn_Mo_train.extxyz.gz [MAX_STEPS]

It takes about a minute. Part of the data is MD, so `split` warns: every bar here is an estimate.
"""

import sys

import numpy as np
from ase import units
from ase.build import bcc110, bulk
from ase.optimize import BFGS
from scipy.optimize import brentq

from ase_uq import (
    GMPPotential,
    UncertainCalculator,
    energy_difference,
    propagate,
    read_dataset,
    split,
)

training, calibration = split(read_dataset(sys.argv[1]), (0.8, 0.2))
potential = GMPPotential().fit(training, max_steps=int(sys.argv[2]) if sys.argv[2:] else None)
calc = UncertainCalculator(potential).calibrate(calibration, training=training)


def lattice_constant(calculator):
    return brentq(lambda a: calculator.get_stress(bulk("Mo", a=a))[0], 3.05, 3.3, xtol=1e-7)


def elastic_constants(calculator):
    """C11, C12 and C44 in GPa."""
    crystal = bulk("Mo", a=lattice_constant(calculator), cubic=True)
    stresses = []
    for step in (0.005, -0.005):
        atoms = crystal.copy()
        strain = step * np.array([[1, 0, 0], [0, 0, 0.5], [0, 0.5, 0]])
        atoms.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
        stresses.append(calculator.get_stress(atoms)[[0, 1, 3]])
    return (stresses[0] - stresses[1]) / 0.01 / units.GPa


def relaxed(atoms):
    atoms.calc = calc
    BFGS(atoms, logfile=None).run(fmax=0.01, steps=100)
    return atoms


def formation(atoms):
    return energy_difference(calc, relaxed(atoms), [(len(atoms) / len(crystal), crystal)])


a = propagate(calc, lattice_constant, unit="Å")
crystal = bulk("Mo", a=a.value, cubic=True).repeat(3)
saddle = crystal[1:]
saddle.positions[0] /= 2  # half way into the vacancy, where symmetry holds it
table = {
    "lattice constant": a,
    "C11, C12, C44": propagate(calc, elastic_constants, unit="GPa"),
    "vacancy formation": formation(vacancy := crystal[1:]),
    "half way through its hop": energy_difference(calc, relaxed(saddle), vacancy),
    "two (110) surface cells": formation(bcc110("Mo", (1, 1, 10), a.value, vacuum=7)),
}
for name, estimate in table.items():
    print(f"{name:26}{estimate}")
