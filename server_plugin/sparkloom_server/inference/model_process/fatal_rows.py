"""Finding the rows that kill a runner, as by crashing a decoder, using up the memory or failing the GPU."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa

from sparkloom_protos.errors import SparkloomError

log = logging.getLogger(__name__)

REASON = (
    "The model's process died or froze on this row each time, as it does when memory runs out or a GPU fails."
)
# If so many rows are fatal before any has passed, the rows are not the cause.
_MOST_WITHOUT_AN_ANSWER = 8


class RunnerDied(SparkloomError):
    def __init__(self) -> None:
        super().__init__(
            "The model's process died or froze each time that it ran the model. The likely cause is too "
            "little memory: use a smaller batch_size, or raise spark.executor.memoryOverhead. A GPU that "
            "fails ends it too, and the model process's log then says so."
        )


class AroundFatalRows:
    """Predicts for one task's batches. `predict` is also told how many runners it may use up."""

    def __init__(self, predict: Callable[[pa.Table, int], pa.Array], on_fatal: Callable[[], None]) -> None:
        self._predict, self._on_fatal = predict, on_fatal
        self._has_answered = False
        self._fatal = 0

    def __call__(self, rows: pa.Table) -> pa.Array:
        # The first death may be no row's doing.
        with suppress(RunnerDied):
            return self._answer(rows, 2)
        # The model reads no row of nulls. So if that is fatal too, the model cannot even be loaded.
        nulls = pa.table([pa.nulls(1, each) for each in rows.schema.types], rows.column_names)
        refused = _with_reason(self._predict(nulls, 2))
        return pa.concat_arrays(self._halves(rows, refused))

    def _answer(self, rows: pa.Table, deaths: int) -> pa.Array:
        answers = self._predict(rows, deaths)
        self._has_answered = True
        return answers

    def _halves(self, rows: pa.Table, refused: pa.Array) -> list[pa.Array]:
        parts = []
        for half in filter(len, (rows[: len(rows) // 2], rows[len(rows) // 2 :])):
            try:
                parts.append(self._answer(half, 2 if len(half) == 1 else 1))
            except RunnerDied:
                parts += self._halves(half, refused) if len(half) > 1 else [self._leave_out(refused)]
        return parts

    def _leave_out(self, refused: pa.Array) -> pa.Array:
        self._fatal += 1
        if self._fatal >= _MOST_WITHOUT_AN_ANSWER and not self._has_answered:
            raise RunnerDied
        log.warning("A row is left out: %s", REASON)
        self._on_fatal()
        return refused


def _with_reason(refused: pa.Array) -> pa.Array:
    """A row without an answer is null, unless the caller asked for details, a report, or both."""
    if refused.null_count or not pa.types.is_struct(refused.type):
        return refused
    fields = [
        pa.array([REASON]) if each.name == "error" else _with_reason(values)
        for each, values in zip(refused.type, refused.flatten(), strict=True)
    ]
    return pa.StructArray.from_arrays(fields, fields=list(refused.type))
