"""Matching results that users computed themselves to the jobs that a run folder asked for.

A result need not name its job, and may be rotated or have its atoms in another order. It is first
matched by geometry, and then by charge and spin. Each such match is an "offer" to a job, and every
job takes the best of its offers. `LabelStore.hand_in` stores what comes out.

A job is one requested calculation, and its stored result is a label. A label that looks wrong is
"held back": it is kept but not used, until the user accepts, drops or replaces it. A "dropped"
label is one that the user has withdrawn for good.
"""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.example import ACCEPTED, origin_of
from ase_uq.data.reading import Source, read_dataset
from ase_uq.data.theory import LEVEL_KEYS, MIX_ACCEPTED
from ase_uq.errors import AseUqWarning, GeometryError, InputError
from ase_uq.reference.checks import difference
from ase_uq.reference.jobs import Job, JobResult, result_of
from ase_uq.reference.ledger import Ledger
from ase_uq.reference.matching import Match, Matcher
from ase_uq.reference.motion import EXACT
from ase_uq.structures.electronic_state import charge_and_multiplicity

LABEL_INFO_KEYS = (*LEVEL_KEYS, MIX_ACCEPTED, ACCEPTED)
"""The keys of a result's ``info`` that stay with its label. They give its level of theory, and say
whether the user has accepted a mix of levels, or has vouched for the label so that no check
questions it."""
MAX_ENERGY_CONFLICT = 0.005
"""Two results of one job whose energies differ by more eV per atom cannot both be right."""


@dataclass(frozen=True)
class _Offer:
    """A result as the answer to one job."""

    name: str
    """What to call the result in a message."""
    match: Match
    result: JobResult
    """The result, with its labels in the job's orientation and order of atoms."""
    is_named: bool
    """Whether the result says that it is of this job."""

    @property
    def job(self) -> Job:
        """The job that the result is offered to."""
        return self.match.job

    @property
    def labels(self) -> dict[str, Any]:
        """The result's labels, which are empty if the calculation failed."""
        return self.result.labels or {}

    @property
    def rank(self) -> tuple[Any, ...]:
        """A key that is lowest for the best offer.

        The offer with the most kinds of label is best. Ties go to a result that names the job, then
        to one that is not rotated, and then to the closest fit.
        """
        motion = self.match.motion
        return -len(self.labels), not self.is_named, motion.turns, motion.deviation

    def agrees_with(self, labels: Mapping[str, Any]) -> bool:
        """Tell whether it agrees with these labels of the same structure."""
        return bool(self.labels) and not difference(labels, self.labels, len(self.job.atoms))


def match_results(
    ledger: Ledger, source: Source, reading: Mapping[str, Any], charge: float
) -> list[tuple[Job, JobResult]]:
    """Read results, and return what they add to the ledger's jobs.

    A result answers every job that it can be laid onto. One that answers none is refused.
    ``charge`` is what the jobs that state none were written with.
    """
    if not ledger.jobs:
        raise InputError(f"nothing has been proposed in {ledger.path}; call propose first")
    matcher = Matcher(ledger.jobs.values())
    offers: dict[int, list[_Offer]] = defaultdict(list)
    ambiguous: list[list[_Offer]] = []
    for name, atoms, result in _read_results(source, reading):
        matches = matcher(atoms)
        if not matches and not result.labels:
            continue  # it was left out with its cause already
        matches = _with_same_charge_and_spin(name, atoms, matches, charge)
        candidates = _offers(name, atoms, result, matches)
        if len({_variant(offer.match) for offer in candidates}) > 1:
            ambiguous.append(candidates)
            continue
        for offer in candidates:
            offers[offer.job.number].append(offer)
    labels = ledger.all_labels
    placed = [_place_by_elimination(candidates, offers, labels) for candidates in ambiguous]
    for offer in filter(None, placed):
        offers[offer.job.number].append(offer)
    return list(_best_offers(ledger, offers))


