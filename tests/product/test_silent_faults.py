"""Cases in which a wrong number could pass for a right one."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from helpers import SEED, labelled, with_labels

from ase_uq import (
    ActiveLearner,
    AseUqWarning,
    CalculatorPotential,
    EnsemblePotential,
    GMPPotential,
    Guard,
    InputError,
    ModelFileError,
    NotCalibratedError,
    UncertainCalculator,
    check_potential,
    evaluate,
    read_dataset,
)
from ase_uq.dynamics import langevin
from ase_uq.potentials import base
from ase_uq.uncertainty.conformal.quantile import hierarchical_quantile


def lennard_jones(epsilon=0.2):
    return LennardJones(sigma=2.3, epsilon=epsilon, rc=5.0, smooth=True)


class Hidden(Calculator):
    """EMT times a weight that lies behind another object, times that of a head."""

    implemented_properties = ("energy", "forces")

    def __init__(self, weight=1.1, head="a", noise=0.0):
        super().__init__()
        self.predictor, self.head = SimpleNamespace(model=torch.nn.Linear(1, 1)), head
        torch.nn.init.constant_(self.predictor.model.weight, weight)
        self.noise, self.rng = noise, np.random.default_rng(int(1e6 * noise))

    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        factor = self.predictor.model.weight.item() * {"a": 1, "b": 1.2}[self.head]
        factor += self.noise * self.rng.normal()
        plain = labelled(atoms, EMT()).calc.results
        self.results = {name: factor * plain[name] for name in self.implemented_properties}


def wrapped(calculator, sets, **options):
    calc = UncertainCalculator(CalculatorPotential(calculator, **options))
    return calc.calibrate(sets[1][:12], training=sets[0][:12])


@pytest.mark.parametrize("other", [{"weight": 1.12}, {"head": "b"}])
def test_weights_that_the_hash_misses_are_told_by_behaviour(alloy_sets, tmp_path, other):
    wrapped(Hidden(), alloy_sets).save(path := tmp_path / "model.uq")
    assert UncertainCalculator.load(path, calculator=Hidden()).calibrated
    with pytest.raises(ModelFileError, match=r"other weights or settings.*forces by"):
        UncertainCalculator.load(path, calculator=Hidden(**other))


def test_a_noisy_calculator_is_still_itself(alloy_sets, tmp_path):
    wrapped(Hidden(noise=0.003), alloy_sets).save(tmp_path / "model.uq")
    assert UncertainCalculator.load(
        tmp_path / "model.uq", calculator=Hidden(noise=0.0031)
    ).calibrated


@pytest.mark.parametrize(
    "change",
    [
        lambda own: setattr(own, "head", "b"),
        lambda own: torch.nn.init.constant_(own.predictor.model.weight, 1.32),
    ],
)
def test_such_a_change_in_place_gives_new_forces_and_no_bars(alloy_sets, change):
    calc, atoms = wrapped(inner := Hidden(), alloy_sets), alloy_sets[2][0]
    before = calc.get_forces(atoms)
    change(inner)
    np.testing.assert_allclose(calc.get_forces(atoms), 1.2 * before, 1e-6)
    with pytest.raises(NotCalibratedError, match="changed after"):
        calc.get_property("uncertainty", atoms)


def test_new_parameters_give_new_forces(alloy_sets):
    calc, atoms = wrapped(inner := lennard_jones(), alloy_sets), alloy_sets[2][0]
    before = calc.get_forces(atoms)
    inner.set(epsilon=0.8)
    np.testing.assert_allclose(calc.get_forces(atoms), 4 * before)


@pytest.mark.parametrize("kind", ["gmp", "ibuq", "wrapped", "ensemble"])
def test_threads_that_share_a_calculator_get_their_own_results(model_paths, alloy_sets, kind):
    calc = UncertainCalculator.load(model_paths("ibuq" if kind == "ibuq" else "gmp"))
    if kind == "wrapped":
        calc = wrapped(lennard_jones(), alloy_sets)
    elif kind == "ensemble":
        calc = UncertainCalculator(EnsemblePotential([calc.potential, CalculatorPotential(EMT())]))
        calc.calibrate(alloy_sets[1][:12], training=alloy_sets[0][:12])
    frames = [own.repeat((1 + i % 2, 1, 1)) for i, own in enumerate(alloy_sets[2][:40])]

    def ask(atoms):
        names = ("energy", "stress", "uncertainty", "force_uncertainty")
        return np.hstack([calc.get_property(name, atoms) for name in names])

    expected, interval = list(map(ask, frames)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(ask, frames))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), 1e-7, 1e-10)


@pytest.fixture(scope="module", params=["own", "wrapped"])
def water_model(request, water_frames, tmp_path_factory):
    training, given = water_frames[:30], {}
    if request.param == "own":
        potential = GMPPotential().fit(training, max_steps=30)
    else:
        potential, given = CalculatorPotential(EMT()), {"calculator": EMT()}
    path = tmp_path_factory.mktemp("water") / "water.uq"
    UncertainCalculator(potential).calibrate(water_frames[30:55], training).save(path)
    return UncertainCalculator.load(path, **given)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (lambda a: a.info.update(charge=1), "total charge 1.0, against 0.0"),
        (lambda a: a.info.update(Total_Charge="-1"), "total charge -1.0"),
        (lambda a: a.set_initial_charges([-1, 0, 0]), "total charge -1.0"),
        (lambda a: a.info.update(multiplicity=3), "multiplicity 3.0, against 1.0"),
        (lambda a: a.info.update(total_spin=3), "spin 3.0"),
        (lambda a: a.info.update(spin=2), "spin 2.0"),
        (lambda a: a.set_initial_magnetic_moments([2, 0, 0]), "magnetic moment 2.0"),
        (lambda a: a.info.update(charge=0, spin=1, mult=1), None),
        (lambda a: a.info.update(total_spin=0), None),
        (lambda a: a.set_initial_charges([-0.8, 0.4, 0.4]), None),
    ],
)
def test_another_charge_or_spin_gets_infinite_bars_and_a_stop(
    water_model, water_frames, state, cause
):
    atoms = water_frames[56].copy()
    atoms.calc = water_model
    assert np.isfinite(water_model.get_property("uncertainty", atoms))
    state(atoms)
    neutral, own = water_model.predict([water_frames[57], atoms])
    assert np.isfinite(neutral.force_uncertainty).all()
    for found in (own, next(water_model.predict([atoms]))):
        assert set(np.isinf([found.uncertainty, *found.force_uncertainty])) == {bool(cause)}
    outcome = Guard(max_novelty=np.inf).run(langevin(atoms, 100), 1)
    assert outcome.stopped == bool(cause)
    assert (cause or "finished") in outcome.reason
    test = [labelled(atoms, EMT()), *water_frames[57:]]
    assert evaluate(water_model, test).infinite_bars == bool(cause)


def test_a_model_of_ions_takes_its_own_state_however_it_is_stated(water_frames):
    ions = [labelled(atoms, EMT()) for atoms in water_frames]
    for atoms in ions:
        atoms.info.update(charge=1, spin=2)
    calc = UncertainCalculator(GMPPotential().fit(ions[:30], max_steps=5))
    calc.calibrate(ions[30:55], ions[:30])
    for info, known in (
        ({}, True),
        ({"mult": 2}, True),
        ({"mult": 1}, False),
        ({"charge": 0}, False),
    ):
        atoms = water_frames[56].copy()
        atoms.info = info
        assert np.isfinite(calc.get_property("uncertainty", atoms)) == known


class Softening:
    factor = 0.5

    def predict(self, atoms):
        plain = super().predict(atoms)
        return replace(plain, forces=self.factor * plain.forces)


class Softened(Softening, GMPPotential):
    pass


def test_a_subclass_is_calibrated_saved_and_learned_as_itself(water_frames, tmp_path, monkeypatch):
    training, calibration, atoms = water_frames[:25], water_frames[25:45], water_frames[45]
    calc = UncertainCalculator(Softened(seed=SEED).fit(training, max_steps=100))
    calc.calibrate(calibration, training).save(path := tmp_path / "soft.uq")
    lengths = np.linalg.norm([own.get_forces() for own in calibration], axis=2)
    assert calc.calibration.errors.force_errors.mean() > 0.4 * lengths.mean()
    np.testing.assert_array_equal(
        UncertainCalculator.load(path).get_forces(atoms), calc.get_forces(atoms)
    )
    data = {"training": training, "calibration": calibration, "fit_options": {"max_steps": 3}}
    learner = ActiveLearner(calc, **data, directory=tmp_path / "run")
    learner.learn_from_pool(water_frames[45:], 1, 4)
    assert type(learner.calculator.potential) is Softened

    calc.potential.factor = 0.7
    for own in (
        fresh := UncertainCalculator(calc.potential),
        calc.calibrate(calibration, training),
    ):
        with pytest.raises(InputError, match="loaded again, it would be another potential"):
            own.save(path)
    with pytest.raises(InputError, match="loaded again"):
        ActiveLearner(fresh, **data, directory=tmp_path / "other")
    monkeypatch.delitem(base.DEFINED, "Softened")
    with pytest.raises(ModelFileError, match=r"backend 'Softened'\. Import"):
        UncertainCalculator.load(path)

    (listing := tmp_path / "soft-1.dist-info").mkdir()
    (listing / "METADATA").write_text("Name: soft\nVersion: 1\n")
    (listing / "entry_points.txt").write_text(f"[ase_uq.backends]\nSoftened = {__name__}:Softened")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(UncertainCalculator.load(path).potential) is Softened


def test_a_subclass_whose_arguments_would_be_lost_is_not_saved(tmp_path):
    class Scaled(GMPPotential):
        def __init__(self, factor=1.0, **options):
            super().__init__(**options)
            self.factor = factor

    with pytest.raises(InputError, match="own state and from_state"):
        UncertainCalculator(Scaled(2.0)).save(tmp_path / "model.uq")


def test_an_ensemble_takes_back_its_wrapped_members(calc, alloy_sets, tmp_path):
    def inner():
        return [Hidden(1.0), lennard_jones(), Hidden(1.2)]

    members = [calc.potential, *map(CalculatorPotential, inner())]
    ensemble, atoms = UncertainCalculator(EnsemblePotential(members)), alloy_sets[2][0]
    ensemble.calibrate(alloy_sets[1][:12], alloy_sets[0][:12]).save(path := tmp_path / "all.uq")
    loaded = UncertainCalculator.load(path, calculator=inner())
    assert loaded.get_property("uncertainty", atoms) == ensemble.get_property("uncertainty", atoms)
    with pytest.raises(ModelFileError, match="cannot rebuild"):
        UncertainCalculator.load(path)
    with pytest.raises(InputError, match="wraps no EMT"):
        UncertainCalculator.load(path, calculator=[*inner(), EMT()])


def test_offsets_outlive_a_setting_that_voids_the_bars(alloy_sets, tmp_path):
    calc, atoms = wrapped(lennard_jones(), alloy_sets), alloy_sets[2][0]
    energy, bar = (calc.get_property(name, atoms) for name in ("energy", "uncertainty"))
    calc.set(neighbors=5)
    with pytest.warns(AseUqWarning, match="without error bars"):
        calc.save(tmp_path / "model.uq")
    loaded = UncertainCalculator.load(tmp_path / "model.uq", calculator=lennard_jones())
    assert (loaded.get_potential_energy(atoms), loaded.calibrated) == (energy, False)
    loaded.set(alpha=0.01)
    with pytest.raises(InputError, match="too few"):
        loaded.set(neighbors=10)
    with pytest.warns(AseUqWarning, match="without error bars"):
        loaded.save(tmp_path / "model.uq")
    loaded = UncertainCalculator.load(tmp_path / "model.uq", calculator=lennard_jones())
    loaded.set(neighbors=10, alpha=0.1)
    assert loaded.get_property("uncertainty", atoms) == bar


def test_batches_give_stress_and_run_each_member_once(alloy_sets):
    class Counted(LennardJones):
        calls = 0

        def calculate(self, *arguments):
            Counted.calls += 1
            super().calculate(*arguments)

    members = [CalculatorPotential(Counted(sigma=2.3, epsilon=own)) for own in (0.1, 0.2)]
    calc, frames = UncertainCalculator(EnsemblePotential(members)), alloy_sets[2][:5]
    calc.calibrate(alloy_sets[1][:12], alloy_sets[0][:12])
    Counted.calls = 0
    results = list(calc.predict(frames))
    assert Counted.calls == 2 * 5
    for atoms, result in zip(frames, results, strict=True):
        for name in ("stress", "energies", "force_deviation"):
            np.testing.assert_allclose(getattr(result, name), calc.get_property(name, atoms))


@pytest.mark.parametrize("share", [0.4, 0.9])
def test_noise_on_symmetric_cells_does_not_blow_up_the_bars(share):
    rng, frames = np.random.default_rng(SEED), []
    for _ in range(140):
        atoms = bulk("Cu", cubic=True)
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.02, (3, 3))), scale_atoms=True)
        atoms.rattle(0.08 * (rng.random() > share), rng=rng)
        noisy = EMT().get_forces(atoms) + rng.normal(0, 0.004, (4, 3))
        frames.append(labelled(atoms, EMT(), forces=noisy))
    members = [GMPPotential(seed=SEED + seed).fit(frames[:60], max_steps=60) for seed in range(2)]
    for scale in ("deviation", "latent", "mahalanobis"):
        calc = UncertainCalculator(EnsemblePotential(members), scale=scale)
        forces = evaluate(calc.calibrate(frames[60:100], frames[:60]), frames[100:]).forces
        assert forces.bar.mean_width < 5 * forces.constant_bar.mean_width, scale


def test_copies_count_once(calc, alloy_sets):
    frames = alloy_sets[1][:20]
    turned = [own.repeat((1, 2, 1))[::-1] for own in frames]
    for atoms in turned:
        atoms.rotate(30, "x", rotate_cell=True)
    with pytest.raises(InputError, match=r"distinct .* at least 9, and there are 1"):
        calc.calibrate([frames[0]] * 40)
    copies = [labelled(atoms, EMT()) for atoms in turned]
    assert len(calc.calibrate(frames + frames + copies).calibration.errors) == 20


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda sets, i: sets[0][i].copy(), "copies of training"),
        (lambda sets, i: sets[0][i].repeat((1, 2, 1)), "copies of training"),
        (lambda sets, i: sets[1][0].copy(), "copies of each other"),
    ],
)
def test_near_copies_get_a_warning(calc, alloy_sets, make, words):
    frames = [make(alloy_sets, index) for index in range(20)]
    for index, atoms in enumerate(frames):
        atoms.rattle(0.001, seed=SEED + index)
    with pytest.warns(AseUqWarning, match=words):
        calc.calibrate([labelled(atoms, EMT()) for atoms in frames])


def test_two_levels_of_theory_are_refused_wherever_they_meet(water_frames, tmp_path):
    frames = [labelled(atoms, EMT()) for atoms in water_frames]
    for index, atoms in enumerate(frames):
        atoms.info["xc"] = "PBE" if index < 30 else "HSE06"
    pbe, hse = frames[:30], frames[30:]
    UncertainCalculator(GMPPotential().fit(pbe, max_steps=2)).save(tmp_path / "pbe.uq")
    calc = UncertainCalculator.load(tmp_path / "pbe.uq")
    shifted = [
        with_labels(own, energy=own.get_potential_energy() - 500 * (index % 2))
        for index, own in enumerate(water_frames)
    ]
    learner = ActiveLearner(
        calc, training=pbe, directory=tmp_path / "pool", fit_options={"max_steps": 2}
    )
    for mix in (
        lambda: GMPPotential().fit(frames, max_steps=2),
        lambda: GMPPotential().fit(shifted, max_steps=2),
        lambda: calc.calibrate(hse, pbe),
        lambda: calc.calibrate(hse),
        lambda: (
            UncertainCalculator(CalculatorPotential(EMT()))
            .calibrate(pbe[:9], pbe[9:])
            .calibrate(hse)
        ),
        lambda: ActiveLearner(training=pbe, calibration=hse, directory=tmp_path / "run"),
        lambda: learner.learn_from_pool(hse, 1, 4),
    ):
        with pytest.raises(InputError, match=r"levels? of theory"):
            mix()
    assert GMPPotential().fit(read_dataset(frames, theory="any"), max_steps=2).trained
    assert calc.calibrate(read_dataset(hse, theory="any"), pbe).calibrated


@pytest.mark.parametrize("count", [9, 14, 20])
def test_force_quantiles_cover_when_the_atoms_of_a_structure_err_together(count):
    rng, owners, covered = np.random.default_rng(SEED + count), np.repeat(np.arange(count), 30), []
    for _ in range(10_000):
        scores = rng.lognormal(size=(count + 1, 1)) * rng.uniform(0.9, 1.1, (count + 1, 30))
        covered.append(
            np.mean(scores[-1] <= hierarchical_quantile(scores[:-1].ravel(), owners, 0.1))
        )
    margin = 4 * np.std(covered) / np.sqrt(len(covered))
    assert 0.9 - margin < np.mean(covered) < 0.9 + 1 / (count + 1) + margin


def test_with_nine_structures_a_force_bar_covers_their_worst_atom(calc, alloy_sets):
    errors = calc.calibrate(alloy_sets[1][:9], scale="constant").calibration.errors
    assert calc.get_property("force_uncertainty", alloy_sets[2][0])[0] == errors.force_errors.max()


def test_an_equivariant_layer_is_refused(alloy_sets):
    class Vectors(EMT):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.ModuleList([torch.nn.Identity(), torch.nn.Identity()])

        def calculate(self, *arguments):
            super().calculate(*arguments)
            scalars = np.tanh(np.outer(self.results["energies"], np.arange(1, 61)))
            self.model[0](torch.tensor(np.c_[scalars, 0.1 * self.results["forces"]]))
            self.model[1](torch.tensor(scalars))

    with pytest.raises(InputError, match=r"'model\.0' is not invariant"):
        wrapped(Vectors(), alloy_sets, layer="model.0")
    assert wrapped(Vectors(), alloy_sets, layer="model.1").calibrated


def test_check_potential_tries_batches_and_saving(water_frames):
    class Careless(Softened):
        conservative = False

        def predict_all(self, frames, device="cpu"):
            return GMPPotential.predict_all(self, frames)

    potential = Careless().fit(water_frames, max_steps=20)
    potential.factor = 0.7
    assert check_potential(potential, water_frames[0].copy()) == [
        "a batch gives other forces than a single call",
        "after saving and loading, it gives other forces",
    ]


def test_data_with_spin_1_are_singlets(water_frames):
    frames = [labelled(atoms, EMT()) for atoms in water_frames[:21]]
    for atoms in frames:
        atoms.info["spin"] = 1
    calc = UncertainCalculator(CalculatorPotential(EMT())).calibrate(frames[:10], frames[10:20])
    for multiplicity in (1, 2, 3):
        frames[20].info = {"multiplicity": multiplicity}
        assert np.isfinite(calc.get_property("uncertainty", frames[20])) == (multiplicity == 1)


def test_a_dimer_scan_is_no_second_level_of_theory(alloy_sets):
    dimers = [Atoms("Cu2", [[0, 0, 0], [0, 0, r]]) for r in np.linspace(0.9, 3, 22)]
    frames = alloy_sets[0][:20] + [labelled(atoms, EMT()) for atoms in dimers]
    assert GMPPotential().fit(frames, max_steps=2).trained


def test_two_wrappers_of_one_calculator_keep_their_results_apart(copper):
    class Charged(EMT):
        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            self.results["free_energy"] += 10 * atoms.info.get("charge", 0)

    first, second, ion = *map(CalculatorPotential, [Charged()] * 2), copper.copy()
    ion.info["charge"] = 1
    energies = [
        own.predict(a).energy for own, a in ((first, copper), (second, ion), (first, copper))
    ]
    assert energies[0] == energies[2] == pytest.approx(energies[1] - 10)
