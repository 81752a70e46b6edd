"""`energy_difference` on random pairs, on scans and in large cells; and what it costs."""

from functools import partial

import numpy as np
from ase import Atoms
from corpus import calculator_of, case_of
from properties import differences, model
from timed import seconds

from ase_uq import UncertainCalculator, energy_difference

SPLITS = 20
PAIRS = 50


def errors_and_bars(
    calculator: UncertainCalculator, pairs: list[tuple[Atoms, Atoms]]
) -> np.ndarray:
    rows = []
    for final, initial in pairs:
        own = energy_difference(calculator, final, initial)
        truth = final.get_potential_energy() - initial.get_potential_energy()
        summed = sum(calculator.get_property("uncertainty", atoms) for atoms in (final, initial))
        rows.append((abs(own.value - truth), own.uncertainty, summed))
    return np.transpose(rows)


def acetylacetone() -> None:
    case = case_of("acetylacetone")
    rng = np.random.default_rng(0)
    covered = []
    calculator = calculator_of("acetylacetone", "good")
    for name in ("torsion", "H transfer"):
        lowest = min(scan := case.shifted[name], key=Atoms.get_potential_energy)
        errors, bars, summed = errors_and_bars(
            calculator, [(a, lowest) for a in scan if a is not lowest]
        )
        print(
            f"{name}: {np.mean(errors <= bars):.0%} covered (target 80%); the median bar is "
            f"{np.median(bars / summed):.2f} of the summed bars (0.33 for the H transfer)"
        )
    frames = case.held_out
    for _ in range(SPLITS):
        drawn = [frames[index] for index in rng.permutation(len(frames))]
        calculator.calibrate(drawn[2 * PAIRS :])
        errors, bars, _ = errors_and_bars(
            calculator, list(zip(drawn[:PAIRS], drawn[PAIRS:], strict=False))
        )
        covered.append(np.mean(errors <= bars))
    print(f"random pairs: {np.mean(covered):.1%} covered (target 90 ± 2)")


def vacancy() -> None:
    calculator = model("copper", 0)
    bars = []
    for size in (3, 5):
        final, initial = sides = differences("copper", calculator, size)["vacancy"]
        bars.append(energy_difference(calculator, *sides).uncertainty)
        own = seconds(partial(energy_difference, calculator, *sides), 10)
        calls = seconds(
            lambda a=(final, initial[0][1]): list(map(calculator.get_potential_energy, a)), 10
        )
        print(
            f"{len(final)} atoms: ± {bars[-1]:.4f} eV, "
            f"in {own / calls:.1f} times two calls (target 3)"
        )
    print(f"the bar of a vacancy grows {bars[1] / bars[0]:.2f} times (target 1.5)")


if __name__ == "__main__":
    acetylacetone()
    vacancy()
