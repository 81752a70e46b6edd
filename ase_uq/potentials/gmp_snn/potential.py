"""`GMPPotential`, the built-in potential: Gaussian multipole (GMP) features and one network.

This module holds the public class, which checks the arguments, sets up a fit and saves the result.
The weights and the energy are in `model`, and the stages of a fit are in `fitting`.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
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
from ase_uq.potentials.gmp_snn.fitting import STRESS_TRIAL, GMPFit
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

# Limits on ``hidden``, so that neither a typing error nor a model file can exhaust the memory.
MAX_HIDDEN_LAYERS = 16
MAX_LAYER_WIDTH = 4096
MAX_HIDDEN_WEIGHTS = 2**22
_DATA_ATTRIBUTES = ("electronic_state", "level_of_theory")
"""The attributes that describe the training data, and are saved with the constructor's."""


@dataclass(frozen=True)
class FitDefaults:
    """The batch size and budget where the user gives none. The values were set by hand."""

    atoms_per_batch: int = 128
    """About this many atoms make a batch, if the labels have forces."""
    min_batch_size: int = 2
    """The fewest structures in such a batch."""
    energy_only_batch_size: int = 32
    """Structures in a batch, if the labels have no forces."""
    energy_only_cost: float = 0.5
    """The cost of an atom in a step without forces, relative to one with forces."""
    min_steps: int = 1500
    """The shortest default fit."""
    fixed_feature_epochs: int = 200
    """Passes over the data with fixed features. `InputShape` has those for learned features."""
    fixed_feature_max_steps: int = 15_000
    """The longest default fit with fixed features."""
    solid_epoch_share: float = 0.15
    """Solids get this share of the passes that molecules get. With more passes, a fit learns what
    k-points and distant atoms add to the labels. That raised the validation error of each solid
    tried by a sixth."""
    molecule_step_factor: float = 1.25
    """Molecules may take this many times the steps of solids, since they have fewer pairs."""
    seconds_after_interrupt: float = 1.0
    """The time that a subclass gets to fit its other parts after Ctrl-C."""


@dataclass(frozen=True)
class RetrainingDefaults:
    """The budget and learning rate of `GMPPotential.retrain`. The values were set by hand."""

    steps_per_frame: int = 5
    """Steps for each labelled frame, within the next two limits."""
    min_steps: int = 150
    """The shortest default retraining."""
    max_steps: int = 2500
    """The longest default retraining."""
    restart_factor: int = 2
    """A restart from new weights gets this many times the steps."""
    few_frames: int = 4
    """With no more frames than this, a restart gets no extra steps."""
    learning_rate: float = 0.003
    """The learning rate when going on from the present weights."""
    large_set_learning_rate: float = 0.0015
    """The rate for a large set. A short run sees each frame too seldom to undo what it disturbs."""
    large_set_frames: int = 2000
    """A set with more frames than this is large."""


FIT_DEFAULTS = FitDefaults()
RETRAINING = RetrainingDefaults()


