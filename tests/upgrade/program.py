"""A program written against the releases. Its input and its output are pickles of plain values."""

import pickle
import sys
import time

import sparkloom as sl

STEPS = 48
CHECKPOINT_STEPS = 6
SCORED_ROWS = 400
_DILOCO = {"sync_every": 3, "outer_lr": 1.0, "outer_momentum": 0.5}
# Between them they have every kind of state that a checkpoint holds.
RUNNING_JOBS = {
    "allreduce-gang": {"strategy": sl.AllReduce(), "exchange": "gang"},
    "diloco-gang-lora": {"strategy": sl.DiLoCo(**_DILOCO), "exchange": "gang", "lora": sl.LoRA(r=4)},
    "diloco-waves-int8": {"strategy": sl.DiLoCo(**_DILOCO, compression="int8"), "exchange": "waves"},
    "fedadam-waves": {"strategy": sl.FedAdam(sync_every=3), "exchange": "waves"},
}
JOBS = {**RUNNING_JOBS, "queued": {"strategy": sl.FedAvg(sync_every=3), "exchange": "gang"}}


def submit(loom, base, rows, hooks):
    """The ids of all JOBS, by name. `hooks` has a collate_fn for some of them."""
    usual = {
        "task": sl.TextClassification(),
        "max_steps": STEPS,
        "batch_size": 4,
        "workers": 2,
        "validation": 0.1,
        "warmup_steps": 5,
        "save_steps": CHECKPOINT_STEPS,
        # The gradient of attention's key bias is only rounding, which a smaller eps would scale up to lr.
        "optimizer": sl.AdamW(lr=3e-3, eps=1e-5),
    }
    return {
        name: loom.train(base, rows, name=name, collate_fn=hooks.get(name), **usual, **options).id
        for name, options in JOBS.items()
    }


def start_scoring(loom, gate, to):
    """Each row's prediction is its id. The second of two workers waits for as long as `gate` exists."""

    def model_fn():
        import torch

        layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(layer.weight)
        return layer

    def output_fn(output):
        while output.max() >= SCORED_ROWS // 2 and gate.exists():
            time.sleep(0.05)
        return output

    task = sl.CustomTask(model_fn=model_fn, features="x", label=None, loss="mse", output_fn=output_fn)
    job = loom.train(None, [{"x": [0.0]}] * 4, task=task, max_steps=1, workers=1, optimizer=sl.SGD(lr=1e-9))
    rows = loom.spark.range(0, SCORED_ROWS, 1, 1).selectExpr("id", "array(double(id)) AS x")
    return loom.score(job.wait(timeout=600, progress=False), rows, to=to, key="id", workers=2).id


def holdings(loom):
    return [job.status for job in loom.jobs()], [model.name for model in loom.models()]


def main_job(loom, base, rows, texts, folder):
    table = loom.spark.createDataFrame(rows)
    job = loom.train(
        base,
        table,
        task=sl.TextClassification(),
        epochs=6,
        batch_size=8,
        workers=2,
        optimizer=sl.AdamW(lr=5e-3),
        strategy=sl.FedAvg(sync_every=4),
    )
    model = job.wait(timeout=300)
    model.download(folder)
    unseen = loom.spark.createDataFrame([(text,) for text in texts], "text string")
    return {
        "accuracy": model.evaluate(table)["accuracy"],
        "labels": {
            "list": [each["label"] for each in model.predict(texts)],
            "frame": [row.prediction.label for row in model.transform(unseen).collect()],
            "column": [row[0].label for row in unseen.select(model(unseen.text)).collect()],
        },
    }


def registering(loom, model_name):
    """Only the server may make a model's UDF now, so the released client is told to upgrade."""
    try:
        return loom.model(model_name).register("topic")
    except sl.SetupError as error:
        return str(error)


def mistakes(loom, base, rows, model_name):
    """The class and message of an error from each way in which one reaches a client."""

    def train(**options):
        return loom.train(base, rows, **{"task": sl.TextClassification(), **options})

    def collate(rows):
        raise ValueError("A bad batch. " * 40 + "That is all.")

    calls = {
        "column": lambda: train(task=sl.TextClassification(text="txet")),
        "option": lambda: train(workers=99, exchange="gang"),
        "query": lambda: loom.model(model_name).evaluate([{"text": "rome", "label": None}]),
        "job": lambda: train(workers=1, collate_fn=collate).wait(timeout=300, progress=False),
    }
    errors = {}
    for name, call in calls.items():
        try:
            call()
        except sl.SparkloomError as error:
            errors[name] = (type(error).__name__, str(error))
    return errors


if __name__ == "__main__":
    url, function, arguments = pickle.load(sys.stdin.buffer)
    with sl.connect(url) as connection:
        pickle.dump(globals()[function](connection, *arguments), sys.stdout.buffer)
