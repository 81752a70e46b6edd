"""A Gaussian input as the oracle. pymatgen and ASE read what is written, and a stand-in runs it."""

import io
import sys

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.io.gaussian import read_gaussian_in
from helpers import labelled
from pymatgen.io.gaussian import GaussianInput

from ase_uq import ActiveLearner, InputError
from ase_uq.reference.inputs.codes import read_input
from ase_uq.reference.inputs.oracle import JobFailed, input_oracle

WATER = "\n\nwater\n\n0 1\nO 0 0 0\nH 0 0 0.96\nH 0.93 0 -0.24\n\n"
RELAXATION = """! Restarted
%OldChk=first.chk
%chk=second.chk
%NProcShared=4
%mem=2GB
#t opt = (ModRedundant, CalcFC) FREQ b3lyp/6-31+g(d,p) Units=Bohr  ! was PBE
 Guess(Read, Mix), geom=connectivity Symmetry=Loose SCF=(XQC,Restart) NewKeyword

Water cation, as a Z-matrix

1,2
O
H 1 r
H 1 r 2 a

r=1.8
a 104.5

1 2 1.0 3 1.0
2
3

B 1 2 F
A 2 1 3 S 5 2.0

"""
GENERAL_BASIS = """# PBE1PBE/GenECP SCRF=(PCM,Read) Opt output=wfn

Gold hydroxide

0 1
Au(Fragment=1) 0 0 0
O(Fragment=2) 0 0 2
H(Fragment=2) 0.9 0 2.3

-C o H 0
6-31G(d)
****
Au 0
LANL2DZ
****

Au 0
LANL2DZ

eps=4.0

old.wfn

"""
STAND_IN = """
import sys
from ase import units
from ase.calculators.emt import EMT
from ase.io.gaussian import read_gaussian_in

atoms = read_gaussian_in(sys.stdin, attach_calculator=True)
settings = atoms.calc.parameters
assert "force" in settings and "nosymm" in settings
atoms.calc = EMT()
rule = " " + "-" * 69
print(" Entering Gaussian System, Link 0=g16")
print(f" Charge = {settings['charge']:2} Multiplicity = {settings['mult']}")
print("   Input orientation:", rule, " Center Atomic Atomic Coordinates", rule, sep="\\n")
for atom in atoms:
    print(" %6d %10d 0 %12.6f %12.6f %12.6f" % (atom.index + 1, atom.number, *atom.position))
energy = atoms.get_potential_energy() / units.Hartree
print(f"{rule}\\n SCF Done:  E(RB3LYP) =  {energy:.10f}     A.U. after   9 cycles")
print(rule, " Center Atomic Forces (Hartrees/Bohr)", " Number Number X Y Z", rule, sep="\\n")
for atom, row in zip(atoms, atoms.get_forces() * units.Bohr / units.Hartree):
    print(" %6d %8d %15.9f%15.9f%15.9f" % (atom.index + 1, atom.number, *row))
print(f"{rule}\\n Cartesian Forces:  Max 0.1\\n Normal termination of Gaussian 16")
"""


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "my input.gjf"
        path.write_text(text, newline="\r\n")
        return path

    return save


def job(path, atoms):
    return read_input(path).files(atoms, (1, 1, 1))["job.com"]


def test_a_relaxation_becomes_a_gradient_with_the_same_settings(saved):
    atoms = molecule("CH3OH")
    text = job(saved(RELAXATION), atoms)
    written = GaussianInput.from_str(text)
    assert (written.functional, written.basis_set) == ("b3lyp", "6-31+g(d,p)")
    assert written.route_parameters.keys() == {"Guess", "SCF", "NewKeyword", "Force", "NoSymm"}
    assert "Guess=(Mix) SCF=(XQC)" in text
    assert written.link0_parameters == {"%NProcShared": "4", "%mem": "2GB"}
    assert (written.charge, written.spin_multiplicity) == (1, 2)
    np.testing.assert_allclose(written.molecule.cart_coords, atoms.positions, atol=1e-9)
    assert read_gaussian_in(io.StringIO(text)).get_chemical_symbols() == list(atoms.symbols)
    assert len(text.strip().split("\n\n")) == 3
    assert text.endswith("\n\n")


def test_a_general_basis_holds_only_the_jobs_elements(saved):
    path = saved(GENERAL_BASIS)
    route, _, _, *sections = job(path, Atoms("AuH", [(0, 0, 0), (0, 0, 1.5)])).strip().split("\n\n")
    assert route == "#P PBE1PBE/GenECP SCRF=(PCM,Read) Force NoSymm"
    assert sections == ["H 0\n6-31G(d)\n****\nAu 0\nLANL2DZ\n****", "Au 0\nLANL2DZ", "eps=4.0"]
    route, _, _, *sections = job(path, molecule("CO")).strip().split("\n\n")
    assert "PBE1PBE/Gen " in route
    assert sections == ["C O 0\n6-31G(d)\n****", "eps=4.0"]
    with pytest.raises(InputError, match="no basis set for N"):
        job(path, molecule("NH3"))


