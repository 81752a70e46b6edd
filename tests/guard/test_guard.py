import copy
import ctypes
import pickle
import re
import signal
from dataclasses import replace

import ase.db
import ase.io
import numba
import numpy as np
import pytest
from ase import units
from ase.calculators.emt import EMT
from ase.filters import FrechetCellFilter
from ase.md.langevinbaoab import LangevinBAOAB
from ase.md.verlet import VelocityVerlet
from ase.mep import NEB
from ase.neighborlist import neighbor_list
from ase.optimize import BFGS, FIRE
from ase.optimize.sciopt import SciPyFminCG
from helpers import SEED, each_backend

from ase_uq import (
    Guard,
    InputError,
    NotCalibratedError,
    UncertainCalculator,
    UncertaintyExceeded,
    read_dataset,
)
from ase_uq.dynamics import langevin

pytestmark = each_backend


def thrown(atoms):
    """Return NVE dynamics in which atom 2 is shot into its neighbours."""
    momenta = np.zeros((len(atoms), 3))
    momenta[2] = [25, 22, 3]
    atoms.set_momenta(momenta)
    return VelocityVerlet(atoms, 1 * units.fs)


def test_a_good_run_finishes_and_the_guard_lets_go(copper):
    dynamics = langevin(copper, 300, rng=np.random.default_rng(SEED))
    outcome = Guard().run(dynamics, steps=200)
    assert (outcome.stopped, outcome.step, outcome.worst_atom) == (False, 200, None)
    np.testing.assert_array_equal(outcome.atoms.positions, copper.positions)
    assert not dynamics.observers
    assert Guard().run(dynamics, steps=5).step == 205


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("uncertainty", "energy uncertainty"),
        ("force_uncertainty", "force uncertainty"),
        ("novelty", "novelty"),
    ],
)
def test_it_stops_between_steps_at_the_first_frame_over_the_limit(copper, calc, name, words):
    twin = copy.deepcopy(copper)
    free = [(twin.copy(), np.max(twin.calc.get_property(name))) for _ in thrown(twin).irun(30)]
    limit = 3 * free[0][1]
    first = next(step for step, (_, value) in enumerate(free) if value > limit)
    outcome = Guard(**{f"max_{name}": limit}).run(thrown(copper), steps=1000)
    assert (outcome.stopped, outcome.step) == (True, first)
    assert words in outcome.reason
    assert f"atom {outcome.worst_atom} (Cu)" in outcome.reason
    per_atom = outcome.atoms.arrays["novelty" if name == "uncertainty" else name]
    assert outcome.worst_atom == per_atom.argmax()
    for found, step in ((copper, first), (outcome.atoms, first), (outcome.last_trusted, first - 1)):
        np.testing.assert_array_equal(found.positions, free[step][0].positions)
        np.testing.assert_array_equal(found.get_momenta(), free[step][0].get_momenta())
    trusted = outcome.last_trusted
    assert trusted.info["uncertainty"] == calc.get_property("uncertainty", trusted)
    assert trusted.get_potential_energy() == calc.get_potential_energy(trusted)


def test_the_default_guard_stops_before_the_forces_are_wrong(copper):
    outcome = Guard().run(thrown(copper), steps=1000)
    assert outcome.stopped
    errors = outcome.last_trusted.get_forces() - EMT().get_forces(outcome.last_trusted)
    assert "tolerance of 1 eV/Å" in outcome.reason
    assert np.linalg.norm(errors, axis=1).max() < 1


def test_an_attached_guard_raises_at_the_same_step(copper):
    expected = Guard().run(thrown(copy.deepcopy(copper)), steps=1000)
    dynamics = thrown(copper)
    Guard().attach(dynamics)
    with pytest.raises(UncertaintyExceeded, match=f"stopped at step {expected.step}: ") as caught:
        dynamics.run(1000)
    assert pickle.loads(pickle.dumps(caught.value)).outcome.reason == expected.reason


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db"])
def test_trajectories_keep_the_bars(copper, calc, tmp_path, suffix):
    path = tmp_path / f"md.{suffix}"
    outcome = Guard().run(thrown(copper), steps=1000, trajectory=path)
    frames = ase.io.read(path, ":")
    if suffix == "db":
        for atoms, row in zip(frames, ase.db.connect(path).select(), strict=True):
            atoms.info = dict(row.data)
    assert [atoms.info["step"] for atoms in frames] == list(range(outcome.step + 1))
    assert [atoms.info["trusted"] for atoms in frames] == [True] * outcome.step + [False]
    for atoms in frames:
        stored = atoms.arrays | atoms.info | atoms.calc.results
        for name in (
            "energy",
            "uncertainty",
            "force_uncertainty",
            "novelty",
            "out_of_distribution",
        ):
            np.testing.assert_allclose(stored[name], calc.get_property(name, atoms), 1e-4)


