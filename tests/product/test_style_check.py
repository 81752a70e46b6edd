"""The check that `make lint` adds to ruff's."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / ".ci" / "plain_code.py"))


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("limit, failures = 0.4, 0", "in parallel"),
        ("self.low, self.high = low, high", "in parallel"),
        ("word = 'frame' + 's' * (count > 1)", "multiplied"),
        ("flags = ['--cell'] * is_periodic", "multiplied"),
        ("note = f' and {count} more' * bool(rest)", "multiplied"),
        ("rows = (not closed) * [row]", "multiplied"),
    ],
)
def test_a_terse_line_fails_with_its_place(line, fault, tmp_path, capsys):
    (tmp_path / "terse.py").write_text(f"import os\n{line}\n")
    assert SCRIPT["main"]([str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    assert "terse.py:2" in printed
    assert fault in printed


@pytest.mark.parametrize(
    "line",
    ["a, b = b, a", "low, high = limits", "rule = '-' * width", "zeros = [0.0] * len(atoms)"],
)
def test_a_swap_an_unpacking_and_a_repetition_pass(line):
    assert list(SCRIPT["faults_in"](line)) == []
