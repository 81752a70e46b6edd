"""Learning from a pool of structures."""

import csv
from concurrent.futures import ThreadPoolExecutor

import ase.db
import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from chance import assert_fits
from helpers import SEED, energy_mae, force_mae
from matplotlib.image import imread
from samples import rattled, strained_alloy

from ase_uq import ActiveLearner, InputError, UncertainCalculator, evaluate
from ase_uq.errors import RunFolderError
from ase_uq.learning.pool import selection
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.groups import FAMILIAR, NOVEL


def with_role(learner, role):
    return [atoms for atoms in learner.labelled if atoms.info["role"] == role]


@pytest.mark.parametrize("backend", ["gmp", pytest.param("ibuq", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_a_new_element_is_learned_and_calibrated_by_itself(learner, calc, gold_pool, alloy_sets):
    run = learner(steps=300)
    test = gold_pool[200::2]
    before = calc.potential.fingerprint
    summary = run.learn_from_pool(gold_pool[:200], rounds=2, batch_size=40)
    model = run.calculator
    assert (summary.labels, summary.rounds, calc.potential.fingerprint) == (80, 2, before)
    assert np.mean(["Au" in atoms.symbols for atoms in run.labelled]) > 0.75
    assert energy_mae(model.potential, test) < 0.1 * energy_mae(calc.potential, test)
    old = alloy_sets[2][:60]
    assert force_mae(model.potential, old) < 1.2 * force_mae(calc.potential, old)

    drawn = with_role(run, "calibration")
    assert len(drawn) == 20
    assert not np.isin(structure_keys(drawn), model.potential.training_keys).any()
    errors = [abs(model.get_potential_energy(a) - a.get_potential_energy()) for a in drawn]
    bars = model.model.predict(drawn).bars
    # Without the rule, which may widen any bar, the rank is that of these 20 alone.
    conformal = model.model.quantiles(NOVEL).energy_bars(bars.energy_scales, bars.signals.sizes)
    assert np.less_equal(errors, conformal * (1 + 1e-4)).sum() == 19
    assert (bars.uncertainty >= conformal).all()
    assert_fits(evaluate(model, test).forces.bar, len(drawn), len(test))

    rows = list(csv.DictReader((run.directory / "history.csv").read_text().splitlines()))
    assert [row["labels"] for row in rows] == ["40", "80"]
    assert imread(run.directory / "learning-curve.png").std() > 0
    assert ase.db.connect(run.directory / "labels.db").count(role="training") == 60
    assert len(list(run.directory.glob("rounds/*/model.uq"))) == 3


def test_a_new_element_with_too_few_draws_keeps_infinite_bars(learner, gold_pool):
    run = learner()
    run.learn_from_pool(gold_pool, rounds=1, batch_size=8)
    assert run.calculator.get_property("uncertainty", gold_pool[0]) == np.inf
    assert run.calculator.get_property("uncertainty", gold_pool[1]) < np.inf


def test_without_a_new_element_the_first_model_fixes_the_groups(learner, calc, alloy_sets):
    pool = rattled(strained_alloy, 100, 20, 0.3)
    run = learner(steps=100)
    run.learn_from_pool(pool, rounds=2, batch_size=20)
    model = UncertainCalculator.load(run.model_path)
    flagged = [calc.get_property("out_of_distribution", atoms) for atoms in pool]
    assert [model.calibration.grouping(atoms) == NOVEL for atoms in pool] == flagged
    assert model.model.quantiles(NOVEL).count == len(with_role(run, "calibration")) >= 9
    familiar = sum(not calc.get_property("out_of_distribution", atoms) for atoms in alloy_sets[1])
    assert model.model.quantiles(FAMILIAR).count == familiar


def test_it_ends_on_a_tolerance_or_an_empty_pool_and_repeats_no_structure(learner, alloy_sets):
    pool = alloy_sets[2][:20] + alloy_sets[2][:5] + alloy_sets[0][:5] + alloy_sets[1][:5]
    summary = learner("easy").learn_from_pool(pool, rounds=9, batch_size=4, tolerance=10.0)
    assert (summary.rounds, "tolerance" in summary.reason) == (2, True)
    run = learner()
    summary = run.learn_from_pool(
        pool, rounds=9, batch_size=8, tolerance=10.0, force_tolerance=1e-9
    )
    assert (summary.rounds, summary.reason) == (3, "the pool is used up")
    assert sorted(structure_keys(run.labelled)) == sorted(structure_keys(pool[:20]))


def test_it_can_start_from_no_model(tmp_path, alloy_sets):
    run = ActiveLearner(directory=tmp_path, fit_options={"max_steps": 100}, seed=SEED)
    run.learn_from_pool(alloy_sets[0], rounds=2, batch_size=24)
    assert evaluate(run.calculator, alloy_sets[2][:40]).forces.mae < 0.08


def test_a_large_pool_is_scored_in_chunks_on_the_executor(learner, gold_pool, monkeypatch):
    monkeypatch.setattr(selection, "CHUNK_SIZE", 64)
    tasks = []

    class Counting(ThreadPoolExecutor):
        def submit(self, *arguments):
            tasks.append(arguments)
            return super().submit(*arguments)

    with Counting(2) as executor:
        runs = [learner("threads", executor=executor), learner("alone")]
        for run in runs:
            run.learn_from_pool(gold_pool, rounds=1, batch_size=10)
    assert len(tasks) == 5
    assert runs[0].calculator.potential.fingerprint == runs[1].calculator.potential.fingerprint


def test_a_resume_with_other_settings_is_refused(learner, gold_pool, alloy_sets, tmp_path):
    learner().learn_from_pool(gold_pool, rounds=1, batch_size=4)
    for options, message in (
        ({"steps": 11}, "fit_options"),
        ({"seed": SEED + 1}, rf"seed \({SEED}, not {SEED + 1}\)"),
        ({"training": alloy_sets[0][1:]}, "training"),
    ):
        with pytest.raises(RunFolderError, match=f"other settings: {message}"):
            learner(**options)
    bare = ActiveLearner(directory=tmp_path / "run")
    with pytest.raises(RunFolderError, match=r"batch_size \(4, not 5\)"):
        bare.learn_from_pool(gold_pool, rounds=2, batch_size=5)
    with pytest.raises(RunFolderError, match="other settings: pool"):
        bare.learn_from_pool(gold_pool[1:], rounds=2, batch_size=4)
    assert bare.learn_from_pool(gold_pool, rounds=1, batch_size=4).labels == 4
    assert bare.learn_from_pool(gold_pool, rounds=2, batch_size=4).labels == 8


def test_mistakes_are_found_before_any_label_is_bought(learner, calc, gold_pool, tmp_path):
    with pytest.raises(InputError, match="unknown fit option 'epochs'"):
        learner(fit_options={"epochs": 3})
    with pytest.raises(InputError, match="new calculator for each job"):
        learner(oracle=EMT())
    with pytest.raises(InputError, match="would forget"):
        learner(training=None)
    assert not (tmp_path / "run").exists()
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(RunFolderError, match="holds other files"):
        learner(".")
    with pytest.raises(InputError, match="frame 1: the energy label is missing"):
        learner().learn_from_pool([gold_pool[0], gold_pool[1].copy()])
    assert not learner().labelled


def test_what_the_first_model_has_seen_is_never_bought(learner, alloy_sets):
    run = learner(training=alloy_sets[0][:50])
    assert run.learn_from_pool(alloy_sets[0][50:] + alloy_sets[2][:3], batch_size=8).labels == 3


def test_fit_options_may_change_after_training_failed(learner, gold_pool):
    with pytest.raises(InputError, match="validation_fraction"):
        learner(fit_options={"validation_fraction": 2}).learn_from_pool(gold_pool, 1, 4)
    assert learner().learn_from_pool(gold_pool, 1, 4).labels == 4
