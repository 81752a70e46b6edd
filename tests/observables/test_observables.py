"""Bars on differences, on functions of a calculator, and on thermal averages."""

import json

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from chance import assert_mean_coverage, least_coverage, recalibrated
from helpers import SEED
from scipy.signal import lfilter

from ase_uq import (
    CalculatorPotential,
    EnsemblePotential,
    Estimate,
    GMPPotential,
    InputError,
    UncertainCalculator,
    energy_difference,
    members,
    propagate,
    thermal_average,
)
from ase_uq.cli import main
from ase_uq.dynamics import langevin
from ase_uq.observables.averages import corrected_mean
from ase_uq.uncertainty.conformal.series import sampling_error


@pytest.mark.parametrize(
    ("value", "bar", "text"),
    [
        (0.8312, 0.043, "0.83 ± 0.04"),
        (287.3, 16.2, "287 ± 16"),
        (3612, 340, "3600 ± 300"),
        (-0.001, 0.5, "0.0 ± 0.5"),
        ([1, 2.0], [0.5, 0.12], "[1.0 ± 0.5, 2.00 ± 0.12]"),
    ],
)
def test_an_estimate_prints_as_a_chemist_writes_it(value, bar, text):
    estimate = Estimate(value, bar, "drawn at random", 0.05, "eV", kind="promise")
    assert str(estimate) == f"{text} eV (95%, promise)"
    assert estimate.basis == "promise: drawn at random"


def test_an_infinite_bar_prints_its_reason():
    assert str(Estimate(1.5, np.inf, "a new element", 0.1, "eV")) == "1.5 ± inf eV (a new element)"


def covered(calc, frames):
    pairs = list(zip(frames[::2], frames[1::2], strict=True))
    found = [energy_difference(calc, *pair) for pair in pairs]
    truth = [a.get_potential_energy() - b.get_potential_energy() for a, b in pairs]
    return np.mean(
        [abs(own.value - t) <= own.uncertainty for own, t in zip(found, truth, strict=True)]
    ), found


