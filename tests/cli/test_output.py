"""What predict and md write: other tools open it, and a failure loses nothing."""

import csv
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress

import ase.db
import ase.io
import numpy as np
import pytest
from ase.io.extxyz import write_extxyz

from ase_uq import read_dataset
from ase_uq.cli import main

TEXTS = ["=1+1", "007", 'say "hi", \\ twice', "two\nlines", "", "T", "a=b", "Å\t@x", "-2+3"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, copper):
    monkeypatch.chdir(tmp_path)
    ase.io.write("start.xyz", copper.copy())


def command(*arguments):
    return [sys.executable, "-m", "ase_uq", *map(str, arguments)]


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


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db"])
def test_md_goes_on_from_its_last_frame(model_path, suffix):
    line = ["md", str(model_path), "start.xyz", "-o", f"md.{suffix}", "--resume", "--interval", "1"]
    assert main([*line, "--steps", "7"]) == main([*line, "--steps", "12"]) == 0
    frames = read_dataset(f"md.{suffix}")
    assert [atoms.info["step"] for atoms in frames] == list(range(13))
    # Fresh momenta would be unrelated to the old ones.
    assert np.corrcoef(*(a.get_momenta().ravel() for a in frames[7:9]))[0, 1] > 0.9


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_interrupted_md_is_readable_and_resumes(model_path, tmp_path, stop):
    line = ["md", str(model_path), "start.xyz", "--temperature", "100", "--max-novelty", "1000"]
    with subprocess.Popen(
        command(*line, "--steps", 10**7),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        path = tmp_path / "md.extxyz"
        while run.poll() is None and not (path.exists() and path.stat().st_size > 10_000):
            time.sleep(0.02)
        while run.poll() is None:  # compiled libraries swallow about one Ctrl-C in a thousand
            run.send_signal(stop)
            with suppress(subprocess.TimeoutExpired):
                run.wait(60)
        printed = run.stderr.read()
    if stop == signal.SIGINT:
        assert (run.returncode, printed.count("\n")) == (130, 1)
    last = ase.io.read(path).info["step"]
    assert main([*line, "--steps", str(last + 5), "--resume"]) == 0
    assert ase.io.read(path).info["step"] == last + 5


@pytest.mark.parametrize("room", [100, 20_000])
@pytest.mark.slow
def test_a_full_disk_leaves_whole_frames_or_the_old_file(model_path, tmp_path, room):
    script = (
        "import resource, sys; from ase_uq.cli import main; main([*sys.argv[1:], '--steps', '1']);"
        f"open('md.extxyz', 'w').write('old'); resource.setrlimit({resource.RLIMIT_FSIZE}, "
        f"({room}, {room})); sys.exit(main(sys.argv[1:]))"
    )
    line = [sys.executable, "-c", script, "md", model_path, "start.xyz", "--force"]
    run = subprocess.run(line, capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    if room == 100:
        assert (tmp_path / "md.extxyz").read_text() == "old"
    else:
        assert len(ase.io.read("md.extxyz", ":")) > 3


def test_a_wrong_argument_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["md", "model.uq", "start.xyz", "--steps", "-1"])
    assert capsys.readouterr().err.count("\n") == 1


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


@pytest.mark.parametrize("torn", [4, 300])
def test_md_resumes_before_a_torn_frame_and_keeps_its_time_step(model_path, tmp_path, torn):
    line, path = ["md", str(model_path), "start.xyz", "--resume"], tmp_path / "md.extxyz"
    path.touch()
    assert main([*line, "--steps", "20"]) == 0
    path.write_bytes(path.read_bytes()[:-torn])
    assert main([*line, "--steps", "30"]) == 0
    assert [atoms.info["step"] for atoms in ase.io.read(path, ":")] == [0, 10, 20, 30]
    assert main([*line, "--steps", "40", "--timestep", "0.1"]) == 1
