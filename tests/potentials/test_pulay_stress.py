"""Labels whose stress is the slope of their energy plus a constant, as at a low cutoff."""

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_stress
from ase.calculators.mixing import LinearCombinationCalculator
from helpers import SEED, energy_mae, labelled, with_labels
from samples import breathing_copper, rattled
from scipy.optimize import brentq
from unkind import UnkindOracle

from ase_uq import (
    ActiveLearner,
    CalculatorPotential,
    CorrectedPotential,
    DropoutPotential,
    EnsemblePotential,
    GMPPotential,
    IBUQPotential,
    UncertainCalculator,
    check_potential,
    train,
)
from ase_uq.cli import main
from ase_uq.data.labels import as_example
from ase_uq.data.suspects import suspects
from ase_uq.dynamics import Thermostat
from ase_uq.observables.sampling import members
from ase_uq.potentials.pulay import PulayStress
from ase_uq.potentials.registry import rebuilt
from ase_uq.potentials.training.pulay_fit import PulayFit
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job

ORACLE = UnkindOracle(pulay=3.0)
BRIEFLY = {"max_steps": 280, "batch_size": 4}
slow = pytest.mark.slow


def gap_in_gpa(potential, atoms):
    """Return its stress (6,) less the finite difference of its energy."""
    atoms = atoms.copy()
    atoms.calc = UncertainCalculator(potential)
    return (atoms.get_stress() - calculate_numerical_stress(atoms, 1e-3)) / units.GPa


def pressure_error(potential, frames):
    """Return the mean absolute error in GPa."""
    errors = [potential.predict_with_stress(atoms).stress - atoms.get_stress() for atoms in frames]
    return abs(np.mean(errors, where=np.arange(6) < 3, axis=1)).mean() / units.GPa


def assert_follows_both(potential, unseen):
    assert potential.pulay.stress / units.GPa == pytest.approx(3, abs=0.4)
    np.testing.assert_allclose(gap_in_gpa(potential, unseen[0]), [3, 3, 3, 0, 0, 0], atol=0.4)
    assert pressure_error(potential, unseen) < 0.4


def measured(frames, model=None):
    """Return the GPa that `PulayFit` finds from the errors of a calculator, by default EMT."""
    fit = PulayFit(dict(enumerate(map(as_example, frames))))
    if not fit.rows:
        return 0.0
    pairs = [(labelled(frames[row], model or EMT()), frames[row]) for row in fit.rows]
    energies = np.array([a.get_potential_energy() - b.get_potential_energy() for a, b in pairs])
    stresses = np.array([(a.get_stress() - b.get_stress())[:3].mean() for a, b in pairs])
    return fit.revised(PulayStress(), energies, stresses, PulayStress()).stress / units.GPa


@pytest.fixture(scope="module")
def labels():
    return breathing_copper(30, 0, ORACLE)


@pytest.fixture(scope="module")
def unseen():
    return breathing_copper(30, 1, ORACLE)


@pytest.fixture(scope="module")
def model(labels, unseen):
    potential = GMPPotential(seed=SEED).fit(labels, **BRIEFLY)
    return UncertainCalculator(potential).calibrate(unseen, training=labels)


def test_the_energy_follows_the_energies_and_the_stress_the_stresses(model, unseen):
    assert_follows_both(model.potential, unseen)
    assert energy_mae(model.potential, unseen) < 0.012  # a bent surface is 0.04 eV off
    assert check_potential(model.potential, unseen[0]) == []
    assert model.get_property("stress_uncertainty", unseen[0]) < 1.5 * units.GPa


def test_the_members_of_the_posterior_have_it_once(model, unseen):
    expected = gap_in_gpa(model.potential, unseen[0])
    for member in members(model, 2):
        np.testing.assert_allclose(gap_in_gpa(member.potential, unseen[0]), expected, atol=0.02)


