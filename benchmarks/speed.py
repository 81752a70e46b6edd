"""Time of one call through ASE, as a ratio to EMT on the same frames. Run it on an idle machine."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import BaseCalculator
from ase.calculators.emt import EMT
from common import load, trained
from systems import COPPER

from ase_uq import GMPPotential, UncertainCalculator
from ase_uq.conformal.bars import BARS
from ase_uq.conformal.search import NeighborSearch
from ase_uq.dynamics import langevin


def seconds(task: Callable[[], object]) -> float:
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def per_call(
    atoms: Atoms, path: Sequence[np.ndarray], calculator: BaseCalculator, names: Sequence[str]
) -> float:
    """Return the mean ms along a trajectory, so that neighbour lists are rebuilt as in MD."""
    atoms = atoms.copy()
    atoms.calc = calculator

    def follow() -> None:
        for positions in path:
            atoms.positions = positions
            atoms.get_potential_energy()
            atoms.get_forces()
            for name in names:
                calculator.get_property(name)

    return 1e3 * seconds(follow) / len(path)


def compare(name: str, atoms: Atoms, calculator: UncertainCalculator, temperature: float) -> None:
    atoms.calc = calculator
    dynamics = langevin(atoms, temperature, rng=np.random.default_rng(0))
    path = [atoms.positions.copy() for _ in dynamics.irun(300)][100:]
    cases = ((EMT(), ()), (calculator, ()), (calculator, BARS))
    emt, plain, bars = np.median(
        [[per_call(atoms, path, *case) for case in cases] for _ in range(5)], 0
    )
    print(
        f"{name}: EMT {emt:.2f} ms; "
        f"energy and forces {plain:.2f} ms = {plain / emt:.2f} (target 0.5); "
        f"with every bar {bars:.2f} ms = {bars / emt:.2f} (target 1)"
    )


def compare_searches(calculator: UncertainCalculator, frames: Sequence[Atoms]) -> None:
    latents = np.concatenate([calculator.potential.latents(a)[a.numbers == 6] for a in frames])
    latents = (latents - latents.mean(axis=0)) / latents.std(axis=0)
    for width in (4, 8, 12, 16, 32, 64):
        search, queries = (
            NeighborSearch(latents[:3000, :width]),
            np.ascontiguousarray(latents[-900:, :width]),
        )
        tree, product = (
            min(
                seconds(lambda f=f, q=queries: [f(part, 10) for part in np.split(q, 100)])
                for _ in range(3)
            )
            for f in (search.by_tree, search.by_product)
        )
        print(f"search in {width} dimensions: tree time over product time {tree / product:.2f}")


def main() -> None:
    training, test = load("aspirin")
    aspirin = UncertainCalculator(trained("aspirin", GMPPotential(), training)[0])
    compare("aspirin", test[0].copy(), aspirin.calibrate(test[:200], training=training), 500)
    compare("Cu108", bulk("Cu", cubic=True).repeat(3), COPPER.calculator(0), 600)
    compare_searches(aspirin, training)


if __name__ == "__main__":
    main()
