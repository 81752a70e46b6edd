"""`CorrectedPotential`, cross-conformal bars, and models as oracles."""

import json
from dataclasses import replace

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import LinearCombinationCalculator
from chance import least_coverage
from helpers import SEED, force_mae, labelled

from ase_uq import (
    ActiveLearner,
    AseUqWarning,
    CalculatorPotential,
    CorrectedPotential,
    Guard,
    InputError,
    UncertainCalculator,
    check_potential,
    energy_difference,
    evaluate,
    propagate,
)
from ase_uq.cli import main
from ase_uq.dynamics import Thermostat
from ase_uq.reference import oracles


def rough():
    extra = LennardJones(sigma=2.3, epsilon=0.03, rc=4.5, smooth=True)
    return LinearCombinationCalculator([EMT(), extra], [1.0, 1.0])


@pytest.fixture(scope="module")
def corrected(alloy_sets):
    frames = alloy_sets[0][:24]
    potential = CorrectedPotential(CalculatorPotential(rough()), seed=SEED).fit(
        frames, max_steps=150, batch_size=6
    )
    return UncertainCalculator(potential).calibrate(frames)


def test_a_few_labels_correct_it_and_calibrate_it(corrected, alloy_sets):
    potential = corrected.potential
    test = alloy_sets[2][:100]
    assert force_mae(potential, test) < 0.2 * force_mae(potential.base, test)
    found = evaluate(corrected, test)
    assert min(found.energy.bar.coverage, found.forces.bar.coverage) >= least_coverage(24, 100)
    assert found.energy.bar.mean_width < 0.5 * np.std([a.get_potential_energy() for a in test])
    usual_force = np.linalg.norm([a.get_forces() for a in test], axis=2).mean()
    assert found.forces.bar.mean_width < 0.5 * usual_force
    assert corrected.quantiles.count == 24
    assert "an estimate" in corrected.calibration.caveats[0]
    with pytest.raises(InputError, match="also in the training set"):
        UncertainCalculator(potential).calibrate(alloy_sets[0][12:40])
    with pytest.raises(InputError, match="at least 5"):
        CorrectedPotential(potential.base).fit(alloy_sets[0][:4])


@pytest.mark.parametrize("scale", [1.0, 0.88])
def test_it_is_conservative_also_where_it_fades(corrected, alloy_sets, scale):
    atoms = alloy_sets[2][0].copy()
    own = corrected.potential.correction
    atoms.set_cell(scale * atoms.cell, scale_atoms=True)
    shares = own.fading.faded(own.network, atoms, own.offsets[atoms.numbers])[1]
    assert shares.min() == 1 if scale == 1 else 0.01 < shares.min() < min(0.9, shares.max())
    assert check_potential(corrected.potential, atoms) == []
    atoms.calc = corrected
    np.testing.assert_allclose(
        atoms.get_forces(), calculate_numerical_forces(atoms, 1e-4), atol=1e-4
    )
    np.testing.assert_allclose(
        atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), atol=1e-5
    )


def test_where_it_fades_the_bar_holds_the_gap_between_base_and_network(corrected, alloy_sets):
    atoms = alloy_sets[2][0].copy()
    potential = corrected.potential
    assert potential.predict(atoms).least_bar == 0
    atoms.set_cell(0.88 * atoms.cell, scale_atoms=True)
    own = potential.predict(atoms)
    assert 0 < own.least_bar <= corrected.get_property("uncertainty", atoms) < np.inf
    unsure = corrected.model.results([atoms], [replace(own, least_bar=1e6)])
    assert unsure.get("uncertainty") == pytest.approx(1e6)


def copper(count, seed):
    rng = np.random.default_rng(SEED + seed)
    frames = []
    for _ in range(count):
        atoms = bulk("Cu", cubic=True, a=rng.uniform(3.55, 3.67)) * 2
        atoms.rattle(rng.uniform(0.02, 0.1), rng=rng)
        frames.append(labelled(atoms, EMT()))
    return frames


@pytest.fixture(scope="module")
def from_pairs():
    """A poor base, without which the labels would be easier to learn."""
    base = CalculatorPotential(LennardJones(sigma=2.33, epsilon=0.15, rc=6, smooth=True))
    potential = CorrectedPotential(base, seed=SEED).fit(frames := copper(12, 0), max_steps=60)
    return UncertainCalculator(potential).calibrate(frames)


def test_a_surface_energy_settles_as_the_slab_grows(from_pairs):
    def surface_energy(calc, layers):
        slab = fcc111("Cu", (1, 1, layers), a=3.6, vacuum=8)
        inside = layers * calc.get_potential_energy(bulk("Cu", a=3.6))
        area = 2 * slab.cell.area(2) / units.m**2
        return (calc.get_potential_energy(slab) - inside) / units.J / area

    thin, thick = (surface_energy(from_pairs, layers) for layers in (32, 64))
    assert thin == pytest.approx(thick, abs=1e-6)
    assert thick == pytest.approx(surface_energy(EMT(), 64), abs=0.4)
    test = copper(5, 1)
    potential = from_pairs.potential
    assert force_mae(potential, test) < 0.2 * force_mae(potential.base, test)


def test_the_energy_bars_cover_vacancies_and_surfaces(from_pairs):
    crystals = [bulk("Cu", cubic=True, a=3.6) * 2, copper(1, 2)[0]]
    slabs = [fcc111("Cu", (2, 2, layers), a=3.6, vacuum=8) for layers in (4, 16)]
    for atoms in [own[1:] for own in crystals] + slabs:
        error = from_pairs.get_potential_energy(atoms) - EMT().get_potential_energy(atoms)
        assert abs(error) < from_pairs.get_property("uncertainty", atoms)


