"""The molecular dynamics that the commands run."""

from ase_uq.dynamics.thermostat import DynamicsState, Thermostat, langevin

__all__ = ["DynamicsState", "Thermostat", "langevin"]
