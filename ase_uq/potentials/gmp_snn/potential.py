"""`GMPPotential`: GMP features and one network for all elements."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.data.composition import check_binding
from ase_uq.data.example import Example
from ase_uq.data.labels import naming, rows_among, rows_with_energy, training_examples
from ase_uq.data.theory import check_one_level
from ase_uq.errors import InputError, NotFittedError
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.potentials.base import REACH, Potential, Prediction, State, Supplied, bypasses_predict
from ase_uq.potentials.chunks import atom_rows
from ase_uq.potentials.gmp_snn.fitting import TRIAL_SHARE, Fitting
from ase_uq.potentials.gmp_snn.gradients import with_features
from ase_uq.potentials.gmp_snn.inputs import InputMap
from ase_uq.potentials.gmp_snn.learned_inputs import SHAPES, InputShape
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.pulay_tracker import PulayTracker
from ase_uq.potentials.training.batches import TrainingBatch, endless_draws, hold_out
from ase_uq.potentials.training.budget import Budget, check_positive
from ase_uq.potentials.training.trainer import Schedule
from ase_uq.runtime.interrupts import interruptible
from ase_uq.storage.arrays import checked
from ase_uq.structures.electronic_state import check_one_state, is_free_atom
from ase_uq.structures.geometry import has_stress
from ase_uq.structures.identity import structure_keys
from ase_uq.structures.neighbors import NeighborList, Pairs, all_pairs

MOST_LAYERS, MOST_UNITS, MOST_WEIGHTS = 16, 4096, 2**22
"""Hidden layers, units in one, and weights between them all."""
ATOMS_PER_BATCH = 128
DEFAULT_EPOCHS = 200
DEFAULT_STEPS = (1500, 15_000)
SOLID_SHARE = 0.15
"""Of a molecule's passes over the data. With more, a fit learns what k-points and distant atoms add
to the labels, and the validation error of each solid that was tried rose by a sixth."""
RETRAINING_STEPS = (150, 2500)
RETRAINING_RATES = (0.003, 0.0015)
"""The second is for large sets, which a short run passes too seldom to restore what it shakes."""
_OF_THE_DATA = ("electronic_state", "level_of_theory")


class GMPPotential(Potential):
    """A fast local potential that trains in minutes.

    It is GMP+SNN (Lei and Medford, arXiv:2102.02390) with radial functions that are learned for
    each pair of elements, four-body invariants, and a short-range repulsive core.

    Parameters
    ----------
    descriptor
        Gives the cutoff, the orders, and the radial functions that learning starts from. The
        default is ``GMPDescriptor()``, with orders up to 4 (5 for the large size).
    hidden
        Widths of the hidden layers. The last is the width of the latents.
    reference_energies
        eV by symbol: the energies of lone atoms. Other elements get a fitted zero.
    seed
        Fixes the first weights, the validation split and the order of batches.
    size
        ``"large"`` is more accurate, and several times slower to train and to run.
    fixed_features
        Use the descriptor's features as they are, with nothing learned in them. The published
        forms (``"norm"``, ``"squared"``, ``smooth=False``) always are.

    Examples
    --------
    >>> from ase.calculators.emt import EMT
    >>> lengths = np.linspace(2, 2.5, 20)
    >>> frames = [Atoms("Cu2", [(0, 0, 0), (0, 0, d)], calculator=EMT()) for d in lengths]
    >>> energies = [atoms.get_potential_energy() for atoms in frames]
    >>> potential = GMPPotential().fit(frames[::2], max_steps=60)
    >>> abs(potential.predict(frames[9]).energy - float(energies[9])) < 0.02
    True
    """

    properties = ("energy", "energies", "forces", "stress")
    geometry_only = True
    backend = "gmp"
    stored_whole = True
    brief_retraining = MappingProxyType({"max_steps": 100})
    _dropout = 0.0
    _network_share = 1.0
    """Of a budget in seconds. The rest is for `_conclude`."""

    def __init__(
        self,
        descriptor: GMPDescriptor | None = None,
        *,
        hidden: Sequence[int] = (64, 64, 64),
        reference_energies: Mapping[str, float] | None = None,
        seed: int = 0,
        size: str = "standard",
        fixed_features: bool = False,
    ) -> None:
        if size not in SHAPES:
            raise InputError(f"size must be {' or '.join(map(repr, SHAPES))}, not {size!r}")
        self.descriptor = descriptor or default_descriptor(size, fixed_features)
        self.size = size
        published = self.descriptor.form != "products" or not self.descriptor.smooth
        self.fixed_features = bool(fixed_features) or published
        if self.fixed_features and size != "standard":
            raise InputError(f"size={size!r} needs learned features, and these are fixed")
        self._shape = None if self.fixed_features else SHAPES[size]
        _check_hidden(hidden)
        self.hidden = tuple(int(width) for width in hidden)
        self.seed = int(seed)
        self._given = {symbol: float(value) for symbol, value in (reference_energies or {}).items()}
        for symbol, energy in self._given.items():
            if symbol not in atomic_numbers or not np.isfinite(energy):
                raise InputError(
                    f"reference_energies maps a symbol to eV, not {symbol!r} to {energy}"
                )
        self.lone_elements = frozenset(atomic_numbers[symbol] for symbol in self._given)
        self.history: list[dict[str, float]] = []
        """The step and validation loss at each checkpoint of the last fit."""
        self.ignores_stress = False
        """Whether a fit found its stress labels at odds with the energies, and left them out."""
        self._model: GMPModel | None = None
        self.pair_range = self.descriptor.cutoff
        self._neighbors = NeighborList(self.pair_range)

    @property
    def model(self) -> GMPModel:
        if self._model is None:
            raise NotFittedError(f"this {type(self).__name__} is not trained yet; call fit first")
        return self._model

    @property
    def reference_energies(self) -> dict[str, float]:
        """eV by symbol: those given, and after training those fitted."""
        fitted = {chemical_symbols[z]: float(self.model.baseline[z]) for z in self.elements or ()}
        return fitted | self._given

    def fit(
        self,
        frames: Iterable[Atoms],
        *,
        max_steps: int | None = None,
        max_seconds: float | None = None,
        validation_fraction: float = 0.05,
        batch_size: int | None = None,
        learning_rate: float = 0.01,
        weight_decay: float = 0.03,
        energy_weight: float = 2.0,
        force_weight: float = 1.0,
        stress_weight: float = 0.1,
        warm_start: bool = False,
        emphasis: Iterable[int] = (),
        progress: bool | None = None,
        device: str = "cpu",
    ) -> Self:
        """Train on the energies of the frames, and on forces and stress where they have them.

        Parameters
        ----------
        max_steps, max_seconds
            The budget; the learning rate falls to zero as it runs out. Only a budget in steps
            repeats exactly. The default grows with the data, up to a few minutes.
        validation_fraction
            Share of the frames (500 at most) that only picks the best weights.
        batch_size
            Structures a step. The default is about 128 atoms, or 32 structures without forces.
        energy_weight, force_weight, stress_weight
            Weights in the loss. Zero ignores the forces or the stress. A constant gap between the
            stress labels and the slope of the energies is fitted, as ``pulay``. Stress labels that
            contradict the energies in another way are left out, with a warning.
        warm_start
            Go on from the present weights. Pass the old frames too, or they are forgotten.
        emphasis
            Indices of frames, such as new ones, that make up a quarter of each batch.
        progress
            Show a progress bar. The default shows one on a terminal.
        device
            ``"cuda"`` puts the network and its optimiser on a GPU. Features stay on the CPU.

        If training is interrupted, the potential keeps the best weights so far.
        """
        whole = Budget(max_steps, max_seconds, progress)
        deadline = time.monotonic() + (max_seconds or 0) * self._network_share
        check_positive(
            batch_size=batch_size, learning_rate=learning_rate, energy_weight=energy_weight
        )
        if (
            not 0 <= validation_fraction < 1
            or not min(weight_decay, force_weight, stress_weight) >= 0
        ):
            raise InputError("validation_fraction must be in [0, 1), and no weight negative")
        usable = training_examples(frames)
        examples = list(usable.values())
        emphasised = rows_among(usable, emphasis)
        given = {atomic_numbers[symbol]: energy for symbol, energy in self._given.items()}
        _check_isolated_atoms([examples[i] for i in rows_with_energy(examples, "training")], given)
        known = self.electronic_state if warm_start else None
        atoms = [example.atoms for example in examples]
        state = check_one_state(known, training=atoms)
        # Labels that active learning buys are from one oracle, however wild their energies.
        before = self.level_of_theory if warm_start else None
        level = check_one_level(atoms, before, by_energy=not emphasised)
        structures = []
        for index, example in usable.items():
            with naming(f"training frame {index}"):
                for number in set(example.atoms.numbers.tolist()):
                    self.descriptor.densities[number]
                structures.append(TrainingBatch.of(example, self.descriptor.cutoff))

        rng = np.random.default_rng(self.seed)
        training, validation = hold_out(structures, emphasised, validation_fraction, rng)
        with_forces = force_weight > 0 and any(example.forces is not None for example in examples)
        mean_size = np.mean([len(example.atoms) for example in examples])
        size = batch_size or (max(2, round(ATOMS_PER_BATCH / mean_size)) if with_forces else 32)
        size = min(size, len(training))
        if max_steps is None and max_seconds is None:
            cost = mean_size * size * (1 if with_forces else 0.5)
            max_steps = _default_steps(len(training) / size, cost, self._shape, atoms)
        if warm_start and self.ignores_stress:
            stress_weight = 0.0
        with_stress = stress_weight > 0 and any(example.stress is not None for example in examples)

        continues = warm_start and self._model is not None
        if continues:
            start = self.model.extended(training, given)
        else:
            start = GMPModel.untrained(
                self.descriptor, self._shape, self.hidden, training, given, with_forces, rng
            )
        sources: list[Sequence[TrainingBatch]] = [training, [structures[i] for i in emphasised]]
        # Computing every feature first pays only if the budget passes the data more than once.
        several_passes = (max_steps or np.inf) * size > len(training)
        if (
            several_passes
            and not (with_forces or with_stress)
            and isinstance(start.inputs, InputMap)
        ):
            sources = [with_features(source, start.inputs) for source in sources]
        batches = map(TrainingBatch.join, endless_draws(sources[0], sources[1], size, rng))
        fitting = Fitting(start, batches, validation, self._dropout, device, self.seed)
        keys = structure_keys(atoms)
        if warm_start and self.training_keys is not None:
            keys = np.concatenate([keys, self.training_keys])

        def seconds(share: float) -> float | None:
            return max_seconds and share * max(deadline - time.monotonic(), 1e-3)

        def conclude(rest: Budget) -> None:
            self.history = fitting.history
            self.electronic_state = state
            self.training_keys = np.unique(keys)
            self.level_of_theory = level
            self.ignores_stress = fitting.dropped_stress or (warm_start and self.ignores_stress)
            model = fitting.model.bounded(structures).with_lone_atoms(structures, given)
            self._conclude(model, structures, rest)

        budget = Budget(max_steps, seconds(1 - TRIAL_SHARE * with_stress), progress)
        weights = energy_weight, force_weight, stress_weight
        schedule = Schedule(budget, learning_rate, weight_decay, *weights)
        try:
            with interruptible():
                tracker = PulayTracker(examples, structures, start.pulay) if with_stress else None
                fitting.run(schedule, tracker, continues)
                if with_stress:
                    fitting.try_without_stress(schedule, training, seconds(1))
        except KeyboardInterrupt:
            if fitting.history or fitting.dropped_stress:
                conclude(Budget(None, 1.0, progress))
            raise
        conclude(whole)
        return self

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        # No validation split: the present weights have seen it, and it lacks the new chemistry.
        defaults: dict[str, Any] = {"validation_fraction": 0.0}
        if "max_seconds" not in options:
            defaults["max_steps"] = int(np.clip(5 * len(frames), *RETRAINING_STEPS))
        options = defaults | options
        if restart and options.get("max_steps") and len(frames) > 4:
            options["max_steps"] *= 2
        elif not restart:
            options = {"learning_rate": RETRAINING_RATES[len(frames) > 2000]} | options
        self.fit(frames, **options, warm_start=not restart, emphasis=new)

    def predict(self, atoms: Atoms) -> Prediction:
        return predictions(self.model, [atoms], self._neighbors.pairs(atoms))[0]

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        if bypasses_predict(self, "predict_all"):
            return super().predict_all(frames, device)
        return predictions(self.model, frames, all_pairs(frames, self.descriptor.cutoff), device)

    def along_latents(self, atoms: Atoms, weights: np.ndarray) -> Prediction:
        values = self.model.along_latents(atoms.numbers, self._neighbors.pairs(atoms), weights)
        return _by_frame([atoms], *values, None)[0]

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        if bypasses_predict(self, "all_latents"):
            return super().all_latents(frames)
        return self._by_structure(frames, lambda *atoms: self.model.forward(*atoms).latents)

    def all_features(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        return self._by_structure(frames, lambda *atoms: self.model.inputs.expand(*atoms).features)

    def _by_structure(
        self, frames: Sequence[Atoms], compute: Callable[[np.ndarray, Pairs], np.ndarray]
    ) -> list[np.ndarray]:
        numbers = np.concatenate([atoms.numbers for atoms in frames])
        values = compute(numbers, all_pairs(frames, self.descriptor.cutoff))
        return [values[rows] for rows in atom_rows(frames)]

    def state(self) -> State:
        settings = self._arguments() | {name: getattr(self, name) for name in _OF_THE_DATA}
        settings["ignores_stress"] = self.ignores_stress
        if self._model is None:
            return settings, {}
        return settings, self._arrays() | {"training_keys": np.asarray(self.training_keys)}

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        options = dict(settings)
        options["descriptor"] = descriptor = GMPDescriptor.fromdict(settings["descriptor"])
        facts = {name: options.pop(name) for name in _OF_THE_DATA}
        ignores_stress = bool(options.pop("ignores_stress"))
        potential = cls(**options)
        potential.ignores_stress = ignores_stress
        if arrays:
            potential.training_keys = checked(arrays, "training_keys", (None,), "i")
            vars(potential).update({name: dict(own or {}) for name, own in facts.items()})
            potential._restore(
                GMPModel.from_arrays(descriptor, potential._shape, potential.hidden, arrays), arrays
            )
        return potential

    # A subclass that holds more than the network extends the next four.

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments of the constructor, as JSON types."""
        return {
            "descriptor": self.descriptor.todict(),
            "hidden": list(self.hidden),
            "reference_energies": self._given,
            "seed": self.seed,
            "size": self.size,
            "fixed_features": self.fixed_features,
        }

    def _arrays(self) -> dict[str, np.ndarray]:
        """Return everything that was fitted."""
        return self.model.arrays()

    def _conclude(self, model: GMPModel, structures: Sequence[TrainingBatch], budget: Budget) -> None:
        """Take a network that was just trained on these structures."""
        self._adopt(model)

    def _restore(self, model: GMPModel, arrays: dict[str, np.ndarray]) -> None:
        """Take a network from a file that held these arrays."""
        self._adopt(model)

    def _adopt(self, model: GMPModel) -> None:
        self._model = model
        self.elements = frozenset(model.elements.tolist())
        self.held_out = None
        self.pulay = model.pulay
        digest = hashlib.sha256()
        for values in self._arrays().values():
            digest.update(values.tobytes())
        self.fingerprint = digest.hexdigest()


