"""What the tasks with such a head share."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import DataError
from sparkloom_server.evaluation.tallies import Metrics, Tally
from sparkloom_server.models.batching import Batch, list_array
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.output_scale import scale_output
from sparkloom_server.store.class_names import is_nominal
from sparkloom_server.tasks.base import Predictor, Spec, TrainableTask
from sparkloom_server.tasks.columns import TEACHER, is_list, is_number
from sparkloom_server.tasks.heads.judging import head_judge
from sparkloom_server.tasks.heads.kinds import (
    MULTI_LABEL,
    REGRESSION,
    SINGLE_LABEL,
    MultiLabel,
    OneOutput,
    Regression,
    SingleLabel,
)
from sparkloom_server.tasks.label_reader import UNKNOWN_LABELS, LabelReader
from sparkloom_server.tasks.labels import Labels, is_class_type


class HeadTask(TrainableTask[Spec]):
    """Its message has `problem_type`, `class_weights` and `label_names`, and its batches have `labels`."""

    spec: Any
    learns_from_teacher = True
    judges_labels = True
    # Whether a label may be a number to predict.
    regresses: ClassVar[bool] = False

    def class_role(self) -> str | None:
        return None if self.spec.problem_type == REGRESSION else "label"

    def settle_problem(self, label: pa.Field) -> None:
        """Unless the task names its `problem_type`, the label's type decides."""
        kind = label.type
        if not self.spec.problem_type:
            fractional = pa.types.is_floating(kind) or pa.types.is_decimal(kind)
            measured = self.regresses and fractional and not is_nominal(label)
            self.spec.problem_type = (
                MULTI_LABEL if is_list(kind) else REGRESSION if measured else SINGLE_LABEL
            )
        fits = {
            SINGLE_LABEL: _may_be_class(kind),
            # Floats can only be multi-hot.
            MULTI_LABEL: is_list(kind) and _may_be_class(kind.value_type),
            REGRESSION: is_number(kind),
        }
        if not fits[self.spec.problem_type]:
            raise DataError(
                f"The label column holds {kind}, which does not suit {self.spec.problem_type}. Classes are "
                "strings, integers or booleans, and several classes an array of them."
                + " Regression needs a number."
                * self.regresses
            )

    def config_for_training(self) -> dict[str, Any]:
        if self.spec.problem_type == SINGLE_LABEL and self.labels and len(self.labels) < 2:
            raise DataError(f"Every row has the label {self.labels.values[0]!r}; training needs two or more.")
        return self.head.config()

    @abstractmethod
    def model_logits(self, engine: Engine, batch: Batch) -> torch.Tensor:
        """One row for each example."""

    def head_logits(self, engine: Engine, batch: Batch) -> torch.Tensor:
        return self.head.logits_for_loss(self.model_logits(engine, batch))

    @cached_property
    def head(self) -> SingleLabel | Regression:
        if self.labels is None:
            return Regression()
        single = OneOutput if self.labels.one_output else SingleLabel
        head = MultiLabel if self.spec.problem_type == MULTI_LABEL else single
        return head(self.labels, self.spec.class_weights)

    @property
    def objective(self) -> str:  # type: ignore[override]
        return "distillation" if self.folder.options.HasField("teacher") else self.head.objective

    @property
    def scorer(self) -> Metrics:  # type: ignore[override]
        # Not from `head`, since the coordinator asks before the labels are known.
        return (SingleLabel if self.spec.problem_type in (SINGLE_LABEL, MULTI_LABEL) else Regression).scorer

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        unknown = batch.get(UNKNOWN_LABELS, ())
        return self.head.tally(self.head_logits(engine, batch), batch["labels"], unknown)

    def judge(self, label: pa.Field, batch_size: int) -> Predictor:
        return head_judge(self, self.head, label, batch_size, self.spec.label_names)

    @property
    def stored_type(self) -> torch.dtype:
        # With 16 bits, a predicted price would have three digits.
        return torch.float32 if self.head_start.scale else super().stored_type

    def load_model(self, *, for_training: bool) -> torch.nn.Module:
        model = super().load_model(for_training=for_training)
        if for_training and self.head_start.scale:
            made_anew = set(model.state_dict()) if self.folder.options.from_scratch else set()
            scale_output(model, self.head_start, self.folder.new_parameters | made_anew)
        return model

    def label_reader(self, rows: pa.Table) -> LabelReader:
        labels = self.labels or Labels([], "string")
        return LabelReader(labels, rows.schema.field("label"), self.spec.label_names)

    def label_columns(self, rows: pa.Table, reader: LabelReader) -> dict[str, pa.Array]:
        """Of examples. A teacher's probability for a class that the student lacks is left out."""
        columns = {"labels": self.head.encode(rows["label"], reader)}
        if TEACHER in rows.column_names and self.labels:
            scored = rows[TEACHER].combine_chunks()
            ids = {
                str(key): n for keys in (self.labels.values, self.labels.names) for n, key in enumerate(keys)
            }
            taught = np.zeros((len(rows), len(self.labels) + 1), np.float32)
            order = [ids.get(str(each["label"]), -1) for each in (scored[0].as_py() if len(rows) else ())]
            taught[:, order] = scored.flatten().field("score").to_numpy().reshape(len(rows), len(order))
            columns[TEACHER] = list_array(taught[:, :-1], len(self.labels))
        return columns

    def label_batch(self, examples: pa.Table) -> Batch:
        batch = self.head.collate(examples)
        if TEACHER in examples.column_names:
            batch[TEACHER] = torch.tensor(examples[TEACHER].to_pylist())
        return batch


def _may_be_class(kind: pa.DataType) -> bool:
    return is_class_type(kind) or pa.types.is_floating(kind)
