"""`md --resume` goes on with the same run, and with no other."""

import json

import ase.io
import pytest

from ase_uq import read_dataset
from ase_uq.cli import main
from ase_uq.learning.md.settings import FRAME_KEYS
from ase_uq.storage.lock import locked


def test_md_resumes_only_the_same_run(model_path, copper, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    copper.copy().write("start.xyz")
    line = "start.xyz --pressure 1 --final-temperature 400 --ramp-steps 20 --resume --json --steps"
    assert main(f"md {model_path} {line} 10".split()) == 0
    for model, more, cause in (
        (model_path, "--temperature 500", "--temperature 300"),
        (model_path, "--alpha 0.3", "--alpha 0.1"),
    ):
        assert main(f"md {model} {line} 20 {more}".split()) == 1
        assert cause in capsys.readouterr().err
    with locked(tmp_path / ".md.extxyz.lock", 1):
        assert main(f"md {model_path} {line} 20".split()) == 1
    assert "another running process" in capsys.readouterr().err
    assert main(f"md {model_path} {line} 20".split()) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 20
    assert ase.io.read("md.extxyz").get_volume() != copper.get_volume()


@pytest.fixture
def md(model_path, copper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copper.copy().write("start.xyz")
    return lambda line: main(f"md {model_path} start.xyz {line}".split())


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db"])
@pytest.mark.parametrize(
    ("flags", "stated"),
    [
        ("", {"thermostat": "bussi", "thermostat_K": 300, "guard_tolerance": 1}),
        ("--thermostat nve --max-novelty 99", {"thermostat": "nve", "guard_max_novelty": 99}),
        (
            "--thermostat langevin --temperature 200 --final-temperature 250 --friction 0.02 "
            "--timestep 1 --pressure 0 --tolerance 0.9 --max-uncertainty 9 --seed 7 --alpha 0.2 "
            "--max-force-uncertainty 8 --force-coverage structure --cell-shape free --repeat 1 2 1 "
            "--strain-tolerance 0.2",
            {"thermostat": "langevin", "ramp_steps": 4, "guard_tolerance": 0.9},
        ),
    ],
)
def test_a_resume_keeps_every_setting(md, suffix, flags, stated):
    assert md(f"-o md.{suffix} --steps 4 --interval 2 {flags}") == 0
    assert md(f"-o md.{suffix} --steps 8 --resume") == 0
    assert md(f"-o md.{suffix} --steps 10 --resume {flags}") == 0
    frames = read_dataset(f"md.{suffix}")
    assert [atoms.info["step"] for atoms in frames] == [0, 2, 4, 6, 8, 10]
    keys = [key for name, (key, _) in FRAME_KEYS.items() if name != "steps"]
    first, last = ({key: a.info.get(key) for key in keys} for a in (frames[0], frames[-1]))
    assert last == first
    assert last.items() >= stated.items()


def test_a_resumed_guard_stops_at_its_own_tolerance_and_takes_no_other(md, capsys):
    assert md("--final-temperature 20000 --ramp-steps 600 --steps 3 --tolerance 0.3") == 0
    for flags in ("--tolerance 1", "--max-novelty 9", "--thermostat nve", "--interval 3"):
        assert md(f"--resume {flags}") == 1
        assert flags.split()[0] in capsys.readouterr().err
    assert md("--resume --steps 600") == 0
    assert "over the tolerance of 0.3 eV/Å" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["extxyz", "traj"])
def test_a_run_killed_after_its_first_frame_does_not_repeat_it(md, suffix):
    assert md(f"-o md.{suffix} --steps 1 --interval 1") == 0
    ase.io.read(f"md.{suffix}", 0).write(f"md.{suffix}")
    assert md(f"-o md.{suffix} --steps 2 --resume") == 0
    assert [atoms.info["step"] for atoms in read_dataset(f"md.{suffix}")] == [0, 1, 2]


@pytest.mark.parametrize("stated", [{}, {"thermostat": "bussi", "guard_tolerance": 1.0}])
def test_an_older_trajectory_at_constant_pressure_keeps_its_shape(md, copper, stated):
    copper.info = {"step": 4, "timestep_fs": 1.0, "barostat_GPa": 1.0}
    if stated:
        copper.info |= stated | {"frame_interval": 1, "thermostat_seed": 0}
    copper.copy().write("md.extxyz")
    assert md("--resume --steps 9 --cell-shape auto") == 1
    assert md("--resume --steps 9") == 0
    last = ase.io.read("md.extxyz")
    stretch = last.cell[0, 0] / copper.cell[0, 0]
    assert (last.info["step"], last.info["barostat_shape"]) == (9, "fixed")
    assert stretch != pytest.approx(1)
    assert last.cell.array == pytest.approx(stretch * copper.cell.array, abs=1e-9)


@pytest.mark.parametrize("flag", ["--cell-shape free", "--strain-tolerance 0.1"])
def test_a_fixed_cell_takes_no_flag_of_a_moving_one(md, flag, capsys):
    assert md(flag) == 1
    assert "needs --pressure" in capsys.readouterr().err


def test_an_older_trajectory_goes_on_with_langevin(md, copper):
    copper.info = {"step": 4, "timestep_fs": 1.0, "thermostat_K": 200.0, "friction_per_fs": 0.02}
    copper.copy().write("md.extxyz")
    assert md("--resume --steps 6 --thermostat bussi") == 1
    assert md("--resume --steps 6") == 0
    expected = copper.info | {"step": 6, "thermostat": "langevin"}
    assert ase.io.read("md.extxyz").info.items() >= expected.items()
