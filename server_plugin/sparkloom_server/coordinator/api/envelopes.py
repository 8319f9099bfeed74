"""Opening an envelope, checking it, and giving it to its handler."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

import sparkloom_protos
from sparkloom_protos import rules
from sparkloom_protos.errors import PlanError, SetupError, UnreachableError
from sparkloom_protos.v1.service_pb2 import Call, Command, Operator, Query, Reply
from sparkloom_server.config import Config
from sparkloom_server.coordinator.ops import logs, metrics
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.tenancy import limits, policy
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.store.progress import Progress, reporting_to

_ENVELOPES: dict[str, Any] = {"Command": Command, "Query": Query, "Call": Call, "Operator": Operator}
_OUTCOMES_KEPT = 4096
# A read that a session repeats, as when it follows a log, is audited this often.
_AUDIT_READ_SECONDS = 600


@dataclass
class Request:
    caller: Caller
    access: Access
    # Empty unless it is a command.
    command_id: str = ""
    # What a command acted on, for the audit log.
    subject: dict[str, object] = field(default_factory=dict)


class Api:
    def __init__(
        self,
        config: Config,
        namespaces: Namespaces,
        routes: Mapping[str, Callable[[Request, Any], Any]],
        private: Mapping[str, Callable[[Caller, bytes], bytes]],
    ) -> None:
        """Each kind of message has a route, named as the envelope's field.

        It gives a Reply, or a serialized plan that will compute one. Only the shim and a gateway can ask
        what `private` answers.
        """
        self._private = private
        self._config = config
        self._namespaces = namespaces
        self._routes = routes
        self._outcomes: dict[tuple[str, str], Future[Reply]] = {}
        self._progress: dict[tuple[str, str], Progress] = {}
        self._audited_reads: TTLCache[object, bool] = TTLCache(10_000, _AUDIT_READ_SECONDS)
        self._lock = threading.Lock()

    def answer(self, name: str, caller: Caller, payload: bytes) -> bytes:
        if name in self._private:
            return self._private[name](caller, payload)
        envelope = _open(name, payload)
        kind = "call" if isinstance(envelope, Call) else envelope.WhichOneof("kind")
        if kind is None:
            raise PlanError(f"The {name} is empty.")
        with metrics.measured(kind):
            reply = self._reply(caller, envelope, kind, len(payload))
        return plans.one_value(reply.SerializeToString()) if isinstance(reply, Reply) else reply

    def _reply(self, caller: Caller, envelope: Message, kind: str, size: int) -> Reply | bytes:
        if isinstance(envelope, Command):
            return self._once(caller, envelope.id, lambda: self._carry_out(caller, envelope, kind, size))
        self._check(caller, envelope, size)
        if kind == "outcome":
            return self._outcome(caller, getattr(envelope, kind).id)
        if kind == "progress":
            progress = self._progress.get((caller.user, getattr(envelope, kind).id), Progress())
            return Reply(progress=vars(progress))
        request = self._request(caller)
        reply = self._routes[kind](request, getattr(envelope, kind))
        if request.access.as_admin and self._is_new_read((caller, kind, *request.access.as_admin.values())):
            _audit(kind, request, "ok")
        return reply

    def _is_new_read(self, read: object) -> bool:
        with self._lock:
            if read in self._audited_reads:
                return False
            self._audited_reads[read] = True
            return True

    def _request(self, caller: Caller, command_id: str = "") -> Request:
        return Request(caller, Access(self._config, self._namespaces, caller), command_id)

    def _check(self, caller: Caller, envelope: Message, size: int) -> None:
        limits.check_envelope(self._config, envelope, size)
        policy.check_role(caller, envelope)
        policy.check_code(self._config.for_tenant(caller.user), envelope)

    def _carry_out(self, caller: Caller, command: Command, kind: str, size: int) -> Reply | None:
        request, outcome = self._request(caller, command.id), "ok"
        try:
            self._check(caller, command, size)
            return self._routes[kind](request, getattr(command, kind))
        except Exception as error:
            outcome = type(error).__name__
            raise
        finally:
            if kind != "upload_chunk" or outcome != "ok":
                _audit(kind, request, outcome)

    def _once(self, caller: Caller, command_id: str, act: Callable[[], Reply | None]) -> Reply:
        """A command that comes again waits for the first one's outcome. One that failed may be tried anew."""
        if not command_id:
            raise PlanError("A command needs an id.")
        key, mine = (caller.user, command_id), Future[Reply]()
        with self._lock:
            outcome = self._outcomes.setdefault(key, mine)
            if len(self._outcomes) > _OUTCOMES_KEPT:
                del self._outcomes[next(old for old, future in self._outcomes.items() if future.done())]
        if outcome is mine:
            progress = self._progress[key] = Progress()
            try:
                with self._namespaces.of(caller.user).writing(), reporting_to(progress):
                    mine.set_result(act() or Reply())
            except Exception as error:
                with self._lock:
                    del self._outcomes[key]
                mine.set_exception(error)
            self._progress.pop(key, None)
        return outcome.result()

    def _outcome(self, caller: Caller, command_id: str) -> Reply:
        outcome = self._outcomes.get((caller.user, command_id))
        if outcome is None:
            raise UnreachableError(
                "The server does not know that command; it may have restarted. Send it again."
            )
        return outcome.result()


def _audit(kind: str, request: Request, outcome: str) -> None:
    access = request.access
    who = {"tenant": access.tenant, "person": access.person, "role": request.caller.role}
    logs.audit(kind, **who, outcome=outcome, **{**access.as_admin, **request.subject})


def _open(name: str, payload: bytes) -> Message:
    try:
        envelope = _ENVELOPES[name].FromString(payload)
    except DecodeError:
        raise PlanError(f"The {name} is not a valid message.") from None
    client, ours = envelope.client, sparkloom_protos.__version__
    if client.protocol_version != sparkloom_protos.PROTOCOL_VERSION:
        raise SetupError(
            f"The client (Sparkloom {client.release}) speaks protocol {client.protocol_version}, and the "
            f"server (Sparkloom {ours}) protocol {sparkloom_protos.PROTOCOL_VERSION}. Install the same "
            "release on both."
        )
    for part in rules.walk(envelope):
        if len(unknown := UnknownFieldSet(part)):
            raise SetupError(
                f"The server (Sparkloom {ours}) does not know field {unknown[0].field_number} of "
                f"{part.DESCRIPTOR.name}, which the client (Sparkloom {client.release}) sent. Install the "
                "same release on both, or leave the option out."
            )
    rules.check(envelope)
    return envelope
