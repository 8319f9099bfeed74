"""A cascade's student: a frozen embedding model, and a probe that classifies its vectors."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError

from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.model_files import PROBE_FILE
from sparkloom_protos.rules import TASK_FILE, probe_roles
from sparkloom_protos.v1 import tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.classification import ClassMetrics
from sparkloom_server.evaluation.tallies import Tally
from sparkloom_server.models.batching import Batch
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.precision import Loading
from sparkloom_server.tasks.base import Answers, Encoded, Predictor, TrainableTask
from sparkloom_server.tasks.heads.judging import head_judge
from sparkloom_server.tasks.heads.kinds import SingleLabel
from sparkloom_server.tasks.heads.probe import Probe
from sparkloom_server.tasks.label_reader import UNKNOWN_LABELS, LabelReader
from sparkloom_server.tasks.labels import Labels, is_class_type
from sparkloom_server.tasks.registry import embedder_of, kind_of, task_class
from sparkloom_server.tasks.student_input import student_input
from sparkloom_server.tasks.text.local_backend import LocalBackend
from sparkloom_server.tasks.vision.image_decoding import UnusableImage, open_image

_FOR_VECTORS = "For its vectors alone, open it with task=sl.Embedding() or task=sl.ImageEmbedding()."


def task_around(embedder: tasks_pb2.Task, columns: Sequence[str]) -> tasks_pb2.Task:
    kind = kind_of(embedder)
    roles = ["image"] if reads_images(embedder) else ["text", "text_pair"]
    named = dict(zip(roles, columns, strict=False))
    return tasks_pb2.Task(
        probe_classification={kind: getattr(embedder, kind), **named, "more_texts": columns[2:]}
    )


def reads_images(embedder: tasks_pb2.Task) -> bool:
    return hasattr(getattr(embedder, kind_of(embedder)), "image")


class ProbeClassification(TrainableTask[tasks_pb2.ProbeClassification]):
    trains = False
    judges_labels = True
    reads_any_type = True
    scorer = ClassMetrics()
    labels: Labels

    @classmethod
    def recognises(cls, config: Mapping[str, Any], file_names: list[str]) -> bool:
        return PROBE_FILE in file_names

    def settle_pretrained(self) -> None:
        if PROBE_FILE not in self.folder.names:
            raise PlanError(f"The model has no {PROBE_FILE}. A student is made by scoring with an agreement.")
        if not self.spec.WhichOneof("embedder") or not self.labels:
            raise PlanError(
                f"The model has a {PROBE_FILE}, but its {TASK_FILE} is missing or does not fit its "
                f"config.json, so its classes are unknown. Download it again. {_FOR_VECTORS}"
            )
        roles = self.input_columns().keys()
        if ("image" in roles) != self._reads_images or (self._reads_images and len(roles) > 1):
            raise PlanError(f"This student reads {'one image' if self._reads_images else 'only text'}.")
        self.embedder.settle_pretrained()

    def input_columns(self) -> dict[str, str]:
        return probe_roles(self.spec)

    def settle(self, schema: pa.Schema) -> list[str]:
        if not is_class_type(kind := schema.field("label").type):
            raise DataError(f"The label column holds {kind}. It needs a string, an integer or a boolean.")
        return []

    @cached_property
    def embedder(self) -> Any:
        message = self._embedder_message
        kind = kind_of(message)
        return task_class(kind)(getattr(message, kind), self.folder, None)

    @cached_property
    def head(self) -> SingleLabel:
        return SingleLabel(self.labels)

    @property
    def length_option(self) -> str | None:  # type: ignore[override]
        return self.embedder.length_option

    def with_max_length(self, tokens: int) -> Self:
        return self._with(self.embedder.with_max_length(tokens)) if tokens else self

    def with_loading(self, loading: Loading) -> Self:
        return self._with(self.embedder.with_loading(loading))

    def load_model(self, *, for_training: bool) -> torch.nn.Module:
        return self.embedder.load_model(for_training=for_training)

    def name_labels(self, model: Any) -> None:
        """Its labels are not the model's outputs."""

    def save_model(self, model: torch.nn.Module, target: Path) -> None:
        self.embedder.save_model(model, target)

    def save_processor(self, target: Path) -> None:
        self.embedder.save_processor(target)
        (target / PROBE_FILE).write_bytes(self.folder.read(PROBE_FILE))

    def predictor(self, options: InferenceOptions) -> Predictor:
        def run(engine: Engine, rows: pa.Table) -> Answers[pa.Array]:
            inputs = student_input(rows.columns, images=self._reads_images)
            logits, embedded = self._logits(engine, inputs.drop_null(), options.batch_size)
            readable, answered = np.flatnonzero(inputs.is_valid()), np.array(embedded.values.is_valid(), bool)
            cut, errors = np.zeros(len(rows), bool), np.full(len(rows), self._unreadable, object)
            cut[readable], errors[readable] = embedded.truncated or False, embedded.errors or None
            places = np.full(len(rows), -1)
            places[readable[answered]] = np.arange(len(logits))
            values = self.head.decode(logits, options).take(pa.array(places, mask=places < 0))
            return Answers(values, cut.tolist(), errors.tolist())

        roles = tuple(self.input_columns())
        return Predictor(roles, self.head.output_type(options), run, self.head.options, required=len(roles))

    def judge(self, label: pa.Field, batch_size: int) -> Predictor:
        return head_judge(self, self.head, label, batch_size)

    def encode(self, rows: pa.Table) -> Encoded:
        inputs = student_input([rows[role] for role in self.input_columns()], images=self._reads_images)
        usable = pa.array(map(_is_image, inputs.to_pylist())) if self._reads_images else inputs.is_valid()
        reader = LabelReader(self.labels, rows.schema.field("label"))
        labels = self.head.encode(rows["label"].filter(usable), reader)
        examples = pa.table({"input": inputs.filter(usable), "labels": labels})
        return reader.encoded(examples, {"skipped_rows": len(rows) - len(examples)})

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        return {"inputs": examples["input"].to_pylist(), **self.head.collate(examples)}

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        logits = self._logits(engine, pa.array(batch["inputs"]), 0)[0]
        return self.head.tally(logits, batch["labels"].cpu(), batch.get(UNKNOWN_LABELS, ()))

    @property
    def _embedder_message(self) -> tasks_pb2.Task:
        return embedder_of(tasks_pb2.Task(probe_classification=self.spec)) or tasks_pb2.Task()

    @property
    def _reads_images(self) -> bool:
        return reads_images(self._embedder_message)

    @property
    def _unreadable(self) -> str:
        return f"The row has no {'image' if self._reads_images else 'text'} that the student can read."

    def _with(self, embedder: Any) -> Self:
        other = copy.copy(self)
        other.embedder, other.folder = embedder, embedder.folder
        return other

    @cached_property
    def _probe(self) -> Probe:
        return Probe.from_bytes(self.folder.read(PROBE_FILE))

    def _logits(self, engine: Engine, inputs: pa.Array, batch_size: int) -> tuple[torch.Tensor, Answers]:
        """Of the inputs that have a vector, and what the embedding model said of all."""
        predictor = self.embedder.predictor(InferenceOptions(batch_size=batch_size or None))
        embedded = Answers(pa.array([], predictor.output_type))
        if len(inputs):
            rows = pa.table([inputs], predictor.roles)
            embedded = predictor.answers(LocalBackend(self.embedder, engine), rows)
        vectors = embedded.values.drop_null()
        if not len(vectors):
            return torch.zeros(0, len(self.labels)), embedded
        try:
            logits = self._probe.logits(vectors.flatten().to_numpy().reshape(len(vectors), -1))
        except (SafetensorError, KeyError, TypeError, ValueError):
            logits = np.zeros(0)
        if logits.shape != (len(vectors), len(self.labels)):
            raise PlanError(f"The model's {PROBE_FILE} is damaged, or is that of another model.")
        return torch.tensor(logits), embedded


def _is_image(file: bytes | None) -> bool:
    try:
        open_image(file)
    except UnusableImage:
        return False
    return True


TASK = ProbeClassification
