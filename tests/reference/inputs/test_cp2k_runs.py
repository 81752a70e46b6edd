"""Jobs made from a CP2K input, run by the real program and held against direct runs of it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule

from ase_uq.errors import AseUqError, AseUqWarning
from ase_uq.reference.input_check import CHECK_FOLDER, reproduce_finished_output
from ase_uq.reference.inputs.oracle import input_oracle
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.running import run_job

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(shutil.which("cp2k.ssmp") is None, reason="cp2k.ssmp is not here"),
]

TEMPLATE = """\
&GLOBAL
  PROJECT mine
  RUN_TYPE {run_type}
  PRINT_LEVEL {level}
&END GLOBAL
&MOTION
  &GEO_OPT
    MAX_ITER 1
  &END GEO_OPT
&END MOTION
&FORCE_EVAL
  {force_eval}
  &DFT
    BASIS_SET_FILE_NAME {basis_file}
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    {dft}
    &MGRID
      CUTOFF 80
    &END MGRID
    &SCF
      {scf}
    &END SCF
    &XC
      &XC_FUNCTIONAL PADE
      &END XC_FUNCTIONAL
    &END XC
  &END DFT
  &SUBSYS
    &CELL
      {cell}
    &END CELL
    &COORD
      {coordinates}
    &END COORD
    {kinds}
    &KIND DEFAULT
      BASIS_SET SZV-GTH
      POTENTIAL GTH-PADE
    &END KIND
  &END SUBSYS
  &PRINT
    &FORCES
    &END FORCES
    &STRESS_TENSOR
    &END STRESS_TENSOR
  &END PRINT
