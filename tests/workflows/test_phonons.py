"""`phonons`, against ASE's own phonons and against exact results."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.phonons import Phonons
from helpers import SEED
from oracles import Logged, calls
from unkind import UnkindOracle

from ase_uq import InputError, phonons
from ase_uq.cli import main

phonopy = pytest.importorskip("phonopy")
THZ = units._hplanck * 1e12 / units._e
COPPER = bulk("Cu", a=3.59)
Q = [(0.5, 0, 0.5), (0.5, 0.5, 0.5), (0.25, 0, 0)]


@pytest.fixture(autouse=True)
def in_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_ase(atoms, supercell, q):
    """Return the frequencies in THz from ASE's phonons, which use no symmetry."""
    direct = Phonons(atoms, EMT(), supercell=supercell, delta=0.01, use_mean_minimum_images=True)
    direct.clean()
    direct.run()
    direct.read(acoustic=True)
    return direct.band_structure(np.array(q), verbose=False) / THZ


def test_an_oracle_gives_the_references_frequencies_from_one_label_that_is_kept(calc):
    oracle = partial(Logged, Path("log").absolute())
    for _ in range(2):
        found = phonons(calc, COPPER, supercell=4, oracle=oracle)
        assert found.labels == len(calls("log")) == 1
    assert found.frequencies(Q).value == pytest.approx(by_ase(COPPER, (4, 4, 4), Q), abs=0.01)
    assert found.frequencies(Q).uncertainty.max() < 0.02
    assert found.frequencies((0, 0, 0)).value == pytest.approx([0, 0, 0], abs=1e-4)
    assert not found.imaginary


def test_an_alloy_keeps_its_own_cell_and_its_masses(calc):
    alloy = bulk("CuAg", "cesiumchloride", a=3.05).repeat((1, 1, 2))
    alloy.set_masses([65, 107, 63, 109])
    q = [(0.5, 0, 0), (0, 0.5, 0.5)]
    found = phonons(calc, alloy, supercell=(2, 2, 2), oracle="emt")
    assert found.frequencies(q).value == pytest.approx(by_ase(alloy, (2, 2, 2), q), abs=0.02)


def test_a_supercell_matrix_has_its_vectors_as_rows(calc):
    matrix = np.array([(2, 1, 0), (0, 2, 0), (0, 0, 3)])
    found = phonons(calc, bulk("Cu", "hcp", a=2.53), supercell=matrix)
    assert found.harmonic.value.phonopy.supercell.cell == pytest.approx(matrix @ found.atoms.cell)


def test_the_heat_capacity_is_phonopys_and_tends_to_dulong_and_petits(calc):
    cube = bulk("Cu", a=3.59, cubic=True)
    found = phonons(calc, cube, supercell=2, oracle="emt")
    found.save("out")
    direct = phonopy.load("out/phonopy_params.yaml", primitive_matrix="P")
    direct.run_mesh([16, 16, 16])
    expected = direct.run_thermal_properties(temperatures=[40, 200]).heat_capacity
    assert found.heat_capacity([40, 200]).value == pytest.approx(expected, rel=0.01)
    assert found.heat_capacity(1e5).value == pytest.approx(12 * 8.31446, rel=1e-3)
    assert found.heat_capacity(0).value == 0
    density = np.loadtxt("out/density.csv", delimiter=",", skiprows=1)
    assert density[:, 1].sum() * (density[1, 0] - density[0, 0]) == pytest.approx(12, rel=1e-3)


def test_the_expansion_is_grueneisens_at_a_low_temperature(calc):
    # α = γ C / (B V), where a crystal of nearest neighbours has one γ for all modes.
    oracle = partial(LennardJones, sigma=2.3, epsilon=0.6, rc=3.2)
    resting = bulk("Au", a=2.3 * 2 ** (2 / 3))
    found = phonons(calc, resting, supercell=3, oracle=oracle)
    assert found.labels == 1
    gamma = 3.0  # for the 12-6 potential with nearest neighbours alone, at rest
    modulus = 64 * 0.6 * 6 / 8 / resting.get_volume()
    capacity = found.heat_capacity(50).value * units.J / units.mol
    expansion = found.thermal_expansion(50)
    assert expansion.value == pytest.approx(
        gamma * capacity / (modulus * resting.get_volume()), rel=0.1
    )
    assert expansion.uncertainty < 0.1 * expansion.value
    assert found.labels == 4


