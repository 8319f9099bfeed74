"""From a table's labels to a model's ids, by name.

Evaluation may meet labels that the model lacks. They get the ids after the model's own, so no prediction
can equal them, and the examples carry the list of them to the task's `tally`.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkloom_protos.errors import DataError
from sparkloom_server.executor.failures import RowError
from sparkloom_server.models.batching import Batch, ragged_array
from sparkloom_server.store.class_names import class_names_of
from sparkloom_server.tasks.base import Encoded
from sparkloom_server.tasks.columns import is_list
from sparkloom_server.tasks.label_summary import summarise
from sparkloom_server.tasks.labels import Label, Labels, name_of

# A key of batches, and of their examples' metadata. In counts, it is followed by a label as JSON.
UNKNOWN_LABELS = "unknown_labels"


class LabelReader:
    """For one table. `field` is its label column's, and `label_names` is the task's option."""

    def __init__(self, labels: Labels, field: pa.Field, label_names: Sequence[str] = ()) -> None:
        self._labels = labels
        own = class_names_of(field)
        self._names = own if labels.goes_by_name(own) else list(label_names)
        # From each, as JSON, to how often it occurs.
        self._unknown = Counter[str]()
        self._extra_ids: dict[str, int] = {}

    def ids(self, column: pa.Array | pa.ChunkedArray) -> pa.Array:
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        distinct, counts = pc.value_counts(column).flatten()
        ids = [self._id_of(*each) for each in zip(distinct.to_pylist(), counts.to_pylist(), strict=True)]
        return pa.array(ids, pa.int32()).take(pc.index_in(column, distinct))

    def id_lists(self, column: pa.ChunkedArray) -> pa.Array:
        """Each row is a list of labels, or else multi-hot: a 0 or a 1 for each class."""
        lists = column.combine_chunks()
        values, lengths = lists.flatten(), lists.value_lengths().to_numpy()
        if values.null_count:
            raise RowError("A list of labels holds a null. Remove it; an empty list means no label.")
        if not self.is_multi_hot(column):
            return ragged_array(self.ids(values), lengths)
        marks = values.cast(pa.float32()).to_numpy().reshape(len(lists), -1) != 0
        positions = pa.array(marks.nonzero()[1], pa.int32())
        numbered = self._names or set(self._labels.values) == set(range(len(self._labels)))
        return ragged_array(self.ids(positions) if numbered else positions, marks.sum(axis=1))

    def as_predicted(self, column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """A data set's class column in the values that the model predicts."""
        values: list[Label] = list(self._labels.values)
        if not self._names or not pa.types.is_integer(column.type):
            return column
        ids = self.ids(column)
        if self._labels.are_text:
            values += [str(json.loads(text)) for text in self._unknown]
        else:
            values = [int(value) for value in values]
            values += [int(max(values)) + number for number, _ in enumerate(self._unknown, 1)]
        return pa.array(values).take(ids)

    def values_in(self, kind: pa.DataType) -> pa.Array | None:
        """The reverse of `ids`, for a column of numbers or booleans. None if it cannot hold every class."""
        numbers = (
            range(len(self._names)) if self._names else [*self._labels.numbers, *range(len(self._labels))]
        )
        by_id: dict[int, Label] = {}
        for number in (False, True) if pa.types.is_boolean(kind) else numbers:
            with suppress(pa.ArrowInvalid):
                value = pa.scalar(number).cast(kind).as_py()
                by_id.setdefault(self._id_of(value, 0), value)
        values = pa.array([by_id.get(number) for number in range(len(self._labels))], kind)
        return None if values.null_count else values

    def unknown_in(self, ids: pa.Array) -> pa.Array:
        """For each id that it has given, or each list of them, the labels that the model lacks, as JSON."""
        lists = ids if is_list(ids.type) else ragged_array(ids, np.ones(len(ids)))
        extra = lists.flatten().to_numpy() - len(self._labels)
        counts = np.bincount(lists.value_parent_indices().to_numpy()[extra >= 0], minlength=len(ids))
        return ragged_array(pa.array(list(self._extra_ids), pa.string()).take(extra[extra >= 0]), counts)

    def encoded(self, examples: pa.Table, counts: Mapping[str, int]) -> Encoded:
        if not self._unknown:
            return Encoded(examples, counts)
        marked = examples.replace_schema_metadata({UNKNOWN_LABELS: f"[{','.join(self._unknown)}]"})
        return Encoded(marked, {**counts, **{UNKNOWN_LABELS + text: n for text, n in self._unknown.items()}})

    def _id_of(self, value: Label, count: int) -> int:
        label = name_of(value, self._names)
        known = self._labels.id_at(int(value), str(label)) if label != value else None
        if known is not None or (known := self._labels.id_of(label)) is not None:
            return known
        text = json.dumps(label)
        self._unknown[text] += count
        return self._extra_ids.setdefault(text, len(self._labels) + len(self._extra_ids))

    def is_multi_hot(self, column: pa.ChunkedArray) -> bool:
        found, kind, width = summarise(column), column.type.value_type, len(self._labels)
        floats = pa.types.is_floating(kind)
        # With fewer than three classes, a list of ids may look just the same.
        expected = self._labels.multi_hot and width < 3 and bool(found.lengths)
        if len(found.ones) == width and (width >= 3 or expected or pa.types.is_boolean(kind) or floats):
            return True
        if found.repeats or expected or floats:
            raise DataError(
                f"The labels look multi-hot, so every row needs a 0 or a 1 for each of the model's {width} "
                "classes. Pass such arrays as booleans, or pass arrays of the labels' names."
            )
        return False


def unknown_labels(examples: pa.Table) -> Batch:
    """What to add to a batch of these examples."""
    found = (examples.schema.metadata or {}).get(UNKNOWN_LABELS.encode())
    return {UNKNOWN_LABELS: tuple(json.loads(found))} if found else {}