def test_vacuum_has_none(model):
    virials = []
    for vacuum in (6, 12):
        slab = fcc111("Cu", (1, 1, 4), a=3.6, vacuum=vacuum, periodic=True)
        virials.append(gap_in_gpa(model.potential, slab)[2] * slab.get_volume())
    assert virials[0] == pytest.approx(virials[1], rel=0.01)
    assert virials[0] == pytest.approx(3 * 3.6**3, rel=0.3)  # that of four atoms in the bulk
    dimer = molecule("H2")
    dimer.symbols = "Cu2"
    dimer.positions = 3 * dimer.positions
    assert model.potential.predict(dimer).stress is None


def test_a_saved_model_keeps_it_and_reports_it_once(model, unseen, tmp_path, capsys):
    for calc in (model, UncertainCalculator(model.potential)):
        calc.save(path := tmp_path / "model.uq")
        again = UncertainCalculator.load(path)
        np.testing.assert_array_equal(again.get_stress(unseen[0]), model.get_stress(unseen[0]))
        assert main(["info", str(path)]) == 0
        text = capsys.readouterr().out
        assert text.count("Pulay") == text.count("higher plane-wave cutoff") == 1
        assert f"{model.potential.pulay.stress / units.GPa:.2g} GPa" in text


def test_training_reports_it_once(labels, unseen, tmp_path, capsys):
    ase.io.write(tmp_path / "data.traj", labels + unseen)
    line = ["train", str(tmp_path / "data.traj"), "-o", str(tmp_path / "model.uq")]
    assert main([*line, "--max-steps", "130"]) == 0
    assert "".join(capsys.readouterr()).count("Pulay stress of") == 1


@slow
def test_retraining_finds_it_once_the_volumes_differ_and_then_keeps_it(labels, unseen):
    at_one_volume = breathing_copper(10, 2, ORACLE, spread=0)
    potential = GMPPotential(seed=SEED).fit(at_one_volume, **BRIEFLY)
    assert potential.pulay.stress == 0
    assert pressure_error(potential, at_one_volume) < 0.3
    potential.retrain(at_one_volume + labels, range(10, 40), **BRIEFLY)
    assert_follows_both(potential, unseen)
    found = potential.pulay
    potential.retrain(at_one_volume, [0], max_steps=5)
    assert potential.pulay == found


@pytest.mark.parametrize("pulay", [-1.0, 0.0, 0.5, 3.0])
def test_it_is_measured_whatever_pressure_the_model_has_wrong(pulay):
    frames = breathing_copper(30, 3, UnkindOracle(pulay=pulay))
    too_soft = LinearCombinationCalculator([EMT()], [0.97])
    assert measured(frames, too_soft) == pytest.approx(pulay, abs=0.15 * bool(pulay))


def test_labels_that_cannot_tell_it_give_exactly_zero():
    def alloy(rng):
        atoms = bulk("Cu", a=3.6 * rng.uniform(0.98, 1.02), cubic=True).repeat((2, 1, 1))
        atoms.symbols = rng.choice(["Cu", "Ni", "Pd", "Ag", "Pt", "Au"], 8)
        return atoms

    def slab(rng):
        return fcc111("Cu", (1, 1, 3), vacuum=rng.uniform(6, 7), periodic=True)

    assert measured(breathing_copper(20, 0, ORACLE, spread=0)) == 0
    assert measured(breathing_copper(5, 0, ORACLE)) == 0
    noisy = UnkindOracle(pulay=0.3, energy_noise=0.05, seed=SEED)
    assert measured(breathing_copper(20, 0, noisy, spread=0.003)) == 0
    for build in (alloy, slab):
        assert measured([labelled(atoms, ORACLE()) for atoms in rattled(build, 20, 0, 0.05)]) == 0


def test_noisy_energies_of_a_few_small_cells_do_not_cost_the_stress():
    """The energy of a plane-wave code jumps whenever the cell takes in another wave."""

    def build(rng):
        atoms = bulk("Cu", a=3.6 * rng.uniform(0.98, 1.02)).repeat((2, 1, 1))
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.005, (3, 3))), scale_atoms=True)
        return atoms

    oracle = UnkindOracle(pulay=3.0, energy_noise=0.015, seed=SEED)
    frames = [labelled(atoms, oracle()) for atoms in rattled(build, 15, 0, 0.08)]
    assert not GMPPotential(seed=SEED).fit(frames, max_steps=400).ignores_stress


