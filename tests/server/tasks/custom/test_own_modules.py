"""CustomTask under every strategy, and on every kind of column."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors

import sparkloom as sl
from tests.comparing import near
from tests.server.tasks.jobs import PLAIN_SGD, train, values_of, weights_in
from tests.servers import until

POINTS = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)
TARGETS = POINTS @ np.float32([1, -2, 0.5])
ROWS = {"features": POINTS, "label": TARGETS}


def linear():
    from torch import nn

    model = nn.Linear(3, 1)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    return model


REGRESSION = sl.CustomTask(model_fn=linear, loss="mse", output_schema="float")


def by_plain_torch(steps):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.tensor(POINTS))[:, 0] - torch.tensor(TARGETS)).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("strategy", "exchange"),
    [(sl.AllReduce(), "gang"), (sl.FedAvg(sync_every=1), "gang"), (sl.FedAvg(sync_every=1), "waves")],
    ids=["allreduce", "gang", "waves"],
)
def test_whole_batches_on_two_workers_equal_plain_torch(loom, tmp_path, strategy, exchange):
    options = {"workers": 2, "batch_size": 16, "strategy": strategy, "exchange": exchange, **PLAIN_SGD}
    _, model = train(loom, None, ROWS, task=REGRESSION, **options)
    torch.testing.assert_close(weights_in(model.download(tmp_path)), dict(by_plain_torch(2).state_dict()))


def test_allreduce_sums_sparse_gradients(loom, tmp_path):
    def table():
        import torch

        return torch.nn.Embedding.from_pretrained(torch.zeros(8, 1), freeze=False, sparse=True)

    def plain_sgd(model):
        import torch

        return torch.optim.SGD(model.parameters(), lr=0.1)

    task = sl.CustomTask(model_fn=table, loss="mse")
    rows = {"features": [1, 1, 2, 5], "label": [1.0, 3.0, 2.0, -4.0]}
    options = {"workers": 2, "batch_size": 2, "max_steps": 1, "max_grad_norm": 0, "strategy": sl.AllReduce()}
    job = loom.train(None, rows, task=task, optimizer_fn=plain_sgd, **options)
    weights = weights_in(job.wait(timeout=300, progress=False).download(tmp_path))
    torch.testing.assert_close(weights["weight"][:, 0], torch.tensor([0, 0.2, 0.1, 0, 0, -0.2, 0, 0]))


@pytest.mark.parametrize("strategy", [sl.DiLoCo, sl.FedAdam])
def test_outer_optimizers_lower_the_loss(loom, strategy):
    options = {"workers": 2, "batch_size": 8, "epochs": 5, "strategy": strategy(sync_every=2), **PLAIN_SGD}
    history = train(loom, None, ROWS, task=REGRESSION, **options)[0].history()
    assert history[-1]["loss"] < history[0]["loss"]


def test_a_cancelled_job_resumes_to_the_same_weights(loom, tmp_path):
    gate = tmp_path / "gate"

    def waiting_loss(output, target):
        import time

        while output.any() and not gate.exists():
            time.sleep(0.05)
        return (output[:, 0] - target).square().mean()

    options = {"workers": 1, "batch_size": 32, "max_steps": 3, "save_steps": 1, **PLAIN_SGD}
    task = sl.CustomTask(model_fn=linear, loss=waiting_loss)
    job = loom.train(None, ROWS, task=task, strategy=sl.FedAvg(sync_every=1), exchange="waves", **options)
    try:
        until(lambda: job.info().get("checkpoint_step") == 1, 300)
        job.cancel()
    finally:
        gate.touch()
    until(lambda: job.status == "cancelled")
    folder = job.resume().wait(timeout=300, progress=False).download(tmp_path / "model")
    torch.testing.assert_close(weights_in(folder), dict(by_plain_torch(3).state_dict()))


def test_spark_ml_vectors_train_evaluate_and_predict(loom):
    vectors = [
        Vectors.dense(point) if row % 2 else Vectors.sparse(3, dict(enumerate(point.tolist())))
        for row, point in enumerate(POINTS)
    ]
    rows = [*zip(vectors, TARGETS.tolist(), strict=True), (None, 0.0)]
    frame = loom.spark.createDataFrame(rows, ["features", "label"])
    _, model = train(loom, None, frame, task=REGRESSION, batch_size=32, **{**PLAIN_SGD, "shuffle": True})

    expected = by_plain_torch(2)(torch.tensor(POINTS))[:, 0].detach().numpy()
    assert values_of(model.transform(frame), "prediction") == near([*expected.tolist(), None])
    assert model.evaluate(frame) == near({"loss": float(np.square(expected - TARGETS).mean())})
    assert model.predict(vectors) == near(expected.tolist())
    assert model.evaluate({"features": vectors, "label": TARGETS}) == near(model.evaluate(ROWS))

    columns = loom.spark.createDataFrame(pa.table(list(POINTS.T), ["a", "b", "c"]))
    assembled = VectorAssembler(inputCols=["a", "b", "c"], outputCol="features").transform(columns)
    model.register("regress")
    in_sql = loom.spark.sql("SELECT regress(features) AS y FROM {rows}", rows=assembled)
    assert values_of(in_sql, "y") == near(expected.tolist())


def test_an_autoencoder_on_plain_columns_fills_its_declared_schema(loom):
    def autoencoder():
        from torch import nn

        return nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 3))

    task = sl.CustomTask(
        model_fn=autoencoder,
        loss="mse",
        features=["a", "b", "c"],
        label=None,
        output_schema="copy array<float>, largest int",
        output_fn=lambda output: (output, output.argmax(1)),
    )
    rows = pa.table(list(POINTS.T), ["a", "b", "c"])
    job, model = train(
        loom, None, rows, task=task, epochs=4, strategy=sl.FedAvg(sync_every="epoch"), **PLAIN_SGD
    )
    assert job.history()[-1]["loss"] < job.history()[0]["loss"]
    scored = model.transform(rows)
    assert scored.schema["prediction"].dataType.simpleString() == "struct<copy:array<float>,largest:int>"
    answers = values_of(scored, "prediction")
    assert [each["largest"] for each in answers] == [np.argmax(each["copy"]) for each in answers]
    assert model.predict([tuple(point) for point in POINTS]) == near(answers)
