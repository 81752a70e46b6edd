import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_drop_in_calculator_then_guarded_md(run, capsys):
    assert run("drop_in_calculator.py")["atoms"].cell[0, 0] == pytest.approx(3.59, abs=0.01)
    assert run("guarded_md.py")["errors"].max() < 1
    assert re.search("300 K: finished.*\n5000 K: stopped", capsys.readouterr().out)
