"""The names, arguments, commands and flags that the manual shows exist."""

import argparse
import inspect
import re
from functools import reduce
from importlib import import_module

import pytest
from helpers import ROOT

import ase_uq
from ase_uq import cli
from ase_uq.evaluation.evaluation import Evaluation
from ase_uq.learning.auditing import Audit
from ase_uq.workflows.building.result import Build
from ase_uq.workflows.diffusion import Diffusion
from ase_uq.workflows.free_energy import FreeEnergyProfile
from ase_uq.workflows.md import MDOutcome
from ase_uq.workflows.melting import MeltingPoint
from ase_uq.workflows.phonons import Phonons
from ase_uq.workflows.properties import CrystalTable
from ase_uq.workflows.thermochemistry import Thermochemistry
from ase_uq.workflows.training.result import Training

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SPAN = re.compile(r"`([^`]+)`")
FENCED = re.compile(r"^```.*?^```", re.M | re.S)
CALL = re.compile(r"([\w.]+)(?:\((.*)\))?")
FLAG = re.compile(r"(?<!\S)(?:--[a-z][\w-]*|-[a-z]\b)")
RETURNED = {"evaluate": Evaluation, "audit": Audit, "train": Training}
RETURNED |= {"run_md": MDOutcome, "crystal_properties": CrystalTable, "build_potential": Build}
RETURNED |= {"phonons": Phonons, "thermochemistry": Thermochemistry, "diffusion": Diffusion}
RETURNED |= {"free_energy_profile": FreeEnergyProfile, "melting_point": MeltingPoint}
"""The row of a function shows the members of what it returns."""


def table_rows(page):
    """Return the cells of the page's first table, without its head."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    lines = re.search(r"(^\|.*\n)+", text, re.M)[0].splitlines()
    return [line.strip("| ").split(" | ") for line in lines[2:]]


def public(name):
    first, *rest = name.split(".")
    start = getattr(ase_uq, first, None) or import_module(f"ase_uq.{first}")
    return reduce(getattr, rest, start)


def missing_arguments(function, shown):
    names = {word.partition("=")[0].strip() for word in (shown or "").split(",")} - {"", "*", "..."}
    if not names:
        return set()
    known = set(inspect.signature(function).parameters)
    if "calculator" in known:
        known.add("calc")  # the manual's name for it, where it is passed by position
    return names - known


def missing_from_member(owner, span):
    name, arguments = CALL.fullmatch(span.removeprefix(".")).groups()
    if name in getattr(owner, "__dataclass_fields__", ()):
        return set()
    return missing_arguments(getattr(owner, name), arguments)


@pytest.mark.parametrize(
    ("names", "use"),
    [pytest.param(*row, id=CALL.search(row[0])[1]) for row in table_rows("api.md")],
)
def test_the_names_and_arguments_of_the_api_table_exist(names, use):
    members = [span for span in SPAN.findall(use) if span.startswith(".")]
    for span in SPAN.findall(names):
        name, arguments = CALL.fullmatch(span).groups()
        assert not missing_arguments(public(name), arguments), span
        for member in members:
            assert not missing_from_member(RETURNED.get(name) or public(name), member), member


@pytest.fixture(scope="module")
def flags():
    """The flags of each command."""
    found = {}
    for module in cli.COMMANDS:
        parser = argparse.ArgumentParser()
        module.add_arguments(parser)
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        found[name] = set(parser._option_string_actions)
    return found


def code_in(page):
    """Return each line of a page's code blocks, and each span of code in its text."""
    text = page.read_text("utf-8").replace("\\\n", " ")
    lines = "\n".join(FENCED.findall(text)).splitlines()
    return [line.partition(" #")[0] for line in lines] + SPAN.findall(FENCED.sub("", text))


def test_the_commands_of_the_manual_exist_with_their_flags(flags):
    command_line = re.compile(r"(?:^|[ /])ase-uq ([a-z][a-z-]*)(.*)")
    shown = [
        match for page in PAGES for code in code_in(page) if (match := command_line.search(code))
    ]
    assert shown
    for match in shown:
        assert set(FLAG.findall(match[2])) <= flags[match[1]], match[0]


def test_the_flags_that_the_manual_names_alone_exist(flags):
    shown = [code for page in PAGES for code in code_in(page) if FLAG.match(code)]
    assert shown
    assert not set(FLAG.findall(" ".join(shown))) - set().union(*flags.values())


def test_the_table_of_commands_lists_them_all_with_flags_that_they_have(flags):
    rows = {
        SPAN.search(row[0])[1].split()[0]: " ".join(row) for row in table_rows("command-line.md")
    }
    assert rows.keys() == flags.keys()
    for command, row in rows.items():
        shown = " ".join(SPAN.findall(row)).replace("[", " ")
        assert set(FLAG.findall(shown)) <= flags[command], command
