"""The files that an unfinished job of format 1 lacks, made so that it goes on as it would have."""

from __future__ import annotations

import hashlib
import posixpath
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkloom_server.coordinator.ingest.snapshots import split_roles
from sparkloom_server.store import codec
from sparkloom_server.store.store import Store, StoredFile
from sparkloom_server.store.tables import StoredTable, TableReader, put_block, put_table
from sparkloom_server.tasks.base import TrainableTask, trainable
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.data.encoding import block_starts
from sparkloom_server.training.data.encoding_ahead import training_rows
from sparkloom_server.training.data.row_keys import CLASSES, INPUTS, WHOLE, input_keys
from sparkloom_server.training.data.sides import threshold

_NO_REFERENCE = (
    "The job began under an earlier release, so its validation compares the model with a reference that "
    "prefers neither answer."
)


class _ByContent(Store):
    """Names each file by its content, so that a migration which is repeated makes the same ones."""

    def put(self, folder: str, content: Any, suffix: str = "") -> StoredFile:
        digest = hashlib.sha256(content).hexdigest()
        self.write(path := f"{folder}/{digest[:32]}{suffix}", content, durable=True)
        return StoredFile(path, len(content), digest)


def with_current_data(store: Store, job: dict[str, Any]) -> dict[str, Any]:
    store, snapshot, prepared = _ByContent(store.uri), job.get("snapshot"), job.get("prepared")
    if not snapshot or job.get("scoring") or job["status"] == "succeeded":
        return job
    table = msgspec.convert(snapshot["training"], StoredTable)
    if not prepared:
        if not snapshot.get("keys"):
            snapshot["keys"] = _keys(store, job, table)
    elif rest := prepared.get("unencoded"):
        marks = msgspec.convert(rest.get("marks"), StoredFile | None)
        if rest["held_out"] and not marks:
            held = np.concatenate([held for _, held in _by_position(store, job, table)])
            marks = store.put(rest["folder"], np.packbits(held).tobytes())
        # Its steps were counted from these estimates. At least 1, so that every block has its turn.
        sizes = np.round(training_rows(store, table, marks) * rest.get("examples_per_row", 1)).clip(1)
        rest |= {"marks": marks, "sizes": store.put(rest["folder"], sizes.astype(np.int64).tobytes())}
    elif "preference" in job["model_spec"]["task"] and prepared["validation"]:
        _add_reference(store, job)
    return job


def _task(store: Store, job: dict[str, Any]) -> TrainableTask[Any]:
    return trainable(codec.decode(codec.encode(job["model_spec"]), ModelSpec).plan(store))


def _by_position(store: Store, job: dict[str, Any], table: StoredTable) -> Iterator[tuple[pa.Table, Any]]:
    """Each block, and the rows that it held out: evenly spaced ones, once it is sorted by class."""
    reader, starts, role = TableReader(store, table), block_starts(table), _task(store, job).class_role()
    for start in starts:
        rows = reader.slice(start, start + starts.step)
        due = np.arange(start, start + len(rows) + 1) * job["options"].get("validation_fraction", 0)
        held = np.diff(np.floor(due + 0.5)) > 0
        if role and not pa.types.is_nested(rows[role].type):
            held = held[np.argsort(pc.sort_indices(rows[role]).to_numpy())]
        yield rows, held


def _keys(store: Store, job: dict[str, Any], table: StoredTable) -> StoredTable:
    """The keys that decide a row's side are drawn to fit it. Without classes, no row is then moved.

    The other column has the inputs' true keys, by which the model remembers its rows.
    """
    task, folder, random = _task(store, job), job["snapshot"]["folder"], np.random.default_rng(0)
    edge, blocks = threshold(job["options"].get("validation_fraction", 0)), []
    for rows, held in _by_position(store, job, table):
        sides = random.integers(edge, 2**64, len(rows), np.uint64)
        sides[held] = random.integers(0, edge, held.sum(), np.uint64)
        keys = {INPUTS: sides, WHOLE: input_keys(rows, split_roles(task, rows.schema))}
        if role := task.class_role():
            keys[CLASSES] = pa.nulls(len(rows), rows[role].type)
        blocks.append(put_block(store, folder, pa.table(keys)))
    return put_table(store, folder, blocks)


def _add_reference(store: Store, job: dict[str, Any]) -> None:
    """With margins of 0, DPO's loss is the one that the job's early stopping has gone by."""
    table = msgspec.convert(job["prepared"]["validation"], StoredTable)
    reader, folder = TableReader(store, table), posixpath.dirname(table.index.path)
    if "reference" not in reader.block(0).column_names:
        blocks = [
            put_block(store, folder, rows.append_column("reference", [np.zeros(len(rows), np.float32)]))
            for rows in map(reader.block, range(len(reader.block_rows)))
        ]
        job["prepared"]["validation"] = put_table(store, folder, blocks)
        job["notes"].append(_NO_REFERENCE)
