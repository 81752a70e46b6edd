"""train, calibrate, predict, evaluate and info refuse a flag that they would ignore."""

import shutil

import ase.io
import pytest
from ase.calculators.emt import EMT

from ase_uq import CalculatorPotential, CorrectedPotential, EnsemblePotential
from ase_uq.cli import main
from ase_uq.workflows.models import takes_checkpoint, takes_device

FROM_SCRATCH = ["--fractions 0.8 0.1 0.1", "--group-by time", "--save-split parts", "--backend gmp"]
SHAPE = ["--size standard", "--cutoff 5.5", "--hidden 64 64 64"]
READING = [
    "--energy-key energy",
    "--forces-key forces",
    "--stress-key stress",
    "--energy-unit eV",
    "--theory any",
    "--accept-labels",
    "--elements Cu",
]
CALCULATOR = "--calculator emt"
CHECKPOINT = "--checkpoint weights.pt"
DEVICE = "--device cpu"
LAYER = "--layer gmp"
TAG = "--default-tag 1"
UNUSED = {
    "train data.traj": ["--student", CALCULATOR],
    "train data.traj --base emt": [*FROM_SCRATCH, *SHAPE, CALCULATOR, "--scale learned"],
    "train data.traj --base chgnet": [CALCULATOR],
    "train data.traj --base emt --student": [*FROM_SCRATCH, CALCULATOR, "--scale deviation"],
    "calibrate alloy.uq data.traj -o new.uq": [CHECKPOINT, DEVICE, LAYER, TAG],
    "calibrate emt data.traj -o new.uq": [CALCULATOR, CHECKPOINT, DEVICE, TAG],
    "calibrate chgnet data.traj -o new.uq": [CALCULATOR, CHECKPOINT, TAG],
    "calibrate weights.pt data.traj -o new.uq": [CALCULATOR, CHECKPOINT, LAYER],
    "predict alloy.uq data.traj": ["--force", CHECKPOINT],
    "evaluate alloy.uq data.traj": ["--force", CHECKPOINT, DEVICE],
    "info alloy.uq": [*READING, CHECKPOINT, DEVICE],
    "info data.traj": [CALCULATOR, CHECKPOINT, DEVICE],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, alloy_sets, model_path):
    monkeypatch.chdir(tmp_path)
    ase.io.write("data.traj", alloy_sets[2][:20])
    shutil.copy(model_path, "alloy.uq")
    return tmp_path


@pytest.mark.parametrize(
    ("line", "flag"), [(line, flag) for line, flags in UNUSED.items() for flag in flags]
)
def test_an_unused_flag_is_named_and_nothing_is_written(folder, capsys, line, flag):
    before = set(folder.iterdir())
    assert main(f"{line} {flag}".split()) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert flag.split()[0] in error
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize(
    "line",
    [
        "calibrate alloy.uq data.traj -o new.uq",
        "predict alloy.uq data.traj",
        "evaluate alloy.uq data.traj",
        "info alloy.uq",
        "train data.traj --base alloy.uq",
    ],
)
def test_a_calculator_is_refused_for_a_file_that_wraps_none(capsys, line):
    assert main(f"{line} {CALCULATOR}".split()) == 1
    assert "wraps no EMT" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        f"train data.traj --max-steps 2 --backend gmp {' '.join(SHAPE)} {DEVICE} --force",
        f"calibrate emt data.traj -o new.uq {LAYER} --force",
        f"predict alloy.uq data.traj {DEVICE} -o out.csv --force",
        "evaluate alloy.uq data.traj -o report.txt --force",
        "info data.traj --energy-unit eV --theory any --accept-labels",
    ],
)
def test_the_same_flags_are_taken_where_they_have_a_use(line):
    assert main(line.split()) == 0


def test_a_model_calibrated_on_its_training_set_takes_no_other(capsys):
    assert main(["train", "data.traj", "--base", "emt", "--max-steps", "2"]) == 0
    line = f"calibrate model.uq data.traj -o new.uq {CALCULATOR}"
    assert main(f"{line} --training data.traj".split()) == 1
    assert "--training has no use" in capsys.readouterr().err
    assert main(line.split()) == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_device_is_taken_wherever_a_pretrained_network_is_loaded():
    pytest.importorskip("chgnet")
    assert main(f"info chgnet {DEVICE}".split()) == 0
    network = CalculatorPotential("chgnet")
    assert takes_device(CorrectedPotential(network), calculator_given=False)
    assert not takes_device(network, calculator_given=True)
    mixed = EnsemblePotential([network, CalculatorPotential(EMT())])
    assert takes_device(mixed, calculator_given=True)
    assert not takes_checkpoint(mixed)
