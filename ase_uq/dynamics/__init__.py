"""The thermostats and the barostat that the commands use for molecular dynamics in ASE."""

from ase_uq.dynamics.thermostat import DynamicsState, Thermostat, langevin

__all__ = ["DynamicsState", "Thermostat", "langevin"]
