"""What is called converged holds against the same function on the reference, with its flaws."""

import tempfile
from functools import partial

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import add_adsorbate, bulk, fcc100, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.optimize import BFGS
from ase.stress import voigt_6_to_full_3x3_strain
from ase.vibrations import Vibrations
from helpers import SEED
from scipy.optimize import brentq, minimize
from unkind import UnkindOracle

from ase_uq import ActiveLearner, AseUqWarning, InputError


def frequencies(atoms, calculator):
    atoms = atoms.copy()
    atoms.calc = calculator
    with tempfile.TemporaryDirectory() as folder:
        vibrations = Vibrations(atoms, name=folder)
        vibrations.run()
        return vibrations.get_frequencies().real[6:]


@pytest.mark.parametrize("name", ["NH3", "H2CO"])
def test_frequencies_in_the_folder_of_a_relaxation(tmp_path, name):
    tblite = pytest.importorskip("tblite.ase")
    learner = ActiveLearner(oracle="xtb", directory=tmp_path)
    minimum = learner.relax(molecule(name), fmax=0.01).atoms
    found = learner.learn_property(partial(frequencies, minimum), tolerance=10)
    assert found.converged
    truth = frequencies(minimum, tblite.TBLite(verbosity=0))
    np.testing.assert_allclose(found.value, truth, atol=10)
    assert found.labels <= 6 * len(minimum)


@pytest.mark.parametrize("pulay", [2.0, -1.0])
def test_a_relaxed_cell_follows_the_printed_stress(tmp_path, pulay):
    oracle = UnkindOracle(pulay=pulay)
    truth = brentq(lambda a: oracle.plain().get_stress(bulk("Cu", a=a))[0], 3.4, 3.8)
    learner = ActiveLearner(oracle=oracle, directory=tmp_path)
    with pytest.warns(AseUqWarning, match="higher cutoff"):
        found = learner.relax(bulk("Cu", a=3.68, cubic=True), cell=True, fmax=0.005)
    assert found.converged
    assert found.atoms.cell[0, 0] == pytest.approx(truth, abs=0.002)
    assert learner.labelled[-1].cell.volume > 0.85 * truth**3


def modulus(calculator):
    frames = [bulk("Cu", a=a, cubic=True) for a in np.linspace(3.52, 3.66, 9)]
    volumes = [atoms.get_volume() for atoms in frames]
    energies = [calculator.get_potential_energy(atoms) for atoms in frames]
    curve = np.polynomial.Polynomial.fit(volumes, energies, 3)
    return volumes[4] * curve.deriv(2)(volumes[4]) / units.GPa


def test_the_pulay_stress_is_measured_and_leaves_the_energies_alone(calc, tmp_path):
    learner = ActiveLearner(calc, oracle=UnkindOracle(pulay=2.0), directory=tmp_path)
    with pytest.warns(AseUqWarning, match=r"\+2 GPa from the slope"):
        found = learner.learn_property(modulus, tolerance=1)
    assert found.converged
    assert found.value == pytest.approx(modulus(EMT()), abs=1)


@pytest.mark.filterwarnings("ignore::ase_uq.errors.PulayWarning")  # noise may look like a slope
def test_a_tolerance_under_the_references_noise_is_not_met(calc, tmp_path):
    oracle = UnkindOracle(seed=SEED, energy_noise=0.02)
    learner = ActiveLearner(calc, oracle=oracle, directory=tmp_path)
    found = learner.learn_property(modulus, tolerance=0.5)
    assert not found.converged
    assert "the reference's noise" in found.reason


def test_a_structure_whose_job_always_fails_is_nudged(tmp_path):
    oracle = UnkindOracle(jobs={2: "lasting_failure", 3: "lasting_failure"})

    def bond_length(calculator):
        atoms = Atoms("Cu2", [(0, 0, 0), (0, 0, 2.5)], calculator=calculator)
        BFGS(atoms, logfile=None).run(0.001)
        return atoms.get_distance(0, 1)

    with pytest.warns(AseUqWarning, match="jobs failed"):
        found = ActiveLearner(oracle=oracle, directory=tmp_path).learn_property(
            bond_length, tolerance=0.002
        )
    assert found.converged
    assert found.value == pytest.approx(bond_length(EMT()), abs=0.002)
    assert len(set(oracle.asked)) == oracle.calls - 1