def _read_results(source: Source, reading: Mapping[str, Any]) -> list[tuple[str, Atoms, JobResult]]:
    """Return each result's name, structure and labels. Say which ones give no label, and why."""
    rejected: list[tuple[InputError, Atoms | None]] = []
    # Labels that look wrong are read too, so that the store holds them back like an oracle's.
    options = {**reading, "require_labels": False}
    frames = read_dataset(source, **options, on_error=lambda *error: rejected.append(error))
    if not frames and not rejected:
        raise InputError("there are no results to add")
    results = []
    for index, atoms in enumerate(frames):
        origin = origin_of(atoms)
        name = f"result {index}" if origin is None else f"result {index} in {origin[0]}"
        result = result_of(atoms)
        if result.cause:
            _warn(f"left out: {name}: {result.cause}")
        if atoms.calc is not None:  # a bare structure is an input, and no failure of its job
            results.append((name, atoms, result))
    for error, frame in rejected:
        _warn(f"left out: {error}")
        if frame is not None and not isinstance(error, GeometryError):
            results.append(("a result", frame, JobResult(cause=str(error))))
    return results


def _with_same_charge_and_spin(
    name: str, atoms: Atoms, matches: Sequence[Match], default_charge: float
) -> list[Match]:
    """Return the matches whose charge and spin the result does not contradict."""
    if not matches:
        raise InputError(
            f"{name} ({atoms.get_chemical_formula()}) is none of the proposed structures, so "
            "nothing was added. Results must be single points: was it relaxed, or is it from "
            "another run?"
        )
    kept = list(matches)
    for quantity, value in charge_and_multiplicity(atoms).items():
        default = default_charge if quantity == "charge" else None
        asked = [charge_and_multiplicity(job.atoms).get(quantity, default) for job, _ in kept]
        wanted = value if value in asked else None  # a job that states none takes any value
        if wanted not in asked:
            raise InputError(
                f"{name} states {quantity} {value:g}, but its job {kept[0].job.number} has "
                f"{quantity} {asked[0]:g}, so nothing was added. Compute it in the job's state"
            )
        kept = [match for match, stated in zip(kept, asked, strict=True) if stated == wanted]
    if atoms.get_initial_magnetic_moments().any():
        magnetic = [match for match in kept if match.job.atoms.get_initial_magnetic_moments().any()]
        kept = magnetic or kept
    return kept


def _offers(name: str, atoms: Atoms, result: JobResult, matches: list[Match]) -> list[_Offer]:
    """Return the result's offers to the jobs that it fits best."""
    closest = min(match.motion.deviation for match in matches)
    named = _named_job(atoms)
    # Fits that are about as good as the best one differ from it only by rounding. `EXACT` is the
    # misfit in Å that printed decimals leave.
    matches = [match for match in matches if match.motion.deviation <= 2 * closest + EXACT]
    # Where the jobs differ in more than geometry, the likeliest job decides which the result is of.
    named_matches = [match for match in matches if match.job.number == named]
    unrotated_matches = [match for match in matches if not match.motion.turns]
    variants = {_variant(match) for match in named_matches or unrotated_matches or matches}
    info = {key: value for key, value in atoms.info.items() if str(key).lower() in LABEL_INFO_KEYS}
    offers = []
    for match in matches:
        if _variant(match) not in variants:
            continue
        mapped = result
        if result.labels:
            labels = match.motion.labels_for(match.job.atoms, atoms, result.labels)
            mapped = replace(result, labels=labels, info=info)
        offers.append(_Offer(name, match, mapped, match.job.number == named))
    return offers


def _named_job(atoms: Atoms) -> int | None:
    """Return the job that a result names, by its key ``job`` or by a path such as job-000012/."""
    if isinstance(atoms.info.get("job"), int | np.integer):
        return int(atoms.info["job"])
    origin = origin_of(atoms)
    numbers = re.findall(r"job-(\d+)", origin[0]) if origin else []
    return int(numbers[-1]) if numbers else None


