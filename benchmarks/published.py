"""`phonons` and `thermochemistry`, against the same quantities computed directly.

    python published.py phonons | molecules | espresso | summary [SEED]

Each system gets a model from a few frames and a short training, so that it is clearly wrong. The
model's result with its bar, and then the result with an oracle, are held against phonopy with EMT,
or against ASE's vibrations with a tightly converged xTB. One result of each run is kept for the
summary, which also takes in those of `published_sampling.py`.

Targets
- With an oracle, phonon frequencies are within 1% of the highest, from no more labels than
  phonopy's displacements.
- With an oracle, Gibbs energies are within 0.1 kcal/mol, from under 3N labels and a relaxation.
- The 90% bars cover at least 80%, and the median bar is at most four times the median error.
- espresso: silicon's phonons through its pw.x input agree with phonopy on the same pw.x.
"""

import json
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.espresso import Espresso, EspressoProfile
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from ase.spacegroup import crystal
from ase.thermochemistry import IdealGasThermo
from common import DATA
from phonopy import Phonopy
from phonopy.structure.atoms import PhonopyAtoms
from scipy.linalg import null_space
from tblite.ase import TBLite

from ase_uq import Estimate, GMPPotential, UncertainCalculator, phonons, thermochemistry
from ase_uq.data.labels import attached_results, with_results
from ase_uq.structures.perturb import strain

RESULTS = Path(__file__).parent / "cache" / "published"
CHOSEN_LATER = ["Pd", "Au", "CuPd", "H3CNH2", "CH3COCH3", "HCOOCH3", "C2H4"]
CHOSEN_LATER += ["liquid Pd", "liquid Au", "nitrous acid", "thiomalonaldehyde", "methanethiol"]
CHOSEN_LATER += ["melting Pd", "melting Pt"]
"""The systems that were chosen after the methods were fixed."""
KCAL = units.kcal / units.mol
Q = np.array([(0.5, 0, 0), (0.5, 0.5, 0), (0.5, 0.5, 0.5), (0.3, 0.1, 0), (0.25, 0.25, 0.25)])


def xtb():
    """Return xTB with a tight SCF."""
    return TBLite(method="GFN2-xTB", verbosity=0, accuracy=0.001)


def rough_model(start, reference, rng, frames, rattle, steps):
    """Train on a few rattled copies of a structure, and calibrate on twenty more."""
    labelled = []
    for _ in range(frames + 20):
        atoms = start.copy()
        strain(atoms, rng, shear=0.01, stretch=0.015)
        atoms.rattle(rng.uniform(0.3, 1) * rattle, rng=rng)
        atoms.calc = reference()
        labelled.append(with_results(atoms, attached_results(atoms)))
    potential = GMPPotential(seed=int(rng.integers(1000))).fit(labelled[:frames], max_steps=steps)
    return UncertainCalculator(potential).calibrate(labelled[frames:], labelled[:frames])


def direct_phonopy(atoms, supercell, calculator, distance=0.01):
    """Return phonopy's own result with this calculator, and its number of displacements."""
    cell = PhonopyAtoms(
        symbols=list(atoms.symbols),
        cell=atoms.cell,
        positions=atoms.positions,
        masses=atoms.get_masses(),
    )
    direct = Phonopy(cell, supercell, "P")
    direct.generate_displacements(distance)
    frames = direct.supercells_with_displacements
    frames = [Atoms(one.symbols, one.positions, cell=one.cell, pbc=True) for one in frames]
    direct.forces = [calculator.get_forces(frame) for frame in frames]
    direct.produce_force_constants()
    direct.symmetrize_force_constants()
    return direct, len(frames)


def report(name, results):
    """Print the coverage and the width of the bars, from pairs of an estimate and the truth."""
    errors = np.concatenate([np.ravel(abs(found.value - true)) for found, true in results])
    bars = np.concatenate([np.ravel(found.uncertainty) for found, _ in results])
    print(
        f"{name}: {np.mean(errors <= bars):.0%} of {len(errors)} covered, median error "
        f"{np.median(errors):.2g}, median bar {np.median(bars) / np.median(errors):.1f} times it, "
        f"{np.isinf(bars).sum()} infinite"
    )


