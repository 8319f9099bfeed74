"""The span of a document that answers a question."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch
from torch.nn import functional

from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1 import text_tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.jobs_pb2 import Span
from sparkloom_server.evaluation.tallies import Tally
from sparkloom_server.evaluation.texts import AnswerMetrics, answer_tally
from sparkloom_server.models.batching import Batch, similar_lengths, to_device, token_examples
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.base import Answers, Encoded, Predictor
from sparkloom_server.tasks.columns import is_list, is_number, is_text, require_text, texts_of
from sparkloom_server.tasks.text.answer_spans import Window, best_answer, question_windows
from sparkloom_server.tasks.text.base import TextTask

# As in transformers' examples.
_USUAL_LENGTH, _USUAL_STRIDE = 384, 128
_ROWS_AT_ONCE = 256
_ANSWER = pa.struct({"text": pa.string(), "start": pa.int32(), "end": pa.int32(), "score": pa.float32()})
# A key of the config of a model that was trained here, and so has seen windows without an answer.
_KNOWS_NO_ANSWER = "allow_no_answer"


class QuestionAnswering(TextTask[text_tasks_pb2.QuestionAnswering]):
    auto_class = "AutoModelForQuestionAnswering"
    architectures = ("ForQuestionAnswering",)
    nullable_roles = frozenset({"answer", "answer_start"})
    separable = True
    scorer = AnswerMetrics()

    def input_columns(self) -> dict[str, str]:
        return {"question": self.spec.question or "question", "context": self.spec.context or "context"}

    def training_columns(self) -> dict[str, str]:
        start = {"answer_start": self.spec.answer_start} if self.spec.answer_start else {}
        return {**self.input_columns(), "answer": self.spec.answer or "answer", **start}

    def settle(self, schema: pa.Schema) -> list[str]:
        require_text(schema, *self.input_columns())
        for role, fits, wanted in (("answer", is_text, "texts"), ("answer_start", is_number, "offsets")):
            kind = schema.field(role).type if role in schema.names else None
            if kind and not fits(kind.value_type if is_list(kind) else kind):
                raise DataError(f"The {role} column holds {kind}, not {wanted} or arrays of them.")
        return []

    @cached_property
    def max_length(self) -> int:
        return (
            self.checked_length("max_length")
            if self.spec.max_length
            else min(self.default_length, _USUAL_LENGTH)
        )

    def predictor(self, options: InferenceOptions) -> Predictor:
        def run(engine: Engine, rows: pa.Table) -> Answers:
            answers, cut = [], []
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                part = rows.slice(start, _ROWS_AT_ONCE)
                by_row = self._windows(part)
                answers += self._answers(part, by_row, self._logits(engine, by_row, options.batch_size))
                cut += [windows[0].question_was_cut for windows in by_row]
            return Answers(pa.array(answers, _ANSWER), cut)

        return Predictor(("question", "context"), _ANSWER, run, required=2)

    def fit_to_tokenizer(self, model: Any, for_training: bool) -> torch.nn.Module:
        if for_training:
            setattr(
                model.config,
                _KNOWS_NO_ANSWER,
                self.spec.allow_no_answer or not self.spec.HasField("allow_no_answer"),
            )
        return super().fit_to_tokenizer(model, for_training)

    def encode(self, rows: pa.Table) -> Encoded:
        """An example for each window. One that lacks the answer must point at its first token."""
        windows, targets, counts = [], [], Counter(skipped_rows=0, truncated_rows=0)
        for row, own in zip(rows.to_pylist(), self._windows(rows), strict=True):
            places = [window.tokens_of(*span) for window in own] if (span := _answer_span(row)) else []
            if span is None or (span[1] and places.count(own[0].no_answer) == len(own)):
                counts.update(["skipped_rows", "unfound_answers"])
                continue
            counts["truncated_rows"] += own[0].question_was_cut
            windows += own
            targets += places
        return Encoded(_examples(windows, labels=targets), counts)

    def encode_for_evaluation(self, rows: pa.Table) -> Encoded:
        """A row stays whole, since its windows compete for one answer."""
        return Encoded(rows, {"truncated_rows": sum(own[0].question_was_cut for own in self._windows(rows))})

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        if "context" in examples.column_names:
            return {"rows": examples}
        return {**self.model_inputs(examples), "labels": torch.tensor(examples["labels"].to_pylist())}

    def loss(self, engine: Engine, batch: Batch) -> torch.Tensor:
        logits = _start_and_end(engine, {name: value for name, value in batch.items() if name != "labels"})
        return functional.cross_entropy(logits, batch["labels"], reduction="sum") / 2

    def weight(self, batch: Batch) -> float:
        return len(batch["labels"])

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        if "rows" not in batch:
            return {"loss": self.loss(engine, batch).item(), "windows": self.weight(batch)}
        rows, by_row = batch["rows"].to_pylist(), self._windows(batch["rows"])
        logits = self._logits(engine, by_row, 0)
        losses = [
            functional.cross_entropy(found.T, torch.tensor(window.tokens_of(*span))).item()
            for row, windows, of_row in zip(rows, by_row, logits, strict=True)
            if (span := _answer_span(row))
            for window, found in zip(windows, of_row, strict=True)
        ]
        texts = [answer["text"] for answer in self._answers(batch["rows"], by_row, logits)]
        return {
            **answer_tally(texts, list(map(_acceptable, rows))),
            "loss": sum(losses),
            "windows": len(losses),
        }

    def spans(self, example: dict[str, Any], row: dict[str, Any]) -> list[Span]:
        ids, (first, last) = example["input_ids"], example["labels"]
        return self.spans_of("context", ids, [first <= n <= last for n in range(len(ids))])

    def _windows(self, rows: pa.Table) -> list[list[Window]]:
        if not self.tokenizer.is_fast:
            raise PlanError("This model's tokenizer does not give its tokens' offsets. Use another model.")
        stride = (
            self.spec.stride if self.spec.HasField("stride") else min(_USUAL_STRIDE, self.max_length // 3)
        )
        return question_windows(
            self.tokenizer, texts_of(rows, "question"), texts_of(rows, "context"), self.max_length, stride
        )

    def _logits(
        self, engine: Engine, by_row: list[list[Window]], batch_size: int
    ) -> list[list[torch.Tensor]]:
        """For each window, by token, those of the answer's start and of its end."""
        examples, found = _examples([window for windows in by_row for window in windows]), {}
        lengths = examples["length"].to_numpy()
        for batch in similar_lengths(lengths, engine.device, batch_size):
            inputs = to_device(self.model_inputs(examples.take(batch)), engine.device)
            for number, logits in zip(batch, _start_and_end(engine, inputs).cpu(), strict=True):
                found[number] = logits[: lengths[number]]
        in_order: Iterator[torch.Tensor] = (found[number] for number in range(len(found)))
        return [[next(in_order) for _ in windows] for windows in by_row]

    def _answers(
        self, rows: pa.Table, by_row: list[list[Window]], logits: list[list[torch.Tensor]]
    ) -> list[dict[str, Any]]:
        stated = self.spec.HasField("allow_no_answer")
        may_be_empty = self.spec.allow_no_answer if stated else bool(self.folder.config.get(_KNOWS_NO_ANSWER))
        return [
            best_answer(*row, self.spec.max_answer_length or 30, may_be_empty)
            for row in zip(texts_of(rows, "context"), by_row, logits, strict=True)
        ]


