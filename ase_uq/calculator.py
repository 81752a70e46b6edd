"""`UncertainCalculator`, the ASE calculator that gives error bars with its energies and forces.

Predictions, calibration and bars are the work of `CalibratedModel`. This module adapts that to
ASE's calculator protocol, and caches the results of the last structure.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, PropertyNotImplementedError, all_changes
from ase.outputs import Properties

from ase_uq.data.output_keys import drop_output_keys
from ase_uq.data.properties import ADDED_PROPERTIES, ASE_RESULTS, BARS, CAUSE, STRESS_BAR
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.potentials.base import Potential, Supplied
from ase_uq.runtime.devices import torch_device
from ase_uq.storage.files import PathLike
from ase_uq.structures.geometry import (
    changes_between,
    charge_and_spin,
    fixed_atoms,
    frozen_copy,
    geometry_bytes,
)
from ase_uq.uncertainty.calibrating import check_scale
from ase_uq.uncertainty.calibration import Calibration
from ase_uq.uncertainty.conformal.quantiles import Quantiles
from ase_uq.uncertainty.file import read_model, write_model
from ase_uq.uncertainty.groups import Grouping
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.results import Result, Results
from ase_uq.uncertainty.settings import Settings
from ase_uq.uncertainty.shipped import shipped_model

SAME_ENERGY_TOLERANCE = 1e-6
"""eV. If the energy that an earlier prediction left in ``atoms.info`` differs from the new one by
this much or more, the bars that are stored with it are out of date. Set by hand."""


class _Cached(NamedTuple):
    """The last structure's results. It is replaced as a whole, so threads cannot mix two."""

    key: tuple[Any, ...]
    """Identifies the potential and the structure; see `UncertainCalculator._cache_key`."""
    results: Results


