"""Time and memory for each atom of a large cell, with every bar, on one thread and on two."""

import numpy as np
from ase.build import bulk
from common import load

from ase_uq import UncertainCalculator
from ase_uq.data.properties import BARS
from timed import afresh, model_file, peak_megabytes, seconds

REPEATS = ((5, 5, 10), (10, 10, 25), (25, 25, 40))


def measure(repeats: tuple[int, int, int] | None) -> tuple[int, float, float, float]:
    """Return the atoms, the seconds of a call, and the peak MB before and after."""
    calculator = UncertainCalculator.load(model_file("copper" if repeats else "aspirin"))
    atoms = bulk("Cu", cubic=True) if repeats else load("aspirin")[1][0].copy()
    rng = np.random.default_rng(0)

    def call() -> None:
        atoms.positions += rng.normal(0, 1e-3, (len(atoms), 3))
        for name in ("forces", *BARS):
            calculator.get_property(name, atoms)

    call()
    before = peak_megabytes()
    if repeats:
        atoms = atoms.repeat(repeats)
        atoms.rattle(0.08, rng=rng)
    return (
        len(atoms),
        seconds(call, max(4, min(300_000 // len(atoms), 500))),
        before,
        peak_megabytes(),
    )


def main() -> None:
    print("atoms: µs an atom on 1 and 2 threads, their ratio (target 1.6), kB an atom, peak MB")
    model_file("copper"), model_file("aspirin")
    for repeats in (None, *REPEATS):
        (count, one, *_), (_, two, before, peak) = (
            afresh(measure, repeats, threads=threads) for threads in (1, 2)
        )
        print(
            f"{count}: {1e6 * one / count:.1f}, {1e6 * two / count:.1f}, {one / two:.2f}, "
            f"{1024 * (peak - before) / count:.1f}, {peak:.0f}",
            flush=True,
        )
