"""A file is replaced only by one of its own kind."""

from pathlib import Path

import pytest
from helpers import FIXTURES

from ase_uq import InputError, evaluate
from ase_uq.cli import main
from ase_uq.storage.archive import Archive

pytestmark = pytest.mark.usefixtures("frames")


def test_a_model_replaces_only_a_model(calc):
    before = Path("md.extxyz").read_bytes()
    with pytest.raises(InputError, match="is no ase-uq model file"):
        calc.save("md.extxyz")
    assert Path("md.extxyz").read_bytes() == before
    for name in ("model", "model", "model.uq"):
        calc.save(name)
    with pytest.raises(InputError, match="is no estimator file"):
        Archive("estimator", 1).write("model.uq", {}, {})
    Path("model.uq").write_bytes(Path("model").read_bytes()[:100])
    calc.save("model.uq")
    assert Path("model.uq").read_bytes() == Path("model").read_bytes()


def test_an_estimator_replaces_no_data():
    from ase_uq.ibuq import IBUQRegressor

    with pytest.raises(InputError, match="is no ase-uq IBUQRegressor file"):
        IBUQRegressor.load(FIXTURES / "models-1" / "regressor.ibuq").save("md.extxyz")


def test_the_log_of_lammps_replaces_no_input(capsys):
    Path("in.melt").write_text("pair_style ase_uq\npair_coeff * * model.uq Cu\n")
    assert main(["lammps", "in.melt", "--log", "md.extxyz"]) == 1
    assert "is no log of LAMMPS" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mine.json", "mine.txt", "mine.html"])
def test_a_report_replaces_only_a_report(calc, alloy_sets, name):
    evaluation = evaluate(calc, alloy_sets[2][:12])
    Path(name).write_text("my data")
    with pytest.raises(InputError, match="is no report"):
        evaluation.save(name)
    assert Path(name).read_text() == "my data"
    for _ in range(2):
        evaluation.save(f"new-{name}")
