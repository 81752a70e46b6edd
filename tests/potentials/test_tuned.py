"""Tuning a copy of a pretrained network. EMT plays the reference, with its own energy zero."""

import json
import pickle
from functools import partial
from itertools import count, islice

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from helpers import SEED, energy_mae, force_mae, with_labels
from networks import assert_it_tunes
from oracles import Logged, calls
from samples import rattled

from ase_uq import (
    ActiveLearner,
    CalculatorPotential,
    CorrectedPotential,
    Guard,
    InputError,
    UncertainCalculator,
    audit,
    check_potential,
)
from ase_uq.cli import main
from ase_uq.dynamics import Thermostat
from ase_uq.errors import NotFittedError
from ase_uq.potentials.adapted import tuner
from ase_uq.potentials.adapted.replay import variations
from ase_uq.potentials.adapted.tuned import TunedPotential
from ase_uq.potentials.pretrained.isolation import undisturbed
from ase_uq.potentials.training import budget
from ase_uq.structures.neighbors import find_pairs

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow


def cells(number, seed):
    """Two atoms of aluminium, pressed so hard that EMT differs clearly from any base."""

    def pressed(rng):
        atoms = bulk("Al", a=rng.uniform(3.55, 3.65)).repeat((2, 1, 1))
        way = rng.normal(size=3)
        atoms.positions[0] += 0.3 * way / np.linalg.norm(way)
        return atoms

    return rattled(pressed, number, seed, 0.03)


@pytest.fixture(scope="module")
def shipped():
    pytest.importorskip("chgnet")
    return UncertainCalculator.pretrained("chgnet")


@pytest.fixture(scope="module")
def base():
    pytest.importorskip("chgnet")
    return CalculatorPotential("chgnet")


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    loading = {"calculator": base.calculator}
    return assert_it_tunes(base, cells(9, 0), cells(4, 1), folder, 80, **loading)


def test_it_takes_the_energy_zero_of_the_labels_and_is_a_sound_potential(tuned):
    assert energy_mae(tuned.potential, cells(4, 1)) < 0.2  # the base's zero is 7 eV away
    assert check_potential(tuned.potential, cells(1, 2)[0], tolerance=0.02) == []
    assert "cross-validation" in tuned.calibration.caveats[0]


def test_distant_parts_add_up(tuned):
    one = Atoms("Al2", [[0, 0, 0], [2.6, 0, 0]])
    other = Atoms("Al3", molecule("H2O").positions * 3)
    other.translate([0, 0, 15])
    apart = sum(map(tuned.get_potential_energy, (one, other)))
    assert tuned.get_potential_energy(one + other) == pytest.approx(apart, abs=1e-3)


def test_no_scored_label_is_seen_by_the_network_that_it_scores(base, monkeypatch):
    frames = cells(6, 3)
    seen = []
    loop = tuner.fine_tune

    def spying(network, batches, *rest):
        seen.append({own.energy for batch in islice(batches, 12) for own in batch})
        return loop(network, batches, *rest)

    monkeypatch.setattr(tuner, "fine_tune", spying)
    monkeypatch.setattr(tuner, "replay_share", lambda *_: 0)
    folds = CorrectedPotential(base).fit(frames + frames[:1], max_steps=2).held_out.folds
    assert folds[0] == folds[-1]
    for fold in range(folds.max() + 1):
        others = [atoms for atoms, own in zip(frames, folds, strict=False) if own != fold]
        assert seen[fold] == {atoms.get_potential_energy() for atoms in others}


def test_labels_that_teach_nothing_leave_the_weights_alone(base):
    frames = [
        with_labels(atoms, energy=own.energy + 3 * len(atoms), forces=own.forces)
        for atoms in cells(5, 4)
        for own in [base.predict(atoms)]
    ]
    potential = CorrectedPotential(base).fit(frames, max_steps=5)
    assert potential.error_ratio == 1
    assert max(force_mae(potential, frames), energy_mae(potential, frames)) < 1e-3


def test_it_keeps_to_its_seconds_and_shows_progress(base, monkeypatch, capsys):
    """The clock moves by a second each time that it is read."""
    clock = type("Clock", (), {"monotonic": count().__next__})
    for module in (budget, tuner):
        monkeypatch.setattr(module, "time", clock)
    CorrectedPotential(base).fit(cells(5, 5), max_seconds=60, max_steps=10**6, progress=True)
    assert clock.monotonic() <= 60
    assert "trial 1 of" in capsys.readouterr().err


