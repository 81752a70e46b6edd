"""Labels that would spoil a model are named, and sound ones are not."""

import pytest
from ase import units
from helpers import with_labels

from ase_uq import read_dataset
from ase_uq.cli import main
from ase_uq.data.suspects import suspects

pytestmark = pytest.mark.filterwarnings("ignore:.*keep it, not")


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("gradients-as-forces", 1, "frames 0 to 39, the forces seem to have the wrong sign"),
        ("zeroed-fixed-atoms", 0, "forces of exactly zero"),
        ("stress-in-kbar", 1, "too large for eV"),
        ("two-heads", 1, "head"),
    ],
)
def test_info_and_train_name_spoilt_labels(cases, name, status, cause, tmp_path, capsys):
    path = str(cases / f"{name}.extxyz")
    assert main(["info", path]) == 0
    assert cause in capsys.readouterr().err
    assert main(["train", path, "--max-steps", "2", "-o", str(tmp_path / "m.uq")]) == status
    assert cause in capsys.readouterr().err


def test_info_and_train_name_two_spins(cases, tmp_path, capsys):
    path = str(cases / "two-total-spins.extxyz")
    for line in (["info", path], ["train", path, "--max-steps", "2", "-o", str(tmp_path / "m.uq")]):
        assert main(line) == 0
        assert "multiplicity 1, charge 0 with multiplicity 3" in capsys.readouterr().out


def test_only_spoilt_labels_are_suspected(cases, data):
    clean = read_dataset(cases / "copper-clean.extxyz")
    for factor, cause in ((-1, "wrong sign"), (1 / units.GPa, "too large")):
        own = [with_labels(a, energy=0, stress=factor * a.get_stress()) for a in clean]
        assert cause in suspects(own)[0]
    for name in ("periodic/mlearn_Si_test", "periodic/li3ps4_b", "molecules/acac_test_600K"):
        assert suspects(frames := read_dataset(data / f"{name}.extxyz.gz")) == []
        assert "wrong sign" in suspects([with_labels(a, forces=-a.get_forces()) for a in frames])[0]
