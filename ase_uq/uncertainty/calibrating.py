"""Calibration of a potential on labelled structures, by split conformal prediction.

`calibrate` divides the structures among their uses. Some may stand in for a missing training set,
and some may fit the error scale. The rest are scored: their errors are recorded beside their
scales. The result is a `Calibration`. In shapes, S counts the structures.

The error scale guesses an error's size without a label, from signals such as the latent distance.
That is the distance from the training set among the network's last-layer vectors (latents). A score
is an error divided by its scale, and a structure's key is a hash of its geometry.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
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
from ase_uq.structures.identity import first_copies, shape_key, structure_keys, twins
from ase_uq.uncertainty.calibration import Calibration, teacher_note
from ase_uq.uncertainty.conformal.quantile import require_scores, scores_needed
from ase_uq.uncertainty.crossing import rows_of, score_folds
from ase_uq.uncertainty.groups import Grouping, groups_of
from ase_uq.uncertainty.latent.space import LatentSpace
from ase_uq.uncertainty.posterior import Posterior
from ase_uq.uncertainty.rule import Rule, best_formula
from ase_uq.uncertainty.runs import independent_units, runs_of
from ase_uq.uncertainty.scales import SCALES, Scale
from ase_uq.uncertainty.scales.flat import FLAT_ENERGY_SUFFIX
from ase_uq.uncertainty.scoring import Scored, Scorer, joined
from ase_uq.uncertainty.settings import Settings
from ase_uq.uncertainty.signals.composition import Compositions
from ase_uq.uncertainty.signals.fragments import Interactions, PartedIons
from ase_uq.uncertainty.training_set import REFERENCES, TrainingLatents, label_noise


@dataclass(frozen=True)
class CalibrationChoices:
    """How the calibration structures are divided among their uses. All were set by hand."""

    offset_share: float = 0.25
    """Share that fits per-element energy offsets, if the training structures have no labels."""
    reference_share: float = 0.5
    """Share that latent distances are measured from, if there is no training set."""
    fewest_set_aside: int = 2
    """Fewest structures that are set aside for any one use."""
    learning_share: float = 1 / 3
    """Largest share that fits a learned error scale."""
    learning_atoms: int = 30_000
    """About the most atoms that fit a learned error scale."""
    fewest_learning_structures: int = 30
    """The limit on atoms never cuts the structures that fit the scale below this number."""
    structures_for_learned_scale: int = 90
    """Number of structures from which the default scale is the learned one."""
    spare_factor_for_learned_scale: int = 3
    """The learned scale also needs this many times the scores that α needs."""
    unlabelled_sample: int = 300
    """About the most structures from which a scale that needs no labels takes its usual size."""
    latent_check_structures: int = 3
    """Number of structures on which the potential's latents are checked."""
    copy_energy_decimals: int = 5
    """Copies of a structure agree in their energy, in eV per atom, to this many decimals."""


CHOICES = CalibrationChoices()


