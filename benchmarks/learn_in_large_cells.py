"""On-the-fly learning in a large cell, starting from a model that knows only a small, cool one.

    python learn_in_large_cells.py PART

PART is one of:

    melt [Cu] [CuAu] [SEED ...]    500 atoms are melted; at most 60 labels of 128 atoms
    liquid                         density and diffusion after ``melt Cu 0``, beside EMT's
    molecules                      about 300 atoms of methanol, with xTB
    salt                           about 300 atoms of NaCl, with SevenNet
    lammps [Cu] [CuAu]             10,976 atoms, with the Python of .ci/lammps

Whenever the guard stops the run, small cells are cut out and labelled, and the model is retrained.
The model file comes without its data. Target: each run finishes, and no true force error is over
0.5 eV/Å.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from common import CACHE, cached
from systems import copper, copper_gold, sampled, xtb

from ase_uq import GMPPotential, UncertainCalculator
from ase_uq.dynamics import Thermostat
from ase_uq.potentials.pretrained.presets import packaged_calculator

TOLERANCE = 0.5
"""eV/Å. The guard stops a run when it expects a larger force error."""
MELT_TEMPERATURE = 1900
"""K. The metals are heated to this."""
RAMP_STEPS = 1200
"""The steps over which ``melt`` heats them."""
MELT_STEPS = 2400
"""All the steps of ``melt``, including the ramp."""
TIMESTEP = 5
"""fs, for the metals."""
METALS = {"Cu": copper, "CuAu": copper_gold}
"""The function that builds each metal, given its number of cubic cells along an axis."""


def cool_model(
    name: str, build: Callable[[], Atoms], reference: Callable, frames: int = 60
) -> Path:
    """Return the file of a model from MD at 300 K, calibrated on the last third of the frames."""
    path = CACHE / f"cool-{name}.uq"
    if not path.exists():
        data = cached(f"cool-{name}", lambda: sampled(build(), reference, 300, frames, 0))
        training = data[: -frames // 3]
        calibration = data[-frames // 3 :]
        potential = GMPPotential().fit(training, max_steps=600)
        UncertainCalculator(potential).calibrate(calibration, training).save(path)
    return path


def fresh_folder(name: str) -> Path:
    """Return an empty folder in the cache for one run."""
    folder = CACHE / f"large-cell-{name}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def report(title: str, summary: dict, frames: list[Atoms], reference: Callable) -> None:
    """Print how a run ended, its cost in labels, and the true force errors of its frames."""
    errors = [
        np.linalg.norm(atoms.get_forces() - reference().get_forces(atoms), axis=1)
        for atoms in frames
    ]
    print(
        f"{title}: {summary['reason']} ({summary['step']}); {summary['labels']} labels in "
        f"{summary['retrainings']} stops; largest error {np.max(errors):.2f} eV/Å in "
        f"{len(frames)} frames, RMS {np.sqrt(np.mean(np.square(errors))):.3f}",
        flush=True,
    )


def run_md(title: str, model: Path, start: Atoms, *options: object) -> tuple[dict, list[Atoms]]:
    """Run ``ase-uq md`` with these options, and return its summary and its frames."""
    folder = fresh_folder(title)
    began = time.monotonic()
    ase.io.write(folder / "start.traj", start)
    arguments = ["md", model, "start.traj", "--tolerance", TOLERANCE, "--json", *options]
    command = [sys.executable, "-m", "ase_uq", *map(str, arguments)]
    summary = json.loads(subprocess.check_output(command, cwd=folder))
    print(f"{title}: {time.monotonic() - began:.0f} s")
    return summary, ase.io.read(folder / "md.extxyz", ":")


def melt(words: list[str]) -> None:
    """Heat each metal into the melt at zero pressure. The words may name metals and seeds."""
    seeds = [word for word in words if word.isdigit()] or ["0", "1", "2"]
    metals = [word for word in words if word in METALS] or list(METALS)
    for seed in seeds:
        for name in metals:
            options = [
                "--final-temperature",
                MELT_TEMPERATURE,
                "--ramp-steps",
                RAMP_STEPS,
                "--pressure",
                0,
            ]
            options += ["--steps", MELT_STEPS, "--timestep", TIMESTEP, "--seed", seed]
            options += ["--oracle", "emt", "--max-atoms", 128, "--max-labels", 60]
            model = cool_model(name, METALS[name], EMT)
            title = f"{name}-{seed}"
            summary, frames = run_md(title, model, METALS[name](5), *options)
            report(title, summary, frames, EMT)


def liquid(_: list[str]) -> None:
    """Continue from the end of ``melt Cu 0``, with the last model and with EMT.

    Targets: the two densities agree within 2%, and the diffusion coefficients within 15%.
    """
    folder = CACHE / "large-cell-Cu-0"
    model = sorted(folder.glob("md-labels/rounds/*/model.uq"))[-1]
    for name, calculator in (("model", UncertainCalculator.load(model)), ("EMT", EMT())):
        atoms = ase.io.read(folder / "md.extxyz").copy()
        scaled_positions = []
        volumes = []
        atoms.calc = calculator
        dynamics = Thermostat(MELT_TEMPERATURE, TIMESTEP, pressure=0)(
            atoms, np.random.default_rng(0)
        )
        dynamics.run(100)
        for _ in range(90):
            dynamics.run(10)
            scaled_positions.append(atoms.get_scaled_positions(wrap=False))
            volumes.append(atoms.get_volume())
        paths = np.array(scaled_positions) * np.mean(volumes) ** (1 / 3)
        # By Einstein's relation, the mean square displacement along one axis grows as 2Dt. The
        # two lags are 300 steps apart, and 1 Å²/fs is 10⁴ × 10⁻⁵ cm²/s.
        early, late = (np.mean((paths[lag:] - paths[:-lag]) ** 2) for lag in (10, 40))
        diffusion = (late - early) / (2 * 300 * TIMESTEP) * 1e4
        density = atoms.get_masses().sum() / np.mean(volumes) / units.mol * 1e24
        print(f"{name}: {density:.3f} g/cm³, {diffusion:.2f} × 10⁻⁵ cm²/s", flush=True)


def methanols(repeats: tuple[int, int, int]) -> Atoms:
    """Return a droplet of methanol molecules on a grid. Periodic xTB would be many times slower."""
    atoms = molecule("CH3OH", cell=[4.1] * 3).repeat(repeats)
    atoms.cell = None
    for index, axis in enumerate(np.random.default_rng(0).normal(size=(len(atoms) // 6, 3))):
        methanol = atoms[6 * index : 6 * index + 6]
        methanol.rotate(20, axis, center="COP")
        atoms.positions[6 * index : 6 * index + 6] = methanol.positions
    return atoms


def molecules(_: list[str]) -> None:
    """Run 48 methanol molecules at 400 K, starting from a model of four."""
    model = cool_model("methanol", lambda: methanols((2, 2, 1)), xtb, 36)
    options = ["--temperature", 400, "--steps", 1000, "--interval", 50, "--oracle", "xtb"]
    summary, frames = run_md("methanol", model, methanols((4, 4, 3)), *options, "--max-atoms", 72)
    report("methanol", summary, frames[1:], xtb)


def salt(_: list[str]) -> None:
    """Heat 288 atoms of NaCl to 1500 K, starting from a model of 16."""

    def crystal(*repeats: int) -> Atoms:
        return bulk("NaCl", "rocksalt", a=5.75, cubic=True).repeat(repeats)

    sevennet = packaged_calculator("sevennet")
    model = cool_model("NaCl", lambda: crystal(2, 1, 1), lambda: sevennet, 36)
    options = ["--final-temperature", 1500, "--ramp-steps", 1000, "--steps", 2000, "--timestep", 4]
    options += ["--interval", 100, "--oracle", "sevennet", "--max-atoms", 64]
    summary, frames = run_md("NaCl", model, crystal(4, 3, 3), *options)
    report("NaCl", summary, frames[1:], lambda: sevennet)


LAMMPS_SCRIPT = """units metal
read_data start.data
pair_style ase_uq
pair_coeff * * {model} {elements}
timestep 0.005
velocity all create 300 1
dump out all custom 100 md.dump id element x y z fx fy fz
dump_modify out element {elements} sort id format float %.8g
fix md all npt temp 300 {hot} 0.1 iso 0 0 1
run 1000
fix md all npt temp {hot} {hot} 0.1 iso 0 0 1
run 1000
"""


def lammps(names: list[str]) -> None:
    """Melt each metal in LAMMPS on two ranks, through ``ase-uq lammps``."""
    for name in names or METALS:
        folder = fresh_folder(f"lammps-{name}")
        atoms = METALS[name](14)
        began = time.monotonic()
        elements = sorted(set(atoms.symbols))
        model = cool_model(name, METALS[name], EMT)
        ase.io.write(folder / "start.data", atoms, "lammps-data", specorder=elements, masses=True)
        script = LAMMPS_SCRIPT.format(
            model=model, elements=" ".join(elements), hot=MELT_TEMPERATURE
        )
        (folder / "in.melt").write_text(script)
        arguments = f"lammps in.melt --tolerance {TOLERANCE} --single-precision --oracle emt "
        arguments += "--max-atoms 128 --max-labels 100"
        command = ["mpiexec", "-n", "2", sys.executable, "-m", "ase_uq", *arguments.split()]
        subprocess.run(command, cwd=folder, env=os.environ, stdout=subprocess.DEVNULL, check=False)
        print(f"{name}: {time.monotonic() - began:.0f} s")
        summary = json.loads((folder / "in.melt-labels" / "summary.json").read_text())
        report(name, summary, ase.io.read(folder / "md.dump", ":", "lammps-dump-text"), EMT)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (melt, liquid, molecules, salt, lammps)}
    parts[sys.argv[1]](sys.argv[2:])
