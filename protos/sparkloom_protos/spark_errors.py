"""From an error of Spark's, with its plans and stack traces, to a line or two of ours."""

from __future__ import annotations

import re

import grpc

from sparkloom_protos.errors import (
    DataError,
    ExecutorLostError,
    NotAllowedError,
    PlanError,
    SetupError,
    SparkloomError,
    UnreachableError,
    from_wire,
)

_NO_PLUGIN = re.compile(r"No handler found for extension|NO_HANDLER_FOR_EXTENSION")
_REFUSED = re.compile(r"StatusCode\.(UNAUTHENTICATED|PERMISSION_DENIED)")
_SESSION_LOST = re.compile(
    r"INVALID_HANDLE\.(SESSION_|OPERATION_)|NO_ACTIVE_SESSION|incorrect server side session"
    r"|INVALID_CURSOR\.DISCONNECTED"
)
_NO_ANSWER = re.compile(
    r"RETRIES_EXCEEDED|StatusCode\.(UNAVAILABLE|DEADLINE_EXCEEDED|CANCELLED)|closed channel"
    # gRPC's words for a call that was cut short, and at times for a proxy's HTML error page.
    r'|(^|details = ")(Stream removed|Received RST_STREAM)'
)
_EXECUTOR_LOST = re.compile(
    r"Job aborted due to stage failure.*(ExecutorLostFailure|FetchFailedException)"
    r"|CHECKPOINT_RDD_BLOCK_ID_NOT_FOUND|methods on a stopped SparkContext|SparkContext was shut down"
)


class SessionLostError(UnreachableError):
    """The Spark session expired, or the server restarted."""


def minor_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def release_series(version: str) -> str:
    """As pip takes it: 4.1.*"""
    return "{}.{}.*".format(*minor_version(version))


def translate(error: Exception) -> SparkloomError:
    # A bare gRPC error prints its message escaped, among much else.
    text = f"{error.details()}\n{error.code()}" if isinstance(error, grpc.Call) else str(error)
    if ours := from_wire(text):
        return ours
    if _NO_PLUGIN.search(text):
        return SetupError(
            "This Spark Connect server does not have the Sparkloom plugin. Start it with `sparkloom serve`, "
            "put `sparkloom gateway` in front of it, or use the settings from `sparkloom serve --print-conf`."
        )
    if _REFUSED.search(text):
        return NotAllowedError(
            "The server, or its proxy, does not accept the credentials. Check the address's ;token=."
        )
    if _SESSION_LOST.search(text):
        return SessionLostError("The Spark session has expired, or the server restarted. Connect again.")
    if _NO_ANSWER.search(text):
        return UnreachableError("The server does not answer. Check that it is running, and its address.")
    if type(error).__name__ in ("AnalysisException", "ParseException"):
        return PlanError(f"Spark refused the plan: {summary(text)}")
    kind = ExecutorLostError if _EXECUTOR_LOST.search(text) else DataError
    return kind(f"Spark failed: {summary(text)}")


def summary(text: str) -> str:
    """The line that says most: a Python traceback's last, or else the first."""
    lines = [line for line in text.partition("\nJVM stacktrace:")[0].splitlines() if line.strip()]
    raised = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    chosen = raised[-1] if raised and "Traceback" in text else lines[0] if lines else "no reason was given"
    return chosen.strip()[:500]
