"""A call's options as the fields of OpenAI's requests, and those options that no endpoint can honour."""

from __future__ import annotations

import json
import re
from typing import Any

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.models.decoding import DEFAULT_NEW_TOKENS
from sparkloom_server.tasks.model_spec import Endpoint
from sparkloom_server.tasks.text.prompts.json_schema import answer_schema

# OpenAI takes only an object as an answer. Any other goes under this key.
WRAPPED = "answer"

_OPTIONS = {
    "chat": {
        *("details", "template", "system", "examples", "chat", "choices", "all_scores", "schema"),
        *("max_new_tokens", "do_sample", "temperature", "top_p", "top_k", "min_p", "seed", "stop_strings"),
        *("num_return_sequences", "continue_final_message", "chat_template_kwargs", "text_only"),
    },
    "embedding": {"details", "batch_size", "prompt", "truncate_dim"},
}
# Few enough for servers that bound a call's texts tightly.
_ROWS_A_CALL = {"chat": 1, "embedding": 32}
_NEED_A_CHAT = ("choices", "schema", "continue_final_message", "chat_template_kwargs")
# Some servers keep a seed in 32 bits, and take the highest for none.
_SEEDS = 2**31
_CLASSES = {r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]"}


def check_options(endpoint: Endpoint | None, method: str, options: InferenceOptions) -> None:
    if endpoint is None:
        return
    if method == "forward":
        raise PlanError("An endpoint gives no logits, so it has no forward().")
    known, plain = _OPTIONS[endpoint.config.kind], is_plain_text(options)
    for field, value in options.ListFields():
        if field.name not in known and (field.name, value) != ("precision", "auto"):
            raise PlanError(
                f"An endpoint has no use for {field.name}. Its options are: {', '.join(sorted(known))}."
            )
        if plain and field.name in _NEED_A_CHAT:
            raise PlanError(f"An endpoint takes {field.name} only in a chat. Leave out chat=False.")


def rows_a_call(endpoint: Endpoint, options: InferenceOptions) -> int:
    return options.batch_size or _ROWS_A_CALL[endpoint.config.kind]


def is_plain_text(options: InferenceOptions) -> bool:
    return options.HasField("chat") and not options.chat


def shared_fields(endpoint: Endpoint, own: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    """The endpoint's extra body overrides what is `usual`, and its nulls leave fields out."""
    fields = usual | json.loads(endpoint.config.extra_body) | own | {"model": endpoint.config.model}
    return {name: value for name, value in fields.items() if value is not None}


def writing_fields(
    endpoint: Endpoint, options: InferenceOptions, variables: dict[str, Any]
) -> dict[str, Any]:
    """All but the prompt and the seed. `variables` are those of the chat template."""
    given = {field.name: value for field, value in options.ListFields()}
    length = "max_tokens" if is_plain_text(options) else "max_completion_tokens"
    # A choice comes inside JSON, with whatever spaces the server likes.
    room = DEFAULT_NEW_TOKENS + max((len(json.dumps(each)) for each in options.choices), default=0)
    usual = {length: room} | ({"temperature": 1, "top_p": 1} if options.do_sample else {"temperature": 0})
    sampling = ("temperature", "top_p", "top_k", "min_p") if options.do_sample else ()
    own = {name: given[name] for name in sampling if name in given}
    if options.max_new_tokens:
        own[length] = options.max_new_tokens
    if options.stop_strings:
        own["stop"] = list(options.stop_strings)
    if options.continue_final_message:
        own |= {"continue_final_message": True, "add_generation_prompt": False}
    if variables:
        own["chat_template_kwargs"] = variables
    if schema := _schema(options):
        format = {"name": WRAPPED, "schema": schema, "strict": _is_strict(schema)}
        own["response_format"] = {"type": "json_schema", "json_schema": format}
    return shared_fields(endpoint, own, usual)


def seed_fields(options: InferenceOptions, draw: int) -> dict[str, int]:
    return {"seed": (options.seed + draw) % _SEEDS} if options.HasField("seed") else {}


def is_wrapped(options: InferenceOptions) -> bool:
    return bool(options.schema) and "properties" not in answer_schema(options.schema).narrowed


def _schema(options: InferenceOptions) -> dict[str, Any] | None:
    if options.choices:
        schema: dict[str, Any] = {"type": "string", "enum": list(options.choices)}
    elif options.schema:
        schema = _portable(answer_schema(options.schema).narrowed)
        if not is_wrapped(options):
            return schema
    else:
        return None
    closed = {"required": [WRAPPED], "additionalProperties": False}
    return {"type": "object", "properties": {WRAPPED: schema}, **closed}


def _portable(schema: dict[str, Any]) -> dict[str, Any]:
    """Without allOf and oneOf, which OpenAI lacks. Answers are checked against the whole schema anyway."""
    found = dict(schema)
    for part in reversed(found.pop("allOf", ())):
        found |= part
    if branches := found.pop("oneOf", None) or found.get("anyOf"):
        found["anyOf"] = list(map(_portable, branches))
    if "properties" in found:
        found["properties"] = {name: _portable(each) for name, each in found["properties"].items()}
    for name in ("items", "additionalProperties"):
        if isinstance(found.get(name), dict):
            found[name] = _portable(found[name])
    # llama.cpp takes only a pattern that spans the whole string, and drops its grammar at most escapes.
    pattern = re.sub(r"\[[^]]*]|\\.", lambda part: _CLASSES.get(part[0], part[0]), found.pop("pattern", ""))
    if re.fullmatch(r"\^(?:\[[^]\\]*]|\\[.$()*+?]|[^[\\])*\$", pattern):
        found["pattern"] = pattern
    return found


def _is_strict(schema: dict[str, Any]) -> bool:
    """Whether OpenAI can enforce it: each object has just its properties, and requires them all."""
    properties = schema.get("properties", {})
    if schema.get("type") == "object" and not (properties and properties.keys() == set(schema["required"])):
        return False
    inner = [*properties.values(), *schema.get("anyOf", ()), *filter(None, [schema.get("items")])]
    return all(map(_is_strict, inner))
