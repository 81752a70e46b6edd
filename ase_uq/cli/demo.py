"""Watch the whole job on copper: label, train, calibrate, and heat until the guard stops.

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_output(
        parser,
        "the folder for its files (ase-uq-demo, or the next free ase-uq-demo-N)",
    )
    parser.add_argument(
        "--seed", type=options.seed, default=0, help="for data, training and MD (0)"
    )


def run(arguments: argparse.Namespace) -> None:
    from ase_uq.workflows.demo import run_demo

    def say(text: str) -> None:
        print(text, file=sys.stderr if arguments.json else sys.stdout, flush=True)

    folder = arguments.output or (Path if arguments.force else free_name)("ase-uq-demo")
    demo = run_demo(folder, seed=arguments.seed, force=arguments.force, say=say)
    results = {name: getattr(demo.outcome, name) for name in ("stopped", "step", "reason")}
    options.report(
        arguments,
        results | {"test": demo.evaluation.todict(), "files": list(map(str, demo.files))},
        f"At {demo.temperature:.0f} K, MD {demo.outcome}.\n\nLook at {demo.files.picture}\n"
        "Then try your own data, in the place of this file:\n"
        f"  ase-uq train {demo.files.data} -o model.uq",
    )
