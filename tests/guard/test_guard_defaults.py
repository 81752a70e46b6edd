"""A guard's tolerance is the same for every model, and its runs harm no file."""

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.io import ulm
from ase.optimize import BFGS
from ase.optimize.basin import BasinHopping
from helpers import SEED, labelled, with_labels
from samples import alloys

from ase_uq import (
    ActiveLearner,
    CalculatorPotential,
    GMPPotential,
    Guard,
    InputError,
    UncertainCalculator,
    read_dataset,
)
from ase_uq.data.writing import frame_writer
from ase_uq.dynamics import Thermostat, langevin
from ase_uq.lammps import attach

SUFFIXES = ["extxyz", "traj", "db", "csv"]


def crystal():
    return bulk("Cu", a=3.6, cubic=True).repeat((2, 1, 1))


def rattled_crystals(count, size, seed):
    frames = [crystal() for _ in range(count)]
    for index, atoms in enumerate(frames):
        atoms.rattle(size, seed=SEED + seed + index)
    return [labelled(atoms, EMT()) for atoms in frames]


def moving(atoms):
    return Thermostat(100)(atoms, np.random.default_rng(SEED))


@pytest.mark.parametrize("make", [lambda a: langevin(a, 900), lambda a: BFGS(a, logfile=None)])
def test_a_poor_model_is_stopped_at_the_start_and_told_what_to_do(make):
    potential = CalculatorPotential(LennardJones(sigma=2.34, epsilon=0.41, rc=6))
    atoms = crystal()
    atoms.calc = calc = UncertainCalculator(potential).calibrate(rattled_crystals(30, 0.08, 0))
    assert Guard().limits(calc) == {"force_error": 1}
    assert Guard().cell_limits(calc) == {"strain_error": 0.01}
    outcome = Guard().run(make(atoms), 100)
    assert (outcome.stopped, outcome.step, outcome.last_trusted) == (True, 0, None)
    assert "cannot meet the tolerance of 1 eV/Å" in outcome.reason
    assert "ase-uq train --base" in outcome.reason
    assert not Guard(tolerance=1e3).run(make(atoms), 2).stopped
    squeezed = Guard(tolerance=1e3).run(Thermostat(300, pressure=0)(atoms), 2)
    assert "cannot meet the tolerance of 1% on the strain" in squeezed.reason


def test_learning_gets_going_from_a_model_that_the_guard_refuses(tmp_path):
    training = rattled_crystals(3, 0.01, 100)
    calibration = rattled_crystals(12, 0.25, 200)
    poor = UncertainCalculator(GMPPotential(seed=SEED).fit(training, max_steps=1))
    atoms = crystal()
    atoms.calc = poor.calibrate(calibration, training=training)
    assert "cannot meet" in Guard().run(moving(atoms), 1).reason
    data = {"training": training, "calibration": calibration, "fit_options": {"max_steps": 5}}
    learner = ActiveLearner(poor, oracle=EMT, directory=tmp_path, seed=SEED, **data)
    summary = learner.learn_from_md(Thermostat(600), crystal(), steps=50, max_labels=8)
    assert summary.steps > 0
    assert summary.labels > 0


def test_basin_hopping_is_refused_before_it_hops(copper):
    files = ("logfile", "trajectory", "optimizer_logfile", "local_minima_trajectory")
    hopping = BasinHopping(copper, fmax=1.0, **dict.fromkeys(files))
    before = copper.get_positions()
    for call in (lambda: Guard().run(hopping, 2), lambda: Guard().attach(hopping)):
        with pytest.raises(InputError, match="BasinHopping does not report its steps"):
            call()
    np.testing.assert_array_equal(copper.positions, before)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("holding", ["labels", "a labelled run", "a run and labels", "text"])
def test_a_file_of_another_kind_is_never_touched(copper, tmp_path, suffix, holding):
    path = tmp_path / f"mine.{suffix}"
    frame = Guard().run(moving(copper), 1).atoms
    label = labelled(crystal(), EMT())
    frames = {"labels": [label], "a labelled run": [labelled(frame, EMT())]}
    with frame_writer(path) as write:
        for atoms in frames.get(holding, [frame, label]):
            write(atoms)
    if holding == "text":
        path.write_text("my notes")
    before = path.read_bytes()
    for append in (False, True):
        with pytest.raises(InputError, match="is not the trajectory of a guarded run"):
            Guard().run(moving(copper), 2, path, append=append)
    assert path.read_bytes() == before


def test_labels_under_keys_of_their_own_are_safe_too(copper, tmp_path):
    frame = Guard().run(moving(copper), 1).atoms
    frame.info["REF_energy"] = 1.0
    frame.write(tmp_path / "mine.extxyz")
    with pytest.raises(InputError, match="is not the trajectory"):
        Guard().run(moving(copper), 2, tmp_path / "mine.extxyz")


def count_frames(path):
    return (
        len(path.read_text().splitlines()) - 1 if path.suffix == ".csv" else len(read_dataset(path))
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_its_own_trajectory_is_replaced(copper, tmp_path, suffix):
    path = tmp_path / f"md.{suffix}"
    for steps in (4, 2):
        Guard().run(moving(copper), steps, path)
        assert count_frames(path) == steps + 1


@pytest.mark.parametrize("suffix", ["extxyz", "csv"])
@pytest.mark.parametrize(("append", "count"), [(False, 2), (True, 4)])
def test_a_torn_end_is_dropped(copper, tmp_path, suffix, append, count):
    path = tmp_path / f"md.{suffix}"
    Guard().run(moving(copper), 2, path)
    path.write_bytes(path.read_bytes()[:-30])
    Guard().run(moving(copper), 1, path, append=append)
    assert count_frames(path) == count


def test_an_interrupt_anywhere_in_a_traj_frame_leaves_none_of_it(copper, tmp_path, monkeypatch):
    frame = Guard().run(moving(copper), 1).atoms
    path = tmp_path / "md.traj"
    calls_left = [np.inf]

    def interrupting(function):
        def wrapped(*arguments, **options):
            calls_left[0] -= 1
            if calls_left[0] == 0:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return wrapped

    monkeypatch.setattr(ulm.Writer, "write", interrupting(ulm.Writer.write))
    monkeypatch.setattr(ulm, "writeint", interrupting(ulm.writeint))
    for calls in range(1, 100):
        try:
            with frame_writer(path) as write:
                write(frame)
                calls_left[0] = calls
                write(frame)
            break
        except KeyboardInterrupt:
            with frame_writer(path, append=True) as write:
                write(frame)
            assert [atoms.info["step"] for atoms in ase.io.read(path, ":")] == [1, 1]
    assert 5 < calls < 99


def test_lammps_does_not_start_with_a_model_that_cannot_meet_the_tolerance(calc):
    rng = np.random.default_rng(SEED)
    noisy = []
    for atoms in alloys(20, 50):
        forces = atoms.get_forces() + rng.normal(0, 0.5, (len(atoms), 3))
        noisy.append(with_labels(atoms, energy=atoms.get_potential_energy(), forces=forces))
    with pytest.raises(InputError, match="cannot meet the tolerance of 1 eV/Å"):
        attach(None, calc.calibrate(noisy), ["Cu", "Ag"], guard=Guard())
