"""The commands and queries about aliases."""

from __future__ import annotations

from functools import partial

from sparkloom_protos.errors import NotAllowedError, PlanError
from sparkloom_protos.v1 import production_pb2
from sparkloom_protos.v1.models_pb2 import ModelName
from sparkloom_protos.v1.service_pb2 import Listing, Reply
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.api.udfs import Udfs
from sparkloom_server.coordinator.tenancy.aliases import Aliases, describe_alias
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.coordinator.tenancy.records import AliasRecord


class AliasHandlers:
    def __init__(self, udfs: Udfs) -> None:
        self._udfs = udfs

    def set_alias(self, request: Request, wanted: production_pb2.SetAlias) -> Reply:
        request.subject = {"model": wanted.model.id, "alias": wanted.alias}
        if not wanted.alias:
            raise PlanError("Name the alias, such as 'production'.")
        model, namespace = request.access.own_model(wanted.model), request.access.namespace
        request.subject["force"], aliases = wanted.force, self._aliases(request, namespace)
        record = aliases.set(model.id, wanted.alias, request.command_id, force=wanted.force)
        return _changed(request, namespace, record)

    def rollback(self, request: Request, wanted: ModelName) -> Reply:
        _name(request, wanted)
        request.subject["force"], namespace = wanted.force, request.access.namespace_on_call(wanted)
        aliases = self._aliases(request, namespace)
        record = aliases.roll_back(wanted.name, wanted.alias, request.command_id, force=wanted.force)
        return _changed(request, namespace, record)

    def drop_alias(self, request: Request, wanted: ModelName) -> Reply:
        _name(request, wanted)
        if wanted.HasField("owner") and wanted.owner != request.caller.user:
            raise NotAllowedError("Only a model's owner can drop its aliases.")
        namespace = request.access.namespace
        record = self._aliases(request, namespace).drop(wanted.name, wanted.alias, request.command_id)
        return _changed(request, namespace, record)

    def aliases(self, request: Request, listing: Listing) -> Reply:
        listed = []
        for namespace in request.access.namespaces("aliases", all_tenants=listing.all_tenants):
            is_own = namespace is request.access.namespace
            # One tenant's corrupt record must not hide the others' from an admin.
            records = namespace.aliases.every() if is_own else namespace.aliases.readable()
            for record in sorted(records, key=lambda record: record.title):
                listed.append(info := describe_alias(record))
                if not is_own:
                    info.owner = namespace.owner
        return Reply(aliases={"aliases": listed})

    def _aliases(self, request: Request, namespace: Namespace) -> Aliases:
        signature_of = partial(self._udfs.signature, namespace.owner)
        return Aliases(namespace, signature_of, request.access.tenant, request.access.person)


def _name(request: Request, wanted: ModelName) -> None:
    owner = wanted.owner if wanted.HasField("owner") else request.caller.user
    request.subject = {"name": wanted.name, "alias": wanted.alias, "owner": owner}
    if not wanted.alias:
        raise PlanError("Name an alias, as in 'router@production'.")


def _changed(request: Request, namespace: Namespace, record: AliasRecord) -> Reply:
    versions = [0, *(each.version for each in record.history)]
    request.subject |= {"name": record.name, "from_version": versions[-2], "version": versions[-1]}
    return Reply(model=namespace.describe(namespace.model(record.model_id))) if record.model_id else Reply()