def calibrate(
    potential: Potential,
    settings: Settings,
    frames: Iterable[Atoms],
    training: Iterable[Atoms] | None,
    earlier: TrainingLatents | None,
    grouping: Grouping | None,
) -> Calibration:
    """Calibrate a potential on the labelled ``frames``.

    Latent distances are measured from ``training``. Without it, they are measured from ``earlier``,
    the training latents of a previous calibration, or else from a part of the frames. A
    ``grouping`` divides the frames into groups that get separate quantiles.

    Frames on which the potential was cross-validated are scored by their cross-validation
    residuals. Otherwise, a frame that was trained on is refused.
    """
    examples = as_examples(frames, "calibration")
    # A fit also takes the frames whose energy has no weight, though it never scores them.
    as_fitted = [example.atoms for example in examples if not is_left_out(example.atoms)]
    examples = [examples[row] for row in rows_with_energy(examples, "calibration")]
    require_scores(len(examples), settings.alpha)
    check_scale(potential, settings)
    structures = [example.atoms for example in examples]
    training_frames = [] if training is None else as_frames(training, "training")
    training_frames = [atoms for atoms in training_frames if not is_left_out(atoms)]
    level = check_alike(potential, training=training_frames, calibration=structures)
    keys = structure_keys(structures)
    unused = mask_without_copies(examples)
    if potential.held_out and rows_of(potential.held_out, as_fitted) is not None:
        return _cross_calibrated(potential, settings, as_fitted, level)
    _refuse_shared(keys, potential.training_keys)
    require_scores(int(unused.sum()), settings.alpha, "distinct calibration structures")
    potential.check_latents(list(compress(structures, unused))[: CHOICES.latent_check_structures])

    latents = _training_latents(
        potential, settings, examples, keys, unused, training_frames, earlier
    )
    if latents is earlier:
        level = check_one_level(structures, latents.level_of_theory)
    latents = replace(latents, level_of_theory=level)
    scorer = Scorer(potential, latents, settings.neighbors, "calibration")
    calibration_keys = keys[unused]

    # Unseen elements have errors of another kind, which would teach the scale nothing.
    elements = potential.elements or latents.space.elements
    usable = unused & [elements.issuperset(atoms.numbers.tolist()) for atoms in structures]
    scale_class = SCALES[_scale_name(potential, settings, len(np.unique(keys[usable])), grouping)]
    if scale_class.needs == "labels":
        share = learning_share([len(atoms) for atoms in structures])
        for_scale = _random_part(keys, usable, share, settings, "to fit the error scale")
        rows = np.flatnonzero(for_scale)
        signals, residuals = scorer.observe(list(compress(examples, for_scale)), rows)
        check_against_model(examples, rows, residuals, signals.nearest, "calibration")
        scale = scale_class.fitted(signals, *residuals.sizes())
        unused &= ~for_scale
    else:
        scale = _scale_without_labels(scale_class, scorer, examples, usable)

    rows = np.flatnonzero(unused)
    chunks = scorer.in_chunks(list(compress(examples, unused)), rows)
    scores = joined([Scored.of(scale, *chunk) for chunk in chunks])
    check_against_model(examples, rows, scores.residuals, scores.errors.distances, "calibration")
    scored_frames = list(compress(structures, unused))
    _warn_of_near_copies(latents.space, scores.means, scored_frames)
    return _assembled(
        potential,
        settings,
        latents,
        scale,
        scores,
        structures,
        scored_frames,
        calibration_keys,
        grouping,
    )


def _scale_without_labels(
    scale_class: type[Scale], scorer: Scorer, examples: Sequence[Example], usable: np.ndarray
) -> Scale:
    """Return a scale that sees no errors, so that the ``usable`` examples can still be scored."""
    stride = 1 + int(usable.sum()) // CHOICES.unlabelled_sample
    rows = np.flatnonzero(usable)[::stride]
    scale = scale_class()
    if scale_class.needs == "deviations" and len(rows):
        signals, residuals = scorer.observe([examples[row] for row in rows], rows)
        hidden_errors = [np.nan * errors for errors in residuals.sizes()]
        scale = scale_class.fitted(signals, *hidden_errors)
    return scale


def _cross_calibrated(
    potential: Potential, settings: Settings, structures: list[Atoms], level: dict[str, str]
) -> Calibration:
    """Calibrate on the training structures, by their cross-validation residuals."""
    all_keys = structure_keys(structures)
    keys = np.unique(all_keys)
    require_scores(len(keys), settings.alpha, "distinct calibration structures")
    # The suffix names the variant of a scale that is nearly constant for energies.
    name = "latent" + FLAT_ENERGY_SUFFIX if settings.scale == "auto" else settings.scale
    scale_class = SCALES[name]
    if scale_class.needs == "labels":
        raise InputError(f"scale={settings.scale!r} needs structures that were not trained on")
    frames = [structures[row] for row in first_copies(structures, all_keys)]
    embed = partial(_embedded, potential, settings)
    held_out = potential.held_out
    assert held_out is not None
    # A negative fold marks a structure that was never left out.
    count = len(np.unique(held_out.keys[held_out.folds >= 0]))
    require_scores(count, settings.alpha, "structures that the fit could leave out")
    scores, scored_frames = score_folds(potential, scale_class(), settings.neighbors, frames, embed)
    latents = replace(embed(frames), level_of_theory=level)
    calibration = _assembled(
        potential, settings, latents, scale_class(), scores, frames, scored_frames, keys, None
    )
    posterior = calibration.posterior
    if posterior is not None:
        # Structures that were trained on make no independent pairs.
        posterior = replace(posterior, scores=np.empty(0))
    return replace(calibration, cross_validated=True, posterior=posterior)


