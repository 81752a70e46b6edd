"""The lock on a run."""

import sqlite3
from pathlib import Path

import pytest

from ase_uq.cli import main


@pytest.fixture
def md(model_path, copper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copper.copy().write("start.xyz")
    return lambda line: main(f"md {model_path} start.xyz {line}".split())


def test_the_lock_is_closed_before_it_is_deleted(md, monkeypatch):
    connections = []
    connect = sqlite3.connect
    unlink = Path.unlink

    def recording(*arguments, **options):
        connections.append(connect(*arguments, **options))
        return connections[-1]

    def as_on_windows(path, missing_ok=False):
        if path.suffix == ".lock":
            with pytest.raises(sqlite3.ProgrammingError, match="closed"):
                connections[0].execute("SELECT 1")
        unlink(path, missing_ok)

    monkeypatch.setattr(sqlite3, "connect", recording)
    monkeypatch.setattr(Path, "unlink", as_on_windows)
    assert md("--steps 1") == 0
    assert not Path(".md.extxyz.lock").exists()
