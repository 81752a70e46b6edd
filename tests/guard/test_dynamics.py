"""The dynamics of the commands: what they sample and leave alone, and what a resume keeps."""

import json
import shutil
import sqlite3
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.calculator import Calculator
from ase.constraints import FixAtoms, FixBondLengths
from helpers import FIXTURES, SEED

from ase_uq import ActiveLearner, InputError, read_dataset
from ase_uq.cli import main
from ase_uq.dynamics import Thermostat, langevin
from ase_uq.errors import RunFolderError


class Pushed(Calculator):
    """Free atoms, with the same force on each."""

    implemented_properties = ("energy", "forces", "stress")

    def __init__(self, force=0.0):
        super().__init__()
        self.force = force

    def get_property(self, name, atoms=None, allow_calculation=True):
        forces = np.full((len(atoms), 3), self.force)
        return {"forces": forces, "stress": np.zeros(6)}.get(name, 0.0)


def gas():
    atoms = bulk("Ar", a=6.0, cubic=True).repeat(2)
    atoms.calc = Pushed()
    return atoms


def made(thermostat, atoms):
    return thermostat(atoms, np.random.default_rng(SEED))


@pytest.mark.parametrize("pressure", [None, 0.02])
def test_the_default_deflects_no_atom_and_langevin_does(pressure):
    def memory(make):
        dynamics = make(atoms := gas())
        before = atoms.get_momenta().ravel()
        dynamics.run(300)
        return np.corrcoef(before, atoms.get_momenta().ravel())[0, 1]

    assert memory(Thermostat(300, pressure=pressure)) == pytest.approx(1)
    assert memory(Thermostat(300, pressure=pressure, kind="langevin")) < 0.5
    assert memory(lambda atoms: langevin(atoms, 300, pressure=pressure)) < 0.5


def test_the_kinetic_energy_is_canonical():
    dynamics = made(Thermostat(300, friction=1.0), atoms := gas())
    kinetic = np.array([atoms.get_kinetic_energy() for _ in dynamics.irun(3000)]) / units.kB / 300
    assert kinetic.mean() == pytest.approx((3 * 32 - 3) / 2, rel=0.015)
    assert kinetic.var() == pytest.approx((3 * 32 - 3) / 2, rel=0.15)


@pytest.mark.parametrize("boxed", [False, True])
def test_each_motion_of_a_small_molecule_gets_its_share(boxed):
    """With no forces, nothing but the thermostat can spread the energy of one motion."""
    atoms = molecule("H2O", vacuum=5, pbc=boxed)
    atoms.calc = Pushed()
    atoms.set_momenta([[0, 0, 0], [0.3, 0, 0], [-0.3, 0, 0]])
    dynamics = made(Thermostat(300, friction=1.0), atoms)
    squares = np.mean([atoms.get_momenta() ** 2 for _ in dynamics.irun(3000)], axis=0)
    masses = atoms.get_masses()[:, None]
    np.testing.assert_allclose(
        squares / (masses * (1 - masses / masses.sum())), units.kB * 300, 0.2
    )


@pytest.mark.parametrize("kind", [None, "nve"])
@pytest.mark.parametrize("build", [gas, lambda: molecule("CH4")])
@pytest.mark.parametrize("constraints", [[], [FixBondLengths([(0, 1)])]])
def test_the_centre_of_mass_rests(kind, build, constraints):
    atoms = build()
    atoms.calc, centre = Pushed(0.01), atoms.get_center_of_mass()
    atoms.set_velocities(np.full((len(atoms), 3), 0.02))
    atoms.constraints = [own.copy() for own in constraints]
    made(Thermostat(300, kind=kind), atoms).run(30)
    np.testing.assert_allclose(atoms.get_center_of_mass(), centre, atol=1e-9)
    assert atoms.get_temperature() > 10


def test_fixed_atoms_stay_and_a_lone_atom_moves():
    atoms = gas()
    atoms.set_constraint(FixAtoms(range(31)))
    made(Thermostat(300), atoms).run(20)
    assert (atoms.positions != gas().positions).any(axis=1).tolist() == [False] * 31 + [True]
    made(Thermostat(300), lone := Atoms("Ar", calculator=Pushed())).run(20)
    assert 0 < lone.get_temperature() < np.inf


def test_nve_keeps_the_energy(copper):
    energies = [
        copper.get_total_energy() for _ in made(Thermostat(300, kind="nve"), copper).irun(99)
    ]
    assert np.ptp(energies) < 2e-3


@pytest.mark.parametrize(
    "options",
    [{"kind": "berendsen"}, {"friction": 0}, {"kind": "nve", "pressure": 0}],
)
def test_dynamics_that_make_no_sense_are_refused(options):
    with pytest.raises(InputError):
        Thermostat(300, **options)


