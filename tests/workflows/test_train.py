"""`ase_uq.train`: its inputs, its three kinds of training, and what an interruption leaves."""

import subprocess
import sys
from itertools import count
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import LinearCombinationCalculator
from chance import least_coverage
from helpers import SEED, force_mae, labelled
from samples import rattled

from ase_uq import (
    AseUqWarning,
    CalculatorPotential,
    CorrectedPotential,
    GMPPotential,
    InputError,
    UncertainCalculator,
    evaluate,
    train,
)
from ase_uq.cli import main
from ase_uq.learning.distillation import student
from ase_uq.learning.first_model import first_model
from ase_uq.potentials.training.budget import Budget
from ase_uq.potentials.training.torch_network import TorchNetwork
from ase_uq.runtime.interrupts import Interruption


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def frames(alloy_sets):
    return alloy_sets[2][:40]


def unlike_emt(number, seed):
    """Return copper with labels that EMT, the base, has clearly wrong."""
    extra = LennardJones(sigma=2.3, epsilon=0.03, rc=4.5, smooth=True)
    reference = LinearCombinationCalculator([EMT(), extra], [1.0, 1.0])
    cells = rattled(lambda rng: bulk("Cu", cubic=True), number, seed, 0.1)
    return [labelled(atoms, reference) for atoms in cells]


def pressed_aluminium(number, seed):
    return rattled(lambda rng: bulk("Al", a=3.6).repeat((2, 1, 1)), number, seed, 0.15)


def interrupt(monkeypatch, fit, step):
    """Press Ctrl-C once, before this step of this fit. Both count from 1."""
    steps = Budget.steps
    fits = count(1)

    def interrupted_steps(budget, *arguments, **options):
        number = next(fits)
        for state in steps(budget, *arguments, **options):
            if (number, state[0]) == (fit, step):
                raise KeyboardInterrupt
            yield state

    monkeypatch.setattr(Budget, "steps", interrupted_steps)


def assert_bars_cover(calculator, frames):
    found = evaluate(calculator, frames)
    least = least_coverage(len(calculator.calibration.errors), len(frames))
    assert np.isfinite(found.forces.bar.mean_width)
    assert min(found.energy.bar.coverage, found.forces.bar.coverage) >= least


def test_atoms_give_a_calibrated_and_tested_model_and_no_file(frames, folder):
    result = train(frames, max_steps=20, seed=SEED, alpha=0.2, hidden=(16, 16), cutoff=4.0)
    assert [len(part) for part in result.structures.values()] == [32, 4, 4]
    expected = evaluate(result.calculator, result.structures["test"])
    assert result.evaluation.forces.mae == pytest.approx(expected.forces.mae)
    assert result.calculator.settings.alpha == 0.2
    assert result.calculator.potential.hidden == (16, 16)
    assert result.calculator.potential.descriptor.cutoff == 4.0
    assert not list(folder.iterdir())


def test_every_form_of_the_data_and_the_command_give_the_same_model(frames, folder):
    (folder / "runs").mkdir()
    ase.io.write("runs/a.traj", frames[:25])
    ase.io.write("runs/b.traj", frames[25:])
    assert main(["train", "runs", "--max-steps", "5", "--seed", str(SEED)]) == 0
    expected = UncertainCalculator.load("model.uq").get_forces(frames[0])
    paths = ["runs/a.traj", Path("runs/b.traj")]
    for data in (frames, iter(frames), "runs", paths, iter(paths)):
        calculator = train(data, max_steps=5, seed=SEED).calculator
        np.testing.assert_allclose(calculator.get_forces(frames[0]), expected, atol=1e-5)


def test_without_a_test_set_there_is_no_evaluation(frames):
    result = train(frames, fractions=(0.7, 0.3, 0), max_steps=2, save_split="parts")
    assert result.evaluation is None
    assert len(ase.io.read("parts/calibration.traj", ":")) == 12


def test_an_output_is_replaced_only_on_request_and_an_input_never(frames):
    train(frames, output="model.uq", max_steps=2, save_split="parts")
    with pytest.raises(InputError, match="force=True"):
        train(frames, output="model.uq", max_steps=2)
    train(frames, output="model.uq", force=True, max_steps=2, alpha=0.2)
    assert UncertainCalculator.load("model.uq").settings.alpha == 0.2
    with pytest.raises(InputError, match="is an input"):
        train(frames, base="model.uq", output="model.uq", force=True)
    with pytest.raises(InputError, match="is an input"):
        train(Path("parts").glob("*.traj"), save_split="parts", force=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"student": True}, "base="),
        ({"base": "emt", "fractions": (0.8, 0.1, 0.1)}, "fractions="),
        ({"base": "emt", "hidden": (8,)}, "hidden="),
        ({"base": EMT(), "calculator": EMT()}, "calculator="),
        ({"base": EMT}, "expected an ASE calculator object"),
        ({"backend": "tuned"}, "backend must be"),
        ({"size": "huge", "cutoff": 4.0}, "size must be"),
        ({"fractions": (0.5, 0.5)}, "three shares"),
        ({"cutoff": 0}, "cutoff must be above zero"),
        ({"seed": -1}, "seed must be"),
        ({"max_step": 5}, "no argument 'max_step'"),
        ({"energy_key": "E"}, "'E' is missing"),
    ],
)
def test_arguments_that_cannot_work_are_refused(frames, arguments, message):
    with pytest.raises(InputError, match=message):
        train(frames, **arguments)


