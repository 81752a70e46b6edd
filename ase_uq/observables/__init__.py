"""Error bars on what is derived from energies: differences, any function, and thermal averages.

The package also defines the standard properties of a crystal, as functions of a calculator.
"""