def test_an_optimiser_that_is_cut_off_confirms_nothing(calc, tmp_path):
    def after_two_steps(calculator):
        atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
        atoms.rattle(0.15, seed=SEED)
        atoms.calc = calculator
        BFGS(atoms, logfile=None).run(0.001, steps=2)
        return atoms.get_potential_energy()

    learner = ActiveLearner(calc, oracle="emt", directory=tmp_path)
    found = learner.learn_property(after_two_steps, tolerance=0.05)
    assert not found.converged
    assert "runs out of steps" in found.reason


def test_steps_that_no_reference_can_resolve_are_refused(calc, tmp_path):
    def curvature(calculator):
        frames = [bulk("Cu", a=3.6 + step) for step in (-1e-6, 0, 1e-6)]
        return np.dot([1, -2, 1], [calculator.get_potential_energy(a) for a in frames]) / 1e-12

    with pytest.raises(InputError, match="no reference tells such structures apart"):
        ActiveLearner(calc, oracle="emt", directory=tmp_path).learn_property(curvature, tolerance=9)


def test_a_stretch_tests_no_shear_constant(tmp_path):
    def diagonal(calculator):
        stresses = []
        for strain in 0.003 * np.vstack([np.eye(6), -np.eye(6)]):
            atoms = bulk("Cu", a=3.59, cubic=True)
            atoms.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(strain), scale_atoms=True)
            stresses.append(calculator.get_stress(atoms))
        return np.diag(np.subtract(stresses[:6], stresses[6:])) / (0.006 * units.GPa)

    found = ActiveLearner(oracle="emt", directory=tmp_path).learn_property(diagonal, tolerance=3)
    assert found.converged
    np.testing.assert_allclose(found.value, diagonal(EMT()), atol=3)


def test_each_conformer_stays_in_its_own_valley_with_no_model(tmp_path):
    tblite = pytest.importorskip("tblite.ase")
    trans = molecule("HCOOH")
    cis = trans.copy()
    cis.rotate_dihedral(2, 1, 0, 3, 170, indices=[3])

    def difference(calculator):
        energies = []
        for start in (cis, trans):
            atoms = start.copy()
            atoms.calc = calculator
            BFGS(atoms, logfile=None).run(0.003)
            energies.append(atoms.get_potential_energy())
        return energies[0] - energies[1]

    learner = ActiveLearner(oracle="xtb", directory=tmp_path)
    found = learner.learn_property(difference, tolerance=0.005)
    assert found.converged
    assert found.value == pytest.approx(difference(tblite.TBLite(verbosity=0)), abs=0.005)


def sites_above_the_hollow(calculator):
    energies = []
    for site in ("hollow", "bridge"):
        atoms = fcc100("Cu", (2, 2, 1), a=3.59, vacuum=5)
        add_adsorbate(atoms, "Au", 2.1, site)
        atoms.set_constraint(FixAtoms(range(4)))
        atoms.calc = calculator
        atoms.get_forces()
        BFGS(atoms, logfile=None).run(0.005, 100)
        energies.append(atoms.get_potential_energy())
    return energies[1] - energies[0]


def ethane_barrier(calculator):
    energies = []
    for angle in (0, 60):
        atoms = molecule("C2H6")
        atoms.rotate_dihedral(2, 0, 1, 5, angle, indices=[5, 6, 7])
        atoms.calc = calculator
        BFGS(atoms, logfile=None).run(0.01, 100)
        energies.append(atoms.get_potential_energy())
    return energies[1] - energies[0]


def test_an_optimiser_stays_on_a_saddle_that_symmetry_holds_it_on(tmp_path):
    tblite = pytest.importorskip("tblite.ase")
    cases = [
        (sites_above_the_hollow, "emt", EMT()),
        (ethane_barrier, "xtb", tblite.TBLite(verbosity=0)),
    ]
    for function, oracle, reference in cases:
        learner = ActiveLearner(oracle=oracle, directory=tmp_path / oracle)
        found = learner.learn_property(function, tolerance=0.005)
        assert found.converged
        assert found.value == pytest.approx(function(reference), abs=0.005)
        assert found.value > 0.1