def test_an_interval_thins_the_trajectory_but_keeps_its_end(copper, tmp_path):
    dynamics = langevin(copper, 100, rng=np.random.default_rng(SEED))
    Guard().run(dynamics, 25, tmp_path / "md.extxyz", interval=10)
    assert [atoms.info["step"] for atoms in ase.io.read(tmp_path / "md.extxyz", ":")] == [
        0,
        10,
        20,
        25,
    ]


@pytest.mark.parametrize("optimiser", [BFGS, FIRE, SciPyFminCG])
def test_optimisers_converge_under_guard(copper, optimiser):
    outcome = Guard().run(optimiser(copper, logfile=None), steps=200, fmax=0.01)
    assert not outcome.stopped
    assert outcome.converged
    assert np.abs(outcome.atoms.get_forces()).max() < 0.01


def test_a_cell_filter_is_stopped_when_it_crushes_the_cell(copper):
    crushed = FrechetCellFilter(copper, scalar_pressure=200 * units.GPa)
    outcome = Guard().run(FIRE(crushed, logfile=None, maxstep=0.05), steps=300)
    assert outcome.stopped
    assert outcome.atoms.get_volume() == copper.get_volume() < outcome.last_trusted.get_volume()


def test_a_band_reports_the_image(copper, calc):
    images = [copper.copy() for _ in range(4)]
    for index, image in enumerate(images):
        image.positions[0] += (0.02 * index, 0.9 * (index == 2), 0.9 * (index == 2))
        image.calc = copy.deepcopy(calc)
    outcome = Guard().run(
        FIRE(NEB(images, method="improvedtangent"), logfile=None, maxstep=0.01), steps=5
    )
    assert "in moving image 2" in outcome.reason


def test_a_stop_at_step_zero_is_explained(copper, tmp_path):
    copper.symbols[5] = "Au"
    outcome = Guard(max_novelty=1e9).run(thrown(copper), 10, tmp_path / "md.extxyz")
    assert (outcome.stopped, outcome.step, outcome.worst_atom, outcome.last_trusted) == (
        True,
        0,
        5,
        None,
    )
    assert "never trained on" in outcome.reason
    assert "starting structure" in outcome.reason
    assert ase.io.read(tmp_path / "md.extxyz").info["uncertainty"] == np.inf


@pytest.mark.parametrize("field", ["energy", "forces", "latents"])
def test_non_finite_results_stop_it(copper, calc, monkeypatch, field):
    dynamics = langevin(copper, 100, rng=np.random.default_rng(SEED))
    predict = calc.potential.predict

    def failing(atoms):
        prediction = predict(atoms)
        return replace(
            prediction,
            **{field: getattr(prediction, field) * (np.nan if dynamics.nsteps == 3 else 1)},
        )

    monkeypatch.setattr(calc.potential, "predict", failing)
    outcome = Guard().run(dynamics, steps=10)
    assert (outcome.stopped, outcome.step) == (True, 4)
    assert "not finite" in outcome.reason
    assert np.isfinite(outcome.last_trusted.get_forces()).all()


def test_a_step_that_breaks_the_positions_is_a_stop(copper):
    outcome = Guard().run(VelocityVerlet(copper, 1e12), steps=10)
    assert (outcome.stopped, outcome.step) == (True, 1)
    assert "broke the structure" in outcome.reason


