"""What the data cannot determine has an infinite energy bar, and nothing else has."""

import json
import warnings

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111, molecule
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from helpers import SEED, labelled, with_labels

from ase_uq import (
    CalculatorPotential,
    GMPPotential,
    Guard,
    InputError,
    UncertainCalculator,
    energy_difference,
    propagate,
    thermal_average,
)
from ase_uq.cli import main
from ase_uq.errors import NearCopiesWarning
from ase_uq.structures.ions import may_be_ions

ZEROS = {"Cu": -3.7, "Ag": -2.7}


def alloy(silver, seed):
    """Eight atoms, with EMT's labels on another energy zero."""
    rng = np.random.default_rng(SEED + seed)
    atoms = bulk("Cu", a=rng.uniform(3.8, 3.9), cubic=True).repeat((2, 1, 1))
    atoms.symbols[rng.permutation(8)[:silver]] = "Ag"
    atoms.rattle(rng.uniform(0.02, 0.1), rng=rng)
    energy = EMT().get_potential_energy(atoms) + sum(map(ZEROS.get, atoms.symbols))
    return labelled(atoms, EMT(), energy=energy)


def halves(count, first):
    return [alloy(4, seed) for seed in range(first, first + count)]


@pytest.fixture(scope="module")
def network():
    return GMPPotential(hidden=(16, 16), seed=SEED).fit(halves(30, 0), max_steps=100)


@pytest.fixture(params=["own", "wrapped"])
def one_ratio(request, network):
    if request.param == "own":
        return UncertainCalculator(network).calibrate(halves(20, 100), halves(30, 0))
    return UncertainCalculator(CalculatorPotential(EMT(asap_cutoff=True))).calibrate(
        halves(30, 100)
    )


def test_a_composition_outside_the_span_has_an_infinite_energy_bar(one_ratio, tmp_path):
    one_ratio.save(tmp_path / "model.uq")
    given = one_ratio.potential.supplied().calculators
    loaded = UncertainCalculator.load(tmp_path / "model.uq", calculator=given or None)
    known, larger, other = loaded.predict([alloy(4, 200), alloy(4, 200) * 2, alloy(3, 200)])
    assert known.uncertainty < 2
    assert larger.uncertainty == pytest.approx(8 * known.uncertainty, rel=1e-3)
    assert known.uncertainty_cause is None
    assert other.uncertainty == np.inf
    assert other.out_of_distribution
    assert "Cu5 Ag3" in other.uncertainty_cause
    assert other.snapshot().info["uncertainty_cause"] == other.uncertainty_cause
    assert loaded.get_property("uncertainty_cause", other.atoms) == other.uncertainty_cause
    assert np.isfinite([*other.force_uncertainty, other.stress_uncertainty]).all()


def test_a_guard_on_forces_does_not_mind_the_composition(one_ratio):
    atoms = alloy(3, 200).copy()
    atoms.calc = one_ratio
    assert Guard(tolerance=100).objection(atoms) is None
    assert "Cu5 Ag3" in Guard(max_uncertainty=100).objection(atoms).cause


def test_a_difference_keeps_its_bar_where_the_unknown_part_cancels(one_ratio):
    swapped = energy_difference(one_ratio, alloy(3, 200), alloy(4, 201))
    assert swapped.uncertainty == np.inf
    assert "Cu1 Ag-1" in swapped.basis
    for final, initial in (
        ([alloy(3, 200)], [alloy(3, 201)]),
        ([alloy(3, 200), alloy(5, 201)], [alloy(4, 202), alloy(4, 203)]),
    ):
        found = energy_difference(one_ratio, final, initial)
        truth = sum(a.get_potential_energy() for a in final)
        truth -= sum(a.get_potential_energy() for a in initial)
        assert abs(found.value - truth) / 3 < found.uncertainty < 20


def test_judging_by_distance_alone_drops_the_rule(one_ratio):
    one_ratio.set(unseen_elements="distance")
    assert np.isfinite(one_ratio.get_property("uncertainty", alloy(3, 200)))


def test_calibrating_on_the_other_composition_bounds_it(network):
    frames = [alloy(2, seed) for seed in range(300, 340)]
    calc = UncertainCalculator(network).calibrate(frames[:20], halves(30, 0))
    errors = [
        abs(r.energy - r.atoms.get_potential_energy()) / r.uncertainty
        for r in calc.predict(frames[20:])
    ]
    assert 0.3 < np.median(errors) < 1.1
    assert calc.get_property("uncertainty", alloy(3, 200)) == np.inf
    assert np.isfinite(energy_difference(calc, frames[20], alloy(4, 200)).uncertainty)


