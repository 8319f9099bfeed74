"""A scoring job loses workers and its server, and is cancelled, at known rows."""

import os
import time

import psutil
import pytest
import torch

import sparkloom as sl
from tests.faults.recipe import CONF
from tests.servers import serving, until

HALF = 1000


def gated_identity(loom, limit):
    """It waits at any row whose place in its half of the table is past the number in the file `limit`."""

    def output_fn(output):
        while (output % HALF).max() > int(limit.read_text() or 0):
            (limit.parent / f"{os.getpid()}.waiting").touch()
            time.sleep(0.05)
        return output

    def model_fn():
        layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(layer.weight)
        return layer

    task = sl.CustomTask(model_fn=model_fn, features="x", label=None, loss="mse", output_fn=output_fn)
    limit.write_text(str(HALF))
    job = loom.train(
        None, [{"x": [0.0]}] * 4, task=task, max_steps=1, workers=1, name="same", optimizer=sl.SGD(lr=1e-9)
    )
    return job.wait(timeout=300, progress=False)


def test_each_row_is_written_once_whatever_is_lost(tmp_path):
    limit, to = tmp_path / "limit", tmp_path / "out"
    conf = {**CONF, "spark.sparkloom.checkpointSeconds": "0"}

    def committed(rows):
        until(
            lambda: (
                sum(int(file.name.split("-")[2]) - int(file.name.split("-")[1]) for file in to.glob("part-*"))
                == rows
            )
        )
        return {file: file.stat().st_mtime_ns for file in to.glob("part-*")}

    with serving(tmp_path, conf=conf) as server, sl.connect(server.url) as loom:
        model = gated_identity(loom, limit)
        loom.create_function("same", model)
        limit.write_text("100")
        rows = loom.spark.range(0, 2 * HALF, 1, 1).selectExpr("id", "array(double(id)) AS x")
        job = loom.score(model, rows, to=to, key="id")
        # A worker's first chunk has 64 rows. The next one's size depends on time, so it never gets through.
        early = committed(2 * 64)
        with pytest.raises(sl.PlanError, match="Another job is writing"):
            loom.score(model, rows, to=to / "inside", key="id")
        psutil.Process(int(until(lambda: list(tmp_path.glob("*.waiting")))[0].stem)).kill()
        until(lambda: "Continuing from row 128" in "".join(job.notes))
        limit.write_text("150")
        committed(2 * 128)

        server.kill()
        limit.write_text("200")
        server.start()
        committed(2 * 192)
        job.cancel()
        with pytest.raises(sl.JobCancelledError):
            job.wait(timeout=120, progress=False)
        assert not (to / "_SUCCESS").exists()

        limit.write_text(str(HALF))
        aside = min(early).rename(tmp_path / "aside")
        with pytest.raises(sl.DataError, match="were changed while this job ran"):
            job.resume().wait(timeout=120, progress=False)
        aside.rename(min(early))
        scored = job.resume().wait(timeout=300, progress=False)
        assert sorted((row.id, row.prediction.value) for row in scored.collect()) == [
            (n, [n]) for n in range(2 * HALF)
        ]
        assert early.items() <= committed(2 * HALF).items()
        assert loom.spark.sql("SELECT same(array(3d))").head()[0] == [3]
