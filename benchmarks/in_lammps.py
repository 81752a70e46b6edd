"""Molybdenum in LAMMPS, beside Zuo et al.'s quadratic SNAP (arXiv:1906.08888) and an ACE potential.

    python in_lammps.py POTENTIALS

Run it with the Python that has LAMMPS, as .ci/lammps does. POTENTIALS is the folder of that name in
LAMMPS's source or wheel. Its ACE potential is for copper, so that is timed on copper.
"""

import subprocess
import sys
import time
from pathlib import Path

from common import CACHE, load, trained
from lammps import lammps

from ase_uq import GMPPotential, Guard, UncertainCalculator
from ase_uq.lammps import attach

MODEL = CACHE / "lammps-molybdenum.uq"


def microseconds(kind: str, folder: str) -> float:
    """Return the time for one atom and step, of about 10,000 atoms."""
    lmp, copper = lammps(cmdargs=["-screen", "none", "-log", "none"]), kind == "ACE"
    lattice, cells = ("fcc 3.61", 14) if copper else ("bcc 3.168", 17)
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
    if kind == "SNAP":
        files = " ".join(
            f"{folder}/Mo_Zuo_JPCA2020.quadratic.snap{end}" for end in ("coeff", "param")
        )
        lmp.commands_list(["pair_style snap", f"pair_coeff * * {files} Mo"])
    elif copper:
        lmp.commands_list(["pair_style pace", f"pair_coeff * * {folder}/Cu-PBE-core-rep.ace Cu"])
    else:
        attach(
            lmp,
            MODEL,
            ["Mo"],
            **({"guard": Guard(tolerance=1e3)} if kind == "bars" else {"every": None}),
        )
    lmp.command("run 0 post no")
    steps, times = 2 if kind in ("SNAP", "ACE") else 10, []
    for _ in range(3):
        start = time.perf_counter()
        lmp.command(f"run {steps} pre no post no")
        times.append(time.perf_counter() - start)
    found, first = (
        1e6 * min(times) / steps / lmp.get_natoms(),
        not lmp.extract_setting("world_rank"),
    )
    lmp.close()
    return found * first


def main(folder: str) -> None:
    training, test = load("molybdenum")
    potential = trained("molybdenum", GMPPotential(), training)[0]
    UncertainCalculator(potential).calibrate(test, training).save(MODEL)
    times = {}
    for kind, ranks in (("SNAP", 1), ("ACE", 1), ("own", 1), ("bars", 1), ("own", 2)):
        command = ["mpiexec", "-n", str(ranks), sys.executable, __file__, folder, kind]
        times[kind, ranks] = max(map(float, subprocess.check_output(command).split()))
        print(f"{kind} on {ranks} ranks: {times[kind, ranks]:.1f} µs", flush=True)
    own = times["own", 1]
    print(
        f"{times['SNAP', 1] / own:.1f} times quicker than SNAP (target 10); two ranks give "
        f"{own / times['own', 2]:.2f} (1.7); bars add {times['bars', 1] / own - 1:.0%} (5%)"
    )


if __name__ == "__main__":
    if sys.argv[2:]:
        print(microseconds(sys.argv[2], sys.argv[1]))
    else:
        main(str(Path(sys.argv[1]).absolute()))
