"""The operator's limits on one request, and the quota on what a tenant keeps in the store."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import Message

from sparkloom_protos.errors import NotAllowedError
from sparkloom_protos.rules import CHUNK_BYTES, walk
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.service_pb2 import Command
from sparkloom_server.config import GB, MB, PREFIX, Config
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.models.decoding import DecodingSettings, for_causal_model
from sparkloom_server.tasks.base import InferenceTask

_LENGTHS = ("max_new_tokens", "min_new_tokens", "max_length", "min_length")


def check_envelope(config: Config, envelope: Message, size: int) -> None:
    # A chunk has a size of its own, which the protocol fixes.
    allowance = CHUNK_BYTES if isinstance(envelope, Command) and envelope.HasField("upload_chunk") else 0
    if size - allowance > config.max_plan_mb * MB:
        raise _too_large(
            "The plan", size, config.max_plan_mb * MB, "maxPlanMb", "Read large data from a table or a file."
        )
    for part in walk(envelope):
        for name in _LENGTHS if isinstance(part, InferenceOptions) else ():
            if getattr(part, name) > config.max_new_tokens:
                raise NotAllowedError(
                    f"{name} is {getattr(part, name):,}, and this server allows {config.max_new_tokens:,} "
                    f"({PREFIX}maxNewTokens)."
                )


def cap_generation(config: Config, task: InferenceTask[Any], options: InferenceOptions) -> None:
    """A length that only the model's own generation config asks for is lowered, not refused."""
    if task.generates_text and not options.choices:
        of_model = task.folder.generation_config
        if not task.folder.config.get("is_encoder_decoder"):
            of_model = for_causal_model(of_model)
        if DecodingSettings.resolve(options, of_model).new_tokens(0) > config.max_new_tokens:
            options.max_new_tokens = config.max_new_tokens


def check_upload(config: Config, size: int) -> None:
    if size > config.max_upload_gb * GB:
        raise _too_large("The upload", size, config.max_upload_gb * GB, "maxUploadGb", "Ask its operator.")
    check_model(config, size)


def check_model(config: Config, size: int) -> None:
    if size > config.max_model_gb * GB:
        raise _too_large("The model", size, config.max_model_gb * GB, "maxModelGb", "Choose a smaller one.")


def check_room(config: Config, namespace: Namespace, more: int = 0) -> None:
    """Refuses new work of a tenant whose quota is used up, or would be with `more` bytes."""
    quota = config.for_tenant(namespace.owner).max_stored_gb * GB
    if quota and (stored := namespace.stored_bytes()) + more > quota:
        adding = f", and this would add {amount(more)}" if more else ""
        raise NotAllowedError(
            f"You keep {amount(stored)} in the store{adding}; your quota is {amount(quota)} "
            f"({PREFIX}maxStoredGb). Delete models or jobs."
        )


def amount(size: float) -> str:
    unit, name = next((each for each in ((GB, "GB"), (MB, "MB")) if size >= each[0]), (1000, "kB"))
    return f"{size / unit:.4g} {name}"


def _too_large(what: str, size: int, limit: float, setting: str, remedy: str) -> NotAllowedError:
    return NotAllowedError(
        f"{what} is {amount(size)}, and this server allows {amount(limit)} ({PREFIX}{setting}). {remedy}"
    )