@pytest.mark.parametrize(
    "make_base",
    [
        lambda: "emt",
        EMT,
        lambda: CalculatorPotential(EMT()),
        lambda: UncertainCalculator(CalculatorPotential(EMT())),
    ],
    ids=["name", "calculator", "potential", "model"],
)
def test_a_base_is_corrected_and_calibrated_on_every_structure(make_base):
    notes = []
    result = train(unlike_emt(10, 0), base=make_base(), max_steps=3, on_note=notes.append)
    assert isinstance(result.calculator.potential, CorrectedPotential)
    assert len(result.calculator.calibration.errors) == 10
    assert result.evaluation is None
    assert 0 < result.error_over_base <= 1
    assert notes[0].startswith("correcting")


def test_too_few_structures_give_a_model_without_bars_and_say_so():
    with pytest.warns(AseUqWarning, match="no error bars"):
        result = train(unlike_emt(6, 0), base="emt", max_steps=3)
    assert result.calculator.potential.trained
    assert not result.calculator.calibrated


@pytest.mark.parametrize(
    ("training", "calibration", "scores", "cross_validated"),
    [(3, 9, 9, False), (10, 2, 10, True), (3, 2, 0, False)],
)
def test_a_first_model_takes_its_bars_from_the_labels_that_allow_them(
    training, calibration, scores, cross_validated
):
    base = UncertainCalculator(CalculatorPotential(EMT()))
    sets = unlike_emt(training, 0), unlike_emt(calibration, 1)
    model = first_model(
        base.potential, base.settings, *sets, seed=SEED, fit_options={"max_steps": 3}
    )
    assert model.potential.trained
    assert (model.potential.held_out is not None) == cross_validated
    assert (len(model.calibration.errors) if model.calibrated else 0) == scores


@pytest.mark.slow
def test_a_student_needs_no_files_and_its_teacher_can_teach_again(folder):
    few = unlike_emt(12, 0)
    result = train(few, base="emt", student=True, max_steps=30, seed=SEED)
    assert type(result.calculator.potential) is GMPPotential
    assert result.calculator.calibrated
    assert result.structures["model_labelled"]
    assert result.held_out_force_rmse > 0
    again = train(few, base=result.teacher.calculator, student=True, max_steps=30, seed=SEED)
    assert again.teacher.calculator is result.teacher.calculator
    assert not list(folder.iterdir())


@pytest.mark.parametrize("backend", ["gmp", "ibuq", "ensemble", "dropout"])
def test_a_long_fit_that_is_interrupted_early_is_saved(frames, monkeypatch, backend):
    interrupt(monkeypatch, fit=1, step=30)
    with pytest.raises(KeyboardInterrupt, match=r"best weights so far are in model\.uq"):
        train(frames, backend=backend, output="model.uq", max_steps=10**6, seed=SEED)
    assert UncertainCalculator.load("model.uq").calibrated


def test_an_interruption_before_the_first_step_leaves_nothing(frames, monkeypatch, folder):
    interrupt(monkeypatch, fit=1, step=1)
    with pytest.raises(KeyboardInterrupt):
        train(frames, output="model.uq")
    assert not list(folder.iterdir())


@pytest.mark.parametrize("base", [None, "emt"])
def test_an_interruption_during_calibration_loses_no_fit(frames, monkeypatch, base):
    calibrate = UncertainCalculator.calibrate

    def interrupted_once(*arguments, **options):
        monkeypatch.setattr(UncertainCalculator, "calibrate", calibrate)
        raise KeyboardInterrupt

    monkeypatch.setattr(UncertainCalculator, "calibrate", interrupted_once)
    with pytest.raises(KeyboardInterrupt, match="best weights"):
        train(frames, base=base, output="model.uq", max_steps=2)
    assert UncertainCalculator.load("model.uq", calculator=base and EMT()).calibrated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "step", "most_error"),
    [(1, 20, 1.001), (4, 20, 0.9), (6, 2, 0.9), (6, 79, 0.9)],
    ids=["first fold", "fourth fold", "start of the last fit", "end of the last fit"],
)
def test_an_interrupted_correction_keeps_its_gain(monkeypatch, fit, step, most_error):
    interrupt(monkeypatch, fit, step)
    with pytest.raises(KeyboardInterrupt, match="best weights"):
        train(unlike_emt(20, 0), base="emt", output="model.uq", max_steps=80, seed=SEED)
    calculator = UncertainCalculator.load("model.uq", calculator=EMT())
    test = unlike_emt(30, 1)
    of_base = force_mae(CalculatorPotential(EMT()), test)
    assert force_mae(calculator.potential, test) < most_error * of_base
    assert_bars_cover(calculator, test)


