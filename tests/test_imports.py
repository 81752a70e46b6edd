"""Imports run one way: down the layers, and in no circle between modules."""

import ast
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "ase_uq"
CORES = {"conformal", "latent", "gmp", "ibuq", "data"}
LAYERS = [
    {"__init__", "__main__", "cli", "plugin", "datasets"},
    {"observables", "lammps"},
    {"learning"},
    {"evaluation", "guard", "dynamics"},
    {"calculator"},
    {"model"},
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


def test_few_modules_lie_loose_at_the_top():
    assert len(list(PACKAGE.glob("*.py"))) <= 10


def test_a_force_bar_passes_through_few_files_and_one_way(calc, copper):
    calc.get_property("force_uncertainty")
    copper.rattle(0.001)
    calls = set()

    def note(frame, event, _):
        callee, caller = (Path(own.f_code.co_filename) for own in (frame, frame.f_back or frame))
        if event == "call" and PACKAGE in callee.parents:
            calls.add((caller, callee))

    sys.setprofile(note)
    try:
        calc.get_property("force_uncertainty")
    finally:
        sys.setprofile(None)
    assert 10 < len({callee for _, callee in calls}) <= 18
    # Callers that only run what they are handed (on threads, or on blocks of atoms) are left out.
    order = TopologicalSorter()
    for caller, callee in calls:
        if caller != callee and caller.name not in ("threads.py", "expansion.py", "functools.py"):
            order.add(callee, caller)
    order.prepare()
