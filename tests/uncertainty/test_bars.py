import numpy as np
import pytest
from ase.calculators.emt import EMT
from chance import assert_fits, assert_mean_coverage, recalibrated
from helpers import SEED, each_backend, labelled, with_labels

from ase_uq import (
    AseUqWarning,
    InputError,
    NotCalibratedError,
    UncertainCalculator,
    evaluate,
)
from ase_uq.uncertainty.latent.space import LatentSpace

BARS = ("uncertainty", "force_uncertainty", "latent_distance", "out_of_distribution", "novelty")


def covered(calc, frames):
    """Return whether each energy, and each atom's force, lies inside its bar."""
    energies = []
    forces = []
    for atoms in frames:
        error = abs(calc.get_potential_energy(atoms) - atoms.get_potential_energy())
        energies.append(error <= calc.get_property("uncertainty", atoms) * (1 + 1e-9))
        errors = np.linalg.norm(calc.get_forces(atoms) - atoms.get_forces(), axis=1)
        forces.append(errors <= calc.get_property("force_uncertainty", atoms) * (1 + 1e-9))
    return np.array(energies), np.array(forces)


@pytest.mark.parametrize(("alpha", "rank"), [(0.1, 136), (0.32, 103), (0.05, 144)])
def test_bars_cover_exactly_the_conformal_rank_of_the_calibration_set(
    calc, alloy_sets, alpha, rank
):
    calc.calibrate(alloy_sets[1], scale="latent").set(alpha=alpha, force_coverage="structure")
    energies, forces = covered(calc, alloy_sets[1])
    assert energies.sum() == forces.all(axis=1).sum() == rank


@pytest.mark.parametrize(("alpha", "rank"), [(0.1, 36), (0.32, 28), (0.05, 38)])
def test_known_errors_give_the_bar_of_their_conformal_rank(known_errors, alloy_sets, alpha, rank):
    calc = known_errors(0.001 * np.random.default_rng(SEED).permutation(np.arange(1, 40)))
    calc.set(alpha=alpha, force_coverage="structure")
    atoms = alloy_sets[2][0].repeat((1, 2, 1))
    assert calc.get_property("uncertainty", atoms) == pytest.approx(16 * 0.001 * rank)
    np.testing.assert_allclose(calc.get_property("force_uncertainty", atoms), 0.001 * rank)


@pytest.mark.parametrize(
    ("backend", "scale"), [("gmp", "auto"), ("gmp", "latent"), ("gmp", "element"), ("ibuq", "auto")]
)
def test_bars_cover_new_structures_for_each_element(calc, alloy_sets, scale):
    calc.calibrate(alloy_sets[1], scale=scale)
    shares = []
    silver_shares = []
    for copy, test in recalibrated(calc, alloy_sets[1] + alloy_sets[2], 8):
        found = evaluate(copy, test)
        shares.append([found.energy.bar.coverage, found.forces.by_element["Cu"].bar.coverage])
        silver_shares.append(found.forces.by_element["Ag"].bar.coverage)
    scores = copy.quantiles.count
    with_silver = 2 / 3
    assert_mean_coverage(shares, scores, len(test))
    assert_mean_coverage(silver_shares, with_silver * scores, with_silver * len(test))
    energies, forces = covered(copy, test)
    assert found.energy.bar.coverage == pytest.approx(energies.mean())
    assert found.forces.bar.coverage == pytest.approx(forces.mean())


def test_the_cutoffs_flag_a_tenth_of_good_data_and_all_bad(calc, alloy_sets, copper):
    calc.calibrate(calibration := alloy_sets[1], scale="latent")
    assert sum(calc.get_property("out_of_distribution", a) for a in calibration) == 150 - 136
    novelty = np.array([calc.get_property("novelty", atoms) for atoms in calibration])
    assert np.mean(novelty > 1) == pytest.approx(0.1, abs=0.005)
    assert calc.get_property("out_of_distribution", copper) is False
    copper.set_cell(copper.cell * 0.85, scale_atoms=True)
    assert calc.get_property("out_of_distribution", copper) is True


def test_novelty_finds_one_bad_atom_among_many(calc, copper):
    large = copper.repeat((2, 4, 4))
    large.positions[100] += [0.8, 0.7, 0]
    novelty = calc.get_property("novelty", large)
    assert novelty[100] > 3 > np.quantile(novelty, 0.9)


@each_backend
def test_a_k_fold_cell_has_k_times_the_energy_bar_and_the_same_force_bars(calc, copper):
    one = {name: calc.get_property(name, copper) for name in BARS}
    assert 0 < one["uncertainty"] < 0.1
    triple = copper.repeat((1, 3, 1))
    triple.rotate(37, (1, 2, 3), rotate_cell=True)
    assert calc.get_property("uncertainty", triple) == pytest.approx(3 * one["uncertainty"])
    bars = calc.get_property("force_uncertainty", triple)
    np.testing.assert_allclose(bars, np.tile(one["force_uncertainty"], 3), 1e-6)
    calc.set(energy_score="total")
    assert calc.get_property("uncertainty", triple) == pytest.approx(one["uncertainty"])


@each_backend
def test_an_unseen_element_gets_infinite_bars_and_finite_rankings(calc, copper):
    copper.symbols[3] = "Au"
    assert calc.get_property("uncertainty") == np.inf
    assert np.isinf(calc.get_property("force_uncertainty")).tolist() == [i == 3 for i in range(8)]
    assert calc.get_property("out_of_distribution")
    for name in ("energy", "forces", "latent_distance", "novelty"):
        assert np.isfinite(calc.get_property(name)).all()
    calc.set(unseen_elements="distance")
    assert np.isfinite(
        [calc.get_property("uncertainty"), *calc.get_property("force_uncertainty")]
    ).all()
    assert calc.get_property("novelty")[3] > 1