def test_what_it_cannot_do_is_refused(base):
    potential = CorrectedPotential(base)
    with pytest.raises(NotFittedError):
        potential.predict(bulk("Al"))
    with pytest.raises(InputError, match="at least 5"):
        potential.fit(cells(2, 0) * 3)
    with pytest.raises(InputError, match="unknown fit option 'hidden'"):
        potential.fit(cells(5, 0), hidden=3)
    with pytest.raises(InputError, match=r"frame 5.*does not know Og"):
        potential.fit([*cells(5, 0), with_labels(Atoms("Og2", np.eye(3)[:2] * 3), energy=0.0)])


def test_replayed_structures_differ_and_never_collide():
    source = bulk("Al", cubic=True).repeat((2, 1, 1))
    rng = np.random.default_rng(SEED)
    frames = list(islice(variations([source], rng), 12))
    assert {len(atoms) for atoms in frames} == {7, 8}
    assert max(atoms.cell.volume for atoms in frames) > 1.9 * source.cell.volume
    assert min(find_pairs(atoms, 4.0).distances().min() for atoms in frames) > 2


def test_a_pretrained_model_is_tuned_in_learning_and_goes_on_from_its_weights(
    shipped, tmp_path, monkeypatch
):
    starts = []
    continued = tuner.Tuner.continued

    def spying(self, start, emphasis):
        starts.append(start is self.original)
        return continued(self, start, emphasis)

    monkeypatch.setattr(tuner.Tuner, "continued", spying)
    options = {"fit_options": {"max_steps": 3}, "calibration_share": 0.5, "seed": SEED}
    learner = ActiveLearner(shipped, oracle="emt", directory=tmp_path, **options)
    learner.learn_from_pool([atoms.copy() for atoms in cells(20, 6)], 2, 10)
    assert starts == [True, False]
    assert learner.calculator.potential.base.fingerprint == shipped.potential.fingerprint
    assert learner.calculator.calibration.grouping is None
    assert energy_mae(learner.calculator.potential, cells(3, 1)) < 0.5


def test_an_audit_tunes_a_pretrained_model_on_labels_that_do_not_calibrate_it(shipped, tmp_path):
    frames = [atoms.copy() for atoms in cells(12, 7)]
    found = audit(shipped, frames, "emt", labels=12, max_steps=3, directory=tmp_path)
    new = found.calculator
    assert found.promise
    assert (found.tuned, len(new.potential.training_keys), len(new.calibration.keys)) == (3, 3, 9)
    assert not new.calibration.shipped_for
    assert energy_mae(new.potential, cells(3, 1)) < 0.5


def test_an_audit_that_cannot_succeed_pays_for_nothing(shipped, tuned, tmp_path):
    frames = [atoms.copy() for atoms in cells(12, 7)]
    oracle = partial(Logged, tmp_path / "log")
    foreign = [Atoms("Og2", a.positions, cell=a.cell, pbc=True) for a in frames]
    copper = [Atoms("Cu2", a.positions, cell=a.cell, pbc=True) for a in frames]
    for calc, run, options, cause in (
        (shipped, frames, {"labels": 10}, "needs 11 labels"),
        (shipped, frames[:10], {}, "needs 11 labels"),
        (shipped, foreign, {}, "does not know Og"),
        (tuned, copper, {}, "elements seen in training"),
        (tuned, frames, {"max_steps": 5}, "only to a pretrained"),
    ):
        with pytest.raises(InputError, match=cause):
            audit(calc, run, oracle, directory=tmp_path / "audit", **options)
    assert not (tmp_path / "log").exists() or not calls(tmp_path / "log")


@slow
def test_a_tuned_model_learns_on_and_is_audited(tuned, tmp_path):
    start = {"training": cells(9, 0), "calibration": cells(9, 8), "fit_options": {"max_steps": 8}}
    learner = ActiveLearner(tuned, oracle="emt", directory=tmp_path / "run", **start)
    learner.learn_from_pool(pool := cells(12, 9), 1, 4)
    new = learner.calculator
    test = cells(4, 1)
    assert new.calibrated
    assert new.potential.fingerprint != tuned.potential.fingerprint
    assert force_mae(new.potential, test) < force_mae(tuned.potential.base, test)
    found = audit(tuned, pool, "emt", labels=9, directory=tmp_path / "audit")
    assert found.promise
    assert found.calculator.potential is tuned.potential
    assert pickle.loads(pickle.dumps(tuned.potential)).fingerprint == tuned.potential.fingerprint


