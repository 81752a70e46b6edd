"""Registers `UncertainCalculator` with ASE. This module is the ``ase.plugins`` entry point.

Importing it also lets ASE find the calculator by name. ASE's plugin class is private and may move.
If it cannot be used, the only loss is the entry in ``ase info --plugins``.
"""

from ase.calculators.calculator import external_calculators, register_calculator_class

from ase_uq.calculator import UncertainCalculator

CALCULATOR_NAME = "ase_uq"
"""The name under which ASE lists and finds the calculator."""

try:
    from ase._4.plugins.plugin import CalculatorPlugin

    __ase_plugins__ = {
        CalculatorPlugin(
            CALCULATOR_NAME,
            citation="Hu, Musielewicz, Ulissi and Medford, arXiv:2208.08337",
            implementation="ase_uq.calculator.UncertainCalculator",
        )
    }
except (ImportError, TypeError):
    __ase_plugins__ = set()

if CALCULATOR_NAME not in external_calculators:
    register_calculator_class(CALCULATOR_NAME, UncertainCalculator)