@pytest.fixture
def md(model_path, copper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copper.copy().write("start.xyz")
    return lambda line: main(f"md {model_path} start.xyz {line}".split())


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db"])
@pytest.mark.parametrize(
    ("flags", "stated"),
    [
        ("", {"thermostat": "bussi", "thermostat_K": 300, "guard_tolerance": 1}),
        ("--thermostat nve --max-novelty 99", {"thermostat": "nve", "guard_max_novelty": 99}),
        (
            "--thermostat langevin --temperature 200 --final-temperature 250 --friction 0.02 "
            "--timestep 1 --pressure 0 --tolerance 0.9 --max-uncertainty 9 --seed 7 --alpha 0.2 "
            "--max-force-uncertainty 8 --force-coverage structure",
            {"thermostat": "langevin", "ramp_steps": 4, "guard_tolerance": 0.9},
        ),
    ],
)
def test_a_resume_keeps_every_setting(md, suffix, flags, stated):
    from ase_uq.cli.md import SETTINGS

    assert md(f"-o md.{suffix} --steps 4 --interval 2 {flags}") == 0
    assert md(f"-o md.{suffix} --steps 8 --resume") == 0
    assert md(f"-o md.{suffix} --steps 10 --resume {flags}") == 0
    frames = read_dataset(f"md.{suffix}")
    assert [atoms.info["step"] for atoms in frames] == [0, 2, 4, 6, 8, 10]
    first, last = ({key: a.info.get(key) for key in SETTINGS} for a in (frames[0], frames[-1]))
    assert last == first
    assert last.items() >= stated.items()


def test_a_resumed_guard_stops_at_its_own_tolerance_and_takes_no_other(md, capsys):
    assert md("--final-temperature 20000 --ramp-steps 600 --steps 3 --tolerance 0.3") == 0
    for flags in ("--tolerance 1", "--max-novelty 9", "--thermostat nve", "--interval 3"):
        assert md(f"--resume {flags}") == 1
        assert flags.split()[0] in capsys.readouterr().err
    assert md("--resume --steps 600") == 0
    assert "over the tolerance of 0.3 eV/Å" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["extxyz", "traj"])
def test_a_run_killed_after_its_first_frame_does_not_repeat_it(md, suffix):
    assert md(f"-o md.{suffix} --steps 1 --interval 1") == 0
    ase.io.read(f"md.{suffix}", 0).write(f"md.{suffix}")
    assert md(f"-o md.{suffix} --steps 2 --resume") == 0
    assert [atoms.info["step"] for atoms in read_dataset(f"md.{suffix}")] == [0, 1, 2]


def test_an_older_trajectory_goes_on_with_langevin(md, copper):
    copper.info = {"step": 4, "timestep_fs": 1.0, "thermostat_K": 200.0, "friction_per_fs": 0.02}
    copper.copy().write("md.extxyz")
    assert md("--resume --steps 6 --thermostat bussi") == 1
    assert md("--resume --steps 6") == 0
    expected = copper.info | {"step": 6, "thermostat": "langevin"}
    assert ase.io.read("md.extxyz").info.items() >= expected.items()


def test_an_older_folder_goes_on_with_langevin(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-md-2", tmp_path / "run")
    learner = ActiveLearner(directory=folder, oracle="emt")
    start = ase.io.read(FIXTURES / "models-2/structures.traj", 0)
    options = {"steps": 60, "max_labels": 5, "audit_rate": 0.02}
    with pytest.raises(RunFolderError, match=r"thermostat \(langevin, not bussi\)"):
        learner.learn_from_md(Thermostat(2500, 5, kind="bussi"), start, **options)
    assert learner.learn_from_md(Thermostat(2500, 5), start, **options).labels == 5
    stored = json.loads((folder / "run.json").read_text())["settings"]["md"]
    assert (stored["thermostat"], stored["dynamics"]) == ("langevin", "Langevin")


def test_walkers_without_a_thermostat_part_ways(learner, copper):
    thermostat = Thermostat(100, kind="nve")
    summary = learner(oracle="emt").learn_from_md(thermostat, [copper] * 2, steps=9, max_labels=2)
    assert abs(summary.walkers[0].positions - summary.walkers[1].positions).max() > 1e-3


def test_the_lock_is_closed_before_it_is_deleted(md, monkeypatch):
    connections, connect, unlink = [], sqlite3.connect, Path.unlink

    def recording(*arguments, **options):
        connections.append(connect(*arguments, **options))
        return connections[-1]

    def as_on_windows(path, missing_ok=False):
        if path.suffix == ".lock":
            with pytest.raises(sqlite3.ProgrammingError, match="closed"):
                connections[0].execute("SELECT 1")
        unlink(path, missing_ok)

    monkeypatch.setattr(sqlite3, "connect", recording)
    monkeypatch.setattr(Path, "unlink", as_on_windows)
    assert md("--steps 1") == 0
    assert not Path(".md.extxyz.lock").exists()
