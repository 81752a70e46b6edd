"""Whether handing in results is linear: 1,000 and 10,000 of them, shuffled, turned and sorted.

Target: ten times the results take about ten times as long. All jobs have one formula, which is the
hard case.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator

from ase_uq.reference.by_hand import match_results
from ase_uq.reference.jobs import Job
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.store import LabelStore


def result_for(atoms: Atoms, energy: float, rng: np.random.Generator) -> Atoms:
    """Return the structure as a DFT code might print it. Its energy tells which job it is of."""
    result = atoms[np.argsort(-atoms.numbers, kind="stable")]
    result.rotate(rng.uniform(0, 360), rng.normal(size=3), rotate_cell=True)
    result.wrap()
    result.positions = result.positions.round(5)
    result.calc = SinglePointCalculator(result, energy=energy, forces=np.zeros((len(result), 3)))
    return result


def seconds(count: int) -> tuple[float, float]:
    """Return the processor time for matching so many results, and for storing them too."""
    rng = np.random.default_rng(0)
    frames = [bulk("Cu", a=3.7, cubic=True).repeat((2, 2, 1)) for _ in range(count)]
    for atoms in frames:
        atoms.symbols[rng.permutation(16)[:4]] = "Au"
        atoms.rattle(0.05, rng=rng)
    results = [result_for(frames[row], 1e-6 * row, rng) for row in rng.permutation(count)]
    with tempfile.TemporaryDirectory() as folder:
        store = LabelStore(Path(folder), Labelling())
        store.register([Job(atoms) for atoms in frames])
        began = time.process_time()
        match_results(store, results, {}, {})
        matched = time.process_time()
        store.hand_in(results, {})
        stored = time.process_time()
        energies = [job.results["energy"] for job in store.labels.values()]
    np.testing.assert_allclose(energies, 1e-6 * np.arange(count), atol=1e-9)
    return matched - began, stored - matched


if __name__ == "__main__":
    _, few, many = map(seconds, (10, 1_000, 10_000))
    for name, first, second in zip(("matching", "matching and storing"), few, many, strict=True):
        print(f"{name}: {first:.1f} s and {second:.1f} s, a ratio of {second / first:.1f}")
