"""How long a new process takes to give its first result, once the compiled kernels are cached."""

import subprocess
import sys
from functools import partial

from timed import model_file, seconds

FIRST_CALL = """
from ase import Atoms
from ase_uq import UncertainCalculator
atoms = Atoms("Cu2", [[0, 0, 0], [0, 0, 2.5]], calculator=UncertainCalculator.load({path!r}))
atoms.calc.get_property({name!r})
"""
"""A script that loads the model at ``path``, and computes the property ``name`` once."""


def main() -> None:
    """Print the seconds to the help text, to the first forces, and to the first force bars."""
    first_call = partial(FIRST_CALL.format, path=str(model_file("copper")))
    for what, arguments in (
        ("ase-uq --help (target 0.5)", ["-m", "ase_uq", "--help"]),
        ("import, load and first forces (target 2)", ["-c", first_call(name="forces")]),
        ("the same with force bars", ["-c", first_call(name="force_uncertainty")]),
    ):
        run = partial(subprocess.check_output, [sys.executable, *arguments])
        print(f"{what}: {seconds(run, repeats=4):.2f} s")
