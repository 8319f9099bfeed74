"""From a table of prompts to a column of answers: free text, one of some choices, or a typed value."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.models.backend import Answers, Choice, Chooser, Generator, Request
from sparkloom_server.models.decoding import (
    DECODING_OPTIONS,
    GUIDED_OPTIONS,
    DecodingSettings,
    for_causal_model,
)
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.tasks.base import Predictor
from sparkloom_server.tasks.columns import is_text
from sparkloom_server.tasks.text.chats import cells, messages
from sparkloom_server.tasks.text.prompts.json_schema import AnswerSchema, answer_schema

_SCORED = pa.list_(pa.struct({"label": pa.string(), "score": pa.float64()}))
_UNFINISHED = {
    "length": "The answer ran out of tokens before its value was whole. Raise max_new_tokens.",
    "error": "The answer could not go on within its schema.",
}


def generation_predictor(
    folder: ModelFolder,
    roles: tuple[str, ...],
    options: InferenceOptions,
    honoured: frozenset[str] = frozenset(),
) -> Predictor:
    """For any backend. Of `folder`, which may be empty, it reads only the configs."""
    predictor = _choosing(roles, options) if options.choices else _writing(folder, roles, options)
    predictor = replace(predictor, options=predictor.options | honoured | cells.TEMPLATE_OPTIONS)
    if template := cells.template_of(options):
        return replace(predictor, roles=cells.roles_of(template), required=len(template.columns))
    return predictor


def _request(rows: pa.Table, options: InferenceOptions) -> Request:
    request = partial(Request, options, tools=messages.tools_of(rows) if "tools" in rows.column_names else ())
    role, kind = rows.column_names[0], rows[0].type
    if template := cells.template_of(options):
        if not options.HasField("template") and not is_text(kind):
            raise DataError("system and examples go with strings or a template. Give them to sl.prompt.")
        return request(chats=cells.filled_chats(template, rows))
    if is_text(kind) and options.chat:
        return request(chats=list(map(messages.as_question, rows[0].to_pylist())))
    if is_text(kind) and (role != "messages" or options.HasField("chat")):
        return request(texts=rows[0].to_pylist())
    if not (is_text(kind) or messages.is_chat(kind)):
        raise DataError(f"A prompt must be a string or an array of chat messages, not {kind}.")
    return request(chats=list(map(messages.as_chat, messages.cells_of(rows, role))))


def _writing(folder: ModelFolder, roles: tuple[str, ...], options: InferenceOptions) -> Predictor:
    # Refuses options that do not go together before any task runs.
    DecodingSettings.resolve(options, for_causal_model(folder.generation_config))
    _check_token_ids(options, (folder.config.get("text_config") or folder.config).get("vocab_size"))
    schema = answer_schema(options.schema) if options.HasField("schema") else None
    fields = {"text": pa.string(), "finish_reason": pa.string()}
    if schema:
        fields["value"] = schema.arrow_type
    if options.token_ids:
        fields["token_ids"] = pa.list_(pa.int32())
    if options.HasField("num_return_sequences"):
        fields["sequences"] = pa.list_(pa.struct(fields))

    def run(backend: Generator, rows: pa.Table) -> Answers[pa.Array]:
        written = backend.generate(_request(rows, options))
        errors = list(written.errors) or [None] * len(rows)
        for number, row in enumerate(written.values):
            if schema and (faults := [_add_value(schema, answer, written.unguided) for answer in row]):
                errors[number] = errors[number] or faults[0]
        values = [{**row[0], "sequences": row} if row else None for row in written.values]
        return Answers(pa.array(values, pa.struct(fields)), written.truncated, errors)

    honoured = GUIDED_OPTIONS if schema else DECODING_OPTIONS
    return Predictor(roles, pa.struct(fields), run, honoured, asks_backend=True)


def _add_value(schema: AnswerSchema, answer: Any, unguided: bool) -> str | None:
    """Or else says why the answer has none."""
    if answer["finish_reason"] == "stop":
        try:
            answer["value"] = schema.parse(answer["text"], unguided)
        except (ValueError, ArithmeticError, RecursionError) as error:
            answer["finish_reason"] = "error"
            return f"The answer breaks its schema: {error!s:.200}."
    return _UNFINISHED.get(answer["finish_reason"])


def _choosing(roles: tuple[str, ...], options: InferenceOptions) -> Predictor:
    if options.text_only and options.all_scores:
        raise PlanError("text_only leaves out the scores that all_scores or a teacher needs. Leave it out.")
    choices = list(options.choices)
    fields = {"text": pa.string(), "finish_reason": pa.string(), "score": pa.float64()}
    if options.all_scores:
        fields["scores"] = _SCORED

    def answer(choice: Choice) -> dict[str, Any]:
        found: dict[str, Any] = {"text": choices[choice.number], "finish_reason": "stop"}
        if choice.probabilities is not None:
            found["score"] = choice.probabilities[choice.number]
            if options.all_scores:
                found["scores"] = list(zip(choices, choice.probabilities, strict=True))
        return found

    def run(backend: Chooser, rows: pa.Table) -> Answers[pa.Array]:
        chosen = backend.choose(_request(rows, options))
        values = pa.array([each and answer(each) for each in chosen.values], pa.struct(fields))
        return replace(chosen, values=values)

    honoured = frozenset({"batch_size", "choices", "all_scores", "text_only"})
    return Predictor(roles, pa.struct(fields), run, honoured, asks_backend=True)


def _check_token_ids(options: InferenceOptions, vocabulary: int | None) -> None:
    largest = max([options.forced_bos_token_id, *options.eos_token_id, *options.suppress_tokens])
    if vocabulary and largest >= vocabulary:
        raise PlanError(f"There is no token {largest}: this model's ids end at {vocabulary - 1}.")
