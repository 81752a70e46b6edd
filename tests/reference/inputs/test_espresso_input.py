"""What is written from a pw.x input, as ASE's parser reads it."""

import io

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.constraints import FixAtoms
from ase.io.espresso import read_fortran_namelist
from espresso import SILICON_INPUT, write_silicon_input

from ase_uq import ActiveLearner, InputError, input_oracle
from ase_uq.data.reading import read_structures

OXIDE = """&control
/
&system
  ibrav = 0, A = 4.17, nat = 4, ntyp = 3, ecutwfc = 40, nspin = 2, occupations = 'smearing'
  starting_magnetization(1) = 0.0, Starting_Magnetization( 2 ) = 0.5
  starting_magnetization(3) = -0.5
  {old}
/
&electrons
  startingwfc = 'file', startingpot = 'file', mixing_beta = 0.3
/
atomic_species
O   16.0 o_pbe_v1.2.uspp.F.UPF
Ni1 58.7 ni_pbe_v1.4.uspp.F.UPF
Ni2 58.7 ni_pbe_v1.4.uspp.F.UPF
CELL_PARAMETERS alat
0.5 0.5 1.0
0.5 1.0 0.5
1.0 0.5 0.5
ATOMIC_POSITIONS crystal
O   0.25 0.25 0.25
O   0.75 0.75 0.75
Ni1 0.0  0.0  0.0
Ni2 0.5  0.5  0.5
K_POINTS automatic
4 4 4 0 0 0
{new}
"""
OLD_U = "lda_plus_u = .true., Hubbard_U(2) = 6.2, Hubbard_U(3) = 6.2d0"
NEW_U = "HUBBARD {ortho-atomic}\nU Ni1-3d 6.2\nU Ni2-3d 6.20"
BOX = """&control
/
&system
  ibrav = 1, A = 9.0, nat = 2, ntyp = 2, ecutwfc = 30, assume_isolated = 'mt', tot_charge = -1
/
ATOMIC_SPECIES
O 16.0 O.upf
H 1.0 H.upf
ATOMIC_POSITIONS angstrom
O 0 0 0
H 0 0 0.97
K_POINTS gamma
"""


def written(path, atoms):
    """Return the namelists, the cards and the structure of a job's input."""
    dft_input = input_oracle(path).input
    text = dft_input.files(atoms, dft_input.meshed(atoms).mesh)["job.pwi"]
    namelists, cards = read_fortran_namelist(io.StringIO(text))
    return namelists, cards, ase.io.read(io.StringIO(text), format="espresso-in")


def saved(folder, text):
    (folder / "my.in").write_text(text)
    return folder / "my.in"


def test_a_relaxation_becomes_a_single_point_of_the_new_structure(tmp_path):
    atoms = bulk("Si", cubic=True)
    atoms.rattle(0.1)
    atoms.set_constraint(FixAtoms([0]))
    namelists, cards, read = written(write_silicon_input(tmp_path), atoms)
    assert namelists.keys() == {"control", "system", "electrons"}
    control = namelists["control"]
    assert (control["calculation"], control["tprnfor"], control["tstress"]) == ("scf", True, True)
    assert dict(namelists["system"]) == {
        "ibrav": 0,
        "nat": 8,
        "ntyp": 1,
        "ecutwfc": 8.0,
        "nbnd": 24,
        "occupations": "smearing",
        "degauss": 0.01,
    }
    assert namelists["electrons"]["conv_thr"] == 1e-8
    assert cards[-1].split() == ["3", "3", "3", "1", "1", "1"]
    assert read.positions == pytest.approx(atoms.positions)
    assert read.cell.array == pytest.approx(atoms.cell.array)
    assert not read.constraints