class UncertainCalculator(Calculator):
    """An ASE calculator with conformal error bars, for any potential (Hu et al., arXiv:2208.08337).

    Besides the properties of the potential, `get_property` gives:

    - ``uncertainty``: half-width in eV of the 1 - α interval on the total energy.
    - ``force_uncertainty``: (N,) radius in eV/Å of the 1 - α ball around each atom's force.
    - ``stress_uncertainty``: half-width in eV/Å³ that covers all six components at once. It needs
      stress labels in calibration.
    - ``latent_distance``: mean distance to the nearest training structures.
    - ``out_of_distribution``: that distance is over the cutoff, or the energy bar is infinite.
    - ``novelty``: (N,) each atom's latent distance over its element's cutoff.
    - ``uncertainty_cause``: why the energy bar is infinite, or "" if it is not.

    Latents are the network's last-layer vectors, among which distances are measured. IB-UQ (a
    network with an information bottleneck), ensembles and dropout also give their uncalibrated
    ``energy_deviation`` (eV) and ``force_deviation`` ((N,) in eV/Å, for one component), and IB-UQ
    each atom's ``confidence``.

    Parameters
    ----------
    potential
        A `Potential`, such as a trained `GMPPotential`.
    alpha
        The share of errors that may fall outside the bars.
    ood_quantile
        The quantile of the calibration distances that is the cutoff.
    neighbors
        How many nearest training latents a distance is averaged over.
    scale
        What bars are proportional to. ``"auto"`` is the potential's ``"deviation"`` if it has
        one, else ``"learned"`` from 90 calibration structures up, else the paper's ``"latent"``
        distance; and its bars also grow as a structure leaves the calibration data. A scale that
        is named is used alone. The baselines are ``"feature"``, ``"mahalanobis"``, ``"constant"``,
        ``"element"``, and, with no conformal guarantee, ``"nll-latent"``, ``"nll-feature"`` and
        ``"raw-deviation"``.
    force_coverage
        ``"atom"`` covers 1 - α of the atoms of each element, and ``"structure"`` covers all atoms
        at once in 1 - α of the structures.
    unseen_elements
        ``"infinite"`` gives an element that was never trained on infinite bars, and a composition
        that the data do not span an infinite energy bar. ``"distance"`` judges by distance alone.
    energy_score
        ``"per_atom"`` makes the energy bar grow with the atom count; ``"total"`` is the paper's.
    explained_variance
        Reduce the latents by PCA to this share of their variance; the paper uses 0.9 for GemNet-OC.

    Examples
    --------
    Here EMT with another cutoff plays the potential, and the usual one gives the labels.

    >>> from ase.build import bulk
    >>> from ase.calculators.emt import EMT
    >>> from ase_uq import CalculatorPotential, read_dataset
    >>> frames = [bulk("Cu", cubic=True) for _ in range(31)]
    >>> for seed, atoms in enumerate(frames):
    ...     atoms.rattle(0.1, seed)
    ...     atoms.calc = EMT()
    ...     _ = atoms.get_forces()
    >>> calc = UncertainCalculator(CalculatorPotential(EMT(asap_cutoff=True)))
    >>> calc = calc.calibrate(read_dataset(frames[1:]))
    >>> error = calc.get_potential_energy(frames[0]) - frames[0].get_potential_energy()
    >>> bool(abs(error) < calc.get_property("uncertainty", frames[0]) < 0.1)
    True
    """

    implemented_properties = [*ASE_RESULTS, *BARS]  # noqa: RUF012

    def __init__(
        self,
        potential: Potential,
        *,
        alpha: float = 0.1,
        ood_quantile: float = 0.9,
        neighbors: int = 10,
        scale: str = "auto",
        force_coverage: str = "atom",
        unseen_elements: str = "infinite",
        energy_score: str = "per_atom",
        explained_variance: float | None = None,
    ) -> None:
        if not isinstance(potential, Potential):
            raise InputError(
                f"expected a Potential, such as GMPPotential, not {type(potential).__name__}; "
                "an ASE calculator goes in CalculatorPotential, and a model file in load"
            )
        settings = Settings(
            alpha,
            ood_quantile,
            neighbors,
            scale,
            force_coverage,
            unseen_elements,
            energy_score,
            explained_variance,
        )
        check_scale(potential, settings)
        self.model = CalibratedModel(potential, settings)
        self._cached: _Cached | None = None
        self._default_atoms: Atoms | None = None
        self._warned_of_energy_drift = False
        super().__init__(**vars(settings))

    @classmethod
    def of(cls, model: CalibratedModel) -> Self:
        """Return a new calculator around an existing `model`. The potential is not copied."""
        calculator = cls(model.potential, **vars(model.settings))
        calculator.model = model
        return calculator

    @property
    def model(self) -> CalibratedModel:
        """The potential with its calibration, which does all the work."""
        return self._model

    @model.setter
    def model(self, model: CalibratedModel) -> None:
        potential = model.potential
        names = [*potential.properties, "free_energy", *BARS, *potential.deviation_properties]
        if model.calibrated and model.quantiles().has_stress:
            names.append(STRESS_BAR)
        self._model = model
        self.implemented_properties = names

    @property
    def potential(self) -> Potential:
        """The potential that gives energies and forces. New weights need a new calibration."""
        return self.model.potential

    @potential.setter
    def potential(self, potential: Potential) -> None:
        self.model = replace(self.model, potential=potential)
        self.reset()

    @property
    def settings(self) -> Settings:
        """The settings of the bars, which `set` changes."""
        return self.model.settings

    def calibrate(
        self,
        frames: Iterable[Atoms],
        training: Iterable[Atoms] | None = None,
        *,
        grouping: Grouping | None = None,
        **changes: Any,
    ) -> Self:
        """Calibrate on labelled frames that the potential was not trained on.

        Distances are measured from ``training``, which needs no labels. Without it, they are
        measured from the same structures as in the last calibration of these weights. If there was
        none, half of the frames are set aside for that, and to fit per-element energy offsets.
        ``changes`` are settings, as for `set`, that take effect with the new calibration. With a
        ``grouping``, as `ActiveLearner` sets one, each group is calibrated by itself.
        """
        self.model = self.model.calibrated_on(frames, training, grouping, **changes)
        self.reset()
        self.set()
        return self

    @property
    def calibrated(self) -> bool:
        """Whether there is a calibration for the present weights and settings."""
        return self.model.calibrated

    @property
    def calibration(self) -> Calibration:
        """The training latents and the errors; raises `NotCalibratedError` if none apply."""
        return self.model.calibration

    @property
    def quantiles(self) -> Quantiles:
        """The factors and cutoffs that all calibration structures give for the present settings."""
        return self.model.quantiles()

    def set(self, **changes: Any) -> dict[str, Any]:
        """Change settings of the bars, such as ``alpha``, with immediate effect.

        ``neighbors``, ``scale`` and ``explained_variance`` can change only through `calibrate`.
        """
        self.model = self.model.with_settings(**changes)
        if self._cached and self.atoms is not None:
            # The cached prediction is still valid, but its bars must follow the new settings.
            key, old = self._cached
            self._store(_Cached(key, self.model.results(old.frames, old.predictions)))
        return super().set(**vars(self.settings))

    def save(self, path: PathLike) -> None:
        """Write the potential, the settings and the calibration (if it applies) to one file."""
        write_model(path, self.model)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        calculator: Any = None,
        checkpoint: PathLike | None = None,
        device: str | None = None,
    ) -> Self:
        """Open a model file. Other weights than those it was calibrated for are refused.

        ``calculator`` hands back a wrapped calculator that the file cannot rebuild, or a list of
        them for an ensemble. ``checkpoint`` says where GemNet-OC's weights have moved to, and
        ``device`` where a torch model runs.
        """
        return cls.of(read_model(path, _loading_options(calculator, checkpoint, device)))

    @classmethod
    def pretrained(
        cls, name: str, *, calculator: Any = None, device: str | None = None, **settings: Any
    ) -> Self:
        """Return "sevennet", "sevennet-l3i5" or "chgnet", with bars that need no labels from you.

        The bars bound the gap to PBE with the Materials Project's settings. They were calibrated on
        small inorganic crystals, and are an estimate. ``calculator`` is one that you have loaded
        yourself, and must have the same weights. ``settings``, such as ``alpha``, are as for `set`.
        """
        pretrained = cls.of(shipped_model(name, _loading_options(calculator, None, device)))
        pretrained.set(**settings)
        return pretrained

    def results_of(self, atoms: Atoms | None = None) -> Results:
        """Return the prediction and the bars of one structure. Later calls do not change them."""
        atoms = self._atoms_or_default(atoms)
        cached = self._cached
        key = self._cache_key(atoms)
        if cached is None or not self._cache_is_valid(cached, key, atoms):
            cached = _Cached(key, self._predict(atoms))
        self._store(cached)
        return cached.results

    def predict(self, frames: Iterable[Atoms], *, device: str = "cpu") -> Iterator[Result]:
        """Yield every property of each structure, several times faster than one by one.

        ``frames`` may be an iterator of any length. ``device="cuda"`` runs a GMP network and the
        searches on a GPU.
        """
        self.model.require_calibration()  # fail at the call, and not at the first iteration
        if device != "cpu":
            torch_device(device)
        return self.model.stream([frames] if isinstance(frames, Atoms) else frames, device)

    def snapshot(self, atoms: Atoms | None = None) -> Atoms:
        """Return a copy with its results attached, and its bars in ``info`` and ``arrays``.

        ASE's writers drop a calculator's bars; extxyz keeps those of a snapshot.
        """
        return self.deferred_snapshot(atoms)()

    def deferred_snapshot(self, atoms: Atoms | None = None) -> Callable[[], Atoms]:
        """Return a function that gives the `snapshot` of this moment, computing bars only then."""
        atoms = self._atoms_or_default(atoms)
        self.model.require_calibration()
        results = self.results_of(atoms)
        # This takes a fifth of the time of atoms.copy(), which a guard would pay at every step.
        arrays = {name: values.copy() for name, values in atoms.arrays.items()}
        return partial(_build_snapshot, results, arrays, dict(atoms.info), list(atoms.constraints))

    # ASE's protocol. Bars stay out of ``results`` unless ``calculate`` is asked for them by name,
    # because much of ASE rejects results that it does not know.

    def set_atoms(self, atoms: Atoms) -> None:
        """Remember the atoms to which ASE attaches this calculator."""
        self._default_atoms = atoms

    def get_property(
        self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True
    ) -> Any:
        """Return one property; without ``atoms``, for the attached atoms as they are now."""
        if name == STRESS_BAR and "stress" in self.implemented_properties:
            self.quantiles.require_stress()
        # The cause of an infinite bar is text, so it is not listed among ASE's properties.
        if name not in self.implemented_properties and name != CAUSE:
            raise PropertyNotImplementedError(f"{type(self.potential).__name__} gives no {name}")
        if not allow_calculation and self.calculation_required(
            self._atoms_or_default(atoms), [name]
        ):
            return None
        if name in BARS and self._model.stored is None:  # before anything is computed
            self._model.require_calibration()
        value = self.results_of(atoms).get(name)
        if value is None:
            raise PropertyNotImplementedError(f"there is no {name} for this structure")
        return value.copy() if isinstance(value, np.ndarray) else value

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = None,
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        """Compute the named properties, bars included, and put them in ``results``."""
        atoms = self._atoms_or_default(atoms)
        known = self.results_of(atoms).values[0]
        known.update({name: self.get_property(name, atoms) for name in properties or ()})

    def calculate_properties(self, atoms: Atoms, properties: Sequence[str]) -> Any:
        """Return ASE's `Properties`, or a plain dict if a bar is among those requested."""
        requested = {name: self.get_property(name, atoms) for name in properties}
        standard = _ase_properties(self.results_of(atoms).values[0] | requested)
        bars = {name: value for name, value in requested.items() if name in ADDED_PROPERTIES}
        return {**standard, **bars} if bars else standard

    def export_properties(self) -> Properties:
        """Return the present results, without the bars, which ASE does not know."""
        return _ase_properties(self.results)

    def calculation_required(self, atoms: Atoms, properties: Sequence[str]) -> bool:
        """Tell whether these properties need a new prediction. Bars never need a second one."""
        bars = (*BARS, STRESS_BAR, CAUSE) if self.calibrated else ()
        ready = {*self.results, *bars, *self.potential.deviation_properties}
        return bool(self.check_state(atoms)) or not ready.issuperset(properties)

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """Return what has changed since the last prediction. ``tol`` is ignored."""
        cached = self._cached
        key = self._cache_key(atoms)
        if cached is None or self.atoms is None or cached.key[0] != key[0]:
            return list(all_changes)
        changes = changes_between(cached.results.frames[0], atoms, self.potential.geometry_only)
        if changes:
            return changes
        return ["info"] if cached.key != key else []

    def reset(self) -> None:
        """Forget the last structure and its results."""
        super().reset()
        self._cached = None

    def _get_name(self) -> str:
        return "ase_uq"

    def _atoms_or_default(self, atoms: Atoms | None) -> Atoms:
        """Return ``atoms``. For None, return the attached atoms, or else the last ones given."""
        if atoms is None:
            if self._default_atoms is None:
                raise InputError("no atoms: attach the calculator (atoms.calc = calc) or pass them")
            return self._default_atoms
        if (
            atoms.calc is self
            or self._default_atoms is None
            or self._default_atoms.calc is not self
        ):
            self._default_atoms = atoms
        return atoms

    def _cache_key(self, atoms: Atoms) -> tuple[Any, ...]:
        """Return all that the results depend on. The first item identifies the potential."""
        potential = self._model.potential
        # A potential that was not trained on the forces of fixed atoms has bars that depend on
        # them.
        fixed = fixed_atoms(atoms).tobytes() if potential.free_atoms_only else None
        version = potential.fingerprint, potential.revision
        return version, geometry_bytes(atoms), charge_and_spin(atoms), fixed

    def _cache_is_valid(self, cached: _Cached, key: tuple[Any, ...], atoms: Atoms) -> bool:
        """Tell whether the cached results are those of ``atoms``, whose cache key is ``key``."""
        if self.atoms is None or cached.key != key:
            return False
        if self._model.potential.geometry_only:
            return True
        # Any other potential may also read what the key leaves out, such as tags or ``info``.
        return not changes_between(cached.results.frames[0], atoms, False)

    def _store(self, cached: _Cached) -> None:
        """Cache the results, and expose them as ASE's ``atoms`` and ``results``."""
        self._cached = cached
        self.atoms = cached.results.frames[0]
        self.results = cached.results.values[0]

    def _predict(self, atoms: Atoms) -> Results:
        """Run the model on a structure that is not cached."""
        potential = self.model.potential
        if not potential.conservative and not self._warned_of_energy_drift and atoms.has("momenta"):
            self._warned_of_energy_drift = True
            warnings.warn(
                "this model's forces are not the gradient of its energy, so NVE dynamics will not "
                "conserve energy; use a thermostat",
                AseUqWarning,
                stacklevel=5,
            )
        self.reset()  # if the prediction fails, no older results may stand in for it
        results = self.model.predict([frozen_copy(atoms, potential.geometry_only)])
        earlier_energy = atoms.info.get("predicted_energy") if atoms.calc is self else None
        if isinstance(earlier_energy, float):
            is_current = abs(earlier_energy - results.values[0]["energy"]) < SAME_ENERGY_TOLERANCE
            if not is_current:
                # ASE's writers would otherwise repeat the old bars in every frame.
                for structure in (atoms, results.frames[0]):
                    drop_output_keys(structure)
                    # This is the MD guard's verdict on the old frame.
                    structure.info.pop("trusted", None)
        return results


def _loading_options(calculator: Any, checkpoint: PathLike | None, device: str | None) -> Supplied:
    """Check the device, and bundle what the user supplies for opening a model file."""
    if device not in (None, "cpu"):
        torch_device(str(device))
    return Supplied(calculator=calculator, checkpoint=checkpoint, device=device)


def _ase_properties(values: dict[str, Any]) -> Properties:
    """Return the values as ASE's `Properties`, without those that this package adds."""
    return Properties(
        {name: value for name, value in values.items() if name not in ADDED_PROPERTIES}
    )


def _build_snapshot(
    results: Results, arrays: dict[str, np.ndarray], info: dict[str, Any], constraints: list[Any]
) -> Atoms:
    """Rebuild the atoms that `deferred_snapshot` saw, and attach their results and bars."""
    atoms = results.frames[0].copy()
    atoms.arrays = arrays
    atoms.info = info
    atoms.constraints = constraints
    return replace(results.records()[0], atoms=atoms).snapshot()
