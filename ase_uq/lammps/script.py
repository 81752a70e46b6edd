"""Running an input script that names ``pair_style ase_uq``, which LAMMPS itself does not know.

LAMMPS reads a copy of each file. In it, four commands are replaced by a call to Python, which
answers with the command to run in their place. Loops, variables and all else stay LAMMPS's own.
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

STYLES = ("ase_uq", "ase-uq")
COMMAND = r"(?P<name>pair_style|pair_coeff|include|jump)[ \t]+"
REST = r"(?:&[ \t]*\n|[^\n])*"
LINES = re.compile(
    rf'""".*?"""|^[ \t]*(?:{COMMAND}(?P<words>{REST})|(?P<branch>if\b{REST}))', re.M | re.S
)
QUOTED = re.compile(rf"""(?P<quote>["'])[ \t]*{COMMAND}(?P<words>.*?)(?P=quote)""")
HOOK = "ase_uq_line"
ANSWER = "ase_uq_next"
NOTHING = "variable ase_uq_words delete"
FAILURE = "ase-uq-has-failed"


def check_script(path: Path) -> None:
    """Refuse a script that cannot lead to the pair style."""
    if not re.search(r"ase[_-]uq|include|jump|pair_style\s+\$", _text(path)):
        raise InputError(
            f"{path} needs the lines 'pair_style ase_uq' and, after it, "
            "'pair_coeff * * MODEL ELEMENTS'"
        )


def run_script(lmp: Any, path: Path, attach: Callable[[str, list[str]], None]) -> None:
    """Run it on all ranks. ``attach`` gets the model and the elements of each ``pair_coeff``."""
    with tempfile.TemporaryDirectory() as folder:
        script = _Script(lmp, Path(folder), attach)
        setattr(sys.modules["__main__"], HOOK, script.answer)
        try:
            lmp.file(str(script.copy_of(path)))
        except Exception:
            if script.error:
                raise script.error from None
            raise
        finally:
            delattr(sys.modules["__main__"], HOOK)


class _Script:
    def __init__(self, lmp: Any, folder: Path, attach: Callable[[str, list[str]], None]) -> None:
        self._lmp = lmp
        self._folder = folder
        self._attach = attach
        self._commands: list[tuple[str, str]] = []
        self._copies: dict[str, Path] = {}
        self._is_ours = False
        self.error: BaseException | None = None

    def copy_of(self, path: Path) -> Path:
        if (text := _text(path)) not in self._copies:
            self._copies[text] = self._folder / f"{len(self._copies)}-{path.name}"
            self._copies[text].write_text(LINES.sub(self._line, text) + "\n", "utf-8")
        return self._copies[text]

    def answer(self, number: int) -> None:
        """LAMMPS would only print an error of this, and go on."""
        try:
            command = self._in_place_of(*self._commands[number])
        except BaseException as error:
            self.error = error
            command = FAILURE
        self._lmp.command(f'variable {ANSWER} string """ {command} """')

    def _in_place_of(self, name: str, text: str) -> str:
        self._lmp.command(f'variable ase_uq_words string """ {text} """')
        words = shlex.split(self._lmp.extract_variable("ase_uq_words"))
        if name == "pair_style":
            self._is_ours = any(word in STYLES for word in words[:1])
        if name in ("include", "jump") and words and words[0] != "SELF":
            return shlex.join([name, str(self.copy_of(Path(words[0]))), *words[1:]])
        if name.startswith("pair") and self._is_ours:
            if name == "pair_coeff":
                if words[:2] != ["*", "*"] or len(words) < 4:
                    raise InputError("write 'pair_coeff * * MODEL ELEMENTS', with both stars")
                self._attach(words[2], words[3:])
            return NOTHING
        return f"{name} {text}"

    def _line(self, found: re.Match[str]) -> str:
        if found["branch"]:
            return QUOTED.sub(self._quoted, _continued(found[0]))
        return "\n".join(self._calls(found)) if found["name"] else found[0]

    def _quoted(self, found: re.Match[str]) -> str:
        return " ".join(f'"{command}"' for command in self._calls(found))

    def _calls(self, found: re.Match[str]) -> list[str]:
        text = re.match(r"""(?:"[^"]*"|'[^']*'|[^#])*""", _continued(found["words"]))
        self._commands.append((found["name"], text[0] if text else ""))
        return [f"python source here {HOOK}({len(self._commands) - 1})", f"${{{ANSWER}}}"]


def _continued(text: str) -> str:
    return re.sub(r"&[ \t]*\n", "", text)


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace")
