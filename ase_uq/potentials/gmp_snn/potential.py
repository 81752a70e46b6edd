"""`GMPPotential`, the built-in potential: Gaussian multipole (GMP) features and one network.

This module holds the public class, which checks the arguments, runs a fit and saves the result.
The weights and the energy are in `model`. A fit is prepared in `setup`, and its stages are in
`fitting`.
"""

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

from ase_uq.data.composition import check_binding
from ase_uq.data.example import Example
from ase_uq.data.labels import naming, rows_among, rows_with_energy, training_examples
from ase_uq.data.theory import check_one_level
from ase_uq.errors import InputError, NotFittedError
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.potentials.base import Potential, Prediction, State, Supplied, bypasses_predict
from ase_uq.potentials.chunks import atom_rows
from ase_uq.potentials.gmp_snn.charges import FixedCharges, LearnedCharges, check_not_periodic
from ase_uq.potentials.gmp_snn.defaults import FIT_DEFAULTS, RETRAINING, default_batch_size
from ase_uq.potentials.gmp_snn.fitting import STRESS_TRIAL, GMPFit
from ase_uq.potentials.gmp_snn.learned_inputs import SHAPES, InputShape
from ase_uq.potentials.gmp_snn.long_range import (
    fit_with_formal_charges,
    has_parted_ions,
    screening_errors,
)
from ase_uq.potentials.gmp_snn.message_layer import MESSAGES
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.predicting import by_frame, predictions
from ase_uq.potentials.gmp_snn.pulay_tracker import PulayTracker
from ase_uq.potentials.gmp_snn.setup import Charges, FitSetup
from ase_uq.potentials.training.batches import TrainingBatch
from ase_uq.potentials.training.budget import Budget, check_positive
from ase_uq.potentials.training.trainer import Schedule
from ase_uq.runtime.interrupts import interruptible
from ase_uq.storage.arrays import checked
from ase_uq.structures.electronic_state import (
    check_one_state,
    is_neutral_atom,
    shared_state,
)
from ase_uq.structures.identity import structure_keys
from ase_uq.structures.neighbors import NeighborList, Pairs, all_pairs

# Limits on ``hidden``, so that neither a typing error nor a model file can exhaust the memory.
MAX_HIDDEN_LAYERS = 16
MAX_LAYER_WIDTH = 4096
MAX_HIDDEN_WEIGHTS = 2**22
_DATA_ATTRIBUTES = ("electronic_state", "level_of_theory")
"""The attributes that describe the training data, and are saved with the constructor's."""


