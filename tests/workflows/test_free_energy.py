"""`free_energy_profile`, on potentials whose profile is known exactly."""

import json
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms, FixBondLength
from helpers import SEED

from ase_uq import (
    InputError,
    Potential,
    Prediction,
    UncertainCalculator,
    free_energy_profile,
)
from ase_uq.cli import main
from ase_uq.workflows.numbers import stages

KT = units.kB * 300


@pytest.fixture(autouse=True)
def in_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class OfArm(Potential):
    """A function of the vector from the first atom to the second, with numerical forces."""

    fingerprint = "arm"
    geometry_only = True
    calls = 0

    def __init__(self, function):
        self.function = function

    def predict(self, atoms):
        OfArm.calls += 1
        arm = atoms.positions[1] - atoms.positions[0]
        energies = self.function(*(arm + 1e-6 * np.eye(4, 3)).T)
        slope = (energies[:3] - energies[3]) / 1e-6
        return Prediction(energies[3], np.tile(arm, (2, 1)), np.array([slope, -slope]))


def calibrated(function, start, monkeypatch):
    """A calculator with this exact energy, which the guard trusts everywhere."""
    monkeypatch.setattr(stages.Guard, "objection", lambda self, atoms: None)
    potential = OfArm(function)
    rng = np.random.default_rng(SEED)
    frames = [start.copy() for _ in range(30)]
    for atoms in frames:
        del atoms.constraints
        atoms.rattle(0.1, rng=rng)
        exact = potential.predict(atoms)
        forces = exact.forces + rng.normal(0, 1e-3, (2, 3))
        energy = exact.energy + rng.normal(0, 1e-3)
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)
    return UncertainCalculator(potential, scale="constant").calibrate(frames)


def double_well(distance):
    """Wells at 1.5 and 2.1 Å, with a barrier of 0.4 eV that is too sharp for the usual window."""
    return 0.4 * ((distance - 1.8) ** 2 / 0.09 - 1) ** 2


def of_distance(x, y, z):
    return double_well(np.sqrt(x * x + y * y + z * z))


PAIR = Atoms("C2", [(0, 0, 0), (1.5, 0, 0)])


def test_a_double_well_is_found_and_its_run_goes_on(monkeypatch):
    calc = calibrated(of_distance, PAIR, monkeypatch)
    grid = np.linspace(1.45, 2.15, 15)
    found = free_energy_profile(calc, PAIR, (0, 1), grid, steps=3000, seed=SEED)
    exact = double_well(grid) - 2 * KT * np.log(grid)
    assert np.isfinite(found.profile.value).all(), found
    error = found.profile.sampling_error.max()
    assert abs(found.profile.value - (exact - exact.min())).max() < 2.5 * error < 0.08
    barrier = found.difference(1.8, 1.5)
    assert abs(barrier.value - (0.4 - 2 * KT * np.log(1.2))) < 2.5 * barrier.sampling_error
    assert barrier.sampling_error < barrier.uncertainty < 0.1
    assert barrier.alpha is None
    assert "maximum at 1.8 Å" in str(found)
    with pytest.raises(InputError, match="outside the grid"):
        found.difference(2.5, 1.5)
    found.save("out")
    table = np.loadtxt("out/profile.csv", delimiter=",", skiprows=1)
    assert table[:, 1] == pytest.approx(found.profile.value, abs=1e-9)

    cost = OfArm.calls
    max(Path().glob("*/trajectories/*/down-1500.npz")).unlink()
    again = free_energy_profile(calc, PAIR, (0, 1), grid, steps=3000, seed=SEED)
    assert again.profile.value == pytest.approx(found.profile.value, abs=1e-9)
    assert OfArm.calls - cost < 600 * len(found._found.samples.centres)


def test_a_coordinate_that_misses_the_slow_motion_gives_no_number(monkeypatch):
    """Two valleys lie side by side along x, and the wall between them is in y."""

    def valleys(x, y, z):
        return 0.5 * (y**2 / 0.25 - 1) ** 2 + 2 * z**2 - 1.2 * (x - 2) * y

    start = Atoms("C2", [(0, 0, 0), (1.9, -0.5, 0)], constraint=FixAtoms([0]))
    calc = calibrated(valleys, start, monkeypatch)
    grid = np.linspace(1.5, 3.8, 9)

    def along_x(atoms):
        return atoms.positions[1, 0]

    found = free_energy_profile(calc, start, along_x, grid, steps=2000, seed=SEED)
    assert np.isnan(found.profile.value).all()
    assert "follows the reaction more closely" in str(found)


