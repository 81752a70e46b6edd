"""`screen` over many draws.

    python screening.py [wbm] [alloy] [aspirin] [conformers] [many]

Targets: at most 10% false picks on average. On wbm, 100 labels find 90%. With a rough model, labels
for a fifth find half. The five lowest are found in 90% of the trials, with a third labelled.
"""

import sys
import tempfile
import time

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from common import DATA, cached, load
from corpus.sampling import labelled
from student import wrong_emt
from systems import gfn1, xtb
from universal_data import crystals, remember

from ase_uq import CalculatorPotential, GMPPotential, UncertainCalculator, read_dataset, screen

DRAWS = 12


def screened(
    calculator: UncertainCalculator, frames: list[Atoms], *more: object, **options: object
):
    with tempfile.TemporaryDirectory() as folder:
        return screen(calculator, frames, *more, directory=folder, **options)


def below(
    title: str, calculator, frames, quantity, threshold: float, labels: int, draws: int = DRAWS
) -> None:
    true = np.array(list(map(quantity, frames))) < threshold
    rows = []
    for seed in range(draws):
        found = screened(
            calculator, frames, quantity, below=threshold, max_labels=labels, seed=seed
        )
        hits = true[found.selected].sum()
        rows.append((1 - hits / max(len(found.selected), 1), hits / true.sum(), found.labels))
    own = np.argsort([quantity(a) for a in labelled(frames, lambda: calculator)])[: true.sum()]
    false, share, spent = np.mean(rows, axis=0)
    print(
        f"{title}: {false:.1%} false, {share:.0%} of {true.sum()} found with {spent:.0f} labels. "
        f"The model's own lowest {len(own)} are {np.mean(~true[own]):.0%} false",
        flush=True,
    )


def lowest(title: str, calculator: UncertainCalculator, frames: list[Atoms]) -> None:
    best = set(np.argsort([a.get_potential_energy() for a in frames])[:5].tolist())
    rows = []
    for seed in range(DRAWS // 2):
        found = screened(calculator, frames, lowest=5, max_labels=len(frames) // 3, seed=seed)
        rows.append((set(found.selected) == best, found.labels, "too few" not in found.basis))
    right, spent, settled = np.mean(rows, axis=0)
    print(f"{title}: the five lowest in {right:.0%}, {spent:.0f} labels, {settled:.0%} settled")


def wrapped(calculator: object) -> UncertainCalculator:
    return UncertainCalculator(CalculatorPotential(calculator))


def energy(atoms: Atoms) -> float:
    return atoms.get_potential_energy()


def wbm() -> None:
    frames = crystals("wbm")
    calculator = UncertainCalculator.pretrained("sevennet")
    remember(calculator.potential, "wbm-all", frames)
    elements = {
        a.info["material_id"]: energy(a) / len(a) - a.info["formation_energy_per_atom"]
        for a in frames
    }

    def formation(atoms: Atoms) -> float:
        return energy(atoms) / len(atoms) - elements[atoms.info["material_id"]]

    below("wbm", calculator, frames, formation, -0.6, 100)


def orderings(count: int, seed: int) -> list[Atoms]:
    rng = np.random.default_rng(seed)
    frames = []
    for _ in range(count):
        frames.append(bulk("Cu", a=3.86, cubic=True).repeat(2))
        frames[-1].symbols = rng.permutation(["Cu", "Au"] * 16)
    return frames


def alloy() -> None:
    frames = cached("orderings", lambda: labelled(orderings(300, 0), EMT))
    few = orderings(6, 1)
    for atoms in few:
        atoms.rattle(0.1)
    rough = UncertainCalculator(GMPPotential().fit(labelled(few, EMT), max_steps=25))
    threshold = np.quantile(list(map(energy, frames)), 0.3)
    for title, calculator in (("rough", rough), ("biased", wrapped(wrong_emt()))):
        below(f"alloy, {title}", calculator, frames, energy, threshold, 60)
    lowest("alloy, rough", rough, frames)


def aspirin() -> None:
    """The frames of a hot molecule differ in many ways, so a fifth of them teach little."""
    training, frames = load("aspirin")
    rough = UncertainCalculator(GMPPotential().fit(training[:10], max_steps=100))
    frames = frames[:500]
    threshold = np.quantile(list(map(energy, frames)), 0.3)
    below("aspirin, rough", rough, frames, energy, threshold, 100, draws=60)


def conformers() -> None:
    frames = read_dataset(DATA / "cases/ether-conformers.xyz", require_labels=False)
    frames = cached("conformers", lambda: labelled(frames, xtb))
    lowest("conformers, GFN1-xTB", wrapped(gfn1()), frames)
    lowest("conformers, a model that knows nothing", wrapped(LennardJones(epsilon=1e-9)), frames)


def many() -> None:
    rng = np.random.default_rng(0)
    frames = []
    for _ in range(100_000):
        frames.append(bulk("Cu", a=rng.uniform(3.5, 4.1), cubic=True))
        frames[-1].symbols = rng.choice(["Cu", "Au", "Ni"], 4)
        frames[-1].rattle(0.1, rng=rng)
    model = GMPPotential().fit(labelled(frames[:40], EMT), max_steps=200)
    began = time.monotonic()
    found = screened(UncertainCalculator(model), frames, below=0.13, oracle=EMT)
    true = [energy(atoms) < 0.13 for atoms in labelled([frames[i] for i in found.selected], EMT)]
    print(f"100,000 candidates in {time.monotonic() - began:.0f} s; {sum(true)} true. {found}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("wbm", "alloy", "aspirin", "conformers", "many"):
        globals()[name]()