def test_the_models_bars_hold_against_its_reference(calc):
    found = phonons(calc, COPPER, supercell=4).frequencies(Q)
    errors = abs(found.value - by_ase(COPPER, (4, 4, 4), Q))
    # These are 90% bars of related values, and the model's cells were too small for most of them.
    assert np.median(errors / found.uncertainty) < 1.5
    assert (errors < 4 * found.uncertainty).all()
    assert (found.uncertainty < 0.1 * found.value.max()).all()


def test_noisy_forces_widen_the_bars(calc):
    oracle = UnkindOracle(EMT, seed=SEED, force_noise=3e-4)
    found = phonons(calc, COPPER, supercell=4, oracle=oracle).frequencies(Q)
    errors = abs(found.value - by_ase(COPPER, (4, 4, 4), Q))
    assert (errors < 3 * found.uncertainty).all()
    assert 0.005 < np.median(found.uncertainty) < 0.3


def test_an_unstable_crystal_is_named_and_has_no_bar_on_its_heat_capacity(calc):
    found = phonons(calc, bulk("Cu", "sc", a=2.4), supercell=4, oracle="emt")
    q, frequency = found.imaginary[0]
    assert found.frequencies(q).value[0] == pytest.approx(frequency)
    assert frequency < -1
    assert "imaginary modes, down to" in str(found)
    assert found.heat_capacity(300).uncertainty == np.inf


def test_born_charges_split_the_optical_modes_as_lyddane_sachs_and_teller_say(calc):
    salt = bulk("CuO", "rocksalt", a=4.0)
    plain = phonons(calc, salt, supercell=2, oracle="emt")
    assert "LO–TO" in str(plain)
    tensors = [f"{value} 0 0 0 {value} 0 0 0 {value}" for value in (2.5, 1.2, -1.2)]
    Path("BORN").write_text("\r\n".join(["# from ph.x", *tensors]))
    polar = phonons(calc, salt, supercell=2, oracle="emt", born="BORN")
    assert "LO–TO" not in str(polar)
    squares = [one.frequencies((1e-4, 0, 0)).value for one in (plain, polar)]
    gain = sum(np.sign(squares[1]) * squares[1] ** 2 - np.sign(squares[0]) * squares[0] ** 2)
    reduced_mass = units._amu / (1 / salt.get_masses()).sum()
    plasma = (1.2 * units._e) ** 2 / (units._eps0 * 2.5 * salt.get_volume() * 1e-30 * reduced_mass)
    assert gain == pytest.approx(plasma / (2e12 * np.pi) ** 2, rel=0.01)


def test_a_model_that_does_not_know_the_crystal_gives_no_bar(calc):
    found = phonons(calc, bulk("Au"), supercell=2)
    assert np.isinf(found.frequencies(Q).uncertainty).all()
    assert "the model's error is unknown" in str(found)
    assert "--oracle" in str(found)


def test_the_command_relaxes_on_request_and_writes_its_files(model_path, capsys):
    bulk("Cu", a=3.66).write("cu.cif")
    line = f"phonons {model_path} cu.cif --supercell 3 --oracle emt --json"
    assert main(line.split()) == 0
    assert "not relaxed" in " ".join(json.loads(capsys.readouterr().out)["notes"])
    assert {path.suffix for path in Path("cu-phonons").iterdir()} == {".csv", ".png", ".yaml"}
    assert main(line.split()) == 1
    assert "pass --force" in capsys.readouterr().err
    assert main(f"{line} --relax --force".split()) == 0
    assert "not relaxed" not in " ".join(json.loads(capsys.readouterr().out)["notes"])
    bands = np.loadtxt("cu-phonons/bands.csv", delimiter=",", skiprows=1)
    assert bands[:, 4::2].max() == pytest.approx(by_ase(COPPER, (3, 3, 3), Q).max(), rel=0.02)


@pytest.mark.parametrize(
    ("atoms", "arguments", "cause"),
    [
        (molecule("H2O"), {}, "use thermochemistry"),
        (COPPER, {"supercell": 1}, "from 2 to"),
        (COPPER, {"supercell": 100}, "from 2 to"),
        (COPPER, {"max_labels": 5}, "max_labels needs an oracle"),
        (COPPER, {"oracle": "emt", "supercell": 4, "max_atoms": 32}, "64 atoms"),
        (bulk("CuAg", "wurtzite", a=4), {"oracle": "emt", "max_labels": 1}, "at least"),
        (Atoms(COPPER, info={"charge": 1}), {}, "states a charge"),
    ],
)
def test_what_cannot_be_computed_is_refused_before_any_job(calc, atoms, arguments, cause):
    with pytest.raises(InputError, match=cause):
        phonons(calc, atoms, **arguments)
    assert not list(Path().glob("*/jobs"))
