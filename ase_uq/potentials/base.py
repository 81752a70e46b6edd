"""What `UncertainCalculator` needs of a potential."""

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
"""Settings as JSON types, and named arrays."""
USER_BACKENDS: dict[str, type[Potential]] = {}
"""The potentials from outside this package whose classes have been defined, by backend name."""
REACH = 4.0
"""Å. An atom's force comes from the energies of the atoms around it, so their novelty counts."""


class Deviations(NamedTuple):
    """A potential's own standard deviations, for S structures with A atoms in all."""

    energy: np.ndarray
    """(S,) in eV."""
    forces: np.ndarray
    """(A,) in eV/Å, for one component."""
    confidence: np.ndarray | None = None
    """(A,) from 0 to 1, if the method has one."""


@dataclass(frozen=True)
class Prediction:
    """One structure's results. Whatever the potential does not give is None."""

    energy: float
    """eV."""
    latents: np.ndarray | None
    """(N, D), unchanged by rotation and translation. If None, `Potential.latents` gives them."""
    forces: np.ndarray | None = None
    """(N, 3) in eV/Å."""
    energies: np.ndarray | None = None
    """(N,) in eV."""
    stress: np.ndarray | None = None
    """Voigt (6,) in eV/Å³."""
    pairs: Pairs | None = None
    """All pairs within 4 Å or more, if they are at hand. That saves the bars a neighbour search."""
    deviations: Deviations | None = None
    """If they are at hand. Otherwise `Potential.deviations` gives them."""
    least_bar: float = 0.0
    """eV that the potential knows its energy may be off by. The default 90% bar is no narrower."""


class CrossValidationResiduals(NamedTuple):
    """The errors on S training structures of potentials that were each fitted without a fold."""

    keys: np.ndarray
    """(S,) `structure_keys`."""
    folds: np.ndarray
    """(S,), with -1 for a structure that was never left out."""
    energies: np.ndarray
    """(S,) in eV: prediction less label, like the rest. NaN stands for no label."""
    forces: np.ndarray
    """(A, 3)."""
    stresses: np.ndarray
    """(S, 6)."""
    sizes: np.ndarray
    """(S,) atom counts."""

    def arrays(self) -> dict[str, np.ndarray]:
        return self._asdict()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> CrossValidationResiduals:
        return cls(*(arrays[name] for name in cls._fields))


def disagreement(votes: Sequence[Prediction]) -> Deviations:
    """Return the standard deviations among several predictions for one structure."""
    forces = np.sqrt(np.var([np.asarray(v.forces) for v in votes], axis=0, ddof=1).mean(axis=1))
    return Deviations(np.std([vote.energy for vote in votes], ddof=1, keepdims=True), forces)


@dataclass(frozen=True)
class Supplied:
    """What the caller of ``load`` hands over, for potentials that a file holds only in part."""

    folder: Path = Path()
    """The model file's own."""
    calculator: Any = None
    """One ASE calculator, or a list with one for each that the file cannot rebuild."""
    checkpoint: PathLike | None = None
    device: str | None = None
    taken: set[int] = field(default_factory=set, init=False)
    """The `id` of each calculator that has gone to a member of an ensemble."""

    @property
    def calculators(self) -> list[Any]:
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
        """See `Potential.retrain`."""

    def fit_options(self) -> frozenset[str]:
        """Return the names of the options that `retrain` takes."""


@runtime_checkable
class LastLayer(Protocol):
    """A potential whose latents can be differentiated. Biased MD and posteriors need that."""

    def along_latents(self, atoms: Atoms, weights: np.ndarray) -> Prediction:
        """Return the sum of weights (N, D) times latents as an energy, with its derivatives."""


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
    faster way for batches, and `extra_property` may give costly properties on demand. `predict_with_stress` and
    `complete_all` only combine those three for callers, and a backend does not write them.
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
    """Changes whenever the weights do, which voids a calibration."""
    elements: frozenset[int] | None = None
    """The atomic numbers that it was trained on, if known."""
    lone_elements: frozenset[int] = frozenset()
    """The atomic numbers whose isolated atoms it was given the energy of."""
    training_keys: np.ndarray | None = None
    """`structure_keys` of its training set, if known, so that calibration can refuse them."""
    electronic_state: dict[str, Any] | None = None
    """The charge and spin of its training set, if it is only good for those."""
    deviation_properties: tuple[str, ...] = ()
    """Which of ``energy_deviation``, ``force_deviation`` and ``confidence`` `deviations` gives."""
    backend: ClassVar[str | None] = None
    """Its name in model files. A subclass that sets none is stored under the name of its class."""
    stored_whole: bool = False
    """True if its state and fingerprint fix its results. Others are judged by behaviour too."""
    revision: object = None
    """Changes when its results may have, although the fingerprint has not. It is never stored."""
    pair_range: float = 0.0
    """Å. `Prediction.pairs`, where it gives them, holds all pairs within this."""
    level_of_theory: dict[str, str] | None = None
    """What its training frames stated, if known."""
    held_out: CrossValidationResiduals | None = None
    """If it was cross-validated. It can then be calibrated on its own training set."""
    pulay: PulayStress = PulayStress()
    """The part of its stress that is not the slope of its energy, as in its labels."""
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
        """Whether it was trained elsewhere, and so may have another energy zero than the labels."""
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

    def judged_atoms(self, atoms: Atoms) -> np.ndarray:
        """Return the mask (N,) of the atoms whose forces count in calibration and the guard."""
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
        """Return `predict_with_stress` for several structures, in a batch where that is the same."""
        if self.has_complete_batches():
            return self.predict_all(frames, device)
        return [self.predict_with_stress(atoms) for atoms in frames]

    def predict_with_stress(self, atoms: Atoms) -> Prediction:
        """Return `predict` with the stress and the atoms' energies, where `extra_property` has them."""
        result = self.predict(atoms)
        lacking = [name for name in ("stress", "energies") if getattr(result, name) is None]
        extra = {
            name: self.extra_property(name, atoms) for name in lacking if name in self.properties
        }
        return replace(result, **extra)

    def check_latents(self, frames: Sequence[Atoms]) -> None:  # noqa: B027
        """Raise `InputError` if the user's choice of latents is unfit for these few structures."""

    def all_features(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return each structure's GMP features (N, F), for the scales that use feature distance."""
        return [_default_descriptor().features(atoms) for atoms in frames]

    def deviations(self, atoms: Atoms) -> Deviations:
        """Return its own standard deviations for one structure, if it has any."""
        raise InputError(f"{type(self).__name__} has no standard deviation of its own")

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        """Train on all labelled frames, of which ``new`` (indices) were bought by active learning.

        It goes on from the present weights, unless ``restart``. The same call on the same weights
        must give the same result. Only `ActiveLearner` needs this.
        """
        raise InputError(f"{type(self).__name__} cannot be trained, so it cannot learn")

    def tunable(self) -> Any:
        """Return its `TorchNetwork`, if it has one that `CorrectedPotential` can tune a copy of."""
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
