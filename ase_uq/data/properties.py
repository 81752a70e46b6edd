"""The names of the properties that the calculator gives, as they appear in results and in files.

They are kept here so that the code that reads and writes frames need not import the calculator.
"""

ASE_RESULTS = ("energy", "free_energy", "energies", "forces", "stress")
"""The standard properties, which ASE knows by name."""
BARS = ("uncertainty", "force_uncertainty", "latent_distance", "out_of_distribution", "novelty")
"""The calibrated error bars ("bars") on the energy and the forces, and the measures of how far a
structure lies from the training data.
"""
DEVIATIONS = ("energy_deviation", "force_deviation", "confidence")
"""The estimates of uncertainty that a potential gives by itself, without calibration."""
PER_ATOM = ("force_uncertainty", "novelty", "force_deviation", "confidence")
"""The properties that have one value for each atom."""
STRESS_BAR = "stress_uncertainty"
"""The error bar on the stress. Only a model that was calibrated with stress labels has it."""
CAUSE = "uncertainty_cause"
"""The property that says in words why the error bar on the energy is infinite."""
ADDED_PROPERTIES = (*BARS, STRESS_BAR, CAUSE, *DEVIATIONS)
"""All properties that this package adds to those of ASE."""
