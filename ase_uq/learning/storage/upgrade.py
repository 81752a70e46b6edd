"""All that is known of old run folders.

An old folder that has gone on says version 3, and still holds its old rounds. So a round is
upgraded by its content, as it is read, and its files are never written again.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def has_old_version(header: Mapping[str, Any]) -> bool:
    """Tell whether ``run.json`` still admits a program that would misread new rounds."""
    return header["format_version"] < 3


def missing_md_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return what an older run of a `Thermostat` did without storing it."""
    return {"thermostat": "langevin"} if "friction" in stored and "thermostat" not in stored else {}


def upgraded_round(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a plan or a record, with the fields that older rounds lack."""
    missing: dict[str, Any] = {}
    if "training" in content:
        missing |= {"retired": [], "learned": [n for n in content.get("absorbed", []) if n > 0]}
    if content["task"] == "md":
        missing |= {"reasons": [], "own_file": None, "true_shares": [], "stop_errors": []}
    if "check" in content:
        content = content | {"check": {"broke_off": False} | content["check"]}
    return missing | content
