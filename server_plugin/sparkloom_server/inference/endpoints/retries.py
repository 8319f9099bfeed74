"""Getting one call answered, or finding that its row, or else the endpoint, is to blame.

A row is blamed only once a later call has been answered. If there is none, a probe decides: the same options
with a prompt that any model takes.
"""

from __future__ import annotations

import asyncio
import random
from dataclasses import dataclass
from itertools import count
from time import monotonic
from typing import Any

from sparkloom_protos.cells import NOT_TEXT
from sparkloom_protos.errors import DataError, EndpointError
from sparkloom_server.inference.endpoints.connection import Cause, Connection, Fault
from sparkloom_server.inference.endpoints.gate import Gate
from sparkloom_server.inference.metering.receipts import Meter, Spent
from sparkloom_server.tasks.model_spec import Endpoint

# How much each fault uses up of a row's tries. A call that timed out may still be paid for.
_WEIGHTS = {Cause.FAILED: 1, Cause.TIMED_OUT: 4, Cause.BUSY: 0.25, Cause.REFUSED: 8}
TRIES, _TRIES_BEFORE_PROBE = 8, 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10
# For how long an endpoint may fail every call: if it has not answered yet, if it has, and if it says 429.
_DEAD_SECONDS, _OUTAGE_SECONDS, _BUSY_SECONDS = 2, 60, 120
_PROBE_SECONDS = 60
_FOR_EVERY_CALL = {Cause.REFUSED: "refuses every prompt with these options", Cause.BUSY: "stays too busy"}


@dataclass(frozen=True)
class Probe:
    path: str
    body: bytes
    # What a reply is read as. It has `spent`.
    reply: type[Any]
    # Set if this one shows an image.
    without_image: Probe | None = None


class Retries:
    def __init__(self, endpoint: Endpoint, connection: Connection, gate: Gate, meter: Meter[Spent]) -> None:
        self._endpoint, self._connection, self._gate, self._meter = endpoint, connection, gate, meter
        # When the latest call that was answered began. One that began before a fault says nothing about it.
        self._alive_at: dict[Probe, float] = {}
        self._probing = asyncio.Lock()

    async def answer(self, body: bytes, like: Probe, tries: float = TRIES) -> Any:
        """Raises a Fault if the row is to blame."""
        used = 0.0
        for attempt in count():
            try:
                async with self._gate:
                    return await self._call(body, like, self._endpoint.config.timeout_seconds)
            except Fault as fault:
                used += _WEIGHTS[fault.cause]
                if max(used, attempt + 1) >= _TRIES_BEFORE_PROBE:
                    was_down = await self._wait_for_life(like, since=monotonic())
                    if used >= tries and not was_down:
                        raise
                await _pause(attempt, fault)

    async def _call(self, body: bytes, like: Probe, seconds: float) -> Any:
        began = monotonic()
        try:
            reply = await self._connection.post(like.path, body, like.reply, seconds)
        except Fault as fault:
            if fault.retry_after > _BUSY_SECONDS:
                raise self._failure(f"asks to wait for {fault.retry_after:,.0f} s", fault) from None
            if fault.cause is Cause.BUSY:
                self._gate.slow_down(began, fault.retry_after or _FIRST_PAUSE_SECONDS)
            raise
        self._gate.speed_up()
        self._meter.total += reply.spent
        self._alive_at[like] = max(began, self._alive_at.get(like, 0))
        return reply

    async def _wait_for_life(self, probe: Probe, since: float) -> bool:
        """Whether the endpoint itself was failing. Raises if it stays so."""
        async with self._probing:
            outcome = await self._probe(probe, since)
            if isinstance(outcome, bool):
                return outcome
            if probe.without_image and isinstance(await self._probe(probe.without_image, monotonic()), bool):
                raise DataError(f"{NOT_TEXT} The endpoint {self._endpoint.name!r} says: {outcome}.")
            raise self._failure(_FOR_EVERY_CALL.get(outcome.cause, "fails every call"), outcome)

    async def _probe(self, probe: Probe, since: float) -> bool | Fault:
        """Whether it needed several tries, or else its last fault."""

        def is_alive() -> bool:
            return self._alive_at.get(probe, 0) > since

        began, seconds, attempt = monotonic(), min(_PROBE_SECONDS, self._endpoint.config.timeout_seconds), 0
        while not is_alive():
            try:
                async with self._gate:
                    # The calls that were ahead of it have usually made it needless.
                    if not is_alive():
                        await self._call(probe.body, probe, seconds)
            except Fault as fault:
                usual = _OUTAGE_SECONDS if probe in self._alive_at else _DEAD_SECONDS
                patience = _BUSY_SECONDS if fault.cause is Cause.BUSY else usual
                has_tried = attempt >= _TRIES_BEFORE_PROBE or fault.cause is Cause.TIMED_OUT
                if fault.cause is Cause.REFUSED or (has_tried and monotonic() - began > patience):
                    return is_alive() or fault
                await _pause(attempt, fault)
                attempt += 1
        return attempt > 0

    def _failure(self, what: str, fault: Fault) -> EndpointError:
        return EndpointError(f"The endpoint {self._endpoint.name!r} {what} ({fault}).")


async def _pause(attempt: int, fault: Fault) -> None:
    """Partly random, so that calls which failed together do not come back together."""
    longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 10), _LONGEST_PAUSE_SECONDS)
    await asyncio.sleep(fault.retry_after + random.uniform(0.5, 1) * longest)
