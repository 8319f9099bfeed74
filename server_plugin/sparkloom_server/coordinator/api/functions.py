"""The commands and queries about SQL functions."""

from __future__ import annotations

import time
from dataclasses import replace

from pyspark.sql.connect import proto
from pyspark.sql.connect.session import SparkSession

from sparkloom_protos.errors import NotFoundError, PlanError, SparkloomError, suggest
from sparkloom_protos.v1 import production_pb2
from sparkloom_protos.v1.inference_pb2 import ModelCall
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.api.paging import page_of
from sparkloom_server.coordinator.api.udfs import Udfs
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.functions import model_for, targets_of
from sparkloom_server.coordinator.tenancy.records import FunctionRecord, alias_id

_MOST_FUNCTIONS = 1000


class FunctionHandlers:
    def __init__(self, sessions: Sessions, udfs: Udfs) -> None:
        self._sessions = sessions
        self._udfs = udfs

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
        access, namespace, name = request.access, request.access.namespace, wanted.name.lower()
        request.subject = {"function": name, "model": wanted.model.id, "alias": wanted.alias}
        record = _function_record(access, name, wanted)
        with self._sessions.of_caller(request.caller) as session:
            _check_name(session, name)
        with namespace.lock:
            model = model_for(access, access.target_of(record)[0])
            udf = self._udfs.for_call(access.tenant, model, ModelCall(options=record.options))
            if existing := namespace.functions.get(name):
                if existing.definition == record.definition:
                    return
                if not wanted.replace:
                    raise PlanError(f"There is a function {name!r} already.", option="replace", value=True)
            elif len(namespace.functions.readable()) >= _MOST_FUNCTIONS:
                raise PlanError(f"A tenant may have at most {_MOST_FUNCTIONS:,} functions. Drop one first.")
            namespace.functions.save(replace(record, returns=udf.python_udf.output_type.SerializeToString()))

    def drop_function(self, request: Request, wanted: production_pb2.FunctionRef) -> None:
        functions, name = request.access.namespace.functions, wanted.name.lower()
        request.subject = {"function": name}
        with request.access.namespace.lock:
            if functions.get(name) is None:
                names = (each.id for each in functions.readable())
                raise NotFoundError(f"You have no function {name!r}. {suggest(name, names)}")
            functions.delete(name)

    def functions(self, request: Request, listing: production_pb2.FunctionListing) -> Reply:
        access, text = request.access, listing.search.strip().casefold()
        access.namespace.functions.every()  # Raises if a record is corrupt.
        targets = targets_of(access)
        found = (
            name for name, (_, target) in targets.items() if text in name or text in target.title.casefold()
        )
        shown, page = page_of(found, lambda name: (name,), listing)
        listed = production_pb2.FunctionList(page=page)
        for name in shown:
            record, target = targets[name]
            info = listed.functions.add(
                name=name, target=target.title, options=record.options, created_at=record.created_at
            )
            if isinstance(target.model, SparkloomError):
                info.problem = target.model.problem
            else:
                info.model.CopyFrom(access.describe(target.reference))
        return Reply(functions=listed)


def _function_record(access: Access, name: str, wanted: production_pb2.CreateFunction) -> FunctionRecord:
    home, model = access.model(wanted.model)
    whose = "" if home is access.namespace else f"{home.owner}/"
    ids = ("", whose + alias_id(model.name, wanted.alias)) if wanted.alias else (whose + model.id, "")
    return FunctionRecord(name, *ids, wanted.options, time.time(), returns=b"")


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
