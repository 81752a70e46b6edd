"""A command that buys labels refuses a flag that it would ignore, before it reads or writes."""

from pathlib import Path

import pytest

from ase_uq.cli import main

LEARN_MD = "learn run --md start.xyz --oracle emt"


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        (LEARN_MD, "--tolerance 0.3"),
        (LEARN_MD, "--rounds 5"),
        (LEARN_MD, "--fmax 0.05"),
        (LEARN_MD, "--format vasp"),
        (LEARN_MD, "--energy-key e"),
        ("learn run --pool pool.xyz", "--temperature 300"),
        ("learn run --pool pool.xyz", "--max-labels 3"),
        ("learn run --pool pool.xyz", "--time-limit 3"),
        ("learn run --pool pool.xyz --propose 3", "--batch-size 3"),
        ("learn run --pool pool.xyz --propose 3", "--oracle emt"),
        ("learn run --relax start.xyz", "--images 3"),
        ("learn run --relax start.xyz", "--workers 2"),
        ("learn run --neb a.xyz b.xyz", "--cell"),
        ("learn run --drop 3", "--oracle emt"),
        ("md model.uq start.xyz", "--workers 2"),
        ("md model.uq start.xyz", "--max-labels 20"),
        ("md model.uq start.xyz", "--theory PBE"),
        ("md model.uq start.xyz --oracle emt", "--format vasp"),
        ("md model.uq start.xyz --thermostat nve", "--friction 0.1"),
        ("lammps in.melt", "--directory run"),
        ("lammps in.melt --no-guard", "--tolerance 0.3"),
        ("audit model.uq md.extxyz", "--time-limit 3"),
        ("audit model.uq md.extxyz --oracle emt", "--energy-unit eV"),
        ("properties model.uq Cu.cif", "--max-labels 100"),
        ("properties model.uq Cu.cif --oracle emt", "--propose"),
        ("properties model.uq Cu.cif --oracle emt", "--alpha 0.05"),
        ("screen model.uq all.xyz --lowest 1", "--workers 2"),
        ("screen model.uq all.xyz --lowest 1 --oracle emt", "--theory PBE"),
    ],
)
def test_it_is_named(tmp_path, monkeypatch, capsys, line, flags):
    monkeypatch.chdir(tmp_path)
    assert main(f"{line} {flags}".split()) == 1
    assert capsys.readouterr().err.startswith(f"ase-uq: error: {flags.split()[0]} ")
    assert not list(Path().iterdir())
