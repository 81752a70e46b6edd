"""`screen`: the candidates under a threshold, or the lowest, for few calls of the reference."""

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
from ase_uq.learning.screening import result
from ase_uq.learning.screening.candidates import Candidates, Quantity, energy, energy_per_atom
from ase_uq.learning.screening.regression import Regression
from ase_uq.learning.screening.result import Screening
from ase_uq.learning.screening.rounds import ScreeningRounds, Waiting
from ase_uq.learning.screening.strategies import Strategy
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

FOLDER = "ase-uq-screen"
MAX_LABELS = 100
BOUGHT = "#"
"""Stands for the digest of the candidates' own labels, where they bring none."""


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
        default is its energy. The ``lowest`` of cells of several sizes are ranked for each atom,
        and of several compositions or charges they need a quantity.
    below, lowest
        Give one. On average, at most a share α of those selected ``below`` a value are not under
        it. The ``lowest`` so many are an estimate.
    oracle, executor, time_limit
        As for `ActiveLearner`. Without an oracle, the candidates' own labels are read. If they have
        none, the structures to label are written out in ``format``, with ``write_options``.
    max_labels, seed, alpha
        The budget of jobs (100), the seed of the random draws (0), and the share of false picks
        that is allowed (the model's α). A resume that leaves them out keeps the earlier ones.
    directory
        Keeps the labels. The same call resumes, and another question gets them for free. The
        default is ``ase-uq-screen``, with a number for other candidates or another oracle.
    results
        Your own single points of the structures that were written out. ``reading`` goes to
        `read_dataset`, for these or else for the candidates' own labels.
    """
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
    labelling = Labelling(oracle, executor, time_limit, None, format, write_options)
    may_bring_labels = labelling.oracle is None and results is None
    frames, places = _read(candidates, may_bring_labels, reading, lowest or 1)
    bring_labels = may_bring_labels and _all_are_labelled(frames)
    quantity = quantity or (_ranking_energy(frames) if lowest else energy)
    found = Candidates.of(calc, frames, quantity)
    reference = digest([], map(energy, frames)) if bring_labels else BOUGHT
    question = _question(calc, found, reference) | {"below": str(below), "lowest": str(lowest)}
    folder = _folder(frames, reference, labelling, directory)
    if results is not None and not folder.started:
        raise InputError("to add results, name the directory that the structures were written to")
    with asking(folder), same_oracle(folder.store):
        call: dict[str, Any] = {"max_labels": MAX_LABELS, "seed": 0}
        call |= folder.section("screen").get(question_name(question), {})
        given = {"max_labels": max_labels, "seed": seed, "alpha": alpha}
        call |= {name: value for name, value in given.items() if value is not None}
        folder.remember("screen", {"labels": reference, question_name(question): call})
        if results is not None:
            folder.store.hand_in(results, reading)
        alpha = float(call.pop("alpha", calc.settings.alpha))
        name = question_name(question | {"seed": int(call["seed"]), "alpha": alpha})
        rounds = ScreeningRounds(folder, name, frames, quantity, Judge(calc), bring_labels, **call)
        rng = np.random.default_rng(call["seed"])
        strategy = Strategy(Regression(found), rounds, alpha, rng)
        try:
            chosen = strategy.lowest(lowest) if lowest else strategy.below(float(below or 0))
        except Waiting as pause:
            note = waiting_note(pause.frames)
            return Screening([], rounds.bought, note, folder.path, [], pause.frames)
        rows = result.rows_of(frames, places, found.predicted, chosen.belief.means, rounds.truths)
        result.write(folder.path, rows, chosen.selected, below)
        notes = ["The energies are for one atom"] if quantity is energy_per_atom else []
        basis = ". ".join([chosen.basis, *notes, *rounds.notes(places)])
    structures = [without_labels(frames[index]) for index in chosen.selected]
    for atoms, index in zip(structures, chosen.selected, strict=True):
        atoms.info["candidate"] = places[index]
    selected = [places[index] for index in chosen.selected]
    table = [rows[index] for index in chosen.selected]
    return Screening(selected, rounds.bought, basis, folder.path, table, structures=structures)


def _ranking_energy(frames: Sequence[Atoms]) -> Quantity:
    """Return the energy by which these candidates can be compared, or refuse them."""
    compositions = {}
    for atoms in frames:
        charge = round(charge_and_multiplicity(atoms).get("charge", 0) / len(atoms), 6)
        compositions[atoms.get_chemical_formula(empirical=True), charge] = atoms
    if len(compositions) > 1:
        first, second = (atoms.get_chemical_formula() for atoms in list(compositions.values())[:2])
        raise InputError(
            f"the candidates differ in composition or charge, as {first} and {second} do, so their "
            "energies cannot be ranked. Give a quantity (--quantity), such as a formation energy"
        )
    return energy if len({len(atoms) for atoms in frames}) == 1 else energy_per_atom


def _question(calc: UncertainCalculator, found: Candidates, reference: str) -> dict[str, Any]:
    """Return what tells a screening's model, candidates and quantity from those of another."""
    question = {
        "model": "#" + calc.potential.fingerprint,
        "candidates and quantity": digest(found.frames, text=f"{np.median(found.predicted):.3g}"),
        "labels": reference,
    }
    plain = (Atoms(atoms.numbers, pbc=atoms.pbc) for atoms in found.frames)
    kinds = [kind_of(atoms) for atoms in found.frames]
    if kinds != list(map(kind_of, plain)):
        question["charges, spins and moments"] = digest([], text=repr(kinds))
    return question


def _folder(
    frames: Sequence[Atoms], reference: str, labelling: Labelling, directory: PathLike | None
) -> RunFolder:
    """Return the folder. Labels that the candidates bring share none with any others."""

    def has_this_reference(folder: RunFolder) -> bool:
        return folder.section("screen").get("labels", BOUGHT) == reference

    def is_related(folder: RunFolder) -> bool:
        return has_this_reference(folder) and holds_any(folder, [Job(atoms) for atoms in frames])

    if directory is None:
        return default_folder(FOLDER, labelling, is_related)
    folder = RunFolder(directory, labelling)
    if folder.started and not has_this_reference(folder):
        raise RunFolderError(
            f"the run in {folder.path} was started with other settings: labels. Use a new folder"
        )
    return folder


def _read(
    source: Source, with_labels: bool, reading: Mapping[str, Any], fewest: int
) -> tuple[list[Atoms], list[int]]:
    """Return the candidates, and the index of each in the source."""
    if with_labels:
        # The level is chosen here and not in reading, so that the others keep their indices.
        theory = reading.get("theory")
        options = {**reading, "require_labels": False, "theory": theory and ANY}
        everything = as_frames(read_dataset(source, **options), "candidate")
        frames = everything if theory in (None, ANY) else _of_one_level(everything, str(theory))
    else:
        everything = as_frames(read_structures(source, reading.get("elements")), "candidate")
        frames = everything
    places = list(range(len(frames)))
    if frames is not everything:
        kept = set(map(id, frames))
        places = [index for index, atoms in enumerate(everything) if id(atoms) in kept]
    if not fewest <= len(frames) <= MOST["candidates"]:
        raise InputError(
            f"there must be from {fewest} to {MOST['candidates']:,} candidates, not {len(frames):,}"
        )
    for place, atoms in zip(places, frames, strict=True):
        with naming(f"candidate {place}"):
            check_structure(atoms)
    return frames, places


def _of_one_level(frames: Sequence[Atoms], level: str) -> list[Atoms]:
    kept = of_level(frames, level)
    for atoms in kept:
        atoms.info.pop(MIX_ACCEPTED, None)
    reason = mixture(kept)
    if reason:
        raise InputError(reason)
    return kept


def _all_are_labelled(frames: Sequence[Atoms]) -> bool:
    energies = [attached_results(atoms).get("energy") for atoms in frames]
    has = [
        own is not None and not is_prediction(a, own)
        for a, own in zip(frames, energies, strict=True)
    ]
    if any(has) and not all(has):
        raise InputError(
            f"candidate {has.index(False)} has no label, and there is no oracle to give one. To "
            "label them yourself, leave out the labels of the others"
        )
    return all(has)
