"""Setting up a run folder from a model and its data, or checking that it belongs to them."""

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

DEFAULTS: dict[str, Any] = {"fit_options": {}, "calibration_share": 0.25, "seed": 0}
NO_TRAINING = (
    "pass the structures that the model was trained on as training= (--training); "
    "retraining without them would forget them"
)
NO_CALIBRATION = (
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
    """Set up a new folder, or check that an old one belongs to these arguments."""
    given = {TRAINING: training, CALIBRATION: calibration}
    data = {role: _checked(frames, role) for role, frames in given.items()}
    frames = {role: [_stored(example) for example in data[role]] for role in data}
    for role in (role for role in given if given[role] is not None):
        settings[role] = digest(frames[role], (example.energy for example in data[role]))
    if calculator is not None:
        settings["model"] = "#" + calculator.potential.fingerprint
        settings |= vars(calculator.settings)
    if folder.section("learner"):
        with folder.open():
            stuck = folder.round_path(len(folder.records) + 1) / TRAINING_FAILED
            folder.agree("learner", settings, free=["fit_options"] if stuck.exists() else [])
            for role in frames:
                path = folder.path / f"initial-{role}.traj"
                if not path.exists() and folder.settings["learner"][role] != digest([]):
                    raise RunFolderError(
                        f"{path} is missing, and the run would forget those structures. Put it back"
                    )
        return
    settings = DEFAULTS | {name: value for name, value in settings.items() if value is not None}
    if calculator and calculator.potential.trained and calculator.potential.needs_offsets:
        # A pretrained model's own data are not at hand, so some of the user's stand in.
        spare = min(
            len(frames[CALIBRATION]) // 2,
            len(frames[CALIBRATION]) - scores_needed(calculator.settings.alpha),
        )
        if not frames[TRAINING] and spare > 0:
            share = spare / len(frames[CALIBRATION])
            frames = dict(
                zip(
                    frames,
                    split(frames[CALIBRATION], (share, 1 - share), seed=settings["seed"]),
                    strict=True,
                )
            )
    if calculator and not (needs_data or frames[CALIBRATION]):
        check_alike(calculator.potential, training=frames[TRAINING])
        first = calculator  # its own bars serve until the first stop
    else:
        first = _first_model(calculator, frames[TRAINING], frames[CALIBRATION], settings)
    settings = (
        {role: digest([]) for role in data} | {"model": "#"} | vars(first.settings) | settings
    )
    with folder.open():
        if not folder.section("learner"):
            for role in frames:
                folder.store_initial(role, frames[role])
            folder.initial = frames
            folder.round_path(0).mkdir(parents=True, exist_ok=True)
            first.save(folder.round_path(0) / "model.uq")
        folder.agree("learner", settings)


def _first_model(
    calculator: UncertainCalculator | None,
    training: list[Atoms],
    calibration: list[Atoms],
    settings: dict[str, Any],
) -> UncertainCalculator:
    calculator = calculator or UncertainCalculator(GMPPotential(seed=settings["seed"]))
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
        raise InputError(NO_TRAINING)
    if training and not potential.trained:
        potential.retrain(training, [], restart=True, **settings["fit_options"])
    if calculator.calibrated and _same_data(calculator, training, calibration):
        return calculator
    if (
        training
        and not calibration
        and potential.held_out
        and len(training) >= scores_needed(first.settings.alpha)
    ):
        first.calibrate(training)
    elif training and calibration:
        first.calibrate(calibration, training)
    elif becomes_a_base(potential):
        return calculator
    elif calculator.calibrated:
        raise InputError(NO_CALIBRATION)
    return first


def why_it_cannot_learn(calculator: UncertainCalculator) -> str | None:
    """Return what keeps a model that comes without its data from being retrained."""
    if becomes_a_base(calculator.potential):
        return None
    if not isinstance(calculator.potential, Trainable):
        return f"{type(calculator.potential).__name__} cannot be trained, so it cannot learn"
    if not calculator.potential.needs_offsets:
        return NO_TRAINING
    return NO_CALIBRATION if calculator.calibrated else None


def _same_data(
    calculator: UncertainCalculator, training: list[Atoms], calibration: list[Atoms]
) -> bool:
    """Tell whether a calibration was made with just these structures, and need not be repeated."""
    own = calculator.calibration
    return bool(
        calibration
        and not own.grouping
        and set(own.keys) == set(structure_keys(calibration))
        and np.array_equal(own.training.keys, structure_keys(training))
    )


def check_fit_options(options: Mapping[str, Any], calculator: UncertainCalculator | None) -> None:
    """Find a misspelt option now, not after the first labels are paid for."""
    potential = learning_form(calculator.potential) if calculator else GMPPotential()
    allowed = as_trainable(potential).fit_options()
    if unknown := options.keys() - allowed:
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


def _checked(frames: Iterable[Atoms] | None, role: str) -> list[Example]:
    listed = [] if frames is None else frames if isinstance(frames, str) else list(frames)
    examples = as_examples(listed, role) if listed else []  # type: ignore[arg-type]
    return [example for example in examples if not is_left_out(example.atoms)]


def _stored(example: Example) -> Atoms:
    # The zeros on fixed atoms go back in, since a file holds no gaps. Each fit leaves them out.
    forces = None if example.forces is None else np.nan_to_num(example.forces)
    labels = {"energy": example.energy, "forces": forces, "stress": example.stress}
    return with_results(example.atoms, labels)
