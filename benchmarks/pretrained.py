"""Error bars on pretrained CHGNet, for the mlearn data of Si and Mo: coverage, guarded MD and cost.

    python pretrained.py [coverage | guard | cost]

Run ``coverage`` first, since it saves the calibrated models. Run ``cost`` on an idle machine.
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

WARM_UP_CALLS = 2
"""The first calls of a calculator are slow, so `cost` leaves them out."""
TIMED_CALLS = 20
"""`cost` takes the median time of so many calls."""


def coverage(symbol: str) -> None:
    """Calibrate CHGNet for one element, save it, and print the quality of its bars."""
    frames = read_dataset(sorted(DATA.glob(f"periodic/mlearn_{symbol}_*")))
    calculator = UncertainCalculator(CalculatorPotential("chgnet")).calibrate(frames)
    calculator.save(CACHE / f"chgnet-{symbol}.uq")
    print(f"CHGNet, {symbol}: {len(frames)} frames, half of them the reference")
    in_reference = np.isin(structure_keys(frames), calculator.calibration.training.keys)
    study = Study(calculator, None, list(compress(frames, ~in_reference)))
    study.show(("learned", "latent", "constant"), size=3 * study.count // 4, splits=100)


def guard(symbol: str) -> None:
    """Compress a crystal steadily during guarded MD, and print where the guard stops it."""
    calculator = UncertainCalculator.load(CACHE / f"chgnet-{symbol}.uq")
    atoms = bulk(symbol, cubic=True).repeat(1 if symbol == "Si" else 2)
    atoms.calc = calculator
    first_volume = atoms.get_volume()
    dynamics = langevin(atoms, 300, rng=np.random.default_rng(0))

    def squeeze() -> None:
        if dynamics.nsteps >= 30:
            atoms.set_cell(0.997 * atoms.cell, scale_atoms=True)

    dynamics.attach(squeeze)
    outcome = Guard().run(dynamics, 200)
    print(
        f"{symbol} at 300 K, squeezed from step 30, "
        f"at {atoms.get_volume() / first_volume:.0%} of the volume: {outcome}"
    )


def cost(name: str, calculator: UncertainCalculator, atoms: Atoms) -> None:
    """Print how much time the bars add to a call of the wrapped calculator.

    The wrapped calculator is timed inside each step, so that the machine's noise cancels.
    """
    wrapped = calculator.potential.calculator
    wrapped_times = []
    total_times = []
    calculate = wrapped.calculate

    def timed(*arguments: object, **options: object) -> None:
        start = time.perf_counter()
        calculate(*arguments, **options)
        wrapped_times.append(time.perf_counter() - start)

    wrapped.calculate = timed
    atoms.calc = calculator
    for step in range(WARM_UP_CALLS + TIMED_CALLS):
        atoms.rattle(0.005, seed=step)
        start = time.perf_counter()
        for property_name in ("forces", "energy", *BARS):
            calculator.get_property(property_name)
        total_times.append(time.perf_counter() - start)
    wrapped_time = np.median(wrapped_times[WARM_UP_CALLS:])
    extra = np.median(np.subtract(total_times, wrapped_times)[WARM_UP_CALLS:])
    print(
        f"{name}: {1e3 * wrapped_time:.1f} ms; "
        f"wrapping and all bars add {extra / wrapped_time:.1%} (target 10%)"
    )


def main() -> None:
    """Run the part that the command line names."""
    warnings.simplefilter("ignore", AseUqWarning)
    part = sys.argv[1] if sys.argv[1:] else "coverage"
    if part != "cost":
        for symbol in ("Si", "Mo"):
            {"coverage": coverage, "guard": guard}[part](symbol)
        return
    chgnet = UncertainCalculator.load(CACHE / "chgnet-Si.uq")
    cost("CHGNet, Si64", chgnet, bulk("Si", cubic=True).repeat(2))
    _, aspirin = load("aspirin")
    wrapped_xtb = UncertainCalculator(CalculatorPotential(xtb())).calibrate(aspirin[:100])
    cost("xTB, aspirin", wrapped_xtb, aspirin[0].copy())


if __name__ == "__main__":
    main()
