import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def script(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return script


def test_drop_in_calculator_then_guarded_md(run, capsys):
    assert run("drop_in_calculator.py")["atoms"].cell[0, 0] == pytest.approx(3.59, abs=0.01)
    assert run("guarded_md.py")["errors"].max() < 1
    assert re.search("300 K: finished.*\n5000 K: stopped", capsys.readouterr().out)


def test_the_fluorine_loop(run):
    results = run("learn_fluorine.py", "400")
    assert results["evaluation"].energy.mae < 0.3
    assert results["evaluation"].energy.bar.coverage == pytest.approx(0.9, abs=0.1)


def test_learning_on_the_fly(run):
    summary = run("learn_on_the_fly.py", "18")["summary"]
    assert summary.labels == 18 < summary.steps
