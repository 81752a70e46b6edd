"""The ``ase.plugins`` entry point. Importing it also lets ASE find the calculator by name.

ASE's plugin class is still private, so this stays apart from the rest of the package.
"""

from ase._4.plugins.plugin import CalculatorPlugin
from ase.calculators.calculator import external_calculators, register_calculator_class

from ase_uq.calculator import UncertainCalculator

NAME = "ase_uq"

__ase_plugins__ = {
    CalculatorPlugin(
        NAME,
        citation="Hu, Musielewicz, Ulissi and Medford, arXiv:2208.08337",
        implementation="ase_uq.calculator.UncertainCalculator",
    )
}

if NAME not in external_calculators:
    register_calculator_class(NAME, UncertainCalculator)
