"""The ``ase.plugins`` entry point. Importing it also lets ASE find the calculator by name.

ASE's plugin class is private and may move. Without it, only ``ase info --plugins`` is lost.
"""

from ase.calculators.calculator import external_calculators, register_calculator_class

from ase_uq.calculator import UncertainCalculator

NAME = "ase_uq"

try:
    from ase._4.plugins.plugin import CalculatorPlugin

    __ase_plugins__ = {
        CalculatorPlugin(
            NAME,
            citation="Hu, Musielewicz, Ulissi and Medford, arXiv:2208.08337",
            implementation="ase_uq.calculator.UncertainCalculator",
        )
    }
except (ImportError, TypeError):
    __ase_plugins__ = set()

if NAME not in external_calculators:
    register_calculator_class(NAME, UncertainCalculator)
