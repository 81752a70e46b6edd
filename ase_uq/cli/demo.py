"""Run a demonstration on copper: make data, train, calibrate, and heat until MD is stopped.

ASE's EMT potential stands in for DFT. The guard stops the MD before the forces become unreliable.
It needs no download, and takes about a minute.

example:
  ase-uq demo -o copper-demo
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ase_uq.cli import options
from ase_uq.storage.files import free_name

DEFAULT_FOLDER = "ase-uq-demo"
"""Where the demo's files go without an ``--output``."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq demo``."""
    options.add_output(
        parser,
        "the folder for its files (ase-uq-demo, or the next free ase-uq-demo-N)",
    )
    parser.add_argument(
        "--seed", type=options.seed, default=0, help="for data, training and MD (0)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Run the demo, and print how it ended and what to try next."""
    from ase_uq.workflows.demo import run_demo

    def show_stage(text: str) -> None:
        # With --json, stdout must hold nothing but the JSON.
        print(text, file=sys.stderr if arguments.json else sys.stdout, flush=True)

    if arguments.output:
        folder = arguments.output
    elif arguments.force:
        folder = Path(DEFAULT_FOLDER)
    else:
        folder = free_name(DEFAULT_FOLDER)
    demo = run_demo(folder, seed=arguments.seed, force=arguments.force, on_stage=show_stage)
    results = {name: getattr(demo.outcome, name) for name in ("stopped", "step", "reason")}
    options.report(
        arguments,
        results | {"test": demo.evaluation.todict(), "files": list(map(str, demo.files))},
        f"At {demo.temperature:.0f} K, MD {demo.outcome}.\n\nLook at {demo.files.picture}\n"
        "Then try your own data, in the place of this file:\n"
        f"  ase-uq train {demo.files.data} -o model.uq",
    )