&END FORCE_EVAL
"""
DEFAULTS = {
    "run_type": "ENERGY_FORCE",
    "level": "MEDIUM",
    "force_eval": "",
    "basis_file": "GTH_BASIS_SETS",
    "dft": "",
    "scf": "",
    "cell": "ABC 6 6 6",
    "coordinates": "H 2.6 3 3\nH 3.4 3 3",
    "kinds": "",
}
XTB = "&QS\nMETHOD xTB\n&END QS\n"
ROUGH = "&QS\nEPS_DEFAULT 1e-7\n&END QS\n"
SMEARING = "&SMEAR\nMETHOD FERMI_DIRAC\nELECTRONIC_TEMPERATURE 1000\n&END SMEAR"


def written(folder, **parts):
    folder.mkdir(exist_ok=True)
    path = folder / "mine.inp"
    path.write_text(TEMPLATE.format(**DEFAULTS | parts))
    return path


def run_directly(folder, **parts):
    """Return the log of a run that no code of this package has touched."""
    written(folder, **parts)
    subprocess.run(["cp2k.ssmp", "-i", "mine.inp", "-o", "mine.out"], cwd=folder, check=True)
    return (folder / "mine.out").read_text()


def energy_in(log):
    return float(re.findall(r"Total FORCE_EVAL.* (\S+)", log)[-1]) * units.Hartree


def job_of(path, atoms):
    return run_job(input_oracle(path, command="cp2k.ssmp"), atoms, path.parent / "job", None)


def rows_of(atoms):
    return "\n".join("{} {} {} {}".format(atom.symbol, *atom.position) for atom in atoms)


def open_box(solver, periodic="NONE"):
    return {
        "dft": f"&POISSON\nPERIODIC {periodic}\nPSOLVER {solver}\n&END POISSON\n",
        "cell": f"ABC 6 6 6\nPERIODIC {periodic}",
    }


def test_a_quiet_relaxation_of_a_supercell_gives_the_labels_of_a_small_cell(tmp_path):
    atoms = bulk("Si", a=5.4)
    atoms.positions[1] += (0.1, 0.05, 0)
    cell = "A 0 2.7 2.7\nB 2.7 0 2.7\nC 2.7 2.7 0\n"
    log = run_directly(
        tmp_path / "direct",
        force_eval="STRESS_TENSOR ANALYTICAL",
        dft=ROUGH + "&KPOINTS\nSCHEME MONKHORST-PACK 2 2 2\n&END KPOINTS",
        scf="EPS_SCF 1e-2",
        cell=cell,
        coordinates=rows_of(atoms),
    )
    folder = tmp_path / "my files"
    path = written(
        folder,
        run_type="CELL_OPT",
        level="SILENT",
        basis_file='"my basis"',
        dft=ROUGH,
        scf="EPS_SCF 1e-2\nSCF_GUESS RESTART",
        cell=cell + "MULTIPLE_UNIT_CELL 2 2 2",
        coordinates="SCALED\nSi 0 0 0\nSi 1/4 1/4 1/4",
    )
    program = Path(shutil.which("cp2k.ssmp"))
    data = Path(os.environ.get("CP2K_DATA_DIR", program.parents[1] / "share/cp2k/data"))
    shutil.copy(data / "GTH_BASIS_SETS", folder / "my basis")
    labels = job_of(path, atoms).labels
    assert labels["energy"] == pytest.approx(energy_in(log), abs=1e-6)
    force = np.array(re.findall(r"(?m)^ +2 +1 +Si +(\S+) +(\S+) +(\S+)$", log)[-1], dtype=float)
    assert labels["forces"][1] == pytest.approx(force * units.Hartree / units.Bohr, abs=1e-5)
    pressure = float(re.findall(r"1/3 Trace +(\S+)", log)[-1])
    assert -labels["stress"][:3].mean() / units.GPa == pytest.approx(pressure, abs=1e-4)


@pytest.mark.parametrize("solver", ["MT", "WAVELET"])
def test_a_cation_without_a_cell_is_centred_in_the_box(tmp_path, solver):
    box = open_box(solver)
    log = run_directly(tmp_path / "direct", **box | {"dft": box["dft"] + "CHARGE 1\nUKS"})
    cation = Atoms("H2", [(0, 0, 0), (0.8, 0, 0)], info={"charge": 1})
    labels = job_of(written(tmp_path, **box), cation).labels
    assert labels["energy"] == pytest.approx(energy_in(log), abs=1e-6)


@pytest.mark.parametrize(("solver", "periodic"), [("MT", "NONE"), ("ANALYTIC", "YZ")])
def test_a_molecule_across_the_edge_of_its_box_is_joined(tmp_path, solver, periodic):
    box = open_box(solver, periodic)
    log = run_directly(tmp_path / "direct", **box)
    split = Atoms("H2", [(5.6, 3, 3), (0.4, 3, 3)], cell=[6, 6, 6], pbc=True)
    result = job_of(written(tmp_path, **box), split)
    assert result.labels, result.cause
    assert result.labels["energy"] == pytest.approx(energy_in(log), abs=0.01)


def test_opposite_moments_and_u_reach_the_program(tmp_path):
    kind = (
        "&KIND {}\nELEMENT H\nBASIS_SET SZV-GTH\nPOTENTIAL GTH-PADE\nMAGNETIZATION {}\n"
        "&DFT_PLUS_U\nL 0\nU_MINUS_J [eV] 2\n&END DFT_PLUS_U\n&END KIND\n"
    )
    log = run_directly(
        tmp_path / "direct",
        dft="UKS",
        coordinates="Ha 1.8 3 3\nHb 4.2 3 3",
        kinds=kind.format("Ha", 1) + kind.format("Hb", -1),
    )
    pair = Atoms("H2", [(1.8, 3, 3), (4.2, 3, 3)], cell=[6, 6, 6], pbc=True, magmoms=[1, -1])
    result = job_of(written(tmp_path, kinds=kind.format("H", 0)), pair)
    assert result.labels["energy"] == pytest.approx(energy_in(log), abs=1e-6)
    assert result.info["hubbard_u"] == "H:2.0"


def test_a_stated_multiplicity_holds_despite_smearing(tmp_path):
    kinds = "&KIND H\nBASIS_SET DZV-GTH\nPOTENTIAL GTH-PADE\n&END KIND"
    log = run_directly(tmp_path / "direct", dft="UKS\nMULTIPLICITY 3", kinds=kinds)
    triplet = Atoms("H2", [(0, 0, 0), (0.8, 0, 0)], info={"multiplicity": 3})
    path = written(tmp_path, dft="UKS", scf="ADDED_MOS 2\n" + SMEARING, kinds=kinds)
    result = job_of(path, triplet)
    assert result.labels, result.cause
    assert result.labels["energy"] == pytest.approx(energy_in(log), abs=1e-3)


def test_xtb_takes_a_molecule_that_is_larger_than_the_box(tmp_path):
    atoms = molecule("CH3CH2OH")
    cell = "ABC 20 20 20\nPERIODIC NONE"
    log = run_directly(tmp_path / "direct", dft=XTB, cell=cell, coordinates=rows_of(atoms))
    result = job_of(written(tmp_path, dft=XTB, cell="ABC 4 4 4\nPERIODIC NONE"), atoms)
    assert result.labels["energy"] == pytest.approx(energy_in(log), abs=1e-6)


def test_dftb_takes_its_parameters_along(tmp_path):
    if "CP2K_DATA_DIR" not in os.environ:
        pytest.skip("CP2K_DATA_DIR is not set")
    dftb = (
        "&QS\nMETHOD DFTB\n&DFTB\n&PARAMETER\nPARAM_FILE_PATH {}\nPARAM_FILE_NAME scc_parameter\n"
        "&END PARAMETER\n&END DFTB\n&END QS"
    )
    water = molecule("H2O")
    cell = "ABC 6 6 6\nPERIODIC NONE"
    log = run_directly(
        tmp_path / "direct", dft=dftb.format("DFTB/scc"), cell=cell, coordinates=rows_of(water)
    )
    shutil.copytree(Path(os.environ["CP2K_DATA_DIR"], "DFTB/scc"), tmp_path / "tables")
    result = job_of(written(tmp_path, dft=dftb.format("tables"), cell=cell), water)
    assert result.labels["energy"] == pytest.approx(energy_in(log), abs=1e-6)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"scf": "MAX_SCF 1\nIGNORE_CONVERGENCE_FAILURE"}, "NOT converged. Raise MAX_SCF"),
        ({"scf": "EPS_SFC 1e-6"}, "found an unknown keyword EPS_SFC in section SCF"),
        ({"basis_file": "NO_SUCH_FILE"}, "NO_SUCH_FILE"),
    ],
)
def test_a_failure_quotes_the_abort_box(tmp_path, parts, cause):
    result = job_of(written(tmp_path, **parts), molecule("H2O"))
    assert result.labels is None
    assert cause in result.cause
    assert "*" not in result.cause


@pytest.mark.parametrize(("run_type", "level"), [("ENERGY", "MEDIUM"), ("GEO_OPT", "LOW")])
def test_a_finished_run_is_reproduced_and_other_settings_are_noticed(tmp_path, run_type, level):
    run_directly(tmp_path, run_type=run_type, level=level, cell="ABC [bohr] 10.1 10.1 10.1")
    path = tmp_path / "mine.inp"
    reproduce_finished_output(tmp_path, Labelling(input_oracle(path, command="cp2k.ssmp")))
    assert list((tmp_path / CHECK_FOLDER).glob("*/job.out"))
    path.write_text(path.read_text().replace("FUNCTIONAL PADE", "FUNCTIONAL PBE"))
    with pytest.raises(AseUqError, match="does not reproduce"):
        reproduce_finished_output(tmp_path, Labelling(input_oracle(path, command="cp2k.ssmp")))


def test_a_quiet_finished_run_is_skipped_with_a_warning(tmp_path):
    run_directly(tmp_path, run_type="ENERGY", level="LOW")
    labelling = Labelling(input_oracle(tmp_path / "mine.inp", command="cp2k.ssmp"))
    with pytest.warns(AseUqWarning, match="not repeated as a check"):
        reproduce_finished_output(tmp_path, labelling)
