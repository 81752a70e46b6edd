"""A bias that a stop or a side run would spoil is refused, and a static one is not."""

from pathlib import Path

import numpy as np
import pytest
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.mixing import SumCalculator
from ase.calculators.plumed import Plumed

from ase_uq import ActiveLearner, Guard, InputError
from ase_uq.dynamics import Thermostat

REFUSAL = "bias with a history or with files.*umbrella"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Hills(Calculator):
    """Gaussians along the first atom's x. With a ``pace``, it adds one every so many calls."""

    implemented_properties = ("energy", "forces")

    def __init__(self, pace=None, centres=(), log=None):
        super().__init__()
        self.pace = pace
        self.centres = list(centres)
        self.log = log
        self.count = 0

    def calculate(self, atoms, properties, changes):
        super().calculate(atoms, properties, changes)
        self.count += 1
        if self.pace and self.count % self.pace == 0:
            self.centres.append(atoms.positions[0, 0])
        if self.log:
            with Path(self.log).open("a") as stream:
                print(atoms.positions[0, 0], file=stream)
        gaps = (atoms.positions[0, 0] - np.array(self.centres)) / 0.2
        heights = 0.01 * np.exp(-(gaps**2) / 2)
        self.results = {"energy": heights.sum(), "forces": np.zeros((len(atoms), 3))}
        self.results["forces"][0, 0] = heights @ gaps / 0.2


class HillsAsConstraint:
    def __init__(self):
        self.hills = Hills(pace=20)

    def adjust_positions(self, atoms, new):
        pass

    def adjust_forces(self, atoms, forces):
        forces += self.hills.get_forces(atoms)

    def adjust_potential_energy(self, atoms):
        return self.hills.get_potential_energy(atoms)

    def get_removed_dof(self, atoms):
        return 0


def with_bias(atoms, bias):
    atoms.calc = SumCalculator([SumCalculator([atoms.calc]), bias])
    return Thermostat(300)(atoms)


def by_its_calls(atoms):
    return with_bias(atoms, Hills(pace=150))


def by_an_observer(atoms, first_step=0):
    hills = Hills()
    dynamics = with_bias(atoms, hills)

    def deposit():
        if dynamics.nsteps >= first_step:
            hills.centres.append(atoms.positions[0, 0])

    dynamics.attach(deposit, interval=5)
    return dynamics


def by_a_constraint(atoms):
    atoms.constraints = [HillsAsConstraint()]
    return Thermostat(300, kind="langevin")(atoms)


def with_a_file(atoms):
    return with_bias(atoms, Hills(centres=[0.1], log="colvar"))


@pytest.mark.parametrize("make", [by_its_calls, by_an_observer, by_a_constraint, with_a_file])
@pytest.mark.parametrize("has_model", [True, False])
def test_it_is_refused_before_the_first_label(make, has_model, learner, copper):
    run = learner(oracle=EMT) if has_model else ActiveLearner(oracle=EMT, directory="run")
    with pytest.raises(InputError, match=REFUSAL):
        run.learn_from_md(make, copper, steps=200)
    assert not run.labelled


def test_it_is_refused_if_the_dynamics_ask_for_forces_before_there_is_a_model(copper):
    def make(atoms):
        dynamics = by_its_calls(atoms)
        atoms.get_forces()
        return dynamics

    run = ActiveLearner(oracle=EMT, directory="run")
    with pytest.raises(InputError, match=REFUSAL):
        run.learn_from_md(make, copper, steps=200)
    assert not run.labelled


def test_an_observer_that_begins_late_is_found_before_its_hills_are_lost(learner, copper):
    run = learner(oracle=EMT)
    with pytest.raises(InputError, match=REFUSAL):
        run.learn_from_md(
            lambda atoms: by_an_observer(atoms, 10), copper, steps=20, guard=Guard(max_novelty=1e9)
        )
    assert not run.labelled


def test_a_static_bias_may_count_its_calls(learner, copper):
    summary = learner(oracle=EMT).learn_from_md(
        lambda atoms: with_bias(atoms, Hills(centres=[0.1])),
        copper,
        steps=20,
        guard=Guard(max_novelty=1e9),
        max_labels=1,
    )
    assert summary.steps == 20


def under_plumed(*lines):
    pytest.importorskip("plumed")

    def make(atoms):
        setup = ["UNITS LENGTH=A ENERGY=eV", "d: DISTANCE ATOMS=1,2", *lines]
        atoms.calc = Plumed(atoms.calc, setup, timestep=0.2, atoms=atoms, kT=0.025)
        return Thermostat(300)(atoms)

    return make


@pytest.mark.parametrize(
    "line",
    [
        "METAD ARG=d PACE=50000 HEIGHT=0.01 SIGMA=0.1",
        "MOVINGRESTRAINT ARG=d STEP0=0 AT0=2.5 KAPPA0=1 STEP1=100 AT1=3",
        "PRINT ARG=d STRIDE=10 FILE=COLVAR",
    ],
)
def test_the_real_plumed_is_refused_with_a_history_or_a_file(line, copper):
    run = ActiveLearner(oracle=EMT, directory="run")
    with pytest.raises(InputError, match=f"PLUMED's {line.split()[0]}"):
        run.learn_from_md(under_plumed(line), copper, steps=100)
    assert not run.labelled


def test_the_real_plumed_holds_a_static_restraint(learner, copper):
    make = under_plumed("RESTRAINT ARG=d AT=2.9 KAPPA=50")
    run = learner(oracle=EMT)
    summary = run.learn_from_md(make, copper, steps=150, guard=Guard(tolerance=0.5), max_labels=24)
    assert summary.walkers[0].get_distance(0, 1) == pytest.approx(2.9, abs=0.2)
