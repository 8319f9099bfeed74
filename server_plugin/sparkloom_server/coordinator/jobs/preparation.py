"""A job's first stage: its tasks encode the snapshot, and the first also makes round 0."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from sparkloom_protos.errors import DataError, NotFoundError
from sparkloom_protos.rules import shuffles
from sparkloom_server.config import GB, Config
from sparkloom_server.coordinator.catalog.outline import Outline
from sparkloom_server.coordinator.jobs import planning
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.jobs.memory_planning import demand_of, settle
from sparkloom_server.coordinator.memory.room import Room
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.coordinator.spark.stages import Stages
from sparkloom_server.coordinator.tenancy.records import JobRecord, Prepared, Snapshot
from sparkloom_server.store.tables import StoredTable, put_table, share
from sparkloom_server.tasks.registry import kind_of, task_class
from sparkloom_server.training.data.encoding import EncodedRange, RowsToEncode, block_starts
from sparkloom_server.training.data.encoding_ahead import FEW_BLOCKS, FIRST_BLOCKS, Unencoded, extrapolated
from sparkloom_server.training.data.preview import count_warnings
from sparkloom_server.training.precision import Widening
from sparkloom_server.training.preparation import PreparedShare, prepare_share

_AHEAD_NOTE = (
    "The table is large, so it is encoded while training runs. Its examples are counted by estimate."
)
_SO_FAR, _LATER = "In the first rows: ", "In the later rows that were used: "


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

    def extrapolate(self, rest: Unencoded) -> None:
        self.examples, self.unencoded = extrapolated(self.examples, rest)
        if rest.held_out:
            held_out_rows = rest.snapshot.rows - int(self.unencoded.training_rows().sum())
            self.validation = replace(self.validation, rows=held_out_rows)


def prepare(config: Config, cluster: Cluster, job: Job, stages: Stages) -> None:
    record = job.record
    if (snapshot := record.snapshot) is None:
        raise NotFoundError("The job's data is no longer kept. Submit it again.")
    outline = Outline.in_store(job.namespace.store, record.model_spec.files)
    usual_demand = demand_of(record.model_spec, outline)
    widening = Widening(usual_demand.shape.weights, int(config.worker_memory_gb * GB))
    encoding = _encode(cluster, job, stages, snapshot, widening)
    examples, validation, encoded = encoding.examples, encoding.validation, encoding.ranges

    found = sum((Counter(each.counts) for each in encoded), Counter[str]())
    demand = demand_of(record.model_spec, outline, max(each.longest for each in encoded))
    data_notes, data_warnings = _count_notes(found), count_warnings(found)
    if unencoded := encoding.unencoded:
        # A later example may be longer.
        demand = replace(demand, tokens=max(demand.tokens, usual_demand.tokens))
        data_notes = [_AHEAD_NOTE, *(_SO_FAR + each for each in data_notes)]
        data_warnings = [_SO_FAR + each for each in data_warnings]
    counts = Counter(record.counts)
    counts.update(found, examples=examples.rows, validation_examples=validation.rows)

    first, options = encoding.first, record.options
    slices, gang = first.slices, planning.gang_is_possible(options, cluster, record.workers)
    profile = record.profile and replace(record.profile, weights=first.weights)
    resolved = planning.resolve(options, record.workers, examples.rows, gang, slices[-1].stop, profile)
    resolved.settings.ClearField("precision")
    if first.precision:
        resolved.settings.precision = first.precision
    warnings = resolved.warnings if examples.rows != snapshot.training.rows else record.warnings
    settings, memory_notes, memory_warnings = settle(
        replace(demand, trained_values=slices[-1].stop),
        resolved.settings,
        profile,
        Room(config, cluster, first.capacity),
    )
    job.update(
        prepared=Prepared(
            examples, validation if validation.rows else None, slices, resolved.interleaved, unencoded
        ),
        profile=profile,
        settings=settings,
        checkpoints=[first.round_zero],
        preview=next((each.preview for each in encoded if each.preview), []),
        counts=dict(counts),
        notes=[*job.record.notes, *data_notes, *resolved.notes, *memory_notes],
        warnings=[*warnings, *data_warnings, *memory_warnings],
    )


def report_late_counts(job: Job) -> None:
    """Adds what was found in the blocks that were encoded while the job trained."""
    record = job.record
    if not (record.prepared and (unencoded := record.prepared.unencoded)):
        return
    # Publishing may be tried again.
    if not any(note.startswith(_LATER) for note in record.notes):
        later = unencoded.later_counts(job.namespace.store)
        job.update(
            counts={
                **record.counts,
                **{name: record.counts.get(name, 0) + more for name, more in later.items()},
            },
            notes=[*record.notes, _LATER + (" ".join(_count_notes(later)) or "No row was cut or skipped.")],
            warnings=[*record.warnings, *(_LATER + each for each in count_warnings(later))],
        )


def _encode(cluster: Cluster, job: Job, stages: Stages, snapshot: Snapshot, widening: Widening) -> _Encoding:
    """A large snapshot's first blocks, unless they give nothing to estimate from. Otherwise all."""
    record, store, folder = job.record, job.namespace.store, f"{job.folder}/examples"
    held_out = record.options.validation_fraction
    validates = bool(snapshot.validation or held_out)

    def run(*, ahead: bool) -> _Encoding:
        ranges = _share_rows(snapshot, held_out, record.workers, cluster.slots, ahead=ahead)
        shares = _run_stage(cluster, job, stages, ranges, widening)
        # Table by table, so that the order does not depend on the number of tasks.
        encoded = [each for table in zip(*(task.encoded for task in shares), strict=True) for each in table]
        examples = put_table(store, folder, [block for each in encoded for block in each.training])
        validation = put_table(store, folder, [block for each in encoded for block in each.validation])
        return _Encoding(shares[0], encoded, examples, validation)

    if _may_encode_ahead(record, snapshot) and not (start := run(ahead=True)).lack(validates=validates):
        start.extrapolate(Unencoded(snapshot.training, held_out, folder))
        return start
    whole = run(ahead=False)
    if lack := whole.lack(validates=validates):
        raise DataError(lack)
    return whole


