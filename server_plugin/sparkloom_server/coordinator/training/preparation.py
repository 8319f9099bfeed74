"""A job's first stage: its tasks encode the snapshot, and the first also makes round 0."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from sparkloom_protos.errors import DataError
from sparkloom_protos.rules import shuffles
from sparkloom_server.config import GB
from sparkloom_server.coordinator.catalog.outline import Outline
from sparkloom_server.coordinator.memory.room import Room
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.coordinator.spark.stages import Stages
from sparkloom_server.coordinator.tenancy.job_parts import Prepared
from sparkloom_server.coordinator.training import planning
from sparkloom_server.coordinator.training.memory_planning import demand_of, settle
from sparkloom_server.coordinator.training.progress import Progress
from sparkloom_server.coordinator.training.reports import SO_FAR, count_notes
from sparkloom_server.coordinator.training.splitting import split_notes, split_snapshot
from sparkloom_server.store.tables import StoredTable, put_table, share
from sparkloom_server.tasks.base import trainable
from sparkloom_server.tasks.registry import kind_of, task_class
from sparkloom_server.training.data.encoding import EncodedRange, RowsToEncode, block_starts
from sparkloom_server.training.data.encoding_ahead import FEW_BLOCKS, FIRST_BLOCKS, Unencoded, training_rows
from sparkloom_server.training.data.preview import count_warnings
from sparkloom_server.training.data.split import Split
from sparkloom_server.training.preparation import PreparedShare, Widening, prepare_share

_AHEAD_NOTE = "The table is large, so it is encoded while training runs."


@dataclass
class _Encoding:
    """What the first stage's tasks give."""

    first: PreparedShare
    ranges: list[EncodedRange]
    examples: StoredTable
    validation: StoredTable
    # What is left to encode while the job trains.
    unencoded: Unencoded | None = None

    def lack(self, *, validates: bool) -> str:
        if not self.examples.rows:
            return "No row of the training data gave an example. Check for blank or corrupt columns."
        if validates and not self.validation.rows:
            return "No row of the validation data gave an example. Check it, or hold out more."
        return ""

    def extend(self, rest: Unencoded, rows: int) -> None:
        """Gives the first blocks' tables the sizes that the whole ones will have."""
        first, self.unencoded = self.examples, rest
        self.examples = replace(first, rows=rows, size=first.size * rows // first.rows)
        if rest.marks:
            self.validation = replace(self.validation, rows=rest.snapshot.rows - rows)


def prepare(step: Progress, stages: Stages) -> None:
    part, snapshot, config, cluster = step.part, step.snapshot, step.services.config, step.services.cluster
    outline = Outline.in_store(step.store, part.model_spec.files)
    usual_demand = demand_of(part.model_spec, outline)
    split = split_snapshot(step, stages, snapshot, _examples_folder(step))
    held_notes, held_warnings = split_notes(split, snapshot, part.options.validation_fraction)
    encoding = _encode(step, stages, split, widening_of(step))
    examples, validation, encoded = encoding.examples, encoding.validation, encoding.ranges

    found = sum((Counter(each.counts) for each in encoded), Counter[str]())
    longest, seen = (
        max(each.longest for each in encoded),
        sum(block.rows for each in encoded for block in each.training),
    )
    negatives = -(-found["negatives"] // seen)
    demand = demand_of(part.model_spec, outline, longest, sees="images" in found, negatives=negatives)
    data_notes, data_warnings = count_notes(found), count_warnings(found)
    if unencoded := encoding.unencoded:
        # A later example may be longer.
        demand = replace(demand, tokens=max(demand.tokens, usual_demand.tokens))
        data_notes = [_AHEAD_NOTE, *(SO_FAR + each for each in data_notes)]
        data_warnings = [SO_FAR + each for each in data_warnings]
    counts = Counter(part.counts)
    counts.update(found, examples=examples.rows, validation_examples=validation.rows)

    first, options = encoding.first, part.options
    slices, gang = first.slices, planning.gang_is_possible(options, cluster, part.workers)
    profile = replace(part.profile, weights=first.weights)
    resolved = planning.resolve(options, part.workers, examples.rows, gang, slices[-1].stop, profile)
    resolved.settings.precision = first.precision
    warnings = resolved.warnings if examples.rows != snapshot.training.rows else part.warnings
    settings, memory_notes, memory_warnings = settle(
        replace(demand, trained_values=slices[-1].stop),
        resolved.settings,
        profile,
        Room(config, cluster, first.capacity),
    )
    step.update(
        prepared=Prepared(
            examples,
            validation if validation.rows else None,
            slices,
            resolved.interleaved,
            unencoded,
            seen_rows=split.seen_rows,
        ),
        profile=profile,
        settings=settings,
        checkpoints=[first.round_zero],
        preview=next((each.preview for each in encoded if each.preview), []),
        counts=dict(counts),
        notes=[*held_notes, *data_notes, *resolved.notes, *memory_notes],
        warnings=[*warnings, *held_warnings, *data_warnings, *memory_warnings],
    )


def widening_of(step: Progress) -> Widening:
    spec = step.part.model_spec
    weights = demand_of(spec, Outline.in_store(step.store, spec.files)).shape.weights
    return Widening(weights, int(step.services.config.worker_memory_gb * GB))


def _encode(step: Progress, stages: Stages, split: Split, widening: Widening) -> _Encoding:
    """A large snapshot's first blocks, if the examples of the rest can be counted unseen. Otherwise all."""
    part, snapshot, store, folder = step.part, step.snapshot, step.store, _examples_folder(step)
    validates = bool(snapshot.validation or split.marks)
    every_row = RowsToEncode(snapshot.training, block_starts(snapshot.training), marks=split.marks)

    def run(training: RowsToEncode) -> _Encoding:
        ranges = _share_rows(training, snapshot.validation, part.workers, step.services.cluster.slots)
        shares = _run_stage(step, stages, ranges, widening)
        # Table by table, so that the order does not depend on the number of tasks.
        encoded = [each for table in zip(*(task.encoded for task in shares), strict=True) for each in table]
        examples = put_table(store, folder, [block for each in encoded for block in each.training])
        validation = put_table(store, folder, [block for each in encoded for block in each.validation])
        return _Encoding(shares[0], encoded, examples, validation)

    if _may_encode_ahead(step) and (rows := training_rows(store, snapshot.training, split.marks)).all():
        start = run(replace(every_row, starts=every_row.starts[:FIRST_BLOCKS], receipts=True))
        if start.examples.rows == rows[:FIRST_BLOCKS].sum() and not start.lack(validates=validates):
            rest = Unencoded(snapshot.training, folder, split.marks, store.put(folder, rows.tobytes()))
            start.extend(rest, int(rows.sum()))
            return start
    whole = run(every_row)
    if lack := whole.lack(validates=validates):
        raise DataError(lack)
    return whole


def _examples_folder(step: Progress) -> str:
    return f"{step.folder}/examples"


def _may_encode_ahead(step: Progress) -> bool:
    """The first blocks must be a fair sample, and encoding must need neither the model nor users' code."""
    part, snapshot = step.part, step.snapshot
    is_large = len(block_starts(snapshot.training)) > FEW_BLOCKS
    if not is_large or not shuffles(part.options) or part.model_spec.has_user_code:
        return False
    task = trainable(part.model_spec.plan(step.store))
    schema = snapshot.arrow_schema
    needs_model = task.annotates or task.negatives_to_mine
    return not needs_model and task.gives_one_example_a_row(schema, blanks=snapshot.has_blanks)


def _run_stage(
    step: Progress, stages: Stages, ranges: list[list[RowsToEncode]], widening: Widening
) -> list[PreparedShare]:
    part, slots = step.part, step.services.cluster.slots
    # With more slots than workers, training may land on other processes than these.
    builders = max(1, slots) if slots <= part.workers else 1
    calls = [
        partial(prepare_share, step.folder, part.model_spec, part.options, widening, each, builders)
        for each in ranges
    ]

    def show(stage: Stage) -> None:
        step.job.activity = stage.activity(
            "loading the model and encoding the data" if stage.started else "waiting for a worker"
        )

    packages = task_class(kind_of(part.model_spec.task)).packages
    return stages.run(calls, PreparedShare, watch=show, packages=packages)


def _share_rows(
    training: RowsToEncode, validation: StoredTable | None, workers: int, slots: int
) -> list[list[RowsToEncode]]:
    """For each task, its range of each table."""
    wholes = [training]
    if validation:
        wholes.append(RowsToEncode(validation, block_starts(validation), validates=True))
    blocks = max(len(each.starts) for each in wholes)
    tasks = max(1, min(workers, slots), min(blocks, max(workers, slots)))
    return [
        [replace(each, starts=each.starts[slice(*share(len(each.starts), task, tasks))]) for each in wholes]
        for task in range(tasks)
    ]
