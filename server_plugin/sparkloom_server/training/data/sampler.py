"""Which examples a replica trains on at a step.

The answer depends only on the seed, the replica and the step, so any process can take up any replica at
any point, and reads only the blocks that it needs.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import pyarrow as pa

from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.store.tables import TableReader, share, spans

# Examples are grouped by length within this many steps: enough for little padding, and few enough
# that a batch's members change between epochs.
_WINDOW_STEPS = 50
_WINDOW_BYTES = 64 << 20
_BLOCK_ORDER, _ROW_ORDER, _STEP_ORDER = range(3)


class BatchSampler:
    """A range of each epoch's order, or, if `interleaved`, every n-th example of one process's batches."""

    def __init__(
        self, examples: TableReader, settings: TrainingOptions, replica: int, *, interleaved: bool
    ) -> None:
        self._examples = examples
        self._settings = settings
        self._replica = replica
        self._stride = settings.workers if interleaved else 1
        self._own = slice(replica % self._stride, None, self._stride)
        self._range = (0, examples.rows) if interleaved else share(examples.rows, replica, settings.workers)
        self._step_rows = settings.batch_size * settings.gradient_accumulation_steps * self._stride
        step_bytes = self._step_rows * max(1, examples.size // examples.rows)
        self._window_steps = max(1, min(_WINDOW_STEPS, _WINDOW_BYTES // step_bytes))
        self._window = lru_cache(maxsize=1)(self._load_window)

    def batches(self, epoch: int, step_in_epoch: int) -> list[pa.Table]:
        """One table for each forward pass of the step; none once this replica has run out."""
        table, passes = self._passes(epoch, step_in_epoch)
        return [table.take(rows[self._own]) for rows in passes]

    def others(self, epoch: int, step_in_epoch: int, most: int) -> list[pa.Table]:
        """For each of those tables, up to `most` of the examples that other replicas have in that pass."""
        table, passes = self._passes(epoch, step_in_epoch)
        # Rolled, so that replicas that take only some do not all take the same.
        rest = (np.roll(np.delete(rows, self._own), -self._replica * most) for rows in passes)
        return [table.take(rows[:most]) for rows in rest]

    def _passes(self, epoch: int, step_in_epoch: int) -> tuple[pa.Table, list[np.ndarray]]:
        """The rows of each forward pass in which this replica has any, with those of the other replicas."""
        window, position = divmod(step_in_epoch, self._window_steps)
        table, steps = self._window(epoch, window)
        if position >= len(steps):
            return table, []
        rows, size = steps[position], self._settings.batch_size * self._stride
        return table, [rows[start : start + size] for start in range(0, len(rows) - self._own.start, size)]

    def _load_window(self, epoch: int, window: int) -> tuple[pa.Table, list[np.ndarray]]:
        window_rows = self._window_steps * self._step_rows
        start = self._range[0] + window * window_rows
        stop = min(start + window_rows, self._range[1])
        if start >= stop:
            return pa.table({}), []
        table = self._read(epoch if self._settings.reshuffle else 0, start, stop)
        if not self._settings.shuffle:
            return table, self._cut(np.arange(len(table)), stop - start)
        random = self._random(_STEP_ORDER, epoch, start)
        order = random.permutation(len(table))
        if self._settings.group_by_length and "length" in table.column_names:
            # The short last step stays a random draw; sorted, it would always get the longest examples.
            whole = len(order) - len(order) % self._step_rows
            order[:whole] = order[:whole][
                np.argsort(table["length"].to_numpy()[order[:whole]], kind="stable")
            ]
        steps = self._cut(order, stop - start)
        return table, [steps[index] for index in random.permutation(len(steps))]

    def _cut(self, order: np.ndarray, expected: int) -> list[np.ndarray]:
        if len(order) != expected:
            # The steps were counted before these examples were encoded.
            return np.array_split(order, -(-expected // self._step_rows))
        return [order[start : start + self._step_rows] for start in range(0, len(order), self._step_rows)]

    def _read(self, epoch: int, start: int, stop: int) -> pa.Table:
        """A range of the epoch's order, which shuffles the blocks and the rows within each."""
        sizes = self._examples.block_rows
        if epoch == 0 or not self._settings.shuffle:
            return self._examples.slice(start, stop).combine_chunks()
        blocks = self._random(_BLOCK_ORDER, epoch).permutation(len(sizes))
        pieces = []
        for position, first, last in spans(sizes[blocks], start, stop):
            block = int(blocks[position])
            table = self._examples.block(block)
            rows = self._random(_ROW_ORDER, epoch, block).permutation(len(table))
            pieces.append(table.take(rows[self._examples.within(block, first, last)]))
        return pa.concat_tables(pieces).combine_chunks()

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, *purpose])
