"""The names of what a calculator gives, as they stand in results and in files."""

ASE_RESULTS = ("energy", "free_energy", "energies", "forces", "stress")
BARS = ("uncertainty", "force_uncertainty", "latent_distance", "out_of_distribution", "novelty")
DEVIATIONS = ("energy_deviation", "force_deviation", "confidence")
"""A potential's own, without calibration."""
PER_ATOM = ("force_uncertainty", "novelty", "force_deviation", "confidence")
STRESS_BAR = "stress_uncertainty"
"""Only a model that was calibrated with stress labels has it."""
CAUSE = "uncertainty_cause"
"""Why the energy bar is infinite, in words."""
OWN_PROPERTIES = (*BARS, STRESS_BAR, CAUSE, *DEVIATIONS)
"""Those that ASE does not know."""