def test_misuse_is_explained_before_anything_is_written(copper, calc, tmp_path):
    with pytest.raises(InputError, match="must end in"):
        Guard().run(thrown(copper), 5, tmp_path / "md.pdb")
    copper.calc = UncertainCalculator(calc.potential)
    with pytest.raises(NotCalibratedError):
        Guard().run(thrown(copper), 5, tmp_path / "md.traj")
    copper.calc = EMT()
    with pytest.raises(InputError, match="needs an UncertainCalculator"):
        Guard().run(thrown(copper), 5, tmp_path / "md.traj")
    with pytest.raises(InputError, match="max_novelty"):
        Guard(max_novelty=np.nan)
    assert not list(tmp_path.iterdir())


def test_frames_carry_nothing_that_was_computed_for_the_start(copper, calc, tmp_path):
    copper.info.update(energy=1.0, REF_energy=1.0, energy_unit="kcal/mol", name="mine", charge=0)
    copper.new_array("REF_forces", np.ones((8, 3)))
    outcome = Guard().run(langevin(copper, 100), 12, tmp_path / "md.extxyz")
    frames = read_dataset(tmp_path / "md.extxyz")
    assert frames[-1].get_potential_energy() == calc.get_potential_energy(outcome.atoms)
    assert frames[-1].info["name"] == "mine"
    with pytest.raises(InputError, match="frame 0: its energy is a model's own prediction"):
        calc.calibrate(frames)
    restart = outcome.last_trusted
    restart.calc = calc
    langevin(restart, 100).run(1)
    assert not {"uncertainty", "trusted", "novelty"} & {*restart.info, *restart.arrays}


def test_a_driver_that_hides_its_steps_is_refused(copper):
    class Silent(VelocityVerlet):
        def run(self, steps):
            self.atoms.positions[0] += 0.9

    with pytest.raises(InputError, match="Silent does not report its steps"):
        Guard().run(Silent(copper, 1.0), steps=3)


def test_pilot_runs_give_the_conformal_quantile_of_their_maxima(copper, calc, tmp_path):
    def dynamics(seed):
        atoms = copper.copy()
        atoms.calc = calc
        return langevin(atoms, 400, 5, rng=np.random.default_rng(SEED + seed))

    guard = Guard.from_pilot_runs(calc, map(dynamics, range(9)), 0.3, steps=15)
    assert sum(guard.run(dynamics(seed), 15).stopped for seed in range(9)) == 9 - 7
    paths = [tmp_path / f"{seed}.traj" for seed in range(9)]
    for seed, path in enumerate(paths):
        Guard(max_novelty=np.inf).run(dynamics(seed), 15, path)
    assert vars(Guard.from_pilot_runs(calc, paths, 0.3)) == vars(guard)

    with pytest.raises(InputError, match="at least 19 pilot runs, and there are 9"):
        Guard.from_pilot_runs(calc, paths)
    Guard(max_novelty=np.inf).run(dynamics(0), 15, paths[0], interval=5)
    with pytest.raises(InputError, match="pilot run 0: it skips steps"):
        Guard.from_pilot_runs(calc, paths, 0.3, on="novelty")
    Guard().run(thrown(copper), 100, paths[0])
    with pytest.raises(InputError, match="pilot run 0: a guard stopped it"):
        Guard.from_pilot_runs(calc, paths, 0.3)


@pytest.mark.parametrize("tolerance", [0.3, 1.0])
def test_a_tolerance_is_on_the_true_error(copper, tolerance, tmp_path):
    dynamics = langevin(copper, 300, 2, 0.05, np.random.default_rng(SEED))
    dynamics.attach(lambda: dynamics.set_temperature(temperature_K=300 + 40 * dynamics.nsteps))
    outcome = Guard(tolerance=tolerance).run(dynamics, 3000, tmp_path / "md.traj")
    trusted = ase.io.read(tmp_path / "md.traj", ":-1")
    worst = max(np.linalg.norm(a.get_forces() - EMT().get_forces(a), axis=1).max() for a in trusted)
    assert tolerance / 20 < worst < tolerance
    assert f"over the tolerance of {tolerance:g} eV/Å" in outcome.reason
    assert "audit" in outcome.reason


def test_a_tolerance_does_not_depend_on_alpha(copper, calc):
    steps = []
    for settings in ({}, {"alpha": 0.5}, {"alpha": 0.05, "force_coverage": "structure"}):
        calc.set(**settings)
        steps.append(Guard(tolerance=0.5).run(thrown(copy.deepcopy(copper)), 100).step)
    assert 0 < steps[0] == steps[1] == steps[2] < 100


