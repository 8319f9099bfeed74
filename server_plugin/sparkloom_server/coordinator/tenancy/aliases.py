"""Names such as router@production, which stand for one version at a time and remember the earlier ones."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from sparkloom_protos.errors import NotFoundError, PlanError, suggest
from sparkloom_protos.v1.production_pb2 import AliasInfo
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.coordinator.tenancy.records import (
    AliasChange,
    AliasRecord,
    FunctionRecord,
    ModelRecord,
    alias_id,
)

# Raises if the function cannot call that model.
CheckFunction = Callable[[FunctionRecord, ModelRecord], object]


class Aliases:
    """One owner's. A change is one write of one record. Its command's id keeps it from being made twice."""

    def __init__(self, namespace: Namespace, check: CheckFunction) -> None:
        self._namespace = namespace
        self._check = check

    def set(self, model_id: str, alias: str, command_id: str) -> AliasRecord:
        with self._namespace.lock:
            model = self._namespace.model(model_id)
            if not model.name:
                raise PlanError("Only a stored model can have an alias. Train or upload it with a name.")
            key = alias_id(model.name, alias)
            record = self._namespace.aliases.get(key) or AliasRecord(key, model.name, alias)
            if record.model_id == model.id or record.was_changed_by(command_id):
                return record
            return self._save(record, [*record.model_ids, model.id], "set", command_id)

    def roll_back(self, name: str, alias: str, command_id: str) -> AliasRecord:
        with self._namespace.lock:
            record = self._existing(name, alias)
            if record.was_changed_by(command_id):
                return record
            if len(record.model_ids) < 2:
                raise PlanError(f"{record.title} has no earlier version to go back to.")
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
            raise NotFoundError(f"You have no alias {name}@{alias}. {suggest(f'{name}@{alias}', titles)}")
        return record

    def _followers(self, record: AliasRecord) -> list[FunctionRecord]:
        return [each for each in self._namespace.functions.every() if each.alias_id == record.id]

    def _save(self, record: AliasRecord, model_ids: list[str], action: str, command_id: str) -> AliasRecord:
        model = self._namespace.model(model_ids[-1]) if model_ids else None
        for function in self._followers(record):
            try:
                if model:
                    self._check(function, model)
            except PlanError as error:
                raise PlanError(
                    f"The function {function.id} follows this alias, and cannot call that version. {error}"
                ) from None
        change = AliasChange(action, model.version if model else 0, time.time(), command_id)
        changed = replace(record, model_ids=model_ids, history=[*record.history, change])
        self._namespace.aliases.save(changed)
        return changed


def describe_alias(record: AliasRecord) -> AliasInfo:
    history = [{"action": each.action, "version": each.version, "at": each.at} for each in record.history]
    return AliasInfo(
        name=record.name, alias=record.alias, version=record.history[-1].version, history=history
    )
