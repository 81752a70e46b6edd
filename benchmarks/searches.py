"""Reference calls of `relax` and `neb`, beside ASE's optimisers on the reference itself.

The surrogate's constants were chosen on seeds 8 and 9. Name seeds to score only those.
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


def counting(reference: Callable, seen: set[bytes]) -> object:
    calculator = reference()
    calculate = calculator.calculate

    def counted(atoms: Atoms, *arguments: object) -> None:
        seen.add(atoms.positions.tobytes() + atoms.cell.array.tobytes())
        calculate(atoms, *arguments)

    calculator.calculate = counted
    return calculator


def plain_relaxation(start: Atoms, reference: Callable, kind: type) -> tuple[int, float]:
    atoms = start.copy()
    seen = set()
    atoms.calc = counting(reference, seen)
    kind(atoms, logfile=None).run(fmax=0.05, steps=200)
    return len(seen), atoms.get_potential_energy()


def plain_band(images: list[Atoms], reference: Callable) -> tuple[int, float]:
    """Return the calls and the barrier of the better of two optimisers."""
    found = []
    for kind in (FIRE, BFGS):
        band = [atoms.copy() for atoms in images]
        seen = set()
        for atoms in band:
            atoms.calc = counting(reference, seen)
        if kind(NEB(band, climb=True, method="improvedtangent"), logfile=None).run(0.05, 150):
            energies = [atoms.get_potential_energy() for atoms in band]
            found.append((len(seen), max(energies) - energies[0]))
    return min(found, default=(len(seen), np.nan))


def searched(reference: Callable, method: str, start: object) -> object:
    with tempfile.TemporaryDirectory() as folder:
        return getattr(ActiveLearner(oracle=reference, directory=folder), method)(start)


def imaginary(found: object, reference: Callable) -> list[int]:
    """Return the imaginary modes of a band's top in cm⁻¹, from the whole Hessian."""
    atoms = max(found.images, key=lambda own: own.get_potential_energy()).copy()
    atoms.calc = reference()
    with tempfile.TemporaryDirectory() as folder:
        (vibrations := Vibrations(atoms, name=f"{folder}/modes")).run()
        return [round(own) for own in vibrations.get_frequencies().imag if own > 15]


def relaxing(seed: int) -> None:
    rows = []
    for index, (name, (start, reference)) in enumerate(relaxations(seed).items()):
        (bfgs, energy), (gpmin, _) = (
            cached(
                f"{kind.__name__}-{index}-{seed}", partial(plain_relaxation, start, reference, kind)
            )
            for kind in (BFGS, GPMin)
        )
        own = searched(reference, "relax", start)
        rows.append((own.labels, bfgs, gpmin, own.atoms.get_potential_energy() - energy))
        print(
            f"  {name}: {own.labels}, {bfgs}, {gpmin}; {rows[-1][3]:+.3f} eV",
            *["failed"] * (not own.converged),
        )
    own, bfgs, gpmin, _ = np.sum(rows, axis=0)
    print(
        f"seed {seed}: {own:.0f} calls, {own / bfgs:.2f} of BFGS's (target 0.25) and "
        f"{own / gpmin:.2f} of GPMin's (0.5); {sum(row[3] <= 0.05 for row in rows)} end no more "
        "than 0.05 eV higher (9)",
        flush=True,
    )


def bands(seed: int) -> None:
    rows = []
    for index, (name, (_, reference)) in enumerate(PATHS.items()):
        images = cached(f"band-{index}-{seed}", partial(first_band, name, seed))
        calls, barrier = cached(f"neb-{index}-{seed}", partial(plain_band, images, reference))
        own = searched(reference, "neb", images)
        rows.append((own.labels, calls, abs(own.barrier - barrier)))
        print(
            f"  {name}: {own.labels}, {calls}; {own.barrier:.4f}, {barrier:.4f} eV;",
            f"{own.frequency:.0f}i, and by ASE {imaginary(own, reference)}"
            if own.converged
            else own.reason,
        )
    own, calls, _ = np.sum(rows, axis=0)
    print(
        f"seed {seed}: {own:.0f} calls, {own / calls:.2f} of plain NEB's (target 0.2); barriers "
        f"within {1e3 * np.nanmax([row[2] for row in rows]):.1f} meV (10)",
        flush=True,
    )


if __name__ == "__main__":
    for part in (relaxing, bands):
        for seed in sys.argv[1:] or "012":
            part(int(seed))