def test_ctrl_c_inside_compiled_code_keeps_the_last_frame(copper, tmp_path):
    send = ctypes.CDLL(None)["raise"]
    send.argtypes = [ctypes.c_int]
    send.restype = ctypes.c_int

    @numba.njit
    def kernel(number):
        send(number)
        return np.ones(2), np.ones(2)

    dynamics = VelocityVerlet(copper, units.fs)
    path = tmp_path / "md.extxyz"
    dynamics.attach(kernel, -7, int(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Guard().run(dynamics, 20, path, interval=5)
    finally:
        signal.signal(signal.SIGINT, before)
    assert [atoms.info["step"] for atoms in ase.io.read(path, ":")] == [0, 5, 6]


def test_the_message_says_what_is_unfamiliar(copper, calc):
    def reason(atoms):
        atoms.calc = calc
        return Guard(tolerance=0.05).objection(atoms)[0]

    close = copper.copy()
    slab = copper.copy()
    close.set_distance(0, 1, 1.5)
    slab.center(6, axis=0)
    assert "It is 1.50 Å from atom" in reason(close)
    # Which atom is worst depends on the trained model, and so on the machine's rounding.
    atom = int(re.search(r"atom (\d)", message := reason(slab))[1])
    centres, lengths = neighbor_list("id", slab, 4)
    count = np.interp(lengths[centres == atom] / (2 * 1.32), (1.2, 1.4), (1, 0)).sum()
    assert (f"coordination number is {count:.1f}," if count < 10 else "volume is 28.") in message


@pytest.mark.parametrize(("strain", "gigapascals"), [(0.002, 2), (None, 6)])
def test_a_moving_cell_is_stopped_before_its_pressure_is_wrong(copper, strain, gigapascals):
    """Squeezed copper takes about 6 GPa for each 1% of its length."""
    options = {
        "T_tau": 50,
        "P_tau": 3000,
        "rng": SEED,
        "hydrostatic": True,
        "temperature_K": 100,
        "P_mass": 4e7,
    }
    dynamics = LangevinBAOAB(copper, 2 * units.fs, externalstress=-150 * units.GPa, **options)
    outcome = Guard(tolerance=100, strain_tolerance=strain).run(dynamics, 3000)
    assert "pressure error" in outcome.reason
    assert "Å³ an atom" in outcome.reason
    error = (outcome.last_trusted.get_stress() - EMT().get_stress(outcome.last_trusted))[:3].mean()
    assert abs(error) < gigapascals * units.GPa


@pytest.mark.parametrize("optimiser", [BFGS, SciPyFminCG])
def test_a_poor_first_guess_does_not_end_a_relaxation(copper, optimiser, tmp_path):
    copper.set_distance(0, 1, 1.4)
    attached = copy.deepcopy(copper)
    short = copy.deepcopy(copper)
    assert Guard().objection(copper)
    outcome = Guard().run(optimiser(copper, logfile=None), 200, tmp_path / "opt.traj", fmax=0.05)
    assert (outcome.stopped, outcome.converged) == (False, True)
    flags = [atoms.info["trusted"] for atoms in ase.io.read(tmp_path / "opt.traj", ":")]
    assert (flags[0], flags[-1]) == (False, True)

    unfinished = Guard().run(BFGS(short, logfile=None, maxstep=0.001), 2, tmp_path / "opt.traj")
    assert (unfinished.stopped, unfinished.step, unfinished.last_trusted) == (True, 2, None)
    assert len(ase.io.read(tmp_path / "opt.traj", ":")) == 3
    Guard().attach(slow := BFGS(attached, logfile=None, maxstep=0.001))
    with pytest.raises(UncertaintyExceeded, match="step 2"):
        slow.run(steps=2)


def test_a_minimum_that_the_model_does_not_know_is_not_trusted(copper):
    copper.center(6, axis=(0, 1))
    outcome = Guard(tolerance=0.2).run(BFGS(copper, logfile=None), 300, fmax=0.3)
    assert outcome.stopped
    assert not outcome.converged
