"""The bars that come with the package, and the signal that they add."""

import json
import sys
from types import SimpleNamespace

import ase.io
import numpy as np
import pytest
from ase.build import bulk, fcc111
from helpers import SEED

from ase_uq import InputError, ModelFileError, UncertainCalculator, evaluate, read_dataset
from ase_uq.cli import main
from ase_uq.errors import MissingPackageError
from ase_uq.lammps import attach
from ase_uq.potentials.base import Prediction
from ase_uq.potentials.pretrained.presets import packaged_calculator
from ase_uq.uncertainty.scales.universal import PowerLawScale

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


SEVENNETS = [pytest.param(name, marks=pytest.mark.slow) for name in ("sevennet", "sevennet-l3i5")]


@pytest.fixture(scope="module", params=["chgnet", *SEVENNETS])
def name(request):
    pytest.importorskip("chgnet" if request.param == "chgnet" else "sevenn")
    return request.param


@pytest.fixture(scope="module")
def shipped(name):
    return UncertainCalculator.pretrained(name)


def salt(rattle=0.05):
    atoms = bulk("MgO", "rocksalt", a=4.25, cubic=True)
    atoms.rattle(rattle, seed=SEED)
    return atoms


def test_it_gives_the_models_own_results_with_finite_bars(name, shipped):
    atoms = salt()
    plain = salt()
    atoms.calc = shipped
    plain.calc = packaged_calculator(name)
    assert atoms.get_potential_energy() == pytest.approx(plain.get_potential_energy(), abs=1e-4)
    assert atoms.get_forces() == pytest.approx(plain.get_forces(), abs=1e-4)
    for bar in ("uncertainty", "force_uncertainty", "stress_uncertainty"):
        values = shipped.get_property(bar, atoms)
        assert np.all((values > 0) & np.isfinite(values))


def test_a_repeated_cell_has_the_same_bars_for_each_atom(shipped):
    small, large = shipped.predict([salt(), salt().repeat((3, 1, 1))])
    assert large.uncertainty == pytest.approx(3 * small.uncertainty, rel=1e-3)
    assert large.force_uncertainty == pytest.approx(np.tile(small.force_uncertainty, 3), rel=1e-3)
    assert large.stress_uncertainty == pytest.approx(small.stress_uncertainty, rel=1e-3)


def test_it_covers_crystals_that_had_no_part_in_it(shipped, data):
    frames = [atoms for atoms in read_dataset(data / "universal/wbm.extxyz.gz") if len(atoms) < 7]
    results = list(shipped.predict(frames[:60]))
    errors = np.array([abs(own.energy - own.atoms.get_potential_energy()) for own in results])
    bars = np.array([own.uncertainty for own in results])
    assert np.mean((errors <= bars) & np.isfinite(bars)) >= 0.8
    assert np.median(bars) < 10 * np.median(errors)


def test_other_weights_are_refused(name):
    other = packaged_calculator(name)
    list(other.model.parameters())[-1].detach().mul_(1.01)
    with pytest.raises(
        ModelFileError, match=f"the bars of '{name}' hold only for the weights"
    ) as e:
        UncertainCalculator.pretrained(name, calculator=other)
    message = str(e.value)
    assert ": it was calibrated for a" in message
    assert "(their hash differs). Wrap other weights" in message


def test_an_unknown_name_is_refused():
    with pytest.raises(InputError, match="'sevennet', 'sevennet-l3i5', not for 'mace'"):
        UncertainCalculator.pretrained("mace")


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sevenn", None)
    with pytest.raises(MissingPackageError, match=r'pip install ".\[sevennet\]"'):
        UncertainCalculator.pretrained("sevennet")


def test_the_commands_take_the_name_and_say_the_level(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ase.io.write("salt.cif", salt(0))
    assert main(["md", name, "salt.cif", "--steps", "3", "--json"]) == 0
    run = json.loads(capsys.readouterr().out)
    assert (run["stopped"], run["step"]) == (False, 3)
    assert "PBE with the Materials Project's settings" in run["notes"][0]
    assert main(["predict", name, "md.extxyz"]) == 0
    assert "PBE with the Materials Project's settings" in capsys.readouterr().out


def test_lammps_points_to_a_student():
    with pytest.raises(InputError, match="--base sevennet --student"):
        attach(None, "sevennet", ["Cu"])


def test_asymmetry_vanishes_only_where_symmetry_allows_no_force(calc):
    def asymmetry(atoms):
        return calc.results_of(atoms).bars.signals.asymmetry

    crystal = bulk("Cu", cubic=True).repeat(2)
    assert asymmetry(crystal) == pytest.approx(0, abs=1e-9)
    crystal.symbols[0] = "Ag"  # no atom has moved, but its neighbours now feel a force
    near = np.isclose(crystal.get_distances(0, range(32), mic=True), 3.61 / 2**0.5)
    assert asymmetry(crystal)[0] == pytest.approx(0, abs=1e-9)
    assert (asymmetry(crystal)[near] > 0.001).all()
    slab = fcc111("Cu", (2, 2, 5), vacuum=6)
    turned = slab.copy()
    turned.rotate(40, (1, 2, 3), rotate_cell=True)
    assert asymmetry(turned) == pytest.approx(asymmetry(slab), abs=1e-9)
    assert (asymmetry(slab)[slab.get_tags() == 1] > 0.2).all()


def test_a_known_law_is_found_and_relaxed_labels_do_not_teach_a_bar_that_vanishes():
    rng = np.random.default_rng(SEED)
    count = 6000
    strangeness, asymmetry, force = np.exp(rng.normal([0, -2, 0], 0.7, (count, 3))).T
    relaxed = np.arange(count) % 2 == 0
    force[relaxed] = 0
    true = np.hypot(0.2 * force * strangeness, asymmetry * strangeness**2)
    errors = true * abs(rng.normal(size=count))
    predicted = np.where(relaxed, errors, force)  # on relaxed labels, the force is its own error
    signals = SimpleNamespace(  # each structure is one atom
        strangeness=strangeness,
        asymmetry=asymmetry,
        neighbor_weight=rng.uniform(1, 5, count),
        nearby_force=predicted,
        predictions=[Prediction(0.0, None, np.array([[own, 0, 0]])) for own in predicted],
        sizes=np.ones(count, dtype=int),
        totals=np.asarray,
        averages=np.asarray,
    )
    scale = PowerLawScale.fitted(signals, strangeness**1.5 * rng.random(count), errors)
    assert scale.energy_powers == pytest.approx([0.0, 1.5], abs=0.15)
    signals.nearby_force = force  # as when the model has relaxed them itself
    ratios = scale.forces(signals) / true
    assert np.median(ratios[relaxed]) / np.median(ratios[~relaxed]) == pytest.approx(1, abs=0.3)
    assert np.log(ratios).std() < 0.25


@pytest.mark.slow
def test_the_force_bars_hold_where_sevennet_is_much_too_soft(data):
    pytest.importorskip("sevenn")
    frames = read_dataset(data / "periodic/mlearn_Mo_train.extxyz.gz", energy_unit="eV")[::20]
    assert evaluate(UncertainCalculator.pretrained("sevennet"), frames).forces.bar.coverage > 0.75
