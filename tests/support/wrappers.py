"""Calculators to wrap, and a quick calibration of them."""

from types import SimpleNamespace

import numpy as np
import torch
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from helpers import labelled

from ase_uq import CalculatorPotential, UncertainCalculator


def lennard_jones(epsilon=0.2):
    return LennardJones(sigma=2.3, epsilon=epsilon, rc=5.0, smooth=True)


class Hidden(Calculator):
    """EMT times a weight that lies behind another object, times that of a head."""

    implemented_properties = ("energy", "forces")

    def __init__(self, weight=1.1, head="a", noise=0.0):
        super().__init__()
        self.predictor = SimpleNamespace(model=torch.nn.Linear(1, 1))
        self.head = head
        torch.nn.init.constant_(self.predictor.model.weight, weight)
        self.noise = noise
        self.rng = np.random.default_rng(int(1e6 * noise))

    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        factor = self.predictor.model.weight.item() * {"a": 1, "b": 1.2}[self.head]
        factor += self.noise * self.rng.normal()
        plain = labelled(atoms, EMT()).calc.results
        self.results = {name: factor * plain[name] for name in self.implemented_properties}


def wrapped(calculator, sets, **options):
    calc = UncertainCalculator(CalculatorPotential(calculator, **options))
    return calc.calibrate(sets[1][:12], training=sets[0][:12])
