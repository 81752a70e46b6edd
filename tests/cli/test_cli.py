import json
import shutil
import subprocess
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms
from helpers import SEED, with_labels
from matplotlib.image import imread

from ase_uq import GMPPotential, UncertainCalculator, evaluate
from ase_uq.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, alloy_sets, model_path):
    monkeypatch.chdir(tmp_path)
    ase.io.write("data.extxyz", alloy_sets[2][:60])
    shutil.copy(model_path, "alloy.uq")
    return tmp_path


@pytest.fixture
def run(capsys):
    def command(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return command


def test_train_prints_test_error_and_coverage(capsys):
    assert main(["train", "data.extxyz", "-o", "new.uq", "--max-steps", "150"]) == 0
    text = capsys.readouterr().out
    assert "Trained on 45 structures (45 with forces, 45 with stress) and calibrated on 9" in text
    assert all(word in text for word in ("MAE", "coverage", "constant bar", "forces"))
    assert UncertainCalculator.load("new.uq").calibrated


def test_calibrate_and_info(run):
    run("calibrate alloy.uq data.extxyz -o new.uq --alpha 0.2")
    facts = run("info new.uq")
    assert (facts["alpha"], facts["elements"]) == (0.2, ["Cu", "Ag"])
    assert (facts["reference_structures"], facts["calibration_structures"]) == (150, 60)


def test_info_finds_duplicates_and_outliers(run, alloy_sets):
    frames = [*alloy_sets[0][:40], alloy_sets[0][3], with_labels(alloy_sets[0][50], energy=90.0)]
    ase.io.write("odd.extxyz", frames)
    facts = run("info odd.extxyz")
    assert (facts["frames"], facts["frames_by_label"]["forces"]) == (42, 41)
    assert (facts["duplicate_frames"], facts["energy_outlier_frames"]) == ([40], [41])


@pytest.mark.parametrize("suffix", ["extxyz", "traj"])
def test_predict_keeps_labels_and_adds_bars(run, calc, alloy_sets, suffix):
    frames = [alloy_sets[2][0], alloy_sets[2][1].copy()]
    ase.io.write("in.traj", frames)
    rows = run(f"predict alloy.uq in.traj -o out.{suffix}")["frames"]
    written = ase.io.read(f"out.{suffix}", ":")
    assert written[0].get_potential_energy() == frames[0].get_potential_energy()
    assert written[1].get_potential_energy() == rows[1]["energy"]
    for atoms, row, original in zip(written, rows, frames, strict=True):
        assert atoms.info["predicted_energy"] == pytest.approx(calc.get_potential_energy(original))
        assert atoms.info["uncertainty"] == row["uncertainty"]
        bars = (atoms.arrays | atoms.info)["force_uncertainty"]
        np.testing.assert_allclose(
            bars, calc.get_property("force_uncertainty", original), atol=1e-7
        )


def test_md_finishes_when_cool_and_stops_when_hot(run, copper):
    ase.io.write("start.xyz", copper.copy())
    assert (
        run(f"md alloy.uq start.xyz --steps 50 --temperature 200 --seed {SEED}")["stopped"] is False
    )
    assert len(ase.io.read("md.extxyz", ":")) == 6
    hot = run(f"md alloy.uq start.xyz --temperature 9000 -o hot.traj --seed {SEED}")
    assert hot["stopped"]
    assert ase.io.read("hot.traj").info["step"] == hot["step"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train absent.xyz", "no such file"),
        ("train data.extxyz --alpha 0.01", "too few structures"),
        ("train data.extxyz --fractions 0.9 0.05 0.05", "at least 9, and there are 3"),
        ("train data.extxyz --energy-key E", "frame 0: the energy label 'E' is missing"),
        ("train data.extxyz -o alloy.uq", "exists"),
        ("train data.extxyz -o nowhere/model.uq", "does not exist"),
        ("predict alloy.uq data.extxyz -o data.extxyz --force", "is an input"),
        ("predict alloy.uq . -o data.extxyz --force", "is an input"),
        ("predict alloy.uq data.extxyz -o out.pdb", "must end in"),
        ("predict data.extxyz alloy.uq", "not a model file"),
        ("md absent.uq data.extxyz", "No such file"),
    ],
)
def test_errors_are_one_line_and_write_nothing(folder, capsys, line, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(line.split()) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    script = "import sys, ase_uq.cli; print({'numpy', 'ase', 'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_demo_does_the_whole_job(run):
    results = run(f"demo --seed {SEED}")
    assert results["stopped"]
    assert results["step"] > 150  # where it passes the training temperature
    assert results["test"]["forces"]["mae"] < 0.01
    assert imread("ase-uq-demo/demo.png").std() > 0


def test_train_explains_isolated_atoms_and_forces_that_it_missed(capsys, alloy_sets):
    frames = [with_labels(a, energy=a.get_potential_energy()) for a in alloy_sets[0][:30]]
    for atoms in frames:
        atoms.new_array("dft_total_forces", np.ones((8, 3)))
    ase.io.write("odd.extxyz", [with_labels(Atoms("Cu"), energy=3.51), *frames])
    assert main(["train", "odd.extxyz", "--max-steps", "5"]) == 0
    assert "dft_total_forces holds them, pass --forces-key" in capsys.readouterr().err
    assert UncertainCalculator.load("model.uq").potential.reference_energies["Cu"] == 3.51


def test_evaluate_writes_a_page_and_prints_the_figures(run, folder, calc, alloy_sets):
    figures = run("evaluate alloy.uq data.extxyz -o report.html --alpha 0.2")
    calc.set(alpha=0.2)
    expected = evaluate(calc, alloy_sets[2][:60]).forces.bar
    assert figures["forces"]["bar"]["coverage"] == pytest.approx(expected.coverage)
    assert figures["forces"]["bar"]["mean_width"] == pytest.approx(expected.mean_width, rel=1e-4)
    assert "alloy.uq on data.extxyz" in (folder / "report.html").read_text("utf-8")


def test_the_backend_is_one_flag(run):
    assert run("train data.extxyz --backend ibuq --max-steps 20")["test"]["scale"] == "deviation"
    assert run("info model.uq")["potential"] == "IBUQPotential"
    run("predict model.uq data.extxyz -o out.extxyz")
    assert ase.io.read("out.extxyz").arrays["confidence"].shape == (8,)


def test_a_test_on_training_data_proves_nothing(run, alloy_sets):
    ase.io.write("seen.traj", alloy_sets[0][:40])
    figures = run("evaluate alloy.uq seen.traj")
    assert figures["reused"] == 40
    assert figures["verdict"].startswith("This test proves nothing")


def test_an_interrupted_ensemble_keeps_its_first_member(monkeypatch, folder):
    fit = GMPPotential.fit

    def only_the_first(self, frames, **options):
        if self.seed:
            raise KeyboardInterrupt
        return fit(self, frames, **options)

    monkeypatch.setattr(GMPPotential, "fit", only_the_first)
    line = "train data.extxyz --backend ensemble --max-steps 5 --save-split parts"
    assert main(line.split()) == 130
    assert UncertainCalculator.load("model.uq").calibrated
    assert len(ase.io.read("parts/training.traj", ":")) == 45
