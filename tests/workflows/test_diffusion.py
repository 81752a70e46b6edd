"""`diffusion`, and its estimator on motions whose coefficient is known exactly."""

import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from helpers import SEED
from scipy.signal import lfilter

from ase_uq import InputError, diffusion
from ase_uq.cli import main
from ase_uq.dynamics import Thermostat
from ase_uq.observables.transport import activation_energy, is_crystal, self_diffusion

TIME = 50.0
TRUE = 4e-5
STEP = np.sqrt(2 * 10 * TRUE * TIME)
"""Å along each axis between two frames, for a coefficient of TRUE cm²/s."""


@pytest.fixture(autouse=True)
def in_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def brownian(rng):
    return rng.normal(0, STEP, (500, 20, 3)).cumsum(axis=0)


def inertial_in_clusters(rng):
    """Velocities that last for five frames, and that groups of five atoms share."""
    moves = lfilter([0.2], [1, -0.8], rng.normal(0, STEP, (1050, 4, 3)), axis=0)[50:]
    return moves.cumsum(axis=0).repeat(5, axis=1)


def hopping(rng):
    """Rare hops of 2.5 Å between sites, on which the atoms vibrate."""
    shape = 500, 20, 3
    hops = 2.5 * rng.choice([-1, 1], shape) * (rng.random(shape) < (STEP / 2.5) ** 2)
    return hops.cumsum(axis=0) + rng.normal(0, 0.2, shape)


@pytest.mark.parametrize("motion", [brownian, inertial_in_clusters, hopping])
def test_the_sampling_error_covers_an_exact_coefficient_nine_times_in_ten(motion):
    rng = np.random.default_rng(SEED)
    slopes = [self_diffusion(motion(rng), TIME, 2.5, 0.1) for _ in range(150)]
    assert np.mean([bool(slope.problem) for slope in slopes]) < 0.05
    errors = np.array([slope.value - TRUE for slope in slopes])
    bars = np.array([slope.error for slope in slopes])
    assert np.mean(abs(errors) < bars) > 0.78
    assert np.median(bars) < 4 * np.median(abs(errors))


def test_atoms_that_only_vibrate_get_an_upper_bound():
    positions = np.random.default_rng(SEED).normal(0, 0.2, (500, 100, 3))
    slope = self_diffusion(positions, TIME, 2.5, 0.1)
    assert "hops" in slope.problem
    # With no event seen, Poisson's 90% limit is 2.3 events.
    one_hop = 0.1 * 2.5**2 / (6 * 100 * 500 * TIME)
    assert 2.3 * one_hop <= slope.upper_bound < 5 * one_hop


def test_motion_in_a_wide_trap_is_not_taken_for_diffusion():
    noise = np.random.default_rng(SEED).normal(0, STEP, (700, 300, 3))
    positions = lfilter([1], [1, -0.975], noise, axis=0)[200:]
    assert self_diffusion(positions, TIME, 2.5, 0.1).problem == "the MSD is not yet a line"


def test_the_activation_energys_bar_covers_it():
    rng = np.random.default_rng(SEED)
    temperatures = np.array([600, 800, 1000])
    true = np.exp(-0.3 / (units.kB * temperatures))
    covered = []
    for _ in range(400):
        values = true * np.exp(rng.normal(0, [0.1, 0.05, 0.03]))
        bars = 1.645 * values * [0.1, 0.05, 0.03]
        value, bar = activation_energy(temperatures, values, bars, 0.1)
        covered.append(abs(value - 0.3) < bar)
    assert 0.85 < np.mean(covered) < 0.98


def test_a_hot_crystal_is_told_from_a_liquid():
    rng = np.random.default_rng(SEED)
    crystal = bulk("Cu", cubic=True).repeat(3)
    crystal.rattle(0.2, rng=rng)
    assert is_crystal(crystal)
    fractions = rng.random((5, 108, 3))
    gases = [Atoms("Cu108", scaled_positions=one, cell=crystal.cell, pbc=True) for one in fractions]
    assert sum(map(is_crystal, gases)) < 2


def test_a_cold_crystal_gets_bounds_and_its_run_goes_on(model_path, capsys):
    bulk("Cu", a=3.6, cubic=True).write("cu.cif")
    line = f"diffusion {model_path} cu.cif --repeat 2 --temperature 300 --timestep 5 --force --json"
    for steps in (2000, 2400):
        assert main(f"{line} --steps {steps}".split()) == 0
        found = json.loads(capsys.readouterr().out)["coefficients"]["Cu"]
        assert found["value"] is None
        assert "too few hops" in found["basis"]
    (path,) = Path("ase-uq-diffusion/trajectories").glob("*.traj")
    assert [atoms.info["step"] for atoms in ase.io.read(path, ":")] == list(range(0, 2401, 20))
    assert np.loadtxt("cu-diffusion/diffusion.csv", delimiter=",", skiprows=1)[3] < 2e-6


def test_a_run_that_the_guard_stops_gives_no_number(calc):
    found = diffusion(calc, bulk("Cu", cubic=True), repeat=2, temperature=[20_000, 30_000])
    assert np.isnan(found.coefficients["Cu"].value).all()
    assert "the guard stopped" in str(found)
    assert np.isnan(found.activation_energies["Cu"].value)
    found.save("out")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_oracle_gives_the_diffusion_of_a_liquid_that_the_model_does_not_know(calc):
    liquid = bulk("Al", a=4.3, cubic=True).repeat(2)[:-3]
    settings = {"temperature": 1800, "timestep": 4, "steps": 6000, "seed": SEED}
    found = diffusion(calc, liquid, oracle="emt", **settings).coefficients["Al"]

    liquid.calc = EMT()
    dynamics = Thermostat(1800, 4)(liquid, np.random.default_rng(SEED))
    positions = [liquid.get_positions() for _ in dynamics.irun(12_000)][1000::25]
    moves = [np.subtract(positions[lag:], positions[:-lag]) for lag in (5, 15)]
    direct = 0.1 * (np.mean(moves[1] ** 2) - np.mean(moves[0] ** 2)) / (2 * 1000)
    assert abs(found.value - direct) < 2 * found.uncertainty < 0.7 * direct


@pytest.mark.parametrize(
    ("atoms", "arguments", "cause"),
    [
        (fcc111("Cu", (2, 2, 2), vacuum=6), {}, "fills a periodic cell"),
        (bulk("Cu"), {"temperature": [300, 300]}, "twice"),
        (bulk("Cu"), {"temperature": -1}, "above zero"),
        (bulk("Cu"), {"steps": 100}, "at least 2000"),
        (bulk("Cu"), {"max_labels": 30}, "needs an oracle"),
    ],
)
def test_what_cannot_be_run_is_refused(calc, atoms, arguments, cause):
    with pytest.raises(InputError, match=cause):
        diffusion(calc, atoms, **{"temperature": 300, **arguments})
    assert not list(Path().iterdir())
