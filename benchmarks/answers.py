"""`learn_property` on 30 properties, beside the same functions run on the reference itself.

    python answers.py [metals] [molecules]

The metals have EMT as their reference, and a model that is a quarter too soft with a wrong pair
term. The molecules have GFN2-xTB, and GFN1-xTB as their model. Relaxations end at 0.01 eV/Å.

Targets: 90% converge, 90% of those are within the tolerance, and a quarter of the calls.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from ase import Atoms, units
from ase.build import add_adsorbate, bulk, fcc100, fcc110, fcc111, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.eos import EquationOfState
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from searches import counting
from student import wrong_emt
from systems import fluoroethanol, xtb

from ase_uq import ActiveLearner, CalculatorPotential, UncertainCalculator

Case = tuple[str, Callable, float]


def relaxed(atoms: Atoms, calculator: object, cell: bool = False) -> Atoms:
    atoms = atoms.copy()
    atoms.calc = calculator
    BFGS(FrechetCellFilter(atoms) if cell else atoms, logfile=None).run(0.01, 200)
    return atoms


def energy(atoms: Atoms, calculator: object) -> float:
    return relaxed(atoms, calculator).get_potential_energy()


def defect(metal: str, guest: str | None, calculator: object) -> float:
    crystal = relaxed(bulk(metal, cubic=True), calculator, cell=True)
    own, atoms = crystal.get_potential_energy() / 4, crystal.repeat(2)
    if guest == metal:
        atoms.append(metal)
        atoms.positions[-1] = crystal.cell[0] / 2
    elif guest:
        atoms.symbols[0] = guest
    return energy(atoms if guest else atoms[1:], calculator) - own * (len(atoms) - (not guest))


def surface(metal: str, build: Callable, calculator: object) -> float:
    crystal = relaxed(bulk(metal, cubic=True), calculator, cell=True)
    slab = build(metal, (1, 1, 8), a=crystal.cell[0, 0], vacuum=6)
    excess = energy(slab, calculator) - len(slab) * crystal.get_potential_energy() / 4
    return excess / (2 * slab.cell.area(2)) / (units.J / units.m**2)


def adsorption(metal: str, guest: str, site: str, calculator: object) -> float:
    slab = fcc111(metal, (2, 2, 3), vacuum=6)
    slab.constraints = [FixAtoms(range(4))]
    covered = slab.copy()
    add_adsorbate(covered, guest, 1.9, site)
    return energy(covered, calculator) - energy(slab, calculator)


def bulk_modulus(metal: str, calculator: object) -> float:
    crystal, points = relaxed(bulk(metal), calculator, cell=True), []
    for scale in np.linspace(0.97, 1.03, 9):
        atoms = crystal.copy()
        atoms.set_cell(scale * crystal.cell, scale_atoms=True)
        points.append((atoms.get_volume(), calculator.get_potential_energy(atoms)))
    return EquationOfState(*np.transpose(points), eos="sj").fit()[2] / units.GPa


def metals() -> Iterator[Case]:
    for metal in ("Cu", "Al", "Pt", "Ag"):
        yield f"vacancy in {metal}", partial(defect, metal, None), 0.02
        yield f"bulk modulus of {metal}", partial(bulk_modulus, metal), 2.0
    for metal, guest in (("Cu", "Cu"), ("Ni", "Ni"), ("Cu", "Au"), ("Ag", "Ni")):
        yield f"{guest} in {metal}", partial(defect, metal, guest), 0.02
    for metal, build in (("Cu", fcc100), ("Au", fcc111), ("Pd", fcc110), ("Al", fcc110)):
        yield f"{metal} {build.__name__}", partial(surface, metal, build), 0.01
    for metal, guest, site in (
        ("Pt", "O", "fcc"),
        ("Cu", "N", "hcp"),
        ("Ni", "H", "fcc"),
        ("Ag", "Au", "bridge"),
        ("Au", "C", "fcc"),
    ):
        yield f"{guest} on {metal}", partial(adsorption, metal, guest, site), 0.02


def conformer(atoms: Atoms, axis: tuple[int, ...], angle: float, calculator: object) -> float:
    bonded = atoms.get_all_distances() < 1.65
    bonded[axis[1], axis[2]] = bonded[axis[2], axis[1]] = False
    turned = atoms.copy()
    turned.rotate_dihedral(*axis, angle, mask=np.linalg.matrix_power(bonded, 8)[axis[2]])
    return energy(turned, calculator) - energy(atoms, calculator)


def reaction(before: list[str], after: list[str], calculator: object) -> float:
    left, right = (sum(energy(molecule(own), calculator) for own in s) for s in (before, after))
    return right - left


def bond(name: str, calculator: object) -> float:
    (atoms := molecule(name)).rattle(0.03)
    return relaxed(atoms, calculator).get_distance(0, 1)


def molecules() -> Iterator[Case]:
    for name, atoms, axis, angle in (
        ("butane", molecule("trans-butane"), (0, 1, 2, 3), 115),
        ("ethanol", molecule("CH3CH2OH"), (0, 1, 2, 3), 115),
        ("fluoroethanol", fluoroethanol(), (7, 0, 1, 2), 115),
        ("methyl ethyl ether", molecule("CH3CH2OCH3"), (2, 0, 1, 3), 110),
        ("butadiene", molecule("butadiene"), (0, 1, 2, 3), 150),
        ("formic acid", molecule("HCOOH"), (2, 1, 0, 3), 170),
    ):
        yield f"conformers of {name}", partial(conformer, atoms, axis, angle), 0.005
    yield "hydration of ethene", partial(reaction, ["C2H4", "H2O"], ["CH3CH2OH"]), 0.01
    yield "ring opening", partial(reaction, ["CH2OCH2"], ["CH3CHO"]), 0.01
    yield "C=O in acetone", partial(bond, "CH3COCH3"), 0.002


def gfn1() -> object:
    from tblite.ase import TBLite

    return TBLite(method="GFN1-xTB", verbosity=0)


if __name__ == "__main__":
    rows, families = [], {"metals": (metals, wrong_emt, EMT), "molecules": (molecules, gfn1, xtb)}
    for cases, model, reference in map(families.get, sys.argv[1:] or families):
        for title, function, tolerance in cases():
            truth = function(counting(reference, seen := set()))
            with tempfile.TemporaryDirectory() as folder:
                start = UncertainCalculator(CalculatorPotential(model()))
                learner = ActiveLearner(start, oracle=reference, directory=folder)
                found = learner.learn_property(function, tolerance=tolerance)
            share = abs(found.value - truth) / tolerance
            rows.append((found.converged, found.converged and share <= 1, found.labels, len(seen)))
            print(f"{title}: {found} ({len(seen)}); {share:.2f} tolerances off", flush=True)
    converged, within, labels, calls = np.sum(rows, axis=0)
    print(
        f"{converged} of {len(rows)} converge, {within} within the tolerance; "
        f"{labels} of {calls} calls"
    )
