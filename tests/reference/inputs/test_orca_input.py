"""An ORCA input as the oracle. A stand-in with EMT runs what is written."""

import sys

import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from helpers import labelled

from ase_uq import ActiveLearner, InputError
from ase_uq.reference.inputs.codes import read_input
from ase_uq.reference.inputs.oracle import JobFailed, input_oracle

WATER = "* xyz 0 1\nO 0 0 0\nH 0 0 0.96\nH 0.93 0 -0.24\n*\n"
RELAXATION = """# Hydroxide, 100% converged! Restarted.
! b3lyp D3BJ def2-TZVP # was PBE # tightopt Freq
!MORead UseSym Bohrs SomeNewKeyword CPCM(water) MiniPrint
%moinp "old #1.gbw"
%base "old"
%pal nprocs 4 end %maxcore 2000
%GEOM
  Constraints
    {B 0 1 C}
  end
end
%scf
  MaxIter 300  # slow
  Guess MORead
end
%basis
  NewGTO O "6-31+G*" end
end
*xyz -1 1
  O(1) 0 0 0
  H(2) 0 0 1.8 M = 2.014 *
"""
STAND_IN = """
import sys
from ase import Atoms, units
from ase.calculators.emt import EMT

settings, body, _ = open(sys.argv[1]).read().split("*")
assert "EnGrad" in settings.split()
(_, charge, multiplicity), *rows = map(str.split, body.splitlines())
atoms = Atoms([row[0] for row in rows], [list(map(float, row[1:])) for row in rows])
atoms.calc = EMT()
print("   * O   R   C   A *\\n|  1> " + settings.splitlines()[0])
print("CARTESIAN COORDINATES (ANGSTROEM)\\n---------")
for atom in atoms:
    print("  %s %12.6f %12.6f %12.6f" % (atom.symbol, *atom.position))
print(f"\\n Total Charge  Charge  ....  {charge}\\n Multiplicity  Mult  ....  {multiplicity}")
print(f"FINAL SINGLE POINT ENERGY  {atoms.get_potential_energy() / units.Hartree:.12f}")
print("CARTESIAN GRADIENT\\n------\\n")
for atom, row in zip(atoms, -atoms.get_forces() * units.Bohr / units.Hartree):
    print("  %d  %s : %14.9f %14.9f %14.9f" % (atom.index + 1, atom.symbol, *row))
print("\\n ****ORCA TERMINATED NORMALLY****")
"""


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "my input.inp"
        path.write_text(text, newline="\r\n")
        return path

    return save


def job(path, atoms):
    return read_input(path).files(atoms, (1, 1, 1))


def test_a_relaxation_becomes_a_gradient_with_the_same_settings(saved):
    atoms = molecule("CH3O")
    del atoms.arrays["initial_magmoms"]
    settings, body = job(saved(RELAXATION), atoms)["job.inp"].split("* xyz ")
    assert settings.splitlines() == [
        "! b3lyp D3BJ def2-TZVP SomeNewKeyword CPCM(water) TightSCF EnGrad NoAutoStart",
        "%pal nprocs 4 end",
        "%maxcore 2000",
        *("%scf", "  MaxIter 300", "end"),
        *("%basis", '  NewGTO O "6-31+G*" end', "end"),
    ]
    state, *rows, end = body.splitlines()
    assert (state, end) == ("-1 1", "*")
    assert [row.split()[0] for row in rows] == list(atoms.symbols)
    np.testing.assert_allclose(np.loadtxt(rows, usecols=(1, 2, 3)), atoms.positions, atol=1e-9)


@pytest.mark.parametrize(
    "coordinates",
    [
        "* xyzfile 1 2 start.xyz\n",
        "* int 1 2\nO 0 0 0 0 0 0\nH 1 0 0 1.0 0 0\nH 1 2 0 1.0 104 0\n*\n",
        "%paras R = 1.0, 1.2, 5 end\n* gzmt 1 2\nO\nH 1 {R}\nH 1 1.0 2 104\n*\n",
        "%coords\n CTyp xyz\n Charge 1\n Mult 2\n Units Bohrs\n coords\n Li 0 0 0\n end\nend\n",
    ],
)
def test_other_forms_of_coordinates_give_their_charge_and_spin(saved, coordinates):
    text = job(saved(f"! PBE\n{coordinates}"), molecule("H2O"))["job.inp"]
    assert text.startswith("! PBE EnGrad NoAutoStart\n* xyz 1 2\nO ")


