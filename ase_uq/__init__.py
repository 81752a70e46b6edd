"""Conformal error bars on the energies and forces of machine-learned potentials, for ASE.

This module exports the public names, such as `UncertainCalculator`, `train` and `run_md`. Each is
imported on first use, so that the command line starts quickly. The imports under
``TYPE_CHECKING`` repeat the list for type checkers and editors.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ase_uq.calculator import UncertainCalculator as UncertainCalculator
    from ase_uq.data.reading import read_dataset as read_dataset
    from ase_uq.data.splitting import split as split
    from ase_uq.data.splitting import split_isolated_atoms as split_isolated_atoms
    from ase_uq.errors import AseUqError as AseUqError
    from ase_uq.errors import AseUqWarning as AseUqWarning
    from ase_uq.errors import InputError as InputError
    from ase_uq.errors import ModelFileError as ModelFileError
    from ase_uq.errors import NotCalibratedError as NotCalibratedError
    from ase_uq.evaluation.evaluation import evaluate as evaluate
    from ase_uq.gmp.descriptor import GMPDescriptor as GMPDescriptor
    from ase_uq.guard.guard import Guard as Guard
    from ase_uq.guard.limits import Outcome as Outcome
    from ase_uq.guard.limits import UncertaintyExceeded as UncertaintyExceeded
    from ase_uq.learning.auditing import audit as audit
    from ase_uq.learning.learner import ActiveLearner as ActiveLearner
    from ase_uq.learning.screening.screen import screen as screen
    from ase_uq.observables.averages import thermal_average as thermal_average
    from ase_uq.observables.differences import energy_difference as energy_difference
    from ase_uq.observables.propagation import propagate as propagate
    from ase_uq.observables.sampling import members as members
    from ase_uq.potentials.adapted.corrected import CorrectedPotential as CorrectedPotential
    from ase_uq.potentials.base import Potential as Potential
    from ase_uq.potentials.base import Prediction as Prediction
    from ase_uq.potentials.checks import check_potential as check_potential
    from ase_uq.potentials.combined.ensemble import EnsemblePotential as EnsemblePotential
    from ase_uq.potentials.gmp_snn.dropout import DropoutPotential as DropoutPotential
    from ase_uq.potentials.gmp_snn.ibuq import IBUQPotential as IBUQPotential
    from ase_uq.potentials.gmp_snn.potential import GMPPotential as GMPPotential
    from ase_uq.potentials.pretrained.calculator import CalculatorPotential as CalculatorPotential
    from ase_uq.potentials.pretrained.gemnet.potential import GemNetOCPotential as GemNetOCPotential
    from ase_uq.reference.inputs.oracle import input_oracle as input_oracle
    from ase_uq.uncertainty.estimate import Estimate as Estimate
    from ase_uq.uncertainty.scales import Scale as Scale
    from ase_uq.workflows.build import build_potential as build_potential
    from ase_uq.workflows.diffusion import diffusion as diffusion
    from ase_uq.workflows.free_energy import free_energy_profile as free_energy_profile
    from ase_uq.workflows.md import run_md as run_md
    from ase_uq.workflows.melting import melting_point as melting_point
    from ase_uq.workflows.phonons import phonons as phonons
    from ase_uq.workflows.properties import crystal_properties as crystal_properties
    from ase_uq.workflows.thermochemistry import thermochemistry as thermochemistry
    from ase_uq.workflows.train import train as train

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "calculator": ["UncertainCalculator"],
    "data.reading": ["read_dataset"],
    "data.splitting": ["split", "split_isolated_atoms"],
    "errors": ["AseUqError", "AseUqWarning", "InputError", "ModelFileError", "NotCalibratedError"],
    "evaluation.evaluation": ["evaluate"],
    "gmp.descriptor": ["GMPDescriptor"],
    "guard.guard": ["Guard"],
    "guard.limits": ["Outcome", "UncertaintyExceeded"],
    "learning.auditing": ["audit"],
    "learning.learner": ["ActiveLearner"],
    "learning.screening.screen": ["screen"],
    "observables.averages": ["thermal_average"],
    "observables.differences": ["energy_difference"],
    "uncertainty.estimate": ["Estimate"],
    "observables.propagation": ["propagate"],
    "observables.sampling": ["members"],
    "potentials.base": ["Potential", "Prediction"],
    "potentials.checks": ["check_potential"],
    "potentials.adapted.corrected": ["CorrectedPotential"],
    "potentials.combined.ensemble": ["EnsemblePotential"],
    "potentials.gmp_snn.dropout": ["DropoutPotential"],
    "potentials.pretrained.gemnet.potential": ["GemNetOCPotential"],
    "potentials.pretrained.calculator": ["CalculatorPotential"],
    "potentials.gmp_snn.potential": ["GMPPotential"],
    "potentials.gmp_snn.ibuq": ["IBUQPotential"],
    "reference.inputs.oracle": ["input_oracle"],
    "uncertainty.scales": ["Scale"],
    "workflows.build": ["build_potential"],
    "workflows.diffusion": ["diffusion"],
    "workflows.free_energy": ["free_energy_profile"],
    "workflows.md": ["run_md"],
    "workflows.melting": ["melting_point"],
    "workflows.phonons": ["phonons"],
    "workflows.thermochemistry": ["thermochemistry"],
    "workflows.properties": ["crystal_properties"],
    "workflows.train": ["train"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    """Import a public name, or a public submodule, when it is first asked for."""
    if name in ("datasets", "ibuq", "lammps"):
        return import_module(f"ase_uq.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'ase_uq' has no attribute {name!r}")
    return getattr(import_module(f"ase_uq.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    """List the public names too, although they may not have been imported yet."""
    return [*globals(), *__all__]