def test_parts_beyond_the_cutoff_add_up(water_frames):
    base = CalculatorPotential(LennardJones(sigma=0.85, epsilon=0.1, rc=3, smooth=True))
    potential = CorrectedPotential(base, seed=SEED).fit(water_frames[:8], max_steps=20)
    near = water_frames[10].copy()
    far = molecule("H2O2")
    far.translate([9, 0, 0])
    own = potential.correction
    parts = [potential.predict(atoms) for atoms in (near, far)]
    shares = own.fading.faded(own.network, near + far, own.offsets[(near + far).numbers])[1]
    assert own.strength * (shares[:3].min() - shares[3:].max()) > 0
    both = potential.predict(near + far)
    assert both.energy == pytest.approx(parts[0].energy + parts[1].energy, abs=1e-9)
    np.testing.assert_allclose(both.forces, np.vstack([p.forces for p in parts]), atol=1e-9)


def test_far_from_the_labels_it_is_the_base(corrected):
    far = bulk("Pt", a=3.0, cubic=True)
    far.rattle(0.1, seed=SEED)
    forces = rough().get_forces(far)
    assert abs(corrected.get_forces(far) - forces).max() < 0.02 * abs(forces).max()


def test_a_base_that_is_right_is_left_alone(alloy_sets):
    rng = np.random.default_rng(SEED)
    noisy = [
        labelled(a, EMT(), forces=a.get_forces() + rng.normal(0, 0.05, (8, 3)))
        for a in alloy_sets[0][:5]
    ]
    potential = CorrectedPotential(CalculatorPotential(EMT()), seed=SEED).fit(noisy, max_steps=60)
    assert force_mae(potential, alloy_sets[2][:5]) < 1e-9


def test_a_placeholder_energy_sets_no_offset_and_is_not_scored(alloy_sets):
    frames = [labelled(atoms, EMT()) for atoms in alloy_sets[0][:6]]
    frames[0].calc.results["energy"] += 50
    frames[0].info["config_energy_weight"] = 0
    potential = CorrectedPotential(CalculatorPotential(EMT()), seed=SEED).fit(frames, max_steps=10)
    truth = frames[1].get_potential_energy()
    assert potential.predict(frames[1]).energy == pytest.approx(truth, abs=0.2)
    assert (potential.held_out.folds >= 0).tolist() == [False] + [True] * 5


def test_it_is_a_full_backend(corrected, alloy_sets, tmp_path):
    corrected.save(tmp_path / "corrected.uq")
    calc = UncertainCalculator.load(tmp_path / "corrected.uq", calculator=rough())
    (a, b) = alloy_sets[2][:2]
    assert calc.get_property("uncertainty", a) == pytest.approx(
        corrected.get_property("uncertainty", a)
    )
    found = energy_difference(calc, a, b)
    truth = a.get_potential_energy() - b.get_potential_energy()
    assert abs(found.value - truth) < 3 * found.uncertainty < 1
    stress = propagate(calc, lambda own: own.get_stress(a)[0], members=4)
    assert abs(stress.value - a.get_stress()[0]) < 3 * stress.uncertainty < 0.1
    with pytest.raises(InputError, match="other weights"):
        UncertainCalculator.load(
            tmp_path / "corrected.uq", calculator=LinearCombinationCalculator([EMT()], [1.0])
        )
    options = {"oracle": EMT, "fit_options": {"max_steps": 20}}
    learner = ActiveLearner(
        calc, training=alloy_sets[0][:24], directory=tmp_path / "run", **options
    )
    assert learner.relax(a).converged


@pytest.mark.slow
def test_it_learns_during_md_until_fresh_runs_meet_the_tolerance(corrected, alloy_sets, tmp_path):
    start = alloy_sets[2][0].copy()
    start.symbols[0] = "Au"  # on its own alloy, the model may need no label at all
    options = {"oracle": EMT, "fit_options": {"max_steps": 20}}
    learner = ActiveLearner(corrected, training=alloy_sets[0][:24], directory=tmp_path, **options)
    guard = Guard(tolerance=0.3)
    summary = learner.learn_from_md(Thermostat(2000, 5), start, steps=200, guard=guard)
    assert (summary.finished, summary.steps) == (True, 200), summary
    assert sum(atoms.info["role"] == "training" for atoms in learner.labelled) > 5
    assert learner.calculator.potential.fingerprint != corrected.potential.fingerprint


def test_a_model_file_is_an_oracle_whose_bars_name_the_teacher(
    model_path, gold_pool, tmp_path, monkeypatch
):
    monkeypatch.chdir(model_path.parent)
    oracles._load_model.cache_clear()
    learner = ActiveLearner(
        oracle=model_path.name, directory=tmp_path, fit_options={"max_steps": 5}
    )
    summary = learner.learn_from_pool([atoms.copy() for atoms in gold_pool[1:80:2]], 1, 24)
    assert oracles._load_model.cache_info().misses == 1
    teacher = UncertainCalculator.load(model_path)
    first = learner.labelled[0]
    np.testing.assert_allclose(first.get_forces(), teacher.get_forces(first))
    assert "only the gap to that teacher" in str(summary)
    with pytest.warns(AseUqWarning, match=r"labels of a model \(alloy.uq\)"):
        teacher.calibrate(learner.labelled)


def test_from_the_shell(alloy_sets, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ase.io.write("few.traj", [labelled(atoms, rough()) for atoms in alloy_sets[0][:10]])
    assert main(["train", "few.traj", "--base", "emt", "--max-steps", "60", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["error_over_base"] < 0.5
    assert results["calibration_structures"] == 10
    assert main(["predict", "model.uq", "few.traj", "--calculator", "emt"]) == 0
