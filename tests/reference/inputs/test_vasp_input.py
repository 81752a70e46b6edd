"""A VASP folder as the oracle. pymatgen reads what is written, and a stand-in with EMT runs it."""

import json
import runpy
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from helpers import labelled
from pymatgen.io.vasp.inputs import Incar, Kpoints, Poscar

from ase_uq import InputError
from ase_uq.cli import main
from ase_uq.reference.inputs.codes import read_input
from ase_uq.reference.inputs.oracle import JobFailed, input_oracle

VALENCES = {"Ni": 10, "O": 6, "H": 1, "Cu": 11, "Ag": 11, "Au": 11, "Pd": 10, "Pt": 10, "Al": 3}
CUTOFFS = {"O": 400.0}
POSCAR = """NiO, in units of the lattice constant
4.17
1.0 0.5 0.5
0.5 1.0 0.5
0.5 0.5 1.0
Ni O
2 2  ! counts
Selective dynamics
cartesian
0.0 0.0 0.0 F F F
1.0 1.0 1.0 T T T
0.5 0.5 0.5 T T T
1.5 1.5 1.5 T T T
"""
MESH = "mesh\n0\nMonkhorst\n4 4 4 ! even\n0 0 0\n"
RELAXATION = """SYSTEM = NiO (type II), U = 6.2
Electronic part
  prec = Accurate ; ediff = 1E-6   # tight; ENCUT = 1
  ISMEAR =  0\t(gaussian smearing, metals: 1)
  SIGMA = 0.05 broadening in eV
  ISTART = 1 ; ICHARG = 1
! NELECT = 3
  ISPIN = 2
  MAGMOM = 2 -2 \\
           2*0.0
  LDAU = .TRUE.; LDAUL = 2 -1; LDAUU = 6.2 0; LDAUJ = 2*0
  RWIGS = 1.29 0.82
  NBANDS = 24
  NGX = 30; NGY = 30; NGZ = 30
  SOME_NEW_TAG = 7
Ionic part
  IBRION = 2; NSW = 99; ISIF = 3; EDIFFG = -0.01; PSTRESS = 50; SYMPREC = 1e-2
  ML_LMLFF = .TRUE.; ML_MODE = train
"""
STAND_IN = """
import re
from pathlib import Path
from ase import units
from ase.calculators.emt import EMT
from ase.io.vasp import read_vasp

atoms = read_vasp("POSCAR")
assert atoms.cell.handedness == 1
names = re.findall(r"TITEL *= *\\S+ (\\w+)", Path("POTCAR").read_text())
counts = map(int, Path("POSCAR").read_text().splitlines()[6].split())
atoms.symbols = [name for name, count in zip(names, counts, strict=True) for _ in range(count)]
atoms.calc = EMT()

def rows(name, values):
    lines = "".join("<v> %.8f %.8f %.8f </v>\\n" % tuple(row) for row in values)
    return f'<varray name="{name}">\\n{lines}</varray>\\n'

structure = f"<crystal>{rows('basis', atoms.cell)}</crystal>"
structure += rows("positions", atoms.get_scaled_positions()) + "</structure>"
value = atoms.get_potential_energy()
energy = f'<energy><i name="e_fr_energy">{value}</i><i name="e_0_energy">{value}</i></energy>'
listed = "".join(f"<rc><c>{s}</c><c>{names.index(s) + 1}</c></rc>\\n" for s in atoms.symbols)
Path("vasprun.xml").write_text(f'''<?xml version="1.0" encoding="ISO-8859-1"?>
<modeling>
<kpoints>{rows("kpointlist", [(0, 0, 0)])}<varray name="weights"><v>1</v></varray></kpoints>
<atominfo><array name="atoms"><set>
{listed}</set></array></atominfo>
<structure name="initialpos">{structure}
<calculation>
<scstep>{energy}</scstep>
<structure>{structure}
{rows("forces", atoms.get_forces())}
{rows("stress", atoms.get_stress(voigt=False) * -10 / units.GPa)}
{energy}
</calculation>
</modeling>
''')
"""


def potcar(*elements):
    """Headings in the form of a POTCAR, with made-up numbers."""
    return "".join(
        f"  PAW_PBE {name} 01Jan2000\n   TITEL  = PAW_PBE {name} 01Jan2000\n"
        f"   POMASS =   1.000; ZVAL   =   {VALENCES[name]:.3f}    mass and valenz\n"
        f"   ENMAX  =  {CUTOFFS.get(name, 270.0)}; ENMIN  =  200.000 eV\n"
        "   EAUG   =  605.000\n End of Dataset\n"
        for name in elements
    )