def test_a_function_is_unbounded_only_where_it_rests_on_the_open_energy(network):
    calc = UncertainCalculator(network).calibrate(halves(20, 100), halves(30, 0))
    first = alloy(3, 200)
    second = alloy(3, 201)
    half = alloy(4, 202)

    def function(calculator):
        energies = list(map(calculator.get_potential_energy, (first, second, half)))
        force = calculator.get_forces(first)[0, 0]
        return [energies[0] - energies[1], force, energies[0] - energies[2]]

    assert np.isinf(propagate(calc, function, members=4).uncertainty).tolist() == [0, 0, 1]
    run = [alloy(3, 200).copy() for _ in range(20)]
    for seed, atoms in enumerate(run):
        atoms.rattle(0.001, seed)
    mean = thermal_average(
        calc, run, lambda a: [a.get_potential_energy(), a.get_stress()[0]], temperature=3000
    )
    assert np.isinf(mean.uncertainty).tolist() == [1, 0]


def test_isolated_atoms_bound_a_composition_only_loosely():
    lone = {s: EMT().get_potential_energy(Atoms(s)) + zero for s, zero in ZEROS.items()}
    potential = GMPPotential(hidden=(16, 16), reference_energies=lone, seed=SEED)
    potential.fit(halves(30, 0), max_steps=100)
    calc = UncertainCalculator(potential).calibrate(halves(20, 100), halves(30, 0))
    (result,) = calc.predict([alloy(3, 200)])
    assert abs(result.energy - result.atoms.get_potential_energy()) < result.uncertainty < 20


def test_the_commands_on_an_alloy_of_one_ratio(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    one, other, lone = (
        str(data / f"cases/alloy-{name}.extxyz")
        for name in ("one-ratio", "other-ratio", "foreign-atoms")
    )
    train = ["-o", "m.uq", "--max-steps", "30", "--hidden", "16", "16"]
    assert main(["train", one, lone, *train]) == 1
    assert "cannot be of the same level of theory" in capsys.readouterr().err
    assert main(["train", one, *train]) == 0
    capsys.readouterr()
    assert main(["predict", "m.uq", other, "--json", "-o", "out.extxyz"]) == 0
    first, *others = json.loads(capsys.readouterr().out)["frames"]
    assert first["uncertainty"] < 5
    assert [row["uncertainty"] for row in others] == [None] * 4
    assert all("no combination" in row["uncertainty_cause"] for row in others)
    assert "no combination" in ase.io.read("out.extxyz").info["uncertainty_cause"]


def test_python_refuses_isolated_atoms_of_another_energy_zero():
    lone = [with_labels(Atoms(symbol), energy=-80.0) for symbol in ZEROS]
    with pytest.raises(InputError, match="same level of theory"):
        GMPPotential().fit(halves(5, 0) + lone, max_steps=1)


class Pair(Calculator):
    """Two atoms with a repulsion and this product of charges. Beyond ``reach`` it is flat."""

    implemented_properties = ("energy", "forces")

    def __init__(self, charges, reach=np.inf):
        super().__init__(charges=charges, reach=min(reach, 1e9))

    def calculate(self, atoms=None, properties=None, system_changes=None):
        super().calculate(atoms)
        vector = atoms.get_distance(0, 1, vector=True)
        length = np.linalg.norm(vector)
        r = min(length, self.parameters.reach)
        coulomb = 14.4 * self.parameters.charges
        slope = (-1200 / 0.32 * np.exp(-r / 0.32) + coulomb / r**2) * (r == length)
        forces = np.outer([1, -1], slope * vector / length)
        self.results = {"energy": 1200 * np.exp(-r / 0.32) - coulomb / r, "forces": forces}


def salt(distance):
    return Atoms("NaCl", [(0, 0, 0), (0, 0, distance)])


def short_sighted(charges, farthest):
    """A model that sees 5.5 Å, calibrated on pairs that lie up to ``farthest`` apart."""
    distances = np.random.default_rng(SEED).permutation(np.linspace(2, farthest, 80))
    frames = [labelled(salt(r), Pair(charges)) for r in distances]
    calc = UncertainCalculator(CalculatorPotential(Pair(charges, reach=5.5)))
    # Beyond the cutoff, all pairs look alike.
    with warnings.catch_warnings(action="ignore", category=NearCopiesWarning):
        return calc.calibrate(frames[:40], frames[40:])


@pytest.mark.parametrize("farthest", [5, 7])
def test_ions_beyond_the_data_are_unbounded_and_stop_a_guard(farthest):
    calc = short_sighted(1, farthest)
    far = salt(30)
    far.calc = calc
    assert calc.get_property("uncertainty", far) == np.inf
    assert "may be charged" in calc.get_property("uncertainty_cause", far)
    assert np.isfinite(calc.get_property("force_uncertainty", far)).all()
    assert "may be charged" in Guard(tolerance=1e6).objection(far).cause
    assert energy_difference(calc, far, salt(2.4)).uncertainty == np.inf
    assert energy_difference(calc, far, salt(20)).uncertainty == np.inf
    turned = far.copy()
    turned.rotate(40, "x")
    assert np.isfinite(energy_difference(calc, far, turned).uncertainty)


def test_gaps_that_calibration_has_seen_get_a_bar_that_covers():
    calc = short_sighted(1, 9)
    error = calc.get_potential_energy(salt(7)) - Pair(1).get_potential_energy(salt(7))
    assert abs(error) < calc.get_property("uncertainty", salt(7)) < 5


def test_data_that_show_no_interaction_bound_any_gap():
    calc = short_sighted(0, 9)
    far = salt(30)
    far.calc = calc
    assert calc.get_property("uncertainty", far) < 0.01
    assert Guard().objection(far) is None


def test_a_desorbing_molecule_and_a_slabs_images_do_not_stop_a_guard():
    def covered(height, seed):
        slab = fcc111("Cu", (2, 2, 2), vacuum=12, periodic=True)
        add_adsorbate(slab, molecule("NO"), height, "ontop", mol_index=1)
        slab.rattle(0.05, seed=SEED + seed)
        return slab

    frames = [labelled(covered(2.0, seed), EMT()) for seed in range(24)]
    calc = UncertainCalculator(CalculatorPotential(EMT(asap_cutoff=True))).calibrate(frames)
    bound = covered(2.0, 50)
    gone = covered(9.0, 50)
    assert np.isfinite(calc.get_property("uncertainty", bound))
    assert calc.get_property("uncertainty", gone) == np.inf
    for atoms in (bound, gone):
        atoms.calc = calc
        assert Guard(tolerance=1e6).objection(atoms) is None


def test_data_on_other_fragments_do_not_bound_a_pair_of_ions():
    def both(r):
        return labelled(salt(min(r, 2 + r / 10)), Pair(1)), labelled(
            Atoms("LiF", salt(r).positions), Pair(0)
        )

    frames = [atoms for r in np.random.default_rng(SEED).uniform(2, 10, 40) for atoms in both(r)]
    calc = UncertainCalculator(CalculatorPotential(Pair(0, reach=5.5)))
    with warnings.catch_warnings(action="ignore", category=NearCopiesWarning):
        calc.calibrate(frames[:40], frames[40:])
    assert np.isfinite(calc.get_property("uncertainty", Atoms("LiF", salt(6).positions)))
    assert calc.get_property("uncertainty", salt(6)) == np.inf


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1], [1, 2, 0]])
def test_a_spectator_does_not_hide_a_change_in_the_gap_between_ions(order):
    calc = short_sighted(1, 5)
    near, far = ((salt(r) + Atoms("Na", [(40, 0, 0)]))[order] for r in (6, 12))
    assert energy_difference(calc, far, near).uncertainty == np.inf


