"""The rule for errors outside the data: its formula, its copy in a file, and older files."""

import json
import zipfile
from dataclasses import replace

import ase.io
import numpy as np
import pytest
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from helpers import ROOT, SEED
from samples import alloys

from ase_uq import ModelFileError, UncertainCalculator, energy_difference
from ase_uq.uncertainty import rule

FIXTURES = ROOT / "tests" / "fixtures"


def strange():
    atoms = fcc111("Cu", (2, 2, 3), vacuum=6, periodic=True)
    atoms.symbols[0] = "Ag"
    atoms.rattle(0.2, seed=SEED)
    return atoms


def test_the_estimate_is_the_formula_of_the_manual(calc):
    bars = calc.results_of(strange()).bars
    signals = bars.signals
    own = calc.calibration.rule
    energy_error, force_error, usual_force = own.usual[signals.numbers].T
    force = np.hypot(signals.nearby_force, usual_force)
    sizes = {"energy error": energy_error, "force error": force_error, "force": force}
    sizes["mean"] = np.sqrt(force_error * force)

    def total(output):
        terms = []
        for name, size, weight in own.formula.terms[output]:
            value = getattr(signals, name)
            edge = own.edge(name)[signals.numbers]
            if own.formula.signals[name][1] == "square":
                terms.append(weight * sizes[size] * np.maximum(value - edge, 0) ** 2)
            else:
                terms.append(weight * sizes[size] * np.maximum(np.sqrt(value / edge) - 1, 0))
        return np.sum(terms, axis=0)

    assert total("energies").sum() > 0
    np.testing.assert_allclose(bars.estimates.energies, total("energies").sum())
    for output in ("forces", "shares", "worst"):
        np.testing.assert_allclose(getattr(bars.estimates, output), total(output))


def test_a_saved_model_keeps_its_rule_when_the_package_gets_another(calc, tmp_path, monkeypatch):
    calc.save(tmp_path / "model.uq")
    bar = calc.get_property("uncertainty", strange())
    (formula, *_) = rule.shipped_formulas()
    doubled = {k: [(*term[:2], 2 * term[2]) for term in v] for k, v in formula.terms.items()}
    monkeypatch.setattr(rule, "shipped_formulas", lambda: [replace(formula, terms=doubled)])
    loaded = UncertainCalculator.load(tmp_path / "model.uq")
    assert loaded.get_property("uncertainty", strange()) == pytest.approx(bar)
    loaded.calibrate(alloys(150, 1))
    assert loaded.get_property("uncertainty", strange()) == pytest.approx(2 * bar)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda own: own["signals"].update(tomorrow=[0.9, "root"]), "needs the signal 'tomorrow'"),
        (lambda own: own["terms"]["forces"][0].__setitem__(2, -1), "weights are out of range"),
    ],
)
def test_a_rule_that_cannot_be_used_is_refused(model_path, tmp_path, damage, message):
    with zipfile.ZipFile(model_path) as old, zipfile.ZipFile(tmp_path / "m.uq", "w") as new:
        header = json.loads(old.read("header.json"))
        damage(header["calibration"]["rule"])
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "header.json" else old.read(name))
    with pytest.raises(ModelFileError, match=message):
        UncertainCalculator.load(tmp_path / "m.uq")


def test_a_vacancy_that_the_data_never_had_is_covered(calc):
    crystal = bulk("Cu", cubic=True).repeat(3)
    found = energy_difference(calc, crystal[1:], [(107 / 108, crystal)])
    truth = EMT().get_potential_energy(crystal[1:])
    truth -= 107 / 108 * EMT().get_potential_energy(crystal)
    assert abs(found.value - truth) < found.uncertainty < 5


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("again", [False, True], ids=["as stored", "calibrated again"])
def test_an_old_files_bar_grows_to_the_error_of_a_surface_and_a_wider_crystal(version, again):
    calc = UncertainCalculator.load(FIXTURES / f"models-{version}" / "learned.uq")
    if again:  # without the training set, which the file holds only in part
        calc.calibrate(alloys(30, 77))
    for atoms in (fcc111("Cu", (2, 2, 4), vacuum=7), bulk("Cu", a=3.85, cubic=True) * 2):
        error = abs(calc.get_potential_energy(atoms) - EMT().get_potential_energy(atoms))
        assert error / 1.5 < calc.get_property("uncertainty", atoms) < 5 * len(atoms)


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_file_keeps_a_finite_bar_for_the_compositions_of_its_data(version):
    folder = FIXTURES / f"models-{version}"
    calc = UncertainCalculator.load(folder / "learned.uq")
    results = calc.predict(ase.io.read(folder / "structures.traj", ":"))
    assert all(np.isfinite(result.uncertainty) for result in results)
