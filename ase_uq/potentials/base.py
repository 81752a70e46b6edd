"""The `Potential` interface, and the types of its results.

A potential gives the energy and forces of a structure, and a latent vector for each atom.
A latent describes the atom's surroundings, and is usually a network's last hidden layer.
`UncertainCalculator` builds its error bars on those. A backend is a subclass of `Potential`. In
array shapes, N counts the atoms of one structure, S the structures, A the atoms of all structures,
and D the components of a latent vector.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol, Self, final, runtime_checkable

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.potentials.pulay import PulayStress
from ase_uq.storage.files import PathLike
from ase_uq.structures.geometry import fixed_atoms
from ase_uq.structures.neighbors import Pairs

_default_descriptor = cache(GMPDescriptor)
State = tuple[dict[str, Any], dict[str, np.ndarray]]
"""What a model file holds of an object: its settings as JSON types, and named arrays."""
USER_BACKENDS: dict[str, type[Potential]] = {}
"""The subclasses of `Potential` from outside this package, by backend name."""
REACH = 4.0
"""Radius in Å of the neighbourhood that the error bars inspect around an atom. An atom's force
comes from the energies of the atoms around it, so their distance from the training data counts
too."""


class Deviations(NamedTuple):
    """Standard deviations that a potential estimates itself, such as an ensemble's spread."""

    energy: np.ndarray
    """(S,) in eV."""
    forces: np.ndarray
    """(A,) in eV/Å, for one component."""
    confidence: np.ndarray | None = None
    """(A,): each atom's confidence from 0 to 1, if the method has one."""


@dataclass(frozen=True)
class Prediction:
    """The results for one structure of N atoms. Whatever the potential does not give is None."""

    energy: float
    """The total energy in eV."""
    latents: np.ndarray | None
    """(N, D), unchanged by rotation and translation. If None, `Potential.latents` gives them."""
    forces: np.ndarray | None = None
    """(N, 3) in eV/Å."""
    energies: np.ndarray | None = None
    """(N,): the per-atom energies in eV."""
    stress: np.ndarray | None = None
    """Voigt (6,) in eV/Å³."""
    pairs: Pairs | None = None
    """The neighbour list, if it covers at least `REACH`. It saves the bars a neighbour search."""
    deviations: Deviations | None = None
    """The standard deviations, if they came for free. Otherwise `Potential.deviations` has them."""
    least_bar: float = 0.0
    """An energy error in eV that the potential expects. The default 90% bar is no narrower."""