def test_random_pairs_are_covered(calc, alloy_sets):
    shares = {0.1: [], 0.5: []}
    for copy, test in recalibrated(calc, alloy_sets[1] + alloy_sets[2], 8):
        for alpha in (0.5, 0.1):
            copy.set(alpha=alpha)
            share, found = covered(copy, test)
            shares[alpha].append(share)
    for alpha, of_splits in shares.items():
        assert_mean_coverage(of_splits, copy.quantiles.count // 2, len(found), alpha)
    assert {estimate.kind for estimate in found} == {"estimate"}


def test_what_did_not_change_adds_nothing(calc, copper):
    moved = copper.copy()
    moved.positions[0] += 0.01
    small = energy_difference(calc, moved, copper)
    assert 0 < small.uncertainty < 0.2 * calc.get_property("uncertainty", copper)
    assert small.basis.startswith("estimate")
    assert energy_difference(calc, copper.repeat(2), [(8, copper)]).uncertainty < 1e-4
    bars = []
    for size in (3, 5):
        whole = bulk("Cu", a=3.65, cubic=True).repeat(size)
        sides = whole[1:], [(1 - 1 / len(whole), whole)]
        bars.append(energy_difference(calc, *sides).uncertainty)
    assert 0 < bars[1] < 1.2 * bars[0]


def test_members_are_conservative_calculators(calc, copper):
    first, second = members(calc, 2)
    energies = [own.get_potential_energy(copper) for own in (first, second, calc)]
    assert energies[0] != energies[2] == pytest.approx(np.mean(energies[:2]), abs=1e-9)
    copper.calc = first
    np.testing.assert_allclose(
        copper.get_forces(), calculate_numerical_forces(copper, 1e-4), atol=1e-5
    )
    np.testing.assert_allclose(
        copper.get_stress(), calculate_numerical_stress(copper, 1e-5), atol=1e-6
    )


def test_propagating_a_difference_gives_its_bar(calc, alloy_sets):
    a, b = alloy_sets[2][:2]
    found = propagate(
        calc, lambda own: own.get_potential_energy(a) - own.get_potential_energy(b), members=132
    )
    direct = energy_difference(calc, a, b)
    assert (found.value, found.uncertainty) == pytest.approx(
        (direct.value, direct.uncertainty), rel=1e-4
    )
    with pytest.raises(InputError, match="real numbers"):
        propagate(calc, lambda _: None)


def test_what_the_model_does_not_know_has_no_finite_bar(calc, copper):
    gold = copper.copy()
    gold.symbols[0] = "Au"
    assert energy_difference(calc, gold, copper).uncertainty == np.inf
    assert (
        propagate(calc, lambda own: own.get_potential_energy(gold), members=2).uncertainty == np.inf
    )
    with pytest.raises(InputError, match="coefficient"):
        energy_difference(calc, [(copper, 2)], copper)


def test_an_ensemble_uses_its_members(calc, alloy_sets, tmp_path):
    others = [GMPPotential(seed=SEED + seed).fit(alloy_sets[0], max_steps=60) for seed in (1, 2)]
    own = UncertainCalculator(EnsemblePotential([calc.potential, *others]))
    own.calibrate(alloy_sets[1], alloy_sets[0]).save(tmp_path / "all.uq")
    own = UncertainCalculator.load(tmp_path / "all.uq")
    (a, b) = alloy_sets[2][:2]
    share, differences = covered(own, alloy_sets[2])
    assert share >= least_coverage(own.quantiles.count // 2, len(differences))
    spread = np.std([atoms.get_potential_energy() for atoms in alloy_sets[2]])
    assert np.median([estimate.uncertainty for estimate in differences]) < spread
    assert members(own)[1].get_potential_energy(a) == pytest.approx(others[0].predict(a).energy)
    found = propagate(own, lambda m: m.get_potential_energy(a) - m.get_potential_energy(b))
    assert found.uncertainty == pytest.approx(energy_difference(own, a, b).uncertainty)


def test_a_wrapped_calculator_adds_its_bars_where_nothing_cancels(calc, alloy_sets):
    own = UncertainCalculator(CalculatorPotential(calc)).calibrate(
        alloy_sets[1][:20], alloy_sets[0][:30]
    )
    a, b = alloy_sets[2][:2]
    bars = [own.get_property("uncertainty", atoms) for atoms in (a, b)]
    assert energy_difference(own, [(2, a)], b).uncertainty == pytest.approx(2 * bars[0] + bars[1])
    assert "little of them cancels" in energy_difference(own, [(2, a)], b).basis


def test_the_sampling_error_knows_that_frames_are_correlated():
    series = lfilter([1], [1, -0.9], np.random.default_rng(SEED).normal(size=(1000, 2000)), axis=0)
    assert np.mean(abs(series.mean(axis=0)) <= sampling_error(series, 0.1)) == pytest.approx(
        0.9, abs=0.05
    )


def test_the_correction_is_exact_for_a_shifted_spring():
    """With βE = x²/2 and βΔ = 0.4 x, the reference's mean of x + 1 is 0.6."""
    held = []
    for seed in range(500):
        x = np.random.default_rng(SEED + seed).normal(size=(4000, 2))
        value, bar = corrected_mean(x[:, :1], range(30), x[:30, :1] + 1, x[:30] @ [0.4, 0.3], 0.1)
        held.append(abs(value - 0.6) <= bar)
    assert np.mean(held) == pytest.approx(0.9, abs=0.07)


def test_labels_move_an_average_to_the_reference(calc, copper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def pressure(atoms):
        return -atoms.get_stress()[:3].mean() / units.GPa

    class Squeezed(EMT):
        skew = 0

        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            self.results["stress"] = self.results["stress"] - units.GPa
            self.results["free_energy"] += self.skew * atoms.positions[0, 0]

    dynamics = langevin(copper, 500, 5, 0.05, np.random.default_rng(SEED))
    frames = [copper.copy() for _ in range(120) if dynamics.run(8)]
    plain = thermal_average(calc, frames, pressure, temperature=500)
    truth = np.mean([-EMT().get_stress(atoms)[:3].mean() / units.GPa for atoms in frames])
    assert 0 < plain.model_error < plain.uncertainty < 0.5
    assert abs(plain.value - truth) < 2 * plain.model_error
    found = thermal_average(calc, frames, pressure, temperature=500, oracle=Squeezed, labels=20)
    assert found.value == pytest.approx(truth + 1, abs=0.05)
    Squeezed.skew = 2
    skewed = {"oracle": Squeezed, "labels": 20, "directory": "skewed"}
    assert thermal_average(calc, frames, pressure, temperature=500, **skewed).uncertainty == np.inf
    with pytest.raises(InputError, match="both an oracle"):
        thermal_average(calc, frames, pressure, temperature=500, labels=20)


def test_differences_from_the_shell(calc, model_path, alloy_sets, tmp_path, capsys):
    ase.io.write(path := tmp_path / "some.traj", frames := alloy_sets[2][:3])
    line = f"predict {model_path} {path} --relative-to"
    assert main(f"{line} 1 --json".split()) == 0
    rows = json.loads(capsys.readouterr().out)["frames"]
    own = energy_difference(calc, *frames[:2])
    assert (rows[0]["difference"], rows[0]["difference_uncertainty"]) == pytest.approx(
        (own.value, own.uncertainty)
    )
    assert main(f"{line} {path} -o {tmp_path}/out.csv".split()) == 0
    assert "0 ± 1e-14 eV" in capsys.readouterr().out
    assert "difference_uncertainty" in (tmp_path / "out.csv").read_text()
    assert main(f"{line} 7".split()) == 1


def test_a_function_of_one_unfamiliar_structure_gets_a_wide_bar(calc):
    atoms = bulk("Cu", a=3.1, cubic=True)
    found = propagate(calc, lambda own: own.get_potential_energy(atoms), members=8)
    assert "widened" in found.basis
    assert found.uncertainty > 0.8 * calc.get_property("uncertainty", atoms)


def test_a_rare_event_that_no_label_saw_keeps_its_mean():
    series = 1.0 * (np.arange(1000) % 40 == 39)[:, None]
    rows = np.arange(30)
    assert corrected_mean(series, rows, series[rows], np.zeros(30), 0.1)[0] == pytest.approx(0.025)
