"""What bars cost in LAMMPS, and what a second rank gains, as medians of five runs.

Run it with the Python of .ci/lammps, on an idle machine. The cell has 8,788 atoms of copper.

Targets: bars at every tenth step add at most 10%, and two ranks are 1.7 times as quick as one.
"""

import json
import subprocess
import sys

import numpy as np
from ase.calculators.emt import EMT
from in_lammps import ENVIRONMENT, crystal, microseconds
from learn_in_large_cells import cool_model
from mpi4py import MPI
from systems import copper

from ase_uq import Guard
from ase_uq.lammps import attach

RUNS = 5
STEPS = 20


def medians() -> list[float]:
    """Return the µs for an atom and step, without bars and with them."""
    model = cool_model("Cu", copper, EMT)
    plain = crystal("fcc 3.61", 13)
    guarded = crystal("fcc 3.61", 13)
    attach(plain, model, ["Cu"], every=None)
    attach(guarded, model, ["Cu"], guard=Guard(tolerance=1e3))
    for lmp in plain, guarded:
        lmp.command("run 0 post no")
    # The two take turns at every step, since a shared machine's speed changes within seconds.
    times = [[microseconds(lmp, 1) for lmp in (plain, guarded)] for _ in range(RUNS * STEPS)]
    return np.median(np.reshape(times, (RUNS, STEPS, 2)).mean(axis=1), axis=0).tolist()


if __name__ == "__main__":
    found = medians()
    if not sys.argv[1:]:
        command = ["mpiexec", "-n", "2", sys.executable, __file__, "ranks"]
        two = json.loads(subprocess.check_output(command, env=ENVIRONMENT))
        print(f"bars add {found[1] / found[0] - 1:.0%}, and {two[1] / two[0] - 1:.0%} on two ranks")
        print(f"two ranks give {found[0] / two[0]:.2f}, and {found[1] / two[1]:.2f} with bars")
    elif not MPI.COMM_WORLD.rank:
        print(json.dumps(found))
