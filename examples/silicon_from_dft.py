"""From silicon's two-atom cell and a pw.x input to a checked potential, in about five minutes.

It needs Quantum ESPRESSO's pw.x and ld1.x on the PATH. Either of these installs them:

    micromamba install -c conda-forge qe
    apt install quantum-espresso

The cutoff, the cells and the budget are far too small for real work, so that this is quick. With
your own input, the last step is one command:

    ase-uq build silicon.cif --oracle si.pwi --temperature 1200 -o silicon.uq
"""

import subprocess
from pathlib import Path

from ase.build import bulk

from ase_uq import build_potential

PSEUDOPOTENTIAL = """&input zed=14., rel=0, config='[Ne] 3s2 3p2', iswitch=3, dft='PZ' /
&inputp pseudotype=1, file_pseudopw='Si.upf', lloc=1, tm=.true. /
2
3S 1 0 2.00 0.00 2.3 2.3
3P 2 1 2.00 0.00 2.3 2.3
"""
"""The input from which ld1.x makes a soft pseudopotential, so that nothing is downloaded."""
INPUT = """&CONTROL
  pseudo_dir = '.'
/
&SYSTEM
  ibrav = 2, celldm(1) = 10.2, nat = 2, ntyp = 1
  ecutwfc = 8
  occupations = 'smearing', degauss = 0.01
/
&ELECTRONS
/
ATOMIC_SPECIES
  Si 28.086 Si.upf
ATOMIC_POSITIONS alat
  Si 0.00 0.00 0.00
  Si 0.25 0.25 0.25
K_POINTS automatic
  4 4 4 1 1 1
"""


def write_input(folder):
    """Write si.pwi and its pseudopotential into a folder, and return the input's path."""
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        "ld1.x", input=PSEUDOPOTENTIAL, text=True, cwd=folder, check=True, capture_output=True
    )
    (folder / "si.pwi").write_text(INPUT)
    return folder / "si.pwi"


if __name__ == "__main__":
    folder = Path("silicon-example")
    build = build_potential(
        bulk("Si", a=5.4),
        write_input(folder),
        temperature=300,
        max_atoms=16,
        max_labels=40,
        directory=folder / "run",
        output=folder / "silicon.uq",
    )
    print(build)
