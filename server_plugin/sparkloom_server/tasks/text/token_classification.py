"""A tag for each word, and the entities that the tags mark."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1 import text_tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.jobs_pb2 import Span
from sparkloom_server.evaluation.entities import OUTSIDE, EntityMetrics, entity_tally, find_entities
from sparkloom_server.evaluation.tallies import Tally
from sparkloom_server.executor.failures import RowError
from sparkloom_server.models.batching import IGNORED, Batch, pad, ragged_array, token_examples
from sparkloom_server.models.engine import Engine, TokenScore
from sparkloom_server.tasks.base import Encoded, Graph, Predictor
from sparkloom_server.tasks.columns import is_list, is_text
from sparkloom_server.tasks.heads.judging import Spelling, doubts, judgment_type
from sparkloom_server.tasks.label_reader import UNKNOWN_LABELS, LabelReader, unknown_labels
from sparkloom_server.tasks.labels import Labels, is_class_type
from sparkloom_server.tasks.text.base import TextTask
from sparkloom_server.tasks.text.windows import default_overlap, read_in_windows, windows
from sparkloom_server.tasks.text.words import Sentence, split_sentences

_ENTITY = pa.struct(
    {"label": pa.string(), "text": pa.string(), "start": pa.int32(), "end": pa.int32(), "score": pa.float32()}
)
# Its tokens, and the positions of those whose logits are wanted.
_Text = tuple[list[int], np.ndarray]


class TokenClassification(TextTask[text_tasks_pb2.TokenClassification]):
    auto_class = "AutoModelForTokenClassification"
    architectures = ("ForTokenClassification",)
    logits_per_token = True
    tags_tokens = True
    judges_labels = True
    objective = "token_cross_entropy"
    scorer = EntityMetrics()

    def settle(self, schema: pa.Schema) -> list[str]:
        text, label = schema.field("text").type, schema.field("label").type
        _require_words(text)
        if not (is_list(label) and is_class_type(label.value_type)):
            raise DataError(f"The label column holds {label}. It must be an array with a tag for each word.")
        numbered = pa.types.is_integer(label.value_type)
        if self.spec.aligned and not numbered:
            raise DataError(f"aligned=True takes arrays of integers, but the label column holds {label}.")
        if is_text(text) and not self.spec.aligned and not self.spec.HasField("split_on_whitespace"):
            self.spec.split_on_whitespace = True
        if numbered and not self.spec.label_names:
            return [
                "The tags are integers, so neighbouring words with one tag form an entity. Pass label_names."
            ]
        return []

    def settle_pretrained(self) -> None:
        self.labels = Labels.from_config(self.folder.config).with_label_names(self.spec.label_names)

    def class_role(self) -> str:
        return "label"

    @cached_property
    def tags(self) -> Labels:
        """The model's classes, in the type of the label column."""
        return self.labels or Labels([*self.spec.label_names], "string")

    @cached_property
    def overlap(self) -> int:
        if self.spec.stride >= self.room:
            raise PlanError(f"stride must be below the {self.room} tokens that a window has room for.")
        return self.spec.stride if self.spec.HasField("stride") else default_overlap(self.room)

    def predictor(self, options: InferenceOptions) -> Predictor:
        fields = {"entities": _ENTITY, "words": pa.string(), "tags": self.tags.arrow_type}
        output_type = pa.struct({name: pa.list_(kind) for name, kind in fields.items()})

        def run(engine: Engine, rows: pa.Table) -> pa.Array:
            sentences = self._sentences(rows)
            texts = [(sentence.ids, sentence.first_tokens) for sentence in sentences]
            logits = self._logits_at(engine, texts, options.batch_size)
            answers = [self._answer(*row, options.threshold) for row in zip(sentences, logits, strict=True)]
            return pa.array(answers, output_type)

        return Predictor(("text",), output_type, run, frozenset({"batch_size", "threshold"}))

    def judge(self, label: pa.Field, batch_size: int) -> Predictor:
        """A row is as doubtful as its most doubtful tag."""
        spelling = Spelling(self.tags, label, self.spec.label_names)
        kind = judgment_type(pa.list_(spelling.values.type))

        def run(engine: Engine, rows: pa.Table) -> pa.Array:
            given = _tag_ids(rows["label"], reader := spelling.reader())
            texts, places = zip(*map(self._tagged_tokens, self._sentences(rows), given), strict=True)
            best, scores = [np.full(len(tags), IGNORED) for tags in given], np.zeros(len(rows))
            for row, logits in enumerate(self._logits_at(engine, list(texts), batch_size)):
                best[row][places[row]] = logits.argmax(-1).numpy()
                scores[row] = doubts(logits, given[row][places[row]]).max(initial=0)
            ids, guesses, lengths = np.concatenate(given), np.concatenate(best), np.array([*map(len, given)])
            unread, tags = guesses == IGNORED, rows["label"].combine_chunks().flatten()
            suggested = spelling.write(pa.array(guesses, mask=unread), tags, unread | (guesses == ids))
            unknown = reader.unknown_in(ragged_array(pa.array(np.where(unread, IGNORED, ids)), lengths))
            fields, no_tags = (
                [ragged_array(suggested, lengths), scores, unknown],
                [not len(x) for x in places],
            )
            return pa.StructArray.from_arrays(fields, fields=list(kind), mask=pa.array(no_tags))

        return Predictor(("text", "label"), kind, run, required=2)

    def graph(self) -> Graph:
        return self.graph_of(lambda model, inputs: model(**inputs).logits, "logits")

    def config_for_training(self) -> dict[str, Any]:
        if len(self.tags) < 2:
            raise DataError(f"Training needs two or more tags, but the data has only {self.tags.values}.")
        return {**super().config_for_training(), **self.tags.as_config()}

    def encode(self, rows: pa.Table) -> Encoded:
        return self._encode(rows, in_windows=True)

    def encode_for_evaluation(self, rows: pa.Table) -> Encoded:
        """A row stays whole, since an entity may lie across two windows."""
        return self._encode(rows, in_windows=False)

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        return {
            **self.model_inputs(examples),
            "labels": pad(examples["labels"], IGNORED),
            **unknown_labels(examples),
        }

    def targets(self, batch: Batch) -> torch.Tensor:
        return batch["labels"]

    def sum_over_targets(self, engine: Engine, batch: Batch, score: TokenScore) -> torch.Tensor:
        logits = engine(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        wanted = batch["labels"] != IGNORED
        return score(logits[wanted].float(), batch["labels"][wanted])

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        texts, targets = [], []
        for ids, mask, labels in zip(
            *(batch[name].cpu() for name in ("input_ids", "attention_mask", "labels")), strict=True
        ):
            inside = slice(len(self.frame[0]), int(mask.sum()) - len(self.frame[1]))
            texts.append((ids[inside].tolist(), np.flatnonzero(labels[inside] != IGNORED)))
            targets.append(labels[labels != IGNORED])
        names = [*self.tags.names, *map(str, batch.get(UNKNOWN_LABELS, ()))]
        return entity_tally(zip(self._logits_at(engine, texts), targets, strict=True), names)

    def spans(self, example: dict[str, Any], row: dict[str, Any]) -> list[Span]:
        tags = [tag != IGNORED and self.tags.names[tag] for tag in example["labels"]]
        return self.spans_of("text", example["input_ids"], tags)

    def _sentences(self, rows: pa.Table) -> list[Sentence]:
        _require_words(rows.schema.field("text").type)
        if not self.tokenizer.is_fast:
            raise PlanError("This model's tokenizer does not give its tokens' offsets. Use another model.")
        texts = rows["text"].to_pylist()
        return split_sentences(self.tokenizer, texts, on_whitespace=self.spec.split_on_whitespace)

    def _logits_at(self, engine: Engine, texts: list[_Text], batch_size: int = 0) -> list[torch.Tensor]:
        def read(inputs: Batch, wanted: torch.Tensor) -> torch.Tensor:
            return engine(**inputs).logits[wanted].float()

        found = read_in_windows(self, engine, texts, read, overlap=self.overlap, batch_size=batch_size)
        return [torch.zeros(0, len(self.tags)) if logits is None else logits for logits in found]

    def _answer(self, sentence: Sentence, logits: torch.Tensor, threshold: float) -> dict[str, Any]:
        scores, best = (values.tolist() for values in logits.softmax(-1).max(-1))
        outside = self.tags.values[self.tags.names.index(OUTSIDE)] if OUTSIDE in self.tags.names else None
        tags = [outside] * len(sentence.spans)
        for word, tag in zip(sentence.words, best, strict=True):
            tags[word] = self.tags.values[tag]
        entities = []
        for label, first, past in find_entities([self.tags.names[tag] for tag in best]):
            start, end = sentence.spans[sentence.words[first]][0], sentence.spans[sentence.words[past - 1]][1]
            score = sum(scores[first:past]) / (past - first)
            if score >= threshold:
                entities.append((label, sentence.text[start:end], start, end, score))
        words = [sentence.text[start:end] for start, end in sentence.spans]
        return {"entities": entities, "words": words, "tags": tags}

    def _encode(self, rows: pa.Table, *, in_windows: bool) -> Encoded:
        input_ids, labels = [], []
        counts = {"skipped_rows": 0, "windowed_rows": 0}
        before, after = ([IGNORED] * len(special) for special in self.frame)
        reader = LabelReader(self.tags, rows.schema.field("label"), self.spec.label_names)
        for sentence, tags in zip(self._sentences(rows), _tag_ids(rows["label"], reader), strict=True):
            by_token = self._by_token(sentence, tags)
            length = len(sentence.ids)
            counts["skipped_rows"] += bool((by_token == IGNORED).all())
            counts["windowed_rows"] += length > self.room
            size = self.room if in_windows else max(length, self.room)
            for start, end, own_start, own_end in windows(length, size, self.overlap):
                own = np.full(end - start, IGNORED)
                own[own_start - start : own_end - start] = by_token[own_start:own_end]
                if (own != IGNORED).any():
                    input_ids.append(self.framed(sentence.ids[start:end]))
                    labels.append(before + own.tolist() + after)
        return reader.encoded(token_examples(input_ids, labels=labels), counts)

    def _tagged_tokens(self, sentence: Sentence, tags: np.ndarray) -> tuple[_Text, np.ndarray]:
        """Also gives the place among `tags` of each such token's tag."""
        places = self._by_token(sentence, np.where(tags == IGNORED, IGNORED, np.arange(len(tags))))
        return (sentence.ids, np.flatnonzero(places != IGNORED)), places[places != IGNORED]

    def _by_token(self, sentence: Sentence, tags: np.ndarray) -> np.ndarray:
        return self._as_aligned(sentence, tags) if self.spec.aligned else _align(sentence, tags)

    def _as_aligned(self, sentence: Sentence, tags: np.ndarray) -> np.ndarray:
        """Takes labels that were padded, or cut to max_length, along with their tokens."""
        tokens = len(self.framed(sentence.ids))
        if len(tags) < min(tokens, self.max_length) or (tags[tokens:] != IGNORED).any():
            raise RowError(
                f"A row has {tokens} tokens, special ones included, but {len(tags)} aligned labels: "
                f"{sentence.text[:60]!r}. Align them with this model's tokenizer, or give a tag a word."
            )
        return np.concatenate([tags, np.full(tokens, IGNORED)])[len(self.frame[0]) :][: len(sentence.ids)]


def _tag_ids(column: pa.ChunkedArray, reader: LabelReader) -> list[np.ndarray]:
    lists = column.combine_chunks()
    tags = lists.flatten()
    given = tags.is_valid()
    if pa.types.is_integer(tags.type):
        given = pc.not_equal(tags, IGNORED).fill_null(False)
    ids = np.full(len(tags), IGNORED)
    ids[given.to_numpy(zero_copy_only=False)] = reader.ids(tags.filter(given)).to_numpy()
    return np.split(ids, lists.value_lengths().to_numpy().cumsum()[:-1])


def _align(sentence: Sentence, tags: np.ndarray) -> np.ndarray:
    if len(tags) != len(sentence.spans):
        raise RowError(
            f"A row has {len(sentence.spans)} words but {len(tags)} tags: {sentence.text[:60]!r}. Give the "
            "words as an array, or pass aligned=True if the tags are one a token."
        )
    by_token = np.full(len(sentence.ids), IGNORED)
    by_token[sentence.first_tokens] = tags[sentence.words]
    return by_token


def _require_words(kind: pa.DataType) -> None:
    if not is_text(kind.value_type if is_list(kind) else kind):
        raise DataError(f"The text column holds {kind}. It must be a string, or an array of words.")


TASK = TokenClassification
