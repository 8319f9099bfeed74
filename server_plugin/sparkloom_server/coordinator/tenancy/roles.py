"""What a reader may ask. Queries and calls change nothing, so only commands are listed."""

from __future__ import annotations

from google.protobuf.message import Message

from sparkloom_protos.errors import NotAllowedError
from sparkloom_protos.rules import walk
from sparkloom_protos.v1.models_pb2 import ModelSource
from sparkloom_protos.v1.service_pb2 import Command
from sparkloom_protos.v1.user_code_pb2 import Code
from sparkloom_server.coordinator.tenancy.identity import Caller

# At most, these leave a copy that later calls use again: of a hub model, or of a model in another format.
READERS_COMMANDS = frozenset(
    {"check_cluster", "evaluate_dataset", "export_model", "import_model", "plan_training", "register_model"}
)


def check(caller: Caller, envelope: Message) -> None:
    if not caller.is_reader:
        return
    if isinstance(envelope, Command) and (kind := envelope.WhichOneof("kind")) not in READERS_COMMANDS:
        raise _refusal(caller, f"changes nothing, so {kind} is refused")
    for part in walk(envelope):
        if isinstance(part, Code) or (isinstance(part, ModelSource) and part.trust_remote_code):
            raise _refusal(caller, "brings no code to run")


def _refusal(caller: Caller, what: str) -> NotAllowedError:
    return NotAllowedError(
        f"You are a reader of {caller.user!r}, and a reader {what}. Ask a writer of your team, or ask the "
        "server's operator for the role writer."
    )
