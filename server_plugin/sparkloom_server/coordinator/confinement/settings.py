"""The settings of a session that a confined tenant may read, and those that it may change.

Spark copies a session's settings into Hadoop's, where any key may name a class, a file or a host.
"""

from __future__ import annotations

import re
from fnmatch import translate
from functools import cache

from sparkloom_server.coordinator.confinement import lists


def may_get(key: str) -> bool:
    return may_set(key, None) or (_listed("readable", key) and not is_hidden(key))


def is_hidden(key: str) -> bool:
    return _listed("hidden", key)


def may_set(key: str, value: str | None) -> bool:
    # Spark would put another setting's value, or a variable of its environment, in place of ${...}.
    if value is not None and "${" in value:
        return False
    if _listed("codecs", key):
        return value is None or value.lower() in lists.names("sources", "codecs")
    return _listed("changeable", key)


def _listed(group: str, key: str) -> bool:
    return bool(_pattern(group).match(key))


@cache
def _pattern(group: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, lists.load("settings")[group].split())))
