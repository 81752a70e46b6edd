"""Imports run one way: down the layers, and in no circle between modules."""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest
from helpers import ROOT

PACKAGE = ROOT / "ase_uq"
CORES = {"gmp", "ibuq", "data"}
LAYERS = [
    {"__init__", "__main__", "cli", "plugin", "datasets"},
    {"workflows"},
    {"observables", "lammps"},
    {"learning"},
    {"reference"},
    {"evaluation", "guard", "dynamics"},
    {"calculator"},
    {"uncertainty"},
    {"potentials"},
    CORES,
    {"structures"},
    {"runtime", "storage"},
    {"errors"},
]


def import_graph(package):
    """Map each module to those that it imports: at the top, in a function, or for types only."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph[name].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name].update(own if own in paths else node.module for own in inner)
    return {name: others & paths.keys() for name, others in graph.items()}


def test_no_modules_import_each_other_in_a_circle():
    graph = import_graph(PACKAGE)
    assert "ase_uq.calculator" in graph["ase_uq.plugin"]
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "way_back",
    ["import pack.a", "def late():\n    from pack import a", "if False:\n    from pack.a import A"],
)
def test_a_circle_would_be_found(tmp_path, way_back):
    (package := tmp_path / "pack").mkdir()
    for name, text in (("a", "from pack.b import B"), ("b", "from pack import c"), ("c", way_back)):
        (package / f"{name}.py").write_text(text)
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(package)).prepare()


def test_imports_run_down_the_layers():
    depth = {name: level for level, names in enumerate(LAYERS) for name in names}
    for module, others in import_graph(PACKAGE).items():
        for imported in others:
            own, other = ((*name.split("."), "__init__")[1] for name in (module, imported))
            assert depth[other] >= depth[own], f"{module} imports {imported}"
            assert own == other or not {own, other} <= CORES, f"{module} imports {imported}"


def test_the_statistics_and_the_search_work_on_arrays_alone():
    for module, others in import_graph(PACKAGE).items():
        if module.startswith(("ase_uq.uncertainty.conformal", "ase_uq.uncertainty.latent")):
            own = ".".join(module.split(".")[:3])
            allowed = own, "ase_uq.runtime", "ase_uq.storage", "ase_uq.errors"
            assert all(name.startswith(allowed) for name in others), module
