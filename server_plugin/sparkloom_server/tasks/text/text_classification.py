"""One or several labels, or a number, for a text or a pair of texts."""

from __future__ import annotations

import pyarrow as pa
import torch

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.models.batching import Batch
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.base import Answers, Encoded, Graph, Predictor
from sparkloom_server.tasks.columns import TEACHER, require_text, texts_of
from sparkloom_server.tasks.heads.kinds import REGRESSION, SINGLE_LABEL
from sparkloom_server.tasks.heads.task import HeadTask
from sparkloom_server.tasks.label_reader import UNKNOWN_LABELS
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.text.base import TextTask


class TextClassification(TextTask[tasks_pb2.TextClassification], HeadTask[tasks_pb2.TextClassification]):
    auto_class = "AutoModelForSequenceClassification"
    architectures = ("ForSequenceClassification",)
    regresses = True

    def input_columns(self) -> dict[str, str]:
        pair = {"text_pair": self.spec.text_pair} if self.spec.text_pair else {}
        return {"text": self.spec.text or "text", **pair}

    def settle(self, schema: pa.Schema) -> list[str]:
        require_text(schema, *self.input_columns())
        self.settle_problem(schema.field("label"))
        for option in ("class_weights", "label_names"):
            if getattr(self.spec, option) and self.spec.problem_type == REGRESSION:
                raise PlanError(f"Regression has no classes. Leave {option} out, or set problem_type.")
        return []

    def settle_pretrained(self) -> None:
        labels = Labels.from_config(self.folder.config)
        problem = self.spec.problem_type or self.folder.config.get("problem_type")
        if not problem and len(labels) == 1:
            # It predicts its one number. Should it be trained further, the labels decide the problem.
            return
        self.spec.problem_type = problem or SINGLE_LABEL
        if problem == REGRESSION and len(labels) > 1:
            raise PlanError(f"Regression gives one number, but this model has {len(labels)} outputs.")
        self.labels = None if problem == REGRESSION else labels.with_label_names(self.spec.label_names)

    def predictor(self, options: InferenceOptions) -> Predictor:
        def run(engine: Engine, rows: pa.Table) -> Answers:
            columns, cut = self._tokenize_rows(rows)
            logits = self.run_in_batches(
                engine, pa.table(columns), engine.sequence_logits, options.batch_size
            )
            return Answers(self.head.decode(logits, options), cut)

        output_type = self.head.output_type(options)
        return Predictor(
            ("text", "text_pair"), output_type, run, self.head.options, len(self.input_columns())
        )

    def graph(self) -> Graph:
        return self.graph_of(lambda model, inputs: model(**inputs).logits, "logits")

    def gives_one_example_a_row(self, schema: pa.Schema, *, blanks: bool) -> bool:
        return True

    def encode(self, rows: pa.Table) -> Encoded:
        columns, truncated = self._tokenize_rows(rows)
        reader = self.label_reader(rows)
        examples = pa.table({**columns, **self.label_columns(rows, reader)})
        return reader.encoded(examples, {"truncated_rows": sum(truncated)})

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        return {**self.model_inputs(examples), **self.label_batch(examples)}

    def model_logits(self, engine: Engine, batch: Batch) -> torch.Tensor:
        return engine.sequence_logits(
            {name: batch[name] for name in batch.keys() - {"labels", UNKNOWN_LABELS, TEACHER}}
        )

    def _tokenize_rows(self, rows: pa.Table) -> tuple[dict[str, pa.Array], list[bool]]:
        texts = texts_of(rows, "text")
        return self.tokenize_rows(
            texts, texts_of(rows, "text_pair") if "text_pair" in rows.column_names else None
        )


TASK = TextClassification
