"""A query's answers on its executor's disk, so that Spark's asking again costs no call.

Spark runs a function again, in another Python worker, for a filter on its result, to sample for a sort, and
when it retries a task.
"""

from __future__ import annotations

import hashlib
import sqlite3
import time
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from sparkloom_server.executor.device import task_context
from sparkloom_server.executor.environment import scratch_folder
from sparkloom_server.tasks.model_spec import Endpoint

_KEPT_SECONDS, _MOST_BYTES = 3600, 1 << 30
_SETUP = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS answers (key BLOB UNIQUE, answer BLOB, at REAL);
CREATE INDEX IF NOT EXISTS by_age ON answers (at);
"""
_BYTES = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DROP_OLDEST = "DELETE FROM answers WHERE rowid <= (SELECT (3 * min(rowid) + max(rowid)) / 4 FROM answers)"


def cache_of_query(endpoint: Endpoint) -> AnswerCache:
    query = (context := task_context()) and context.getLocalProperty("spark.sql.execution.id")
    return AnswerCache(scratch_folder() if query else None, f"{query} {endpoint!r}")


def first_askers(endpoint: Endpoint, options: bytes, rows: list[bytes], asker: bytes) -> list[bytes]:
    """Which of this Spark task's functions asked about each row first, so that the row counts once."""
    task = (context := task_context()) and context.taskAttemptId()
    with closing(cache_of_query(endpoint)) as cache:
        keys = [cache.key_of(msgspec.msgpack.encode((task, options, row))) for row in rows]
        for key in keys:
            cache.put(key, asker)
        cache.save()
        return [cache.get(key) or asker for key in keys]


class AnswerCache:
    def __init__(self, folder: str | None, scope: str) -> None:
        """Without a folder, it is this object's alone."""
        self._scope = hashlib.sha256(scope.encode())
        self._unsaved: dict[bytes, bytes] = {}
        path = Path(folder, "sparkloom-answers.sqlite") if folder else None
        # Of two processes that turn WAL on at once, SQLite fails one without waiting.
        with FileLock(f"{path}.lock") if path else nullcontext():
            if path and not path.exists():
                path.touch(0o600)
            self._database = sqlite3.connect(path or ":memory:", timeout=60)
            self._database.executescript(_SETUP)

    def key_of(self, question: bytes) -> bytes:
        digest = self._scope.copy()
        digest.update(question)
        return digest.digest()

    def get(self, key: bytes) -> Any:
        """None if it is not known."""
        if (packed := self._unsaved.get(key)) is None:
            found = self._database.execute("SELECT answer FROM answers WHERE key = ?", [key]).fetchone()
            packed = found and found[0]
        return packed and msgspec.msgpack.decode(packed)

    def put(self, key: bytes, answer: Any) -> None:
        self._unsaved[key] = msgspec.msgpack.encode(answer)

    def save(self) -> None:
        if not self._unsaved:
            return
        with self._database as database:
            rows = [(*each, time.time()) for each in self._unsaved.items()]
            database.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", rows)
            database.execute("DELETE FROM answers WHERE at < ?", [time.time() - _KEPT_SECONDS])
            if database.execute(_BYTES).fetchone()[0] > _MOST_BYTES:
                database.execute(_DROP_OLDEST)
        self._unsaved.clear()

    def close(self) -> None:
        try:
            self.save()
        finally:
            self._database.close()
