"""The commands and queries about aliases."""

from __future__ import annotations

from functools import partial

from sparkloom_protos.errors import NotAllowedError, PlanError
from sparkloom_protos.v1 import production_pb2
from sparkloom_protos.v1.comparisons_pb2 import Comparison, Promote, Promotion
from sparkloom_protos.v1.models_pb2 import ModelName, ModelRef
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.api.evaluations import Evaluations
from sparkloom_server.coordinator.api.udfs import Udfs
from sparkloom_server.coordinator.tenancy.aliases import Aliases, describe_alias
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.coordinator.tenancy.records import AliasRecord, ModelRecord
from sparkloom_server.evaluation.comparison import deciding_figures, objection


class AliasHandlers:
    def __init__(self, udfs: Udfs, evaluations: Evaluations) -> None:
        self._udfs = udfs
        self._evaluations = evaluations

    def set_alias(self, request: Request, wanted: production_pb2.SetAlias) -> Reply:
        model, namespace = _to_set(request, wanted.model, wanted), request.access.namespace
        aliases = self._aliases(request, namespace, wanted.note)
        record = aliases.set(model.id, wanted.alias, request.command_id, force=wanted.force)
        return _changed(request, namespace, record)

    def promote(self, request: Request, wanted: Promote) -> Reply:
        """A refusal is part of the reply, since an error could not carry the comparison."""
        model, namespace = _to_set(request, wanted.candidate.model, wanted), request.access.namespace
        aliases, promotion = self._aliases(request, namespace, wanted.note), Promotion()
        record = aliases.before_setting(model.id, wanted.alias, request.command_id, force=wanted.force)
        if not record.needs_no_change(model.id, request.command_id):
            versions = [*map(namespace.model, record.model_ids[-1:]), model]
            comparison = self._evaluations.compare(
                request, versions, wanted.candidate, wanted.metric, only_new_rows=True
            )
            promotion.comparison.CopyFrom(comparison)
            if reason := objection(comparison):
                stays = f"stays at version {versions[0].version}" if record.model_id else "was not set"
                promotion.refusal = request.subject["refusal"] = f"{record.title} {stays}. {reason}"
                return Reply(promotion=promotion)
            evidence = _evidence(comparison, versions[0])
            record = aliases.promote(record, model.id, evidence, request.command_id, force=wanted.force)
        _changed(request, namespace, record)
        promotion.model.CopyFrom(request.access.describe_in(namespace, model))
        return Reply(promotion=promotion)

    def rollback(self, request: Request, wanted: ModelName) -> Reply:
        _name(request, wanted)
        request.subject["force"], namespace = wanted.force, request.access.namespace_on_call(wanted)
        aliases = self._aliases(request, namespace, wanted.note)
        record = aliases.roll_back(wanted.name, wanted.alias, request.command_id, force=wanted.force)
        return _changed(request, namespace, record)

    def drop_alias(self, request: Request, wanted: ModelName) -> Reply:
        _name(request, wanted)
        if wanted.HasField("owner") and wanted.owner != request.caller.user:
            raise NotAllowedError("Only a model's owner can drop its aliases.")
        namespace = request.access.namespace
        record = self._aliases(request, namespace).drop(wanted.name, wanted.alias, request.command_id)
        return _changed(request, namespace, record)

    def aliases(self, request: Request, listing: production_pb2.AliasListing) -> Reply:
        listed = []
        for namespace in request.access.namespaces("aliases", all_tenants=listing.all_tenants):
            if listing.HasField("owner") and namespace.owner != listing.owner:
                continue
            is_own = namespace is request.access.namespace
            # One tenant's corrupt record must not hide the others' from an admin.
            records = namespace.aliases.every() if is_own else namespace.aliases.readable()
            if listing.HasField("name"):
                records = [record for record in records if record.name == listing.name]
            for record in sorted(records, key=lambda record: record.title):
                listed.append(info := describe_alias(record))
                if not is_own:
                    info.owner = namespace.owner
        return Reply(aliases={"aliases": listed})

    def _aliases(self, request: Request, namespace: Namespace, note: str = "") -> Aliases:
        signature_of = partial(self._udfs.signature, namespace.owner)
        return Aliases(namespace, signature_of, request.access.tenant, request.access.person, note)


def _to_set(request: Request, model: ModelRef, wanted: production_pb2.SetAlias | Promote) -> ModelRecord:
    request.subject = {"model": model.id, "alias": wanted.alias}
    if not wanted.alias:
        raise PlanError("Name the alias, such as 'production'.")
    record = request.access.own_model(model)
    request.subject["force"] = wanted.force
    return record


def _evidence(comparison: Comparison, baseline: ModelRecord) -> production_pb2.Evidence:
    *earlier, figure = deciding_figures(comparison)
    evidence = production_pb2.Evidence(
        metric=figure.metric, value=figure.value, rows=figure.rows, fingerprint=comparison.origin.fingerprint
    )
    if earlier:
        evidence.baseline_version, evidence.baseline_value = baseline.version, earlier[0].value
        evidence.difference, evidence.low, evidence.high = figure.difference, figure.low, figure.high
    return evidence


def _name(request: Request, wanted: ModelName) -> None:
    owner = wanted.owner if wanted.HasField("owner") else request.caller.user
    request.subject = {"name": wanted.name, "alias": wanted.alias, "owner": owner}
    if not wanted.alias:
        raise PlanError("Name an alias, as in 'router@production'.")


def _changed(request: Request, namespace: Namespace, record: AliasRecord) -> Reply:
    versions = [0, *(each.version for each in record.history)]
    request.subject |= {"name": record.name, "from_version": versions[-2], "version": versions[-1]}
    if not record.model_id:
        return Reply()
    return Reply(model=request.access.describe_in(namespace, namespace.model(record.model_id)))
