"""What test_lammps.py runs under MPI: ``lammps_runs.py CASE PRECISION``, beside its files."""

import json
import sys

from lammps import lammps

from ase_uq import Guard
from ase_uq.lammps import attach

SINGLE = sys.argv[2:] == ["float32"]


def started(**options):
    lmp = lammps(cmdargs=["-screen", "none", "-log", "none"])
    lmp.commands_list(
        ["units metal", "atom_modify map yes", "processors * 1 1", "read_data start.data"]
    )
    return lmp, attach(lmp, "model.uq", ["Cu", "Ag"], single_precision=SINGLE, **options)


def single():
    lmp, style = started()
    lmp.commands_string("""compute pe all pe/atom
        compute virial all pressure NULL virial
        dump out all custom 1 out.dump id c_pe c_force_uncertainty c_novelty fx fy fz
        dump_modify out sort id format float %.12g
        thermo_style custom pe c_virial[*]
        run 0""")
    virial = list(lmp.numpy.extract_compute("virial", 0, 1))
    return lmp, {
        "energy": lmp.get_thermo("pe"),
        "pressure": virial,
        "uncertainty": style.uncertainty,
    }


def scan():
    lmp, style = started(guard=Guard(tolerance=1e-6))
    places = []
    for _ in range(2):
        lmp.commands_list(["displace_atoms all move 0.1 0 0 units box", "run 0"])
        places.append(style.outcome.atoms.positions[5, 0])
    return lmp, places


def conservation():
    lmp, _ = started(every=None)
    lmp.commands_list(["velocity all create 600 1 loop geom", "fix md all nve", "timestep 0.002"])
    energies = []
    for steps in (0, 300):
        lmp.command(f"run {steps}")
        energies.append(lmp.get_thermo("etotal"))
    return lmp, energies


def dynamics():
    lmp, style = started(guard=Guard(tolerance=1.5), every=5)
    lmp.commands_list(
        ["velocity all create 300 1 loop geom", "fix md all nve", "timestep 0.002", "run 0"]
    )
    energies = [lmp.get_thermo("etotal")]
    lmp.command("run 200")
    energies.append(lmp.get_thermo("etotal"))
    calm = style.outcome is None
    lmp.commands_list(["fix heat all temp/berendsen 300 60000 0.05", "run 2000"])
    steps = [style.outcome.step, lmp.extract_global("ntimestep")]
    return lmp, {"energies": energies, "calm": calm, "steps": steps, "reason": style.outcome.reason}


if __name__ == "__main__":
    lmp, results = globals()[sys.argv[1]]()
    if lmp.extract_setting("world_rank") == 0:
        print(json.dumps(results))
    lmp.close()
