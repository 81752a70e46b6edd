"""Setting up a run folder from a model and its data, or checking that it belongs to them.

A new folder gets the initial training and calibration structures, the first model (that of round
0), and the learner's settings. Those hold hashes of the data and of the model, by which a resumed
run is recognised.

A potential that ``needs_offsets`` was trained elsewhere, so its training data are not asked for.
One that `becomes_a_base` is a pretrained network, which learns by having a copy tuned.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.example import Example, is_left_out
from ase_uq.data.labels import as_examples, with_results
from ase_uq.data.splitting import split
from ase_uq.errors import AseUqWarning, InputError, RunFolderError
from ase_uq.learning.first_model import first_model
from ase_uq.learning.run import TRAINING_FAILED, becomes_a_base, digest, learning_form
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING, RunFolder
from ase_uq.potentials.base import Trainable, as_trainable
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.potentials.probes import faithful_copy
from ase_uq.potentials.training.budget import check_positive
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.calibrating import check_alike
from ase_uq.uncertainty.conformal.quantile import scores_needed

DEFAULT_SETTINGS: dict[str, Any] = {"fit_options": {}, "calibration_share": 0.25, "seed": 0}
"""What a new run uses for the arguments of `ActiveLearner` that were left out."""
MISSING_TRAINING_MESSAGE = (
    "pass the structures that the model was trained on as training= (--training); "
    "retraining without them would forget them"
)
MISSING_CALIBRATION_MESSAGE = (
    "pass the labelled calibration structures as calibration= (--calibration); "
    "each retrained model is calibrated on them again"
)


def start(
    folder: RunFolder,
    calculator: UncertainCalculator | None,
    training: Iterable[Atoms] | None,
    calibration: Iterable[Atoms] | None,
    settings: dict[str, Any],
    needs_data: bool,
) -> None:
    """Set up a new folder, or check that an existing one belongs to these arguments.

    ``settings`` are the learner's, with None for those that the user left out. ``needs_data`` says
    whether a trained model must come with its labelled structures.
    """
    given = {TRAINING: training, CALIBRATION: calibration}
    examples = {role: _checked_examples(given[role], role) for role in given}
    frames = {role: [_as_stored_frame(example) for example in examples[role]] for role in given}
    for role in given:
        if given[role] is not None:
            settings[role] = digest(frames[role], (example.energy for example in examples[role]))
    if calculator is not None:
        settings["model"] = "#" + calculator.potential.fingerprint
        settings |= vars(calculator.settings)
    if folder.section("learner"):
        _check_existing_run(folder, settings)
    else:
        _create_run(folder, calculator, frames, settings, needs_data)


def _check_existing_run(folder: RunFolder, settings: dict[str, Any]) -> None:
    """Refuse settings that differ from the stored ones, or a folder that has lost its data."""
    with folder.open():
        failure_marker = folder.round_path(len(folder.records) + 1) / TRAINING_FAILED
        folder.agree("learner", settings, free=["fit_options"] if failure_marker.exists() else [])
        for role in (TRAINING, CALIBRATION):
            path = folder.path / f"initial-{role}.traj"
            if not path.exists() and folder.settings["learner"][role] != digest([]):
                raise RunFolderError(
                    f"{path} is missing, and the run would forget those structures. Put it back"
                )


def _create_run(
    folder: RunFolder,
    calculator: UncertainCalculator | None,
    frames: dict[str, list[Atoms]],
    settings: dict[str, Any],
    needs_data: bool,
) -> None:
    """Make the first model, and store it with the settings and with the ``frames`` of each role."""
    stated = {name: value for name, value in settings.items() if value is not None}
    settings = DEFAULT_SETTINGS | stated
    if calculator and calculator.potential.trained and calculator.potential.needs_offsets:
        frames = _with_a_training_set(frames, calculator.settings.alpha, settings["seed"])
    if calculator and not (needs_data or frames[CALIBRATION]):
        check_alike(calculator.potential, training=frames[TRAINING])
        first = calculator  # the bars that it came with serve until the guard's first stop
    else:
        first = _first_model(calculator, frames[TRAINING], frames[CALIBRATION], settings)
    # Every hash begins with "#".
    hashes_of_nothing = {TRAINING: digest([]), CALIBRATION: digest([]), "model": "#"}
    settings = hashes_of_nothing | vars(first.settings) | settings
    with folder.open():
        if not folder.section("learner"):
            for role in frames:
                folder.store_initial(role, frames[role])
            folder.initial = frames
            folder.round_path(0).mkdir(parents=True, exist_ok=True)
            first.save(folder.round_path(0) / "model.uq")
        folder.agree("learner", settings)


def _with_a_training_set(
    frames: dict[str, list[Atoms]], alpha: float, seed: int
) -> dict[str, list[Atoms]]:
    """If there is no training set, split one off from the calibration structures.

    This is for a pretrained model, whose training data are not at hand. It takes up to half of the
    structures, and leaves enough to calibrate at ``alpha``.
    """
    count = len(frames[CALIBRATION])
    spare = min(count // 2, count - scores_needed(alpha))
    if frames[TRAINING] or spare <= 0:
        return frames
    share = spare / count
    training, calibration = split(frames[CALIBRATION], (share, 1 - share), seed=seed)
    return {TRAINING: training, CALIBRATION: calibration}


def _first_model(
    calculator: UncertainCalculator | None,
    training: list[Atoms],
    calibration: list[Atoms],
    settings: dict[str, Any],
) -> UncertainCalculator:
    """Return the model of round 0, trained and calibrated as far as the initial data allow."""
    calculator = calculator or UncertainCalculator(GMPPotential(seed=settings["seed"]))
    # Such a model serves only searches, and is never retrained.
    if "cannot_learn" in settings:
        return calculator
    if training and becomes_a_base(calculator.potential):
        return first_model(
            calculator.potential,
            calculator.settings,
            training,
            calibration,
            seed=settings["seed"],
            fit_options=settings["fit_options"],
        )
    potential = faithful_copy(calculator.potential)
    first = UncertainCalculator(potential, **vars(calculator.settings))
    check_alike(potential, training=training, calibration=calibration)
    if not potential.needs_offsets and not training:
        raise InputError(MISSING_TRAINING_MESSAGE)
    if training and not potential.trained:
        potential.retrain(training, [], restart=True, **settings["fit_options"])
    if calculator.calibrated and _was_calibrated_on(calculator, training, calibration):
        return calculator
    if (
        training
        and not calibration
        and potential.held_out
        and len(training) >= scores_needed(first.settings.alpha)
    ):
        first.calibrate(training)  # on the residuals of its cross-validation
    elif training and calibration:
        first.calibrate(calibration, training)
    elif becomes_a_base(potential):
        return calculator
    elif calculator.calibrated:
        raise InputError(MISSING_CALIBRATION_MESSAGE)
    return first


def why_it_cannot_learn(calculator: UncertainCalculator) -> str | None:
    """Return why a model that comes without its data cannot be retrained, or None if it can."""
    if becomes_a_base(calculator.potential):
        return None
    if not isinstance(calculator.potential, Trainable):
        return f"{type(calculator.potential).__name__} cannot be trained, so it cannot learn"
    if not calculator.potential.needs_offsets:
        return MISSING_TRAINING_MESSAGE
    return MISSING_CALIBRATION_MESSAGE if calculator.calibrated else None


def _was_calibrated_on(
    calculator: UncertainCalculator, training: list[Atoms], calibration: list[Atoms]
) -> bool:
    """Tell whether a calibration was made with just these structures, and need not be repeated."""
    existing = calculator.calibration
    return bool(
        calibration
        and not existing.grouping
        and set(existing.keys) == set(structure_keys(calibration))
        and np.array_equal(existing.training.keys, structure_keys(training))
    )


def check_fit_options(options: Mapping[str, Any], calculator: UncertainCalculator | None) -> None:
    """Refuse a misspelt or invalid fit option, before any label is paid for."""
    potential = learning_form(calculator.potential) if calculator else GMPPotential()
    allowed = as_trainable(potential).fit_options()
    unknown = options.keys() - allowed
    if unknown:
        raise InputError(
            f"unknown fit option {min(unknown)!r}; there are {', '.join(sorted(allowed))}"
        )
    positive = ("max_steps", "max_seconds", "batch_size", "learning_rate")
    check_positive(**{name: options.get(name) for name in positive})
    if "max_seconds" in options:
        warnings.warn(
            "with max_seconds a resumed run does not repeat exactly; prefer max_steps",
            AseUqWarning,
            stacklevel=3,
        )


def _checked_examples(frames: Iterable[Atoms] | None, role: str) -> list[Example]:
    """Return the labelled structures as examples, without those that are marked as left out."""
    if frames is None:
        return []
    # A text is passed on whole, so that `as_examples` can say what is wrong with it.
    listed = frames if isinstance(frames, str) else list(frames)
    examples = as_examples(listed, role) if listed else []  # type: ignore[arg-type]
    return [example for example in examples if not is_left_out(example.atoms)]


def _as_stored_frame(example: Example) -> Atoms:
    # The zeros on fixed atoms go back in, since a file holds no gaps. Each fit leaves them out.
    forces = None if example.forces is None else np.nan_to_num(example.forces)
    labels = {"energy": example.energy, "forces": forces, "stress": example.stress}
    return with_results(example.atoms, labels)
