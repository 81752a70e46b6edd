"""`train`: from labelled structures to a calculator with error bars.

This module checks the arguments and reads the data. The training itself is in
`ase_uq.workflows.training`, with one module for each of its three kinds: a new potential, a tuned
or corrected base model, and a fast student of such a model.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from ase import Atoms

from ase_uq.data.labels import attached_results, with_results
from ase_uq.data.reading import Source, read_dataset
from ase_uq.data.splitting import split_isolated_atoms
from ase_uq.errors import InputError
from ase_uq.potentials.gmp_snn.learned_inputs import SHAPES
from ase_uq.potentials.training.budget import check_positive
from ase_uq.storage.files import PathLike
from ase_uq.uncertainty.file import MODEL, is_model_file
from ase_uq.uncertainty.scales import SCALES
from ase_uq.workflows.training.from_base import open_base, train_from_base
from ase_uq.workflows.training.from_scratch import split_files, train_from_scratch
from ase_uq.workflows.training.job import TrainingJob
from ase_uq.workflows.training.result import Training
from ase_uq.workflows.training.student import train_student

BACKENDS = ("gmp", "ibuq", "ensemble", "dropout")
"""The kinds of potential that can be trained from scratch."""
READING_OPTIONS = (
    "energy_key",
    "forces_key",
    "stress_key",
    "energy_unit",
    "theory",
    "accept_labels",
    "elements",
)
"""The keyword arguments that `train` passes on to `read_dataset`."""


def train(
    data: Source,
    *,
    base: Any = None,
    student: bool = False,
    output: PathLike | None = None,
    force: bool = False,
    backend: str | None = None,
    size: str | None = None,
    cutoff: float | None = None,
    hidden: Sequence[int] | None = None,
    message_layers: int | None = None,
    charges: Mapping[str, float] | None = None,
    fractions: Sequence[float] | None = None,
    group_by: str | None = None,
    save_split: PathLike | None = None,
    calculator: Any = None,
    device: str = "cpu",
    max_steps: int | None = None,
    max_seconds: float | None = None,
    energy_weight: float | None = None,
    force_weight: float | None = None,
    stress_weight: float | None = None,
    alpha: float = 0.1,
    force_coverage: str = "atom",
    scale: str = "auto",
    seed: int = 0,
    on_note: Callable[[str], None] | None = None,
    **reading: Any,
) -> Training:
    """Train a potential on labelled structures, and calibrate its error bars.

    Without a ``base``, the data are split, and a new potential is trained, calibrated and tested.
    With one, a few dozen structures are enough: a pretrained network is tuned, and any other model
    gets a correction. The bars then come from cross-validation, and there is no test set. An
    argument that the chosen kind of training cannot use is refused.

    Parameters
    ----------
    data
        A file, a folder, several of either, or labelled `Atoms`. Isolated atoms among them serve
        only as the reference energies of a new potential or a student.
    base
        ``"sevennet"``, ``"chgnet"``, ``"xtb"``, ``"emt"``, ``"module:function"``, a model file, a
        GemNet-OC checkpoint, a `Potential` or any ASE calculator. It is not changed.
    student
        Let the tuned or corrected base teach the built-in potential, which is fast and runs in
        LAMMPS. A base that was already fitted to these very structures teaches as it is.
    output
        The model file to write. A student's teacher is written beside it, as NAME-teacher.uq.
        After Ctrl-C, the best weights so far are calibrated and written, and the
        `KeyboardInterrupt` is raised again.
    force
        Replace outputs that exist. An input is never replaced.
    backend
        The kind of a new potential: ``"gmp"`` (the default), ``"ibuq"``, ``"ensemble"`` or
        ``"dropout"``.
    size, cutoff, hidden
        The shape of a new potential or a student: ``"standard"`` or ``"large"``, the cutoff in Å
        (5.5), and the widths of the hidden layers (64, 64, 64).
    message_layers, charges
        As for `GMPPotential`: 1 adds a layer of messages, and charges by symbol add their Coulomb
        energy. By default the data decide on such a term, and ``{}`` rules it out.
    fractions, group_by
        The shares for training, calibration and test, and what stays together, as for `split`. The
        default is (0.8, 0.1, 0.1), with more for calibration if a small set needs that.
    save_split
        A folder to write training.traj, calibration.traj and test.traj to.
    calculator
        The ASE calculator that a ``base`` file wraps and cannot rebuild, or its name.
    device
        ``"cpu"`` or ``"cuda"``.
    max_steps, max_seconds
        The budget. Only one in steps repeats exactly. The seconds are for all of the training.
    energy_weight, force_weight, stress_weight
        The weights in the loss (2, 1 and 0.1). Zero ignores the forces or the stress.
    alpha, force_coverage, scale
        The settings of the bars, as for `UncertainCalculator`.
    seed
        Fixes the split, the first weights and the order of batches.
    on_note
        Called with each remark on the progress of the training; `print` will do.
    **reading
        ``energy_key``, ``forces_key``, ``stress_key``, ``energy_unit``, ``theory``,
        ``accept_labels`` and ``elements`` go to `read_dataset`.

    Returns
    -------
    Training
        ``.calculator`` is the model, and ``.evaluation`` its errors and coverage on the test set,
        or None without one. ``.structures`` holds the sets. A tuned or corrected model has an
        ``.error_over_base``, and a student a ``.held_out_force_rmse`` and a ``.teacher``.

    Examples
    --------
    >>> from ase.build import bulk
    >>> from ase.calculators.emt import EMT
    >>> frames = [bulk("Cu", cubic=True) for _ in range(40)]
    >>> for seed, atoms in enumerate(frames):
    ...     atoms.rattle(0.1, seed)
    ...     atoms.calc = EMT()
    >>> result = train(frames, max_steps=50)
    >>> result.calculator.calibrated, result.evaluation.structures
    (True, 4)
    """
    started = time.monotonic()
    unknown = reading.keys() - READING_OPTIONS
    if unknown:
        raise InputError(f"train takes no argument {min(unknown)!r}")
    shape = _without_none(
        size=size, cutoff=cutoff, hidden=hidden, message_layers=message_layers, charges=charges
    )
    from_scratch = _without_none(
        backend=backend, fractions=fractions, group_by=group_by, save_split=save_split
    )
    _refuse_unused(base, student, calculator, scale, shape, from_scratch)
    _check_choices(backend, size, fractions, seed)
    check_positive(
        cutoff=cutoff, max_steps=max_steps, max_seconds=max_seconds, energy_weight=energy_weight
    )
    sources = _as_sequence(data)
    job = TrainingJob(
        seed=seed,
        fit_options=_without_none(
            max_steps=max_steps,
            max_seconds=max_seconds,
            device=device,
            energy_weight=energy_weight,
            force_weight=force_weight,
            stress_weight=stress_weight,
        ),
        bar_settings={"alpha": alpha, "force_coverage": force_coverage, "scale": scale},
        shape=shape,
        output=_optional_path(output),
        force=force,
        inputs=[Path(item).expanduser() for item in (*sources, base) if _is_path(item)],
        note=on_note or (lambda message: None),
        started=started,
    )
    _check_outputs(job, _optional_path(save_split))

    frames = read_dataset(sources, **reading)
    frames, free_atoms = split_isolated_atoms(frames)
    if base is None:
        return train_from_scratch(
            job,
            frames,
            free_atoms,
            backend=backend or "gmp",
            fractions=fractions,
            group_by=group_by,
            save_split=_optional_path(save_split),
        )
    base_model = open_base(base, calculator, device)
    if student:
        return train_student(job, frames, free_atoms, base_model)
    return train_from_base(job, frames, base_model)


def _refuse_unused(
    base: Any,
    student: bool,
    calculator: Any,
    scale: str,
    shape: Mapping[str, Any],
    from_scratch: Mapping[str, Any],
) -> None:
    """Refuse the arguments that this kind of training would ignore."""
    if base is None:
        if student or calculator is not None:
            flag = "--student" if student else "--calculator"
            raise InputError(f"{flag} needs --base (base=), such as --base sevennet")
        return
    if from_scratch:
        name = next(iter(from_scratch))
        raise InputError(
            f"--base takes no {_flag_and_keyword(name)}, which is for training from scratch"
        )
    if shape and not student:
        name = next(iter(shape))
        raise InputError(f"--base takes no {_flag_and_keyword(name)}, unless a --student follows")
    if calculator is not None and not (_is_path(base) and is_model_file(Path(base).expanduser())):
        raise InputError(f"{_flag_and_keyword('calculator')} is for a --base that is a model file")
    # These error scales need separate labels for their fit, or a predicted standard deviation.
    if scale in SCALES and SCALES[scale].needs in ("labels", "deviations"):
        raise InputError(f"--base takes no --scale {scale} (scale={scale!r})")


def _flag_and_keyword(name: str) -> str:
    """Return an argument's name both as the command and as the function spell it."""
    return f"--{name.replace('_', '-')} ({name}=)"


