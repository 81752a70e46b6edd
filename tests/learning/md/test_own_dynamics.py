"""The user's own dynamics, restraints and constraints hold through every stop."""

from dataclasses import dataclass

import ase.io
import numpy as np
import pytest
from ase import units
from ase.calculators.emt import EMT
from ase.calculators.harmonic import SpringCalculator
from ase.calculators.mixing import SumCalculator
from ase.io.trajectory import Trajectory
from ase.md.nose_hoover_chain import MTKNPT, IsotropicMTKNPT, NoseHooverChainNVT
from ase.md.velocitydistribution import thermalize_momenta
from helpers import SEED
from oracles import Pin, StoredPin

from ase_uq import ActiveLearner, Guard
from ase_uq.dynamics import Thermostat
from ase_uq.learning.md import walkers


@dataclass(frozen=True)
class ShortSegments(walkers.WalkerChoices):
    segment_steps: int = 7


@pytest.mark.parametrize("kind", [NoseHooverChainNVT, IsotropicMTKNPT, MTKNPT])
@pytest.mark.parametrize("opened", [False, True])
def test_a_thermostat_and_its_trajectory_go_on_through_each_stop(
    learner, copper, kind, opened, tmp_path, monkeypatch
):
    monkeypatch.setattr(walkers, "WalkerChoices", ShortSegments)
    writers = []

    def make(atoms, name="own.traj"):
        thermalize_momenta(atoms, 300, rng=np.random.default_rng(SEED))
        writers.append(Trajectory(tmp_path / name, "w", atoms) if opened else None)
        more = {} if kind is NoseHooverChainNVT else {"pressure_au": 0.0, "pdamp": 300 * units.fs}
        options = {"tdamp": 20 * units.fs, "trajectory": writers[-1] if opened else tmp_path / name}
        return kind(atoms, 2 * units.fs, 300, **more, **options)

    guard = Guard(max_novelty=1e9)
    summary = learner(oracle=EMT).learn_from_md(make, copper, steps=30, guard=guard, max_labels=1)
    make(copper, "whole.traj").run(30)
    for writer in writers if opened else ():
        writer.close()
    np.testing.assert_allclose(summary.walkers[0].positions, copper.positions, atol=1e-8)
    assert len(ase.io.read(tmp_path / "own.traj", ":")) == 31


def test_a_restraint_moves_the_atoms_and_stays_out_of_the_labels(learner, copper):
    anchors = copper.positions + np.outer(np.arange(8) == 0, [0.9, 0.5, 0])

    def pulled(atoms):
        atoms.calc = SumCalculator([atoms.calc, SpringCalculator(anchors, 40.0)])
        return Thermostat(50, 2, 0.1, kind="langevin")(atoms)

    run = learner(oracle=EMT, steps=30)
    summary = run.learn_from_md(pulled, copper, steps=60, guard=Guard(tolerance=0.5), max_labels=24)
    assert summary.walkers[0].positions[0, 0] - copper.positions[0, 0] > 0.3
    assert run.labelled
    for atoms in run.labelled:
        np.testing.assert_allclose(atoms.get_forces(), EMT().get_forces(atoms), atol=1e-9)


@pytest.mark.parametrize("kind", [Pin, StoredPin])
def test_a_constraint_of_the_users_own_holds(kind, copper, tmp_path):
    copper.constraints = [kind()]
    run = ActiveLearner(oracle=EMT, directory=tmp_path, fit_options={"max_steps": 10})
    (walker,) = run.learn_from_md(Thermostat(300), copper, steps=40, max_labels=18).walkers
    moves = np.linalg.norm(walker.positions - copper.positions, axis=1)
    assert moves[0] == 0 < moves[1]
    assert isinstance(walker.constraints[0], kind)
