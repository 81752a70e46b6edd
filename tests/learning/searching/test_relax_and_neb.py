"""`relax` and `neb`, against ASE's optimisers on the reference itself."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import add_adsorbate, bulk, fcc100, molecule
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.calculators.morse import MorsePotential
from ase.constraints import ExternalForce, FixAtoms, FixBondLengths, FixCom, FixInternals, Hookean
from ase.filters import FrechetCellFilter, UnitCellFilter
from ase.mep import NEB
from ase.optimize import BFGS
from ase.vibrations import Vibrations
from helpers import SEED, labelled
from oracles import Logged, Pin, StoredPin, Turned, calls

from ase_uq import (
    ActiveLearner,
    AseUqError,
    CalculatorPotential,
    GMPPotential,
    InputError,
    UncertainCalculator,
)
from ase_uq.cli import main
from ase_uq.data.labels import as_example
from ase_uq.learning.searching.flaws import FlawSettings
from ase_uq.learning.searching.pair_coordinates import PairCoordinateSettings
from ase_uq.learning.searching.surrogate import Surrogate, SurrogateFitSettings, SurrogateSettings
from ase_uq.reference.oracles import NamedOracle, as_oracle

SETTINGS = SurrogateSettings(SurrogateFitSettings(), PairCoordinateSettings(), FlawSettings())


def adatom():
    atoms = fcc100("Al", (2, 2, 3), vacuum=5)
    add_adsorbate(atoms, "Au", 1.7, "hollow")
    atoms.constraints = [FixAtoms(mask=atoms.get_tags() > 1)]
    atoms.info = {}
    return atoms


def by_bfgs(atoms, wrap=lambda atoms: atoms, fmax=0.01):
    atoms = atoms.copy()
    atoms.calc = EMT()
    (optimiser := BFGS(wrap(atoms), logfile=None)).run(fmax, 500)
    return atoms, optimiser.nsteps + 1


@pytest.fixture(scope="module")
def hop():
    first = by_bfgs(adatom())[0]
    last = adatom()
    last.positions[-1] += last.cell[0] / 2
    images = [first.copy() for _ in range(4)] + [by_bfgs(last)[0].copy()]
    NEB(images, method="improvedtangent").interpolate()
    return images


def test_the_surrogate_meets_its_labels_and_is_conservative(alloy_sets):
    frames = [alloy_sets[0][0].copy() for _ in range(4)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.03, seed=SEED + seed)
        atoms.set_cell(atoms.cell * (1 + 0.004 * seed), scale_atoms=True)
    labels = [as_example(labelled(atoms, EMT())) for atoms in frames[:3]]
    frames[3].calc = surrogate = Surrogate(
        labels, frames, SETTINGS.fit.minimum_kernel, SETTINGS, cell=True
    )
    for own in labels:
        assert surrogate.get_potential_energy(own.atoms) == pytest.approx(own.energy, abs=3e-3)
        np.testing.assert_allclose(surrogate.get_forces(own.atoms), own.forces, atol=3e-3)
        np.testing.assert_allclose(surrogate.get_stress(own.atoms), own.stress, atol=1e-4)
    assert surrogate.deviation(frames[0]) < 2e-3 < surrogate.deviation(frames[3])
    atoms = frames[3]
    np.testing.assert_allclose(
        atoms.get_forces(), calculate_numerical_forces(atoms, 1e-4), atol=1e-5
    )
    np.testing.assert_allclose(
        atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), atol=1e-6
    )


def tilted(degrees):
    atoms = molecule("N2", vacuum=4, pbc=(True, True, False))
    atoms.rattle(0.02, seed=SEED + degrees)
    atoms.rotate(degrees, "x", center="COP")
    return atoms


def test_the_surrogate_meets_forces_that_no_pair_can_give():
    *frames, between = map(tilted, (20, 45, 70, 33))
    labels = [as_example(labelled(atoms, Turned())) for atoms in frames]
    between.calc = surrogate = Surrogate(labels, frames, SETTINGS.fit.minimum_kernel, SETTINGS)
    for own in labels:
        np.testing.assert_allclose(surrogate.get_forces(own.atoms), own.forces, atol=3e-3)
    assert surrogate.deviation(frames[0]) < 2e-3 < surrogate.deviation(between)
    np.testing.assert_allclose(
        between.get_forces(), calculate_numerical_forces(between, 1e-4), atol=1e-4
    )


@pytest.mark.parametrize("degrees", [0, 40])
def test_a_molecule_relaxes_under_a_torque(tmp_path, degrees):
    found = ActiveLearner(oracle=Turned, directory=tmp_path).relax(tilted(degrees))
    assert found.converged, found.reason
    bond = found.atoms.get_distance(0, 1, vector=True)
    assert abs(bond[2]) < 0.1 * np.linalg.norm(bond)


def test_a_slab_relaxes_with_fewer_calls_and_resumes(tmp_path):
    start = adatom()
    start.rattle(0.15, seed=SEED + 1)
    before = start.positions.copy()
    oracle = partial(Logged, tmp_path / "log")
    learner = partial(ActiveLearner, oracle=oracle, directory=tmp_path / "run")
    short = learner().relax(start, max_labels=2)
    assert (short.converged, short.labels, short.reason) == (False, 2, "the label budget is spent")
    found = learner().relax(start)
    (plain, steps) = by_bfgs(start, fmax=0.05)
    assert found.converged
    assert found.labels == len(calls(tmp_path / "log")) <= 0.7 * steps
    assert np.linalg.norm(labelled(found.atoms, EMT()).get_forces(), axis=1).max() < 0.05
    assert found.atoms.get_potential_energy() < plain.get_potential_energy() + 0.01
    np.testing.assert_array_equal(found.atoms.positions[:8], before[:8])
    np.testing.assert_array_equal(start.positions, before)
    assert learner().relax(start).labels == len(calls(tmp_path / "log"))
    assert learner().relax(start, fmax=0.005).fmax < 0.005
    assert GMPPotential().fit(learner().labelled, max_steps=2).trained


@pytest.mark.parametrize("pressure", [0, 5])
def test_the_cell_relaxes(tmp_path, pressure):
    start = bulk("Cu", a=3.9, cubic=True)
    start.symbols[0] = "Au"
    start.rattle(0.05)
    wrap = partial(FrechetCellFilter, scalar_pressure=pressure * units.GPa)
    learner = ActiveLearner(oracle=EMT, directory=tmp_path)
    found = (
        learner.relax(wrap(start), fmax=0.01)
        if pressure
        else learner.relax(start, fmax=0.01, cell=True)
    )
    assert found.converged
    assert found.atoms.get_volume() == pytest.approx(by_bfgs(start, wrap)[0].get_volume(), rel=2e-3)


def test_an_anion_relaxes_as_an_anion_and_keeps_a_fixed_bond(tmp_path):
    start = molecule("CH3COOH")
    del start[3]
    start.info["charge"] = -1
    start.constraints = [FixBondLengths([(0, 3)])]
    found = ActiveLearner(oracle="xtb", directory=tmp_path).relax(start)
    assert found.converged
    assert found.atoms.get_distance(0, 3) == pytest.approx(start.get_distance(0, 3), abs=1e-4)
    ion = found.atoms.copy()
    ion.set_initial_charges(-np.eye(7)[2])
    expected = NamedOracle("xtb")().get_potential_energy(ion)
    assert found.atoms.get_potential_energy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["trained", "wrapped"])
def test_any_model_helps_even_if_it_cannot_learn(kind, calc, copper, tmp_path):
    copper.rattle(0.12, seed=SEED + 2)
    model = calc if kind == "trained" else UncertainCalculator(CalculatorPotential(EMT()))
    learner = ActiveLearner(model, oracle=EMT, directory=tmp_path / "run")
    with pytest.raises(InputError, match=r"training=|cannot be trained"):
        learner.learn_from_pool([copper])
    assert not learner.directory.exists()
    found = learner.relax(copper, fmax=0.005)
    assert found.converged
    bare = ActiveLearner(oracle=EMT, directory=tmp_path / "bare").relax(copper, fmax=0.005)
    assert found.labels < bare.labels


def test_a_failed_job_shortens_the_step(tmp_path):
    class Touchy(EMT):
        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.converged = not str(self.directory).endswith("2")

    with pytest.warns(UserWarning, match="1 of 1 jobs failed"):
        assert ActiveLearner(oracle=Touchy, directory=tmp_path).relax(adatom()).converged


def test_the_barrier_is_that_of_a_plain_band(hop, tmp_path):
    plain = [atoms.copy() for atoms in hop]
    for atoms in plain:
        atoms.calc = EMT()
    BFGS(NEB(plain, climb=True, method="improvedtangent"), logfile=None).run(0.02)
    barrier = plain[2].get_potential_energy() - plain[0].get_potential_energy()
    wrapped = [atoms.copy() for atoms in hop]
    wrapped[3].positions[-1] -= wrapped[3].cell[0]
    with ThreadPoolExecutor(3) as executor:
        learner = ActiveLearner(oracle=EMT, directory=tmp_path, executor=executor)
        assert not learner.neb(wrapped, max_labels=2).converged
        found = learner.neb(wrapped)
    assert (found.converged, len(found.images)) == (True, 5)
    assert found.labels < 15
    assert found.barrier == pytest.approx(barrier, abs=0.01)
    assert np.linalg.norm(labelled(found.images[2], EMT()).get_forces(), axis=1).max() < 0.05
    with pytest.raises(InputError, match="own prediction"):
        as_example(found.images[1])


def test_bad_starts_are_refused_before_any_label(hop, tmp_path):
    learner = ActiveLearner(oracle=EMT, directory=tmp_path)
    for band, cause in (
        (hop[:2], "two ends"),
        ([hop[0]] * 3, "interpolate"),
        ([*hop[:2], hop[2][1:]], "other atoms"),
    ):
        with pytest.raises(InputError, match=cause):
            learner.neb(band)
    with pytest.raises(InputError, match="periodic"):
        learner.relax(molecule("N2"), cell=True)
    with pytest.raises(InputError, match="up to 1000 free atoms"):
        learner.relax(bulk("Cu").repeat(11))
    with pytest.raises(AseUqError, match=r"use ActiveLearner\.neb"):
        learner.learn_from_md(lambda _: BFGS(NEB(hop, method="improvedtangent")), hop[1], steps=5)
    assert len(learner.labelled) <= 1


def test_from_the_shell(hop, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, atoms in (("first", hop[0]), ("last", hop[-1]), ("guess", adatom())):
        atoms.write(f"{name}.traj")

    def run(line):
        assert main(f"learn run {line} --oracle emt --json".split()) == 0
        return json.loads(capsys.readouterr().out)

    relaxed = run("--relax guess.traj")
    path = run("--neb first.traj last.traj --images 3")
    assert relaxed["energy"] == pytest.approx(EMT().get_potential_energy(hop[0]), abs=0.005)
    assert path["barrier"] == pytest.approx(0.37, abs=0.02)
    assert len(ase.io.read(path["file"], ":")) == 5


def test_searches_are_told_apart_by_moments_and_constraints_and_resume(tmp_path):
    learner = ActiveLearner(oracle=EMT, directory=tmp_path)
    atoms = bulk("Ni", cubic=True)
    atoms.rattle(0.03)
    for moments, constraint in (
        ([1, 1, -1, -1], FixCom),
        ([1, -1, 1, -1], FixCom),
        ([1, -1, 1, -1], partial(Hookean, 0, 1, 0.1, 2.4)),
        ([1, -1, 1, -1], partial(Hookean, 0, 1, 5.0, 2.4)),
    ):
        counts = [len(learner.labelled)]
        for own in [constraint(), constraint()]:
            atoms.set_initial_magnetic_moments(moments)
            atoms.set_constraint(own)
            learner.relax(atoms, fmax=0.2)
            counts.append(len(learner.labelled))
        assert counts[0] < counts[1] == counts[2]


def band(first, last, count, method="linear"):
    images = [first.copy() for _ in range(count + 1)] + [last.copy()]
    NEB(images, method="improvedtangent").interpolate(method, apply_constraint=False)
    return images


def imaginary_modes(atoms, folder, calculator=EMT):
    """Return those over 15 cm⁻¹, from ASE's whole Hessian."""
    atoms = atoms.copy()
    atoms.calc = calculator()
    (vibrations := Vibrations(atoms, name=folder / "vibrations")).run()
    return [own for own in vibrations.get_frequencies().imag if own > 15]