@pytest.mark.slow
@pytest.mark.parametrize("fit", [3, 11, 12])
def test_the_correction_of_a_poor_base_outlasts_an_interruption_too(monkeypatch, fit):
    """Such a correction has two networks, for each of five folds and for all labels."""
    poor = LinearCombinationCalculator([EMT()], [0.2])
    interrupt(monkeypatch, fit, step=8)
    with pytest.raises(KeyboardInterrupt, match="best weights"):
        train(unlike_emt(12, 0), base=poor, output="model.uq", max_steps=10, seed=SEED)
    assert_bars_cover(UncertainCalculator.load("model.uq", calculator=poor), unlike_emt(30, 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fit", [1, 4], ids=["first trial", "all labels"])
def test_interrupted_tuning_keeps_its_gain(monkeypatch, fit):
    pytest.importorskip("chgnet")
    base = CalculatorPotential("chgnet")
    interrupt(monkeypatch, fit, step=8)
    with pytest.raises(KeyboardInterrupt, match="best weights"):
        train(pressed_aluminium(12, 0), base=base, output="model.uq", max_steps=60, seed=SEED)
    calculator = UncertainCalculator.load("model.uq")
    test = pressed_aluminium(12, 1)
    assert force_mae(calculator.potential, test) < force_mae(base, test)
    assert_bars_cover(calculator, test)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_tuning_that_is_interrupted_before_any_step_keeps_the_base(monkeypatch):
    pytest.importorskip("chgnet")
    base = CalculatorPotential("chgnet")
    predictions = TorchNetwork.predictions

    def interrupted_once(*arguments):
        monkeypatch.setattr(TorchNetwork, "predictions", predictions)
        raise KeyboardInterrupt

    monkeypatch.setattr(TorchNetwork, "predictions", interrupted_once)
    few = pressed_aluminium(10, 0)
    with pytest.raises(KeyboardInterrupt, match="best weights"):
        train(few, base=base, output="model.uq", seed=SEED)
    calculator = UncertainCalculator.load("model.uq")
    assert calculator.calibrated
    np.testing.assert_allclose(
        calculator.get_forces(few[0]), base.predict(few[0]).forces, atol=1e-4
    )


@pytest.mark.slow
def test_sigterm_saves_the_tuning_so_far():
    pytest.importorskip("chgnet")
    ase.io.write("few.traj", pressed_aluminium(10, 0))
    script = """
import signal, sys
from ase_uq.cli import main
from ase_uq.potentials.training.budget import Budget

steps = Budget.steps

def terminated(budget, warm_up):
    for state in steps(budget, warm_up):
        if state[0] == 4:
            signal.raise_signal(signal.SIGTERM)
        yield state

Budget.steps = terminated
sys.exit(main(["train", "few.traj", "--base", "chgnet"]))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 130
    assert "interrupted; the best weights so far are in model.uq" in run.stderr
    assert UncertainCalculator.load("model.uq").calibrated


def test_a_teacher_that_is_interrupted_is_saved_under_its_name(monkeypatch):
    interrupt(monkeypatch, fit=3, step=2)
    with pytest.raises(KeyboardInterrupt, match=r"are in fast-teacher\.uq"):
        train(unlike_emt(12, 0), base="emt", student=True, output="fast.uq", max_steps=5)
    assert UncertainCalculator.load("fast-teacher.uq", calculator=EMT()).calibrated
    assert not Path("fast.uq").exists()


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["fit without some labels", "last fit"])
def test_an_interrupted_student_is_saved_with_bars_that_cover(monkeypatch, stage):
    fit = student._Distillation.fit

    def interrupted_in_the_stage(distillation, potential, real, share, name, *rest, **options):
        if name == stage:
            monkeypatch.setattr(student._Distillation, "fit", fit)
            interrupt(monkeypatch, fit=1, step=25)
        fit(distillation, potential, real, share, name, *rest, **options)

    monkeypatch.setattr(student._Distillation, "fit", interrupted_in_the_stage)
    few = unlike_emt(24, 0)
    with pytest.raises(KeyboardInterrupt, match=r"best weights so far are in fast\.uq"):
        train(few, base="emt", student=True, output="fast.uq", max_steps=40, seed=SEED)
    calculator = UncertainCalculator.load("fast.uq")
    assert type(calculator.potential) is GMPPotential
    assert_bars_cover(calculator, unlike_emt(30, 1))
    assert Path("fast-teacher.uq").exists()


def test_a_second_interruption_is_not_held_back():
    interruption = Interruption()
    with interruption.held():
        raise KeyboardInterrupt
    assert interruption.happened
    with pytest.raises(KeyboardInterrupt), interruption.held():
        raise KeyboardInterrupt
