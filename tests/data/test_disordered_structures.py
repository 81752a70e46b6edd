"""Shared and partly filled sites are refused, wherever a structure comes in."""

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT

from ase_uq import CalculatorPotential, InputError, UncertainCalculator, read_dataset
from ase_uq.cli import main
from ase_uq.data.labels import check_structure
from ase_uq.data.reading import read_structures


@pytest.fixture
def cif(cases, tmp_path):
    """Reads a face-centred cubic crystal with these rows."""

    def read(*rows):
        heading = (cases / "shared-site.cif").read_text().partition("Cu1")[0]
        if len(rows[0].split()) == 5:
            heading = heading.replace("_atom_site_occupancy\n", "")
        (tmp_path / "crystal.cif").write_text(heading + "\n".join(rows))
        return read_structures(tmp_path / "crystal.cif")[0]

    return read


@pytest.mark.parametrize(
    ("rows", "sites"),
    [
        (("Cu1 Cu 0 0 0 0.75", "Au1 Au .5 .5 0 0.25"), "Cu1/Au1 has Cu 0.75 and Au 0.25"),
        (("Cu1 Cu 0 0 0", "Au1 Au .5 .5 0"), "Cu 1 and Au 1"),
        (
            ("Ge1 Ge 0 0 0 0.515(5)", "P1 P 0 0 0 0.485", "Li1 Li .25 .25 .25 0.691(5)"),
            "Ge 0.515 and P 0.485; site Li1 has Li 0.691",
        ),
    ],
)
def test_a_cif_is_refused_with_its_sites(cif, rows, sites):
    with pytest.raises(InputError, match=f"{sites}.*Order it"):
        cif(*rows)


@pytest.mark.parametrize(
    "rows",
    [
        ("Fe1 Fe 0 0 0 0.9998", "O1 O .5 .5 .5 ?"),
        ("Fe1 Fe2+ 0 0 0 0.333", "Fe2 Fe3+ 0 0 0 0.666", "O1 O .5 .5 .5 1"),
        ("Mg1 Mg 0 0 0 0", "Fe1 Fe 0 0 0 1", "O1 O .5 .5 .5 1."),
    ],
)
def test_sites_that_one_element_fills_are_read(cif, rows):
    assert cif(*rows).get_chemical_formula() == "Fe4O4"


def test_info_refuses_it(cases, capsys):
    assert main(["info", str(cases / "shared-site.cif")])
    assert "Cu 0.75 and Au 0.25" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["shared-site.cif", "part-filled-site.cif"])
def test_atoms_that_ase_has_read_are_refused_until_the_key_is_gone(cases, tmp_path, name):
    atoms = ase.io.read(cases / name)
    ase.io.write(tmp_path / "copy.extxyz", atoms)
    calculator = UncertainCalculator(CalculatorPotential(EMT()))
    for use in (
        lambda: check_structure(atoms),
        lambda: read_dataset(atoms, require_labels=False),
        lambda: read_structures(tmp_path / "copy.extxyz"),
        lambda: calculator.get_potential_energy(atoms),
    ):
        with pytest.raises(InputError, match=r"disordered.*info\['occupancy'\]"):
            use()
    del atoms.info["occupancy"]
    assert calculator.get_potential_energy(atoms) == pytest.approx(
        EMT().get_potential_energy(atoms)
    )


def test_other_formats_with_occupancies(tmp_path):
    atoms = bulk("Cu", cubic=True)
    for name, shares in (("unused.pdb", [0.0] * 4), ("half.pdb", [1, 1, 1, 0.5])):
        atoms.arrays["occupancy"] = np.array(shares)
        ase.io.write(tmp_path / name, atoms)
    ase.io.write(tmp_path / "full.res", bulk("Cu"))
    (tmp_path / "half.res").write_text(
        "CELL 1 3 3 3 90 90 90\nSFAC Cu\nCu 1 0.0 0.0 0.0 10.5\nEND\n"
    )
    (tmp_path / "half.cell").write_text("%BLOCK POSITIONS_FRAC\nCu 0 0 0 MIXTURE:( 1 0.5 )\n")
    assert len(read_structures([tmp_path / "unused.pdb", tmp_path / "full.res"])) == 2
    for name in ("half.pdb", "half.res", "half.cell"):
        with pytest.raises(InputError, match=r"has Cu 0\.5"):
            read_structures(tmp_path / name)