class InAField(EMT):
    """EMT with a constant pull on gold, along x. Like pw.x in a field, it gives no stress."""

    implemented_properties = ("energy", "free_energy", "forces")

    def calculate(self, atoms=None, *args, **kwargs):
        super().calculate(atoms, *args, **kwargs)
        self.results.pop("stress", None)
        pulls = np.where(self.atoms.numbers == 79, 0.3, 0.0)
        self.results["forces"] = self.results["forces"] + np.outer(pulls, [1, 0, 0])
        for name in ("energy", "free_energy"):
            self.results[name] -= pulls @ self.atoms.positions[:, 0]


def test_a_field_in_the_reference_breaks_the_symmetry(tmp_path):
    def shift(calculator):
        atoms = fcc100("Cu", (2, 2, 1), a=3.59, vacuum=5)
        add_adsorbate(atoms, "Au", 1.8, "hollow")
        atoms.set_constraint(FixAtoms(range(4)))
        start = atoms.positions[-1, 0]
        atoms.calc = calculator
        BFGS(atoms, logfile=None).run(0.005, 100)
        return atoms.positions[-1, 0] - start

    found = ActiveLearner(oracle=InAField, directory=tmp_path).learn_property(shift, tolerance=0.01)
    assert found.converged
    assert found.value == pytest.approx(shift(InAField()), abs=0.01)
    assert found.value > 0.05


def test_an_optimiser_with_tiny_steps_finds_a_slope_at_a_label(tmp_path):
    def lattice_constant(calculator):
        def energy(x):
            return calculator.get_potential_energy(bulk("Cu", a=x[0]))

        return minimize(energy, [3.7], method="L-BFGS-B", bounds=[(3.4, 3.8)]).x[0]

    learner = ActiveLearner(oracle="emt", directory=tmp_path)
    found = learner.learn_property(lattice_constant, tolerance=0.005)
    assert found.converged
    assert found.value == pytest.approx(lattice_constant(EMT()), abs=0.005)


def test_the_misfit_between_distant_labels_is_not_called_noise(calc, tmp_path):
    def mean_distance(calculator):
        energies = []
        distances = []
        for seed in range(30):
            atoms = Atoms("Cu4", [[0, 0, 0], [2.4, 0, 0], [1.2, 2.05, 0], [1.2, 0.7, 1.9]])
            atoms.rattle(0.2, seed=SEED + seed)
            energies.append(calculator.get_potential_energy(atoms))
            distances.append(atoms.get_distance(0, 1))
        return np.average(distances, weights=np.exp((min(energies) - np.array(energies)) / 0.1))

    learner = ActiveLearner(calc, oracle="emt", directory=tmp_path)
    found = learner.learn_property(mean_distance, tolerance=0.01)
    assert found.converged
    assert found.value == pytest.approx(mean_distance(EMT()), abs=0.01)


class WithPlaneWaves(EMT):
    """EMT whose energy falls by a step each time that the cell holds one more plane wave."""

    def calculate(self, atoms=None, *args, **kwargs):
        super().calculate(atoms, *args, **kwargs)
        for name in ("energy", "free_energy"):
            self.results[name] -= 0.03 * np.floor(self.atoms.get_volume() / 0.5)


@pytest.mark.filterwarnings("ignore::ase_uq.AseUqWarning")  # the steps may pass for Pulay stress
@pytest.mark.parametrize("start", [3.5, 3.65, 3.7])
def test_a_cell_comes_to_rest_although_a_jump_makes_another_label_lower(tmp_path, start):
    truth = brentq(lambda a: EMT().get_stress(bulk("Cu", a=a))[0], 3.4, 3.8)
    learner = ActiveLearner(oracle=WithPlaneWaves, directory=tmp_path)
    found = learner.relax(bulk("Cu", a=start), cell=True, fmax=0.005)
    assert found.converged
    assert (4 * found.atoms.get_volume()) ** (1 / 3) == pytest.approx(truth, abs=0.002)
