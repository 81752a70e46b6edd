"""Calibrating a potential: dividing the labelled structures between their uses, and scoring."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np
from ase import Atoms

from ase_uq.data.example import is_left_out
from ase_uq.data.label_outliers import check_against_model
from ase_uq.data.labels import TEACHER, Example, as_examples, as_frames, rows_with_energy
from ase_uq.data.theory import check_one_level
from ase_uq.errors import AseUqWarning, InputError, NearCopiesWarning, TeacherWarning
from ase_uq.potentials.base import Potential
from ase_uq.potentials.offsets import fitted_offsets, labelled_sample
from ase_uq.potentials.probes import Probes
from ase_uq.structures.electronic_state import check_one_state, distinct_states
from ase_uq.structures.geometry import charge_and_spin
from ase_uq.structures.identity import shape_key, structure_keys, twins
from ase_uq.uncertainty.calibration import Calibration, teacher_note
from ase_uq.uncertainty.conformal.quantile import require_scores, scores_needed
from ase_uq.uncertainty.crossing import crossed, rows_of
from ase_uq.uncertainty.groups import Grouping, groups_of
from ase_uq.uncertainty.latent.space import LatentSpace
from ase_uq.uncertainty.posterior import Posterior
from ase_uq.uncertainty.rule import Rule, best_formula
from ase_uq.uncertainty.runs import independent_units, runs_of
from ase_uq.uncertainty.scales import SCALES, Scale
from ase_uq.uncertainty.scales.flat import FLAT
from ase_uq.uncertainty.scoring import Scored, Scorer, joined
from ase_uq.uncertainty.settings import Settings
from ase_uq.uncertainty.signals.composition import Compositions
from ase_uq.uncertainty.signals.fragments import Interactions
from ase_uq.uncertainty.training_set import REFERENCES, TrainingLatents, label_noise

OFFSET_SHARE = 0.25
REFERENCE_SHARE = 0.5
"""Of the calibration data, when there is no training set to measure distances from."""
LEARNING_SHARE, LEARNING_ATOMS = 1 / 3, 30_000
"""Of the calibration data fit a learned scale, up to about this many atoms."""
SAMPLE = 300
"""Structures that show a scale its usual size, without their labels."""
ENOUGH_TO_LEARN = 90
"""Structures from which the default scale is the learned one."""


def calibrate(
    potential: Potential,
    settings: Settings,
    frames: Iterable[Atoms],
    training: Iterable[Atoms] | None,
    earlier: TrainingLatents | None,
    grouping: Grouping | None,
) -> Calibration:
    """Score labelled frames against ``training``, else ``earlier``, else a part of themselves."""
    examples = as_examples(frames, "calibration")
    # A fit also takes the frames whose energy has no weight, though it never scores them.
    as_fitted = [example.atoms for example in examples if not is_left_out(example.atoms)]
    examples = [examples[row] for row in rows_with_energy(examples, "calibration")]
    require_scores(len(examples), settings.alpha)
    check_scale(potential, settings)
    structures = [example.atoms for example in examples]
    known = [] if training is None else as_frames(training, "training")
    known = [atoms for atoms in known if not is_left_out(atoms)]
    level = check_alike(potential, training=known, calibration=structures)
    keys = structure_keys(structures)
    left = first_copies(examples)
    if potential.held_out and rows_of(potential.held_out, as_fitted) is not None:
        return _cross_calibrated(potential, settings, as_fitted, level)
    _refuse_shared(keys, potential.training_keys)
    require_scores(int(left.sum()), settings.alpha, "distinct calibration structures")
    potential.check_latents(list(compress(structures, left))[:3])
    latents = _training_latents(potential, settings, examples, keys, left, known, earlier)
    if latents is earlier:
        level = check_one_level(structures, latents.level_of_theory)
    latents = replace(latents, level_of_theory=level)
    scorer = Scorer(potential, latents, settings.neighbors, "calibration")

    # Unseen elements have errors of another kind, which would teach the scale nothing.
    elements = potential.elements or latents.space.elements
    usable = left & [elements.issuperset(atoms.numbers.tolist()) for atoms in structures]
    kind = SCALES[_method(potential, settings, len(np.unique(keys[usable])), grouping)]
    own_keys = keys[left]
    if kind.needs == "labels":
        share = learning_share([len(atoms) for atoms in structures])
        part = _part(keys, usable, share, settings, "to fit the error scale")
        rows = np.flatnonzero(part)
        signals, residuals = scorer.observe(list(compress(examples, part)), rows)
        check_against_model(examples, rows, residuals, signals.nearest, "calibration")
        scale = kind.fitted(signals, *residuals.sizes())
        left &= ~part
    else:
        rows = np.flatnonzero(usable)[:: 1 + int(usable.sum()) // SAMPLE]
        scale = kind()
        if kind.needs == "deviations" and len(rows):
            signals, residuals = scorer.observe([examples[row] for row in rows], rows)
            scale = kind.fitted(signals, *(np.nan * own for own in residuals.sizes()))
    rows = np.flatnonzero(left)
    chunks = scorer.in_chunks(list(compress(examples, left)), rows)
    found = joined([Scored.of(scale, *chunk) for chunk in chunks])
    check_against_model(examples, rows, found.residuals, found.errors.distances, "calibration")
    _warn_of_near_copies(latents.space, found.means, list(compress(structures, left)))
    both = structures, list(compress(structures, left))
    return _concluded(potential, settings, latents, scale, found, *both, own_keys, grouping)


def _cross_calibrated(
    potential: Potential, settings: Settings, structures: list[Atoms], level: dict[str, str]
) -> Calibration:
    keys, first = np.unique(structure_keys(structures), return_index=True)
    require_scores(len(keys), settings.alpha, "distinct calibration structures")
    kind = SCALES["latent" + FLAT if settings.scale == "auto" else settings.scale]
    if kind.needs == "labels":
        raise InputError(f"scale={settings.scale!r} needs structures that were not trained on")
    frames = [structures[index] for index in first]
    embedded = partial(_embedded, potential, settings)
    held = potential.held_out
    assert held is not None
    count = len(np.unique(held.keys[held.folds >= 0]))
    require_scores(count, settings.alpha, "structures that the fit could leave out")
    found, scored = crossed(potential, kind(), settings.neighbors, frames, embedded)
    latents = replace(embedded(frames), level_of_theory=level)
    own = _concluded(potential, settings, latents, kind(), found, frames, scored, keys, None)
    # Structures that were trained on are no independent pairs.
    posterior = own.posterior and replace(own.posterior, scores=np.empty(0))
    return replace(own, crossed=True, posterior=posterior)


def _concluded(
    potential: Potential,
    settings: Settings,
    latents: TrainingLatents,
    scale: Scale,
    found: Scored,
    structures: list[Atoms],
    scored: list[Atoms],
    keys: np.ndarray,
    grouping: Grouping | None,
) -> Calibration:
    """Add what is made of the scores. ``scored`` are those of the ``structures`` that have one."""
    teacher = next((str(a.info[TEACHER]) for a in scored if TEACHER in a.info), None)
    if teacher:
        warnings.warn(teacher_note(teacher), TeacherWarning, stacklevel=5)
    if (runs := runs_of(scored)) is not None:
        units = independent_units(runs, found.residuals.energies, settings.alpha)
        found = found._replace(errors=replace(found.errors, units=units))
    pairs = scored, found.means, found.residuals.energies, found.errors
    calibration = Calibration(
        latents,
        scale,
        found.errors,
        settings,
        grouping,
        groups_of(scored, grouping),
        keys,
        distinct_states(structures),
        None if potential.stored_whole else Probes.of(potential, structures),
        rule=Rule.of(best_formula(latents.references), found.errors, found.measured),
        interactions=Interactions.of(found.gaps, found.residuals.energies),
        posterior=Posterior.of(potential, latents.rows, *pairs),
        teacher=teacher,
        runs=0 if runs is None else int(runs.max()) + 1,
        pulay=potential.pulay,
    )
    calibration.check(potential, settings)
    return calibration


def _embedded(
    potential: Potential, settings: Settings, frames: list[Atoms], keys: np.ndarray | None = None
) -> TrainingLatents:
    with_features = _needs(settings) == "features"
    training = TrainingLatents.of(
        potential, frames, settings.explained_variance, with_features, keys
    )
    references = {name: kind.of(potential, frames) for name, kind in REFERENCES.items()}
    return replace(training, references=references)


def check_alike(potential: Potential, **sets: Sequence[Atoms]) -> dict[str, str]:
    """Refuse a mix of levels of theory, and of charges or spins that the model cannot see."""
    frames = [atoms for own in sets.values() for atoms in own]
    if potential.geometry_only or potential.electronic_state:
        check_one_state(potential.electronic_state, **sets)
    return check_one_level(frames, potential.level_of_theory)


def learning_share(sizes: Sequence[int] | np.ndarray) -> float:
    """Return the share of calibration structures, with these atom counts, that fits a scale."""
    return min(LEARNING_SHARE, max(LEARNING_ATOMS / float(np.mean(sizes)), 30) / len(sizes))


def check_scale(potential: Potential, settings: Settings) -> None:
    """Refuse a scale that this potential cannot supply."""
    if _needs(settings) == "deviations" and not potential.deviation_properties:
        raise InputError(
            f"scale={settings.scale!r} needs a potential with a standard deviation of its own "
            f"(IB-UQ, an ensemble or dropout), and {type(potential).__name__} has none"
        )


def first_copies(examples: Sequence[Example]) -> np.ndarray:
    """Return the mask of the examples that repeat no earlier one. A copy is no new evidence."""
    first: dict[object, int] = {}
    for index, own in enumerate(examples):
        state = tuple(charge_and_spin(own.atoms).items())
        energy = round(own.energy / len(own.atoms), 5)
        first.setdefault((shape_key(own.atoms), state, energy), index)
    return np.isin(np.arange(len(examples)), list(first.values()))


def _warn_of_near_copies(space: LatentSpace, means: np.ndarray, frames: Sequence[Atoms]) -> None:
    counts = {
        "moved or near copies of training structures, whose errors are small": int(
            space.copies(means).sum()
        ),
        "near copies of each other, which count for less than their number": twins(frames),
    }
    for of_what, count in counts.items():
        if count:
            message = f"{count} of the {len(means)} calibration structures look like {of_what}"
            warnings.warn(f"{message}. The bars may be too narrow", NearCopiesWarning, stacklevel=5)


def _needs(settings: Settings) -> str | None:
    return SCALES[settings.scale].needs if settings.scale in SCALES else None


def _method(potential: Potential, settings: Settings, count: int, grouping: Grouping | None) -> str:
    if settings.scale != "auto":
        return settings.scale
    if potential.deviation_properties:
        return "deviation" + FLAT
    # In active learning, the new group has no labels to spare.
    plenty = count >= max(ENOUGH_TO_LEARN, 3 * scores_needed(settings.alpha))
    return "learned" if plenty and grouping is None else "latent" + FLAT


def _training_latents(
    potential: Potential,
    settings: Settings,
    examples: list[Example],
    keys: np.ndarray,
    left: np.ndarray,
    known: list[Atoms],
    earlier: TrainingLatents | None,
) -> TrainingLatents:
    """Return what distances are measured from. Examples that it uses up leave the mask ``left``."""
    with_features = _needs(settings) == "features"
    aside = np.zeros_like(left)
    embedded = partial(_embedded, potential, settings)

    def set_aside(share: float, purpose: str, avoidable: bool = True) -> list[Example]:
        aside[:] = _part(keys, left, share, settings, purpose)
        left[aside] = False
        if avoidable:
            message = f"{aside.sum()} of the {len(examples)} structures were set aside {purpose}"
            warnings.warn(message, AseUqWarning, stacklevel=6)
        return list(compress(examples, aside))

    if known:
        _refuse_shared(keys, known_keys := structure_keys(known))
        latents = embedded(known, known_keys)
        if potential.deviation_properties:
            latents = replace(latents, noise=label_noise(potential, labelled_sample(known)))
        if potential.needs_offsets:
            purpose = "to fit per-element energy offsets, as the reference has no labels"
            source = labelled_sample(known) or set_aside(OFFSET_SHARE, purpose)
            spanned = Compositions.of(potential, [example.atoms for example in source])
            references = {**latents.references, "compositions": spanned}
            offsets = fitted_offsets(potential, source)
            latents = replace(latents, offsets=offsets, references=references)
        return latents
    if earlier is not None:
        lacking = ""
        if earlier.explained_variance != settings.explained_variance:
            lacking = "explained_variance was changed"
        elif with_features and earlier.features is None:
            lacking = f"scale={settings.scale!r} needs the features of the training set"
        if not earlier.set_aside:
            _refuse_shared(keys, earlier.keys)
            if lacking:
                raise InputError(f"{lacking}, so pass training= (--training) again")
        if not lacking and not np.isin(keys, earlier.keys).any():
            return earlier
    purpose = "as the reference for latent distances and to fit per-element energy offsets, "
    trained_here = not potential.needs_offsets  # nobody has a pretrained model's training set
    source = set_aside(REFERENCE_SHARE, purpose + "as no training set was given", trained_here)
    latents = embedded([own.atoms for own in source], keys[aside])
    return replace(latents, offsets=fitted_offsets(potential, source), set_aside=True)


def _part(
    keys: np.ndarray, usable: np.ndarray, share: float, settings: Settings, purpose: str
) -> np.ndarray:
    """Return the mask of a random share of the usable structures. Duplicates stay together."""
    distinct = np.random.default_rng(0).permutation(np.unique(keys[usable]))
    needed = scores_needed(settings.alpha)
    count = min(max(int(share * len(distinct)), 2), len(distinct) - needed)
    if count < 2:
        raise InputError(
            f"too few calibration structures: alpha={settings.alpha:g} needs {needed}, and at "
            f"least 2 more are set aside {purpose}; there are {len(distinct)}"
        )
    return usable & np.isin(keys, distinct[:count])


def _refuse_shared(keys: np.ndarray, training_keys: np.ndarray | None) -> None:
    shared = np.flatnonzero(np.isin(keys, [] if training_keys is None else training_keys))
    if len(shared):
        raise InputError(
            f"calibration frame {shared[0]} is also in the training set ({len(shared)} in all). "
            "Errors on training structures are too small to calibrate on; use split()"
        )
