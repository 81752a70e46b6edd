"""The elements of structure files whose atoms have names in capitals, charges or other letters."""

import pytest

from ase_uq import AseUqWarning, InputError
from ase_uq.data.reading import read_structures

CELL = "data_x\n" + "".join(
    f"_cell_length_{axis} 9\n_cell_angle_{angle} 90\n"
    for axis, angle in zip("abc", ("alpha", "beta", "gamma"), strict=True)
)


@pytest.fixture
def read(tmp_path):
    def structure(name, text):
        (tmp_path / name).write_text(text)
        return read_structures(tmp_path / name)[0]

    return structure


@pytest.fixture
def cif(read):
    """Reads a CIF with these names in one column, or with label:type in two."""

    def structure(names, formula="?", column="label"):
        columns = ["label", "type_symbol"] if ":" in names else [column]
        columns += ["fract_x", "fract_y", "fract_z"]
        lines = [f"_chemical_formula_sum '{formula}'", "loop_"]
        lines += [f"_atom_site_{name}" for name in columns]
        for row, name in enumerate(names.split()):
            lines.append(f"{name.replace(':', ' ')} {row / 5} 0 0")
        return read("crystal.cif", CELL + "\n".join(lines) + "\n")

    return structure


def elements(atoms):
    return " ".join(atoms.symbols)


@pytest.mark.parametrize(
    ("names", "formula", "expected"),
    [
        ("NA1:NA CL1:CL", "?", "Na Cl"),
        ("CO1:CO CO2:C HO1:H", "?", "Co C H"),
        ("a:cu b:o", "?", "Cu O"),
        ("A:FE3+ B:O-2 C:Sival", "?", "Fe O Si"),
        ("CU1:? O1:O", "?", "Cu O"),
        ("NA1 CL1", "?", "Na Cl"),
        ("MG1 SI1 O1", "?", "Mg Si O"),
        ("cu1 o1", "?", "Cu O"),
        ("C1 CL1 H1A", "?", "C Cl H"),
        ("Co1 Ca1 Ho1 W1", "?", "Co Ca Ho W"),
        ("OW Wat1 OH1 HW1", "?", "O O O H"),
        ("CO1 CO2 O1", "CO O", "Co Co O"),
        ("CO1 O1", "C O", "C O"),
        ("CA1 C1 O1", "C Ca O3", "Ca C O"),
        ("O1 HO1 W1", "H2 O", "O H O"),
        ("C1 O1", "CO2", "C O"),
        ("CU1", "CU", "Cu"),
        ("Mg1 O1 H1", "Mg O2", "Mg O H"),
    ],
)
def test_the_elements_of_a_cif(cif, names, formula, expected):
    assert elements(cif(names, formula)) == expected


def test_a_cif_needs_no_labels(cif):
    assert elements(cif("CO O", column="type_symbol")) == "Co O"


@pytest.mark.parametrize(
    ("names", "formula", "cause"),
    [
        ("CO1 O1", "?", "CO1 may stand for Co or C"),
        ("CA1 F1", "?", "CA1 may stand for Ca or C"),
        ("O1 HO1", "?", "HO1 may stand for Ho or H"),
        ("C1 NA", "?", "NA may stand for Na or N"),
        ("Fe1 SB", "?", "SB may stand for Sb or S"),
        ("Ca1 WA1", "?", "WA1 may stand for W or O"),
        ("CA1 CA2 C1", "C2 Ca", "CA1 may stand for Ca or C"),
        ("T1 O1", "?", "T1 of an atom does not begin with an element"),
        ("Na1:Na Cl1:Cl", "Cl K", "sites hold Cl, Na, but its formula is Cl K"),
        ("Mg1 O1", "H2 Mg O2", "has hydrogen, and its sites have none"),
    ],
)
def test_a_cif_whose_elements_are_in_doubt_is_refused(cif, names, formula, cause):
    with pytest.raises(InputError, match=cause):
        cif(names, formula)


