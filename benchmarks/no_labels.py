"""The shipped bars, on chemical systems that had no part in making them.

Run it with ``coverage``, ``md``, ``pressure``, ``strain`` or ``cost`` (on an idle machine), and
then any model's name.
"""

import sys
import warnings
from functools import partial

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.spacegroup import crystal
from common import DATA, load
from pretrained import cost
from universal_data import FITTED, crystals, is_held_out, remember, system

from ase_uq import AseUqWarning, Guard, UncertainCalculator, read_dataset
from ase_uq.data.composition import element_counts
from ase_uq.dynamics import Thermostat
from ase_uq.guard.stiffness import stiffness_of, strain_error
from ase_uq.guard.tolerance import (
    FORCE_TOLERANCE,
    NO_LABEL_STRAIN_TOLERANCE,
    STRAIN_TOLERANCE,
    force_errors,
)
from ase_uq.uncertainty.shipped import SHIPPED

SAMPLE = 40
STEPS = 200
CRYSTALS = 300
SMALL_CRYSTAL = 12


def show(calculator: UncertainCalculator, name: str, frames: list[Atoms], shift: bool) -> None:
    """Print the coverage, and the median bar over the median error. An infinite bar is a miss."""
    results = list(calculator.predict(frames))
    both = list(zip(results, frames, strict=True))
    sizes = np.array([len(atoms) for atoms in frames])
    errors = np.array([own.energy - atoms.get_potential_energy() for own, atoms in both])
    if shift:
        shares = element_counts([atoms.numbers for atoms in frames]) / sizes[:, None]
        errors -= sizes * (shares @ np.linalg.lstsq(shares, errors / sizes)[0])
    found = {"energy": (abs(errors) / sizes, [own.uncertainty for own in results] / sizes, 1e3)}
    if shift and np.linalg.matrix_rank(shares) == len(frames):  # the offsets leave no error
        found = {}
    if "forces" in frames[0].calc.results:
        gaps = np.concatenate([own.forces - atoms.get_forces() for own, atoms in both])
        bars = np.concatenate([own.force_uncertainty for own in results])
        found["forces"] = np.linalg.norm(gaps, axis=1), bars, 1e3
    if all("stress" in atoms.calc.results for atoms in frames):
        gaps = np.array([abs(own.stress - atoms.get_stress()).max() for own, atoms in both])
        bars = np.array([own.stress_uncertainty for own in results])
        found["stress"] = gaps, bars, 1 / units.GPa
    texts = [
        f"{quantity} {np.mean((gaps <= bars) & np.isfinite(bars)):.0%}, "
        f"{unit * np.median(bars):.3g} ({np.median(bars) / np.median(gaps):.1f}x)"
        for quantity, (gaps, bars, unit) in found.items()
    ]
    print(f"  {name} ({len(frames)}): {'; '.join(texts)}", flush=True)


def coverage(calculator: UncertainCalculator) -> None:
    fitted = [atoms for name in FITTED for atoms in crystals(name)]
    remember(calculator.potential, "fitted", fitted)
    for name in FITTED:
        show(calculator, name, list(filter(is_held_out, crystals(name))), shift=False)
    seen = {system(atoms) for atoms in fitted if not is_held_out(atoms)}
    unseen = [atoms for atoms in crystals("wbm") if system(atoms) not in seen]
    remember(calculator.potential, "wbm", unseen)
    show(calculator, "wbm", unseen, shift=False)
    for name in ("silicon", "molybdenum", "li3ps4"):
        frames = load(name)[1]
        frames = [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]
        remember(calculator.potential, name, frames[:SAMPLE])
        show(calculator, name, frames[:SAMPLE], shift=True)
    for name, frames in other_families().items():
        remember(calculator.potential, name, frames)
        show(calculator, name, frames, shift=True)


def other_families() -> dict[str, list[Atoms]]:
    """They had no part in choosing the scale. Only aspirin's labels are PBE."""
    relaxations = sorted((DATA / "periodic/oc20_relaxations").glob("*.gz"))
    slabs = [read_dataset(path, energy_unit="eV")[10] for path in relaxations]
    for atoms in slabs:
        atoms.constraints = []
    return {
        "adsorbates": slabs,
        "aspirin": load("aspirin")[1][::40],
        "water": load("water")[1][::20],
    }


