"""`screen`: finding the candidates under a threshold, or the lowest, with few reference calls.

This module checks the arguments, reads the candidates, finds the run folder and assembles the
result. The choice of what to label and to select is in `strategies`.

A label is the result of the reference calculator, the oracle, for one candidate. A "question" is
one screening, which is known by its model, candidates, quantity and goal.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from numbers import Real
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import as_frames, attached_results, check_structure, is_prediction, naming
from ase_uq.data.reading import Source, read_dataset, read_structures
from ase_uq.data.theory import ANY, MIX_ACCEPTED, mixture, of_level
from ase_uq.errors import InputError, RunFolderError
from ase_uq.learning.run import digest
from ase_uq.learning.screening.candidates import Candidates, Quantity, energy, energy_per_atom
from ase_uq.learning.screening.regression import Regression, ScreeningRegressionSettings
from ase_uq.learning.screening.result import Screening, table_rows, write_report
from ase_uq.learning.screening.rounds import ScreeningRounds, WaitingForLabels
from ase_uq.learning.screening.strategies import ScreeningStrategySettings, Selection, Strategy
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.questions import asking, default_folder, holds_any
from ase_uq.learning.storage.upgrade import question_name
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.reference.same_oracle import same_oracle
from ase_uq.reference.store import waiting_note
from ase_uq.runtime.sizes import MOST, check_sizes
from ase_uq.storage.files import PathLike
from ase_uq.structures.electronic_state import charge_and_multiplicity
from ase_uq.structures.identity import kind_of

DEFAULT_FOLDER = "ase-uq-screen"
"""The name of the run folder if the user gives none."""
DEFAULT_MAX_LABELS = 100
"""The budget of reference jobs if the user gives none."""
NO_ATTACHED_LABELS = "#"
"""What the folder stores in place of a digest of the candidates' labels, if they carry none."""


def screen(
    calc: UncertainCalculator,
    candidates: Source,
    quantity: Quantity | None = None,
    *,
    below: float | None = None,
    lowest: int | None = None,
    oracle: Oracle | str | None = None,
    max_labels: int | None = None,
    seed: int | None = None,
    alpha: float | None = None,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    results: Source | None = None,
    format: str | None = None,
    write_options: Mapping[str, Any] | None = None,
    **reading: Any,
) -> Screening:
    """Select the candidates whose quantity is low by the reference, with few calls of it.

    Parameters
    ----------
    calc
        Any model, calibrated or not.
    candidates
        Files or a list. Each is taken as it is, and not relaxed.
    quantity
        Gets a candidate with the results of one single point attached, and returns a number. The
        default is its energy. The ``lowest`` of cells of several sizes are ranked per atom.
        Candidates of several compositions or charges cannot be ranked without a quantity.
    below, lowest
        Give one. On average, at most a share α of those selected ``below`` a value are not under
        it. The ``lowest`` so many are an estimate.
    oracle, executor, time_limit
        As for `ActiveLearner`. Without an oracle, the labels that the candidates carry are read. If
        they have none, the structures to label are written out in ``format``, with
        ``write_options``.
    max_labels, seed, alpha
        The budget of jobs (100), the seed of the random draws (0), and the share of false picks
        that is allowed (the model's α). A resume that leaves them out keeps the earlier ones.
    directory
        Keeps the labels. The same call resumes, and another question gets them for free. The
        default is ``ase-uq-screen``, with a number for other candidates or another oracle.
    results
        The single points that you have run on the structures that were written out. ``reading``
        goes to `read_dataset`, for these or else for the labels that the candidates carry.
    """
    _check_arguments(calc, quantity, below, lowest, max_labels, alpha)
    labelling = Labelling(oracle, executor, time_limit, None, format, write_options)
    may_use_attached = labelling.oracle is None and results is None
    frames, source_indices = _read_candidates(candidates, may_use_attached, reading, lowest or 1)
    for atoms in frames:
        labelling.check_covers(atoms)
    use_attached = may_use_attached and _all_are_labelled(frames)
    if not quantity:
        quantity = _ranking_energy(frames) if lowest else energy
    described = Candidates.of(calc, frames, quantity)

    label_digest = digest([], map(energy, frames)) if use_attached else NO_ATTACHED_LABELS
    question = _identity(calc, described, label_digest)
    question |= {"below": str(below), "lowest": str(lowest)}
    folder = _find_folder(frames, label_digest, labelling, directory)
    if results is not None and not folder.started:
        raise InputError("to add results, name the directory that the structures were written to")

    with asking(folder), same_oracle(folder.store):
        given = {"max_labels": max_labels, "seed": seed, "alpha": alpha}
        options = _remembered_options(folder, question_name(question), label_digest, given)
        if results is not None:
            folder.store.hand_in(results, reading)
        alpha = float(options.get("alpha", calc.settings.alpha))
        rounds = ScreeningRounds(
            folder,
            question_name(question | {"seed": int(options["seed"]), "alpha": alpha}),
            frames,
            quantity,
            Judge(calc),
            use_attached,
            max_labels=options["max_labels"],
            seed=options["seed"],
        )
        strategy = _strategy(described, rounds, alpha)
        try:
            selection = strategy.lowest(lowest) if lowest else strategy.below(float(below or 0))
        except WaitingForLabels as pause:
            note = waiting_note(pause.frames)
            return Screening([], rounds.reference_calls, note, folder.path, [], pause.frames)
        return _report(selection, described, rounds, source_indices, below)