def test_neutral_fragments_cancel_but_for_their_dipoles(calc):
    near, far = (Atoms("Cu2", salt(r).positions) for r in (5.6, 9))
    assert calc.get_property("uncertainty", far) == np.inf
    assert 0.01 < energy_difference(calc, far, near).uncertainty < 0.1


def test_a_cohesive_energy_is_covered_without_an_isolated_atom(calc):
    atom = Atoms("Cu")
    crystal = bulk("Cu", a=3.62)
    found = energy_difference(calc, atom, crystal)
    truth = EMT().get_potential_energy(atom) - EMT().get_potential_energy(crystal)
    assert abs(found.value - truth) < found.uncertainty < np.inf


IONS = "Na Cl, NH4 CH3COO, H3O OH, Ca SO4, Mg O, Na Na15Cl16, Cl Na16Cl15, MgH12O6 Cl, C2H10N2 SO4"
NEUTRAL = (
    "H2O H2O, Cu36 CO, Cu36OH H, Na Na, K Cs, NaCl NaCl, Mg16O16 H2O, Na16 O2, Ar Cl, HF CO2, "
    "C2H5O H, Cu8O4H NO, Pt8 NO OH, Ti16O32H OH, Si32H CH3, C32H OH, Pt8 H2O2"
)


@pytest.mark.parametrize("formulas", f"{IONS}, {NEUTRAL}".split(", "))
def test_which_fragments_may_be_ions(formulas):
    fragments = [Atoms(formula).numbers for formula in formulas.split()]
    assert may_be_ions(fragments) == (formulas in IONS.split(", "))