@pytest.fixture
def hollows(data):
    names = ("first", "last", "diagonal")
    return [ase.io.read(data / f"cases/hop-{name}.extxyz") for name in names]


def test_a_band_over_a_hilltop_goes_on_down_to_a_saddle(hollows, tmp_path):
    found = ActiveLearner(oracle=EMT, directory=tmp_path / "run").neb(band(*hollows[::2], 5))
    assert (found.converged, found.barrier) == (True, pytest.approx(0.375, abs=0.005))
    top = max(found.images, key=lambda atoms: atoms.get_potential_energy())
    assert imaginary_modes(top, tmp_path) == [pytest.approx(found.frequency, rel=0.15)]


def test_the_barrier_is_from_relaxed_ends(hollows, tmp_path):
    for atoms in hollows:
        atoms.positions[-1, 2] += 0.3
    found = ActiveLearner(oracle=EMT, directory=tmp_path).neb(band(*hollows[:2], 3))
    assert (found.converged, found.barrier) == (True, pytest.approx(0.375, abs=0.005))


@pytest.mark.parametrize(
    ("spring", "barrier"),
    [(Hookean(12, (0, 0, 1, -9.0), k=0.5), 0.467), (ExternalForce(12, 0, 0.1), 0.305)],
)
def test_a_spring_counts_in_the_barrier(hollows, tmp_path, spring, barrier):
    for atoms in hollows:
        atoms.constraints = [spring, *atoms.constraints]
    ends = [by_bfgs(atoms)[0] for atoms in hollows[:2]]
    found = ActiveLearner(oracle=EMT, directory=tmp_path).neb(band(*ends, 3))
    assert (found.converged, found.barrier) == (True, pytest.approx(barrier, abs=0.005))


