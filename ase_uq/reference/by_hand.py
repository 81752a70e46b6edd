"""Results that users computed themselves: which jobs each one answers, and with what label."""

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
from ase_uq.reference.writing import charge_in
from ase_uq.structures.electronic_state import charge_and_multiplicity

ABOUT_THE_LABEL = (*LEVEL_KEYS, MIX_ACCEPTED, ACCEPTED)
"""The keys of a result's ``info`` that stay with its label."""
CONFLICT = 0.005
"""eV for each atom. Two results of one job that differ by more cannot both be right."""


@dataclass(frozen=True)
class _Offer:
    """A result as the answer to one job."""

    name: str
    """What to call the result in a message."""
    match: Match
    result: JobResult
    """Its labels are in the job's frame."""
    is_named: bool
    """Whether the result says that it is of this job."""

    @property
    def job(self) -> Job:
        return self.match.job

    @property
    def labels(self) -> dict[str, Any]:
        return self.result.labels or {}

    @property
    def rank(self) -> tuple[Any, ...]:
        """The best offer has the lowest: the fullest, and then the job's own result."""
        motion = self.match.motion
        return -len(self.labels), not self.is_named, motion.turns, motion.deviation

    def repeats(self, labels: Mapping[str, Any]) -> bool:
        """Tell whether it agrees with these labels of the same structure."""
        return bool(self.labels) and not difference(labels, self.labels, len(self.job.atoms))


def match_results(
    ledger: Ledger, source: Source, reading: Mapping[str, Any], write_options: Mapping[str, Any]
) -> list[tuple[Job, JobResult]]:
    """Read results, and return what they add to the ledger's jobs.

    A result answers every job that it can be laid onto. One that answers none is refused.
    """
    if not ledger.jobs:
        raise InputError(f"nothing has been proposed in {ledger.path}; call propose first")
    matcher = Matcher(ledger.jobs.values())
    charge = charge_in(write_options)
    offers: dict[int, list[_Offer]] = defaultdict(list)
    unclear: list[list[_Offer]] = []
    for name, atoms, result in _read(source, reading):
        matches = matcher(atoms)
        if not matches and not result.labels:
            continue  # it was left out with its cause already
        found = _offers(name, atoms, result, _in_its_state(name, atoms, matches, charge))
        if len({_variant(offer.match) for offer in found}) > 1:
            unclear.append(found)
            continue
        for offer in found:
            offers[offer.job.number].append(offer)
    labels = ledger.all_labels
    placed = [_by_elimination(found, offers, labels) for found in unclear]
    for offer in filter(None, placed):
        offers[offer.job.number].append(offer)
    return list(_chosen(ledger, offers))


def _read(source: Source, reading: Mapping[str, Any]) -> list[tuple[str, Atoms, JobResult]]:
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
            _note(f"left out: {name}: {result.cause}")
        if atoms.calc is not None:  # a bare structure is an input, and no failure of its job
            results.append((name, atoms, result))
    for error, frame in rejected:
        _note(f"left out: {error}")
        if frame is not None and not isinstance(error, GeometryError):
            results.append(("a result", frame, JobResult(cause=str(error))))
    return results


def _in_its_state(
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
        wanted = value if value in asked else None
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
    matches = [match for match in matches if match.motion.deviation <= 2 * closest + EXACT]
    # Where the jobs differ in more than geometry, the result's own job decides which it is of.
    own_jobs = [match for match in matches if match.job.number == named]
    own_jobs = own_jobs or [match for match in matches if not match.motion.turns] or matches
    variants = {_variant(match) for match in own_jobs}
    info = {key: value for key, value in atoms.info.items() if str(key).lower() in ABOUT_THE_LABEL}
    offers = []
    for match in (match for match in matches if _variant(match) in variants):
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


def _by_elimination(
    found: Sequence[_Offer], clear: Mapping[int, list[_Offer]], labels: Mapping[int, Job]
) -> _Offer | None:
    """Place a result that does not say which of several states of one geometry it is in.

    It is of the job that states nothing, if all others have results of their own.
    """
    open_offers = []
    for offer in found:
        known = [other.labels for other in clear.get(offer.job.number, ()) if other.labels]
        if offer.job.number in labels:
            known.append(labels[offer.job.number].results)
        if any(map(offer.repeats, known)):
            return None
        if not known:
            open_offers.append(offer)
    if len(open_offers) == 1 and not _variant(open_offers[0].match):
        return open_offers[0]
    numbers = sorted(offer.job.number for offer in found)
    _note(
        f"left out: {found[0].name} fits jobs {numbers}, which differ only in charge, spin, "
        f"moments or settings. State those in it, or put it in a folder named like "
        f"job-{numbers[0]:06d}"
    )
    return None


def _chosen(ledger: Ledger, offers: Mapping[int, list[_Offer]]) -> Iterator[tuple[Job, JobResult]]:
    """Yield the best offer for each job that it has something new for."""
    labels = ledger.all_labels
    dropped = ledger.dropped
    held_back = ledger.held_back
    withdrawn = set()
    for number in dropped & offers.keys():
        stored = labels[number].results if number in labels else {}
        names = {offer.name for offer in offers[number] if offer.repeats(stored)}
        if names:
            _note(f"left out the result of job {number}, which was dropped")
        withdrawn |= names
    for number in sorted(offers.keys() - dropped):
        new = [offer for offer in offers[number] if offer.name not in withdrawn]
        if number in held_back:
            new = [o for o in new if o.labels and not o.repeats(labels[number].results)]
        elif number in labels:
            has = labels[number].results.keys() | {"free_energy"}
            new = [offer for offer in new if offer.labels.keys() - has]
        best = min(new, key=lambda offer: offer.rank, default=None)
        if best and _can_stand(best, new):
            yield best.job, best.result


def _can_stand(best: _Offer, offers: Sequence[_Offer]) -> bool:
    """Tell whether an offer has what its job needs, and no like one contradicts it."""
    if not best.labels:
        return True
    job = best.job
    lacking = sorted(set(job.needs) - best.labels.keys())
    if lacking:
        _note(f"left out: {best.name} has no {lacking[0]}, which job {job.number} needs")
        return False
    for other in (offer for offer in offers if offer.rank[:2] == best.rank[:2]):
        gap = abs(other.labels["energy"] - best.labels["energy"])
        if gap > CONFLICT * len(job.atoms):
            _note(
                f"left out: {best.name} and {other.name} are both of job {job.number}, and differ "
                f"by {gap:.3g} eV. Hand in the right one alone"
            )
            return False
    return True


def _note(message: str) -> None:
    warnings.warn(message, AseUqWarning, stacklevel=2)