def ordinary_crystals() -> list[Atoms]:
    """Metals, semiconductors, salts and oxides, which had no part in choosing the scale."""
    elements = [bulk(symbol, cubic=True) for symbol in ("Au", "Pd", "Rh", "Ta", "Na", "Si", "C")]
    hexagonal = [bulk(symbol, orthorhombic=True) for symbol in ("Zn", "Zr")]
    compounds = [
        bulk(formula, kind, a=a, cubic=True)
        for formula, kind, a in (
            ("NaCl", "rocksalt", 5.69),
            ("MgO", "rocksalt", 4.25),
            ("TiN", "rocksalt", 4.25),
            ("BaS", "rocksalt", 6.46),
            ("InP", "zincblende", 5.96),
            ("ZnSe", "zincblende", 5.74),
            ("SrF2", "fluorite", 5.87),
            ("CsCl", "cesiumchloride", 4.21),
            ("CuZn", "cesiumchloride", 2.96),
        )
    ]
    sites = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0)]
    perovskite = crystal(["Sr", "Ti", "O"], sites, spacegroup=221, cellpar=3.94)
    return [*elements, *hexagonal, *compounds, bulk("AlN", "wurtzite", a=3.13, c=5.02), perovskite]


def md(calculator: UncertainCalculator, pressure: float | None = None) -> None:
    finished = []
    for seed, atoms in enumerate(ordinary_crystals()):
        while len(atoms) < 16:
            atoms = atoms.repeat(1 + np.eye(3, dtype=int)[atoms.cell.lengths().argmin()])
        atoms.calc = calculator
        dynamics = Thermostat(300, pressure=pressure)(atoms, np.random.default_rng(seed))
        outcome = Guard().run(dynamics, STEPS)
        finished.append(not outcome.stopped)
        print(f"  {atoms.get_chemical_formula()}: {outcome}", flush=True)
    target = "90%" if pressure is None else "80%"
    print(f"  {sum(finished)} of {len(finished)} runs finish (target {target})")


def strains(calculator: UncertainCalculator, frames: list[Atoms]) -> np.ndarray:
    """Return (3, S) for the relaxed crystals that the force guard trusts.

    The rows are the guard's strain, and the true ones from the mean and the largest stress error.
    A crystal with no stress label was relaxed, so its stress is taken as zero.
    """
    rows = []
    for atoms in frames:
        results = calculator.results_of(atoms)
        if force_errors(results.bars).max() > FORCE_TOLERANCE or results.bars.unknown[0]:
            continue
        error = (results.get("stress") - atoms.calc.results.get("stress", 0.0)) / units.GPa
        true = np.array([abs(error[:3].mean()), abs(error).max()]) / stiffness_of(results.bars)
        rows.append([strain_error(results.bars)[0], *true])
    return np.transpose(rows)


def strain(calculator: UncertainCalculator) -> None:
    """Measure the true strain errors of the crystals that the guard lets pass."""
    small = [atoms for atoms in crystals("alexandria") if len(atoms) <= SMALL_CRYSTAL]
    fitted = [atoms for atoms in small if not is_held_out(atoms)]
    expected, true, _ = strains(calculator, fitted[:CRYSTALS])
    limits = np.arange(1, 21) / 100
    good = [np.quantile(true[expected <= limit], 0.9) <= STRAIN_TOLERANCE for limit in limits[1:]]
    widest = limits[np.argmin([*good, False])]
    print(f"  nine in ten of the crystals that pass are within 1% up to a limit of {widest:.0%}")
    seen = set(map(system, fitted))
    new = [a for a in crystals("wbm") if len(a) <= SMALL_CRYSTAL and system(a) not in seen]
    for name, frames in (("alexandria", list(filter(is_held_out, small))), ("wbm", new)):
        expected, true, largest = strains(calculator, frames[: CRYSTALS // 2])
        passes = expected <= NO_LABEL_STRAIN_TOLERANCE
        print(
            f"  {name} ({len(true)}): the guard's median strain is {np.median(expected):.2%}, and "
            f"the true one {np.median(true):.2%} ({np.median(largest):.2%} by the largest "
            f"component). {np.mean(expected <= STRAIN_TOLERANCE):.0%} would pass at 1%. "
            f"{passes.mean():.0%} pass, of which {np.mean(true[passes] <= STRAIN_TOLERANCE):.0%} "
            f"are within 1% ({np.mean(largest[passes] <= STRAIN_TOLERANCE):.0%}); of the others, "
            f"{np.mean(true[~passes] <= STRAIN_TOLERANCE):.0%} are",
            flush=True,
        )


def timing(calculator: UncertainCalculator) -> None:
    for atoms in (bulk("MgO", "rocksalt", a=4.25, cubic=True), bulk("Si", cubic=True).repeat(2)):
        cost(f"  {atoms.get_chemical_formula()}", calculator, atoms)


if __name__ == "__main__":
    warnings.simplefilter("ignore", AseUqWarning)
    part, *names = sys.argv[1:] or ["coverage"]
    parts = {
        "coverage": coverage,
        "md": md,
        "pressure": partial(md, pressure=0),
        "strain": strain,
        "cost": timing,
    }
    for name in names or SHIPPED:
        print(name)
        parts[part](UncertainCalculator.pretrained(name))