def _assembled(
    potential: Potential,
    settings: Settings,
    latents: TrainingLatents,
    scale: Scale,
    scores: Scored,
    structures: list[Atoms],
    scored_frames: list[Atoms],
    keys: np.ndarray,
    grouping: Grouping | None,
) -> Calibration:
    """Build the `Calibration` from the scores, and check that there are enough of them.

    ``scored_frames`` are those of the ``structures`` that have a score.
    """
    # A teacher is another model that stood in for DFT and gave the labels.
    teachers = (str(atoms.info[TEACHER]) for atoms in scored_frames if TEACHER in atoms.info)
    teacher = next(teachers, None)
    if teacher:
        warnings.warn(teacher_note(teacher), TeacherWarning, stacklevel=5)
    runs = runs_of(scored_frames)
    if runs is not None:
        units = independent_units(runs, scores.residuals.energies, settings.alpha)
        scores = scores._replace(errors=replace(scores.errors, units=units))
    calibration = Calibration(
        latents,
        scale,
        scores.errors,
        settings,
        grouping,
        groups_of(scored_frames, grouping),
        keys,
        distinct_states(structures),
        # If a hash cannot identify the potential, a few stored predictions do.
        None if potential.stored_whole else Probes.of(potential, structures),
        rule=Rule.of(best_formula(latents.references), scores.errors, scores.measured),
        interactions=Interactions.of(
            scores.gaps, scores.residuals.energies, latents.references.get(PartedIons.name)
        ),
        posterior=Posterior.of(
            potential,
            latents.rows,
            scored_frames,
            scores.means,
            scores.residuals.energies,
            scores.errors,
        ),
        teacher=teacher,
        runs=0 if runs is None else int(runs.max()) + 1,
        pulay=potential.pulay,
    )
    calibration.check(potential, settings)
    return calibration


def _embedded(
    potential: Potential, settings: Settings, frames: list[Atoms], keys: np.ndarray | None = None
) -> TrainingLatents:
    """Return the latents of training structures, with what each signal keeps of them."""
    with_features = _scale_needs(settings) == "features"
    training = TrainingLatents.of(
        potential, frames, settings.explained_variance, with_features, keys
    )
    references = {name: kind.of(potential, frames) for name, kind in REFERENCES.items()}
    return replace(training, references=references)


def check_alike(potential: Potential, **sets: Sequence[Atoms]) -> dict[str, str]:
    """Refuse a mix of levels of theory, or of charges or spins that the model cannot see.

    Return the level of theory that the named sets of structures share.
    """
    frames = [atoms for frame_set in sets.values() for atoms in frame_set]
    has_one_state = potential.geometry_only or potential.electronic_state
    if has_one_state and (potential.trained or not potential.learns_states):
        check_one_state(potential.electronic_state, **sets)
    return check_one_level(frames, potential.level_of_theory)


def learning_share(sizes: Sequence[int] | np.ndarray) -> float:
    """Return the share of calibration structures, with these atom counts, that fits a scale."""
    affordable = CHOICES.learning_atoms / float(np.mean(sizes))
    structures = max(affordable, CHOICES.fewest_learning_structures)
    return min(CHOICES.learning_share, structures / len(sizes))


def check_scale(potential: Potential, settings: Settings) -> None:
    """Refuse a scale that this potential cannot supply."""
    if _scale_needs(settings) == "deviations" and not potential.deviation_properties:
        raise InputError(
            f"scale={settings.scale!r} needs a potential with a standard deviation of its own "
            f"(IB-UQ, an ensemble or dropout), and {type(potential).__name__} has none"
        )


def mask_without_copies(examples: Sequence[Example]) -> np.ndarray:
    """Return the mask of the examples that repeat no earlier one. A copy is no new evidence."""
    first: dict[object, int] = {}
    for index, example in enumerate(examples):
        state = tuple(charge_and_spin(example.atoms).items())
        energy = round(example.energy / len(example.atoms), CHOICES.copy_energy_decimals)
        first.setdefault((shape_key(example.atoms), state, energy), index)
    return np.isin(np.arange(len(examples)), list(first.values()))


def _warn_of_near_copies(space: LatentSpace, means: np.ndarray, frames: Sequence[Atoms]) -> None:
    copies_of_training = int(space.copies(means).sum())
    counts = {
        "moved or near copies of training structures, whose errors are small": copies_of_training,
        "near copies of each other, which count for less than their number": twins(frames),
    }
    for description, count in counts.items():
        if count:
            message = f"{count} of the {len(means)} calibration structures look like {description}"
            warnings.warn(f"{message}. The bars may be too narrow", NearCopiesWarning, stacklevel=5)


def _scale_needs(settings: Settings) -> str | None:
    """Return what the chosen scale needs besides latents, or None for ``scale="auto"``."""
    return SCALES[settings.scale].needs if settings.scale in SCALES else None