@pytest.fixture
def folder(tmp_path):
    """Makes an input for NiO, with Windows' line ends. A file that is given as None is left out."""

    def make(incar="", **others):
        files = {"INCAR": incar, "POSCAR": POSCAR, "POTCAR": potcar("Ni", "O"), "KPOINTS": MESH}
        path = tmp_path / "my input; $x"
        path.mkdir(exist_ok=True)
        for name, text in (files | others).items():
            if text is not None:
                (path / name).write_text(text, newline="\r\n")
        return path

    return make


@pytest.fixture
def metals(folder, tmp_path):
    """An input for the metals that EMT knows, and the stand-in for VASP."""
    script = tmp_path / "stand_in.py"
    script.write_text(STAND_IN)
    potentials = potcar("Pt", "Au", "Ni", "Cu", "Pd", "Ag", "Al")
    return folder("KSPACING = 0.4", POTCAR=potentials, POSCAR=None, KPOINTS=None), script


def job(path, atoms=None):
    dft_input = read_input(path)
    atoms = dft_input.atoms if atoms is None else atoms
    return dft_input.files(atoms, dft_input.meshed(atoms).mesh)


def incar_of(path, atoms=None):
    return Incar.from_str(job(path, atoms)["INCAR"])


def boxed(name, **info):
    atoms = Atoms(molecule(name).symbols, molecule(name).positions, pbc=True, info=info)
    atoms.center(vacuum=5)
    return atoms


def test_a_relaxation_becomes_a_single_point_with_the_same_settings(folder):
    assert incar_of(folder(RELAXATION) / "INCAR").as_dict().items() >= {
        "PREC": "Accurate", "EDIFF": 1e-6, "ISMEAR": 0, "SIGMA": 0.05, "SOME_NEW_TAG": 7,
        "ENCUT": 400, "NSW": 0, "IBRION": -1, "ISIF": 2, "ISTART": 0, "ICHARG": 2,
        "MAGMOM": [2, -2, 0, 0], "LDAUU": [6.2, 0], "NBANDS": 24, "NGX": 30,
    }.items()  # fmt: skip
    gone = {"EDIFFG", "PSTRESS", "SYMPREC", "ML_LMLFF", "ML_MODE", "NELECT", "NUPDOWN"}
    assert not gone & incar_of(folder(RELAXATION)).keys()
    kpoints = Kpoints.from_str(job(folder(RELAXATION))["KPOINTS"])
    assert (kpoints.style.name, tuple(kpoints.kpts[0])) == ("Monkhorst", (4, 4, 4))


def test_a_shuffled_supercell_is_sorted_with_its_moments(folder):
    path = folder(RELAXATION)
    atoms = (read_input(path).atoms * (2, 1, 1))[[2, 1, 7, 4, 0, 3, 5, 6]]
    atoms.set_constraint(FixAtoms([0]))
    atoms.info["charge"] = -1
    files = job(path, atoms)
    poscar = Poscar.from_str(files["POSCAR"])
    incar = Incar.from_str(files["INCAR"])
    assert (poscar.site_symbols, poscar.natoms) == (["Ni", "O"], [4, 4])
    assert poscar.selective_dynamics is None
    for position, moment in zip(poscar.structure.cart_coords, incar["MAGMOM"], strict=True):
        assert atoms[np.linalg.norm(atoms.positions - position, axis=1).argmin()].magmom == moment
    assert [incar[name] for name in ("NELECT", "NBANDS", "NGX", "NGY")] == [65, 49, 60, 30]
    assert tuple(Kpoints.from_str(files["KPOINTS"]).kpts[0]) == (2, 4, 4)


def test_a_job_with_fewer_elements_keeps_the_cutoff(folder):
    nickel = bulk("Ni")
    files = job(folder(RELAXATION), nickel)
    incar = Incar.from_str(files["INCAR"])
    assert files["POTCAR"] == potcar("Ni")
    assert (incar["ENCUT"], incar["LDAUU"], incar["LDAUL"]) == (400, [6.2], [2])
    high = incar_of(folder("PREC = high"), nickel)
    assert (high["ENCUT"], high["ENAUG"]) == (520, 605)
    assert incar_of(folder("PREC = Low"))["ENCUT"] == 200
    with pytest.raises(InputError, match="no pseudopotential in its POTCAR for Cu"):
        job(folder(), bulk("Cu"))