@pytest.mark.slow
@pytest.mark.parametrize(("ether", "barrier"), [("ether-syn", 0.930), ("ether", 0.858)])
def test_the_claisen_bands_end_on_their_saddles(data, tmp_path, ether, barrier):
    ends = [ase.io.read(data / f"cases/claisen-{name}.xyz") for name in (ether, "aldehyde")]
    found = ActiveLearner(oracle="xtb", directory=tmp_path).neb(band(*ends, 5, "idpp"))
    assert (found.converged, found.barrier) == (True, pytest.approx(barrier, abs=0.005))
    assert found.frequency == pytest.approx(494, rel=0.1)


def test_a_band_whose_jobs_fail_returns_its_best_state(hollows, tmp_path):
    class Tiring(EMT):
        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.converged = int(str(self.directory)[-3:]) < 5

    with pytest.warns(UserWarning, match="jobs failed"):
        found = ActiveLearner(oracle=Tiring, directory=tmp_path).neb(band(*hollows[:2], 3))
    assert not found.converged
    assert "jobs failed" in found.reason
    assert found.barrier == pytest.approx(0.4, abs=0.1)


def test_a_symmetric_start_does_not_end_on_a_saddle(tmp_path):
    start = adatom()
    start.positions[-1, 0] += start.cell[0, 0] / 4
    found = ActiveLearner(oracle=EMT, directory=tmp_path / "run").relax(start)
    assert found.converged
    assert not imaginary_modes(found.atoms, tmp_path)
    unstable = bulk("Cu", "bcc", a=2.85, cubic=True)
    found = ActiveLearner(oracle=EMT, directory=tmp_path / "run").relax(
        unstable, cell=True, fmax=0.01
    )
    assert (
        found.atoms.get_potential_energy()
        < by_bfgs(unstable, FrechetCellFilter)[0].get_potential_energy() - 0.03
    )