def _variant(match: Match) -> tuple[Any, ...]:
    """Return what a job asks for besides its geometry. It is empty for the plainest job."""
    job = match.job
    stated = charge_and_multiplicity(job.atoms).items() - {("charge", 0), ("multiplicity", 1)}
    moments = job.atoms.get_initial_magnetic_moments()[np.argsort(match.motion.order)]
    parts = {
        "state": sorted(stated),
        "moments": moments.round(2).tolist() if moments.any() else None,
        "settings": sorted(job.settings.items()),
        "repeat": job.repeat,
    }
    return tuple((name, str(value)) for name, value in parts.items() if value)


def _place_by_elimination(
    candidates: Sequence[_Offer], unambiguous: Mapping[int, list[_Offer]], labels: Mapping[int, Job]
) -> _Offer | None:
    """Place a result that does not say which of several states of one geometry it is in.

    It belongs to the job that states no charge, spin or settings, if all the other jobs have
    results already. Otherwise it is left out, with a warning unless it only repeats a known result.
    """
    open_offers = []
    for offer in candidates:
        known = [other.labels for other in unambiguous.get(offer.job.number, ()) if other.labels]
        if offer.job.number in labels:
            known.append(labels[offer.job.number].results)
        if any(map(offer.agrees_with, known)):
            return None
        if not known:
            open_offers.append(offer)
    if len(open_offers) == 1 and not _variant(open_offers[0].match):
        return open_offers[0]
    numbers = sorted(offer.job.number for offer in candidates)
    _warn(
        f"left out: {candidates[0].name} fits jobs {numbers}, which differ only in charge, spin, "
        f"moments or settings. State those in it, or put it in a folder named like "
        f"job-{numbers[0]:06d}"
    )
    return None


def _best_offers(
    ledger: Ledger, offers: Mapping[int, list[_Offer]]
) -> Iterator[tuple[Job, JobResult]]:
    """Yield each job with its best result, if that adds something.

    A job that has a label takes only a result with further kinds of label. If its label is held
    back, it takes one that differs. A result that repeats a dropped label is given to no job.
    """
    labels = ledger.all_labels
    dropped = ledger.dropped
    held_back = ledger.held_back
    withdrawn = set()
    for number in dropped & offers.keys():
        stored = labels[number].results if number in labels else {}
        names = {offer.name for offer in offers[number] if offer.agrees_with(stored)}
        if names:
            _warn(f"left out the result of job {number}, which was dropped")
        withdrawn |= names
    for number in sorted(offers.keys() - dropped):
        new = [offer for offer in offers[number] if offer.name not in withdrawn]
        if number in held_back:
            doubted = labels[number].results
            new = [offer for offer in new if offer.labels and not offer.agrees_with(doubted)]
        elif number in labels:
            known_names = labels[number].results.keys() | {"free_energy"}
            new = [offer for offer in new if offer.labels.keys() - known_names]
        best = min(new, key=lambda offer: offer.rank, default=None)
        if best and _is_acceptable(best, new):
            yield best.job, best.result


def _is_acceptable(best: _Offer, offers: Sequence[_Offer]) -> bool:
    """Tell whether an offer has what its job needs, and no equally good one contradicts it."""
    if not best.labels:
        return True
    job = best.job
    lacking = sorted(set(job.needs) - best.labels.keys())
    if lacking:
        _warn(f"left out: {best.name} has no {lacking[0]}, which job {job.number} needs")
        return False
    rivals = [
        offer
        for offer in offers
        if len(offer.labels) == len(best.labels) and offer.is_named == best.is_named
    ]
    for other in rivals:
        gap = abs(other.labels["energy"] - best.labels["energy"])
        if gap > MAX_ENERGY_CONFLICT * len(job.atoms):
            _warn(
                f"left out: {best.name} and {other.name} are both of job {job.number}, and differ "
                f"by {gap:.3g} eV. Hand in the right one alone"
            )
            return False
    return True


def _warn(message: str) -> None:
    warnings.warn(message, AseUqWarning, stacklevel=2)
