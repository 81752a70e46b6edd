"""`TrainingJob`: the settings and the output file that all kinds of `ase_uq.train` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ase_uq.calculator import UncertainCalculator
from ase_uq.workflows.outputs import check_output


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of one call of `ase_uq.train`, after they were checked."""

    seed: int
    fit_options: Mapping[str, Any]
    """The budget, the device and the weights in the loss, as a potential's ``fit`` takes them."""
    bar_settings: Mapping[str, Any]
    """The settings of the error bars, as `UncertainCalculator` takes them."""
    shape: Mapping[str, Any]
    """The ``size``, ``cutoff`` and ``hidden`` of a new potential, where they were given."""
    output: Path | None
    """The model file to write, if any."""
    force: bool
    """Whether existing outputs may be replaced."""
    inputs: Sequence[Path]
    """The files and folders that no output may replace."""
    note: Callable[[str], None]
    """Called with each remark on the progress of the training."""
    started: float
    """When the job began, in the seconds of `time.monotonic`."""

    def check_output(self, path: Path, hint: str = "") -> None:
        """Refuse a path that the job cannot or must not write."""
        check_output(path, self.force, self.inputs, f" (force=True){hint}")

    def save(self, calculator: UncertainCalculator) -> None:
        """Write the model to the output, if there is one."""
        if self.output:
            calculator.save(self.output)

    def save_and_stop(self, calculator: UncertainCalculator) -> NoReturn:
        """Write the model of an interrupted fit, and `stop`."""
        self.save(calculator)
        self.stop()

    def stop(self) -> NoReturn:
        """Raise the interrupt again, with the name of the file that holds the weights."""
        raise KeyboardInterrupt(f"the best weights so far are in {self.output}") from None

    def time_limit(self, default: float | None) -> str:
        """Return a clause such as ", for up to 600 s" for a note, or "" if time is not limited.

        ``default`` is the limit in seconds that holds when the user has set no budget.
        """
        if "max_steps" in self.fit_options:
            default = None
        seconds = self.fit_options.get("max_seconds", default)
        return f", for up to {seconds:.0f} s" if seconds else ""
