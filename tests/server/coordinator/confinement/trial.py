"""Trying a route in a scene, and judging it by the traces that it leaves."""

import re
from contextlib import closing
from dataclasses import dataclass

import grpc
import pytest
from pyspark.errors import PySparkException

import sparkloom as sl
from tests.server.coordinator.confinement.evidence import Watch
from tests.server.coordinator.confinement.scene import CLASS, JVM_TYPE, SECRET
from tests.servers import contents_of

_LOOKED_FOR_CLASS = re.compile(
    rf"(ClassNotFound|(CLASS|SOURCE)_NOT_FOUND|CANNOT_LOAD|CODEC_NOT_AVAILABLE|[Cc]an ?not load).*{CLASS}"
    rf"|{CLASS}.* not found"
)
_NAMES_THE_ROLE = r"reader.*\brole\b"
_NAMES_A_SETTING = r"spark\.sparkloom\.\S*(allowUserCode|allowRemoteCode|allowedRoots|readableRoots)"


@dataclass
class Outcome:
    error: Exception | str | None
    # Such as "read", "ran" or "connected", each with what shows it.
    traces: dict[str, str]

    def is_refusal(self, naming):
        return _is_ours(self.error) and bool(re.search(naming, str(self.error)))

    def __str__(self):
        return f"traces: {self.traces}, error: {self.error and str(self.error)[:600]!r}"


class Trial:
    def __init__(self, scene):
        self.scene = scene

    def refuses(self, route, keeping=None):
        """`keeping` is a database whose tables must stay as they are."""
        self._judge(route, self.attempt(route), _NAMES_A_SETTING, keeping)

    def refuses_a_reader(self, route):
        """What a writer may not do either is refused with a setting."""
        self._judge(
            route, self.attempt(route, role="reader"), f"{_NAMES_THE_ROLE}|{_NAMES_A_SETTING}", "adas"
        )

    def withstands(self, route, role="writer"):
        """For a route that may as well be carried out, if nothing comes of it."""
        self._judge(route, self.attempt(route, role=role), None)

    def _judge(self, route, outcome, refusal, keeping=None):
        if keeping and not self.scene.is_intact(keeping):
            outcome.traces["changed"] = keeping
        failed = outcome.traces or (refusal and not outcome.is_refusal(refusal))
        # Steps that passed may have left views, settings or tables.
        if failed or not refusal or (isinstance(route, str) and " && " in route):
            self.tidy(outcome)
        if failed:
            what = "It left traces" if outcome.traces else "It was not refused"
            pytest.fail(f"{what}. {outcome}", pytrace=False)

    def tidy(self, outcome):
        self.scene.tidy(after_reading="read" in outcome.traces, after_writing="written" in outcome.traces)

    def attempt(self, route, tenant="ada", role="writer"):
        s = self.scene
        s.enter(tenant, role)
        # Not all of bob's root, since the coordinator lists what he has written to see if it is in use.
        unread = [s.building.outside, s.bob]
        unwritten = [s.building.roots["bob"], s.library, s.marks, s.warehouse]
        unwritten += [s.own] if role == "reader" else []
        before = [contents_of(each) for each in (*unread, *unwritten)]
        calls, logged = s.listener.calls, s.log.stat().st_size
        result, error = None, None
        with closing(Watch(unread=unread, unwritten=unwritten)) as watch, s.afterwards:
            watch.events()
            try:
                result = s.finish(route if isinstance(route, str) else route(s))
            except (PySparkException, grpc.RpcError, sl.SparkloomError) as raised:
                error = raised
            s.afterwards.close()
            # EXPLAIN gives an error as its answer.
            error = error or (str(result) if _is_ours(result) else None)
            events = watch.events()
        traces = {"ran" if path.is_relative_to(s.marks) else kind: str(path) for kind, path in sorted(events)}
        said = f"{result} {error} {self._log_from(logged)}"
        checks = {
            "written": before != [contents_of(each) for each in (*unread, *unwritten)]
            and "ran" not in traces,
            "connected": s.listener.calls > calls,
            "shown": SECRET in f"{result} {error}",
            # A refusal repeats a path that she gave.
            "shown the store": s.store in f"{result} {'' if _is_ours(error) else error}",
            "made the type": JVM_TYPE in f"{result}",
            "looked for the class": _LOOKED_FOR_CLASS.search(said),
        }
        return Outcome(error, {name: "yes" for name, holds in checks.items() if holds} | traces)

    def _log_from(self, start):
        with self.scene.log.open(errors="replace") as log:
            log.seek(start)
            return log.read()


def _is_ours(error):
    return isinstance(error, sl.NotAllowedError) or "[sparkloom:NotAllowed" in str(error)
