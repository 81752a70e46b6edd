"""Scripts as users write them, through ``ase-uq lammps``. `.ci/lammps` installs LAMMPS."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT

from ase_uq import ActiveLearner, AseUqError, read_dataset
from ase_uq.cli import main
from ase_uq.lammps import attach

# Without LAMMPS, Python would take this folder of tests for the package.
lammps = pytest.importorskip("lammps.core", reason="LAMMPS is not installed")
pytestmark = pytest.mark.slow

BOX = """units metal
lattice fcc 3.63
region box block 0 3 0 3 0 3
create_box 1 box
create_atoms 1 box
mass 1 63.546
displace_atoms all random 0.05 0.05 0.05 7 units box
"""
PAIR = "pair_style ase_uq\npair_coeff * * m.uq Cu\n"
MD = "velocity all create 300 1\nfix md all nve\ntimestep 0.004\n"
HEAT = MD + "fix hot all langevin 30000 30000 0.1 1\n"
RESULT = '\nprint "nan $(step)" file result screen no\nprint "$(pe) $(step)" file result\n'


@pytest.fixture
def run(model_path, tmp_path, monkeypatch):
    """Runs a script, and gives the status, the last energy and the last step."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_path, "m.uq")

    def run(text, *options, ranks=1):
        Path("in.test").write_text(text + RESULT)
        Path("result").unlink(missing_ok=True)
        line = ["lammps", "in.test", *(options or ["--tolerance", "3"])]
        if ranks == 1:
            status = main(line)
        else:
            command = ["mpiexec", "-n", "2", sys.executable, "-m", "ase_uq", *line]
            status = subprocess.run(command, timeout=600, check=False).returncode
        found = Path("result").read_text().split() if Path("result").exists() else ["nan", "0"]
        return status, float(found[0]), int(found[1])

    return run


@pytest.fixture
def crystal(run):
    run(BOX + PAIR + "run 0\nwrite_data crystal.data")
    return read_dataset("crystal.data", elements=["Cu"], require_labels=False)[0]


def test_a_data_file_that_it_wrote_is_read_again(run, calc, crystal):
    energy = calc.get_potential_energy(crystal)
    assert run(f"units metal\nread_data crystal.data\n{PAIR}run 0") == (0, pytest.approx(energy), 0)


@pytest.mark.parametrize(
    "lines",
    [
        "include both.in",
        "pair_style ase_uq\nvariable f string coeff\ninclude $f.in # a remark",
        "variable m string m.uq\npair_style ase_uq\npair_coeff * * $m Cu",
        "variable k equal 1\npair_style ase_uq\npair_coeff * * m${k}.uq Cu",
        "pair_style ase_uq\npair_coeff * * &\n  m.uq &\n  Cu",
        "pair_style ase_uq\npair_coeff * * 'my model.uq' Cu",
        f"{PAIR}run 0\n{PAIR}",
        f"{PAIR}run 0\nclear\n{BOX}{PAIR}",
        f"pair_style lj/cut 3\npair_coeff * * 1 2\nrun 0\n{PAIR}",
        f"variable i loop 2\nlabel again\n{PAIR}run 0\nnext i\njump in.test again",
        'if "1 > 0" then "pair_style ase_uq" &\n "include coeff.in" else "quit"',
    ],
)
def test_the_pair_lines_stand_wherever_any_others_may(run, calc, crystal, lines):
    Path("both.in").write_text(PAIR)
    Path("coeff.in").write_text(PAIR.splitlines()[1])
    for name in ("m1.uq", "my model.uq"):
        shutil.copy("m.uq", name)
    assert run(f"{BOX}{lines}\nrun 0")[:2] == (0, pytest.approx(calc.get_potential_energy(crystal)))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("pair_style ase_uq\npair_coeff * * ${nothing} Cu", "nothing"),
        (f"{PAIR}group low id 1:36\nneigh_modify exclude group low low", "neigh_modify exclude"),
        ("pair_style ase_uq\npair_coeff 1 1 m.uq Cu", "both stars"),
        ("include missing.in", "missing.in"),
    ],
)
def test_what_cannot_work_is_named(run, capsys, lines, cause):
    assert run(f"{BOX}{lines}\nrun 0", "--no-guard")[0] == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_bonds_hide_no_pair(run, calc, crystal, capsys):
    room = "1 box bond/types 1 extra/bond/per/atom 2 extra/special/per/atom 4\ncreate_atoms"
    box = "atom_style bond\n" + BOX.replace("1 box\ncreate_atoms", room)
    text = f"{box}{PAIR}bond_style zero\nbond_coeff 1\ncreate_bonds single/bond 1 1 2\n"
    assert run(text + "run 0")[1] == pytest.approx(calc.get_potential_energy(crystal))
    assert run(text + "special_bonds amber\nrun 0")[0] == 1
    assert "special_bonds" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_atom_that_is_excluded_from_all_counts_as_deleted(run, ranks):
    start = f"{BOX}{PAIR}group one id 1\n"
    excluded = run(start + "neigh_modify exclude group one all\nrun 0", "--no-guard", ranks=ranks)
    assert excluded == pytest.approx(run(start + "delete_atoms group one\nrun 0", "--no-guard"))


