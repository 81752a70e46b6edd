"""Making sure that all labels in a run folder come from one oracle (reference calculator).

``oracle.json`` lists the signatures of the oracles that are known to give the folder's labels. A
signature is a hash of an oracle's source code and the values that it refers to. An oracle with a
new signature must first reproduce a few stored labels.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ase_uq.errors import OtherOracleError, RunFolderError
from ase_uq.reference.checks import difference
from ase_uq.reference.jobs import Job
from ase_uq.reference.signature import Signature
from ase_uq.reference.store import LabelStore
from ase_uq.storage.files import read_json, write_json


@contextmanager
def same_oracle(store: LabelStore) -> Iterator[None]:
    """Refuse an oracle that would not have given the labels of this store."""
    oracle = store.labelling.oracle
    if oracle is None:
        yield
        return
    store.check_input()
    store.labelling.check_can_start()
    if not is_known(store):
        jobs = _jobs_to_repeat(store)
        for job in jobs:
            _repeat(store, job)
        # With no label to go by, nothing says that the earlier oracles were the same.
        _add_signature(store, known_signatures(store) if jobs else [])
    try:
        yield
    finally:
        # An oracle that counts its calls, or keeps a cache, looks new after its own work.
        if not is_known(store):
            _add_signature(store, known_signatures(store))


def known_signatures(store: LabelStore) -> list[dict[str, Any]]:
    """Return the signatures of the oracles that are known to give this store's labels."""
    return read_json(store.path / "oracle.json").get("signatures", [])


def is_known(store: LabelStore) -> bool:
    """Tell whether the store's oracle is known to give its labels, which costs no job."""
    return Signature(store.labelling.oracle).is_among(known_signatures(store))


def _add_signature(store: LabelStore, kept: list[dict[str, Any]]) -> None:
    """Store the present oracle's signature, together with those that are ``kept``."""
    signature = Signature(store.labelling.oracle).todict()
    if signature not in kept:
        write_json(store.path / "oracle.json", {"signatures": [*kept, signature]})


def _jobs_to_repeat(store: LabelStore) -> list[Job]:
    """Return the smallest labelled jobs that together hold all elements.

    Among jobs of one size, those with large forces are preferred, since they show a difference
    best.
    """

    def preference(job: Job) -> tuple[int, float]:
        return len(job.atoms), -np.abs(job.results.get("forces", 0.0)).max()

    chosen = []
    elements: set[int] = set()
    for job in sorted(store.usable.values(), key=preference):
        if not elements.issuperset(job.atoms.numbers):
            elements.update(job.atoms.numbers)
            chosen.append(job)
    return chosen


def _repeat(store: LabelStore, job: Job) -> None:
    """Run a labelled job again, and refuse an oracle that gives another label."""
    folder = store.path / "repeats" / store.job_path(job).name
    shutil.rmtree(folder, ignore_errors=True)  # its result may be that of yet another oracle
    ((_, result),) = store.labelling.run([(job, folder)])
    if result.labels is None:
        raise RunFolderError(
            f"the oracle had to repeat job {job.number}, to show that it is the one of "
            f"{store.path}, and failed with: {result.cause}. Fix that, or use a new folder"
        )
    gap = difference(job.results, result.labels, len(job.atoms))
    if gap:
        raise OtherOracleError(
            f"{store.path} holds the labels of another oracle: on job {job.number}, this one "
            f"differs by {gap}. Use a new folder, or the oracle that the run began with"
        )
