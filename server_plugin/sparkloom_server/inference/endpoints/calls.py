"""A process's calls to one endpoint. They come from any thread, and all run on one event loop."""

from __future__ import annotations

import asyncio
import hashlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

from sparkloom_server.inference.endpoints.connection import Connection
from sparkloom_server.inference.endpoints.flight import Asking, Flight, Question
from sparkloom_server.inference.endpoints.gate import Gate
from sparkloom_server.inference.endpoints.retries import Retries
from sparkloom_server.inference.endpoints.shares import Share
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.metering.receipts import Meter, Receipt, Spent
from sparkloom_server.store.layout import owner_folder
from sparkloom_server.store.store import Store
from sparkloom_server.tasks.model_spec import Endpoint

_making = threading.Lock()


class Calls:
    def __init__(self, store: Store, endpoint: Endpoint, tenant: str, job: str) -> None:
        self.meter = Meter(store, tenant, Spent(), partial(Receipt, endpoint.name, job))
        self._store, self._endpoint, self._loop = store, endpoint, _event_loop()
        self._connection, self._gate = _connection(endpoint), Gate(endpoint.config)
        home = f"{owner_folder(tenant)}/" if endpoint.is_own else ""
        self._folder = f"{home}claims/{hashlib.sha256(endpoint.name.encode()).hexdigest()[:32]}"
        self._turn, self._users = asyncio.Lock(), 0

    def answers(self, questions: Iterable[Question | str], asking: Asking) -> list[Any]:
        """A string is a row's error, among the questions as among the answers."""
        return asyncio.run_coroutine_threadsafe(self._answers(questions, asking), self._loop).result()

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """Or else the share of the limits is given back whenever no thread has a question."""
        asyncio.run_coroutine_threadsafe(self._enter(), self._loop).result()
        try:
            yield
        finally:
            asyncio.run_coroutine_threadsafe(self._leave(), self._loop).result()

    async def _answers(self, questions: Iterable[Question | str], asking: Asking) -> list[Any]:
        await self._enter()
        try:
            return await self._flight.answers(questions, asking)
        finally:
            await self._leave()

    async def _enter(self) -> None:
        async with self._turn:
            if not self._users:
                endpoint, gate = self._endpoint, self._gate
                share = Share(self._store, self._folder, endpoint.config.max_concurrent, gate)
                retries = Retries(endpoint, self._connection, gate, self.meter)
                self._flight = Flight(endpoint, retries, share, self.meter)
            self._users += 1

    async def _leave(self) -> None:
        async with self._turn:
            self._users -= 1
            if not self._users:
                await self._flight.end()


def calls_for(model: ModelOnExecutor) -> Calls:
    with _making:
        return _calls(model.environment.store.uri, model.model_spec.endpoint, model.tenant, model.job)


@lru_cache(maxsize=64)
def _calls(store: str, endpoint: Endpoint, tenant: str, job: str) -> Calls:
    return Calls(Store(store), endpoint, tenant, job)


_connection = cache(Connection)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