@pytest.mark.parametrize("kind", [Pin, StoredPin])
def test_a_constraint_of_the_users_own_holds_and_resumes(kind, copper, tmp_path):
    copper.rattle(0.1, seed=SEED)
    for _ in range(2):
        copper.constraints = [kind()]
        found = (learner := ActiveLearner(oracle=EMT, directory=tmp_path)).relax(copper)
        assert (found.converged, found.labels) == (True, len(learner.labelled))
        np.testing.assert_array_equal(found.atoms.positions[0], copper.positions[0])
        assert isinstance(found.atoms.constraints[0], kind)


def test_internal_coordinates_go_to_their_stated_values(data, tmp_path):
    butane = molecule("trans-butane")
    cluster = ase.io.read(data / "cases/copper-13.xyz")
    butane.constraints = [FixInternals(dihedrals_deg=[[120, [0, 1, 2, 3]]])]
    found = ActiveLearner(oracle="xtb", directory=tmp_path / "butane").relax(butane)
    assert (found.converged, found.atoms.get_dihedral(0, 1, 2, 3)) == (True, pytest.approx(120))
    cluster.rattle(0.1, seed=1)
    cluster.constraints = [FixInternals(bonds=[[2.9, [1, 5]]])]
    found = ActiveLearner(oracle=EMT, directory=tmp_path / "cluster").relax(cluster)
    assert (found.converged, found.atoms.get_distance(1, 5)) == (True, pytest.approx(2.9))


