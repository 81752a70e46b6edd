"""Runs that mend themselves: a model of a cool 32-atom crystal, and a large cell that melts.

    python mending.py melt [Cu] [CuAu] [SEED ...]    500 atoms; at most 60 labels of 128 atoms
    python mending.py liquid                         density and diffusion, beside EMT's own
    python mending.py molecules | salt               about 300 atoms, with xTB or SevenNet
    python mending.py lammps [Cu] [CuAu]             10,976 atoms, with the Python of .ci/lammps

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
HOT = 1900
RAMP = 1200
STEPS = 2400
TIMESTEP = 5
METALS = {"Cu": copper, "CuAu": copper_gold}


def cool_model(
    name: str, build: Callable[[], Atoms], reference: Callable, frames: int = 60
) -> Path:
    if not (path := CACHE / f"cool-{name}.uq").exists():
        data = cached(f"cool-{name}", lambda: sampled(build(), reference, 300, frames, 0))
        training = data[: -frames // 3]
        calibration = data[-frames // 3 :]
        potential = GMPPotential().fit(training, max_steps=600)
        UncertainCalculator(potential).calibrate(calibration, training).save(path)
    return path


def fresh_folder(name: str) -> Path:
    shutil.rmtree(folder := CACHE / f"mending-{name}", ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def report(title: str, found: dict, frames: list[Atoms], reference: Callable) -> None:
    errors = [
        np.linalg.norm(own.get_forces() - reference().get_forces(own), axis=1) for own in frames
    ]
    print(
        f"{title}: {found['reason']} ({found['step']}); {found['labels']} labels in "
        f"{found['retrainings']} stops; largest error {np.max(errors):.2f} eV/Å in "
        f"{len(frames)} frames, RMS {np.sqrt(np.mean(np.square(errors))):.3f}",
        flush=True,
    )


def mended(title: str, model: Path, start: Atoms, *options: object) -> tuple[dict, list[Atoms]]:
    folder = fresh_folder(title)
    began = time.monotonic()
    ase.io.write(folder / "start.traj", start)
    line = ["md", model, "start.traj", "--tolerance", TOLERANCE, "--json", *options]
    command = [sys.executable, "-m", "ase_uq", *map(str, line)]
    found = json.loads(subprocess.check_output(command, cwd=folder))
    print(f"{title}: {time.monotonic() - began:.0f} s")
    return found, ase.io.read(folder / "md.extxyz", ":")


def melt(names: list[str]) -> None:
    for seed in [own for own in names if own.isdigit()] or "012":
        for name in [own for own in names if own in METALS] or METALS:
            options = ["--final-temperature", HOT, "--ramp-steps", RAMP, "--pressure", 0]
            options += ["--steps", STEPS, "--timestep", TIMESTEP, "--seed", seed]
            options += ["--oracle", "emt", "--max-atoms", 128, "--max-labels", 60]
            model = cool_model(name, METALS[name], EMT)
            title = f"{name}-{seed}"
            report(title, *mended(title, model, METALS[name](5), *options), EMT)


def liquid(_: list[str]) -> None:
    """Go on from the end of ``melt Cu 0``. Targets: the density within 2%, diffusion within 15%."""
    folder = CACHE / "mending-Cu-0"
    model = sorted(folder.glob("md-labels/rounds/*/model.uq"))[-1]
    for name, calculator in (("model", UncertainCalculator.load(model)), ("EMT", EMT())):
        atoms = ase.io.read(folder / "md.extxyz").copy()
        places = []
        volumes = []
        atoms.calc = calculator
        dynamics = Thermostat(HOT, TIMESTEP, pressure=0)(atoms, np.random.default_rng(0))
        dynamics.run(100)
        for _ in range(90):
            dynamics.run(10)
            places.append(atoms.get_scaled_positions(wrap=False))
            volumes.append(atoms.get_volume())
        paths = np.array(places) * np.mean(volumes) ** (1 / 3)
        early, late = (np.mean((paths[lag:] - paths[:-lag]) ** 2) for lag in (10, 40))
        diffusion = (late - early) / (2 * 300 * TIMESTEP) * 1e4
        density = atoms.get_masses().sum() / np.mean(volumes) / units.mol * 1e24
        print(f"{name}: {density:.3f} g/cm³, {diffusion:.2f} × 10⁻⁵ cm²/s", flush=True)


def methanols(repeats: tuple[int, int, int]) -> Atoms:
    """A droplet, since periodic xTB is many times slower."""
    atoms = molecule("CH3OH", cell=[4.1] * 3).repeat(repeats)
    atoms.cell = None
    for index, axis in enumerate(np.random.default_rng(0).normal(size=(len(atoms) // 6, 3))):
        one = atoms[6 * index : 6 * index + 6]
        one.rotate(20, axis, center="COP")
        atoms.positions[6 * index : 6 * index + 6] = one.positions
    return atoms


def molecules(_: list[str]) -> None:
    model = cool_model("methanol", lambda: methanols((2, 2, 1)), xtb, 36)
    options = ["--temperature", 400, "--steps", 1000, "--interval", 50, "--oracle", "xtb"]
    found, frames = mended("methanol", model, methanols((4, 4, 3)), *options, "--max-atoms", 72)
    report("methanol", found, frames[1:], xtb)


def salt(_: list[str]) -> None:
    def crystal(*repeats: int) -> Atoms:
        return bulk("NaCl", "rocksalt", a=5.75, cubic=True).repeat(repeats)

    sevennet = packaged_calculator("sevennet")
    model = cool_model("NaCl", lambda: crystal(2, 1, 1), lambda: sevennet, 36)
    options = ["--final-temperature", 1500, "--ramp-steps", 1000, "--steps", 2000, "--timestep", 4]
    options += ["--interval", 100, "--oracle", "sevennet", "--max-atoms", 64]
    found, frames = mended("NaCl", model, crystal(4, 3, 3), *options)
    report("NaCl", found, frames[1:], lambda: sevennet)


SCRIPT = """units metal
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
    for name in names or METALS:
        folder = fresh_folder(f"lammps-{name}")
        atoms = METALS[name](14)
        began = time.monotonic()
        elements = sorted(set(atoms.symbols))
        model = cool_model(name, METALS[name], EMT)
        ase.io.write(folder / "start.data", atoms, "lammps-data", specorder=elements, masses=True)
        script = SCRIPT.format(model=model, elements=" ".join(elements), hot=HOT)
        (folder / "in.melt").write_text(script)
        line = f"lammps in.melt --tolerance {TOLERANCE} --single-precision --oracle emt "
        line += "--max-atoms 128 --max-labels 100"
        command = ["mpiexec", "-n", "2", sys.executable, "-m", "ase_uq", *line.split()]
        subprocess.run(command, cwd=folder, env=os.environ, stdout=subprocess.DEVNULL, check=False)
        print(f"{name}: {time.monotonic() - began:.0f} s")
        found = json.loads((folder / "in.melt-labels" / "summary.json").read_text())
        report(name, found, ase.io.read(folder / "md.dump", ":", "lammps-dump-text"), EMT)


if __name__ == "__main__":
    parts = {own.__name__: own for own in (melt, liquid, molecules, salt, lammps)}
    parts[sys.argv[1]](sys.argv[2:])