def test_a_rare_element_uses_the_pooled_quantile(calc, alloy_sets):
    pure = [atoms for atoms in alloy_sets[1] if "Ag" not in atoms.symbols]
    mixed = [atoms for atoms in alloy_sets[1] if "Ag" in atoms.symbols]
    for count, pooled in ((3, True), (30, False)):
        factors = calc.calibrate(pure + mixed[:count]).quantiles.forces
        assert (factors[47] == factors[1]) == pooled


def test_a_bare_call_answers_for_the_attached_atoms_as_they_are_now(calc, copper, alloy_sets):
    first = calc.get_property("uncertainty")
    copper.rattle(0.1, seed=SEED + 5)
    calc.get_property("uncertainty", alloy_sets[2][0])
    assert (
        first != calc.get_property("uncertainty") == calc.get_property("uncertainty", copper.copy())
    )


def test_alpha_acts_at_once_and_an_impossible_one_changes_nothing(calc, copper):
    wide = calc.get_property("uncertainty")
    calc.set(alpha=0.5)
    narrow = calc.get_property("uncertainty")
    with pytest.raises(InputError, match=r"at least 999, and there are 100 \(50 more fitted"):
        calc.set(alpha=0.001)
    assert calc.get_property("uncertainty") == narrow < wide
    assert calc.parameters["alpha"] == 0.5


def test_bars_are_computed_only_when_asked_for_and_only_once(calc, copper, monkeypatch):
    calls = []
    search = LatentSpace.atom_distances
    monkeypatch.setattr(LatentSpace, "atom_distances", lambda *a: calls.append(1) or search(*a))
    copper.get_forces()
    calc.get_property("latent_distance")
    assert not calls
    calc.get_property("uncertainty")
    calc.get_property("novelty")
    calc.get_property("force_uncertainty")
    assert len(calls) == 1


def test_a_calibration_belongs_to_one_set_of_weights_and_one_scale(calc, copper, alloy_sets):
    training, calibration, _ = alloy_sets
    before = copper.get_potential_energy()
    calc.set(neighbors=3)
    with pytest.raises(NotCalibratedError, match="neighbors was changed"):
        calc.get_property("uncertainty")
    calc.set(neighbors=10)
    calc.potential.fit(training, max_steps=5)
    assert copper.get_potential_energy() != before
    with pytest.raises(NotCalibratedError, match="retrained"):
        calc.get_property("uncertainty")
    assert 0 < calc.calibrate(calibration, training=training).get_property("uncertainty") < np.inf


@pytest.mark.parametrize("name", BARS)
def test_a_bar_before_calibration_is_refused(calc, copper, name):
    copper.calc = UncertainCalculator(calc.potential)
    assert np.isfinite(copper.get_potential_energy())
    with pytest.raises(NotCalibratedError, match="not calibrated yet"):
        copper.calc.get_property(name)


def test_bad_calibration_sets_are_refused_and_the_old_calibration_stays(calc, copper, alloy_sets):
    training, calibration, _ = alloy_sets
    before = calc.get_property("uncertainty")
    reordered = labelled(training[4][::-1], EMT())
    for frames, message in (
        (calibration[:8], "at least 9, and there are 8"),
        ([*calibration[:20], reordered], "frame 20 is also in the training set"),
        ([*calibration[:20], calibration[20].copy()], "frame 20: the energy label is missing"),
    ):
        for known in (training, None):
            with pytest.raises(InputError, match=message):
                calc.calibrate(frames, training=known)
    assert calc.get_property("uncertainty") == before


def test_without_force_labels_there_is_an_energy_bar_only(calc, copper, alloy_sets):
    calc.calibrate([with_labels(a, energy=a.get_potential_energy()) for a in alloy_sets[1]])
    assert 0 < calc.get_property("uncertainty") < 0.1
    assert "force_uncertainty" not in calc.snapshot().arrays
    with pytest.raises(InputError, match="with force labels"):
        calc.get_property("force_uncertainty")


def test_without_a_training_set_part_of_the_data_gives_reference_and_offsets(calc, alloy_sets):
    def shifted(atoms):
        energy = atoms.get_potential_energy() - 2.0 * len(atoms) + 5.0 * atoms.symbols.count("Ag")
        return with_labels(atoms, energy=energy, forces=atoms.get_forces())

    fresh = UncertainCalculator(calc.potential)
    with pytest.warns(AseUqWarning, match="75 of the 150 structures were set aside"):
        fresh.calibrate(map(shifted, alloy_sets[1]))
    evaluation = evaluate(fresh, map(shifted, alloy_sets[2]))
    assert evaluation.energy.mae < 0.01
    assert_fits(evaluation.energy.bar, fresh.quantiles.count, 300)


@pytest.mark.parametrize(
    "setting", [{"alpha": 90}, {"alpha": "0.1"}, {"neighbors": 0}, {"scale": "x"}, {"aplha": 0.1}]
)
def test_bad_settings_are_named(calc, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        calc.set(**setting)


def test_another_charge_state_and_moved_training_copies_are_noticed(calc, alloy_sets):
    ions = [labelled(atoms, EMT()) for atoms in alloy_sets[1][:12]]
    for atoms in ions:
        atoms.info["charge"] = -1
    with pytest.raises(InputError, match=r"charge -1\.0, against 0\.0 in the training data"):
        calc.calibrate(ions)
    moved = [atoms.copy() for atoms in alloy_sets[0][:12]]
    for atoms in moved:
        atoms.translate(1.0)
        atoms.wrap()
    with pytest.warns(AseUqWarning, match="12 of the 12 calibration structures look like moved"):
        calc.calibrate([labelled(atoms, EMT()) for atoms in moved])
