"""`UncertainCalculator`: the ASE face of a potential and its calibration."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, PropertyNotImplementedError, all_changes
from ase.outputs import Properties

from ase_uq.conformal.scores import Quantiles
from ase_uq.data.output_keys import drop_output_keys
from ase_uq.errors import AseUqWarning, InputError, NotCalibratedError
from ase_uq.model.bars import BARS, DEVIATIONS, PER_ATOM, Bars
from ase_uq.model.calibration import Calibration, calibrate, check_scale
from ase_uq.model.distances import Evidence
from ase_uq.model.file import Model, read_model, write_model
from ase_uq.model.groups import Grouping
from ase_uq.model.results import ASE_RESULTS, Result, ase_results, bar_columns, predicted
from ase_uq.model.settings import NEED_RECALIBRATION, Settings
from ase_uq.model.survey import Survey
from ase_uq.potentials.base import Potential, Supplied
from ase_uq.runtime.devices import torch_device
from ase_uq.storage.files import PathLike
from ase_uq.structures.geometry import changes_between, frozen_copy, geometry_bytes

_OWN = frozenset((*BARS, *DEVIATIONS))


class UncertainCalculator(Calculator):
    """Wraps a potential and adds conformal error bars (Hu et al., arXiv:2208.08337).

    Besides the potential's own properties, `get_property` gives:

    - ``uncertainty``: half-width in eV of the 1 - α interval on the total energy.
    - ``force_uncertainty``: (N,) radius in eV/Å of the 1 - α ball around each atom's force.
    - ``latent_distance``: mean distance to the nearest training structures.
    - ``out_of_distribution``: that distance is over the cutoff, or an element is unseen.
    - ``novelty``: (N,) each atom's latent distance over its element's cutoff.

    IB-UQ, ensembles and dropout also give their uncalibrated ``energy_deviation`` (eV) and
    ``force_deviation`` ((N,) in eV/Å, for one component), and IB-UQ each atom's ``confidence``.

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
        What bars are proportional to. ``"auto"`` is the potential's own ``"deviation"`` if it has
        one, else ``"learned"`` from 90 calibration structures up, else the paper's ``"latent"``
        distance. The baselines are ``"feature"``, ``"mahalanobis"``, ``"constant"``, ``"element"``,
        and, with no conformal guarantee, ``"nll-latent"``, ``"nll-feature"`` and
        ``"raw-deviation"``.
    force_coverage
        ``"atom"`` covers 1 - α of the atoms of each element, and ``"structure"`` covers all atoms
        at once in 1 - α of the structures.
    unseen_elements
        ``"infinite"`` gives an element that was never trained on infinite bars; ``"distance"``
        judges it by latent distance alone.
    energy_score
        ``"per_atom"`` makes the energy bar grow with the atom count; ``"total"`` is the paper's.
    explained_variance
        Reduce the latents by PCA to this share of their variance; the paper uses 0.9 for GemNet-OC.
    search
        Has no effect: ``"approximate"`` is another name for the ``"exact"`` search.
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
        search: str = "exact",
    ) -> None:
        if not isinstance(potential, Potential):
            raise InputError(
                f"expected a Potential, such as GMPPotential, not {type(potential).__name__}; "
                "an ASE calculator goes in CalculatorPotential, and a model file in load"
            )
        self.potential = potential
        self.settings = Settings(
            alpha,
            ood_quantile,
            neighbors,
            scale,
            force_coverage,
            unseen_elements,
            energy_score,
            explained_variance,
            search,
        )
        check_scale(potential, self.settings)
        self.implemented_properties = [*potential.properties, "free_energy", *BARS]
        self.implemented_properties += potential.deviation_properties
        self._calibration: Calibration | None = None
        self._quantiles: dict[int | None, Quantiles] = {}
        self._subject: Atoms | None = None
        self._evidence: Evidence | None = None
        self._bars: Bars | None = None
        self._warned = False
        super().__init__(**vars(self.settings))

    def calibrate(
        self,
        frames: Iterable[Atoms],
        training: Iterable[Atoms] | None = None,
        *,
        grouping: Grouping | None = None,
        **changes: Any,
    ) -> Self:
        """Calibrate on labelled frames that the potential was not trained on.

        Distances are measured from ``training``, which needs no labels. Without it, the reference
        of the last calibration of these weights is kept. If there is none, half of the frames are
        set aside as the reference, and to fit per-element energy offsets. ``changes`` are settings,
        as for `set`, that take effect with the new calibration. With a ``grouping``, as
        `ActiveLearner` sets one, each group is calibrated by itself.
        """
        earlier = self._calibration.reference if self._calibration else None
        self._adopt(
            calibrate(
                self.potential, self.settings.changed(changes), frames, training, earlier, grouping
            )
        )
        self.set(**changes)
        return self

    @property
    def calibrated(self) -> bool:
        """Whether there is a calibration for the present weights and settings."""
        return self._why_no_bars() is None

    @property
    def calibration(self) -> Calibration:
        """The reference latents and scores; raises `NotCalibratedError` if they do not apply."""
        if reason := self._why_no_bars():
            raise NotCalibratedError(f"no error bars: {reason}; call calibrate()")
        assert self._calibration is not None
        return self._calibration

    @property
    def quantiles(self) -> Quantiles:
        """The factors and cutoffs that all calibration structures give for the present settings."""
        return self.group_quantiles(None)

    def group_quantiles(self, group: int | None) -> Quantiles:
        """Return the factors and cutoffs that the bars of one calibration group use."""
        return self._quantiles_of(self.calibration, group)

    def _quantiles_of(self, calibration: Calibration, group: int | None) -> Quantiles:
        if group not in self._quantiles:
            self._quantiles[group] = calibration.quantiles(self.potential, self.settings, group)
        return self._quantiles[group]

    def set(self, **changes: Any) -> dict[str, Any]:
        """Change settings at once. ``neighbors``, ``scale`` and PCA need `calibrate`."""
        settings = self.settings.changed(changes)
        if self.calibrated:
            self.calibration.check(self.potential, settings)
        self.settings, self._quantiles, self._bars = settings, {}, None
        for name in BARS:
            self.results.pop(name, None)
        return super().set(**vars(settings))

    def save(self, path: PathLike) -> None:
        """Write the potential, the settings and the calibration (if it applies) to one file."""
        calibration = self.calibration if self.calibrated else None
        if self._calibration and not calibration:
            message = f"{path} is saved without error bars: {self._why_no_bars()}"
            warnings.warn(message, AseUqWarning, stacklevel=2)
        write_model(path, Model(self.potential, self.settings, calibration))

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

        ``calculator`` hands back a wrapped calculator that the file cannot rebuild. ``checkpoint``
        says where GemNet-OC's weights have moved to, and ``device`` where a torch model runs.
        """
        if device not in (None, "cpu"):
            torch_device(str(device))
        model = read_model(
            path, Supplied(Path(path).expanduser().parent, calculator, checkpoint, device)
        )
        if (
            calculator is not None
            and getattr(model.potential, "calculator", None) is not calculator
        ):
            raise InputError(f"{path} wraps no ASE calculator, so it takes no calculator=")
        loaded = cls(model.potential, **vars(model.settings))
        loaded._adopt(model.calibration)
        return loaded

    def bars(self, atoms: Atoms | None = None) -> Bars:
        """Return all bars of a structure as attributes, each computed when it is read."""
        atoms = self._resolve(atoms)
        if self._bars and not self.potential.free_atoms_only and not self.check_state(atoms):
            return self._bars
        calibration = self.calibration
        self._refresh(atoms)
        if self._evidence is None:
            self._evidence = calibration.reference.evidence(self._survey, self.settings)
            self._group = calibration.grouping(self.atoms) if calibration.grouping else None
        elif self.potential.free_atoms_only:  # constraints can change while the results stand
            self._evidence.judged = self.potential.judged_atoms(atoms)
        if self._bars is None:
            quantiles = self._quantiles_of(calibration, self._group)
            self._bars = Bars(self._evidence, calibration.scale, quantiles)
        return self._bars

    def predict(self, frames: Iterable[Atoms], *, device: str = "cpu") -> Iterator[Result]:
        """Yield every property of each structure, several times faster than one by one.

        ``frames`` may be an iterator of any length. ``device="cuda"`` runs a GMP network and the
        searches on a GPU.
        """
        self.calibration  # noqa: B018  (refuses now, and not at the first result)
        if device != "cpu":
            torch_device(device)
        return predicted(self, [frames] if isinstance(frames, Atoms) else frames, device)

    def snapshot(self, atoms: Atoms | None = None) -> Atoms:
        """Return a copy with its results attached, and its bars in ``info`` and ``arrays``.

        ASE's writers drop a calculator's bars; extxyz keeps those of a snapshot.
        """
        return self.deferred_snapshot(atoms)()

    def deferred_snapshot(self, atoms: Atoms | None = None) -> Callable[[], Atoms]:
        """Fix the present state for a later `snapshot`, without computing any more bars yet."""
        atoms = self._resolve(atoms)
        bars = self.bars(atoms)
        # A fifth of the time of atoms.copy(), which a guard would pay at every step.
        arrays = {name: values.copy() for name, values in atoms.arrays.items()}
        rest = arrays, dict(atoms.info), list(atoms.constraints)
        return partial(_annotated, self.atoms, rest, bars, self.results, self.potential)

    # ASE's protocol. Bars stay out of ``results`` unless ``calculate`` is asked for them by name,
    # because much of ASE rejects results that it does not know.

    def set_atoms(self, atoms: Atoms) -> None:
        self._subject = atoms

    def get_property(
        self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True
    ) -> Any:
        """Return one property; without ``atoms``, for the attached atoms as they are now."""
        if name not in self.implemented_properties:
            raise PropertyNotImplementedError(f"{type(self.potential).__name__} gives no {name}")
        atoms = self._resolve(atoms)
        if not allow_calculation and self.calculation_required(atoms, [name]):
            return None
        if name in BARS:
            return self.bars(atoms).get(name)
        self._refresh(atoms)
        if name in DEVIATIONS:
            values = np.array(self._survey.deviations()[DEVIATIONS.index(name)])
            return values if name in PER_ATOM else values.item()
        if name not in self.results and (value := self.potential.further(name, atoms)) is not None:
            self.results[name] = value + self._offsets(atoms) if name == "energies" else value
        if name not in self.results:
            raise PropertyNotImplementedError(f"there is no {name} for this structure")
        value = self.results[name]
        return value.copy() if isinstance(value, np.ndarray) else value

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = None,
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        atoms = self._resolve(atoms)
        self._refresh(atoms)
        for name in properties or ():
            self.results[name] = self.get_property(name, atoms)

    def calculate_properties(self, atoms: Atoms, properties: Sequence[str]) -> Any:
        bars = {name: self.get_property(name, atoms) for name in properties if name in _OWN}
        usual = super().calculate_properties(
            atoms, [name for name in properties if name not in _OWN]
        )
        return {**usual, **bars} if bars else usual

    def export_properties(self) -> Properties:
        return Properties({name: value for name, value in self.results.items() if name not in _OWN})

    def calculation_required(self, atoms: Atoms, properties: Sequence[str]) -> bool:
        ready = {*self.results, *(BARS if self._evidence and self.calibrated else ())}
        ready.update(self.potential.deviation_properties)
        return bool(self.check_state(atoms)) or not ready.issuperset(properties)

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        if self.atoms is None or self._fingerprint != self.potential.fingerprint:
            return list(all_changes)
        if self.potential.geometry_only and geometry_bytes(atoms) == self._geometry:
            return []
        return changes_between(self.atoms, atoms, self.potential.geometry_only)

    def reset(self) -> None:
        super().reset()
        self._evidence = self._bars = None

    def _get_name(self) -> str:
        return "ase_uq"

    def _resolve(self, atoms: Atoms | None) -> Atoms:
        """Remember whom a bare call is about: the attached atoms, or else the last ones given."""
        if atoms is None:
            if self._subject is None:
                raise InputError("no atoms: attach the calculator (atoms.calc = calc) or pass them")
            return self._subject
        if atoms.calc is self or self._subject is None or self._subject.calc is not self:
            self._subject = atoms
        return atoms

    def _refresh(self, atoms: Atoms) -> None:
        if not self.check_state(atoms):
            return
        self.reset()
        if not self.potential.conservative and not self._warned and atoms.has("momenta"):
            self._warned = True
            warnings.warn(
                "this model's forces are not the gradient of its energy, so NVE dynamics will not "
                "conserve energy; use a thermostat",
                AseUqWarning,
                stacklevel=4,
            )
        prediction = self.potential.predict(atoms)
        self.results = ase_results(prediction, self._offsets(atoms))
        marked = atoms.info.get("predicted_energy") if atoms.calc is self else None
        if isinstance(marked, float) and not abs(marked - self.results["energy"]) < 1e-6:
            drop_output_keys(atoms)  # ASE's writers would repeat these old bars in every frame
            atoms.info.pop("trusted", None)
        self._fingerprint, self._geometry = self.potential.fingerprint, geometry_bytes(atoms)
        self.atoms = frozen_copy(atoms, self.potential.geometry_only)
        self._survey = Survey(self.potential, [self.atoms], [prediction])

    def _offsets(self, atoms: Atoms) -> np.ndarray:
        reference = self._calibration and self._calibration.reference
        if reference and reference.fingerprint == self.potential.fingerprint:
            return reference.offsets[atoms.numbers]
        return np.zeros(len(atoms))

    def _adopt(self, calibration: Calibration | None) -> None:
        self._calibration, self._quantiles = calibration, {}
        self.reset()

    def _why_no_bars(self) -> str | None:
        if self._calibration is None:
            return "this calculator is not calibrated yet"
        if self._calibration.reference.fingerprint != self.potential.fingerprint:
            return "the potential was retrained after its calibration"
        for name in NEED_RECALIBRATION:
            if getattr(self.settings, name) != getattr(self._calibration.settings, name):
                return f"{name} was changed after calibration"
        return None


def _annotated(
    frozen: Atoms, rest: tuple[Any, ...], bars: Bars, results: dict[str, Any], potential: Potential
) -> Atoms:
    atoms = frozen.copy()
    atoms.arrays, atoms.info, atoms.constraints = rest
    columns = bar_columns(bars.arrays, potential.deviation_properties)
    values = {name: results[name] for name in ASE_RESULTS if name in results}
    return Result(atoms, **values, **{name: own[0] for name, own in columns.items()}).snapshot()
