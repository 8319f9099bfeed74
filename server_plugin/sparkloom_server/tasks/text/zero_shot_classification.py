"""A label for a text, by asking a model of natural language inference whether the text entails it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import pyarrow as pa
import torch

from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1 import text_tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.classification import ClassMetrics
from sparkloom_server.evaluation.tallies import Tally
from sparkloom_server.models.batching import Batch
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.base import Answers, Encoded, Predictor
from sparkloom_server.tasks.columns import is_list, require_text, texts_of
from sparkloom_server.tasks.heads.judging import head_judge
from sparkloom_server.tasks.heads.kinds import MultiLabel, SingleLabel
from sparkloom_server.tasks.label_reader import UNKNOWN_LABELS, LabelReader
from sparkloom_server.tasks.labels import Labels, is_class_type
from sparkloom_server.tasks.text.base import TextTask
from sparkloom_server.tasks.text.shortening import shortened

_MOST_LABELS, _PAIRS_AT_ONCE = 1000, 8192


class ZeroShotClassification(TextTask[text_tasks_pb2.ZeroShotClassification]):
    auto_class = "AutoModelForSequenceClassification"
    trains = False
    judges_labels = True
    scorer = ClassMetrics()
    labels: Labels

    def settle(self, schema: pa.Schema) -> list[str]:
        require_text(schema, "text")
        kind = schema.field("label").type
        if is_list(kind) != self.spec.multi_label or not is_class_type(
            kind.value_type if is_list(kind) else kind
        ):
            raise DataError(
                f"The label column holds {kind}. It needs a label a row, or with multi_label an array."
            )
        return []

    def settle_pretrained(self) -> None:
        names, fewest = list(self.spec.labels), 1 if self.spec.multi_label else 2
        if not fewest <= len(set(filter(str.strip, names))) == len(names) <= _MOST_LABELS:
            raise PlanError(
                f"labels must be 2 to {_MOST_LABELS:,} different names. A single one needs multi_label=True."
            )
        if "{}" not in self._template:
            raise PlanError("hypothesis_template needs {} where the label goes, as in 'This is about {}.'")
        self.labels, _ = Labels([*names], "string"), self._outputs

    def name_labels(self, model: Any) -> None:
        """Its labels are not the model's outputs."""

    @cached_property
    def head(self) -> SingleLabel:
        return (MultiLabel if self.spec.multi_label else SingleLabel)(self.labels)

    def predictor(self, options: InferenceOptions) -> Predictor:
        def run(engine: Engine, rows: pa.Table) -> Answers:
            logits, cut = self._logits(engine, texts_of(rows, "text"), options.batch_size)
            return Answers(self.head.decode(logits, options), cut)

        return Predictor(("text",), self.head.output_type(options), run, self.head.options)

    def judge(self, label: pa.Field, batch_size: int) -> Predictor:
        return head_judge(self, self.head, label, batch_size)

    def encode(self, rows: pa.Table) -> Encoded:
        reader = LabelReader(self.labels, rows.schema.field("label"))
        examples = pa.table({"text": rows["text"], "labels": self.head.encode(rows["label"], reader)})
        return reader.encoded(examples, {})

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        return {"texts": examples["text"].to_pylist(), **self.head.collate(examples)}

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        logits = self._logits(engine, batch["texts"], 0)[0]
        return self.head.tally(logits, batch["labels"].cpu(), batch.get(UNKNOWN_LABELS, ()))

    @property
    def _template(self) -> str:
        return (
            self.spec.hypothesis_template
            if self.spec.HasField("hypothesis_template")
            else "This example is {}."
        )

    @cached_property
    def _outputs(self) -> tuple[int, int]:
        """Those for entailment and for its opposite."""
        names = [name.lower() for name in Labels.from_config(self.folder.config).names]
        entails = [number for number, name in enumerate(names) if name.startswith("entail")]
        if not entails or len(names) < 2:
            raise PlanError(
                f"The model's labels are {', '.join(names[:5])}, and none is entailment. Use one that was "
                "trained for natural language inference, such as facebook/bart-large-mnli."
            )
        contradicts = (number for number, name in enumerate(names) if name.startswith("contra"))
        return entails[0], next(contradicts, len(names) - 1 if entails[0] == 0 else 0)

    @cached_property
    def _hypotheses(self) -> list[str]:
        hypotheses = [self._template.replace("{}", label) for label in self.spec.labels]
        room = self.max_length - self.tokenizer.num_special_tokens_to_add(pair=True)
        if max(map(len, self.token_ids(hypotheses))) >= room:
            raise PlanError(f"A hypothesis leaves the text none of the {self.max_length} tokens. Shorten it.")
        return hypotheses

    def _logits(self, engine: Engine, texts: list[str], batch_size: int) -> tuple[torch.Tensor, list[bool]]:
        """With a column a label. Their softmax, or sigmoid, gives the scores of transformers' pipeline."""
        count, parts, cut = len(self._hypotheses), [], []
        texts = shortened(self.tokenizer, texts, self.max_length, self.tokenizer.truncation_side)
        for start in range(0, len(texts), size := max(1, _PAIRS_AT_ONCE // count)):
            premises = [text for text in texts[start : start + size] for _ in range(count)]
            columns, were_cut = self.tokenize_rows(
                premises, self._hypotheses * (len(premises) // count), "only_first"
            )
            parts.append(self.run_in_batches(engine, pa.table(columns), engine.sequence_logits, batch_size))
            cut += torch.tensor(were_cut).view(-1, count).any(1).tolist()
        entails, contradicts = (
            torch.cat(parts).view(len(texts), count, -1)[..., list(self._outputs)].unbind(-1)
        )
        return (entails - contradicts if self.spec.multi_label else entails), cut


TASK = ZeroShotClassification
