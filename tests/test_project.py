"""The manual's code runs, and imports run downwards."""

import ast
import re
import shutil
from pathlib import Path

import ase.io
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(p.read_text("utf-8"))
]
CORES = {"conformal", "gmp", "ibuq", "data"}
LAYERS = [
    {"__init__", "__main__", "cli", "demo", "plugin", "datasets"},
    {"learning"},
    {"evaluation", "guard", "watch", "pilots", "dynamics"},
    {"calculator", "model_file", "calibration", "reference", "survey", "grouping", "results"},
    {"potentials"},
    CORES,
    {"neighbors", "geometry", "archive"},
    {"arrays", "compiling", "devices", "files", "threads", "optional", "errors"},
]


@pytest.mark.filterwarnings("ignore:.*set aside")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_runs(page, alloy_sets, model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ase.io.write("data.extxyz", alloy_sets[2][:100])
    ase.io.write("test.extxyz", alloy_sets[2][100:160])
    shutil.copy(model_path, "model.uq")
    exec("\n".join(BLOCK.findall(page.read_text("utf-8"))), {})


def test_imports_run_downwards():
    depth = {name: level for level, names in enumerate(LAYERS) for name in names}
    for path in (ROOT / "ase_uq").rglob("*.py"):
        own = path.relative_to(ROOT / "ase_uq").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ase_uq"):
                other = (*node.module.split("."), "__init__")[1]
                assert depth[other] >= depth[own], f"{path} imports {node.module}"
                assert own == other or not {own, other} <= CORES, f"{path} imports {node.module}"
