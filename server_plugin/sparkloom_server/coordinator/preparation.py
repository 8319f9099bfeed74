"""A job's first stage: one task makes round 0 while the others encode the snapshot."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

import msgspec

from sparkloom_protos.errors import DataError, NotFoundError
from sparkloom_server.coordinator import planning
from sparkloom_server.coordinator.context import Context
from sparkloom_server.coordinator.job import Job
from sparkloom_server.coordinator.records import Prepared
from sparkloom_server.coordinator.stages import Stage, Stages
from sparkloom_server.store import codec
from sparkloom_server.store.tables import put_table, share
from sparkloom_server.training.encoding import EncodedRange, block_starts, encode_blocks
from sparkloom_server.training.run import Checkpoint
from sparkloom_server.training.strategies import strategy_for
from sparkloom_server.training.weights import Slice
from sparkloom_server.training.workbench import make_round_zero


def prepare(context: Context, job: Job, stages: Stages) -> None:
    record, folder = job.record, f"{job.folder}/examples"
    if record.snapshot is None:
        raise NotFoundError("The job's data is no longer kept. Submit it again.")
    calls: list[Any] = [partial(make_round_zero, job.folder, record.blueprint, record.options)]
    tables = (
        (record.snapshot.training, record.options.validation_fraction),
        (record.snapshot.validation, 1.0),
    )
    for table, held_out in tables:
        if table is not None:
            starts = block_starts(table)
            parts = min(len(starts), max(record.workers, context.cluster.slots))
            ranges = (starts[slice(*share(len(starts), part, parts))] for part in range(parts))
            calls += [
                partial(encode_blocks, record.blueprint, table, each, held_out, folder) for each in ranges
            ]

    def show(stage: Stage) -> None:
        job.activity = (
            "loading the model and encoding the data" if stage.started else "waiting for a free slot"
        )

    first, *rest = stages.run(calls, msgspec.Raw, watch=show)
    round_zero, slices = codec.decode(first, tuple[Checkpoint, list[Slice]])
    encoded: list[EncodedRange] = [codec.decode(result, EncodedRange) for result in rest]
    examples = put_table(context.store, folder, [block for each in encoded for block in each.training])
    validation = put_table(context.store, folder, [block for each in encoded for block in each.validation])
    if not examples.rows:
        raise DataError(
            "No row of the training data gave an example. Check that its columns are not blank or corrupt."
        )
    if not validation.rows and (record.snapshot.validation or record.options.validation_fraction):
        raise DataError("No row of the validation data gave an example. Check it, or hold out more.")

    found = sum((Counter(each.counts) for each in encoded), Counter[str]())
    counts = Counter(record.counts)
    counts.update(found, examples=examples.rows, validation_examples=validation.rows)
    gang = planning.gang_is_possible(record.options, context.cluster, record.workers)
    resolved = planning.resolve(record.options, record.workers, examples.rows, gang)
    interleaved = strategy_for(resolved.settings.strategy).averages_gradients
    job.update(
        prepared=Prepared(examples, validation if validation.rows else None, slices, interleaved),
        settings=resolved.settings,
        checkpoints=[round_zero],
        counts=dict(counts),
        notes=[*job.record.notes, *_count_notes(found), *resolved.notes],
        warnings=resolved.warnings if examples.rows != record.snapshot.training.rows else record.warnings,
    )


def _count_notes(counts: Counter[str]) -> list[str]:
    wording = {
        "truncated_rows": "Truncated {:,} row(s) to the length limit.",
        "skipped_rows": "Skipped {:,} row(s) that gave no example.",
    }
    return [text.format(counts[name]) for name, text in wording.items() if counts[name]]
