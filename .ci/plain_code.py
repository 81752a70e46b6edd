"""Refuses two habits that ruff has no rule for. ``make lint`` runs it on all Python files.

    python .ci/plain_code.py PATH...

The first is a line that assigns unrelated values in parallel, as in ``a, b = x, y``. A swap is
allowed. The second is text or a list that is multiplied by a condition, as in ``"s" * (n > 1)``.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

PREDICATES = {"bool", "any", "all", "isinstance", "hasattr", "callable", "startswith", "endswith"}
PREDICATES |= {"exists", "isdigit", "isfinite", "issubset", "issuperset", "isdisjoint"}
YES_OR_NO = ("is_", "has_", "can_", "needs_", "are_")
"""How the names of conditions begin."""


def faults_in(source: str) -> Iterator[tuple[int, str]]:
    """Yield the line and the description of each fault."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign) and _is_parallel(node):
            yield node.lineno, "unrelated values are assigned in parallel; give each a line"
        if _is_switched_by_a_product(node):
            yield node.lineno, "text or a list is multiplied by a condition; write an if"


def _is_parallel(node: ast.Assign) -> bool:
    target = node.targets[0]
    if not (isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)):
        return False
    names = sorted(map(ast.unparse, target.elts))
    return names != sorted(map(ast.unparse, node.value.elts))


def _is_switched_by_a_product(node: ast.AST) -> bool:
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    for sequence, factor in ((node.left, node.right), (node.right, node.left)):
        if _has_words(sequence) and not isinstance(factor, ast.Constant) and _is_a_name(factor):
            return True  # nobody repeats words, so the name stands for a condition
        if _is_a_sequence(sequence) and _is_a_condition(factor):
            return True
    return False


def _is_a_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute)


def _has_words(node: ast.AST) -> bool:
    if isinstance(node, ast.List | ast.Tuple):
        return any(map(_has_words, node.elts))
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return isinstance(node, ast.JoinedStr) or (is_text and sum(map(str.isalpha, node.value)) > 2)


def _is_a_sequence(node: ast.AST) -> bool:
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_text or isinstance(node, ast.JoinedStr | ast.List | ast.Tuple | ast.ListComp)


def _is_a_condition(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare):
        return True
    if isinstance(node, ast.BoolOp):
        return any(map(_is_a_condition, node.values))
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    subject = node.func if isinstance(node, ast.Call) else node
    name = getattr(subject, "id", None) or getattr(subject, "attr", "")
    return name in PREDICATES or name.lstrip("_").startswith(YES_OR_NO)


def main(places: list[str]) -> int:
    """Print the faults in these files and folders, and return the exit status."""
    status = 0
    for place in map(Path, places):
        for path in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
            for line, fault in sorted(faults_in(path.read_text("utf-8"))):
                print(f"{path}:{line}: {fault}")
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