def keep(kind, system, source, estimate, true):
    """Store one result for the summary. Its ``source`` is "model" or "oracle"."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    error = abs(np.ravel(estimate.value)[-1] - np.ravel(true)[-1])
    row = [kind, system, source, error, np.ravel(estimate.uncertainty)[-1]]
    (RESULTS / f"{kind}, {system}, {source}.json").write_text(json.dumps(row))


def summary(_):
    """Print the coverage and the width of the bars over all kept results."""
    rows = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))]
    kinds, systems, sources, errors, bars = map(np.array, zip(*rows, strict=True))
    has_bar = np.isfinite(errors) & np.isfinite(bars)
    # Errors of all kinds are pooled in units of the median bar of their kind and source.
    scales = np.ones(len(rows))
    groups = {"all": kinds != "", "chosen later": np.isin(systems, CHOSEN_LATER)}
    for kind, source in sorted(set(zip(kinds, sources, strict=True))):
        members = (kinds == kind) & (sources == source)
        scales[members] = np.median(bars[members & has_bar]) if has_bar[members].any() else 1
        groups[f"{kind}, {source}"] = members
    for name, members in groups.items():
        rows = members & has_bar
        width = np.median((bars / scales)[rows]) / np.median((errors / scales)[rows])
        print(
            f"{name}: {members.sum()} runs, {rows.sum()} with a bar, {(errors <= bars)[rows].sum()}"
            f" of those covered; the median bar is {width:.1f} times the median error"
        )


def crystals(rng):
    """Run metals and ordered alloys with EMT."""
    systems = [bulk(symbol) for symbol in ("Cu", "Al", "Pt", "Ag")]
    systems.append(bulk("Ni", "hcp", a=2.48))
    systems.append(crystal(["Au", "Cu"], [(0, 0, 0), (0, 0.5, 0.5)], spacegroup=221, cellpar=3.73))
    systems.append(bulk("NiAl", "cesiumchloride", a=2.95))
    systems += [bulk("Pd"), bulk("Au"), bulk("CuPd", "cesiumchloride", a=2.98)]
    rows = {"frequencies": [], "heat capacity": [], "expansion": []}
    for atoms in systems:
        atoms.arrays.pop("initial_magmoms", None)
        atoms.calc = EMT()
        BFGS(FrechetCellFilter(atoms), logfile=None).run(1e-5)
        small = atoms.repeat(3 if len(atoms) == 1 else 2)
        model = rough_model(small, EMT, rng, frames=8, rattle=0.15, steps=60)
        alone = phonons(model, atoms)
        labelled = phonons(model, atoms, oracle="emt", directory=tempfile.mkdtemp())
        direct, displacements = direct_phonopy(atoms, alone.supercell, EMT())
        true = direct.run_qpoints(Q).frequencies
        misses = [
            abs(one.frequencies(Q).value - true).max() / true.max() for one in (alone, labelled)
        ]
        print(
            f"{atoms.symbols}: model {misses[0]:.1%} of the highest, with the oracle "
            f"{misses[1]:.3%} from {labelled.labels} labels (phonopy: {displacements})",
            flush=True,
        )
        # With an oracle, phonopy on the same displacements would be no independent reference.
        exact = direct_phonopy(atoms, alone.supercell, EMT(), 0.001)[0].run_qpoints(Q).frequencies
        for source, found in (("model", alone), ("oracle", labelled)):
            keep("phonons", str(atoms.symbols), source, found.frequencies(Q), exact)
        direct.run_mesh([20, 20, 20])
        heat_capacity = direct.run_thermal_properties(temperatures=[150]).heat_capacity[0]
        rows["frequencies"].append((alone.frequencies(Q), true))
        rows["heat capacity"].append((alone.heat_capacity(150), heat_capacity))
        rows["expansion"].append(
            (alone.thermal_expansion(300), labelled.thermal_expansion(300).value)
        )
    for name, results in rows.items():
        report(f"the model's {name}", results)


def direct_gibbs(start, symmetry_number):
    """Converge xTB's stationary point, and return its Gibbs energy and its frequencies."""
    atoms = start.copy()
    calculator = xtb()
    roots = np.sqrt(np.repeat(atoms.get_masses(), 3))
    for _ in range(4):
        rows = []
        for move in 0.004 * np.eye(3 * len(atoms)).reshape(-1, len(atoms), 3):
            sides = [Atoms(atoms.numbers, atoms.positions + sign * move) for sign in (-1, 1)]
            rows.append((calculator.get_forces(sides[0]) - calculator.get_forces(sides[1])).ravel())
        hessian = (np.array(rows) + np.array(rows).T) / 0.016
        rigid = [np.tile(axis, len(atoms)) for axis in np.eye(3)]
        rigid += [np.cross(axis, atoms.positions).ravel() for axis in np.eye(3)]
        moves = null_space(np.array(rigid) * roots) / roots[:, None]
        forces = calculator.get_forces(atoms).ravel()
        if abs(forces).max() < 3e-4:
            break
        step = moves @ np.linalg.solve(moves.T @ hessian @ moves, forces @ moves)
        atoms.positions += step.reshape(-1, 3)
    curvatures = np.linalg.eigvalsh(moves.T @ hessian @ moves)
    frequencies = 521.4709 * np.sign(curvatures) * np.sqrt(abs(curvatures))
    real = frequencies[frequencies > -30]
    raised = np.maximum(real, 100)
    energy = calculator.get_potential_energy(atoms)
    gas = IdealGasThermo(
        raised * units.invcm, "nonlinear", energy, atoms, symmetry_number, 0, vib_selection="all"
    )
    gibbs = gas.get_gibbs_energy(298.15, 101325, verbose=False)
    return gibbs - (raised - np.maximum(real, 0)).sum() * units.invcm / 2, frequencies


