"""The speed and accuracy of the built-in potential in LAMMPS, for molybdenum.

    python in_lammps.py POTENTIALS

It is compared with Zuo et al.'s quadratic SNAP (arXiv:1906.08888) and with an ACE potential.
Run it with the Python that has LAMMPS, as .ci/lammps does. POTENTIALS is the folder of that name in
LAMMPS's source or wheel. Its ACE potential is for copper, so that is timed on copper.
Without an argument, the script only prints its timings as JSON; it starts itself so on two ranks.
"""

import json
import os
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.calculators.lammpslib import LAMMPSlib
from common import CACHE, force_errors, load, trained
from lammps import lammps
from mpi4py import MPI

from ase_uq import GMPDescriptor, GMPPotential, Guard, UncertainCalculator
from ase_uq.lammps import attach

ENVIRONMENT = dict(os.environ)
"""The environment for ``mpiexec``. It lacks what MPI adds, which would stop a second start."""
MODELS = {cutoff: CACHE / f"lammps-molybdenum-{cutoff}.uq" for cutoff in (5.5, 5.2)}
"""The model files, by their cutoffs in Å. The first cutoff is the default, the second SNAP's."""
ROUNDS = 7
"""Cases take turns, and the quickest round counts, since a shared machine only adds time."""


def crystal(lattice: str = "bcc 3.168", cells: int = 17) -> lammps:
    """Return LAMMPS with a rattled crystal, by default of about 10,000 atoms, ready for NVE."""
    lmp = lammps(cmdargs=["-screen", "none", "-log", "none"])
    lmp.commands_string(f"""units metal
        lattice {lattice}
        region all block 0 {cells} 0 {cells} 0 {cells}
        create_box 1 all
        create_atoms 1 box
        mass 1 96
        displace_atoms all random 0.08 0.08 0.08 1 units box
        neighbor 1.0 bin
        velocity all create 300 1
        fix md all nve""")
    return lmp


def snap_commands(folder: str) -> list[str]:
    """Return the LAMMPS commands that load SNAP from the folder of potentials."""
    stem = f"{folder}/Mo_Zuo_JPCA2020.quadratic.snap"
    return ["pair_style snap", f"pair_coeff * * {stem}coeff {stem}param Mo"]


def microseconds(lmp: lammps, steps: int) -> float:
    """Run so many steps, and return the µs for one atom and one step."""
    start = time.perf_counter()
    lmp.command(f"run {steps} pre no post no")
    return 1e6 * (time.perf_counter() - start) / steps / lmp.get_natoms()


def measure(folder: str | None) -> dict[str, float]:
    """Return the µs for one atom and one step of the built-in potential, by case.

    Given the ``folder`` of LAMMPS's potentials, also time a run with bars, SNAP and ACE.
    """
    cases = {}  # each is a LAMMPS instance, and the steps that are timed in one round
    for (cutoff, model), single in product(MODELS.items(), (False, True)):
        name = f"{cutoff} Å, {'single' if single else 'double'}"
        plain = crystal()
        attach(plain, model, ["Mo"], every=None, single_precision=single)
        cases[name] = plain, 10
        if folder:
            guarded = crystal()
            attach(guarded, model, ["Mo"], guard=Guard(tolerance=1e3), single_precision=single)
            cases[f"{name}, bars"] = guarded, 10
    if folder:
        snap = crystal()
        ace = crystal("fcc 3.61", 14)
        snap.commands_list(snap_commands(folder))
        ace.commands_list(["pair_style pace", f"pair_coeff * * {folder}/Cu-PBE-core-rep.ace Cu"])
        cases |= {"SNAP": (snap, 1), "ACE": (ace, 1)}
    for lmp, _ in cases.values():
        lmp.command("run 0 post no")
    times = [[microseconds(*case) for case in cases.values()] for _ in range(ROUNDS)]
    return dict(zip(cases, np.min(times, axis=0).tolist(), strict=True))


def snap_error(folder: str, test: list[Atoms]) -> float:
    """Return SNAP's force RMSE in eV/Å."""
    commands = snap_commands(folder)
    errors = []
    for atoms in test:
        with LAMMPSlib(lmpcmds=commands, atom_types={"Mo": 1}, keep_alive=True) as snap:
            errors.append(snap.get_forces(atoms.copy()) - atoms.get_forces())
    return float(np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def drift(single: bool) -> float:
    """Return the energy drift in meV/atom/ps of 250 atoms over 10,000 NVE steps of 2 fs."""
    lmp = crystal(cells=5)
    energies = []
    attach(lmp, MODELS[5.5], ["Mo"], every=None, single_precision=single)
    lmp.commands_list(["velocity all create 2000 1", "timestep 0.002", "run 500 post no"])
    for _ in range(100):
        lmp.command("run 100 post no")
        energies.append(1e3 * lmp.get_thermo("etotal") / lmp.get_natoms())
    picoseconds = 0.2 * np.arange(100)
    slope, _ = np.polyfit(picoseconds, energies, 1)
    return slope


def main(folder: str) -> None:
    """Train the models, and print their errors, timings and energy drift."""
    training, test = load("molybdenum")
    print(f"SNAP: force RMSE {snap_error(folder, test):.3f} eV/Å")
    for cutoff, model in MODELS.items():
        potential = GMPPotential(GMPDescriptor(orders=range(5), cutoff=cutoff))
        potential, _ = trained(f"molybdenum-{cutoff}", potential, training)
        UncertainCalculator(potential).calibrate(test, training).save(model)
        error = np.sqrt(np.mean(force_errors(potential, test) ** 2))
        print(f"{cutoff} Å: force RMSE {error:.3f} eV/Å")
    one_rank = measure(folder)
    command = ["mpiexec", "-n", "2", sys.executable, __file__]
    two_ranks = json.loads(subprocess.check_output(command, env=ENVIRONMENT))
    print("µs for an atom and step:", {name: round(value, 1) for name, value in one_rank.items()})
    for name in two_ranks:
        over_snap = one_rank["SNAP"] / one_rank[name]
        parallel_gain = one_rank[name] / two_ranks[name]
        cost_of_bars = one_rank[f"{name}, bars"] / one_rank[name] - 1
        print(
            f"{name}: {over_snap:.1f} times quicker than SNAP (target 10); two ranks "
            f"give {parallel_gain:.2f} (1.7); bars add {cost_of_bars:.0%} (5%)"
        )
    print(f"drift in meV/atom/ps: {drift(False):.2g}, and {drift(True):.2g} in single precision")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(str(Path(sys.argv[1]).absolute()))
    else:
        timings = measure(None)
        if MPI.COMM_WORLD.rank == 0:
            print(json.dumps(timings))