class CrossValidationResiduals(NamedTuple):
    """Errors on S training structures, each from a fit that left its fold out."""

    keys: np.ndarray
    """(S,): the hash that identifies each structure, from `structure_keys`."""
    folds: np.ndarray
    """(S,): each structure's fold, or -1 if it was never left out."""
    energies: np.ndarray
    """(S,) in eV. Like the forces and stresses, it is prediction minus label, or NaN if unknown."""
    forces: np.ndarray
    """(A, 3) in eV/Å."""
    stresses: np.ndarray
    """Voigt (S, 6) in eV/Å³."""
    sizes: np.ndarray
    """(S,) atom counts."""

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the fields by name, for a model file."""
        return self._asdict()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> CrossValidationResiduals:
        """Rebuild the residuals from what `arrays` returned."""
        return cls(*(arrays[name] for name in cls._fields))


def disagreement(predictions: Sequence[Prediction]) -> Deviations:
    """Return the standard deviations among several predictions for one structure."""
    energies = [prediction.energy for prediction in predictions]
    forces = [np.asarray(prediction.forces) for prediction in predictions]
    force_deviations = np.sqrt(np.var(forces, axis=0, ddof=1).mean(axis=1))
    return Deviations(np.std(energies, ddof=1, keepdims=True), force_deviations)


@dataclass(frozen=True)
class Supplied:
    """What the caller of ``load`` provides for a potential that a file holds only in part."""

    folder: Path = Path()
    """The folder that holds the model file."""
    calculator: Any = None
    """One ASE calculator, or a list with one for each that the file cannot rebuild."""
    checkpoint: PathLike | None = None
    """The file with the weights of a pretrained model, if it has moved."""
    device: str | None = None
    """The torch device to load a pretrained model on."""
    taken: set[int] = field(default_factory=set, init=False)
    """The `id` of each calculator that has already been given to a member of an ensemble."""

    @property
    def calculators(self) -> list[Any]:
        """The supplied calculators as a list, which may be empty."""
        if isinstance(self.calculator, list | tuple):
            return list(self.calculator)
        return [] if self.calculator is None else [self.calculator]


@runtime_checkable
class Trainable(Protocol):
    """What `ActiveLearner` needs of a potential besides its predictions."""

    def fit(self, frames: Iterable[Atoms]) -> Any:
        """Train on labelled frames."""

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        """Train again after new labels have arrived; see `Potential.retrain`."""

    def fit_options(self) -> frozenset[str]:
        """Return the names of the options that `retrain` takes."""


@runtime_checkable
class LastLayer(Protocol):
    """A potential whose latents can be differentiated. Biased MD and posteriors need that."""

    def along_latents(self, atoms: Atoms, weights: np.ndarray) -> Prediction:
        """Treat the sum of ``weights`` (N, D) times latents as an energy, and differentiate it."""


def as_trainable(potential: Potential) -> Trainable:
    """Return the potential, or raise `InputError` if it cannot be trained."""
    if not isinstance(potential, Trainable):
        raise InputError(f"{type(potential).__name__} cannot be trained, so it cannot learn")
    return potential


def bypasses_predict(potential: Potential, method: str) -> bool:
    """Tell whether a subclass has overridden `predict` below the class that defines the method.

    A method that computes a batch without calling `predict` would then miss what the subclass
    does. It asks this first, and falls back on single calls.
    """
    for cls in type(potential).__mro__:
        if method in vars(cls):
            return False
        if "predict" in vars(cls):
            return True
    return False


class Potential(ABC):
    """The base class of all backends.

    A backend predicts through three methods. Only `predict` is required. `predict_all` may be a
    faster way for batches, and `extra_property` may give costly properties on demand.
    `predict_with_stress` and `complete_all` only combine those three for callers, and a backend
    does not write them.
    """

    properties: tuple[str, ...] = ("energy", "forces")
    """The fields of `Prediction` that it can fill, besides the latents."""
    geometry_only: bool = False
    """True if it reads only elements, positions and cell, and so sees neither charge nor spin."""
    conservative: bool = True
    """False if its forces are a direct output, and not the gradient of its energy."""
    free_atoms_only: bool = False
    """True if it was not trained on the forces of fixed atoms."""
    fingerprint: str = ""
    """A hash that changes whenever the weights do. A change makes a calibration invalid."""
    elements: frozenset[int] | None = None
    """The atomic numbers that it was trained on, if known."""
    lone_elements: frozenset[int] = frozenset()
    """The atomic numbers for which it was given the energy of an isolated atom."""
    training_keys: np.ndarray | None = None
    """`structure_keys` of its training set, if known, so that calibration can refuse them."""
    electronic_state: dict[str, Any] | None = None
    """The charge and spin of its training set, if it is only good for those."""
    learns_states: bool = False
    """True if it can be trained on several charges and spins, although it may know only one yet."""
    long_range: str = ""
    """What its long-range electrostatics are made of, in words, if it is known to have any."""
    deviation_properties: tuple[str, ...] = ()
    """Which of ``energy_deviation``, ``force_deviation`` and ``confidence`` `deviations` gives."""
    backend: ClassVar[str | None] = None
    """Its name in model files. A subclass that sets none is stored under the name of its class."""
    stored_whole: bool = False
    """True if `state` and `fingerprint` are known to determine all its results. Other potentials
    are also compared by their predictions on test structures; see `probes`."""
    revision: object = None
    """Changes when its results may have, although the fingerprint has not. It is never stored."""
    pair_range: float = 0.0
    """The cutoff in Å of the neighbour list in `Prediction.pairs`, if it gives one."""
    level_of_theory: dict[str, str] | None = None
    """The functional, code and similar settings that its training frames stated, if known."""
    held_out: CrossValidationResiduals | None = None
    """Its cross-validation residuals, if any. They let it be calibrated on its training set."""
    pulay: PulayStress = PulayStress()
    """The constant gap between its labels' stress and the strain derivative of their energy. It
    adds that to the stress that it predicts."""
    brief_retraining: Mapping[str, Any] = MappingProxyType({})
    """Options of `retrain` for the many small rounds of learning during MD."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Register a class from outside this package, whose state may leave something out."""
        super().__init_subclass__(**options)
        if cls.__module__.partition(".")[0] != "ase_uq":
            declared = vars(cls)
            USER_BACKENDS[declared.get("backend") or cls.__name__] = cls
            cls.stored_whole = declared.get("stored_whole", False)

    @property
    def trained(self) -> bool:
        """Whether it has weights to predict with. By default, whether they have a fingerprint."""
        return bool(self.fingerprint)

    @property
    def needs_offsets(self) -> bool:
        """Whether it was trained elsewhere, so that its energy zero may differ from the labels'."""
        return self.training_keys is None

    @abstractmethod
    def predict(self, atoms: Atoms) -> Prediction:
        """Evaluate one structure, without changing it."""

    def latents(self, atoms: Atoms) -> np.ndarray:
        """Return the latents (N, D) alone. Override this where it saves time."""
        latents = self.predict(atoms).latents
        if latents is None:
            raise InputError(f"{type(self).__name__} gives no latents")
        return latents

    def extra_property(self, name: str, atoms: Atoms) -> Any:
        """Return a listed property that `predict` left out to save time, or None."""
        return None

    def foreign_state(self, atoms: Atoms) -> str | None:
        """If it was trained on several charges or spins, say why not on this one, or give None."""
        return None

    def far_field_errors(self, frames: Sequence[Atoms]) -> np.ndarray:
        """Return how far (S,) the energies in eV move together if a fitted long range is off."""
        return np.zeros(len(frames))

    def optional_parts(self) -> dict[str, Any]:
        """Describe, in JSON types, the parts that the data or the user have added to it."""
        return {}

    def judged_atoms(self, atoms: Atoms) -> np.ndarray:
        """Return the mask (N,) of the atoms whose forces count when errors are judged."""
        return ~fixed_atoms(atoms) if self.free_atoms_only else np.ones(len(atoms), dtype=bool)

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return the latents of several structures. Override this to batch them."""
        return [self.latents(atoms) for atoms in frames]

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        """Evaluate several structures. Override this to batch them, on ``device`` if it can."""
        return [self.predict(atoms) for atoms in frames]

    def has_complete_batches(self) -> bool:
        """Tell whether `predict_all` leaves nothing for `predict_with_stress` to add."""
        return type(self).extra_property is Potential.extra_property

    @final
    def complete_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        """Return `predict_with_stress` for each structure, in a batch if that gives the same."""
        if self.has_complete_batches():
            return self.predict_all(frames, device)
        return [self.predict_with_stress(atoms) for atoms in frames]

    def predict_with_stress(self, atoms: Atoms) -> Prediction:
        """Return `predict`, plus any stress and per-atom energies from `extra_property`."""
        result = self.predict(atoms)
        lacking = [name for name in ("stress", "energies") if getattr(result, name) is None]
        extra = {
            name: self.extra_property(name, atoms) for name in lacking if name in self.properties
        }
        return replace(result, **extra)

    def check_latents(self, frames: Sequence[Atoms]) -> None:  # noqa: B027
        """Raise `InputError` if the user's choice of latents is unfit for these few structures."""

    def all_features(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return each structure's Gaussian multipole features (N, F), which some error bars use."""
        return [_default_descriptor().features(atoms) for atoms in frames]

    def deviations(self, atoms: Atoms) -> Deviations:
        """Return the standard deviations for one structure, if this backend estimates any."""
        raise InputError(f"{type(self).__name__} has no standard deviation of its own")

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        """Train on all labelled frames, of which ``new`` (indices) were added by active learning.

        It goes on from the present weights, unless ``restart``. The same call on the same weights
        must give the same result. Only `ActiveLearner` needs this.
        """
        raise InputError(f"{type(self).__name__} cannot be trained, so it cannot learn")

    def tunable(self) -> Any:
        """Return its `TorchNetwork` if `CorrectedPotential` can fine-tune a copy, or else None."""
        return None

    def fit_options(self) -> frozenset[str]:
        """Return the names of the options that `retrain` takes. By default, those of its fit."""
        names = frozenset(inspect.signature(as_trainable(self).fit).parameters)
        return names - {"frames", "warm_start", "emphasis"}

    def supplied(self) -> Supplied:
        """Return what `from_state` needs besides `state` to rebuild this very potential."""
        return Supplied()

    def state(self) -> State:
        """Return what a model file must hold to rebuild this potential."""
        raise InputError(f"{type(self).__name__} cannot be saved in a model file")

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        """Rebuild a potential from `state`; bad content may raise any error."""
        raise InputError(f"{cls.__name__} cannot be loaded from a model file")