def recentre(potential: GMPPotential, frames: Sequence[Atoms]) -> None:
    """Refit the energy of each element to these frames, such as the real ones among its labels."""
    structures = _structures(potential, frames)
    potential._adopt(
        potential.model.extended(structures, dict.fromkeys(potential.lone_elements, 0.0))
    )


def reset_limits(potential: GMPPotential, frames: Sequence[Atoms]) -> None:
    """Set the safety limits outside all these frames, after a last fit that saw only some."""
    structures = _structures(potential, frames)
    given = {atomic_numbers[symbol]: energy for symbol, energy in potential._given.items()}
    potential._adopt(potential.model.bounded(structures).with_lone_atoms(structures, given))


def _structures(potential: GMPPotential, frames: Sequence[Atoms]) -> list[TrainingBatch]:
    cutoff = potential.descriptor.cutoff
    return [TrainingBatch.of(example, cutoff) for example in training_examples(frames).values()]


def default_descriptor(size: str, fixed: bool = False, **changes: Any) -> GMPDescriptor:
    """Return the descriptor that a potential of this size has unless it is given one."""
    orders: dict[str, Any] = {} if fixed else {"orders": range(SHAPES[size].orders)}
    return GMPDescriptor(**orders | changes)


def _check_hidden(hidden: Sequence[int]) -> None:
    if len(hidden) > MOST_LAYERS:
        raise InputError(f"hidden may have {MOST_LAYERS} layers at most, not {len(hidden)}")
    if not len(hidden) or not all(width in range(1, MOST_UNITS + 1) for width in hidden):
        raise InputError(f"hidden must be one or more widths from 1 to {MOST_UNITS}, not {hidden}")
    weights = sum(int(before) * int(after) for before, after in pairwise(hidden))
    if weights > MOST_WEIGHTS:
        raise InputError(
            f"hidden may have {MOST_WEIGHTS:,} weights between its layers at most, not {weights:,}"
        )


