"""The table of `properties`, against the same functions on the reference."""

import json
from pathlib import Path

import pytest
from ase.build import bulk

from ase_uq.cli import main


@pytest.mark.slow
def test_the_command_with_and_without_an_oracle(
    model_path, copper_by_emt, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    bulk("Cu", a=3.7).write("Cu.cif")

    def table(options=""):
        assert main(f"properties {model_path} Cu.cif --json {options}".split()) == 0
        printed = capsys.readouterr()
        assert ("round 1: " in printed.err and "vacancy: " in printed.err) == bool(options)
        return json.loads(printed.out)["properties"]

    own = table()
    learned = table("--oracle emt --max-atoms 40")
    assert list(own) == list(learned)
    assert abs(own["a"]["value"] - copper_by_emt["a"]) < 3 * own["a"]["uncertainty"]
    assert all(row["converged"] for row in learned.values())
    for name, tolerance in (("a", 0.002), ("vacancy", 0.02), ("surface (111)", 0.02)):
        assert learned[name]["value"] == pytest.approx(copper_by_emt[name], abs=tolerance)
    assert sum(row["labels"] for row in learned.values()) == len(list(Path().glob("*/jobs/*")))