@pytest.mark.parametrize("spelling", ["crlf", "bom", "upper", "tabs"])
def test_a_file_as_users_save_it_gives_the_same_job(spelling, tmp_path):
    text = {
        "crlf": SILICON_INPUT.replace("\n", "\r\n"),
        "bom": "\ufeff" + SILICON_INPUT.partition("\n")[2].rstrip(),
        "upper": SILICON_INPUT.replace("&system", "&SYSTEM").replace("ecutwfc", "ECUTWFC"),
        "tabs": SILICON_INPUT.replace("    ", "\t"),
    }[spelling]
    (tmp_path / "saved.in").write_bytes(text.encode())
    clean = written(write_silicon_input(tmp_path), bulk("Si"))
    assert written(tmp_path / "saved.in", bulk("Si")) == clean


@pytest.mark.parametrize(("old", "new"), [(OLD_U, ""), ("", NEW_U)])
def test_moments_and_u_follow_the_atoms(old, new, tmp_path):
    path = saved(tmp_path, OXIDE.format(old=old, new=new))
    atoms = bulk("NiO", "rocksalt", a=4.17, cubic=True)
    moments = [-2, 0, 2, 0, 2, 0, -2, 0]
    atoms.set_initial_magnetic_moments(moments)
    namelists, cards, _ = written(path, atoms)
    # ASE gives all species of an element one moment, so the labels are followed here.
    species = [card.split()[0] for card in cards[1:4]]
    assert species == ["Ni1", "Ni2", "O"]
    first_atom = cards.index("ATOMIC_POSITIONS angstrom") + 1
    for card, moment in zip(cards[first_atom:], moments, strict=False):
        number = species.index(card.split()[0]) + 1
        assert np.sign(namelists["system"][f"starting_magnetization({number})"]) == np.sign(moment)
    assert dict(namelists["electrons"]) == {"mixing_beta": 0.3}
    if old:
        with_u = {key: value for key, value in namelists["system"].items() if "hubbard" in key}
        assert with_u == {"hubbard_u(1)": 6.2, "hubbard_u(2)": 6.2}
    else:
        # The job's first species points down, and so is the input's second.
        assert cards[-3:] == ["HUBBARD ortho-atomic", "U Ni1-3d 6.20", "U Ni2-3d 6.2"]

    oxygen = molecule("O2", vacuum=5)
    namelists, cards, _ = written(path, oxygen)
    assert namelists["system"]["tot_magnetization"] == 2
    assert "lda_plus_u" not in namelists["system"]
    assert not any("HUBBARD" in card for card in cards)


def test_species_that_a_structure_cannot_tell_apart_are_refused(tmp_path):
    atoms = bulk("NiO", "rocksalt", a=4.17)
    with pytest.raises(InputError, match="Ni1 and Ni2 have different moments"):
        written(saved(tmp_path, OXIDE.format(old="", new="")), atoms)
    atoms.set_initial_magnetic_moments([2, 0])
    with pytest.raises(InputError, match="Ni1 and Ni2 differ in more than their moments"):
        written(saved(tmp_path, OXIDE.format(old="Hubbard_U(2) = 6", new="")), atoms)


def test_charge_and_spin_are_the_structures_and_else_the_inputs(tmp_path):
    path = saved(tmp_path, BOX)
    hydroxide = Atoms("OH", [(0, 0, 0), (1, 0, 0)])
    namelists, cards, read = written(path, hydroxide)
    assert namelists["system"]["tot_charge"] == -1
    assert "nspin" not in namelists["system"]
    assert not namelists["control"]["tstress"]
    assert cards[-1] == "K_POINTS gamma"
    assert read.cell.lengths() == pytest.approx([9, 9, 9])
    assert input_oracle(path).input.state_it_adds(hydroxide) == {"charge": -1}

    hydroxide.info["charge"] = 0
    system = written(path, hydroxide)[0]["system"]
    assert (system["tot_charge"], system["nspin"], system["tot_magnetization"]) == (0, 2, 1)
    hydroxide.info["multiplicity"] = 3
    with pytest.raises(InputError, match="cannot have multiplicity 3"):
        written(path, hydroxide)


