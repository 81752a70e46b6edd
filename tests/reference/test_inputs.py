"""A structure's charge and spin reach the input of a DFT code, or its job is refused."""

import re
from pathlib import Path

import pytest
from ase.build import molecule
from ase.calculators.orca import ORCA, OrcaProfile

from ase_uq import ActiveLearner, AseUqError, InputError

PSEUDOPOTENTIALS = {"pseudopotentials": {symbol: f"{symbol}.upf" for symbol in "HCO"}}


def written(tmp_path, atoms, format, options=None):
    ActiveLearner(directory=tmp_path, format=format, write_options=options).relax(atoms)
    (path,) = Path(tmp_path).glob("rounds/*/proposed/*")
    return path.read_text()


def in_state(name, **info):
    atoms = molecule(name, vacuum=5)
    atoms.arrays.pop("initial_magmoms", None)
    atoms.info.update(info)
    return atoms


@pytest.mark.parametrize(
    ("name", "info", "line"),
    [
        ("H2CO", {}, "0 1"),
        ("H2CO", {"charge": 1}, "1 2"),
        ("H2CO", {"multiplicity": 3}, "0 3"),
        ("OH", {"charge": -1}, "-1 1"),
        ("CH3", {}, "0 2"),
    ],
)
def test_a_gaussian_input_has_the_state(tmp_path, name, info, line):
    assert line in written(tmp_path, in_state(name, **info), "gaussian-in").splitlines()


def test_an_espresso_input_has_the_state(tmp_path):
    text = written(tmp_path, in_state("H2CO", charge=1), "espresso-in", PSEUDOPOTENTIALS)
    values = dict(re.findall(r"(\w+)\s*=\s*(\S+)", text))
    assert float(values["tot_charge"]) == 1
    assert float(values["tot_magnetization"]) == 1
    assert values["nspin"] == "2"


def test_options_that_contradict_the_structure_are_refused(tmp_path):
    with pytest.raises(InputError, match="needs charge=1"):
        written(tmp_path, in_state("H2CO", charge=1), "gaussian-in", {"charge": 0})


@pytest.mark.parametrize("array", ["initial_charges", "initial_magmoms"])
def test_a_state_in_the_arrays_that_orca_would_not_read_is_refused(tmp_path, array):
    atoms = in_state("H2CO")
    atoms.set_array(array, atoms.numbers / 8 * (atoms.numbers == 8) * 2)

    def orca():
        return ORCA(profile=OrcaProfile("true"))

    with pytest.raises(AseUqError, match=r"the structure states (charge 2|multiplicity 3)"):
        ActiveLearner(oracle=orca, directory=tmp_path).relax(atoms)
    assert not list(tmp_path.glob("jobs/*/orca.inp"))


@pytest.mark.parametrize(
    ("format", "options", "words"),
    [
        ("espresso-in", PSEUDOPOTENTIALS, r"tprnfor\s*= \.true\."),
        ("gaussian-in", None, r"^force$"),
        ("nwchem-in", None, r"task \w+ gradient"),
        ("gamess-us-in", None, r"RUNTYP=GRADIENT"),
    ],
)
def test_an_input_asks_for_forces(tmp_path, format, options, words):
    assert re.search(words, written(tmp_path, in_state("H2CO"), format, options), re.M)