def test_an_included_basis_is_written_into_the_job(saved, tmp_path):
    (tmp_path / "my.gbs").write_text("! A set\n\n****\nH 0\nS 1 1.00\n 0.5D+00 1.0\n****\n")
    text = job(saved(f"# HF/gen{WATER}@my.gbs/N\n\n"), molecule("H2"))
    assert text.endswith("\n\nH 0\nS 1 1.00\n 0.5D+00 1.0\n****\n\n\n")


def test_the_structures_own_state_comes_first(saved):
    path = saved("# MP2/cc-pVDZ Geom=Check Guess=Read\n\nagain\n\n0 1\n\n")
    assert job(path, molecule("O2")).startswith(
        "#P MP2/cc-pVDZ Force NoSymm\n\nSingle point\n\n0 3\n"
    )
    with pytest.raises(InputError, match="only molecules"):
        job(path, bulk("Cu"))


@pytest.mark.parametrize(
    "route", ["CCSD/cc-pVTZ", "MP4(SDQ)/6-31G*", "CAM-B3LYP/def2TZVP IOp(3/76=0572004280)", "PM6"]
)
def test_methods_with_a_gradient_stay_as_they_are(saved, route):
    assert job(saved(f"#{route}{WATER}"), molecule("H2")).startswith(f"#P {route} Force NoSymm\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"# HF Opt{WATER}--Link1--\n# MP2 Geom=AllCheck\n\n", "several calculations"),
        ("%chk=a\n# HF Geom=AllCheck\n\n", "checkpoint"),
        (f"# HF ChkBasis{WATER}", "checkpoint"),
        (f"# MP2/6-31G//HF/3-21G{WATER}", "several calculations"),
        (f"# CBS-QB3{WATER}", "several calculations"),
        (f"# UHF Stable=Opt{WATER}", "several calculations"),
        (f"# B3LYP td (nstates=3){WATER}", "excited states"),
        (f"# CCSD(T)/cc-pVDZ{WATER}", "no analytic gradient"),
        (f"# MP4/cc-pVDZ{WATER}", "no analytic gradient"),
        (f"# HF Field=X+10{WATER}", "applies a field"),
        (f"# HF Counterpoise=2{WATER}", "Counterpoise"),
        (f"# ONIOM(B3LYP/6-31G(d):UFF){WATER}", "ONIOM"),
        (f"# CASSCF(2,2)/6-31G{WATER}", "orbitals"),
        (f"# UHF Guess=(Fragment=2){WATER}", "fragments"),
        (f"# HF/Gen{WATER}1 2 0\nSTO-3G\n****\n\n", "Name elements"),
        (f"# HF/Gen{WATER}", "a basis set"),
        (f"# HF/Gen{WATER}@absent.gbs\n\n", "does not exist"),
        (f"# HF SCRF=Read{WATER}SphereOnH=2\n\n", "one structure"),
        (f"# HF{WATER}some other data\n\n", "is not known"),
        ("# HF" + WATER.replace("O 0", "O-Bq 0"), "ghost atom"),
        ("# HF" + WATER.replace("O 0", "Tv 5"), "lattice vector"),
    ],
)
def test_refusals_name_the_cause(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        read_input(saved(text))


def test_a_failure_quotes_gaussian(saved, tmp_path):
    message = " Convergence failure -- run terminated.\n Error termination via Lnk1e"
    command = [sys.executable, "-c", f"print({message!r}); exit(1)"]
    calculator = input_oracle(saved(f"# HF{WATER}"), command=command)()
    calculator.directory = tmp_path / "job"
    with pytest.raises(JobFailed, match=r"job: Convergence failure -- run terminated\.$"):
        calculator.get_potential_energy(molecule("H2O"))


@pytest.mark.slow
def test_a_search_with_a_stand_in(saved, tmp_path):
    script = tmp_path / "stand_in.py"
    script.write_text(STAND_IN)
    oracle = input_oracle(saved(RELAXATION), command=[sys.executable, script])
    atoms = molecule("H2O")[[1, 0, 2]]
    atoms.rattle(0.05)
    run = ActiveLearner(oracle=oracle, directory=tmp_path / "run")
    run.relax(atoms, fmax=100)
    label = run.labelled[0]
    expected = labelled(atoms, EMT())
    assert (label.info["charge"], label.get_chemical_symbols()) == (1, ["H", "O", "H"])
    assert label.get_potential_energy() == pytest.approx(expected.get_potential_energy())
    np.testing.assert_allclose(label.get_forces(), expected.get_forces(), atol=1e-4)