def test_the_structures_own_state_comes_first(saved):
    path = saved(f"! PBE\n{WATER}")
    assert "* xyz 0 3\n" in job(path, molecule("O2"))["job.inp"]
    anion = molecule("H2O")
    anion.info["charge"] = -1
    assert "* xyz -1 2\n" in job(path, anion)["job.inp"]
    stretched = molecule("H2")
    stretched.set_initial_magnetic_moments([1, -1])
    with pytest.raises(InputError, match="opposed initial moments"):
        job(path, stretched)
    with pytest.raises(InputError, match="only molecules"):
        job(path, bulk("Cu"))


def test_a_basis_file_goes_with_the_job(saved, tmp_path):
    (tmp_path / "sets").mkdir()
    (tmp_path / "sets/mine.bas").write_text("$DATA")
    files = job(saved(f'! HF\n%basis GTOName "sets/mine.bas" end\n{WATER}'), molecule("H2O"))
    assert 'GTOName "mine.bas"' in files["job.inp"]
    assert files["mine.bas"] == tmp_path / "sets/mine.bas"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"! PBE Opt\n{WATER}$new_job\n! MP2\n* xyzfile 0 1\n", "several calculations"),
        (f"! PBE0\n%TDDFT nroots 3 end\n{WATER}", "excited states"),
        (f"! DLPNO-CCSD(T) cc-pVTZ\n{WATER}", "no analytic gradient"),
        (f"! PBE\n%scf efield 0, 0, 0.01 end\n{WATER}", "applies a field"),
        (f"! PBE\n%scf BrokenSym 1,1 end\n{WATER}", "BrokenSym"),
        (f'! PBE\n%pointcharges "q.pc"\n{WATER}', "adds charges"),
        (f"! def2-SVP\n%casscf nel 2 norb 2 end\n{WATER}", "%casscf"),
        (f"! QM/XTB PBE\n{WATER}", "layers"),
        (f"! PBE noiter\n{WATER}", "not self-consistent"),
        ("! PBE\n" + WATER.replace("O 0", "O: 0"), "ghost atom"),
        ("! PBE\n" + WATER.replace("O 0 0 0", 'O 0 0 0 newgto "6-31G*" end'), "one atom"),
    ],
)
def test_refusals_name_the_cause(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        read_input(saved(text))


def test_orca_starts_with_its_full_path(saved, tmp_path, monkeypatch):
    program = tmp_path / "orca"
    program.touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    dft_input = read_input(saved(f"! PBE\n{WATER}"))
    assert dft_input.full_command(["orca"]) == [str(program.resolve()), "job.inp"]
    with pytest.raises(InputError, match="%pal"):
        dft_input.full_command(["mpirun", "-np", "4", "orca"])


def test_a_failure_quotes_orca(saved, tmp_path):
    message = "!!!!!!\n INPUT ERROR\n UNRECOGNIZED OR DUPLICATED KEYWORD(S)\n PBF\n!!!!!!"
    command = [sys.executable, "-c", f"print({message!r})"]
    calculator = input_oracle(saved(f"! PBF\n{WATER}"), command=command)()
    calculator.directory = tmp_path / "job"
    with pytest.raises(JobFailed, match=r"INPUT ERROR UNRECOGNIZED .* PBF$"):
        calculator.get_potential_energy(molecule("H2O"))


@pytest.mark.slow
def test_a_search_with_a_stand_in(saved, tmp_path):
    script = tmp_path / "stand_in.py"
    script.write_text(STAND_IN)
    oracle = input_oracle(saved(f"! PBE def2-SVP Opt\n{WATER}"), command=[sys.executable, script])
    atoms = molecule("H2O")[[1, 0, 2]]
    atoms.rattle(0.05)
    run = ActiveLearner(oracle=oracle, directory=tmp_path / "run")
    run.relax(atoms, fmax=100)
    label = run.labelled[0]
    expected = labelled(atoms, EMT())
    assert label.get_potential_energy() == pytest.approx(expected.get_potential_energy())
    np.testing.assert_allclose(label.get_forces(), expected.get_forces(), atol=1e-4)
