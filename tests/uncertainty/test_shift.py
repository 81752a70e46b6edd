"""The default bars outside the calibration data, against EMT."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.emt import EMT
from ase.md.nose_hoover_chain import IsotropicMTKNPT
from chance import assert_fits, least_coverage
from helpers import SEED, labelled, with_labels
from samples import rattled
from scipy.sparse.csgraph import connected_components
from scipy.spatial.transform import Rotation

from ase_uq import (
    CalculatorPotential,
    DropoutPotential,
    GMPPotential,
    Guard,
    IBUQPotential,
    InputError,
    UncertainCalculator,
    energy_difference,
    evaluate,
)


def thermal(atoms, count, seed):
    rng = np.random.default_rng(SEED + seed)
    frames = []
    for _ in range(count):
        own = atoms.copy()
        own.rattle(0.06, rng=rng)
        frames.append(labelled(own, EMT()))
    return frames


def nickel(size=2, scale=1.0):
    return bulk("Ni", a=3.5 * scale, cubic=True).repeat(size)


@pytest.fixture(scope="module")
def narrow():
    """Nickel in one cell, which the rule of the bars was not fitted on."""
    training = thermal(nickel(), 40, 0)
    calibration = thermal(nickel(), 30, 1)
    return GMPPotential(seed=SEED).fit(training, max_steps=400), training, calibration


@pytest.fixture(scope="module")
def metal(narrow):
    return UncertainCalculator(narrow[0]).calibrate(narrow[2], narrow[1])


WIDEST = 100
"""Times the width that would just cover."""
SHIFTS = {
    "larger": nickel(3),
    "wider": nickel(scale=1.03),
    "vacancy": nickel()[1:],
    "slab": fcc111("Ni", (3, 3, 4), 3.5, vacuum=6, periodic=True),
}


@pytest.mark.parametrize("name", SHIFTS)
def test_bars_hold_on_what_the_data_never_showed(metal, name):
    frames = thermal(SHIFTS[name], 6, 2)
    found = evaluate(metal, frames)
    assert found.energy.bar.coverage >= 0.8
    assert found.forces.bar.coverage >= 0.8
    assert min(found.energy.bar.needed_factor, found.forces.bar.needed_factor) > 1 / WIDEST
    errors = [abs(metal.get_stress(atoms) - atoms.get_stress()).max() for atoms in frames]
    bars = [metal.get_property("stress_uncertainty", atoms) for atoms in frames]
    assert 1 / WIDEST < np.median(np.divide(errors, bars)) < 1.5


def test_a_scale_that_is_named_stays_as_it_is(narrow, metal):
    plain = UncertainCalculator(narrow[0], scale="latent").calibrate(narrow[2], narrow[1])
    frames = thermal(SHIFTS["wider"], 6, 2)
    assert evaluate(plain, frames).energy.bar.coverage < 0.5
    for name in ("latent_distance", "out_of_distribution"):
        assert plain.get_property(name, frames[0]) == metal.get_property(name, frames[0])
    ratios = [
        plain.get_property("uncertainty", a) / plain.get_property("latent_distance", a)
        for a in frames
    ]
    np.testing.assert_allclose(ratios, ratios[0])


@pytest.mark.parametrize("kind", ["ibuq", "dropout", "wrapped"])
@pytest.mark.slow
def test_every_backend_sees_a_change_of_density(narrow, kind):
    network, training, calibration = narrow
    potential = {
        "ibuq": lambda: IBUQPotential.from_gmp(network, training),
        "dropout": lambda: DropoutPotential(seed=SEED).fit(training, max_steps=150),
        "wrapped": lambda: CalculatorPotential(UncertainCalculator(network)),
    }[kind]()
    calc = UncertainCalculator(potential).calibrate(calibration[:12], training)
    bar = evaluate(calc, thermal(SHIFTS["wider"], 6, 2)).energy.bar
    assert bar.coverage >= 0.8
    assert bar.needed_factor > 1 / WIDEST


def test_inside_the_data_they_stay_conformal_and_sharp(metal):
    found = evaluate(metal, thermal(nickel(), 80, 3))
    assert_fits(found.forces.bar, 30, 80, widest=1.5)
    assert_fits(found.energy.bar, 30, 80, widest=3)


def test_a_defect_is_not_diluted_by_its_cell(metal):
    crystal = thermal(nickel(), 1, 4)[0]
    added = []
    for size in (2, 4):
        whole = crystal.repeat(size)
        bars = [metal.results_of(atoms).bars.estimates.shares.sum() for atoms in (whole, whole[1:])]
        added.append(bars[1] - bars[0])
    error = metal.get_potential_energy(whole[1:]) - metal.get_potential_energy(whole)
    error -= EMT().get_potential_energy(whole[1:]) - EMT().get_potential_energy(whole)
    assert added[1] > 0.8 * added[0]
    assert added[1] > 0.5 * abs(error)


def test_bars_do_not_depend_on_how_a_structure_is_written(metal, tmp_path):
    atoms = thermal(SHIFTS["vacancy"], 1, 5)[0].copy()
    order = np.random.default_rng(SEED).permutation(len(atoms))
    other = atoms.copy()
    other.set_cell(Rotation.random(rng=0).apply(np.array(atoms.cell)), scale_atoms=True)
    other = other[order]
    metal.save(tmp_path / "metal.uq")
    loaded = UncertainCalculator.load(tmp_path / "metal.uq")
    first, second, double = loaded.predict([atoms, other, atoms.repeat((2, 1, 1))])
    assert first.uncertainty == pytest.approx(metal.get_property("uncertainty", atoms), rel=1e-5)
    assert second.uncertainty == pytest.approx(first.uncertainty, rel=1e-4)
    assert double.uncertainty == pytest.approx(2 * first.uncertainty, rel=1e-4)
    np.testing.assert_allclose(second.force_uncertainty, first.force_uncertainty[order], rtol=1e-4)


def test_fragments_are_counted_as_scipy_counts_them(metal):
    rng = np.random.default_rng(SEED)
    gases = [Atoms("Ni25", rng.uniform(0, side, (25, 3))) for side in (10, 18, 25, 35)]
    expected = [connected_components(atoms.get_all_distances() < 5.5)[0] for atoms in gases]
    firsts = metal.model.predict(gases).bars.signals.fragments.reshape(4, 25)
    assert [len(set(row)) for row in firsts.tolist()] == expected


@pytest.mark.slow
def test_a_dimer_that_is_pulled_apart_does_not_fall_silent():
    def dimer(gap):
        second = molecule("N2")
        second.translate((gap, 0, 0))
        return molecule("N2") + second

    training = thermal(dimer(2.2), 60, 0)
    calibration = thermal(dimer(2.2), 20, 1)
    calc = UncertainCalculator(GMPPotential(seed=SEED).fit(training, max_steps=300))
    calc.calibrate(calibration, training)
    assert calc.get_property("uncertainty", dimer(8)) == np.inf
    for gap in (3, 4, 5):
        error = calc.get_potential_energy(dimer(gap)) - EMT().get_potential_energy(dimer(gap))
        assert abs(error) < 2 * calc.get_property("uncertainty", dimer(gap)) < np.inf


def test_the_stress_bar_covers_all_six_components(calc, alloy_sets):
    results = list(calc.predict(alloy_sets[2]))
    held = [
        abs(own.stress - own.atoms.get_stress()).max() <= own.stress_uncertainty for own in results
    ]
    assert least_coverage(calc.quantiles.count, len(held)) <= np.mean(held) < 1
    assert results[0].stress_uncertainty < 2 * units.GPa
    assert results[0].snapshot().info["stress_uncertainty"] == results[0].stress_uncertainty
    with pytest.raises(PropertyNotImplementedError):
        calc.get_property("stress_uncertainty", Atoms("Cu2", [(0, 0, 0), (0, 0, 2.3)]))


def test_the_stress_bar_needs_stress_labels(calc, alloy_sets, copper):
    bare = [with_labels(a, energy=a.get_potential_energy()) for a in alloy_sets[1][:20]]
    with pytest.raises(InputError, match="stress labels"):
        calc.calibrate(bare).get_property("stress_uncertainty", copper)


def test_without_stress_or_other_volumes_the_cell_may_not_move(narrow):
    bare = [
        with_labels(a, energy=a.get_potential_energy(), forces=a.get_forces()) for a in narrow[2]
    ]
    atoms = narrow[2][0].copy()
    atoms.calc = UncertainCalculator(narrow[0]).calibrate(bare, narrow[1])
    dynamics = IsotropicMTKNPT(atoms, units.fs, 300, 0.0, 100 * units.fs, 1000 * units.fs)
    outcome = Guard().run(dynamics, 10)
    assert (outcome.stopped, outcome.step) == (True, 0)
    assert "one volume and no stress" in outcome.reason


@pytest.mark.parametrize("name", ["vacancy", "slab"])
def test_a_difference_grows_where_the_structure_is_unfamiliar(metal, name):
    atoms = SHIFTS[name]
    share = len(SHIFTS[name]) / 32
    found = energy_difference(metal, atoms, [(share, nickel())])
    truth = EMT().get_potential_energy(atoms) - share * EMT().get_potential_energy(nickel())
    familiar = energy_difference(metal, *thermal(nickel(), 2, 7))
    assert abs(found.value - truth) < found.uncertainty < 3 * truth
    assert found.uncertainty > 20 * familiar.uncertainty


def test_the_bar_of_a_vacancy_is_put_down_to_its_unfamiliar_atoms(metal):
    found = energy_difference(metal, SHIFTS["vacancy"], [(31 / 32, nickel())])
    assert "unlike the calibration data" in found.basis


def test_the_bar_of_a_slab_is_put_down_to_its_unfamiliar_atoms():
    """Cool frames alone leave the posterior so wide that it may be the larger part of this bar."""
    training = rattled(lambda rng: nickel(), 40, 0, 0.2)
    calibration = rattled(lambda rng: nickel(), 30, 1, 0.2)
    calc = UncertainCalculator(GMPPotential(seed=SEED).fit(training, max_steps=400))
    slab = SHIFTS["slab"]
    share = len(SHIFTS["slab"]) / 32
    found = energy_difference(calc.calibrate(calibration, training), slab, [(share, nickel())])
    truth = EMT().get_potential_energy(slab) - share * EMT().get_potential_energy(nickel())
    assert abs(found.value - truth) < found.uncertainty < 4 * truth
    assert "unlike the calibration data" in found.basis
