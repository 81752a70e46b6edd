"""Units, quotes and endings of text files that people write or cut."""

import ase.io
import pytest
from ase import units

from ase_uq import InputError, read_dataset
from ase_uq.data.reading import read_structures

KCAL = units.kcal / units.mol


@pytest.mark.parametrize(
    ("comment", "size"),
    [
        ("energy = -1.17 (Ha) step=3", units.Hartree),
        ("energy=-1.17 a.u.", units.Hartree),
        ("REF_energy=-1.17 kcal mol-1", KCAL),
        ('energy=-1.17 units="kcal/mol, Angstrom"', KCAL),
        ("energy=-1.17 Unit=Ry", units.Ry),
        ("energy=-1.17 units=eV/Ang", 1),
        ("energy=-1.17 units=metal", 1),
        ("energy=-1.17 gap=0.2 Hartree", 1),
        ("energy=-1.17 Au cluster", 1),
        ('energy=-1.17 note="energy=3 Hartree"', 1),
    ],
)
def test_a_unit_counts_for_the_value_that_it_is_stated_for(changed, comment, size):
    frames = changed("units-key.xyz", "energy=.*", comment)
    for atoms in (frames[0], read_dataset(frames)[0]):
        assert atoms.get_potential_energy() == pytest.approx(-1.17 * size)
        assert atoms.get_forces()[0, 2] == pytest.approx(0.0125 * size)


@pytest.mark.parametrize(
    ("comment", "cause"),
    [
        ("energy=-1.17 units=atomic", "lengths are in Bohr"),
        ('energy=-1.17 Lattice="5 0 0 0 5 0 0 0 5" Bohr', "lengths are in Bohr"),
        ("energy=-1.17 units=furlongs", "unknown energy unit 'furlongs'"),
        ("energy=-1.17 Hartree energy_unit=eV", "two units"),
        ("energy=-1.17 name=x Hartree", "names the unit Hartree"),
        ('energy=-1.17 note="Bob Lattice="5 0 0 0 5 0 0 0 5"', 'open quote, ", at: note='),
        ('energy=-1.17 note=[a Lattice="5 0 0 0 5 0 0 0 5"', "open quote"),
    ],
)
def test_an_unclear_comment_is_refused(changed, comment, cause):
    with pytest.raises(InputError, match=cause):
        changed("units-key.xyz", "energy=.*", comment)


def test_a_unit_that_ase_has_read_as_a_flag_is_not_passed_over(cases):
    with pytest.raises(InputError, match="names the unit Hartree"):
        read_dataset(ase.io.read(cases / "energy-then-hartree.xyz"))


def test_an_apostrophe_is_a_letter(saved, changed):
    for frames in (
        read_dataset(saved("apostrophe.xyz")),
        changed("apostrophe.xyz", " Properties", " by=O'Neil Properties"),
    ):
        assert (frames[0].info["note"], frames[0].pbc.all()) == ("Bob's", True)
        assert frames[0].cell.lengths() == pytest.approx([2.5] * 3)


def test_a_file_that_is_cut_inside_its_last_number_is_refused(cases):
    with pytest.raises(InputError, match="inside its last number"):
        read_dataset(cases / "cut-in-last-number.xyz")


@pytest.mark.parametrize("style", [".2e", ".4f", ".8f", ".10E"])
@pytest.mark.parametrize(
    ("name", "heading"),
    [("a.xyz", "2\n\n"), ("POSCAR", "H2\n1\n3 0 0\n0 3 0\n0 0 3\nH\n2\nCartesian\n")],
)
def test_only_the_line_end_may_be_missing(tmp_path, style, name, heading):
    start = "H " if name == "a.xyz" else ""
    rows = [f"{start}{0:{style}} {0:{style}} {z:{style}}" for z in (1.5, -0.0125)]
    text = heading + "\n".join(rows)
    path = tmp_path / name
    path.write_text(text)
    assert read_structures(path)[0][1].z == -0.0125
    for lost in range(1, len(text.split()[-1])):
        path.write_text(text[:-lost])
        with pytest.raises(InputError, match="cut short"):
            read_structures(path)
