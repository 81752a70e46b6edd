"""Time and memory for each atom of a large cell, with every bar, on one thread and on two."""

import numpy as np
from ase.build import bulk
from common import load

from ase_uq import UncertainCalculator
from ase_uq.data.properties import BARS
from timed import afresh, model_file, peak_megabytes, seconds

REPEATS = ((5, 5, 10), (10, 10, 25), (25, 25, 40))
"""The supercells of copper's cubic cell, which have 1,000, 10,000 and 100,000 atoms."""


def measure(repeats: tuple[int, int, int] | None) -> tuple[int, float, float, float]:
    """Return the number of atoms, the seconds of one call, and the peak MB before and after.

    The structure is this supercell of copper, or with None one molecule of aspirin.
    """
    calculator = UncertainCalculator.load(model_file("copper" if repeats else "aspirin"))
    atoms = bulk("Cu", cubic=True) if repeats else load("aspirin")[1][0].copy()
    rng = np.random.default_rng(0)

    def call() -> None:
        atoms.positions += rng.normal(0, 1e-3, (len(atoms), 3))
        for name in ("forces", *BARS):
            calculator.get_property(name, atoms)

    call()  # on the small structure, so that loading and compiling are not counted
    before = peak_megabytes()
    if repeats:
        atoms = atoms.repeat(repeats)
        atoms.rattle(0.08, rng=rng)
    calls = max(4, min(300_000 // len(atoms), 500))  # fewer for a larger cell
    call_seconds = seconds(call, calls)
    return len(atoms), call_seconds, before, peak_megabytes()


def main() -> None:
    """Print a line for aspirin and for each supercell."""
    print("atoms: µs an atom on 1 and 2 threads, their ratio (target 1.6), kB an atom, peak MB")
    for name in ("copper", "aspirin"):
        model_file(name)  # trained here if need be, so that no measurement includes that
    for repeats in (None, *REPEATS):
        count, one_thread, _, _ = afresh(measure, repeats, threads=1)
        _, two_threads, before, peak = afresh(measure, repeats, threads=2)
        print(
            f"{count}: {1e6 * one_thread / count:.1f}, {1e6 * two_threads / count:.1f}, "
            f"{one_thread / two_threads:.2f}, {1024 * (peak - before) / count:.1f}, {peak:.0f}",
            flush=True,
        )
