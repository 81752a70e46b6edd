"""`build_potential` and `crystal_properties` with real DFT, each checked against the code itself.

    python building.py silicon | pressure | molecule | aluminium

The first two and the last need pw.x and ld1.x. Each case resumes from ``cache/building``.

Targets
- silicon, at 1200 K from a two-atom cell: at most 60 labels of at most 32 atoms. On 20 fresh frames
  of a larger cell, the force MAE is under 60 meV/Å, and the bars cover at least 80% of the forces.
  A guarded run of 512 atoms finishes 10,000 steps.
- pressure: the same at 0 GPa, where the input has over 2 GPa of Pulay stress. The model's lattice
  constant is within 0.3% of the zero of the printed stress.
- molecule: methanol with PySCF. The labels and the errors are reported.
- aluminium: the lattice, the elastic constants and the vacancy are within their tolerances of the
  direct calculation on the same meshes.
"""

import runpy
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
from ase import units
from ase.build import bulk, molecule
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS

from ase_uq import (
    Guard,
    UncertainCalculator,
    build_potential,
    crystal_properties,
    evaluate,
    input_oracle,
)
from ase_uq.data.labels import attached_results, with_results
from ase_uq.dynamics import langevin
from ase_uq.observables.crystal import Crystal, total
from ase_uq.reference.oracles import as_oracle

CACHE = Path(__file__).parent / "cache" / "building"
EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "silicon_from_dft.py"))
FRESH_FRAMES = 20
STEPS_BETWEEN_FRAMES = 500


def calculator_of(oracle, folder):
    """Return a calculator of the reference that keeps its files in the folder."""
    calculator = as_oracle(oracle)()
    calculator.directory = str(folder / "direct")
    return calculator


def on_fresh_frames(model, oracle, start, folder, temperature, pressure=None):
    """Label frames of a new run of the model, and print the model's errors and coverage there."""
    path = folder / "fresh.extxyz"
    done = len(ase.io.read(path, ":")) if path.exists() else 0
    atoms = start.copy()
    atoms.calc = model
    dynamics = langevin(atoms, temperature, rng=np.random.default_rng(1), pressure=pressure)
    for index in range(FRESH_FRAMES):
        dynamics.run(STEPS_BETWEEN_FRAMES)
        if index >= done:
            frame = atoms.copy()
            frame.calc = calculator_of(oracle, folder)
            ase.io.write(path, with_results(frame, attached_results(frame)), append=True)
    evaluation = evaluate(model, ase.io.read(path, ":"))
    for name, quantity in evaluation.quantities.items():
        print(
            f"{FRESH_FRAMES} fresh frames of {len(start)} atoms, {name}: MAE "
            f"{1e3 * quantity.mae:.1f} {evaluation.unit(name)}, {quantity.bar.coverage:.1%} covered"
        )


def guarded_run(model, start, temperature, pressure=None):
    """Print how 10,000 steps under the default guard end."""
    atoms = start.copy()
    atoms.calc = model
    dynamics = langevin(atoms, temperature, rng=np.random.default_rng(2), pressure=pressure)
    print(f"guarded run of {len(atoms)} atoms: {Guard().run(dynamics, 10_000)}", flush=True)


def compare_lattice(model, oracle, folder):
    """Print the model's lattice constant beside the zero of the printed stress."""
    constants = np.linspace(5.25, 5.5, 6)
    frames = [bulk("Si", a=a) for a in constants]
    for atoms in frames:
        atoms.calc = calculator_of(oracle, folder)
        atoms.calc.set(kpts=oracle.input.mesh)
    stresses = [atoms.get_stress()[:3].mean() for atoms in frames]
    energies = [atoms.get_potential_energy(force_consistent=True) for atoms in frames]
    zero = np.polyval(np.polyfit(stresses, constants, 2), 0)
    slope = np.polyder(np.polyfit(constants**3 / 4, energies, 2))
    pulay = np.mean(stresses - np.polyval(slope, constants**3 / 4)) / units.GPa
    relaxed = bulk("Si", a=5.4, cubic=True)
    relaxed.calc = model
    BFGS(FrechetCellFilter(relaxed), logfile=None).run(1e-4)
    found = relaxed.cell.lengths().mean()
    print(f"Pulay stress {pulay:.1f} GPa; lattice {found:.4f} Å against {zero:.4f} Å", end=" ")
    print(f"({found / zero - 1:+.2%})", flush=True)


