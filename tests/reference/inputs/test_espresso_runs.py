"""A user's input as the oracle, with the real pw.x. `.ci/codes` installs it."""

import json
import shutil
import subprocess
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from espresso import HYDROGEN, SILICON, write_silicon_input
from helpers import SEED

from ase_uq import ActiveLearner, AseUqError, UncertainCalculator, input_oracle
from ase_uq.cli import main
from ase_uq.workflows.building.choices import BuildChoices

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("pw.x"), reason="Quantum ESPRESSO is not here"),
]
COARSE = {"4 4 4": "2 2 2"}
SINGLE_POINT = {"'vc-relax'": "'scf', tprnfor=.true., tstress=.true.", "0.00  0 0 0": "0.00"}


@pytest.fixture(scope="module")
def pseudopotentials(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pseudo")
    for recipe in (SILICON, HYDROGEN):
        subprocess.run(
            "ld1.x", input=recipe, text=True, cwd=folder, check=True, capture_output=True
        )
    return list(folder.glob("*.upf"))


@pytest.fixture
def folder(pseudopotentials, tmp_path, monkeypatch):
    folder = tmp_path / "Anna's $project (new)"
    folder.mkdir()
    for path in pseudopotentials:
        shutil.copy(path, folder)
    monkeypatch.chdir(folder)
    return folder


def run_directly(path):
    """Run pw.x on an input as a user would, and return the output."""
    output = path.with_suffix(".pwo")
    with output.open("w") as stream:
        subprocess.run(["pw.x", "-in", path.name], cwd=path.parent, stdout=stream)
    return output


def test_a_job_gives_what_the_users_own_run_gives(folder):
    direct = ase.io.read(run_directly(write_silicon_input(folder, SINGLE_POINT, "direct.in")))
    atoms = direct.copy()
    atoms.calc = input_oracle(write_silicon_input(folder))()
    energy = atoms.get_potential_energy(force_consistent=True)
    assert energy == pytest.approx(direct.get_potential_energy(), abs=1e-4)
    assert abs(direct.get_forces()).max() > 0.3
    assert atoms.get_forces() == pytest.approx(direct.get_forces(), abs=2e-3)
    assert atoms.get_stress() == pytest.approx(direct.get_stress(), abs=2e-5)


def test_every_lattice_is_read_as_pw_x_reads_it(folder):
    lattices = [1, 2, 3, -3, 4, 5, -5, 6, 7, 8, 9, -9, 91, 10, 11, 12, -12, 13, -13, 14]
    spellings = [
        "celldm(1)=9, celldm(2)=1.1, celldm(3)=1.3, celldm(4)=0.2, celldm(5)=0.1, celldm(6)=0.3,",
        "A=5, B=5.5, C=6.5, cosAB=0.2, cosAC=0.1, cosBC=0.3,",
    ]
    cells = [f"ibrav={ibrav}, {spellings[0]}" for ibrav in lattices]
    cells += [f"ibrav={ibrav}, {spellings[1]}" for ibrav in (4, 5, 12, -12, 14)]
    for cell in cells:
        changes = {"ibrav=  2, celldm(1) =10.20,": cell, "nstep = 3": "nstep = 0", "8.0d0": "4"}
        path = write_silicon_input(folder, changes | SINGLE_POINT | COARSE)
        Path("pwscf.EXIT").touch()  # pw.x then stops once it has printed the cell
        lines = run_directly(path).read_text().splitlines()
        scale = float(next(line for line in lines if "(alat)" in line).split()[-2]) * 0.52917721
        rows = [line.split("(")[2].split()[:3] for line in lines if line.lstrip().startswith("a(")]
        expected = scale * np.array(rows[:3], dtype=float)
        assert input_oracle(path).input.atoms.cell.array == pytest.approx(expected, abs=1e-4), cell


def test_a_finished_relaxation_is_reproduced_once_and_a_stale_one_stops_the_run(folder):
    pool = [bulk("Si", a=a) for a in (5.3, 5.4)]
    run_directly(write_silicon_input(folder, COARSE))
    for rounds in (1, 2):
        learner = ActiveLearner(oracle="si.pwi", directory="run", fit_options={"max_steps": 2})
        learner.learn_from_pool(pool, rounds, batch_size=1)
    assert len(learner.labelled) == 2
    assert len(list(Path("run/input-check").iterdir())) == 1

    write_silicon_input(folder, COARSE | {"8.0d0": "9.0"})
    with pytest.raises(AseUqError, match=r"does not reproduce .*si\.pwo.* eV in the energy"):
        ActiveLearner(oracle="si.pwi", directory="other").learn_from_pool(pool, 1, 2)
    assert not Path("other/jobs").exists()


def test_an_unconverged_job_fails_with_the_codes_words(folder):
    changes = {"conv_thr": "electron_maxstep = 1, scf_must_converge = .false., conv_thr"}
    with pytest.raises(AseUqError, match=r"000001\.failed: convergence NOT achieved"):
        ActiveLearner(oracle=write_silicon_input(folder, changes | COARSE)).relax(bulk("Si"))


def test_the_label_of_an_ion_states_the_inputs_charge(folder):
    Path("ion.in").write_text(
        "&control\n pseudo_dir='.'\n/\n&system\n ibrav=1, A=6, nat=2, ntyp=1, ecutwfc=12\n"
        " tot_charge=1, nspin=2, tot_magnetization=1\n/\n&electrons\n/\nATOMIC_SPECIES\n"
        "H 1.0 H.upf\nATOMIC_POSITIONS angstrom\nH 0 0 0\nH 0 0 1.1\nK_POINTS gamma\n"
    )
    direct = ase.io.read(run_directly(folder / "ion.in"))
    learner = ActiveLearner(oracle="ion.in", fit_options={"max_steps": 2})
    learner.learn_from_pool([Atoms("H2", [(0, 0, 0), (1.1, 0, 0)])], 1, 1)
    (label,) = learner.labelled
    assert label.info["charge"] == 1
    assert label.get_potential_energy() == pytest.approx(direct.get_potential_energy(), abs=0.02)


@pytest.mark.filterwarnings("ignore::ase_uq.errors.PulayWarning")
def test_a_cell_relaxes_on_one_mesh_to_zero_printed_stress(folder):
    oracle = input_oracle(write_silicon_input(folder, COARSE))
    start = bulk("Si", a=4.95)
    learner = ActiveLearner(oracle=oracle)
    found = learner.relax(start, cell=True, fmax=0.02)
    assert found.converged
    # The shifted mesh 3 3 3 lacks the symmetry of fcc, so its stress would jump under a strain.
    assert found.atoms.cell.angles() == pytest.approx([60, 60, 60], abs=0.3)
    inputs = list(learner.directory.glob("jobs/*/job.pwi"))
    assert {path.read_text().splitlines()[-1].strip() for path in inputs} == {"6 6 6 0 0 0"}
    assert oracle.input.meshed(found.atoms).mesh == (2, 2, 2)
    calculator = oracle()
    calculator.set(kpts=(3, 3, 3), centred=True)
    assert abs(calculator.get_stress(found.atoms)).max() < 0.002


def test_a_tiny_potential_is_built_from_jobs_that_are_partly_submitted_by_hand(
    folder, capsys, monkeypatch
):
    short = BuildChoices(branch_steps=200, held_out_steps=200, large_atoms=64, large_steps=500)
    monkeypatch.setattr(BuildChoices, "from_stored", lambda stored: short)
    write_silicon_input(folder, COARSE | {"1.0d-8": "1.0d-6"})
    bulk("Si", a=5.4).write("si.cif")
    line = (
        "build si.cif --oracle si.pwi --temperature 600 --max-atoms 8 --max-labels 24 --json "
        f"--max-steps 60 --tolerance 3 --no-sevennet --seed {SEED} -o si.uq"
    )
    assert main(f"{line} --propose".split()) == 0
    waiting = json.loads(capsys.readouterr().out)["waiting"]
    for job in waiting:
        run_directly(Path(job, "job.pwi"))
    assert main([*line.split(), "--add-labels", str(Path(waiting[0]).parent)]) == 0
    assert not set(json.loads(capsys.readouterr().out)["waiting"]) & set(waiting)

    assert main(line.split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["labels"] <= 24
    assert report["mesh_noise"]["force"] > 0
    assert "k-mesh noise" in Path("si.html").read_text()
    atoms = bulk("Si", a=5.4, cubic=True)
    atoms.rattle(0.1, seed=SEED)
    forces = input_oracle("si.pwi")().get_forces(atoms)
    errors = UncertainCalculator.load("si.uq").get_forces(atoms) - forces
    assert np.linalg.norm(errors) < 0.4 * np.linalg.norm(forces)