def test_the_checks_of_labels_pass_it_and_still_catch_a_wrong_sign_or_unit(labels):
    def scaled(factor):
        return [
            with_labels(a, **a.calc.results | {"stress": factor * a.get_stress()}) for a in labels
        ]

    assert suspects(labels) == []
    assert "wrong sign" in suspects(scaled(-1))[0]
    assert "too large" in suspects(scaled(1 / units.GPa))[0]
    without = UncertainCalculator(CalculatorPotential(EMT()))
    jobs = {number: Job(atoms, number=number) for number, atoms in enumerate(labels, 1)}
    assert Judge(without).doubts(jobs) == {}


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "make",
    [
        IBUQPotential,
        lambda seed: DropoutPotential(seed=seed, rate=0.02),
        lambda seed: EnsemblePotential([GMPPotential(seed=seed), GMPPotential(seed=seed + 1)]),
    ],
    ids=["ibuq", "dropout", "ensemble"],
)
def test_the_other_forms_of_the_potential_fit_it(make, labels, unseen):
    assert_follows_both(rebuilt(make(seed=SEED).fit(labels, **BRIEFLY)), unseen)


@slow
@pytest.mark.parametrize("stiffness", [1.0, pytest.param(0.8, marks=pytest.mark.exhaustive)])
def test_a_correction_has_all_of_it_whatever_its_strength(stiffness, labels, unseen):
    base = CalculatorPotential(LinearCombinationCalculator([EMT()], [stiffness]))
    potential = CorrectedPotential(base, seed=SEED).fit(labels, max_steps=150, batch_size=4)
    assert_follows_both(potential, unseen)
    assert abs(potential.held_out.stresses).mean() < 0.3 * units.GPa


@slow
@pytest.mark.filterwarnings("ignore")
def test_tuning_finds_it_where_the_base_has_nothing_else_to_learn():
    pytest.importorskip("chgnet")
    base = CalculatorPotential("chgnet")
    pulay = 3 * units.GPa * np.repeat([1, 0], 3)
    cells = rattled(lambda rng: bulk("Al", a=rng.uniform(3.95, 4.1)).repeat((2, 1, 1)), 15, 0, 0.1)
    frames = [
        with_labels(atoms, energy=said.energy, forces=said.forces, stress=said.stress + pulay)
        for atoms, said in zip(cells, base.complete_all(cells), strict=True)
    ]
    potential = rebuilt(CorrectedPotential(base, seed=SEED).fit(frames[:12], max_steps=5))
    assert_follows_both(potential, frames[12:])
    assert np.nanmax(abs(potential.held_out.stresses)) < 0.3 * units.GPa
    potential.retrain(frames, [12, 13, 14], max_steps=10)
    assert_follows_both(potential, frames[12:])


@slow
@pytest.mark.exhaustive
def test_a_student_has_it(labels, unseen):
    found = train(labels, base="emt", student=True, max_steps=400, seed=SEED)
    assert_follows_both(found.calculator.potential, unseen)


@slow
@pytest.mark.exhaustive
def test_learning_at_constant_pressure_ends_where_the_printed_stress_is_zero(tmp_path):
    start = bulk("Cu", a=3.6, cubic=True).repeat((2, 1, 1))
    learner = ActiveLearner(directory=tmp_path / "run", oracle=ORACLE, seed=SEED)
    summary = learner.learn_from_md(
        Thermostat(600, 5, pressure=0), start, steps=1000, max_labels=90
    )
    assert summary.steps == 1000
    assert "Pulay stress of" in summary.remark
    start.rattle(0.08, seed=SEED)

    def relaxed_scale(calculator):
        def mean_stress(scale):
            atoms = start.copy()
            atoms.set_cell(scale * start.cell, scale_atoms=True)
            return calculator.get_stress(atoms)[:3].mean()

        return brentq(mean_stress, 0.96, 1.03)

    # Without the Pulay stress, the lattice constant is larger by 0.7%.
    expected = relaxed_scale(ORACLE.plain())
    assert relaxed_scale(learner.calculator) == pytest.approx(expected, abs=1e-3)