def molecules(rng):
    """Run minima and saddles with xTB. Each starts at xTB's geometry, converged to 0.03 eV/Å."""
    symmetry_numbers = {"CH3OH": 1, "CH3CHO": 1, "C2H6": 6, "CH3CH2OH": 1, "CH3OCH3": 2, "C6H6": 12}
    symmetry_numbers |= {"H3CNH2": 1, "CH3COCH3": 2, "HCOOCH3": 1, "C2H4": 4}
    systems = [(name, molecule(name), number) for name, number in symmetry_numbers.items()]
    eclipsed = molecule("C2H6")
    eclipsed.rotate_dihedral(2, 0, 1, 5, 60, indices=[5, 6, 7])
    systems.append(("eclipsed ethane", eclipsed, 6))
    for _, atoms, _ in systems:
        atoms.calc = xtb()
        BFGS(atoms, logfile=None).run(0.03)
    systems.append(("Claisen saddle", ase.io.read(DATA / "cases" / "claisen-saddle.xyz"), 1))
    rows = {name: [] for name in ("model's G", "model's ν", "labelled G", "labelled ν")}
    for name, atoms, symmetry_number in systems:
        atoms = atoms.copy()
        gibbs, frequencies = direct_gibbs(atoms, symmetry_number)
        model = rough_model(atoms, xtb, rng, frames=40, rattle=0.06, steps=150)
        labelled = thermochemistry(model, atoms, oracle="xtb", directory=tempfile.mkdtemp())
        rows["labelled G"].append((labelled.gibbs, gibbs))
        rows["labelled ν"].append((labelled.frequencies, frequencies))
        keep("Gibbs energy", name, "oracle", labelled.gibbs, gibbs)
        keep("Gibbs energy", name, "model", Estimate(np.nan, np.inf, "refused"), gibbs)
        try:
            alone = thermochemistry(model, atoms)
        except ValueError as error:
            of_model = str(error)[:50]
        else:
            keep("Gibbs energy", name, "model", alone.gibbs, gibbs)
            rows["model's G"].append((alone.gibbs, gibbs))
            rows["model's ν"].append((alone.frequencies, frequencies))
            of_model = (
                f"{(alone.gibbs.value - gibbs) / KCAL:+.2f} ± {alone.gibbs.uncertainty / KCAL:.2f}"
            )
        print(
            f"{name}: model {of_model}; with the oracle "
            f"{(labelled.gibbs.value - gibbs) / KCAL:+.3f} ± "
            f"{labelled.gibbs.uncertainty / KCAL:.3f} kcal/mol, {labelled.hessian_labels} of "
            f"{labelled.labels} labels for the Hessian (3N = {3 * len(atoms)})",
            flush=True,
        )
    for name, results in rows.items():
        report(f"the {name}", results)


def espresso(rng):
    """Run silicon through its pw.x input, and with phonopy and ASE on the same mesh."""
    folder = Path(tempfile.mkdtemp())
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "silicon_from_dft.py"))
    path = example["write_input"](folder)
    atoms = bulk("Si", a=5.37)
    sevennet = UncertainCalculator.pretrained("sevennet")
    found = phonons(sevennet, atoms, supercell=2, oracle=path, directory=folder / "run")
    print(found)
    settings = {"ecutwfc": 8, "occupations": "smearing", "degauss": 0.01, "tprnfor": True}
    calculator = Espresso(
        profile=EspressoProfile("pw.x", folder),
        directory=folder / "direct",
        pseudopotentials={"Si": "Si.upf"},
        input_data=settings,
        kpts=(2, 2, 2),
        koffset=(1, 1, 1),
    )
    direct, displacements = direct_phonopy(atoms, found.supercell, calculator)
    true = direct.run_qpoints(Q).frequencies
    miss = abs(found.frequencies(Q).value - true).max()
    print(
        f"{miss:.4f} THz from phonopy, of {true.max():.2f} THz; it has {displacements} displacement"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    cases = {"phonons": crystals, "molecules": molecules, "espresso": espresso, "summary": summary}
    case = cases[sys.argv[1]]
    case(np.random.default_rng(int(sys.argv[2]) if sys.argv[2:] else 0))