def _check_isolated_atoms(examples: Sequence[Example], given: Mapping[int, float]) -> None:
    lone = {int(own.atoms.numbers[0]): own.energy for own in examples if is_free_atom(own.atoms)}
    energies = np.array([example.energy for example in examples])
    check_binding([example.atoms.numbers for example in examples], energies, lone | dict(given))


def _default_steps(
    per_epoch: float, atoms_per_step: float, shape: InputShape | None, frames: Sequence[Atoms]
) -> int:
    if shape is None:
        return int(np.clip(DEFAULT_EPOCHS * per_epoch, *DEFAULT_STEPS))
    most = shape.atom_steps / max(atoms_per_step, ATOMS_PER_BATCH)
    solid = any(atoms.pbc.any() for atoms in frames)
    most *= 1 if solid else 1.25  # molecules have fewer pairs
    epochs = shape.epochs * (SOLID_SHARE if solid else 1)
    return int(np.clip(epochs * per_epoch, DEFAULT_STEPS[0], max(most, DEFAULT_STEPS[0])))


def predictions(
    model: GMPModel, frames: Sequence[Atoms], pairs: Pairs, device: str = "cpu"
) -> list[Prediction]:
    """Evaluate structures whose ``pairs`` number the atoms through all of them."""
    numbers = np.concatenate([atoms.numbers for atoms in frames])
    reusable = pairs if len(frames) == 1 and model.inputs.descriptor.cutoff >= REACH else None
    results = _by_frame(frames, *model.evaluate(numbers, pairs, device), reusable)
    if model.pulay:
        for atoms, result in zip(frames, results, strict=True):
            if result.stress is not None:
                result.stress[:] += model.pulay.of(atoms)
    return results


def _by_frame(frames: Sequence[Atoms], *values: Any) -> list[Prediction]:
    energies, latents, forces, virials, reusable = values
    results = []
    spans = atom_rows(frames)
    totals = np.add.reduceat(energies, [rows.start for rows in spans]).tolist()
    for atoms, rows, total in zip(frames, spans, totals, strict=True):
        stress = None
        if has_stress(atoms):
            stress = full_3x3_to_voigt_6_stress(virials[rows].sum(axis=0)) / atoms.cell.volume
        results.append(
            Prediction(total, latents[rows], forces[rows], energies[rows], stress, reusable)
        )
    return results