class GMPPotential(Potential):
    """A fast potential that trains in minutes.

    It is GMP with a single neural network for all elements (Lei and Medford, arXiv:2102.02390). It
    adds radial functions that are learned for each pair of elements, four-body invariants, and a
    short-range repulsive core. If the training data hold several charges or spins, it sees those.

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
    message_layers
        1 lets the atoms pass one layer of messages. That is more accurate, and about half as fast.
    charges
        Fixed charges by symbol, in units of e, whose Coulomb energy is added at all distances. By
        default the data decide whether there is such a term, and an empty mapping rules it out.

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
    learns_states = True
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
        message_layers: int = 0,
        charges: Mapping[str, float] | None = None,
    ) -> None:
        if size not in SHAPES:
            raise InputError(f"size must be {' or '.join(map(repr, SHAPES))}, not {size!r}")
        self.descriptor = descriptor or default_descriptor(size, fixed_features)
        self.size = size
        published = self.descriptor.form != "products" or not self.descriptor.smooth
        self.fixed_features = bool(fixed_features) or published
        self._shape = _input_shape(self.descriptor, size, self.fixed_features, message_layers)
        self.message_layers = int(message_layers)
        self._given_charges = None if charges is None else _by_symbol(charges, "charges", "e")
        _check_hidden(hidden)
        self.hidden = tuple(int(width) for width in hidden)
        self.seed = int(seed)
        self._given_energies = _by_symbol(reference_energies or {}, "reference_energies", "eV")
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

        earlier = self._model if warm_start else None
        if warm_start and self.ignores_stress:
            stress_weight = 0.0
        with_forces = force_weight > 0 and any(example.forces is not None for example in examples)
        with_stress = stress_weight > 0 and any(example.stress is not None for example in examples)
        setup = FitSetup(
            self.descriptor,
            self._shape,
            self.hidden,
            self._given_by_number(),
            structures,
            emphasised,
            validation_fraction,
            batch_size or default_batch_size(atoms, with_forces),
            max_steps,
            has_time_limit=max_seconds is not None,
            with_forces=with_forces,
            with_stress=with_stress,
            several_states=state is None,
            earlier=earlier,
            dropout=self._dropout,
            device=device,
            seed=self.seed,
        )
        fitting = setup.fit_with(self._charges_for(structures, earlier))
        keys = structure_keys(atoms)
        if warm_start and self.training_keys is not None:
            keys = np.concatenate([keys, self.training_keys])

        def run(fit: GMPFit) -> GMPFit:
            # The rest of the time is for a trial without the stress, which tests those labels.
            main_share = 1 - STRESS_TRIAL.budget_share if with_stress else 1.0
            seconds = _seconds_left(max_seconds, deadline, main_share)
            weights = energy_weight, force_weight, stress_weight
            budget = Budget(fit.max_steps, seconds, progress)
            schedule = Schedule(budget, learning_rate, weight_decay, *weights)
            tracker = (
                PulayTracker(examples, fit.structures, fit.start.pulay) if with_stress else None
            )
            fit.run(schedule, tracker, trained=earlier is not None)
            if with_stress:
                fit.try_without_stress(schedule, _seconds_left(max_seconds, deadline, 1.0))
            return fit

        def keep_result(remaining_budget: Budget) -> None:
            self.history = fitting.history
            self.electronic_state = state
            self.training_keys = np.unique(keys)
            self.level_of_theory = level
            self.ignores_stress = fitting.dropped_stress or (warm_start and self.ignores_stress)
            model = self._with_safety_limits(fitting.model, structures)
            self._finish_fit(model, structures, remaining_budget)

        may_try_charges = self._given_charges is None and not (earlier or fitting.start.charges)
        try:
            with interruptible():
                run(fitting)
                if may_try_charges and max_seconds is None:
                    charged = fit_with_formal_charges(fitting, lambda q: run(setup.fit_with(q)))
                    fitting = charged or fitting
        except KeyboardInterrupt:
            if fitting.history or fitting.dropped_stress:
                keep_result(Budget(None, FIT_DEFAULTS.seconds_after_interrupt, progress))
            raise
        keep_result(total_budget)
        return self

    def _charges_for(
        self, structures: Sequence[TrainingBatch], earlier: GMPModel | None
    ) -> Charges:
        """Return the charges that a fit begins with: the user's, the earlier ones, or new ones."""
        frames = [structure.frames[0] for structure in structures]
        given = self._given_charges
        if given:
            lacking = {
                symbol for atoms in frames for symbol in atoms.symbols.species()
            } - given.keys()
            if lacking:
                raise InputError(f"charges has no value for {', '.join(sorted(lacking))}")
            charges = FixedCharges.of({atomic_numbers[key]: given[key] for key in given}, False)
            charges.check_balance(frames)
            return charges
        if earlier and earlier.charges:
            if isinstance(earlier.charges, LearnedCharges):
                check_not_periodic(frames)
            return earlier.charges
        are_molecules = not any(atoms.pbc.any() for atoms in frames)
        if given is None and are_molecules and has_parted_ions(structures):
            return LearnedCharges.random(self.hidden[-1], self.seed)
        return None

    def _given_by_number(self) -> dict[int, float]:
        """Return the reference energies that the user gave, in eV by atomic number."""
        return {atomic_numbers[symbol]: energy for symbol, energy in self._given_energies.items()}

    def _check_labels(
        self, examples: list[Example], warm_start: bool, has_emphasis: bool
    ) -> tuple[dict[str, Any] | None, dict[str, str] | None]:
        """Refuse labels that do not belong together.

        Return their one electronic state, or None if they have several, and their level of theory.
        """
        with_energy = [examples[row] for row in rows_with_energy(examples, "training")]
        _check_isolated_atoms(with_energy, self._given_by_number())
        atoms = [example.atoms for example in examples]
        earlier_state = self.electronic_state if warm_start else None
        if not self.learns_states:
            check_one_state(earlier_state, training=atoms)
        state = shared_state(earlier_state, atoms)
        if warm_start and self._model and self._model.states:
            state = None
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
        results = model.along_latents(atoms.numbers, pairs, weights, model.shares([atoms]))
        energies, latents, forces, virials = results
        return by_frame([atoms], energies, latents, forces, virials, None)[0]

    def foreign_state(self, atoms: Atoms) -> str | None:
        """Say why a model of several states does not know this one; see `Potential`."""
        return self.model.states.why_foreign(atoms) if self.model.states else None

    def far_field_errors(self, frames: Sequence[Atoms]) -> np.ndarray:
        """Return what an error in the screening of formal charges would add; see `Potential`."""
        return screening_errors(self.model, frames)

    def optional_parts(self) -> dict[str, Any]:
        """Describe its messages, its states and its long range, as far as it has any."""
        states = self._model.states.described() if self._model and self._model.states else []
        parts = {
            "message_layers": self.message_layers,
            "states": states,
            "long_range": self.long_range,
        }
        return {name: part for name, part in parts.items() if part}

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return each structure's latents (N, D), which are the last hidden activations."""
        if bypasses_predict(self, "all_latents"):
            return super().all_latents(frames)
        shares = self.model.shares(frames)
        return self._by_structure(
            frames, lambda numbers, pairs: self.model.forward(numbers, pairs, shares).latents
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
            "message_layers": self.message_layers,
            "charges": self._given_charges,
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
        self.geometry_only = not model.has_ions
        self.long_range = str(model.charges or "")
        digest = hashlib.sha256()
        for values in self._arrays().values():
            digest.update(values.tobytes())
        self.fingerprint = digest.hexdigest()


def refit_reference_energies(potential: GMPPotential, frames: Sequence[Atoms]) -> None:
    """Refit each element's reference energy to these frames, except those that the user gave."""
    assert potential.model.charges is None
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


def _input_shape(
    descriptor: GMPDescriptor, size: str, fixed_features: bool, message_layers: int
) -> InputShape | None:
    """Return the shape of the learned inputs, or None for fixed ones. Refuse what cannot be had."""
    if message_layers not in (0, 1):
        raise InputError(f"message_layers must be 0 or 1, not {message_layers!r}")
    if fixed_features and (size != "standard" or message_layers):
        argument = "message_layers=1" if message_layers else f"size={size!r}"
        raise InputError(f"{argument} needs learned features, and these are fixed")
    if message_layers and max(descriptor.orders) + 1 < MESSAGES.orders:
        raise InputError(
            f"message_layers=1 needs a descriptor with orders up to {MESSAGES.orders - 1}"
        )
    return None if fixed_features else SHAPES[size]._replace(message_layers=int(message_layers))


def _by_symbol(values: Mapping[str, float], name: str, unit: str) -> dict[str, float]:
    """Return an argument's values as floats, after refusing unknown symbols and non-numbers."""
    if not isinstance(values, Mapping):
        raise InputError(f"{name} maps a symbol to {unit}, and is no {type(values).__name__}")
    given = {symbol: float(value) for symbol, value in values.items()}
    for symbol, value in given.items():
        if symbol not in atomic_numbers or not np.isfinite(value):
            raise InputError(f"{name} maps a symbol to {unit}, not {symbol!r} to {value}")
    return given


def _check_fraction_and_weights(validation_fraction: float, *weights: float) -> None:
    if not (0 <= validation_fraction < 1 and min(weights) >= 0):
        raise InputError("validation_fraction must be in [0, 1), and no weight negative")


def _check_isolated_atoms(examples: Sequence[Example], given: Mapping[int, float]) -> None:
    """Refuse isolated-atom energies, labelled or ``given``, with another zero than the data's."""
    isolated = {
        int(example.atoms.numbers[0]): example.energy
        for example in examples
        if is_neutral_atom(example.atoms)
    }
    numbers = [example.atoms.numbers for example in examples]
    energies = np.array([example.energy for example in examples])
    check_binding(numbers, energies, isolated | dict(given))


def _seconds_left(max_seconds: float | None, deadline: float, share: float) -> float | None:
    """Return this share of the time until the deadline, or None if the fit has no time limit."""
    if max_seconds is None:
        return None
    return share * max(deadline - time.monotonic(), 1e-3)  # a `Budget` must be above zero