def test_a_molecules_input_refuses_what_its_box_cannot_hold(tmp_path):
    path = saved(tmp_path, BOX)
    with pytest.raises(InputError, match="of vacuum in the box"):
        written(path, Atoms("H2", [(0, 0, 0), (6, 0, 0)]))
    with pytest.raises(InputError, match="assume_isolated"):
        written(path, Atoms("H", cell=[2, 2, 2], pbc=True))


def test_a_solids_fixed_moment_is_not_put_on_another_cell(tmp_path):
    path = write_silicon_input(tmp_path, {"nbnd = 6": "nspin = 2, tot_magnetization = 2"})
    assert written(path, bulk("Si"))[0]["system"]["tot_magnetization"] == 2
    with pytest.raises(InputError, match="fixes the total moment of Si2"):
        written(path, bulk("Si", cubic=True))


def test_a_hybrids_mesh_divides_the_k_mesh(tmp_path):
    path = write_silicon_input(tmp_path, {"nbnd = 6": "nqx1 = 2, nqx2 = 4, nqx3 = 1"})
    system = written(path, bulk("Si", cubic=True))[0]["system"]
    assert [system[f"nqx{axis}"] for axis in "123"] == [3, 3, 1]


def test_a_dipole_layer_moves_into_the_new_vacuum(tmp_path):
    changes = {"nstep = 3": "tefield=.true., dipfield=.true.", "nbnd = 6": "edir=3, emaxpos=0.5"}
    slab = bulk("Si", cubic=True)
    slab.center(vacuum=6, axis=2)
    system = written(write_silicon_input(tmp_path, changes), slab)[0]["system"]
    assert np.cos(2 * np.pi * (system["emaxpos"] + system["eopreg"] / 2)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"'vc-relax'": "'bands'"}, "not self-consistent"),
        ({"(automatic)": "tpiba_b"}, "lists its k-points"),
        ({"nbnd = 6": "eamp = 0.01"}, "eamp applies a field"),
        ({"nbnd = 6": "constrained_magnetization = 'total'"}, "applies a field or a constraint"),
        ({"# the mesh": "HUBBARD atomic\nV Si-3p Si-3p 1 2 1.0\n#"}, "names the atoms"),
        ({"nbnd = 6": "space_group = 227"}, "List all atoms"),
        ({"ntyp= 1,": ""}, "'ntyp' is missing"),
        ({"0.26": "x"}, "cannot read"),
        ({"&system": "system"}, "is no input of"),
    ],
)
def test_an_input_that_cannot_serve_is_refused_with_the_cause(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        input_oracle(write_silicon_input(tmp_path, changes))


def test_an_input_that_names_its_lattice_is_also_a_structure(tmp_path):
    (atoms,) = read_structures(write_silicon_input(tmp_path))
    assert atoms.get_volume() == pytest.approx((10.2 * units.Bohr) ** 3 / 4)
    assert atoms.positions[1] == pytest.approx(10.2 * units.Bohr * np.array([0.26, 0.25, 0.25]))
    assert atoms.constraints[0].index.tolist() == [0]


def test_an_antiferromagnets_input_gives_the_job_its_own_magnetisations(tmp_path):
    path = tmp_path / "oxide.pwi"
    path.write_text(OXIDE.format(old="", new="").replace("atomic_species", "ATOMIC_SPECIES"))
    (atoms,) = read_structures(path)
    assert atoms.get_initial_magnetic_moments().tolist() == [0, 0, 0.5, -0.5]
    system = written(path, atoms)[0]["system"]
    assert [system[f"starting_magnetization({number})"] for number in "123"] == [0, 0.5, -0.5]


def test_a_target_pressure_is_not_dropped_silently(tmp_path):
    path = write_silicon_input(tmp_path, {"cell_dofree = 'ibrav'": "press = 50"})
    with pytest.raises(InputError, match="at 5 GPa"):
        ActiveLearner(oracle=path, directory=tmp_path / "run").relax(bulk("Si"), cell=True)