def test_moments_follow_the_elements_unless_that_is_unclear(folder):
    oxide = bulk("ONi", "rocksalt", a=4.17)
    assert incar_of(folder("ISPIN=2\nMAGMOM=2*5 2*0.6"), oxide)["MAGMOM"] == [5, 0.6]
    noncollinear = job(folder("LSORBIT=T\nMAGMOM=0 2 0 0 2 0 6*0"), oxide)
    assert "MAGMOM = 0 2 4*0\n" in noncollinear["INCAR"]
    with pytest.raises(InputError, match="gives the Ni atoms different moments"):
        job(folder(RELAXATION), oxide)
    with pytest.raises(InputError, match="fixes the total moment"):
        job(folder("ISPIN=2\nNUPDOWN=4"), oxide)


def test_charge_and_spin(folder):
    path = folder("NELECT = 31")
    assert read_input(path).charge == 1
    triplet = incar_of(path, boxed("O2", charge=0, multiplicity=3))
    assert (triplet["ISPIN"], triplet["NUPDOWN"], "NELECT" in triplet) == (2, 2, False)
    cation = incar_of(path, boxed("O2"))
    assert (cation["NELECT"], cation["NUPDOWN"]) == (11, 1)


def test_an_element_may_be_two_species_only_if_they_are_alike(folder):
    files = {"POSCAR": POSCAR.replace("Ni O\n2 2", "1 1 2"), "POTCAR": potcar("Ni", "Ni", "O")}
    assert incar_of(folder("LDAUU = 6 6 0", **files))["LDAUU"] == [6, 0]
    with pytest.raises(InputError, match="Ni is several species that differ"):
        read_input(folder("LDAUU = 6 4 0", **files))


@pytest.mark.parametrize(
    ("incar", "kpoints", "style", "mesh"),
    [
        ("KSPACING = 0.3", None, "Gamma", (6, 6, 6)),
        ("KSPACING = 0.3; KGAMMA = F", None, "Monkhorst", (6, 6, 6)),
        ("KSPACING = 0.1", "k\n0\nauto\n20\n", "Gamma", (5, 5, 5)),
        ("", "k\n0\nm\n3 3 3\n", "Gamma", (3, 3, 3)),
        ("", "k\n1\nReciprocal\n0 0 0 1\n", "Gamma", (1, 1, 1)),
    ],
)
def test_k_points(folder, incar, kpoints, style, mesh):
    # The reciprocal vectors have a length of 2π × 0.2651 per Å.
    poscar = "Ni\n1\n3.772 0 0\n0 3.772 0\n0 0 3.772\nNi\n1\nDirect\n0 0 0\n"
    files = job(folder(incar, KPOINTS=kpoints, POSCAR=poscar))
    written = Kpoints.from_str(files["KPOINTS"])
    assert (written.style.name, tuple(written.kpts[0])) == (style, mesh)
    assert "KSPACING" not in files["INCAR"]


def test_a_hybrids_reduction_divides_the_mesh(folder):
    dft_input = read_input(folder("LHFCALC = T; NKRED = 2"))
    incar = Incar.from_str(dft_input.files(dft_input.atoms, (4, 3, 1))["INCAR"])
    assert [incar.get(f"NKRED{axis}") for axis in ("", *"XYZ")] == [None, 2, 1, 1]


def test_the_dipole_correction_follows_the_vacuum(folder, tmp_path):
    slab = fcc111("Ni", (1, 1, 3), vacuum=8, periodic=True)
    ase.io.write(tmp_path / "POSCAR", slab)
    incar = "LDIPOL = T; IDIPOL = 3; DIPOL = 0.5 0.5 0.5"
    path = folder(incar, POSCAR=(tmp_path / "POSCAR").read_text())
    slab.translate(0.4 * slab.cell[2])
    assert incar_of(path, slab)["DIPOL"][2] == pytest.approx(0.9)
    assert "IDIPOL" not in incar_of(path, bulk("Ni"))
    slab.cell = slab.cell[[2, 0, 1]]
    with pytest.raises(InputError, match="lies in other directions"):
        job(path, slab)