def _scale_name(
    potential: Potential, settings: Settings, count: int, grouping: Grouping | None
) -> str:
    """Return the scale that the settings stand for, given ``count`` usable structures."""
    if settings.scale != "auto":
        return settings.scale
    if potential.deviation_properties:
        return "deviation" + FLAT_ENERGY_SUFFIX
    needed = max(
        CHOICES.structures_for_learned_scale,
        CHOICES.spare_factor_for_learned_scale * scores_needed(settings.alpha),
    )
    # Groups come from active learning, where the new group has no labels to spare.
    if count >= needed and grouping is None:
        return "learned"
    return "latent" + FLAT_ENERGY_SUFFIX


def _training_latents(
    potential: Potential,
    settings: Settings,
    examples: list[Example],
    keys: np.ndarray,
    unused: np.ndarray,
    training_frames: list[Atoms],
    earlier: TrainingLatents | None,
) -> TrainingLatents:
    """Return the latents that distances are measured from, with any energy offsets.

    Calibration examples that this uses up are cleared in the mask ``unused`` (S,), in place.
    """
    aside = np.zeros_like(unused)

    def set_aside(share: float, purpose: str, warn: bool = True) -> list[Example]:
        aside[:] = _random_part(keys, unused, share, settings, purpose)
        unused[aside] = False
        if warn:
            message = f"{aside.sum()} of the {len(examples)} structures were set aside {purpose}"
            warnings.warn(message, AseUqWarning, stacklevel=6)
        return list(compress(examples, aside))

    if training_frames:
        training_keys = structure_keys(training_frames)
        _refuse_shared(keys, training_keys)
        latents = _embedded(potential, settings, training_frames, training_keys)
        if potential.deviation_properties:
            noise = label_noise(potential, labelled_sample(training_frames))
            latents = replace(latents, noise=noise)
        # It was trained elsewhere, so its energy zero may differ from that of the labels.
        if potential.needs_offsets:
            purpose = "to fit per-element energy offsets, as the reference has no labels"
            source = labelled_sample(training_frames) or set_aside(CHOICES.offset_share, purpose)
            compositions = Compositions.of(potential, [example.atoms for example in source])
            references = {**latents.references, "compositions": compositions}
            offsets = fitted_offsets(potential, source)
            latents = replace(latents, offsets=offsets, references=references)
        return latents
    if earlier is not None and _can_reuse(earlier, settings, keys):
        return earlier
    purpose = (
        "as the reference for latent distances and to fit per-element energy offsets, "
        "as no training set was given"
    )
    trained_here = not potential.needs_offsets  # nobody has a pretrained model's training set
    source = set_aside(CHOICES.reference_share, purpose, warn=trained_here)
    latents = _embedded(potential, settings, [example.atoms for example in source], keys[aside])
    return replace(latents, offsets=fitted_offsets(potential, source), set_aside=True)


def _can_reuse(earlier: TrainingLatents, settings: Settings, keys: np.ndarray) -> bool:
    """Tell whether earlier latents suit these settings and the calibration ``keys``.

    Unsuitable latents of a real training set raise `InputError`, since calibration structures
    should not replace them silently.
    """
    obstacle = ""
    if earlier.explained_variance != settings.explained_variance:
        obstacle = "explained_variance was changed"
    elif _scale_needs(settings) == "features" and earlier.features is None:
        obstacle = f"scale={settings.scale!r} needs the features of the training set"
    if not earlier.set_aside:
        _refuse_shared(keys, earlier.keys)
        if obstacle:
            raise InputError(f"{obstacle}, so pass training= (--training) again")
    return not obstacle and not np.isin(keys, earlier.keys).any()


def _random_part(
    keys: np.ndarray, usable: np.ndarray, share: float, settings: Settings, purpose: str
) -> np.ndarray:
    """Return the mask of a random share of the usable structures. Duplicates stay together."""
    distinct = np.random.default_rng(0).permutation(np.unique(keys[usable]))
    needed = scores_needed(settings.alpha)
    fewest = CHOICES.fewest_set_aside
    count = min(max(int(share * len(distinct)), fewest), len(distinct) - needed)
    if count < fewest:
        raise InputError(
            f"too few calibration structures: alpha={settings.alpha:g} needs {needed}, and at "
            f"least {fewest} more are set aside {purpose}; there are {len(distinct)}"
        )
    return usable & np.isin(keys, distinct[:count])


def _refuse_shared(keys: np.ndarray, training_keys: np.ndarray | None) -> None:
    """Raise `InputError` if a calibration structure is also in the training set."""
    shared = np.flatnonzero(np.isin(keys, [] if training_keys is None else training_keys))
    if len(shared):
        raise InputError(
            f"calibration frame {shared[0]} is also in the training set ({len(shared)} in all). "
            "Errors on training structures are too small to calibrate on; use split()"
        )
