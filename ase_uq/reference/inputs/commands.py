"""The words that start a DFT program.

They come from the caller, from ASE's configuration, or from the program's usual name. They never
come from a run folder or a model file, since people pass those around. No shell sees them.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from ase.config import Config

from ase_uq.errors import InputError
from ase_uq.reference.inputs.base import DFTInput

SHELL_OPERATOR = re.compile(r"\d?[<>]\S*|&>\S*|\|\|?|&&?|;")
"""A word that only a shell understands, such as the > of a redirection."""
INPUT_FLAGS = ("-i", "-in", "-inp", "-input")
"""The flags with which a command in ASE's configuration may name its input file."""


def command_words(dft_input: DFTInput, command: str | Sequence[str] | None) -> list[str]:
    """Return the words that start the program, without the names of a job's files."""
    if command is None:
        words = _configured(dft_input) or [_usual_program(dft_input)]
    else:
        words = _split(command) if isinstance(command, str) else list(map(os.fspath, command))
    if not words:
        raise InputError("the command is empty")
    for word in words:
        if SHELL_OPERATOR.fullmatch(word):
            raise InputError(
                f"the command runs without a shell, so it cannot hold {word!r}. The files of each "
                "job are named for you. For anything more, write a script and name that"
            )
    return [_independent_of_folder(word) for word in words]


def check_program_exists(dft_input: DFTInput, words: Sequence[str]) -> None:
    """Refuse a command whose program this machine lacks, or an input whose files it lacks."""
    if shutil.which(words[0]) is None:
        raise InputError(
            f"cannot start {dft_input.code}: there is no program {words[0]!r}. Put it on the PATH, "
            f'or say how it starts, as in --command "mpirun -np 8 {dft_input.programs[0]}"'
        )
    dft_input.check_can_run()


def _configured(dft_input: DFTInput) -> list[str]:
    """Return the command that ASE would use, up to where that names its own files."""
    commands = [os.environ.get(name) for name in dft_input.ase_variables]
    if dft_input.ase_section:
        commands.append(Config.read().parser.get(dft_input.ase_section, "command", fallback=None))
    words = _split(next(filter(None, commands), ""))
    return list(takewhile(lambda word: not _names_a_file(word), words))


def _names_a_file(word: str) -> bool:
    return "PREFIX" in word or word in INPUT_FLAGS or word.startswith(("<", ">"))


def _usual_program(dft_input: DFTInput) -> str:
    return next(filter(shutil.which, dft_input.programs), dft_input.programs[0])


def _split(command: str) -> list[str]:
    """Split a command as a shell would. The path of a program needs no quotes if it is alone."""
    if os.path.isfile(command):
        return [command]
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(f"cannot read the command {command!r}: {error}") from None


def _independent_of_folder(word: str) -> str:
    """Make a word such as ./run.sh absolute, since each job runs in a folder of its own."""
    path = os.path.expanduser(word)
    is_script_here = os.path.isfile(path) and shutil.which(word) is None
    is_path = os.sep in path and os.path.exists(path)
    return str(Path(path).absolute()) if is_script_here or is_path else word