def _examples(windows: list[Window], **more: list[Any]) -> pa.Table:
    types = {"token_type_ids": [window.types for window in windows]} if windows and windows[0].types else {}
    return token_examples([window.ids for window in windows], **types, **more)


def _start_and_end(engine: Engine, inputs: Batch) -> torch.Tensor:
    """By row, token, and start or end. Padding takes no share of the softmax."""
    output = engine(**inputs)
    logits = torch.stack([output.start_logits, output.end_logits], -1).float()
    return logits.masked_fill(inputs["attention_mask"][..., None] == 0, -torch.inf)


def _acceptable(row: dict[str, Any]) -> list[str]:
    answers = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
    return [text.strip() for text in answers if text and text.strip()]


def _answer_span(row: dict[str, Any]) -> tuple[int, int] | None:
    """Where the first answer occurs, nearest its stated start. (0, 0) for none; None if it is absent."""
    if not (answers := _acceptable(row)):
        return 0, 0
    stated = row.get("answer_start")
    near = (next(iter(stated), 0) if isinstance(stated, list) else stated) or 0
    starts = (found.start() for found in re.finditer(f"(?={re.escape(answers[0])})", row["context"]))
    start = min(starts, key=lambda start: abs(start - near), default=None)
    return None if start is None else (start, start + len(answers[0]))


TASK = QuestionAnswering
