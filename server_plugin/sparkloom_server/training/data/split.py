"""Splitting a snapshot into training and validation rows, and remembering that for the model's successors."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from sparkloom_server.store.arrow_streams import read_table, table_bytes
from sparkloom_server.store.store import Store, StoredFile
from sparkloom_server.store.tables import StoredTable, TableReader
from sparkloom_server.tasks.columns import is_list
from sparkloom_server.training.data.row_keys import CLASSES, INPUTS, WHOLE, ClassCounts
from sparkloom_server.training.data.sides import Groups, choose_held, threshold


@dataclass(frozen=True)
class RowsToSplit:
    keys: StoredTable
    fraction: float
    # The kind of task. To a model that was trained on them for another, the rows' targets are new.
    task: str
    validation_keys: StoredTable | None = None
    base_seen_rows: StoredFile | None = None
    classes: ClassCounts = field(default_factory=list)
    # Whether `classes` are positions in arrays of 0 and 1.
    multi_hot: bool = False


@dataclass(frozen=True)
class Split:
    seen_rows: StoredFile
    # A bit for each row, which is set if it is held out. None without a fraction.
    marks: StoredFile | None
    held_rows: int
    # The rows that the base model was trained on.
    known_rows: int
    # The rows of a validation table that this model or its base is trained on.
    overlap: int


@dataclass(frozen=True)
class _Seen:
    """Sorted keys, each combined with its task."""

    trained: np.ndarray
    # To validation, against their keys.
    moved: np.ndarray

    @classmethod
    def read(cls, store: Store, file: StoredFile | None) -> _Seen:
        if file is None:
            return cls(np.zeros(0, np.uint64), np.zeros(0, np.uint64))
        table = read_table(store.get(file))
        keys, trained = table["key"].to_numpy(), table["trained"].to_numpy()
        return cls(keys[trained], keys[~trained])

    def write(self, store: Store, folder: str) -> StoredFile:
        keys = np.concatenate([self.trained, self.moved])
        table = pa.table({"key": keys, "trained": np.arange(len(keys)) < len(self.trained)})
        return store.put(folder, table_bytes(table), ".arrows")


def split_rows(wanted: RowsToSplit, folder: str, store: Store) -> Split:
    salt = salt_of(wanted.task)
    base, columns = _Seen.read(store, wanted.base_seen_rows), _read_keys(store, wanted.keys)
    # A table with a single input, such as one prompt with many completions, is split by whole rows.
    column = WHOLE if (columns[INPUTS] == columns[INPUTS][0]).all() else INPUTS
    keys = columns[column]
    held, moved, known_rows, marks = np.zeros(len(keys), bool), keys[:0], 0, None
    if wanted.fraction:
        distinct, group_of_row, rows = np.unique(keys, return_inverse=True, return_counts=True)
        classes = np.full(len(distinct), len(wanted.classes))
        if wanted.classes:
            np.minimum.at(classes, group_of_row, _rarest_classes(store, wanted))
        trained, moved_before = (among(distinct ^ salt, each) for each in (base.trained, base.moved))
        chosen = choose_held(Groups(distinct, rows, classes, trained, moved_before), wanted.fraction)
        held, moved = chosen[group_of_row], distinct[chosen & (distinct >= threshold(wanted.fraction))]
        known_rows, marks = int(rows[trained].sum()), store.put(folder, np.packbits(held).tobytes())
    seen = _Seen(
        _union(base.trained, *(each[~held] ^ salt for each in columns.values())),
        _union(base.moved, moved ^ salt),
    )
    overlap = 0
    if wanted.validation_keys:
        overlap = int(among(_read_keys(store, wanted.validation_keys)[column] ^ salt, seen.trained).sum())
    return Split(seen.write(store, folder), marks, int(held.sum()), known_rows, overlap)


def salt_of(task: str) -> np.uint64:
    return np.uint64(xxh3_64_intdigest(task.encode()))


def read_marks(store: Store, marks: StoredFile, rows: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(store.get(marks), np.uint8), count=rows).view(bool)


def _read_keys(store: Store, keys: StoredTable) -> dict[str, np.ndarray]:
    reader = TableReader(store, keys)
    blocks = [
        # Copied, so that the block's classes are not kept too.
        {name: reader.block(number)[name].to_numpy().copy() for name in (INPUTS, WHOLE)}
        for number in range(len(reader.block_rows))
    ]
    return {name: np.concatenate([block[name] for block in blocks]) for name in (INPUTS, WHOLE)}


def _rarest_classes(store: Store, wanted: RowsToSplit) -> np.ndarray:
    """For each row, with the classes numbered from the rarest. A row with none gets the next number."""
    # Only a validation table or a teacher can name a class with a count of 0.
    ordered = [label for label, count in sorted(wanted.classes, key=lambda each: each[::-1]) if count]
    reader, found = TableReader(store, wanted.keys), []
    for number in range(len(reader.block_rows)):
        labels = reader.block(number)[CLASSES].combine_chunks()
        rarest, rows = np.full(len(labels), len(wanted.classes)), np.arange(len(labels))
        if is_list(labels.type):
            labels, rows = labels.flatten(), labels.value_parent_indices().to_numpy()
        if wanted.multi_hot:
            ones = np.flatnonzero(labels.cast(pa.float64()).to_numpy(zero_copy_only=False))
            labels, rows = pa.array(ones % len(wanted.classes)), rows[ones]
        numbers = pc.index_in(labels, pa.array(ordered, labels.type)).fill_null(len(wanted.classes))
        np.minimum.at(rarest, rows, numbers.to_numpy().astype(rarest.dtype))
        found.append(rarest)
    return np.concatenate(found)


def among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys


def _union(*parts: np.ndarray) -> np.ndarray:
    keys = np.concatenate(parts)
    keys.sort()
    return np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))
