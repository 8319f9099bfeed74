"""The calls in flight, from a process's first question to its last answer. Each question is sent once."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from sparkloom_protos.errors import StoreError
from sparkloom_server.executor import hang_ups
from sparkloom_server.inference.endpoints.answer_cache import cache_of_query
from sparkloom_server.inference.endpoints.retries import Probe, Retries
from sparkloom_server.inference.endpoints.shares import Share
from sparkloom_server.inference.metering.receipts import Meter, Spent
from sparkloom_server.tasks.model_spec import Endpoint

_STORE_OUTAGE_SECONDS, _LAST_DUTY_SECONDS = 60, 5
# Hosted servers bound a call's tokens too.
_MOST_BYTES_TOGETHER = 200_000


class Question(NamedTuple):
    body: bytes
    like: Probe


class Asking(NamedTuple):
    # Gives each question's answer as plain values, or its error as a string.
    send: Callable[[Retries, list[Question]], Awaitable[list[Any]]]
    # How many questions go in one call.
    together: int = 1
    # Whether equal questions may share an answer.
    is_repeatable: bool = True


class _Call:
    def __init__(self, send: Callable[[list[Question]], Awaitable[list[Any]]]) -> None:
        self.questions: list[Question] = []
        self.keys: list[bytes] = []
        self.size = 0
        self._send = send
        # It starts only when its maker next waits, and by then it has its questions.
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> list[Any]:
        questions, self.questions = self.questions, []
        return await self._send(questions) if questions else []


class _Place(NamedTuple):
    """Where an answer will be."""

    task: asyncio.Task[list[Any]]
    number: int


class Flight:
    def __init__(self, endpoint: Endpoint, retries: Retries, share: Share, meter: Meter[Spent]) -> None:
        self._config, self._retries, self._share, self._meter = endpoint.config, retries, share, meter
        self._cache, self._loop = cache_of_query(endpoint), asyncio.get_running_loop()
        # Enough to keep the gate full while some wait to try again, and few enough for their images.
        self._room = asyncio.Semaphore(2 * self._config.max_concurrent)
        self._calls: set[_Call] = set()
        self._asked: dict[bytes, _Place] = {}
        self._most_calls = 0
        self._failure: BaseException | None = None
        self._ending = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        hang_ups.last_duties.append(self._abandon)

    async def answers(self, questions: Iterable[Question | str], asking: Asking) -> list[Any]:
        found: list[Any] = []
        call: _Call | None = None
        for question in questions:
            if isinstance(question, str):
                found.append(question)
                continue
            key = self._cache.key_of(question.body) if asking.is_repeatable else b""
            if not (known := self._known(key)) and not call:
                await self._room.acquire()
                # Another thread's rows may have brought the same question meanwhile.
                call, known = self._start(asking), self._known(key)
            if self._failure:
                break
            if call and not known:
                known = self._add(call, key, question)
                if len(call.keys) == asking.together or call.size > _MOST_BYTES_TOGETHER:
                    call = None
            found.append(known)
        if tasks := {each.task for each in found if isinstance(each, _Place)}:
            await asyncio.wait(tasks)
        if self._failure:
            raise self._failure
        return [each.task.result()[each.number] if isinstance(each, _Place) else each for each in found]

    async def end(self) -> None:
        self._fail(asyncio.CancelledError())
        await asyncio.gather(*(call.task for call in self._calls), return_exceptions=True)
        self._ending.set()
        try:
            if self._keeper:
                await self._keeper
        finally:
            with suppress(ValueError):
                hang_ups.last_duties.remove(self._abandon)
            self._cache.close()

    def _known(self, key: bytes) -> Any:
        return key and (self._asked.get(key) or self._cache.get(key))

    def _start(self, asking: Asking) -> _Call:
        call = _Call(lambda questions: asking.send(self._retries, questions))
        call.task.add_done_callback(lambda _: self._finish(call))
        self._calls.add(call)
        self._most_calls = max(self._most_calls, len(self._calls))
        self._keeper = self._keeper or asyncio.create_task(self._keep_share())
        return call

    def _add(self, call: _Call, key: bytes, question: Question) -> _Place:
        place = _Place(call.task, len(call.keys))
        call.questions.append(question)
        call.keys.append(key)
        call.size += len(question.body)
        if key:
            self._asked[key] = place
        return place

    def _finish(self, call: _Call) -> None:
        self._calls.remove(call)
        self._room.release()
        if call.task.cancelled():
            return
        if error := call.task.exception():
            return self._fail(error)
        for key, answer in zip(call.keys, call.task.result(), strict=True):
            if key:
                self._cache.put(key, answer)
                del self._asked[key]

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        for call in self._calls:
            call.task.cancel()

    async def _keep_share(self) -> None:
        reached_at = time.monotonic()
        while not self._ending.is_set():
            wanted, self._most_calls = self._most_calls, len(self._calls)
            # The rate is divided as the calls in flight are, so even one row wants all of it.
            if wanted and self._config.requests_per_minute:
                wanted = self._config.max_concurrent
            try:
                await self._share.adjust(wanted)
                await asyncio.to_thread(self._meter.save, is_final=False)
                self._cache.save()
                reached_at = time.monotonic()
            except Exception as error:
                if not isinstance(error, StoreError) or time.monotonic() - reached_at > _STORE_OUTAGE_SECONDS:
                    self._fail(error)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), self._share.pause_seconds)
        # The answers are paid for, so they are kept. A claim lapses, and the next receipt makes up for this.
        with suppress(StoreError):
            await self._share.give_back()
        with suppress(StoreError):
            await asyncio.to_thread(self._meter.save, is_final=True)

    def _abandon(self) -> None:
        asyncio.run_coroutine_threadsafe(self.end(), self._loop).result(_LAST_DUTY_SECONDS)