@pytest.mark.parametrize(
    ("incar", "files", "cause"),
    [
        ("ismear = -5 (tetrahedra)", {}, "tetrahedron"),
        ("ICHARG = 11", {}, "not self-consistent"),
        ("ALGO = EVGW0", {}, "beyond DFT"),
        ("ML_LMLFF = T; ML_MODE = run", {}, "force field"),
        ("EFIELD = 0.1; IDIPOL = 3", {}, "EFIELD applies a field"),
        ("I_CONSTRAINED_M = 1", {}, "constraint"),
        ("PLUGINS/FORCE_AND_STRESS = T", {}, "PLUGINS"),
        ("ENCUT = 400\nENCUT = 500", {}, "given twice"),
        ("ISMEAR = 0 SIGMA = 0.1", {}, "second '='"),
        ("ISPIN = 2; MAGMOM = 3*1", {}, "MAGMOM has 3 values"),
        ("LDAUU = 4", {}, "LDAUU needs a value for each"),
        ("NBANDS = many", {}, "no number"),
        ("", {"KPOINTS": "path\n20\nLine-mode\nrec\n0 0 0\n0.5 0 0\n"}, "lists points, lines"),
        ("", {"KPOINTS": None}, "neither a KPOINTS file nor KSPACING"),
        ("", {"KPOINTS": "k\n0\n"}, "cannot"),
        ("", {"POSCAR": None}, "no POSCAR"),
        ("", {"POSCAR": POSCAR[:-30]}, "cannot"),
        ("", {"POTCAR": None}, "no POTCAR"),
        ("", {"POTCAR": potcar("O", "Ni")}, "but its POTCAR has O Ni"),
    ],
)
def test_refusals_name_the_cause(folder, incar, files, cause):
    with pytest.raises(InputError, match=cause):
        read_input(folder(incar, **files))


def test_the_command_and_the_finished_output(folder, monkeypatch):
    monkeypatch.delenv("ASE_VASP_COMMAND", raising=False)
    monkeypatch.setenv("VASP_COMMAND", "mpirun -np 4 vasp_std > log")
    assert input_oracle(folder()).command == ("mpirun", "-np", "4", "vasp_std")
    assert read_input(folder()).finished_output() is None
    assert read_input(folder(OUTCAR="")).finished_output().name == "OUTCAR"


def test_a_failure_quotes_vasp(folder, tmp_path):
    box = (
        "|     EEEEEEE  R     R  R     R  OOOOOOO  R     R     ###     ###     ###     |\n|  |\n"
        "|     The number of bands is not |\n|     sufficient.  |\n"
        "|       ---->  I REFUSE TO CONTINUE WITH THIS SICK JOB ... BYE!!! <----       |\n"
    )
    calculator = input_oracle(folder(), command=[sys.executable, "-c", f"print({box!r})"])()
    calculator.directory = tmp_path / "job"
    with pytest.raises(JobFailed, match=r"job: The number of bands is not sufficient\.$"):
        calculator.get_potential_energy(bulk("Ni"))


def assert_labelled_by_emt(frames):
    for atoms in frames:
        expected = labelled(atoms, EMT())
        assert atoms.get_potential_energy() == pytest.approx(expected.get_potential_energy())
        np.testing.assert_allclose(atoms.get_forces(), expected.get_forces(), atol=1e-5)
        np.testing.assert_allclose(atoms.get_stress(), expected.get_stress(), atol=1e-6)


@pytest.mark.slow
def test_learning_with_a_stand_in(metals, learner, gold_pool, monkeypatch):
    path, script = metals
    monkeypatch.chdir(path)
    finished = bulk("PtAu", "cesiumchloride", a=3.2)
    finished.rattle(0.05)
    finished.write("POSCAR")
    Path("POTCAR").write_text(potcar("Pt", "Au"))
    runpy.run_path(str(script))
    Path("POTCAR").write_text(potcar("Pt", "Au", "Ni", "Cu", "Pd", "Ag", "Al"))
    pool = [atoms.copy() for atoms in gold_pool[:4:2]]
    pool[0].cell = pool[0].cell[[1, 0, 2]]  # left-handed
    run = learner(oracle=input_oracle(path, command=[sys.executable, script]))
    assert run.learn_from_pool(pool, rounds=1, batch_size=2).labels == 2
    assert_labelled_by_emt(run.labelled)
    assert list(run.directory.rglob("input-check/**/vasprun.xml"))


@pytest.mark.slow
def test_proposed_folders_come_back(metals, learner, gold_pool, tmp_path, monkeypatch, capsys):
    path, script = metals
    monkeypatch.chdir(tmp_path)
    ase.io.write("pool.extxyz", [atoms.copy() for atoms in gold_pool[:8]])
    learner().propose("pool.extxyz", 3, format=str(path))
    propose = ["learn", "run", "--pool", "pool.extxyz", "--propose", "3", "--oracle", str(path)]
    assert main([*propose, "--json"]) == 0
    jobs = [Path(name).absolute() for name in json.loads(capsys.readouterr().out)["files"]]
    for place in jobs:
        assert {file.name for file in place.iterdir()} == {"INCAR", "POSCAR", "POTCAR", "KPOINTS"}
        monkeypatch.chdir(place)
        runpy.run_path(str(script))
    monkeypatch.chdir(tmp_path)
    assert main(["learn", "run", "--add-labels", *map(str, jobs)]) == 0
    assert len(learner().labelled) == 3
    assert_labelled_by_emt(learner().labelled)
