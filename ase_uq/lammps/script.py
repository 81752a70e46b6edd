"""Running an input script that names ``pair_style ase_uq``, which LAMMPS itself does not know.

LAMMPS reads a copy of each file. In it, each ``pair_style``, ``pair_coeff``, ``include`` and
``jump`` is replaced by a call to Python, which answers with the command to run in its place.
LAMMPS itself still handles loops, variables and all else.
"""

from __future__ import annotations

import re
import shlex
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ase_uq.errors import InputError

STYLE_NAMES = ("ase_uq", "ase-uq")
"""The accepted spellings of the pair style."""
INTERCEPTED_COMMAND = r"(?P<name>pair_style|pair_coeff|include|jump)[ \t]+"
"""Matches the name of a command that Python must see."""
REST_OF_LINE = r"(?:&[ \t]*\n|[^\n])*"
"""Matches up to the end of a line, which ``&`` continues onto the next."""
LINES_TO_REWRITE = re.compile(
    r'""".*?"""|'
    rf"^[ \t]*(?:{INTERCEPTED_COMMAND}(?P<words>{REST_OF_LINE})|(?P<branch>if\b{REST_OF_LINE}))",
    re.M | re.S,
)
"""Matches such a command, an ``if`` that may quote one, or a triple-quoted text to leave alone."""
QUOTED_COMMAND = re.compile(
    rf"""(?P<quote>["'])[ \t]*{INTERCEPTED_COMMAND}(?P<words>.*?)(?P=quote)"""
)
"""Matches such a command in the branch of an ``if``."""
BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|[^#])*""")
"""Matches a line up to the first ``#`` outside quotes."""
HOOK_FUNCTION = "ase_uq_line"
"""The name in Python's ``__main__`` of the function that the rewritten script calls."""
ANSWER_VARIABLE = "ase_uq_next"
"""The LAMMPS variable in which that function leaves the command to run."""
NO_OP_COMMAND = "variable ase_uq_words delete"
"""A harmless command, for a line whose work Python has done."""
FAILING_COMMAND = "ase-uq-has-failed"
"""A command that LAMMPS does not know, which makes it end the script."""


def check_script(path: Path) -> None:
    """Refuse a script that cannot lead to the pair style."""
    if not re.search(r"ase[_-]uq|include|jump|pair_style\s+\$", _read_script(path)):
        raise InputError(
            f"{path} needs the lines 'pair_style ase_uq' and, after it, "
            "'pair_coeff * * MODEL ELEMENTS'"
        )


def run_script(lmp: Any, path: Path, attach: Callable[[str, list[str]], None]) -> None:
    """Run a script on all ranks, and call ``attach(model, elements)`` at each ``pair_coeff``."""
    with tempfile.TemporaryDirectory() as folder:
        script = _ScriptRewriter(lmp, Path(folder), attach)
        setattr(sys.modules["__main__"], HOOK_FUNCTION, script.answer)
        try:
            lmp.file(str(script.copy_of(path)))
        except Exception:
            if script.error:
                raise script.error from None
            raise
        finally:
            delattr(sys.modules["__main__"], HOOK_FUNCTION)


class _ScriptRewriter:
    """Writes the copies that LAMMPS reads, and answers the calls to Python in them."""

    def __init__(self, lmp: Any, folder: Path, attach: Callable[[str, list[str]], None]) -> None:
        self._lmp = lmp
        self._folder = folder
        self._attach = attach
        self._commands: list[tuple[str, str]] = []
        self._copies: dict[str, Path] = {}
        self._uses_our_style = False
        self.error: BaseException | None = None

    def copy_of(self, path: Path) -> Path:
        """Return the rewritten copy of a script. Files with the same text share one."""
        text = _read_script(path)
        if text not in self._copies:
            self._copies[text] = self._folder / f"{len(self._copies)}-{path.name}"
            self._copies[text].write_text(
                LINES_TO_REWRITE.sub(self._rewrite_line, text) + "\n", "utf-8"
            )
        return self._copies[text]

    def answer(self, number: int) -> None:
        """Tell LAMMPS what to run in the place of the intercepted command with this number.

        An error is kept for `run_script` to raise, since LAMMPS would only print it and go on.
        """
        try:
            command = self._replacement_for(*self._commands[number])
        except BaseException as error:
            self.error = error
            command = FAILING_COMMAND
        self._lmp.command(f'variable {ANSWER_VARIABLE} string """ {command} """')

    def _replacement_for(self, name: str, text: str) -> str:
        """Carry out a command if it concerns our pair style, and return what LAMMPS is to run."""
        # Passing the text through a variable makes LAMMPS substitute the variables in it.
        self._lmp.command(f'variable ase_uq_words string """ {text} """')
        words = shlex.split(self._lmp.extract_variable("ase_uq_words"))
        if name == "pair_style":
            self._uses_our_style = bool(words) and words[0] in STYLE_NAMES
        if name in ("include", "jump") and words and words[0] != "SELF":
            return shlex.join([name, str(self.copy_of(Path(words[0]))), *words[1:]])
        if name.startswith("pair") and self._uses_our_style:
            if name == "pair_coeff":
                if words[:2] != ["*", "*"] or len(words) < 4:
                    raise InputError("write 'pair_coeff * * MODEL ELEMENTS', with both stars")
                self._attach(words[2], words[3:])
            return NO_OP_COMMAND
        return f"{name} {text}"

    def _rewrite_line(self, match: re.Match[str]) -> str:
        if match["branch"]:
            return QUOTED_COMMAND.sub(self._rewrite_quoted, _join_continued_lines(match[0]))
        return "\n".join(self._hook_commands(match)) if match["name"] else match[0]

    def _rewrite_quoted(self, match: re.Match[str]) -> str:
        return " ".join(f'"{command}"' for command in self._hook_commands(match))

    def _hook_commands(self, match: re.Match[str]) -> list[str]:
        """Remember a command, and return the two that call Python and then run its answer."""
        arguments = BEFORE_COMMENT.match(_join_continued_lines(match["words"]))
        number = len(self._commands)
        self._commands.append((match["name"], arguments[0] if arguments else ""))
        return [f"python source here {HOOK_FUNCTION}({number})", f"${{{ANSWER_VARIABLE}}}"]


def _join_continued_lines(text: str) -> str:
    return re.sub(r"&[ \t]*\n", "", text)


def _read_script(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace")
