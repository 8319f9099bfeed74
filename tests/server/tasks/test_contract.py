"""What every task that trains does, through a real server."""

from dataclasses import dataclass
from operator import itemgetter

import pytest
import transformers

import sparkloom as sl
from sparkloom.data.tables import as_arrow
from sparkloom.tasks import TASKS
from sparkloom_protos.v1 import tasks_pb2
from tests.comparing import near
from tests.server.tasks.cases import CASES, Case, small_network
from tests.server.tasks.jobs import train, values_of, weights_in

ROWS = 64


@dataclass
class Trained:
    name: str
    case: Case
    job: sl.Job
    model: sl.Model
    held_out: list[dict]
    columns: list[str]
    inputs: list
    predictions: list


@pytest.fixture(scope="module", params=CASES)
def trained(request, loom):
    case = CASES[request.param]
    rows, held_out = case.rows(ROWS, 0), case.rows(12, 1)
    columns = list(rows[0])[: case.inputs]
    job, model = train(
        loom,
        case.model(),
        [*rows, {**rows[0], columns[0]: None}],
        task=case.task,
        name=f"contract-{request.param}",
        validation=held_out,
        epochs=4,
        batch_size=8,
        workers=2,
        exchange="gang",
        optimizer=sl.AdamW(lr=case.lr),
        strategy=sl.FedAvg(sync_every="epoch"),
    )
    inputs = list(map(itemgetter(*columns), held_out))
    return Trained(
        request.param, case, job, model, held_out, columns, inputs, model.predict(inputs, **case.options)
    )


def _without_reference(metrics):
    """A stored model has no reference, on which DPO's loss and rewards depend."""
    relative = {"loss", "reward_accuracy", "reward_margin"} if "reward_margin" in metrics else set()
    return {name: value for name, value in metrics.items() if name not in relative}


def test_every_task_that_trains_has_a_case():
    on_the_wire = {field.name.replace("_", "-") for field in tasks_pb2.Task.DESCRIPTOR.fields}
    assert set(TASKS) == on_the_wire
    assert {case.kind for case in CASES.values()} == {name for name, task in TASKS.items() if task._trains}


def test_training_lowers_the_loss_and_counts_null_rows(trained):
    history = trained.job.history()
    assert history[-1]["loss"] < history[0]["loss"]
    assert history[-1]["metrics"]["loss"] < history[0]["metrics"]["loss"]
    counts = trained.job.info()["counts"]
    assert (counts["examples"], counts["skipped_rows"]) == (ROWS, 1)
    assert (trained.model.task, trained.model.input_columns) == (trained.case.kind, trained.columns)


def test_evaluation_in_any_partitions_equals_the_jobs_validation(loom, trained):
    with_null = [*trained.held_out, {**trained.held_out[0], trained.columns[0]: None}]
    metrics = trained.model.evaluate(loom.spark.createDataFrame(as_arrow(with_null)).repartition(3))
    assert set(metrics) == trained.case.metrics | (set() if trained.case.relative_loss else {"loss"})
    assert metrics == near(_without_reference(trained.model.metrics))
    assert (metrics.counts["rows"], metrics.counts["skipped_rows"]) == (13, 1)


@pytest.mark.filterwarnings("ignore::sparkloom.EvaluationWarning")
def test_a_comparison_and_its_slices_equal_evaluation(loom, trained):
    rows = [row | {"half": number % 2} for number, row in enumerate(trained.case.rows(24, 2))]
    evaluation = trained.model.evaluate(rows, by="half")
    comparison = loom.compare([trained.model, trained.model], rows, by="half")
    for half, figures in {None: comparison.figures, **comparison.slices}.items():
        values = {each["metric"]: each["value"] for each in figures[1::2]}
        assert values == near(evaluation.slices.get(half, evaluation))
        assert {each["verdict"] for each in figures[1::2]} == {"unclear"}
    assert list(comparison.slices) == [0, 1]


def test_transform_a_column_and_sql_equal_predict(loom, trained):
    model, options = trained.model, trained.case.options
    rows = [
        {"row": number, **{column: row.get(column) for column in trained.columns}}
        for number, row in enumerate([*trained.held_out, {}])
    ]
    frame = loom.spark.createDataFrame(as_arrow(rows)).repartition(3)
    model.register("contract", **options)
    scored = model.transform(frame, **options).withColumn("column", model(*trained.columns, **options))
    arguments = ", ".join(trained.columns)
    scored = loom.spark.sql(f"SELECT *, contract({arguments}) AS sql FROM {{rows}}", rows=scored)
    table = scored.toArrow().sort_by("row")
    for way in ("prediction", "column", "sql"):
        assert table[way].to_pylist() == near([*trained.predictions, None]), way
    assert None not in trained.predictions


def test_null_blank_and_no_input(trained):
    model, options = trained.model, trained.case.options
    empty = itemgetter(*trained.columns)(dict.fromkeys(trained.columns, trained.case.blank))
    missing, first, blank = model.predict([None, trained.inputs[0], empty], **options)
    assert (missing, first) == (None, near(trained.predictions[0]))
    reads_text = trained.case.blank in ("", [])
    assert (blank is not None) == reads_text
    assert model.predict([], **options) == []


def test_no_rows_give_no_predictions_and_no_job(loom, trained):
    nothing = as_arrow(trained.held_out)[:0]
    assert values_of(trained.model.transform(nothing), "prediction") == []
    with pytest.raises(sl.DataError, match="has no rows"):
        loom.train(trained.model, nothing)


def test_a_download_opens_without_sparkloom_and_goes_back_up(loom, trained, tmp_path):
    case, folder = trained.case, trained.model.download(tmp_path / "model", progress=False)
    if case.auto_class:
        _, report = getattr(transformers, case.auto_class).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
    else:
        small_network().load_state_dict(weights_in(folder))
    task = None if case.recognised else case.task
    again = loom.upload(folder, name=f"again-{trained.name}", task=task, progress=False)
    assert again.task == case.kind
    assert again.predict(trained.inputs, **case.options) == near(trained.predictions)


def test_a_stored_model_trains_further_in_waves(loom, trained):
    """With LoRA, where there is a transformers model to adapt."""
    case = trained.case
    job, further = train(
        loom,
        trained.model,
        case.rows(ROWS, 0),
        name=trained.model.name,
        validation=trained.held_out,
        max_steps=4,
        batch_size=8,
        workers=2,
        exchange="waves",
        lora=sl.LoRA(r=2) if case.auto_class else None,
        optimizer=sl.AdamW(lr=case.lr),
        strategy=sl.FedAvg(sync_every="epoch"),
    )
    assert (further.version, further.labels) == (trained.model.version + 1, trained.model.labels)
    first, earlier = job.history()[0], trained.job.history()[0]
    if case.relative_loss:
        assert first["metrics"]["margin"] > earlier["metrics"]["margin"]
    else:
        assert first["loss"] < earlier["loss"]
    assert further.metrics["loss"] != trained.model.metrics["loss"]
    assert further.evaluate(trained.held_out) == near(_without_reference(further.metrics), 1e-3)
