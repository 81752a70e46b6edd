"""What `predict` writes: other tools open it, and the user's keys and labels stay."""

import csv

import ase.db
import ase.io
import numpy as np
import pytest
from ase.io.extxyz import write_extxyz

from ase_uq import read_dataset
from ase_uq.cli import main

TEXTS = ["=1+1", "007", 'say "hi", \\ twice', "two\nlines", "", "T", "a=b", "Å\t@x", "-2+3"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def named(alloy_sets):
    frames = read_dataset(alloy_sets[2][: len(TEXTS)])
    for atoms, text in zip(frames, TEXTS, strict=True):
        atoms.info.update(name=text, run=4, confidence="high")
    frames[-1].info["=late"] = 1.5
    ase.io.write("in.traj", frames)
    return frames


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db"])
def test_the_users_keys_and_labels_come_back(model_path, named, calc, suffix):
    assert main(["predict", str(model_path), "in.traj", "-o", f"out.{suffix}"]) == 0
    for atoms, original in zip(read_dataset(f"out.{suffix}"), named, strict=True):
        assert {key: atoms.info[key] for key in original.info} == original.info
        np.testing.assert_allclose(atoms.get_forces(), original.get_forces(), atol=1e-8)
        expected = calc.get_property("force_uncertainty", original)
        bars = (atoms.arrays | atoms.info)["force_uncertainty"]
        np.testing.assert_allclose(bars, expected, atol=1e-7)
    if suffix == "db":
        assert ase.db.connect("out.db").count("uncertainty>0,run=4") == len(named)


def test_a_key_of_the_users_with_a_bars_name_is_kept(model_path, copper, capsys):
    copper.info["uncertainty"] = 7.0
    copper.copy().write("in.xyz")
    assert main(["predict", str(model_path), "in.xyz", "-o", "out.xyz"]) == 0
    info = ase.io.read("out.xyz").info
    assert info["uncertainty"] == 7.0
    assert info["ase_uq_uncertainty"] == pytest.approx(copper.calc.get_property("uncertainty"))
    assert "under ase_uq_uncertainty" in capsys.readouterr().err


def test_text_stays_text_in_a_csv(model_path, named, calc):
    assert main(["predict", str(model_path), "in.traj", "-o", "out.csv"]) == 0
    with open("out.csv", encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["name"] for row in rows] == ["'=1+1", *TEXTS[1:-1], "'-2+3"]
    assert rows[-1]["'=late"] == "1.5"
    assert float(rows[0]["energy"]) == named[0].get_potential_energy()
    assert float(rows[0]["uncertainty"]) == pytest.approx(
        calc.get_property("uncertainty", named[0])
    )


def test_a_bad_late_frame_leaves_the_old_output(model_path, named, tmp_path, capsys):
    (tmp_path / "out.xyz").write_text("old")
    with open("in.xyz", "w") as stream:
        write_extxyz(stream, [atoms.copy() for atoms in named[:1] * 600])
        stream.write("8\n\nCu 0 0")
    assert main(["predict", str(model_path), "in.xyz", "-o", "out.xyz", "--force", "--json"]) == 1
    printed = capsys.readouterr()
    assert (printed.out, (tmp_path / "out.xyz").read_text()) == ("", "old")
    assert "ends inside a frame" in printed.err


def with_ref_keys(atoms, **info):
    frame = atoms.copy()
    frame.info.update(REF_energy=atoms.get_potential_energy(), **info)
    frame.arrays["REF_forces"] = atoms.get_forces()
    return frame


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db"])
def test_a_second_model_replaces_only_the_first_ones_keys(model_paths, alloy_sets, suffix):
    original = alloy_sets[2][0]
    with_ref_keys(original, run=3, uncertainty=0.5, band_energy=7.0).write("in.xyz")
    assert main(["predict", str(model_paths("ibuq")), "in.xyz", "-o", f"a.{suffix}"]) == 0
    assert main(["predict", str(model_paths("gmp")), f"a.{suffix}", "-o", "b.xyz"]) == 0
    (atoms,) = read_dataset("b.xyz")
    assert atoms.calc.results.keys() == {"energy", "forces"}
    np.testing.assert_allclose(atoms.get_forces(), original.get_forces(), atol=1e-8)
    assert [atoms.info[key] for key in ("run", "uncertainty", "band_energy")] == [3, 0.5, 7]
    assert "confidence" not in atoms.info | atoms.arrays
    assert "force_uncertainty" not in atoms.info


def test_labels_added_to_a_prediction_are_the_only_ones(calc, alloy_sets):
    frame = calc.snapshot(alloy_sets[2][0])
    frame.info["REF_energy"] = 1.5
    assert read_dataset(frame)[0].calc.results == {"energy": 1.5}


def test_old_bars_leave_moved_atoms_and_the_users_keys_stay(calc, alloy_sets):
    atoms = calc.snapshot(alloy_sets[2][0])
    atoms.info.update(strain_energy=2.0, force_field="EAM")
    atoms.set_cell(1.05 * atoms.cell)
    atoms.calc = calc
    atoms.get_forces()
    assert atoms.info == {"strain_energy": 2.0, "force_field": "EAM"}
    assert calc.snapshot().info.items() > atoms.info.items()
