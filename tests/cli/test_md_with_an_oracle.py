"""`md --oracle`: a run that learns where it would stop."""

import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from helpers import SEED
from samples import large, off_by, rattled

from ase_uq import ActiveLearner, CalculatorPotential, UncertainCalculator, read_dataset
from ase_uq.cli import main
from ase_uq.reference.labelling import Labelling

HOT = "--temperature 3500 --timestep 4 --steps 60 --interval 5 --tolerance 0.8"
LEARN = "--oracle emt --max-atoms 32 --max-steps 80"


@pytest.fixture
def md(model_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_path, "m.uq")
    ase.io.write("large.extxyz", large())

    def run(options, model="m.uq", start="large.extxyz"):
        status = main(f"md {model} {start} --json --seed {SEED} {options}".split())
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


def assert_whole(path, steps):
    frames = read_dataset(path, require_labels=False)
    assert [atoms.info["step"] for atoms in frames] == list(range(0, steps + 1, 5))
    assert all(atoms.info["trusted"] for atoms in frames)
    return frames


@pytest.mark.slow
def test_a_run_that_would_stop_ends_whole_within_its_tolerance(md):
    assert md(f"{HOT} -o plain.extxyz")["stopped"]
    found = md(f"{HOT} {LEARN}")
    assert not found["stopped"]
    assert not found["promise"]
    assert len({atoms.info["model_id"] for atoms in assert_whole("md.extxyz", 60)}) > 1
    for atoms in ase.io.read("md.extxyz", ":"):
        assert np.linalg.norm(atoms.get_forces() - EMT().get_forces(atoms), axis=1).max() < 0.8
    labels = ActiveLearner(directory="md-labels").labelled
    assert len(labels) == found["labels"]
    assert max(map(len, labels)) <= 32
    assert len(found["audit"]["jobs"]) == 9
    assert Path(found["picture"]).stat().st_size > 10_000
    rows = np.genfromtxt("md-labels/bars.csv", delimiter=",", names=True, comments=None)
    assert all(0 < error <= 0.8 for error in rows["guard_force_error"][1:])
    assert md("--oracle emt --steps 60 --resume") == found


@pytest.mark.slow
def test_a_kill_loses_no_label_and_buys_none_twice(md, monkeypatch):
    results = Labelling.run

    def killed(self, jobs):
        for job, result in results(self, jobs):
            if job.number == 5:
                raise KeyboardInterrupt
            yield job, result

    with monkeypatch.context() as patch:
        patch.setattr(Labelling, "run", killed)
        assert "--resume" in md(f"{HOT} {LEARN} -o md.traj")
    found = md("--oracle emt --steps 60 --resume -o md.traj")
    assert_whole("md.traj", 60)
    starts = [path.stat().st_size for path in Path("md-labels/jobs").glob("*/.ase-uq-starts")]
    assert starts == [1] * found["labels"]


def test_a_run_that_never_learns_is_audited_to_a_promise(md, copper):
    ase.io.write("small.extxyz", copper.copy())
    found = md("--steps 100 --interval 5 --oracle emt", start="small.extxyz")
    assert (found["promise"], found["labels"], found["retrainings"]) == (True, 9, 0)
    frames = {atoms.info["step"]: atoms for atoms in ase.io.read("md.extxyz", ":")}
    errors = [
        np.linalg.norm(frames[own.info["step"]].get_forces() - own.get_forces(), axis=1).max()
        for own in ActiveLearner(directory="md-labels").labelled
    ]
    assert found["audit"]["largest"] == pytest.approx(errors, abs=1e-5)


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db"])
def test_without_an_oracle_cells_are_written_and_another_model_goes_on(md, suffix):
    found = md(f"{HOT} --max-atoms 32 -o md.{suffix}")
    assert found["stopped"]
    assert 1 <= len(found["to_label"]) <= 4
    assert all(20 < len(ase.io.read(path)) <= 32 for path in found["to_label"])
    exact = UncertainCalculator(CalculatorPotential(EMT()), scale="constant")
    hot = rattled(lambda rng: large((2, 2, 2), rng.uniform(3.6, 4)), 30, SEED, 0.3)
    exact.calibrate(off_by(hot[:15], np.linspace(0.01, 0.02, 15)), hot[15:]).save("better.uq")
    steps = found["step"] // 5 * 5 + 10
    assert not md(f"--resume --steps {steps} -o md.{suffix} --calculator emt", "better.uq")[
        "stopped"
    ]
    frames = assert_whole(f"md.{suffix}", steps)
    assert (frames[0].info["model_id"] != frames[-1].info["model_id"]) == (found["step"] > 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--oracle emt --max-labels 5", "must be over 9"),
        ("--max-labels 50", "needs an --oracle"),
        ("--oracle emt --max-atoms 2", "at least 8"),
        ("--oracle emt -o md.csv", "holds none"),
    ],
)
def test_bad_options_cost_no_label(md, options, cause):
    assert cause in md(options)
    assert not list(Path().glob("*/jobs"))
