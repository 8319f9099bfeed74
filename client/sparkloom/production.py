"""Aliases and lasting SQL functions, as plain values."""

from __future__ import annotations

from typing import Any

from sparkloom.display import summaries
from sparkloom.options.messages import as_dict, build
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import models_pb2, production_pb2


def parse_name(name: str) -> models_pb2.ModelName:
    """Such as "topics", "topics:2" or "ada/topics@production"."""
    owner, slash, own_name = str(name).rpartition("/")
    stem, at, alias = own_name.partition("@")
    stem, colon, version = stem.partition(":")
    if colon and (at or not (version.isdecimal() and len(version) < 10)):
        raise PlanError(f"A model is named as 'topics', 'topics:2' or 'topics@production', not {name!r}.")
    values = {"version": int(version) if colon else None, "owner": owner if slash else None}
    return build(
        models_pb2.ModelName, {"name": stem, "alias": alias.lower() if at else None, **values}, owner="model"
    )


def names_alias(model: Any) -> bool:
    """No hub id has an @."""
    return isinstance(model, str) and "://" not in model and "@" in model.rpartition("/")[2]


def may_be_hub_id(name: str) -> bool:
    """Such as "org/bert", which is also how a model that the tenant "org" shares is named."""
    return "/" in name and not {":", "@"} & set(name)


def alias_row(alias: production_pb2.AliasInfo) -> dict[str, Any]:
    history = [
        {
            "at": summaries.moment(each.at),
            "action": each.action,
            "version": each.version or None,
            "person": each.person,
            "tenant": each.tenant,
            "note": each.note or None,
            "evidence": as_dict(each.evidence) if each.HasField("evidence") else None,
        }
        for each in alias.history
    ]
    whose = f"{alias.owner}/" if alias.HasField("owner") else ""
    return {
        "name": f"{whose}{alias.name}@{alias.alias}",
        "version": alias.version or None,
        "history": history,
    }


def function_row(function: production_pb2.FunctionInfo) -> dict[str, Any]:
    return {
        "name": function.name,
        "model": function.target,
        "version": function.model.version or None,
        "options": {name: value for name, value in as_dict(function.options).items() if value != []},
        "created_at": summaries.moment(function.created_at),
        **({"problem": function.problem} if function.problem else {}),
    }


def all_fields(message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
