"""Names such as router@production, which stand for one version at a time and remember the earlier ones."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from sparkloom_protos.errors import NotFoundError, PlanError, SparkloomError, suggest
from sparkloom_protos.rules import EVERY_TENANT
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.production_pb2 import AliasInfo, Evidence
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.coordinator.tenancy.records import (
    AliasChange,
    AliasRecord,
    FunctionRecord,
    ModelRecord,
    alias_id,
)

_MOST_NAMED = 5


@dataclass(frozen=True)
class Signature:
    """What a model's callers rely on."""

    # From each argument's role to the column that is read by default.
    inputs: dict[str, str]
    # As a SQL type.
    returns: str


# Raises if the model cannot be called with the options.
SignatureOf = Callable[[ModelRecord, InferenceOptions], Signature]


class Aliases:
    """One owner's. A change is one write of one record. Its command's id keeps it from being made twice."""

    def __init__(
        self, namespace: Namespace, signature_of: SignatureOf, tenant: str, person: str, note: str = ""
    ) -> None:
        """The tenant and the person are who makes the changes, and the note says why."""
        self._namespace = namespace
        self._author = (tenant, person, note)
        self._signature_of = signature_of

    def before_setting(self, model_id: str, alias: str, command_id: str, *, force: bool) -> AliasRecord:
        """The alias as it is. Raises if it could not be pointed at the model."""
        with self._namespace.lock:
            model = self._namespace.model(model_id)
            if not model.name:
                raise PlanError("Only a stored model can have an alias. Train or upload it with a name.")
            key = alias_id(model.name, alias)
            record = self._namespace.aliases.get(key) or AliasRecord(key, model.name, alias)
            if record.model_id and not force and not record.needs_no_change(model_id, command_id):
                self._check_move(record, model)
            return record

    def set(self, model_id: str, alias: str, command_id: str, *, force: bool) -> AliasRecord:
        with self._namespace.lock:
            record = self.before_setting(model_id, alias, command_id, force=force)
            if record.needs_no_change(model_id, command_id):
                return record
            return self._save(record, [*record.model_ids, model_id], "set", command_id)

    def promote(
        self, compared: AliasRecord, model_id: str, evidence: Evidence, command_id: str, *, force: bool
    ) -> AliasRecord:
        """`compared` is the alias as it was before the evidence was gathered."""
        with self._namespace.lock:
            if len((self._namespace.aliases.get(compared.id) or compared).history) != len(compared.history):
                raise SparkloomError(
                    f"{compared.title} was changed while the versions were compared, so it was left as it is "
                    "now. Try again, to compare with its present version."
                )
            record = self.before_setting(model_id, compared.alias, command_id, force=force)
            return self._save(record, [*record.model_ids, model_id], "set", command_id, evidence)

    def roll_back(self, name: str, alias: str, command_id: str, *, force: bool) -> AliasRecord:
        with self._namespace.lock:
            record = self._existing(name, alias)
            if record.was_changed_by(command_id):
                return record
            if len(record.model_ids) < 2:
                raise PlanError(f"{record.title} has no earlier version to go back to.")
            if not force:
                self._check_move(record, self._namespace.model(record.model_ids[-2]))
            return self._save(record, record.model_ids[:-1], "rollback", command_id)

    def drop(self, name: str, alias: str, command_id: str) -> AliasRecord:
        with self._namespace.lock:
            record = self._existing(name, alias)
            for function in self._followers(record):
                raise PlanError(f"The function {function.id} follows {record.title}. Drop that first.")
            return self._save(record, [], "drop", command_id)

    def _existing(self, name: str, alias: str) -> AliasRecord:
        record = self._namespace.aliases.get(alias_id(name, alias))
        if record is None or not record.model_id:
            titles = (each.title for each in self._namespace.aliases.readable() if each.model_id)
            raise NotFoundError(f"There is no alias {name}@{alias}. {suggest(f'{name}@{alias}', titles)}")
        return record

    def _followers(self, record: AliasRecord) -> list[FunctionRecord]:
        return [each for each in self._namespace.functions.every() if each.alias_id == record.id]

    def _check_move(self, record: AliasRecord, new: ModelRecord) -> None:
        old = self._namespace.model(record.model_id)
        found = [*self._lost_tenants(old, new), *self._broken_callers(record, old, new)]
        if found:
            more = [f"There are {len(found) - _MOST_NAMED} more."] if len(found) > _MOST_NAMED else []
            problems = " ".join([*found[:_MOST_NAMED], *more])
            raise PlanError(
                f"Moving {record.title} to {new.title} would break its users. {problems}",
                option="force",
                value=True,
            )

    def _lost_tenants(self, old: ModelRecord, new: ModelRecord) -> Iterator[str]:
        lost = sorted({*old.shared_with} - {*new.shared_with, self._namespace.owner})
        if lost and EVERY_TENANT not in new.shared_with:
            who = "every tenant" if EVERY_TENANT in lost else ", ".join(map(repr, lost))
            yield f"{old.title} is shared with {who}, and {new.title} is not."

    def _broken_callers(self, record: AliasRecord, old: ModelRecord, new: ModelRecord) -> Iterator[str]:
        for function in self._followers(record):
            if change := self._change(old, new, function.options):
                yield f"The function {function.id} follows this alias, and {change}"
        if change := self._change(old, new, InferenceOptions(), by_column=True):
            yield f"A program or a scoring job that opens the alias {change}"

    def _change(
        self, old: ModelRecord, new: ModelRecord, options: InferenceOptions, *, by_column: bool = False
    ) -> str:
        """What a caller would notice, as the end of a sentence. SQL passes its arguments by position."""
        try:
            before = self._signature_of(old, options)
        except SparkloomError:  # It is broken already, and the move may mend it.
            return ""
        try:
            after = self._signature_of(new, options)
        except SparkloomError as error:
            return f"cannot call that version. {error.problem}"
        if list(after.inputs) != list(before.inputs):
            return f"would have to pass ({', '.join(after.inputs)}) in place of ({', '.join(before.inputs)})."
        if after.returns != before.returns:
            return f"would get {after.returns} in place of {before.returns}."
        columns, earlier = (", ".join(each.inputs.values()) for each in (after, before))
        if by_column and columns.casefold() != earlier.casefold():
            return f"would read the columns ({columns}) in place of ({earlier})."
        return ""

    def _save(
        self,
        record: AliasRecord,
        model_ids: list[str],
        action: str,
        command_id: str,
        evidence: Evidence | None = None,
    ) -> AliasRecord:
        model = self._namespace.model(model_ids[-1]) if model_ids else None
        change = AliasChange(
            action,
            model.version if model else 0,
            time.time(),
            command_id,
            *self._author,
            evidence or Evidence(),
        )
        changed = replace(record, model_ids=model_ids, history=[*record.history, change])
        self._namespace.aliases.save(changed)
        return changed


def describe_alias(record: AliasRecord) -> AliasInfo:
    info = AliasInfo(name=record.name, alias=record.alias, version=record.history[-1].version)
    for each in record.history:
        info.history.add(
            action=each.action,
            version=each.version,
            at=each.at,
            tenant=each.tenant,
            person=each.person,
            note=each.note,
            evidence=each.evidence if each.evidence.metric else None,
        )
    return info
