"""`md` starts from the files of other programs."""

import json
import shutil

import ase.io
import pytest
from ase import units

from ase_uq.cli import main
from ase_uq.data.reading import read_structures

pytestmark = pytest.mark.filterwarnings("ignore:.*keep it, not")


def test_md_starts_keep_what_the_file_says(cases, model_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert read_structures(cases / "deuterium.xyz")[0].get_masses()[1] == pytest.approx(
        2.014, abs=1e-3
    )
    shutil.copy(cases / "copper.data", "copper.lmp")

    def run(start, output, *more):
        line = [
            "md",
            str(model_path),
            str(start),
            "-o",
            output,
            "--steps",
            "10",
            "--max-novelty",
            "1e9",
        ]
        assert main([*line, *more, "--json"]) == 0
        assert not json.loads(capsys.readouterr().out)["stopped"]
        return ase.io.read(output, ":")

    assert str(run("copper.lmp", "a.extxyz")[0].symbols) == "Cu4"
    assert str(run(cases / "types-only.dump", "b.extxyz", "--elements", "Cu")[0].symbols) == "Cu4"
    first = run(cases / "gpumd-restart.xyz", "c.extxyz")[0]
    assert (first.get_masses()[0], first.get_velocities()[0, 0] * units.fs) == pytest.approx(
        (65, 0.002)
    )
    run(cases / "POSCAR.partly-fixed", "d.extxyz")
    last = run("d.extxyz", "e.extxyz")[-1]
    assert (last.positions[1, 2], *last.positions[0]) == pytest.approx((1.8, 0, 0, 0))
    assert last.positions[1, 1] != 1.8
