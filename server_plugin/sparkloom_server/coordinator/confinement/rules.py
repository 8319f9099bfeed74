"""What one confined caller may do, by a DataFrame or in SQL. Each check raises its refusal."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate
from functools import cache

from sparkloom_protos.errors import NotAllowedError
from sparkloom_server.config import PREFIX
from sparkloom_server.coordinator.confinement import data_types, lists
from sparkloom_server.coordinator.confinement.installed import Installed
from sparkloom_server.coordinator.confinement.paths import Paths
from sparkloom_server.coordinator.tenancy.identity import Caller

# A string or a map of strings that is written out, and None for any other expression. A call of a
# schema_of_ function counts as "", since it gives DDL.
Argument = str | Mapping[str, str] | None

_LONGEST_SHOWN = 300
# It sets what input_file_name() gives in one task. `transform` needs it after a shuffle.
_RESTORES_FILE = ["java_method", "org.apache.spark.rdd.InputFileBlockHolder", "set"]


@dataclass(frozen=True)
class Confinement:
    caller: Caller
    installed: Installed
    paths: Paths

    def refusal(self, what: str, way_out: str = "") -> NotAllowedError:
        """`what` is the subject of a sentence, such as "ADD JAR". `way_out` is a sentence."""
        trust = f"{PREFIX}tenant.{self.caller.user}.allowUserCode=true"
        who = " for its writers" if self.caller.is_reader else ""
        return NotAllowedError(
            f"{what[:_LONGEST_SHOWN]} is refused, because you are confined. {way_out}{way_out and ' '}"
            f"The server's operator can allow it{who} with {trust}."
        )

    def change(self, what: str) -> None:
        """Anything that outlasts the session."""
        if self.caller.is_reader:
            raise NotAllowedError(
                f"{what[:_LONGEST_SHOWN]} is refused, because your role is reader. It needs a token that was "
                "made with --role writer."
            )

    def read(self, path: str) -> None:
        """`path` is as Hadoop takes it, and may be a pattern."""
        self.paths.read(path)

    def write(self, path: str) -> None:
        self.change(f"Writing to {path}")
        self.paths.write(path)

    def source(self, name: str, options: Mapping[str, str], writing: bool = False) -> None:
        """A format, which is empty for the default one, and its options, with any paths among them."""
        name = name or self.installed.default_source
        if name.lower() not in lists.names("sources", "allowed"):
            way_out = "Use a format of files, or a table of a catalog that the operator added."
            raise self.refusal(f"The data source {name}", way_out)
        self.options(options, writing)

    def options(self, options: Mapping[str, str], writing: bool = False) -> None:
        """Spark copies options into Hadoop's settings, so each must be listed."""
        reach = self.write if writing else self.read
        paths: list[tuple[Callable[[str], None], str]] = []
        for name, value in options.items():
            # Java and Python differ on the case of other letters.
            match name.lower() if name.isascii() else "":
                case "path":
                    paths.append((reach, value))
                case "paths":
                    paths += [(reach, each) for each in _strings_in(value)]
                case "basepath":
                    paths.append((self.read, value))
                case "checkpointlocation":
                    paths += [(self.write, value), (self.paths.resume, value)]
                # Spark takes any other value for a class.
                case "compression" | "codec" if value.lower() in lists.names("sources", "codecs"):
                    pass
                case key if key not in lists.names("sources", "options"):
                    raise self.refusal(f"The option {name}")
        # Last, since a write claims its folder.
        for use, path in paths:
            use(path)

    def function(self, name: str, arguments: Sequence[Argument]) -> None:
        """Any call. It passes if `name` is no function of Spark's own."""
        name = name.lower()
        if name in lists.names("functions", "allowed") or [name, *arguments[:2]] == _RESTORES_FILE:
            return
        if name in lists.names("functions", "with_schema"):
            if len(arguments) < 2 or not isinstance(arguments[1], str):
                raise self.refusal(f"{name} with a schema that is computed", "Write the schema as a string.")
            self.data_type(arguments[1])
            self._options_of_call(name, arguments[2:])
        elif name in lists.names("functions", "with_options"):
            self._options_of_call(name, arguments[1:])
        elif name in lists.names("functions", "refused") or name in self.installed.functions:
            raise self.refusal(f"The function {name}")

    def data_type(self, text: str) -> None:
        """A type or a schema, as JSON or DDL, or a column's metadata."""
        if code := data_types.code_in(text):
            raise self.refusal(code)

    def get_setting(self, key: str) -> None:
        """As SET does, which also reads Hadoop's settings."""
        if not _may_get(key):
            raise self.refusal(f"Reading the setting {key}")

    def look_up_settings(self, keys: Sequence[str]) -> None:
        """Libraries such as MLflow look for settings of their own. One that is not set hides nothing."""
        if unlisted := [key for key in keys if not _may_get(key)]:
            for key in list(filter(_is_hidden, unlisted)) or self.installed.set_among(unlisted):
                self.get_setting(key)

    def set_setting(self, key: str, value: str | None = None) -> None:
        """With None, it is unset."""
        if not _may_set(key, value):
            raise self.refusal(f"Changing the setting {key}")

    def _options_of_call(self, name: str, arguments: Sequence[Argument]) -> None:
        for options in arguments:
            if not isinstance(options, Mapping):
                raise self.refusal(
                    f"{name} with options that are computed", "Write them as map('key', 'value')."
                )
            self.options(options)


def _strings_in(array: str) -> list[str]:
    """One empty string, which is no path, if it is not a JSON array."""
    try:
        values = json.loads(array)
    except (ValueError, RecursionError):
        return [""]
    return list(map(str, values)) if isinstance(values, list) else [""]


def _may_get(key: str) -> bool:
    return _may_set(key, None) or (_listed("readable", key) and not _is_hidden(key))


def _is_hidden(key: str) -> bool:
    return _listed("hidden", key)


def _may_set(key: str, value: str | None) -> bool:
    """Spark copies a session's settings into Hadoop's, where any key may name a class, a file or a host."""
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