@slow
def test_given_labels_tune_a_pretrained_model_before_the_first_round(shipped, tmp_path):
    options = {"training": cells(9, 0), "fit_options": {"max_steps": 5}, "oracle": "emt"}
    first = ActiveLearner(shipped, directory=tmp_path, **options).calculator
    assert isinstance(first.potential, TunedPotential)
    assert first.calibration.cross_validated
    again = ActiveLearner(shipped, directory=tmp_path, **options).calculator
    assert again.potential.fingerprint == first.potential.fingerprint


@slow
def test_a_pretrained_model_learns_during_md(shipped, tmp_path):
    options = {"oracle": "emt", "fit_options": {"max_steps": 3}, "seed": SEED}
    learner = ActiveLearner(shipped, directory=tmp_path, **options)
    guard = Guard(max_force_uncertainty=1e-4)
    learner.learn_from_md(Thermostat(600), cells(1, 0), steps=30, guard=guard, max_labels=15)
    assert isinstance(learner.calculator.potential, TunedPotential)
    assert learner.calculator.calibrated


@slow
def test_the_commands(tmp_path, monkeypatch, capsys):
    pytest.importorskip("chgnet")
    monkeypatch.chdir(tmp_path)
    ase.io.write("data.traj", cells(11, 0))
    for command, kind in (
        (
            "learn run --model chgnet --pool data.traj --rounds 1 --batch-size 4 --max-steps 2",
            TunedPotential,
        ),
        ("audit chgnet data.traj --oracle emt --labels 11 --max-steps 2", TunedPotential),
        ("audit chgnet data.traj --oracle emt --labels 11 --no-tuning", CalculatorPotential),
        ("train data.traj --base chgnet --max-steps 5", TunedPotential),
    ):
        assert main([*command.split(), "--json"]) == 0
        assert (
            type(UncertainCalculator.load(json.loads(capsys.readouterr().out)["model"]).potential)
            is kind
        )


@slow
def test_sevennet_is_tuned_and_its_surface_energy_settles(tmp_path):
    pytest.importorskip("sevenn")
    calc = assert_it_tunes(CalculatorPotential("sevennet"), cells(9, 0), cells(4, 1), tmp_path, 80)
    each = calc.get_potential_energy(bulk("Al", a=4.05))
    surfaces = []
    for layers in (32, 64):
        slab = fcc111("Al", (1, 1, layers), a=4.05, vacuum=8)
        excess = calc.get_potential_energy(slab) - layers * each
        surfaces.append(16.02 * excess / (2 * slab.cell.area(2)))
    assert surfaces[0] == pytest.approx(surfaces[1], abs=0.01)


@pytest.mark.slow
def test_the_r2scan_base_is_its_calculator_and_is_tuned_and_loaded_by_name(alloy_sets, tmp_path):
    pytest.importorskip("sevenn")
    from sevenn.calculator import SevenNetCalculator

    base = CalculatorPotential("sevennet-r2scan")
    frames = alloy_sets[0][:6]
    with undisturbed():
        levels = [SevenNetCalculator("7net-mf-0", modal=name) for name in ("R2SCAN", "PBE")]
    r2scan, pbe = (level.get_potential_energy(frames[0].copy()) for level in levels)
    assert base.predict(frames[0]).energy == pytest.approx(r2scan, abs=1e-3)
    assert abs(r2scan - pbe) > 1

    tuned = CorrectedPotential(base)
    tuned.retrain(frames, [], restart=True, max_steps=3)
    UncertainCalculator(tuned).save(tmp_path / "tuned.uq")
    loaded = UncertainCalculator.load(tmp_path / "tuned.uq")
    assert loaded.potential.base.packaged_name == "sevennet-r2scan"
    assert loaded.get_forces(frames[0]) == pytest.approx(tuned.predict(frames[0]).forces, abs=1e-5)
    with pytest.raises(InputError, match="--base"):
        UncertainCalculator.pretrained("sevennet-r2scan")
