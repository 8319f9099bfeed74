"""What one confined caller may do, by a DataFrame or in SQL. Each check raises its refusal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sparkloom_protos.errors import NotAllowedError
from sparkloom_server.config import PREFIX
from sparkloom_server.coordinator.confinement import data_types, functions, settings, sources
from sparkloom_server.coordinator.confinement.installed import Installed
from sparkloom_server.coordinator.confinement.paths import Paths
from sparkloom_server.coordinator.tenancy.identity import Caller

_LONGEST_SHOWN = 300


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
        sources.check(self, name or self.installed.default_source, options, writing=writing)

    def options(self, options: Mapping[str, str], writing: bool = False) -> None:
        """Those that are given with a table's name."""
        sources.check_options(self, options, writing=writing)

    def function(self, name: str, arguments: Sequence[functions.Argument]) -> None:
        """Any call. It passes if `name` is no function of Spark's own."""
        functions.check(self, name, arguments)

    def data_type(self, text: str) -> None:
        """A type or a schema, as JSON or DDL."""
        if named := data_types.class_in(text):
            raise self.refusal(f"The user-defined type {named}")

    def get_setting(self, key: str) -> None:
        if not settings.may_get(key):
            raise self.refusal(f"Reading the setting {key}")

    def set_setting(self, key: str, value: str | None = None) -> None:
        """With None, it is unset."""
        if not settings.may_set(key, value):
            raise self.refusal(f"Changing the setting {key}")
