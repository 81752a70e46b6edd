"""How many reference calls `relax` and `neb` need, beside ASE's optimisers on the reference itself.

    python searches.py [SEED ...]

The cases are in `search_systems.py`. The constants of the searches' surrogate model were chosen on
seeds 8 and 9, and the default seeds are 0, 1 and 2. A number in brackets is a target.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
from ase import Atoms
from ase.mep import NEB
from ase.optimize import BFGS, FIRE, GPMin
from ase.vibrations import Vibrations
from common import cached
from search_systems import PATHS, first_band, relaxations

from ase_uq import ActiveLearner

FMAX = 0.05
"""eV/Å. ASE's optimisers stop when no force is larger."""
SMALLEST_IMAGINARY_MODE = 15
"""cm⁻¹. A smaller imaginary frequency is taken for numerical noise."""


def counting(reference: Callable, seen: set[bytes]) -> object:
    """Return a reference calculator that adds each geometry that it computes to ``seen``."""
    calculator = reference()
    calculate = calculator.calculate

    def counted(atoms: Atoms, *arguments: object) -> None:
        seen.add(atoms.positions.tobytes() + atoms.cell.array.tobytes())
        calculate(atoms, *arguments)

    calculator.calculate = counted
    return calculator


def plain_relaxation(start: Atoms, reference: Callable, optimizer: type) -> tuple[int, float]:
    """Relax with one of ASE's optimisers; return the reference calls and the final energy in eV."""
    atoms = start.copy()
    seen = set()
    atoms.calc = counting(reference, seen)
    optimizer(atoms, logfile=None).run(fmax=FMAX, steps=200)
    return len(seen), atoms.get_potential_energy()


def plain_band(images: list[Atoms], reference: Callable) -> tuple[int, float]:
    """Return the calls and the barrier in eV of ASE's NEB, with the quicker of two optimisers."""
    converged = []
    for optimizer in (FIRE, BFGS):
        band = [atoms.copy() for atoms in images]
        seen = set()
        for atoms in band:
            atoms.calc = counting(reference, seen)
        neb = NEB(band, climb=True, method="improvedtangent")
        if optimizer(neb, logfile=None).run(fmax=FMAX, steps=150):
            energies = [atoms.get_potential_energy() for atoms in band]
            converged.append((len(seen), max(energies) - energies[0]))
    return min(converged, default=(len(seen), np.nan))


def search(reference: Callable, method: str, start: object) -> object:
    """Run the `ActiveLearner` method "relax" or "neb" in a new folder, and return its result."""
    with tempfile.TemporaryDirectory() as folder:
        return getattr(ActiveLearner(oracle=reference, directory=folder), method)(start)


def imaginary_modes(band: object, reference: Callable) -> list[int]:
    """Return the imaginary frequencies of a band's highest image in cm⁻¹, from the full Hessian."""
    atoms = max(band.images, key=lambda image: image.get_potential_energy()).copy()
    atoms.calc = reference()
    with tempfile.TemporaryDirectory() as folder:
        vibrations = Vibrations(atoms, name=f"{folder}/modes")
        vibrations.run()
        frequencies = vibrations.get_frequencies().imag
    return [round(frequency) for frequency in frequencies if frequency > SMALLEST_IMAGINARY_MODE]


def compare_relaxations(seed: int) -> None:
    """Print each case's calls by `relax`, BFGS and GPMin, and its final energy less BFGS's."""
    calls = []
    energy_gaps = []
    for index, (name, (start, reference)) in enumerate(relaxations(seed).items()):
        baseline = partial(plain_relaxation, start, reference)
        bfgs_calls, bfgs_energy = cached(f"BFGS-{index}-{seed}", partial(baseline, BFGS))
        gpmin_calls, _ = cached(f"GPMin-{index}-{seed}", partial(baseline, GPMin))
        result = search(reference, "relax", start)
        gap = result.atoms.get_potential_energy() - bfgs_energy
        calls.append((result.labels, bfgs_calls, gpmin_calls))
        energy_gaps.append(gap)
        failure = "" if result.converged else " failed"
        print(f"  {name}: {result.labels}, {bfgs_calls}, {gpmin_calls}; {gap:+.3f} eV{failure}")
    labels, bfgs_calls, gpmin_calls = np.sum(calls, axis=0)
    as_low = sum(gap <= 0.05 for gap in energy_gaps)
    print(
        f"seed {seed}: {labels:.0f} calls, {labels / bfgs_calls:.2f} of BFGS's (target 0.25) and "
        f"{labels / gpmin_calls:.2f} of GPMin's (0.5); {as_low} end no more "
        "than 0.05 eV higher (9)",
        flush=True,
    )


def compare_bands(seed: int) -> None:
    """Print each path's calls and barrier by `neb` and by ASE's NEB, and its imaginary modes."""
    calls = []
    barrier_errors = []
    for index, (name, (_, reference)) in enumerate(PATHS.items()):
        images = cached(f"band-{index}-{seed}", partial(first_band, name, seed))
        ase_calls, barrier = cached(f"neb-{index}-{seed}", partial(plain_band, images, reference))
        result = search(reference, "neb", images)
        calls.append((result.labels, ase_calls))
        barrier_errors.append(abs(result.barrier - barrier))
        if result.converged:
            outcome = f"{result.frequency:.0f}i, and by ASE {imaginary_modes(result, reference)}"
        else:
            outcome = result.reason
        barriers = f"{result.barrier:.4f}, {barrier:.4f} eV"
        print(f"  {name}: {result.labels}, {ase_calls}; {barriers}; {outcome}")
    labels, ase_calls = np.sum(calls, axis=0)
    print(
        f"seed {seed}: {labels:.0f} calls, {labels / ase_calls:.2f} of plain NEB's (target 0.2); "
        f"barriers within {1e3 * np.nanmax(barrier_errors):.1f} meV (10)",
        flush=True,
    )


if __name__ == "__main__":
    for compare in (compare_relaxations, compare_bands):
        for seed in sys.argv[1:] or ("0", "1", "2"):
            compare(int(seed))