def test_water_without_its_hydrogen_is_oxygen_with_a_warning(cif):
    with pytest.warns(AseUqWarning, match="Wat1 is read as one atom"):
        assert elements(cif("Cu1:Cu Wat1:Wat")) == "Cu O"


@pytest.mark.parametrize("names", ["PD1:PD D1:D", "PD1 D1", "pd1 d1"])
def test_deuterium_is_heavy_hydrogen(cif, names):
    atoms = cif(names, "D Pd")
    assert elements(atoms) == "Pd H"
    assert atoms.get_masses() == pytest.approx([106.42, 2.014], abs=1e-3)


def pdb(*atoms):
    lines = [
        f"ATOM  {row:5d} {name:<4} {residue:<4}    1    {2.0 * row:8.3f}   0.000   0.000"
        f"  1.00  0.00          {element:>2}\n"
        for row, (name, residue, element) in enumerate(atoms)
    ]
    return "".join(lines) + "END\n"


def test_the_elements_of_a_pdb_file(read):
    protein = [(" CA", "SER", ""), (" HG", "SER", ""), ("CA", "CA", ""), (" OW", "SOL", "")]
    atoms = read("a.pdb", pdb(*protein, ("CO", "MOL", "CO"), ("DB2", "MOL", "D")))
    assert elements(atoms) == "C H Ca O Co H"
    assert atoms.get_masses()[[1, 5]] == pytest.approx([1.008, 2.014], abs=1e-3)
    with pytest.raises(InputError, match="HO1 may stand for Ho or H"):
        read("b.pdb", pdb(("O1", "MOL", ""), ("HO1", "MOL", "")))


def poscar(title, species):
    return f"{title}\n1.0\n4 0 0\n0 4 0\n0 0 4\n{species}\nDirect\n0 0 0\n0.5 0.5 0.5\n"


@pytest.mark.parametrize(
    ("title", "species", "expected"),
    [
        ("salt", "NA CL\n1 1", "Na Cl"),
        ("salt", "Na_pv/6a2f546d Cl/1b\n1 1", "Na Cl"),
        ("CU NI", "1 1", "Cu Ni"),
        ("CO", "2", "Co Co"),
        ("CO", "1 1", "C O"),
        ("Fe BCC", "2", "Fe Fe"),
    ],
)
def test_the_elements_of_a_poscar(read, title, species, expected):
    assert elements(read("POSCAR", poscar(title, species))) == expected


def test_a_poscar_is_not_named_after_its_lattice(read):
    with pytest.raises(InputError, match="BCC in its title"):
        read("POSCAR", poscar("BCC Fe", "2"))


def test_an_xyz_file_may_have_any_case(read):
    assert elements(read("a.xyz", "2\n\nCO 0 0 0\ncl 2 0 0\n")) == "Co Cl"


def test_a_pw_input_follows_its_pseudopotentials(read):
    text = (
        "&control\n/\n&system\nibrav=0, nat=2, ntyp=2\n/\n"
        "ATOMIC_SPECIES\nCO 58.9 co_pbe_v1.uspp.F.UPF\nOs 16.0 O.pbe-n-kjpaw.UPF\n"
        "CELL_PARAMETERS angstrom\n4 0 0\n0 4 0\n0 0 4\n"
        "ATOMIC_POSITIONS angstrom\nCO 0 0 0\nOs 2 0 0\n"
    )
    assert elements(read("a.pwi", text)) == "Co O"


def test_a_cp2k_restart_file_follows_its_kinds(read):
    text = (
        "&SUBSYS\n&CELL\nA 9 0 0\nB 0 9 0\nC 0 0 9\n&END CELL\n"
        "&COORD\nHO 0 0 0\nOW 1 0 0\nC_a 3 0 0\nCU 5 0 0\n&END COORD\n"
        '&KIND "HO"\nELEMENT "H"\n&END KIND\n&END SUBSYS\n'
    )
    assert elements(read("a.restart", text)) == "H O C Cu"