def silicon(name, pressure):
    """Build silicon at 1200 K, and test the model in larger cells."""
    folder = CACHE / name
    oracle = input_oracle(EXAMPLE["write_input"](folder))
    crystal = bulk("Si", a=5.43)
    build = build_potential(
        crystal,
        oracle,
        temperature=1200,
        pressure=pressure,
        max_labels=60,
        directory=folder / "run",
        output=folder / "silicon.uq",
        callback=lambda row: print(row["stage"], row["labels"], file=sys.stderr, flush=True),
    )
    print(build, flush=True)
    if pressure is not None:
        compare_lattice(build.calculator, oracle, folder)
    guarded_run(build.calculator, bulk("Si", a=5.43, cubic=True).repeat(4), 1200, pressure)
    on_fresh_frames(build.calculator, oracle, crystal.repeat(3), folder, 1200, pressure)


def methanol():
    """Build a molecule at 500 K with PySCF."""
    folder = CACHE / "molecule"
    oracle = "pyscf:hf/6-31g"
    start = molecule("CH3OH")
    build = build_potential(start, oracle, temperature=500, directory=folder / "run")
    print(build, flush=True)
    guarded_run(build.calculator, start, 500)
    on_fresh_frames(build.calculator, oracle, start, folder, 500)


def aluminium():
    """Bring SevenNet's properties of aluminium to pw.x's, and compute them directly too."""
    folder = CACHE / "aluminium"
    folder.mkdir(parents=True, exist_ok=True)
    recipe = EXAMPLE["PSEUDOPOTENTIAL"].replace("14.", "13.").replace("3p2", "3p1")
    recipe = recipe.replace("Si", "Al").replace("1 2.00", "1 1.00").replace("2.3", "2.6")
    subprocess.run("ld1.x", input=recipe, text=True, cwd=folder, check=True, capture_output=True)
    text = EXAMPLE["INPUT"].replace("  Si 0.25 0.25 0.25\n", "").replace("nat = 2", "nat = 1")
    text = text.replace("Si 28.086", "Al 26.982").replace("Si", "Al").replace("10.2", "7.65")
    text = text.replace("4 4 4", "6 6 6").replace("0.01", "0.05")
    (folder / "al.pwi").write_text(text)
    oracle = input_oracle(folder / "al.pwi")
    rows = ["a", "C11", "C12", "C44", "vacancy"]
    sevennet = UncertainCalculator.pretrained("sevennet")
    table = crystal_properties(
        sevennet, bulk("Al"), oracle=oracle, rows=rows, max_atoms=32, directory=folder / "run"
    )
    print(table, f"{table.labels} labels", sep="\n", flush=True)
    direct = calculator_of(oracle, folder)
    crystal = Crystal.of(bulk("Al", a=table["a"].value))
    direct.set(kpts=oracle.input.meshed(crystal.atoms).mesh)
    relaxed = crystal.at(crystal.relaxed(direct))
    print("direct: a", relaxed.lattice_of(relaxed.atoms), "elastic", relaxed.elastic(direct))
    direct.set(kpts=None)  # the vacancy and its perfect crystal have one cell, and so one mesh
    print("direct: vacancy", total(relaxed.vacancy(direct, 32), direct))


CASES = {
    "silicon": lambda: silicon("silicon", None),
    "pressure": lambda: silicon("pressure", 0.0),
    "molecule": methanol,
    "aluminium": aluminium,
}

if __name__ == "__main__":
    CASES[sys.argv[1]]()