def _check_choices(
    backend: str | None, size: str | None, fractions: Sequence[float] | None, seed: int
) -> None:
    """Refuse an unknown backend or size, a wrong number of fractions, and an invalid seed."""
    for name, value, choices in (("backend", backend, BACKENDS), ("size", size, SHAPES)):
        if value is not None and value not in choices:
            raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    if fractions is not None and len(fractions) != 3:
        raise InputError(
            f"fractions must be three shares, for training, calibration and test, not {fractions}"
        )
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be a whole number from 0 up, not {seed!r}")


def _check_outputs(job: TrainingJob, split_folder: Path | None) -> None:
    """Refuse, before any training, a model file or split files that must not be written."""
    if job.output:
        job.check_output(job.output)
        MODEL.check_replaceable(job.output)
    if split_folder and split_folder.exists():
        for path in split_files(split_folder).values():
            job.check_output(path)


def _as_sequence(data: Source) -> Sequence[Any]:
    """Return the paths and structures in ``data``, so that they can be gone through twice."""
    if isinstance(data, str | os.PathLike | Atoms):
        return [data]
    if isinstance(data, Sequence):
        return data
    # A generator may yield one moving Atoms object again and again.
    return [
        with_results(item, attached_results(item)) if isinstance(item, Atoms) else item
        for item in data
    ]


def _without_none(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()
