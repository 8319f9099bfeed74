"""Data sources and their options. Spark copies the options into Hadoop's settings, so each is listed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

from sparkloom_server.coordinator.confinement import lists

if TYPE_CHECKING:
    from sparkloom_server.coordinator.confinement.rules import Confinement


def check(confinement: Confinement, name: str, options: Mapping[str, str], *, writing: bool) -> None:
    if name.lower() not in _listed("allowed"):
        raise confinement.refusal(
            f"The data source {name}",
            "Use a format of files, or a table of a catalog that the operator added.",
        )
    check_options(confinement, options, writing=writing)


def check_options(confinement: Confinement, options: Mapping[str, str], *, writing: bool) -> None:
    reach = confinement.write if writing else confinement.read
    paths = []
    for name, value in options.items():
        # Java and Python differ on the case of other letters.
        match name.lower() if name.isascii() else "":
            case "path":
                paths.append((reach, value))
            case "paths":
                paths += [(reach, each) for each in _paths_in(value)]
            case "basepath":
                paths.append((confinement.read, value))
            case "checkpointlocation":
                paths.append((confinement.write, value))
            case "compression" | "codec" if is_codec(value):
                pass
            case key if key not in _listed("options"):
                raise confinement.refusal(f"The option {name}")
    # Last, since a write claims its folder.
    for use, path in paths:
        use(path)


def is_codec(name: str) -> bool:
    """Spark takes any other name for a class."""
    return name.lower() in _listed("codecs")


def _paths_in(value: str) -> list[str]:
    try:
        return [str(each) for each in list(json.loads(value))]
    except (ValueError, TypeError):
        return [""]


@cache
def _listed(group: str) -> frozenset[str]:
    return frozenset(lists.load("sources")[group].lower().split())
