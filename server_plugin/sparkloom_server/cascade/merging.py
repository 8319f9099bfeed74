"""A worker that writes a cascade's output: the large model's answer where there is one, or the student's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from sparkloom_protos.errors import CorruptFileError
from sparkloom_server.cascade.ledgers import Ledger, Sweep
from sparkloom_server.cascade.verdicts import RISK
from sparkloom_server.executor.channel import Channel
from sparkloom_server.inference.scoring import OUTPUT_COLUMN, ScoreRows, most_chunk_rows
from sparkloom_server.store.pieces import Range
from sparkloom_server.store.tables import TableReader


@dataclass(frozen=True)
class Merge:
    answers: Ledger
    verdicts: Ledger
    # The student's title, and the highest risk that it was certified for. None if it answers no row.
    student: str
    most_risk: float | None
    type: pa.StructType

    def __call__(self, work: ScoreRows, ranges: list[Range], channel: Channel) -> None:
        """In place of a call of `work`."""
        reader, size = TableReader(channel.store, work.table), most_chunk_rows(work.table)
        answers, verdicts = Sweep(self.answers), None if self.most_risk is None else Sweep(self.verdicts)

        def merged(start: int, stop: int) -> Iterator[tuple[int, pa.Table]]:
            for first in range(start, stop, size):
                end = min(stop, first + size)
                predictions = partial(self._predictions, answers, verdicts, first, end)
                yield first, work.with_predictions(predictions, reader.slice(first, end))
                if channel.stop_requested:
                    return

        work.write_pieces(ranges, channel, merged)

    def _predictions(
        self, answers: Sweep, verdicts: Sweep | None, start: int, stop: int, _: object
    ) -> pa.Array:
        chosen, found = np.full(stop - start, -1), [pa.array([], self.type)]

        def prefer(places: np.ndarray, predictions: pa.Array) -> None:
            chosen[places] = sum(map(len, found)) + np.arange(len(places))
            found.append(predictions.cast(self.type))

        for places, table in verdicts.within(start, stop) if verdicts else ():
            trusted = table[RISK].to_numpy() <= self.most_risk
            prefer(places[trusted], self._signed(table[OUTPUT_COLUMN].combine_chunks().filter(trusted)))
        for places, table in answers.within(start, stop):
            prefer(places, table[OUTPUT_COLUMN].combine_chunks())
        if chosen.min() < 0:
            raise CorruptFileError(
                f"Files are missing from {self.answers.folder} in the store. Submit the job again."
            )
        return pa.concat_arrays(found).take(chosen)

    def _signed(self, predictions: pa.Array) -> pa.Array:
        fields = dict(zip(predictions.type.names, predictions.flatten(), strict=True))
        fields["model"] = pa.repeat(self.student, len(predictions))
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))
