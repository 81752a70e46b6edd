"""The manual's code runs."""

import re
import shutil

import ase.io
import pytest
from helpers import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(p.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_manual_runs(page, alloy_sets, model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ase.io.write("data.extxyz", alloy_sets[2][:100])
    ase.io.write("test.extxyz", alloy_sets[2][100:160])
    shutil.copy(model_path, "model.uq")
    exec("\n".join(BLOCK.findall(page.read_text("utf-8"))), {})
