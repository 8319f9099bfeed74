"""The connection to one server. It retries requests that may have been lost, and replaces a lost session."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, MutableSequence
from contextlib import suppress
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from sparkloom.display.progress import command_progress
from sparkloom.transport import spark
from sparkloom.transport.spark import PEER, SparkSession
from sparkloom_protos.errors import SparkloomError, UnreachableError
from sparkloom_protos.spark_errors import SessionLostError, translate
from sparkloom_protos.v1.service_pb2 import Command, Query, Reply

T = TypeVar("T")

_CONNECT_SECONDS = 6
# A read needs no task slot, so only a server that is frozen or still starting takes this long.
_READ_SECONDS = 90
_RESEND_SECONDS = 4


class Link:
    def __init__(self, remote: str | SparkSession) -> None:
        # Only a session that we opened can be replaced when it is lost.
        self._url = remote if isinstance(remote, str) else None
        self._session = spark.open_session(remote) if isinstance(remote, str) else remote
        self._rpc = spark.RpcChannel(self._session)
        self._session_id: str = self._session.session_id
        self._server_session_id = ""
        self._reached = False
        self._lock = threading.Lock()

    @property
    def address(self) -> str:
        return self._rpc.address

    @property
    def session(self) -> SparkSession:
        if self._session.is_stopped:
            self._replace_session(self._session.session_id)
        return self._session

    def live_session(self) -> SparkSession:
        """Only a call can tell that a session has expired, or that the server has restarted."""
        if self._url is not None:
            with suppress(SparkloomError):
                # Our calls and pyspark's each remember which server they last saw.
                self.query(server={})
                self.in_session(_touch)
        return self.session

    def query(self, seconds: float = _READ_SECONDS, /, **kind: Any) -> Reply:
        return self._resending(lambda: self.query_once(seconds, **kind))

    def query_once(self, seconds: float, **kind: Any) -> Reply:
        return Reply.FromString(self._execute(Query(client=PEER, **kind), None, seconds) or b"")

    def command(
        self,
        command_id: str | None = None,
        session: SparkSession | None = None,
        *,
        shown: bool = False,
        **kind: Any,
    ) -> Reply:
        """Pass `session` if the command names its DataFrames. It is then not retried in a new session.

        If `shown`, a bar tells what the server is doing while it takes long.
        """
        command = Command(client=PEER, id=command_id or uuid.uuid4().hex, **kind)

        def send() -> Reply:
            if (reply := self._execute(command, session, None)) is not None:
                return Reply.FromString(reply)
            return self.query_once(_READ_SECONDS, outcome={"id": command.id})

        with command_progress(
            lambda: self.query_once(_READ_SECONDS, progress={"id": command.id}).progress, shown=shown
        ):
            return self._resending(send)

    def interruptible(self, session: SparkSession, tags: MutableSequence[str], **kind: Any) -> Reply:
        """A command for which the server runs a query in `session`. `tags` is its field for that query's.

        Ctrl-C ends the query, and so does `interruptTag` with one of this thread's tags.
        """
        command_id = uuid.uuid4().hex
        tags[:] = [command_id, *session.getTags()]
        try:
            return self.command(command_id, session, **kind)
        except KeyboardInterrupt:
            with suppress(SparkloomError), spark.our_errors():
                session.interruptTag(command_id)
            raise

    def change_session(self, **kind: Any) -> None:
        """A command whose effect is in the session, which is first replaced if it is lost."""

        def send(session: SparkSession) -> None:
            _touch(session)
            self.command(None, session, **kind)

        self.query(server={})
        self.in_session(send)

    def in_session(self, action: Callable[[SparkSession], T], bound: SparkSession | None = None) -> T:
        """Runs `action`. If our session is lost, retries in a new one, unless it is `bound` to the old."""
        session = bound or self.session
        ours = self._url is not None and session is self._session
        if not ours:
            if session.is_stopped:
                raise SessionLostError(
                    "The Spark session has ended. Make the DataFrame again, or connect again."
                )
            # A stock session would retry a dead server for ten minutes.
            self.query(server={})
        try:
            with spark.our_errors():
                return action(session)
        except SessionLostError:
            self._replace_session(session.session_id)
            if bound or not ours:
                raise
        with spark.our_errors():
            return action(self.session)

    def close(self) -> None:
        if self._url is not None:
            self._url = None
            spark.close_session(self._session, release=self._reached)
        self._rpc.channel.close()

    def _resending(self, send: Callable[[], T]) -> T:
        deadline = time.monotonic() + _RESEND_SECONDS
        while True:
            try:
                return send()
            except _RetryableError as error:
                if time.monotonic() > deadline:
                    raise UnreachableError(str(error)) from None
                time.sleep(0.25)

    def _execute(
        self, envelope: Message, session: SparkSession | None, seconds: float | None
    ) -> bytes | None:
        self._reach(min(seconds or _CONNECT_SECONDS, _CONNECT_SECONDS))
        session_id = session.session_id if session else self._session_id
        try:
            value, server_session_id = self._rpc.execute(envelope, session_id, seconds)
        except grpc.RpcError as failure:
            error = translate(failure)
            if isinstance(error, SessionLostError):
                self._replace_session(session_id)
                if session is not None:
                    raise error from None
            elif failure.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                self._reached = False
                raise self._no_answer() from None
            raise _RetryableError(str(error)) if isinstance(error, UnreachableError) else error from None
        if session_id == self._session_id and server_session_id:
            known, self._server_session_id = self._server_session_id, server_session_id
            if known not in ("", server_session_id):
                self._replace_session(session_id)
        return value

    def _reach(self, seconds: float) -> None:
        """gRPC itself waits 20 seconds for a host that drops packets."""
        if self._reached:
            return
        self._rpc.reopen()
        channel, settled = self._rpc.channel, threading.Event()

        def note(state: grpc.ChannelConnectivity) -> None:
            self._reached = self._reached or state is grpc.ChannelConnectivity.READY
            if self._reached or state is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                settled.set()

        channel.subscribe(note, try_to_connect=True)
        settled.wait(seconds)
        channel.unsubscribe(note)
        if not self._reached:
            raise self._no_answer()

    def _no_answer(self) -> _RetryableError:
        if self._rpc.uses_tls:
            return _RetryableError(
                f"No server answers with TLS at {self.address}. Check the address and its certificate. A "
                "token needs TLS, unless the address has ;allow_cleartext=true."
            )
        return _RetryableError(
            f"No server answers at {self.address}. Check the address, and that `sparkloom serve` runs there."
        )

    def _replace_session(self, lost_id: str) -> None:
        with self._lock:
            if lost_id != self._session_id:
                return
            self._server_session_id = ""
            if self._url is None:
                self._session_id = str(uuid.uuid4())
                return
            spark.close_session(self._session, release=False)
            self._session = spark.open_session(self._url)
            self._session_id = self._session.session_id


def _touch(session: SparkSession) -> None:
    session.conf.get("spark.sql.session.timeZone")


class _RetryableError(UnreachableError):
    """A call that may succeed if it is sent again."""
