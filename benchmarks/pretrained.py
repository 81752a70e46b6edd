"""Pretrained CHGNet on mlearn Si and Mo: coverage, guarded MD, and the cost of bars.

Run it with ``coverage`` first, then with ``guard``, and with ``cost`` on an idle machine.
"""

import sys
import time
import warnings
from itertools import compress

import numpy as np
from ase import Atoms
from ase.build import bulk
from common import CACHE, DATA, load
from splits import Study
from systems import xtb

from ase_uq import AseUqWarning, CalculatorPotential, Guard, UncertainCalculator, read_dataset
from ase_uq.data.properties import BARS
from ase_uq.dynamics import langevin
from ase_uq.structures.identity import structure_keys


def coverage(symbol: str) -> None:
    frames = read_dataset(sorted(DATA.glob(f"periodic/mlearn_{symbol}_*")))
    calculator = UncertainCalculator(CalculatorPotential("chgnet")).calibrate(frames)
    calculator.save(CACHE / f"chgnet-{symbol}.uq")
    print(f"CHGNet, {symbol}: {len(frames)} frames, half of them the reference")
    spent = np.isin(structure_keys(frames), calculator.calibration.training.keys)
    study = Study(calculator, None, list(compress(frames, ~spent)))
    study.show(("learned", "latent", "constant"), 3 * study.count // 4, 100)


def guard(symbol: str) -> None:
    calculator = UncertainCalculator.load(CACHE / f"chgnet-{symbol}.uq")
    atoms = bulk(symbol, cubic=True).repeat(1 if symbol == "Si" else 2)
    atoms.calc, start = calculator, atoms.get_volume()
    dynamics = langevin(atoms, 300, rng=np.random.default_rng(0))

    def squeeze() -> None:
        if dynamics.nsteps >= 30:
            atoms.set_cell(0.997 * atoms.cell, scale_atoms=True)

    dynamics.attach(squeeze)
    outcome = Guard().run(dynamics, 200)
    print(
        f"{symbol} at 300 K, squeezed from step 30, "
        f"at {atoms.get_volume() / start:.0%} of the volume: {outcome}"
    )


def cost(name: str, calculator: UncertainCalculator, atoms: Atoms) -> None:
    """Time the wrapped calculator's own calls inside each step, so that noise cancels."""
    wrapped = calculator.potential.calculator
    own = []
    total = []
    calculate = wrapped.calculate

    def timed(*arguments: object, **options: object) -> None:
        start = time.perf_counter()
        calculate(*arguments, **options)
        own.append(time.perf_counter() - start)

    wrapped.calculate = timed
    atoms.calc = calculator
    for step in range(22):
        atoms.rattle(0.005, seed=step)
        start = time.perf_counter()
        for property_name in ("forces", "energy", *BARS):
            calculator.get_property(property_name)
        total.append(time.perf_counter() - start)
    own_time = np.median(own[2:])
    extra = np.median(np.subtract(total, own)[2:])
    print(
        f"{name}: {1e3 * own_time:.1f} ms; "
        f"wrapping and all bars add {extra / own_time:.1%} (target 10%)"
    )


def main() -> None:
    warnings.simplefilter("ignore", AseUqWarning)
    part = sys.argv[1] if sys.argv[1:] else "coverage"
    if part != "cost":
        for symbol in ("Si", "Mo"):
            {"coverage": coverage, "guard": guard}[part](symbol)
        return
    cost(
        "CHGNet, Si64",
        UncertainCalculator.load(CACHE / "chgnet-Si.uq"),
        bulk("Si", cubic=True).repeat(2),
    )
    frames = load("aspirin")[1][:100]
    cost(
        "xTB, aspirin",
        UncertainCalculator(CalculatorPotential(xtb())).calibrate(frames),
        frames[0].copy(),
    )


if __name__ == "__main__":
    main()