@pytest.mark.parametrize("runs", ["run 2000\nrun 50\nrun 50", 'run 2000 every 100 "print x"'])
def test_a_stop_ends_all_runs_with_status_3(run, capsys, runs):
    status, _, step = run(BOX + PAIR + HEAT + runs)
    assert (status, step) == (3, ase.io.read("stopped.extxyz").info["step"])
    assert capsys.readouterr().err.count("stopped at step") == 1


def test_a_script_may_ask_to_go_on_and_a_bad_start_takes_no_step(run):
    push = "group one id 1\ndisplace_atoms one move {0} {0} 0 units box\n"
    text = f"{BOX}{PAIR}{MD}{push.format(0.9)}run 20\n"
    assert run(text)[::2] == (3, 0)
    assert run(f"{text}{push.format(-0.9)}timer timeout off\nrun 20")[::2] == (3, 20)


def test_the_charges_of_the_atoms_state_that_of_the_cell(run, calc):
    calc.calibration.states[:] = [{"total charge": -1.0, "multiplicity": 2.0}]
    calc.save("anion.uq")
    pair = PAIR.replace("m.uq", "anion.uq")
    assert run(f"{BOX}{pair}{MD}run 2")[::2] == (3, 0)
    charged = f"atom_style charge\n{BOX}set group all charge $(-1/atoms)\n"
    assert run(f"{charged}{pair}{MD}run 2", ranks=2)[::2] == (0, 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rank_may_gain_atoms_while_it_loses_pairs(run, calc, ranks):
    thinner = "change_box all x scale 1.8 y scale 1.8 z scale 1.8 remap\n"
    more = "create_atoms 1 random 100 7 NULL overlap 2.3 maxtry 1000 units box\n"
    text = f"{BOX}{PAIR}{MD}run 5\n{thinner}{more}run 5\nwrite_data last.data"
    status, energy, step = run(text, "--no-guard", ranks=ranks)
    last = read_dataset("last.data", elements=["Cu"], require_labels=False)[0]
    assert (status, step, len(last)) == (0, 10, 208)
    assert energy == pytest.approx(calc.get_potential_energy(last))


def test_trial_moves_stop_nothing(run):
    assert run(f"{BOX}{PAIR}{MD}fix g all gcmc 5 1 5 1 7 300 0 1.5\nrun 30")[::2] == (0, 30)
    assert not Path("stopped.extxyz").exists()


def test_a_shrink_wrapped_face_is_no_barostat(run):
    slab = BOX.replace("0 3\ncreate_box", "-2 5\nregion s block 0 3 0 3 0 2.9\ncreate_box")
    slab = slab.replace("create_atoms 1 box", "create_atoms 1 region s")
    text = f"{slab}{PAIR}{MD}neigh_modify every 10 delay 0 check no\nrun 40"
    assert run(f"boundary p p s\n{text}", "--tolerance", "50")[::2] == (0, 40)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_barostat_is_held_to_the_strain_tolerance(run, capfd, ranks):
    text = (
        f"{BOX}{PAIR}velocity all create 300 1\nfix md all npt temp 300 300 0.1 iso 0 0 1\nrun 30"
    )
    flags = ["--tolerance", "3", "--strain-tolerance"]
    assert run(text, *flags, "0.03", ranks=ranks)[::2] == (0, 30)
    assert run(text, *flags, "0.00001", ranks=ranks)[::2] == (3, 10)
    assert "over the tolerance of 0.001%" in capfd.readouterr().err


def test_an_old_lammps_is_refused(calc, monkeypatch):
    lmp = lammps.lammps(cmdargs=["-screen", "none", "-log", "none"])
    monkeypatch.setattr(lmp, "version", lambda: 20240207)
    with pytest.raises(AseUqError, match="29 Aug 2024"):
        attach(lmp, calc, ["Cu"])
    lmp.close()


def test_a_run_on_two_ranks_mends_itself(run):
    dump = "dump out all custom 20 md.dump id element x y z fx fy fz\ndump_modify out element Cu\n"
    heat = "velocity all create 6000 1\nfix md all nvt temp 3000 3000 0.1\ntimestep 0.004\nrun 100"
    options = [
        "--tolerance",
        "1",
        "--oracle",
        "emt",
        "--max-atoms",
        "40",
        "--max-labels",
        "60",
        "--max-steps",
        "150",
    ]
    text = BOX.replace("0 3 0 3 0 3", "0 4 0 4 0 3").replace("3.63", "3.75") + PAIR + dump + heat
    assert run(text, *options[:2], "--max-atoms", "40")[0] == 3
    assert 20 < len(ase.io.read("stopped-to-label/cell-1.extxyz")) <= 40
    assert run(text, *options, ranks=2)[::2] == (0, 100)
    for atoms in ase.io.read("md.dump", ":", "lammps-dump-text"):
        assert np.linalg.norm(atoms.get_forces() - EMT().get_forces(atoms), axis=1).max() < 1
    found = json.loads(Path("in.test-labels/summary.json").read_text())
    assert found["retrainings"]
    assert not found["promise"]
    assert max(map(len, ActiveLearner(directory="in.test-labels").labelled)) <= 40
