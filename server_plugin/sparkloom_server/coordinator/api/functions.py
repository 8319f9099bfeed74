"""Lasting SQL functions, and the aliases that they follow.

Spark has only temporary Python functions. So the shim, or a gateway, has a function registered in a session
when a request first names it, and again whenever its fingerprint has changed. A setting of the session lists
those that it has. That outlives a gateway, and a clone of the session inherits it with the functions.
"""

from __future__ import annotations

import hashlib
import json
import logging
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql.connect import proto
from pyspark.sql.connect.session import SparkSession

from sparkloom_protos.errors import NotFoundError, PlanError, SparkloomError, suggest
from sparkloom_protos.v1 import production_pb2
from sparkloom_protos.v1.inference_pb2 import ModelCall
from sparkloom_protos.v1.models_pb2 import ModelName
from sparkloom_protos.v1.service_pb2 import Nothing, Reply
from sparkloom_server.coordinator.api.request import Request
from sparkloom_server.coordinator.api.udfs import Udfs
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy.aliases import Aliases, describe_alias
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.namespace import Namespace, Namespaces
from sparkloom_server.coordinator.tenancy.records import AliasRecord, FunctionRecord, ModelRecord, alias_id
from sparkloom_server.store import codec

log = logging.getLogger(__name__)

_MOST_FUNCTIONS = 1000
# Functions.scala reads it too.
_REGISTERED = "sparkloom.functions"
# The fingerprint of a function that a session has, in a version that is not known.
_UNKNOWN = "?"


class FunctionHandlers:
    def __init__(self, sessions: Sessions, udfs: Udfs) -> None:
        self._sessions = sessions
        self._udfs = udfs

    def set_alias(self, request: Request, wanted: production_pb2.SetAlias) -> Reply:
        request.subject = {"model": wanted.model.id, "alias": wanted.alias}
        if not wanted.alias:
            raise PlanError("Name the alias, such as 'production'.")
        model = request.access.own_model(wanted.model)
        request.subject["force"], aliases = wanted.force, self._aliases(request)
        return _changed(request, aliases.set(model.id, wanted.alias, request.command_id, force=wanted.force))

    def rollback(self, request: Request, wanted: ModelName) -> Reply:
        name, alias = _own(request, wanted)
        request.subject["force"], aliases = wanted.force, self._aliases(request)
        return _changed(request, aliases.roll_back(name, alias, request.command_id, force=wanted.force))

    def drop_alias(self, request: Request, wanted: ModelName) -> Reply:
        return _changed(request, self._aliases(request).drop(*_own(request, wanted), request.command_id))

    def aliases(self, request: Request, _: Nothing) -> Reply:
        records = sorted(request.access.namespace.aliases.every(), key=lambda record: record.title)
        return Reply(aliases={"aliases": list(map(describe_alias, records))})

    def register_model(self, request: Request, wanted: production_pb2.RegisterModel) -> None:
        request.subject, access = {"function": wanted.name, "model": wanted.model.id}, request.access
        model = access.usable_model(wanted.model)
        if access.namespace.functions.get(wanted.name.lower()):
            raise PlanError(
                f"You have a lasting function called {wanted.name!r}. Choose another name, or drop it."
            )
        udf = self._udfs.for_call(access.tenant, model, ModelCall(options=wanted.options))
        udf.function_name = wanted.name
        with self._sessions.of_caller(request.caller) as session:
            _check_name(session, wanted.name)
            session.client.execute_command(proto.Command(register_function=udf))

    def create_function(self, request: Request, wanted: production_pb2.CreateFunction) -> None:
        namespace, name = request.access.namespace, wanted.name.lower()
        request.subject = {"function": name, "model": wanted.model.id, "alias": wanted.alias}
        model = request.access.own_model(wanted.model)
        with self._sessions.of_caller(request.caller) as session:
            _check_name(session, name)
        follows = alias_id(model.name, wanted.alias) if wanted.alias else ""
        record = FunctionRecord(name, "" if follows else model.id, follows, wanted.options, time.time())
        with namespace.lock:
            self._udfs.for_function(namespace.owner, record, namespace.model_of(record))
            if existing := namespace.functions.get(name):
                if existing.definition == record.definition:
                    return
                if not wanted.replace:
                    raise PlanError(f"There is a function {name!r} already.", option="replace", value=True)
            elif len(namespace.functions.readable()) >= _MOST_FUNCTIONS:
                raise PlanError(f"A tenant may have at most {_MOST_FUNCTIONS:,} functions. Drop one first.")
            namespace.functions.save(record)

    def drop_function(self, request: Request, wanted: production_pb2.FunctionRef) -> None:
        functions, name = request.access.namespace.functions, wanted.name.lower()
        request.subject = {"function": name}
        with request.access.namespace.lock:
            if functions.get(name) is None:
                names = (each.id for each in functions.readable())
                raise NotFoundError(f"You have no function {name!r}. {suggest(name, names)}")
            functions.delete(name)

    def functions(self, request: Request, _: Nothing) -> Reply:
        namespace, listed = request.access.namespace, production_pb2.FunctionList()
        for record in sorted(namespace.functions.every(), key=lambda record: record.id):
            alias = namespace.aliases.get(record.alias_id)
            listed.functions.add(
                name=record.id,
                model=namespace.describe(namespace.model_of(record)),
                alias=alias.alias if alias else None,
                options=record.options,
                created_at=record.created_at,
            )
        return Reply(functions=listed)

    def _aliases(self, request: Request) -> Aliases:
        return Aliases(request.access.namespace, partial(self._udfs.signature, request.access.tenant))


