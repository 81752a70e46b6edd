"""The shipped bars and guard on six systems that had no part in making the rule.

It uses only the public interface, so it can also be run with an earlier release. ``python shift.py
inside`` judges the bars in distribution, over 20 splits of the held-out frames.
"""

import sys
import warnings

import numpy as np
from ase import Atoms
from corpus import UNSEEN, calculator_of, case_of
from corpus.dynamics import TOLERANCE, runs_of
from corpus.judging import Judged, figures

from ase_uq import CalculatorPotential, Guard, UncertainCalculator
from ase_uq.data.labels import as_example
from ase_uq.evaluation.metrics import pinball_loss

MODELS = [(name, effort) for name in UNSEEN for effort in ("rough", "best")]
SPLITS = 20
CALIBRATION = 80


def judged(calculator: UncertainCalculator, frames: list[Atoms]) -> tuple[Judged, Judged]:
    """Return the errors of the energies and of the forces, with their bars."""
    energies = []
    forces = []
    for label, result in zip(map(as_example, frames), calculator.predict(frames), strict=True):
        energies.append([abs(result.energy - label.energy), result.uncertainty])
        errors = np.linalg.norm(result.forces - label.forces, axis=1)
        forces.append(np.c_[errors, result.force_uncertainty][errors > 1e-5])
    return Judged(*np.transpose(energies)), Judged(*np.concatenate(forces).T)


def shifted_sets(calculator: UncertainCalculator, name: str) -> tuple[list, list, int]:
    """Return the sets of energies and of forces, and how many energies had an infinite bar."""
    energies = []
    forces = []
    infinite = 0
    for frames in case_of(name).shifted.values():
        (errors, bars), of_forces = judged(calculator, frames)
        infinite += np.isinf(bars).sum()
        if (finite := np.isfinite(bars)).any():
            energies.append(Judged(errors[finite], bars[finite]))
        if len(of_forces.errors):
            forces.append(of_forces)
    return energies, forces, infinite


def guard_results(calculator: UncertainCalculator, name: str, effort: str) -> tuple[list, list]:
    """Return which heated runs are stopped in time, and which good runs finish."""
    in_time = []
    finished = []
    guard = Guard(tolerance=TOLERANCE)
    for run in runs_of(name, effort):
        trusted = 0
        for atoms in run.frames:
            atoms.calc = calculator
            if guard.objection(atoms):
                break
            trusted += 1
        if run.heated and run.errors[-1] > TOLERANCE:
            in_time.append(0 < trusted < len(run.frames))
        elif not run.heated and run.errors.max() < TOLERANCE / 3:
            finished.append(trusted == len(run.frames))
    return in_time, finished


def outside() -> None:
    print("sets with 80% covered (85%), over 5 bars (1%), median bar over median error (5)")
    energies = []
    forces = []
    in_time = []
    finished = []
    for name, effort in MODELS:
        calculator = calculator_of(name, effort)
        *sets, infinite = shifted_sets(calculator, name)
        stops, ends = guard_results(calculator, name, effort)
        print(
            f"{name}, {effort}: energies {figures(sets[0])} and {infinite} infinite bars;",
            f"forces {figures(sets[1])}",
            flush=True,
        )
        energies = energies + sets[0]
        forces = forces + sets[1]
        in_time = in_time + stops
        finished = finished + ends
    print(f"energies: {figures(energies)}\nforces: {figures(forces)}")
    print(f"guard: {sum(in_time)} of {len(in_time)} heated runs stop in time (90%)")
    print(f"guard: {sum(finished)} of {len(finished)} good runs finish (90%)")


def wrapped() -> None:
    """GFN1-xTB stands for a model that was trained elsewhere."""
    from tblite.ase import TBLite

    for name in ("chloroethane", "formic acid"):
        potential = CalculatorPotential(TBLite(method="GFN1-xTB", verbosity=0))
        calculator = UncertainCalculator(potential).calibrate(case_of(name).held_out[:CALIBRATION])
        energies, forces, _ = shifted_sets(calculator, name)
        print(f"GFN1-xTB, {name}: energies {figures(energies)}; forces {figures(forces)}")


def inside() -> None:
    print("coverage (88 to 92%) and pinball loss in meV and meV/Å, of energies and of forces")
    rng = np.random.default_rng(0)
    for name, effort in MODELS:
        frames = case_of(name).held_out
        rows = []
        calculator = calculator_of(name, effort)
        size = min(CALIBRATION, 2 * len(frames) // 3)
        for _ in range(SPLITS):
            drawn = [frames[index] for index in rng.permutation(len(frames))]
            kinds = judged(calculator.calibrate(drawn[:size]), drawn[size:])
            rows.append([[100 * np.mean(e <= b), 1e3 * pinball_loss(e, b, 0.1)] for e, b in kinds])
        print(f"{name}, {effort}:", np.mean(rows, axis=0).ravel().round(2), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or ("outside", "wrapped", "inside"):
        {"outside": outside, "wrapped": wrapped, "inside": inside}[part]()