@pytest.mark.parametrize(
    "wrap", [partial(FrechetCellFilter, exp_cell_factor=1), partial(UnitCellFilter, cell_factor=1)]
)
def test_the_given_filters_own_forces_are_small(wrap, tmp_path):
    start = bulk("Cu", cubic=True, a=3.6) * 2
    found = ActiveLearner(oracle=EMT, directory=tmp_path).relax(wrap(start))
    assert found.converged
    assert abs(wrap(labelled(found.atoms, EMT())).get_forces()).max() < 0.05


def test_the_frequency_of_a_molecule_is_that_of_its_whole_hessian(tmp_path):
    first = molecule("NH3")
    last = molecule("NH3")
    last.positions[:, 2] *= -1
    images = [first.copy() for _ in range(4)] + [last]
    NEB(images, method="improvedtangent").interpolate()
    found = ActiveLearner(oracle="xtb", directory=tmp_path / "run").neb(images, fmax=0.02)
    top = max(found.images, key=lambda own: own.get_potential_energy()).copy()
    top.calc = as_oracle("xtb")()
    (vibrations := Vibrations(top, name=tmp_path / "modes")).run()
    assert found.frequency == pytest.approx(vibrations.get_frequencies().imag.max(), rel=0.1)


def test_a_band_does_not_cut_a_corner_through_an_atom(tmp_path):
    first = Atoms("CNH", [(0, 0, 0), (1.14, 0, 0), (-1.06, 0, 0)])
    images = [first.copy() for _ in range(7)]
    for share, atoms in zip(np.linspace(0, 1, 7), images, strict=True):
        atoms.positions[2] += 3.21 * share, 1.2 * np.sin(np.pi * share), 0
    found = ActiveLearner(oracle="xtb", directory=tmp_path).neb(images)
    assert found.converged
    assert found.barrier == pytest.approx(3.175, abs=0.01)


def test_a_squeezed_bond_that_turns_freely_is_no_saddle(tmp_path):
    oracle = partial(MorsePotential, epsilon=4.5, r0=0.8, rho0=1.9)
    start = Atoms("H2", [(0, 0, 0), (0.797, 0, 0)], cell=[4, 4, 4], pbc=True)
    assert 0.1 < labelled(start, oracle()).get_forces()[1, 0] < 0.2
    found = ActiveLearner(oracle=oracle, directory=tmp_path).relax(start, fmax=0.2)
    assert found.converged
    assert found.atoms.get_distance(0, 1) == pytest.approx(0.8, abs=0.003)


class Shoulder(Calculator):
    """A dimer whose energy falls ever faster from a shoulder at 2.5 Å, into a well near 3.3 Å."""

    implemented_properties = ("energy", "forces")

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, properties, system_changes)
        vector = atoms.positions[1] - atoms.positions[0]
        x = np.linalg.norm(vector) - 2.5
        pull = (0.08 + 18 * x**2 - 22 * x**3) * vector / np.linalg.norm(vector)
        self.results = {
            "energy": 5.5 * x**4 - 6 * x**3 - 0.08 * x,
            "forces": np.array([-pull, pull]),
        }


def test_a_relaxation_goes_on_down_a_slope_that_gets_steeper(tmp_path):
    learner = ActiveLearner(oracle=Shoulder, directory=tmp_path / "run")
    found = learner.relax(Atoms("Si2", [(0, 0, 0), (0, 0, 2.4)]))
    assert found.converged, found
    assert found.atoms.get_distance(0, 1) == pytest.approx(3.324, abs=0.01)
