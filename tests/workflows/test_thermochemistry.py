"""`thermochemistry`, against ASE's vibrations and thermochemistry with the reference itself."""

import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.optimize import BFGS
from ase.thermochemistry import IdealGasThermo
from ase.vibrations import Vibrations
from helpers import SEED, labelled
from unkind import UnkindOracle

from ase_uq import (
    ActiveLearner,
    CalculatorPotential,
    GMPPotential,
    InputError,
    UncertainCalculator,
    thermochemistry,
)
from ase_uq.cli import main
from ase_uq.observables.molecular_vibrations import symmetry_number_of

tblite = pytest.importorskip("tblite.ase")
KCAL = units.kcal / units.mol


def xtb(method="GFN2-xTB"):
    return tblite.TBLite(method=method, verbosity=0, accuracy=0.001)


@pytest.fixture(autouse=True)
def in_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def wrong():
    """A model of another level of theory."""
    return UncertainCalculator(CalculatorPotential(xtb("GFN1-xTB")))


def by_ase(start, symmetry_number, spin=0, calculator=xtb, linear=False):
    """Relax within the start's symmetry. Return the Gibbs energy, and the frequencies in cm⁻¹."""
    atoms = start.copy()
    atoms.calc = calculator()
    BFGS(atoms, logfile=None).run(5e-4)
    energy = atoms.get_potential_energy()
    vibrations = Vibrations(atoms, delta=0.004)
    vibrations.run()
    quanta = sorted(vibrations.get_energies(), key=abs)[5 if linear else 6 :]
    vibrations.clean()
    real = [quantum.real for quantum in quanta if not quantum.imag]
    geometry = "linear" if linear else "nonlinear"
    gas = IdealGasThermo(real, geometry, energy, atoms, symmetry_number, spin, vib_selection="all")
    frequencies = np.sort([quantum.real - quantum.imag for quantum in quanta]) / units.invcm
    return gas.get_gibbs_energy(298.15, 101325, verbose=False), frequencies


def flat_ammonia():
    angles = np.arange(3) * 2 * np.pi / 3
    return Atoms("NH3", [(0, 0, 0), *(0.99 * np.c_[np.cos(angles), np.sin(angles), 0 * angles])])


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("H2O", 2),
        ("CH4", 12),
        ("NH3", 3),
        ("C6H6", 12),
        ("C2H6", 6),
        ("CH3OH", 1),
        ("CO2", 2),
        ("HCN", 1),
    ],
)
def test_the_symmetry_number_is_the_textbooks_also_for_a_rough_geometry(name, number):
    atoms = molecule(name)
    atoms.rattle(0.001, seed=SEED)
    atoms.rotate(37, (1, 2, 3))
    assert symmetry_number_of(atoms) == number


def test_an_isotope_lowers_the_symmetry_number():
    water = molecule("H2O")
    water.set_masses([16, 1, 2])
    assert symmetry_number_of(water) == 1


@pytest.mark.parametrize(
    ("start", "arguments"),
    [
        (molecule("CH3OH"), {"symmetry_number": 1}),
        (flat_ammonia(), {"symmetry_number": 6}),
        (molecule("CO2"), {"symmetry_number": 2, "linear": True}),
        (molecule("NH2"), {"symmetry_number": 2, "spin": 0.5}),
    ],
    ids=["minimum", "saddle", "linear", "radical"],
)
def test_an_oracle_gives_the_references_gibbs_energy_from_under_3n_labels(wrong, start, arguments):
    gibbs, frequencies = by_ase(start, **arguments)
    found = thermochemistry(wrong, start, oracle="xtb", saddle=bool(frequencies[0] < 0))
    assert found.gibbs.value == pytest.approx(gibbs, abs=0.05 * KCAL)
    assert found.gibbs.uncertainty < 0.1 * KCAL
    assert found.frequencies.value == pytest.approx(frequencies, abs=15)
    assert found.zero_point_energy.value == pytest.approx(
        frequencies[frequencies > 0].sum() * units.invcm / 2, abs=0.05 * KCAL
    )
    assert found.order == np.sum(frequencies < 0)
    assert found.hessian_labels < 3 * len(start)


@pytest.mark.parametrize(("name", "number", "spin"), [("N2", 2, 0), ("HCN", 1, 0), ("C2H2", 2, 0)])
def test_a_model_of_other_elements_leaves_the_frequencies_within_their_bars(
    calc, name, number, spin
):
    gibbs, frequencies = by_ase(molecule(name), number, spin, linear=True)
    found = thermochemistry(calc, molecule(name), oracle="xtb")
    assert found.order == 0
    errors = abs(found.frequencies.value - frequencies)
    assert (errors < 2 * found.frequencies.uncertainty + 1).all()
    assert errors.max() < 20
    assert found.gibbs.value == pytest.approx(gibbs, abs=0.1 * KCAL)


