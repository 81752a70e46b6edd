"""Relaxing the hydroxide ion with a CP2K input as the oracle, beside CP2K's own GEO_OPT.

    python relax_anion.py [FMAX]

It needs cp2k.ssmp on the PATH. Both start from a bond of 1.15 Å, use the same input, and stop at a
force of FMAX, by default 0.05 eV/Å. The errors are against a GEO_OPT that goes on to 0.005 eV/Å.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ase.io
from ase import Atoms, units

TIGHT_FMAX = 0.005
"""eV/Å. The force at which the relaxation that serves as the truth stops."""
INPUT = """\
&GLOBAL
  PROJECT hydroxide
  RUN_TYPE GEO_OPT
&END GLOBAL
&MOTION
  &GEO_OPT
    MAX_FORCE {fmax}
    RMS_FORCE 1
    MAX_DR 1
    RMS_DR 1
    MAX_ITER 15
  &END GEO_OPT
&END MOTION
&FORCE_EVAL
  &DFT
    BASIS_SET_FILE_NAME GTH_BASIS_SETS
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    CHARGE -1
    &MGRID
      CUTOFF 400
    &END MGRID
    &POISSON
      PERIODIC NONE
      POISSON_SOLVER MT
    &END POISSON
    &SCF
      EPS_SCF 1e-6
    &END SCF
    &XC
      &XC_FUNCTIONAL PADE
      &END XC_FUNCTIONAL
    &END XC
  &END DFT
  &SUBSYS
    &CELL
      ABC 6 6 6
      PERIODIC NONE
    &END CELL
    &COORD
      O 3 3 2.425
      H 3 3 3.575
    &END COORD
    &KIND DEFAULT
      BASIS_SET DZVP-GTH
      POTENTIAL GTH-PADE
    &END KIND
  &END SUBSYS
&END FORCE_EVAL
"""


def write_input(folder: Path, fmax: float) -> Path:
    """Write the input into a new folder, and return its path."""
    folder.mkdir()
    path = folder / "hydroxide.inp"
    path.write_text(INPUT.format(fmax=fmax * units.Bohr / units.Hartree))
    return path


def relax_with_cp2k(folder: Path, fmax: float) -> tuple[int, float, float]:
    """Return GEO_OPT's force calls up to ``fmax``, and its tight energy (eV) and bond (Å)."""
    command = ["cp2k.ssmp", "-i", write_input(folder, TIGHT_FMAX).name]
    log = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    assert "GEOMETRY OPTIMIZATION COMPLETED" in log
    gradients = re.findall(r"(?:Max\. gradient +=|Maximum gradient) +(\d\S+)", log)
    forces = [float(gradient) * units.Hartree / units.Bohr for gradient in gradients]
    steps = next(step for step, force in enumerate(forces, 1) if force < fmax)
    energy = float(re.findall(r"Total FORCE_EVAL.* (\S+)", log)[-1]) * units.Hartree
    relaxed = ase.io.read(folder / "hydroxide-pos-1.xyz", format="xyz")
    return steps + 1, energy, relaxed.get_distance(0, 1)


def relax_with_labels(folder: Path, fmax: float) -> tuple[int, float, float]:
    """Return the labels that ``ase-uq learn`` takes, and its energy (eV) and bond (Å)."""
    path = write_input(folder, fmax)
    Atoms("OH", [(0, 0, 0), (0, 0, 1.15)]).write(folder / "start.xyz")
    command = [sys.executable, "-m", "ase_uq", "learn", "run", "--relax", "start.xyz"]
    command += ["--oracle", path.name, "--command", "cp2k.ssmp", "--fmax", str(fmax)]
    subprocess.run(command, cwd=folder, check=True)
    relaxed = ase.io.read(next((folder / "run").rglob("relaxed*.extxyz")))
    labels = len(list((folder / "run").rglob("job.out")))
    return labels, relaxed.get_potential_energy(), relaxed.get_distance(0, 1)


def main() -> None:
    """Run both relaxations, and print their costs and the errors."""
    fmax = float(sys.argv[1]) if sys.argv[1:] else 0.05
    with tempfile.TemporaryDirectory() as scratch:
        labels, energy, bond = relax_with_labels(Path(scratch, "learned"), fmax)
        calls, true_energy, true_bond = relax_with_cp2k(Path(scratch, "direct"), fmax)
    print(f"GEO_OPT: {calls} force calls; at its end {true_energy:.5f} eV and {true_bond:.4f} Å")
    print(f"ase-uq: {labels} labels; {energy:.5f} eV and {bond:.4f} Å")
    print(f"errors: {1000 * (energy - true_energy):+.4f} meV and {bond - true_bond:+.6f} Å")


if __name__ == "__main__":
    main()
