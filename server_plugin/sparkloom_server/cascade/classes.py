"""The large model's classes, and predictions of the student's that have the same fields as its own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import softmax

from sparkloom_server.cascade.certificate import FAILED
from sparkloom_server.inference.scoring import OUTPUT_COLUMN
from sparkloom_server.tasks.labels import Labels


@dataclass(frozen=True)
class Classes:
    labels: Labels
    # Of a prediction with its details.
    type: pa.StructType

    @property
    def field(self) -> str:
        """The one that holds the class."""
        return "label" if "label" in self.type.names else "text"

    @property
    def values(self) -> pa.Array:
        return self.labels.decode(np.arange(len(self.labels))).cast(self.type.field(self.field).type)

    def numbers(self, entries: pa.Table) -> np.ndarray:
        """Of the large model's answers."""
        answers, errors = (pc.struct_field(entries[OUTPUT_COLUMN], name) for name in (self.field, "error"))
        return (
            pc.if_else(errors.is_null(), pc.index_in(answers, self.values), None).fill_null(FAILED).to_numpy()
        )

    def predictions(self, logits: np.ndarray, truncated: pa.Array) -> pa.Array:
        """They name no model yet."""
        scores, (rows, count) = softmax(logits.astype(np.float64), axis=1), logits.shape
        fields = {
            self.field: self.values.take(logits.argmax(1)),
            "score": pa.array(scores.max(1)),
            "finish_reason": pa.repeat("stop", rows),
            "truncated": truncated,
        }
        if "scores" in self.type.names:
            pairs = [self.values.take(np.tile(np.arange(count), rows)), pa.array(scores.reshape(-1))]
            every = pa.StructArray.from_arrays(pairs, ["label", "score"])
            fields["scores"] = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * count, every)
        arrays = [fields.get(each.name, pa.nulls(rows)).cast(each.type) for each in self.type]
        return pa.StructArray.from_arrays(arrays, fields=list(self.type))