def test_a_lone_atom_has_the_entropy_of_sackur_and_tetrode(calc):
    found = thermochemistry(calc, Atoms("Ar"), oracle="xtb")
    # Argon's standard entropy is 154.846 J/K/mol at 1 bar, and 0.109 less at 1 atm.
    expected = 298.15 * (2.5 * 8.31446 - 154.737) * units.J / units.mol
    assert found.gibbs_correction.value == pytest.approx(expected, abs=1e-4)
    assert found.labels == 1
    found.save("out")


def test_it_goes_on_from_the_folder_of_a_relaxation_and_resumes(wrong):
    learner = ActiveLearner(wrong, oracle="xtb", directory="run")
    relaxed = learner.relax(molecule("H2O"), fmax=0.01).atoms
    before = len(learner.labelled)
    for _ in range(2):
        found = thermochemistry(wrong, relaxed, oracle="xtb", directory="run")
        assert found.labels == len(learner.labelled) - before == 3


def test_a_noisy_reference_gets_more_labels_and_an_honest_bar(wrong):
    gibbs, _ = by_ase(molecule("H2O"), 2)
    oracle = UnkindOracle(xtb, seed=SEED, energy_noise=1e-3, force_noise=2e-4)
    start = molecule("H2O")
    start.calc = xtb()
    BFGS(start, logfile=None).run(0.005)
    found = thermochemistry(wrong, start, oracle=oracle, tolerance=0.01 * KCAL)
    assert found.hessian_labels > 3
    assert abs(found.gibbs.value - gibbs) < 0.15 * KCAL


def test_a_molecule_that_is_wrapped_in_a_box_is_made_whole(calc):
    cluster = Atoms("Cu3", [(0, 0, 0), (2.27, 0, 0), (1.135, 1.966, 0)])
    boxed = Atoms("Cu3", cluster.positions - 0.5, cell=[14, 14, 14], pbc=True)
    boxed.wrap()
    gibbs, _ = by_ase(cluster, 6, spin=0.5, calculator=EMT)
    found = thermochemistry(calc, boxed, oracle="emt")
    assert found.gibbs.value == pytest.approx(gibbs, abs=0.05 * KCAL)


@pytest.mark.slow
def test_the_models_own_result_has_a_bar_that_holds(capsys):
    rng = np.random.default_rng(SEED)
    frames = [molecule("H2O") for _ in range(60)]
    for atoms in frames:
        atoms.rattle(0.04, rng=rng)
    frames = [labelled(atoms, xtb()) for atoms in frames]
    potential = GMPPotential(seed=SEED).fit(frames[:30], max_steps=100)
    UncertainCalculator(potential).calibrate(frames[30:], frames[:30]).save("model.uq")
    molecule("H2O").write("water.xyz")
    assert main(["thermo", "model.uq", "water.xyz", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    gibbs, frequencies = by_ase(molecule("H2O"), 2)
    assert abs(found["gibbs"]["value"] - gibbs) < 3 * found["gibbs"]["uncertainty"] < 3 * KCAL
    assert found["frequencies"]["value"] == pytest.approx(frequencies, rel=0.03)
    table = np.loadtxt("water-thermo/gibbs.csv", delimiter=",", skiprows=1)
    at_room_temperature = table[np.isclose(table[:, 0], 298.15)][0]
    assert at_room_temperature[1] == pytest.approx(found["gibbs_correction"]["value"])
    assert at_room_temperature[3] == pytest.approx(at_room_temperature[1] * 23.0605, rel=1e-4)
    assert len(ase.io.read("water-thermo/structure.extxyz")) == 3


def test_a_model_that_does_not_know_the_molecule_asks_for_an_oracle(known_errors):
    dimer = Atoms("Cu2", [(0, 0, 0), (2.17, 0, 0)])
    found = thermochemistry(known_errors([0.01] * 20), dimer)
    assert found.gibbs.value == pytest.approx(by_ase(dimer, 2, 0, EMT, True)[0], abs=1e-4)
    assert found.gibbs.uncertainty == np.inf
    assert "the model's error is unknown" in str(found)


@pytest.mark.parametrize(
    ("atoms", "arguments", "cause"),
    [
        (bulk("Cu"), {}, "use phonons"),
        (Atoms(molecule("H2O"), constraint=FixAtoms([0])), {}, "remove its constraints"),
        (molecule("H2O"), {"temperature": 0}, "above zero"),
    ],
)
def test_what_is_no_free_molecule_is_refused(calc, atoms, arguments, cause):
    with pytest.raises(InputError, match=cause):
        thermochemistry(calc, atoms, oracle="emt", **arguments)
    assert not list(Path().iterdir())