def test_a_function_that_jumps_is_refused(monkeypatch):
    calc = calibrated(of_distance, PAIR, monkeypatch)

    def azimuth(atoms):
        x, y, _ = atoms.positions[1] - atoms.positions[0]
        return np.degrees(np.arctan2(y, x)) % 360

    with pytest.raises(InputError, match="jumps from"):
        free_energy_profile(calc, PAIR, azimuth, [0, 90], seed=SEED)


def test_the_guard_stops_windows_that_the_model_does_not_know(model_path, capsys):
    Atoms("Cu2", [(0, 0, 0), (2.2, 0, 0)]).write("pair.xyz")
    line = f"free-energy {model_path} pair.xyz --coordinate 0 1 --grid 2 2.4 --json"
    assert main(line.split()) == 0
    found = json.loads(capsys.readouterr().out)["profile"]
    assert set(found["value"]) == {None}
    assert "An oracle" in found["basis"]


def test_the_bar_of_a_model_covers_the_profile_of_its_reference(calc, monkeypatch):
    """One atom is pushed along x in a frozen crystal, so EMT's profile is a sum over y and z."""
    atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
    atoms.set_constraint(FixAtoms(range(1, 8)))
    grid = np.array([0.0, 0.1, 0.2])
    found = free_energy_profile(
        calc, atoms, lambda atoms: atoms.positions[0, 0], grid, steps=2000, seed=SEED
    )
    sums = []
    for x in grid[[0, 2]]:
        energies = []
        for y, z in np.mgrid[0.025:0.25:0.05, 0.025:0.25:0.05].reshape(2, -1).T:
            atoms.positions[0] = x, y, z
            energies.append(EMT().get_potential_energy(atoms))
        sums.append(np.exp(-np.array(energies) / KT).sum())
    rise = found.difference(0.2, 0)
    assert abs(rise.value - KT * np.log(sums[0] / sums[1])) < 2 * rise.uncertainty < 0.1
    assert rise.model_error > 1e-4


@pytest.mark.slow
def test_an_oracle_gives_the_profile_of_an_element_that_the_model_does_not_know(calc):
    pair = Atoms("Pt2", [(0, 0, 0), (2.3, 0, 0)])
    grid = np.linspace(2.1, 2.6, 6)
    settings = {"oracle": "emt", "max_labels": 70, "seed": SEED}
    found = free_energy_profile(calc, pair, (0, 1), grid, steps=3000, **settings)
    energies = [EMT().get_potential_energy(Atoms("Pt2", [(0, 0, 0), (r, 0, 0)])) for r in grid]
    exact = energies - 2 * KT * np.log(grid)
    bar = found.profile.uncertainty.max()
    assert abs(found.profile.value - (exact - exact.min())).max() < 2.5 * bar < 0.08
    jobs = len(list(found.directory.glob("jobs/*")))
    assert jobs == found.labels <= 70

    again = free_energy_profile(calc, pair, (0, 1), grid, steps=3000, **settings)
    assert again.profile.value == pytest.approx(found.profile.value, abs=1e-9)
    assert len(list(found.directory.glob("jobs/*"))) == jobs


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"grid": [2.0]}, "two different numbers"),
        ({"grid": [0, 1.5]}, "over 0 Å and under 1.8"),
        ({"grid": [1, 3]}, "under 1.8"),
        ({"coordinate": (0, 1, 2), "grid": [90, 180]}, "under 180°"),
        ({"coordinate": (0, 1, 2, 3), "grid": [0, 720]}, "360°"),
        ({"coordinate": (0, 1, 2, 3), "grid": [0, 3.14]}, "radians"),
        ({"temperature": 0}, "above zero"),
        ({"steps": 10}, "at least 2000"),
        ({"max_labels": 100}, "needs an oracle"),
        ({"oracle": "emt", "max_labels": 20}, "at least 50"),
        ({"constraint": FixBondLength(2, 3)}, "cannot keep"),
    ],
)
def test_what_cannot_be_run_is_refused(calc, arguments, cause):
    arguments = {"coordinate": (0, 1), "grid": [1, 1.5], **arguments}
    atoms = bulk("Cu", a=3.6, cubic=True)
    atoms.set_constraint(arguments.pop("constraint", None))
    with pytest.raises(InputError, match=cause):
        free_energy_profile(calc, atoms, **arguments)
    assert not list(Path().iterdir())