def _may_encode_ahead(record: JobRecord, snapshot: Snapshot) -> bool:
    """The first blocks must be a fair sample, and encoding must need neither the model nor users' code."""
    annotates = getattr(task_class(kind_of(record.model_spec.task)), "annotates", False)
    is_large = len(block_starts(snapshot.training)) > FEW_BLOCKS
    return is_large and shuffles(record.options) and not annotates and not record.model_spec.has_user_code


def _run_stage(
    cluster: Cluster, job: Job, stages: Stages, ranges: list[list[RowsToEncode]], widening: Widening
) -> list[PreparedShare]:
    record, slots = job.record, cluster.slots
    # With more slots than workers, training may land on other processes than these.
    builders = max(1, slots) if slots <= record.workers else 1
    # The first release's jobs have no profile. Naming no precision, they train as they would have there.
    options = planning.with_precision(record.options) if record.profile else record.options
    calls = [
        partial(prepare_share, job.folder, record.model_spec, options, widening, each, builders)
        for each in ranges
    ]

    def show(stage: Stage) -> None:
        job.activity = stage.activity(
            "loading the model and encoding the data" if stage.started else "waiting for a worker"
        )

    return stages.run(
        calls, PreparedShare, watch=show, packages=task_class(kind_of(record.model_spec.task)).packages
    )


def _share_rows(
    snapshot: Snapshot, held_out: float, workers: int, slots: int, *, ahead: bool
) -> list[list[RowsToEncode]]:
    """For each task, its range of each table."""
    starts = block_starts(snapshot.training)
    wholes = [RowsToEncode(snapshot.training, starts[:FIRST_BLOCKS] if ahead else starts, held_out, ahead)]
    if snapshot.validation:
        wholes.append(RowsToEncode(snapshot.validation, block_starts(snapshot.validation), 1.0))
    blocks = max(len(each.starts) for each in wholes)
    tasks = max(1, min(workers, slots), min(blocks, max(workers, slots)))
    return [
        [replace(each, starts=each.starts[slice(*share(len(each.starts), task, tasks))]) for each in wholes]
        for task in range(tasks)
    ]


def _count_notes(counts: Counter[str]) -> list[str]:
    wording = {
        "truncated_rows": "Truncated {:,} row(s) to the length limit.",
        "skipped_rows": "Skipped {:,} row(s) that gave no example.",
    }
    return [text.format(counts[name]) for name, text in wording.items() if counts[name]]
