"""DESCRIBE FUNCTION for a lasting function, of which Spark itself would know only the name."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from google.protobuf.message import DecodeError, Message
from pyspark.sql.connect import proto

from sparkloom_protos.errors import SparkloomError
from sparkloom_protos.templates import PromptTemplate
from sparkloom_server.coordinator.tenancy.aliases import SignatureOf
from sparkloom_server.coordinator.tenancy.functions import Target
from sparkloom_server.coordinator.tenancy.records import FunctionRecord
from sparkloom_server.store import codec
from sparkloom_server.tasks.registry import kind_of

_COMMENT = re.compile(r"--.*|(?s:/\*.*?(\*/|\Z))")
_STATEMENT = re.compile(
    r"""\s*desc(?:ribe)?\s+function\s+(?P<extended>extended\s+)?(?P<quote>[`'"]?)(?P<name>\w+)(?P=quote)[\s;]*""",
    re.IGNORECASE | re.ASCII,
)


def answered(
    data: bytes, targets: Mapping[str, tuple[FunctionRecord, Target]], signature_of: SignatureOf
) -> bytes:
    """The ExecutePlanRequest with a query for the description in its place, or else as it is."""
    try:
        request = proto.ExecutePlanRequest.FromString(data)
    except DecodeError:  # Too deep to be one statement.
        return data
    holder, field = _place_of_sql(request.plan)
    asked = _STATEMENT.fullmatch(_COMMENT.sub(" ", getattr(holder, field)))
    if not asked or (name := asked["name"].lower()) not in targets:
        return data
    usual, extended = _description(*targets[name], signature_of)
    fields = usual | extended if asked["extended"] else usual
    # In hexadecimal, no user's text can end its literal or be taken for a ${variable}.
    rows = ", ".join(f"(X'{f'{label}: {text}'.encode().hex()}')" for label, text in fields.items())
    setattr(holder, field, f"SELECT CAST(line AS STRING) AS function_desc FROM VALUES {rows} AS lines(line)")
    return request.SerializeToString()


def _place_of_sql(plan: proto.Plan) -> tuple[Message, str]:
    if plan.HasField("root"):
        return plan.root.sql, "query"
    # pyspark uses the first of these, and the JDBC driver the second.
    command = plan.command.sql_command
    return (command.input.sql, "query") if command.HasField("input") else (command, "sql")


def _description(
    function: FunctionRecord, target: Target, signature_of: SignatureOf
) -> tuple[dict[str, str], dict[str, str]]:
    model, options = target.model, function.options
    usual = {"Function": function.id, "Model": target.title}
    extended = {
        "Options": json.dumps(codec.from_message(options), ensure_ascii=False),
        "Created": f"{datetime.fromtimestamp(function.created_at, UTC):%Y-%m-%d %H:%M:%S} UTC",
    }
    if isinstance(model, SparkloomError):
        return usual | {"Problem": model.problem}, extended
    if function.alias_id:
        usual["Model"] += f" (version {model.version})"
    try:
        signature = signature_of(model, options)
    except SparkloomError as error:
        return usual | {"Problem": error.problem}, extended
    arguments = PromptTemplate(options.template).columns if options.template else signature.inputs
    usual |= {"Usage": f"{function.id}({', '.join(arguments)})", "Returns": signature.returns}
    about = {"Task": kind_of(model.model_spec.task).replace("_", "-")}
    if labels := model.model_spec.labels:
        about["Labels"] = json.dumps(labels.values, ensure_ascii=False)
    return usual, about | extended