class SessionFunctions:
    """Answers the shim and the gateway. Each answer is a JSON object from names to fingerprints."""

    def __init__(self, namespaces: Namespaces, sessions: Sessions, udfs: Udfs) -> None:
        self._namespaces = namespaces
        self._sessions = sessions
        self._udfs = udfs

    def catalog(self, caller: Caller, _: bytes) -> bytes:
        return _fingerprints(_resolved(self._namespaces.find(caller.user)))

    def register(self, caller: Caller, payload: bytes) -> bytes:
        """The payload has the fingerprints that the session holds, and "" for the functions that it lacks."""
        if (namespace := self._namespaces.find(caller.user)) is None and payload == b"{}":
            return payload
        with self._sessions.of_caller(caller) as session:
            listed = _listed_in(session)
            held: dict[str, str] = json.loads(payload)
            held |= {name: _UNKNOWN for name in listed if not held.get(name)}
            # All at one moment, so that two functions on one alias never call two versions.
            wanted = {name: each for name, each in _resolved(namespace).items() if name in held}
            # First, so that no failure leaves the session with a function that it does not list.
            if held.keys() != listed:
                _list_in(session, held)
            for name, fingerprint in held.items():
                if name in wanted and fingerprint == _fingerprint(*wanted[name]):
                    continue
                if udf := self._udf(caller.user, *wanted[name]) if name in wanted else None:
                    session.client.execute_command(proto.Command(register_function=udf))
                elif fingerprint:
                    plans.collect(session.sql(f"DROP TEMPORARY FUNCTION IF EXISTS `{name}`"))
            if wanted.keys() != held.keys():
                _list_in(session, wanted)
        return _fingerprints(wanted)

    def _udf(self, tenant: str, function: FunctionRecord, model: ModelRecord) -> Any:
        try:
            udf = self._udfs.for_function(tenant, function, model)
        except (PlanError, PermissionError) as error:
            # Or else no request that names it would pass, not even one to drop it.
            log.error("The function %s is left out of a session: %s", function.id, error)
            return None
        udf.function_name = function.id
        return udf


def _check_name(session: SparkSession, name: str) -> None:
    if not name:
        raise PlanError("Name the function.")
    if name.lower() in (
        row["function"].lower() for row in plans.collect(session.sql("SHOW SYSTEM FUNCTIONS"))
    ):
        raise PlanError(
            f"Spark has a built-in function called {name!r}, and would call that instead of the model. "
            f"Choose another name, such as 'my_{name}'."
        )


def _listed_in(session: SparkSession) -> set[str]:
    with suppress(PySparkException):  # Managed services forbid most settings.
        return set(re.findall(r"\w+", session.conf.get(_REGISTERED, "")))
    return set()


def _list_in(session: SparkSession, names: Iterable[str]) -> None:
    with suppress(PySparkException):
        session.conf.set(_REGISTERED, ",".join(names))


def _resolved(namespace: Namespace | None) -> dict[str, tuple[FunctionRecord, ModelRecord]]:
    if namespace is None:
        return {}
    resolved = {}
    with namespace.lock:
        for function in namespace.functions.readable():
            try:
                resolved[function.id] = (function, namespace.model_of(function))
            except SparkloomError as error:
                log.error("The function %s has no model: %s", function.id, error)
    return resolved


def _fingerprint(function: FunctionRecord, model: ModelRecord) -> str:
    return hashlib.sha256(codec.encode([model.id, function.options])).hexdigest()[:32]


def _fingerprints(resolved: dict[str, tuple[FunctionRecord, ModelRecord]]) -> bytes:
    return json.dumps({name: _fingerprint(*each) for name, each in resolved.items()}).encode()


def _own(request: Request, wanted: ModelName) -> tuple[str, str]:
    request.subject = {"name": wanted.name, "alias": wanted.alias}
    if wanted.HasField("owner") and wanted.owner != request.caller.user:
        raise PlanError("Only a model's owner can change its aliases.")
    if not wanted.alias:
        raise PlanError("Name an alias, as in 'router@production'.")
    return wanted.name, wanted.alias


def _changed(request: Request, record: AliasRecord) -> Reply:
    namespace, versions = request.access.namespace, [0, *(each.version for each in record.history)]
    request.subject |= {"name": record.name, "from_version": versions[-2], "version": versions[-1]}
    return Reply(model=namespace.describe(namespace.model(record.model_id))) if record.model_id else Reply()