def _check_arguments(
    calc: UncertainCalculator,
    quantity: Quantity | None,
    below: float | None,
    lowest: int | None,
    max_labels: int | None,
    alpha: float | None,
) -> None:
    if not isinstance(calc, UncertainCalculator):
        raise InputError(f"calc must be an UncertainCalculator, not {type(calc).__name__}")
    check_sizes(max_labels=max_labels, lowest=lowest)
    if (below is None) == (lowest is None):
        raise InputError("give either below or lowest")
    if below is not None and not (isinstance(below, Real) and np.isfinite(float(below))):
        raise InputError(f"below must be a number, not {below!r}")
    if alpha is not None and not 0 < alpha < 1:
        raise InputError(f"alpha must lie between 0 and 1, not {alpha}")
    if quantity is not None and not callable(quantity):
        raise InputError("quantity must be a function that takes Atoms and returns a number")


def _remembered_options(
    folder: RunFolder, question: str, label_digest: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Store and return the options: as given, or else as in an earlier call, or the defaults."""
    options: dict[str, Any] = {"max_labels": DEFAULT_MAX_LABELS, "seed": 0}
    options |= folder.section("screen").get(question, {})
    options |= {name: value for name, value in given.items() if value is not None}
    folder.remember("screen", {"labels": label_digest, question: options})
    return options


def _strategy(candidates: Candidates, rounds: ScreeningRounds, alpha: float) -> Strategy:
    """Return the strategy, with the settings that the run in this folder began with."""
    folder = rounds.folder
    regression = Regression(candidates, folder.choices(ScreeningRegressionSettings))
    rng = np.random.default_rng(rounds.seed)
    return Strategy(regression, rounds, alpha, rng, folder.choices(ScreeningStrategySettings))


def _report(
    selection: Selection,
    candidates: Candidates,
    rounds: ScreeningRounds,
    source_indices: Sequence[int],
    threshold: float | None,
) -> Screening:
    """Write the table and the plot into the run folder, and return the result."""
    frames = candidates.frames
    path = rounds.folder.path
    expected = selection.forecast.means
    rows = table_rows(frames, source_indices, candidates.predicted, expected, rounds.true_values)
    write_report(path, rows, selection.selected, threshold)

    sentences = [selection.basis]
    if rounds.quantity is energy_per_atom:
        sentences.append("The energies are for one atom")
    sentences += rounds.notes(source_indices)
    structures = []
    for index in selection.selected:
        atoms = without_labels(frames[index])
        atoms.info["candidate"] = source_indices[index]
        structures.append(atoms)
    return Screening(
        selected=[source_indices[index] for index in selection.selected],
        labels=rounds.reference_calls,
        basis=". ".join(sentences),
        directory=path,
        table=[rows[index] for index in selection.selected],
        structures=structures,
    )


def _ranking_energy(frames: Sequence[Atoms]) -> Quantity:
    """Return the energy by which these candidates can be compared, or refuse them."""
    compositions = {}
    for atoms in frames:
        charge_per_atom = round(charge_and_multiplicity(atoms).get("charge", 0) / len(atoms), 6)
        compositions[atoms.get_chemical_formula(empirical=True), charge_per_atom] = atoms
    if len(compositions) > 1:
        first, second = (atoms.get_chemical_formula() for atoms in list(compositions.values())[:2])
        raise InputError(
            f"the candidates differ in composition or charge, as {first} and {second} do, so their "
            "energies cannot be ranked. Give a quantity (--quantity), such as a formation energy"
        )
    sizes = {len(atoms) for atoms in frames}
    return energy if len(sizes) == 1 else energy_per_atom


def _identity(
    calc: UncertainCalculator, candidates: Candidates, label_digest: str
) -> dict[str, Any]:
    """Return what tells a screening's model, candidates and quantity from those of another."""
    frames = candidates.frames
    # A function cannot be stored, so the quantity is known by its median value on the model.
    median = f"{np.median(candidates.predicted):.3g}"
    identity = {
        "model": "#" + calc.potential.fingerprint,
        "candidates and quantity": digest(frames, text=median),
        "labels": label_digest,
    }
    kinds = [kind_of(atoms) for atoms in frames]
    kinds_without_state = [kind_of(Atoms(atoms.numbers, pbc=atoms.pbc)) for atoms in frames]
    if kinds != kinds_without_state:
        identity["charges, spins and moments"] = digest([], text=repr(kinds))
    return identity


def _find_folder(
    frames: Sequence[Atoms], label_digest: str, labelling: Labelling, directory: PathLike | None
) -> RunFolder:
    """Return the run folder. Labels that the candidates carry never share one with other labels."""

    def has_these_labels(folder: RunFolder) -> bool:
        return folder.section("screen").get("labels", NO_ATTACHED_LABELS) == label_digest

    def is_related(folder: RunFolder) -> bool:
        return has_these_labels(folder) and holds_any(folder, [Job(atoms) for atoms in frames])

    if directory is None:
        return default_folder(DEFAULT_FOLDER, labelling, is_related)
    folder = RunFolder(directory, labelling)
    if folder.started and not has_these_labels(folder):
        raise RunFolderError(
            f"the run in {folder.path} was started with other settings: labels. Use a new folder"
        )
    return folder


def _read_candidates(
    source: Source, with_labels: bool, reading: Mapping[str, Any], fewest: int
) -> tuple[list[Atoms], list[int]]:
    """Return the checked candidates, and the index of each in the source."""
    if with_labels:
        # The level of theory is chosen after reading, so that the indices are those of the source.
        theory = reading.get("theory")
        options = {**reading, "require_labels": False, "theory": ANY if theory else theory}
        everything = as_frames(read_dataset(source, **options), "candidate")
        frames = everything if theory in (None, ANY) else _of_one_level(everything, str(theory))
    else:
        everything = as_frames(read_structures(source, reading.get("elements")), "candidate")
        frames = everything
    kept = set(map(id, frames))
    source_indices = [index for index, atoms in enumerate(everything) if id(atoms) in kept]
    if not fewest <= len(frames) <= MOST["candidates"]:
        raise InputError(
            f"there must be from {fewest} to {MOST['candidates']:,} candidates, not {len(frames):,}"
        )
    for index, atoms in zip(source_indices, frames, strict=True):
        with naming(f"candidate {index}"):
            check_structure(atoms)
    return frames, source_indices


def _of_one_level(frames: Sequence[Atoms], level: str) -> list[Atoms]:
    """Return the frames that were labelled at this level of theory, and refuse a mixture."""
    kept = of_level(frames, level)
    for atoms in kept:
        # Reading with ANY has marked the frames as an accepted mixture of levels.
        atoms.info.pop(MIX_ACCEPTED, None)
    reason = mixture(kept)
    if reason:
        raise InputError(reason)
    return kept


def _all_are_labelled(frames: Sequence[Atoms]) -> bool:
    """Tell whether all candidates carry a reference energy, and refuse it if only some do."""
    labelled = [_has_reference_energy(atoms) for atoms in frames]
    if any(labelled) and not all(labelled):
        raise InputError(
            f"candidate {labelled.index(False)} has no label, and there is no oracle to give one. "
            "To label them yourself, leave out the labels of the others"
        )
    return all(labelled)


def _has_reference_energy(atoms: Atoms) -> bool:
    attached = attached_results(atoms).get("energy")
    return attached is not None and not is_prediction(atoms, attached)
