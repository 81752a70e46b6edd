"""The model in the real LAMMPS, on one rank and on two. `.ci/lammps` installs it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from helpers import FIXTURES, SUPPORT
from ions import ion_pairs, waters

from ase_uq import AseUqError, GMPPotential, Guard, UncertainCalculator, read_dataset
from ase_uq.lammps import attach

# Without LAMMPS, Python would take this folder of tests for the package.
lammps = pytest.importorskip("lammps.core", reason="LAMMPS is not installed")
pytestmark = pytest.mark.slow


@pytest.fixture
def run(model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_path, "model.uq")

    def run(ranks, atoms, *arguments):
        ase.io.write("start.data", atoms, "lammps-data", specorder=["Cu", "Ag"], masses=True)
        command = [*["mpiexec", "-n", "2"] * (ranks - 1), sys.executable, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert not done.returncode, done.stderr
        return done

    return run


def case(run, name, ranks, atoms, precision="float64"):
    script = SUPPORT / "lammps_runs.py"
    return json.loads(run(ranks, atoms, script, name, precision).stdout)


def alloy():
    atoms = bulk("Cu", a=3.65, cubic=True).repeat((4, 2, 1))
    atoms.symbols[[1, 9, 20]] = "Ag"
    atoms.set_cell(
        atoms.cell + np.array([[0, 0, 0], [0.2, 0, 0], [0.1, -0.1, 0]]), scale_atoms=True
    )
    atoms.rattle(0.04, seed=0)
    atoms.wrap()
    return atoms


def awkward():
    """A close contact across the boundary, a lone atom, and half of the cell empty."""
    atoms = alloy()[:12]
    atoms.cell[0, 0] = 60
    atoms.positions[0] = atoms.positions[3] - (1.2, 0, 0)
    atoms.positions[-1] = (22, 1, 1)
    atoms.positions += (8, 0, 0.1 - atoms.positions[3, 2])
    atoms.positions[0, 2] -= 0.4
    atoms.positions[-1, 0] = 24
    return atoms


@pytest.fixture(scope="module")
def with_messages_and_charges(alloy_sets):
    """The charges are made up, and do not balance, so that each part of the sum counts."""
    training = alloy_sets[0][:60]
    potential = GMPPotential(message_layers=1, charges={"Cu": -0.1, "Ag": 0.7})
    calc = UncertainCalculator(potential.fit(training, max_steps=100))
    return calc.calibrate(alloy_sets[1][:40], training)


@pytest.mark.parametrize("build", [alloy, awkward])
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_gives_what_ase_gives(run, calc, build, ranks):
    assert_as_in_ase(run, calc, build(), ranks)


@pytest.mark.parametrize(("ranks", "build"), [(1, alloy), (2, alloy), (2, awkward)])
def test_messages_and_fixed_charges_are_as_in_ase(run, with_messages_and_charges, build, ranks):
    with_messages_and_charges.save("model.uq")
    assert_as_in_ase(run, with_messages_and_charges, build(), ranks)


def test_messages_and_fixed_charges_conserve_energy(run, with_messages_and_charges):
    with_messages_and_charges.save("model.uq")
    assert abs(np.diff(case(run, "conservation", 2, alloy()))) < 32 * 2e-4


@pytest.mark.parametrize(
    ("frames", "cause"),
    [(waters(3, 0), "several charges or spins"), (ion_pairs(range(3, 12)), "learned charges")],
)
def test_states_and_learned_charges_are_refused(frames, cause):
    calc = UncertainCalculator(GMPPotential().fit(frames, max_steps=1))
    with pytest.raises(AseUqError, match=cause):
        attach(None, calc, list(frames[0].symbols.species()))


def assert_as_in_ase(run, calc, atoms, ranks):
    found = case(run, "single", ranks, atoms)
    own = next(calc.predict([atoms]))
    assert (found["energy"], found["uncertainty"]) == pytest.approx((own.energy, own.uncertainty))
    stress = -np.array(found["pressure"])[[0, 1, 2, 5, 4, 3]] * units.bar
    np.testing.assert_allclose(stress, own.stress, rtol=1e-5, atol=1e-9)
    columns = np.loadtxt("out.dump", skiprows=9)[:, 1:]
    expected = np.c_[own.energies, own.force_uncertainty, own.novelty, own.forces]
    np.testing.assert_allclose(columns, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("ranks", "build"), [(1, alloy), (2, awkward)])
def test_the_pressure_has_the_models_pulay_stress(run, ranks, build):
    shutil.copy(FIXTURES / "models-4" / "pulay.uq", "model.uq")
    calc = UncertainCalculator.load("model.uq")
    assert calc.potential.pulay.stress > units.GPa
    found = case(run, "single", ranks, atoms := build())
    assert found["energy"] == pytest.approx(calc.get_potential_energy(atoms))
    stress = -np.array(found["pressure"])[[0, 1, 2, 5, 4, 3]] * units.bar
    np.testing.assert_allclose(stress, calc.get_stress(atoms), rtol=1e-5, atol=1e-9)


def test_single_precision_keeps_forces_bars_and_conservation(run, calc):
    case(run, "single", 2, atoms := alloy(), "float32")
    own = next(calc.predict([atoms]))
    columns = np.loadtxt("out.dump", skiprows=9)[:, 2:]
    expected = np.c_[own.force_uncertainty, own.novelty, own.forces]
    assert 1e-8 < abs(columns - expected).max() < 1e-4
    assert abs(np.diff(case(run, "dynamics", 2, atoms, "float32")["energies"])) < 32 * 2e-4


def test_energy_is_conserved_and_all_ranks_stop_together(run, calc):
    one, two = (case(run, "dynamics", ranks, alloy()) for ranks in (1, 2))
    assert two["calm"]
    assert abs(np.diff(two["energies"])) < 32 * 2e-4
    assert 200 < two["steps"][0] == two["steps"][1] == one["steps"][1] < 2200
    assert "over the tolerance of 1.5" in two["reason"]
    for name, trusted in (("stopped", False), ("last-trusted", True)):
        atoms = read_dataset(f"{name}.extxyz", require_labels=False)[0]
        atoms.calc = calc
        assert (Guard(tolerance=1.5).objection(atoms) is None) == atoms.info["trusted"] == trusted
    assert atoms.info["step"] == two["steps"][0] - 5
    for name in ("stopped", "last-trusted"):  # each of the two runs has kept its own
        assert len(read_dataset([f"{name}.extxyz", f"{name}-2.extxyz"], require_labels=False)) == 2


def test_each_point_of_a_scan_is_judged(run):
    assert np.diff(case(run, "scan", 2, alloy())) == pytest.approx(0.1)


def test_a_plain_script_runs_without_torch(run):
    Path("in.md").write_bytes(
        b"units metal\r\nread_data start.data\r\npair_style ase_uq\r\n"
        b"pair_coeff * * ${model} Cu Ag  # types\r\nfix md all nve\r\nrun 20\r\n"
    )
    line = ["lammps", "in.md", "--var", "model", "model.uq"]
    script = "import sys; sys.modules['torch'] = None; from ase_uq.cli import main\n"
    script += f"sys.exit(main({line}))"
    assert "for 20 steps with 32 atoms" in run(2, alloy(), "-c", script).stdout


@pytest.mark.parametrize(
    ("commands", "elements", "kind", "cause"),
    [
        ("units real", ["Cu"], "gmp", "units metal"),
        ("units metal", ["Au"], "gmp", "not trained on Au"),
        ("units metal", ["Cu", "Ag"], "gmp", "1 atom types"),
        ("units metal\nnewton off", ["Cu"], "gmp", "newton on"),
        ("units metal", ["Cu"], "ensemble", "only a GMPPotential"),
    ],
)
def test_what_cannot_run_is_named(calc, commands, elements, kind, cause):
    if kind == "ensemble":
        calc = UncertainCalculator.load(FIXTURES / "models-1/ensemble.uq")
    lmp = lammps.lammps(cmdargs=["-screen", "none", "-log", "none"])
    lmp.commands_string(f"{commands}\nregion all block 0 9 0 9 0 9\ncreate_box 1 all")
    with pytest.raises(AseUqError, match=cause):
        attach(lmp, calc, elements)
    lmp.close()
