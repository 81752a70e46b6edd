"""Make a checked, fast potential from a structure and your own DFT input.

It explores the stated conditions, labels small cells, trains the built-in potential, and checks
it on fresh labels. It writes the model, and a report beside it. Run it again to resume.

examples:
  ase-uq build silicon.cif --oracle si.pwi --temperature 1200 -o silicon.uq
  ase-uq build salt.cif --oracle vasp/ --command "srun vasp_std" --pressure 0 -o salt.uq
  ase-uq build ethanol.xyz --oracle pyscf:pbe/def2-svp --workers 4 -o ethanol.uq

To submit the jobs yourself, repeat the second line until none are left:
  ase-uq build silicon.cif --oracle si.pwi -o silicon.uq --propose
  ase-uq build silicon.cif --oracle si.pwi -o silicon.uq --add-labels silicon-build/rounds
"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import labelling, options
from ase_uq.errors import InputError

if TYPE_CHECKING:
    from ase_uq.workflows.building.result import Build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq build``."""
    parser.add_argument("structure", type=Path, help="a crystal, a liquid or a molecule")
    parser.add_argument("--temperature", type=options.positive, default=300.0, help="in K (300)")
    parser.add_argument("--pressure", type=options.finite, help="in GPa (a fixed cell)")
    parser.add_argument(
        "--tolerance", type=options.positive, help="the largest force error, in eV/Å (1)"
    )
    parser.add_argument("--seed", type=options.seed, help="for the random numbers (0)")
    parser.add_argument("--max-steps", type=options.count, help="the budget of each training")
    parser.add_argument(
        "--no-sevennet", action="store_true", help="rattle the first structures, without SevenNet"
    )
    options.add_elements(parser)
    options.add_output(parser, "the model file to write", required=True)
    group = labelling.add_arguments(
        parser, None, "the structure's, from 32 to 128", can_write=False
    )
    group.add_argument("--max-labels", type=options.count, help="the budget of jobs (100)")
    group.add_argument("--directory", type=Path, help="keeps labels and models (OUTPUT-build)")
    group.add_argument("--propose", action="store_true", help="write out the jobs, to submit")
    group.add_argument(
        "--add-labels", nargs="+", type=Path, metavar="PATH", help="the outputs of those jobs"
    )
    group.add_argument(
        "--skip-missing", action="store_true", help="go on without the jobs that have no output"
    )


def run(arguments: argparse.Namespace) -> None:
    """Build the potential, or take it as far as the labels allow, and print the report."""
    if arguments.propose or arguments.add_labels or arguments.skip_missing:
        options.refuse(arguments, labelling.RUNNING_FLAGS, "is not for jobs that you submit")

    from ase_uq import build_potential
    from ase_uq.data.reading import read_structures

    output = arguments.output
    for source in (arguments.structure, Path(arguments.oracle)):
        if output.exists() and source.exists() and output.samefile(source):
            raise InputError(f"{output} is an input; choose another output")
    atoms = read_structures(arguments.structure, arguments.elements)[-1]
    with (
        labelling.as_keywords(arguments) as keywords,
        labelling.resumable("the same command resumes"),
    ):
        build = build_potential(
            atoms,
            temperature=arguments.temperature,
            pressure=arguments.pressure,
            tolerance=arguments.tolerance,
            max_labels=arguments.max_labels,
            output=output,
            force=arguments.force,
            directory=arguments.directory or output.with_name(f"{output.stem}-build"),
            seed=arguments.seed,
            use_sevennet=False if arguments.no_sevennet else None,
            fit_options={"max_steps": arguments.max_steps} if arguments.max_steps else None,
            propose=arguments.propose,
            results=arguments.add_labels,
            skip_missing=arguments.skip_missing,
            callback=labelling.show_round,
            **keywords,
        )
    _report(build, arguments)


def _report(build: Build, arguments: argparse.Namespace) -> None:
    """Print the report and the files, or else the jobs that wait and how to hand them in."""
    from ase_uq.workflows.build import report_path

    results: dict[str, Any] = {
        "converged": build.converged,
        "reason": build.reason,
        "labels": build.labels,
        "reference_seconds": build.reference_seconds,
        "mesh_noise": build.mesh_noise._asdict() if build.mesh_noise else None,
        "evaluation": build.evaluation.todict() if build.evaluation else None,
        "waiting": [atoms.info["file"] for atoms in build.waiting],
    }
    text = str(build)
    if build.waiting:
        folder = Path(results["waiting"][0]).parent
        text = (
            f"{len(build.waiting)} jobs wait in {folder}. Run each in its folder, and then repeat "
            f"this command with --add-labels {shlex.quote(str(folder))}"
        )
    elif build.calculator:
        results |= {"model": str(arguments.output), "report": str(report_path(arguments.output))}
        text += f"\nWrote {results['model']} and {results['report']}."
    options.report(arguments, results, text)