class GMPPotential(Potential):
    """A fast local potential that trains in minutes.

    It is GMP with a single neural network for all elements (Lei and Medford, arXiv:2102.02390). It
    adds radial functions that are learned for each pair of elements, four-body invariants, and a
    short-range repulsive core.

    Parameters
    ----------
    descriptor
        Gives the cutoff, the orders, and the radial functions that learning starts from. The
        default is ``GMPDescriptor()``, with orders up to 4 (5 for the large size).
    hidden
        Widths of the hidden layers. The last gives the latents, which describe each atom for the
        error bars.
    reference_energies
        eV by symbol: the energies of lone atoms. Other elements get a fitted zero.
    seed
        Fixes the first weights, the validation split and the order of batches.
    size
        ``"large"`` is more accurate, and several times slower to train and to run.
    fixed_features
        Use the descriptor's features as they are, with nothing learned in them. A descriptor in a
        form of the GMP paper (``"norm"``, ``"squared"`` or ``smooth=False``) always has fixed
        features.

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
    # Its saved state determines all its results.
    stored_whole = True
    # The options of `retrain` for the many small rounds of learning during MD.
    brief_retraining = MappingProxyType({"max_steps": 100})
    _dropout = 0.0
    """The share of the hidden units that is dropped in training. `DropoutPotential` sets it."""
    _network_share = 1.0
    """The share of a time limit that trains the network. The rest is for `_finish_fit`."""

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
        self._given_energies = _checked_reference_energies(reference_energies or {})
        self.lone_elements = frozenset(atomic_numbers[symbol] for symbol in self._given_energies)
        self.history: list[dict[str, float]] = []
        """The step and validation loss at each checkpoint of the last fit."""
        self.ignores_stress = False
        """Whether a fit found its stress labels at odds with the energies, and left them out."""
        self._model: GMPModel | None = None
        self.pair_range = self.descriptor.cutoff
        self._neighbors = NeighborList(self.pair_range)

    @property
    def model(self) -> GMPModel:
        """The trained weights and tables. Reading it before a fit raises `NotFittedError`."""
        if self._model is None:
            raise NotFittedError(f"this {type(self).__name__} is not trained yet; call fit first")
        return self._model

    @property
    def reference_energies(self) -> dict[str, float]:
        """Each element's energy zero in eV, by symbol: as given, or else as fitted."""
        fitted = {
            chemical_symbols[number]: float(self.model.baseline[number])
            for number in self.elements or ()
        }
        return fitted | self._given_energies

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
            Structures in each step. The default is about 128 atoms, or 32 structures without
            forces.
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
        total_budget = Budget(max_steps, max_seconds, progress)
        deadline = time.monotonic() + (max_seconds or 0) * self._network_share
        check_positive(
            batch_size=batch_size, learning_rate=learning_rate, energy_weight=energy_weight
        )
        _check_fraction_and_weights(validation_fraction, weight_decay, force_weight, stress_weight)
        usable = training_examples(frames)
        examples = list(usable.values())
        atoms = [example.atoms for example in examples]
        emphasised = rows_among(usable, emphasis)
        state, level = self._check_labels(examples, warm_start, has_emphasis=bool(emphasised))
        structures = self._training_structures(usable)

        rng = np.random.default_rng(self.seed)
        training, validation = hold_out(structures, emphasised, validation_fraction, rng)
        if warm_start and self.ignores_stress:
            stress_weight = 0.0
        with_forces = force_weight > 0 and any(example.forces is not None for example in examples)
        with_stress = stress_weight > 0 and any(example.stress is not None for example in examples)
        size = min(batch_size or _default_batch_size(atoms, with_forces), len(training))
        if max_steps is None and max_seconds is None:
            max_steps = _default_steps(self._shape, atoms, len(training), size, with_forces)

        continues = warm_start and self._model is not None
        start = self._starting_model(training, continues, with_forces, rng)
        sources: list[Sequence[TrainingBatch]] = [training, [structures[i] for i in emphasised]]
        # Computing every feature first pays only if the budget passes the data more than once.
        several_passes = (max_steps or np.inf) * size > len(training)
        energies_only = not (with_forces or with_stress)
        if several_passes and energies_only and isinstance(start.inputs, InputMap):
            sources = [with_features(source, start.inputs) for source in sources]
        batches = map(TrainingBatch.join, endless_draws(sources[0], sources[1], size, rng))
        fitting = GMPFit(start, batches, validation, self._dropout, device, self.seed)
        keys = structure_keys(atoms)
        if warm_start and self.training_keys is not None:
            keys = np.concatenate([keys, self.training_keys])

        def keep_result(remaining_budget: Budget) -> None:
            self.history = fitting.history
            self.electronic_state = state
            self.training_keys = np.unique(keys)
            self.level_of_theory = level
            self.ignores_stress = fitting.dropped_stress or (warm_start and self.ignores_stress)
            model = self._with_safety_limits(fitting.model, structures)
            self._finish_fit(model, structures, remaining_budget)

        # The rest of the time is for a trial without the stress, which tests those labels.
        main_share = 1 - STRESS_TRIAL.budget_share if with_stress else 1.0
        budget = Budget(max_steps, _seconds_left(max_seconds, deadline, main_share), progress)
        schedule = Schedule(
            budget, learning_rate, weight_decay, energy_weight, force_weight, stress_weight
        )
        try:
            with interruptible():
                tracker = PulayTracker(examples, structures, start.pulay) if with_stress else None
                fitting.run(schedule, tracker, continues)
                if with_stress:
                    seconds = _seconds_left(max_seconds, deadline, 1.0)
                    fitting.try_without_stress(schedule, training, seconds)
        except KeyboardInterrupt:
            if fitting.history or fitting.dropped_stress:
                keep_result(Budget(None, FIT_DEFAULTS.seconds_after_interrupt, progress))
            raise
        keep_result(total_budget)
        return self

    def _given_by_number(self) -> dict[int, float]:
        """Return the reference energies that the user gave, in eV by atomic number."""
        return {atomic_numbers[symbol]: energy for symbol, energy in self._given_energies.items()}

    def _check_labels(
        self, examples: list[Example], warm_start: bool, has_emphasis: bool
    ) -> tuple[dict[str, Any] | None, dict[str, str] | None]:
        """Refuse labels that do not belong together; return their electronic state and theory."""
        with_energy = [examples[row] for row in rows_with_energy(examples, "training")]
        _check_isolated_atoms(with_energy, self._given_by_number())
        atoms = [example.atoms for example in examples]
        state = check_one_state(self.electronic_state if warm_start else None, training=atoms)
        earlier_level = self.level_of_theory if warm_start else None
        # Emphasised labels come from active learning, and so from one reference code, however
        # unusual their energies are.
        level = check_one_level(atoms, earlier_level, by_energy=not has_emphasis)
        return state, level

    def _training_structures(self, examples: Mapping[int, Example]) -> list[TrainingBatch]:
        """Build each example's neighbour list. An error names the frame by its key."""
        structures = []
        for index, example in examples.items():
            with naming(f"training frame {index}"):
                for number in set(example.atoms.numbers.tolist()):
                    self.descriptor.densities[number]  # raises if the element has no density
                structures.append(TrainingBatch.of(example, self.descriptor.cutoff))
        return structures

    def _starting_model(
        self,
        training: Sequence[TrainingBatch],
        continues: bool,
        with_forces: bool,
        rng: np.random.Generator,
    ) -> GMPModel:
        """Return the present model if training ``continues``, and else one with random weights."""
        given = self._given_by_number()
        if continues:
            return self.model.extended(training, given)
        return GMPModel.untrained(
            self.descriptor, self._shape, self.hidden, training, given, with_forces, rng
        )

    def _with_safety_limits(self, model: GMPModel, structures: Sequence[TrainingBatch]) -> GMPModel:
        """Place the energy limits, repulsive core and isolated-atom term outside these data."""
        return model.bounded(structures).with_lone_atoms(structures, self._given_by_number())

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        """Train briefly on all frames, with emphasis on the ``new``; see `Potential.retrain`."""
        # No validation split: the present weights have seen it, and it lacks the new chemistry.
        defaults: dict[str, Any] = {"validation_fraction": 0.0}
        if "max_seconds" not in options:
            steps = RETRAINING.steps_per_frame * len(frames)
            defaults["max_steps"] = int(np.clip(steps, RETRAINING.min_steps, RETRAINING.max_steps))
        options = defaults | options
        if not restart:
            is_large = len(frames) > RETRAINING.large_set_frames
            rate = RETRAINING.large_set_learning_rate if is_large else RETRAINING.learning_rate
            options.setdefault("learning_rate", rate)
        elif options.get("max_steps") and len(frames) > RETRAINING.few_frames:
            options["max_steps"] *= RETRAINING.restart_factor
        self.fit(frames, **options, warm_start=not restart, emphasis=new)

    def predict(self, atoms: Atoms) -> Prediction:
        """Return the energy, forces, stress, per-atom energies and latents of one structure."""
        return predictions(self.model, [atoms], self._neighbors.pairs(atoms))[0]

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        """Evaluate several structures in one batch, with the network on ``device``."""
        if bypasses_predict(self, "predict_all"):
            return super().predict_all(frames, device)
        return predictions(self.model, frames, all_pairs(frames, self.descriptor.cutoff), device)

    def along_latents(self, atoms: Atoms, weights: np.ndarray) -> Prediction:
        """Differentiate the sum of ``weights`` (N, D) times latents as if it were an energy."""
        model = self.model
        pairs = self._neighbors.pairs(atoms)
        energies, latents, forces, virials = model.along_latents(atoms.numbers, pairs, weights)
        return _by_frame([atoms], energies, latents, forces, virials, None)[0]

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return each structure's latents (N, D), which are the last hidden activations."""
        if bypasses_predict(self, "all_latents"):
            return super().all_latents(frames)
        return self._by_structure(
            frames, lambda numbers, pairs: self.model.forward(numbers, pairs).latents
        )

    def all_features(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return each structure's features (N, F), from which the network's inputs are made."""
        return self._by_structure(
            frames, lambda numbers, pairs: self.model.inputs.expand(numbers, pairs).features
        )

    def _by_structure(
        self, frames: Sequence[Atoms], compute: Callable[[np.ndarray, Pairs], np.ndarray]
    ) -> list[np.ndarray]:
        """Compute per-atom values for all frames at once, and split them by frame."""
        numbers = np.concatenate([atoms.numbers for atoms in frames])
        values = compute(numbers, all_pairs(frames, self.descriptor.cutoff))
        return [values[rows] for rows in atom_rows(frames)]

    def state(self) -> State:
        """Return the settings and, once it is trained, the arrays for a model file."""
        settings = self._arguments() | {name: getattr(self, name) for name in _DATA_ATTRIBUTES}
        settings["ignores_stress"] = self.ignores_stress
        if self._model is None:
            return settings, {}
        return settings, self._arrays() | {"training_keys": np.asarray(self.training_keys)}

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        """Rebuild the potential from what `state` returned."""
        options = dict(settings)
        descriptor = GMPDescriptor.fromdict(settings["descriptor"])
        options["descriptor"] = descriptor
        facts = {name: options.pop(name) for name in _DATA_ATTRIBUTES}
        ignores_stress = bool(options.pop("ignores_stress"))
        potential = cls(**options)
        potential.ignores_stress = ignores_stress
        if arrays:
            potential.training_keys = checked(arrays, "training_keys", (None,), "i")
            for name, value in facts.items():
                setattr(potential, name, dict(value or {}))
            model = GMPModel.from_arrays(descriptor, potential._shape, potential.hidden, arrays)
            potential._restore(model, arrays)
        return potential

    # A subclass that holds more than the network extends the next four methods.

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments of the constructor, as JSON types."""
        return {
            "descriptor": self.descriptor.todict(),
            "hidden": list(self.hidden),
            "reference_energies": self._given_energies,
            "seed": self.seed,
            "size": self.size,
            "fixed_features": self.fixed_features,
        }

    def _arrays(self) -> dict[str, np.ndarray]:
        """Return everything that was fitted."""
        return self.model.arrays()

    def _finish_fit(
        self, model: GMPModel, structures: Sequence[TrainingBatch], budget: Budget
    ) -> None:
        """Take a model that was just trained. A subclass fits its other parts in ``budget``."""
        self._adopt(model)

    def _restore(self, model: GMPModel, arrays: dict[str, np.ndarray]) -> None:
        """Take a network from a file that held these arrays."""
        self._adopt(model)

    def _adopt(self, model: GMPModel) -> None:
        """Make this the model that predicts, and update the fingerprint and all that follows it."""
        self._model = model
        self.elements = frozenset(model.elements.tolist())
        self.held_out = None
        self.pulay = model.pulay
        digest = hashlib.sha256()
        for values in self._arrays().values():
            digest.update(values.tobytes())
        self.fingerprint = digest.hexdigest()


def refit_reference_energies(potential: GMPPotential, frames: Sequence[Atoms]) -> None:
    """Refit each element's reference energy to these frames, except those that the user gave."""
    structures = _structures(potential, frames)
    unchanged = dict.fromkeys(potential.lone_elements, 0.0)
    potential._adopt(potential.model.extended(structures, unchanged))


def reset_safety_limits(potential: GMPPotential, frames: Sequence[Atoms]) -> None:
    """Place the energy limits, repulsive core and isolated-atom term outside all these frames.

    That is needed after a last fit which saw only some of them.
    """
    structures = _structures(potential, frames)
    potential._adopt(potential._with_safety_limits(potential.model, structures))


def _structures(potential: GMPPotential, frames: Sequence[Atoms]) -> list[TrainingBatch]:
    """Return the usable labelled frames with their neighbour lists."""
    cutoff = potential.descriptor.cutoff
    return [TrainingBatch.of(example, cutoff) for example in training_examples(frames).values()]


def default_descriptor(size: str, fixed: bool = False, **changes: Any) -> GMPDescriptor:
    """Return the descriptor that a potential of this size has unless it is given one.

    ``fixed`` asks for that of fixed features, and ``changes`` go to `GMPDescriptor`.
    """
    orders: dict[str, Any] = {} if fixed else {"orders": range(SHAPES[size].orders)}
    return GMPDescriptor(**orders | changes)


def _check_hidden(hidden: Sequence[int]) -> None:
    """Refuse hidden layers that are too many or too wide."""
    if len(hidden) > MAX_HIDDEN_LAYERS:
        raise InputError(f"hidden may have {MAX_HIDDEN_LAYERS} layers at most, not {len(hidden)}")
    if not len(hidden) or not all(width in range(1, MAX_LAYER_WIDTH + 1) for width in hidden):
        raise InputError(
            f"hidden must be one or more widths from 1 to {MAX_LAYER_WIDTH}, not {hidden}"
        )
    weights = sum(int(before) * int(after) for before, after in pairwise(hidden))
    if weights > MAX_HIDDEN_WEIGHTS:
        raise InputError(
            f"hidden may have {MAX_HIDDEN_WEIGHTS:,} weights between its layers at most, "
            f"not {weights:,}"
        )


def _checked_reference_energies(energies: Mapping[str, float]) -> dict[str, float]:
    """Return the energies as floats, after refusing unknown symbols and non-finite values."""
    given = {symbol: float(value) for symbol, value in energies.items()}
    for symbol, energy in given.items():
        if symbol not in atomic_numbers or not np.isfinite(energy):
            raise InputError(f"reference_energies maps a symbol to eV, not {symbol!r} to {energy}")
    return given


def _check_fraction_and_weights(validation_fraction: float, *weights: float) -> None:
    if not (0 <= validation_fraction < 1 and min(weights) >= 0):
        raise InputError("validation_fraction must be in [0, 1), and no weight negative")


def _check_isolated_atoms(examples: Sequence[Example], given: Mapping[int, float]) -> None:
    """Refuse isolated-atom energies, labelled or ``given``, with another zero than the data's."""
    isolated = {
        int(example.atoms.numbers[0]): example.energy
        for example in examples
        if is_free_atom(example.atoms)
    }
    numbers = [example.atoms.numbers for example in examples]
    energies = np.array([example.energy for example in examples])
    check_binding(numbers, energies, isolated | dict(given))


def _seconds_left(max_seconds: float | None, deadline: float, share: float) -> float | None:
    """Return this share of the time until the deadline, or None if the fit has no time limit."""
    if max_seconds is None:
        return None
    return share * max(deadline - time.monotonic(), 1e-3)  # a `Budget` must be above zero


def _default_batch_size(frames: Sequence[Atoms], with_forces: bool) -> int:
    if not with_forces:
        return FIT_DEFAULTS.energy_only_batch_size
    mean_atoms = np.mean([len(atoms) for atoms in frames])
    return max(FIT_DEFAULTS.min_batch_size, round(FIT_DEFAULTS.atoms_per_batch / mean_atoms))


def _default_steps(
    shape: InputShape | None,
    frames: Sequence[Atoms],
    training_count: int,
    batch_size: int,
    with_forces: bool,
) -> int:
    """Return the default length of a fit. ``shape`` is None for fixed features."""
    steps_per_epoch = training_count / batch_size
    min_steps = FIT_DEFAULTS.min_steps
    if shape is None:
        steps = FIT_DEFAULTS.fixed_feature_epochs * steps_per_epoch
        return int(np.clip(steps, min_steps, FIT_DEFAULTS.fixed_feature_max_steps))
    atoms_per_step = float(np.mean([len(atoms) for atoms in frames])) * batch_size
    if not with_forces:
        atoms_per_step *= FIT_DEFAULTS.energy_only_cost
    # ``atom_steps`` limits the atoms in a batch times the number of steps.
    max_steps = shape.atom_steps / max(atoms_per_step, FIT_DEFAULTS.atoms_per_batch)
    epochs: float = shape.epochs
    if any(atoms.pbc.any() for atoms in frames):
        epochs *= FIT_DEFAULTS.solid_epoch_share
    else:
        max_steps *= FIT_DEFAULTS.molecule_step_factor
    return int(np.clip(epochs * steps_per_epoch, min_steps, max(max_steps, min_steps)))


def predictions(
    model: GMPModel, frames: Sequence[Atoms], pairs: Pairs, device: str = "cpu"
) -> list[Prediction]:
    """Evaluate structures whose ``pairs`` number the atoms through all of them."""
    numbers = np.concatenate([atoms.numbers for atoms in frames])
    # The error bars can reuse the neighbour list of a single structure, if it reaches far enough.
    reusable = pairs if len(frames) == 1 and model.inputs.descriptor.cutoff >= REACH else None
    energies, latents, forces, virials = model.evaluate(numbers, pairs, device)
    results = _by_frame(frames, energies, latents, forces, virials, reusable)
    if model.pulay:
        for atoms, result in zip(frames, results, strict=True):
            if result.stress is not None:
                result.stress[:] += model.pulay.of(atoms)
    return results


def _by_frame(
    frames: Sequence[Atoms],
    energies: np.ndarray,
    latents: np.ndarray,
    forces: np.ndarray,
    virials: np.ndarray,
    pairs: Pairs | None,
) -> list[Prediction]:
    """Split per-atom results of several structures into one `Prediction` for each."""
    results = []
    spans = atom_rows(frames)
    totals = np.add.reduceat(energies, [rows.start for rows in spans]).tolist()
    for atoms, rows, total in zip(frames, spans, totals, strict=True):
        stress = None
        if has_stress(atoms):
            stress = full_3x3_to_voigt_6_stress(virials[rows].sum(axis=0)) / atoms.cell.volume
        results.append(
            Prediction(total, latents[rows], forces[rows], energies[rows], stress, pairs)
        )
    return results
