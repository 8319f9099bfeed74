"""A full disk, corrupt files, a store that is not shared or is shared with another server, and collection."""

import json
import os
import time
from contextlib import suppress
from dataclasses import replace

import pytest
from pyspark.errors import PySparkException

import sparkloom as sl
from sparkloom_server.store.layout import open_format
from sparkloom_server.store.store import Store
from tests.faults.conftest import unavailable
from tests.faults.recipe import CONF, Outcome, train, weights_of
from tests.server.coordinator.scoring.outputs import Folder
from tests.servers import Server, serving, until
from tests.topics import topic_rows


def record_of(server, kind, record_id):
    [path] = server.store.glob(f"owners/*/{kind}/{record_id}.json")
    return json.loads(path.read_text())


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_full_disk_fails_the_job_and_harms_nothing(small_disk, loom, gate, undisturbed):
    if small_disk is None:
        unavailable("A small file system needs Linux's unshare, with user namespaces allowed.")
    job = train(loom, name="squeezed", exchange="waves", collate_fn=gate.hook)
    gate.advance(job)
    ballast = small_disk / "ballast"
    with ballast.open("wb", buffering=0) as file:
        try:
            gate_is_open = False
            # Whatever the job frees is taken too.
            while job.status != "failed":
                with suppress(OSError):
                    while True:
                        file.write(bytes(1 << 20))
                if not gate_is_open:
                    gate.open()
                    gate_is_open = True
                assert job.status != "succeeded"
            with pytest.raises(sl.StoreError, match="No space left on device"):
                job.wait(progress=False)
            assert all(model.name != "squeezed" for model in loom.models())
        finally:
            ballast.unlink()
    Outcome(job.resume()).assert_same(undisturbed)


def test_a_corrupt_checkpoint_gives_way_to_the_one_before(victim, loom, gate, undisturbed):
    job = train(loom, collate_fn=gate.hook)
    gate.advance(job, 30)
    until(lambda: job.info()["checkpoint_step"] == 12)
    job.cancel()
    until(lambda: job.status == "cancelled")
    record = record_of(victim, "jobs", job.id)
    earlier, latest = record["parts"][0]["checkpoints"]
    folder = (victim.store / latest["replicas"]["1"]["path"]).parents[1]
    assert sorted(path.name for path in folder.iterdir()) == ["12", "6"]
    flip_a_bit(victim.store / latest["replicas"]["1"]["path"])
    flip_a_bit(victim.store / earlier["weights"]["0"]["path"])
    gate.open()

    with pytest.raises(sl.CorruptFileError, match=earlier["weights"]["0"]["path"]):
        job.resume().wait(timeout=200, progress=False)
    flip_a_bit(victim.store / earlier["weights"]["0"]["path"])
    outcome = Outcome(job.resume())
    outcome.assert_same(undisturbed)
    assert "The checkpoint of step 12 is corrupt. Continuing from step 6." in outcome.notes

    files = record_of(victim, "models", job.id)["model_spec"]["files"]
    flip_a_bit(victim.store / files["model.safetensors"]["path"])
    with pytest.raises(sl.SparkloomError, match="checksum"):
        weights_of(job.wait(progress=False))


def test_a_second_server_on_the_store_is_refused(victim, loom, tmp_path):
    with pytest.raises(RuntimeError, match="is in use by another Sparkloom server"):
        Server(tmp_path, store=victim.store).start()
    assert loom.jobs() is not None


def test_executors_that_see_another_store_are_found_before_training(victim, gate):
    store = Store(str(victim.store))
    ours = open_format(store)
    # What a host finds when the same path is on its own disk. A new owner gets new Python workers.
    store.write_json("format.json", replace(ours, store_id="another"))
    try:
        with sl.connect(f"{victim.url}/;user_id=elsewhere") as loom:
            job = train(loom, collate_fn=gate.hook)
            with pytest.raises(sl.SetupError, match=r"cannot see the store .* Set spark\.sparkloom\.store"):
                job.wait(timeout=200, progress=False)
    finally:
        store.write_json("format.json", ours)


@pytest.fixture
def forgetful(tmp_path):
    """A server that keeps nothing that is not needed, and no idle session."""
    conf = {
        **CONF,
        "spark.sparkloom.retentionHours": "0",
        "spark.connect.session.manager.defaultSessionTimeout": "15s",
        "spark.connect.session.manager.maintenanceInterval": "1s",
    }
    with serving(tmp_path, conf=conf) as server:
        yield server


def test_collection_and_expired_sessions_spare_a_running_job(forgetful, gate, undisturbed):
    def folders(kind):
        return {path.name for path in forgetful.store.glob(f"owners/*/{kind}/*")}

    with sl.connect(forgetful.url) as loom:
        parent_job = train(loom, name="parent")
        parent = parent_job.wait(timeout=300, progress=False)
        expected = Outcome(kept := train(loom, parent))
        session = loom.spark
        job = train(loom, parent, session.createDataFrame(topic_rows(100)), collate_fn=gate.hook)
        gate.advance(job)
        parent.delete()
        parent_job.delete()
        kept.delete()
        [draft] = [path / ".draft-0" for path in forgetful.store.glob("owners/*/jobs")]
        draft.touch()
        os.utime(draft, (0, 0))

        time.sleep(18)
        with pytest.raises(PySparkException, match="SESSION_CLOSED"):
            session.range(1).count()
        until(lambda: len(folders("snapshots")) == 1 and not draft.exists())
        gate.open()
        outcome = Outcome(job)
        outcome.assert_same(expected)
        assert "Continuing" not in outcome.notes

        # Of three models and a copy of the base, the two that were not deleted remain, and still load.
        until(lambda: not folders("snapshots") and not folders("work") and len(folders("files")) == 2)
        assert [len(weights_of(model)) for model in loom.models()] == [len(undisturbed.weights)] * 2

        # An output's last job keeps its failed rows, by which the next one knows that they are not new.
        output = Folder(loom, loom.models()[0], forgetful.folder / "scored")
        rows = [{"id": 0, "text": "cat"}, {"id": 1, "text": None}]
        with pytest.warns(sl.ScoringWarning):
            first, last = output.add(rows), output.add(rows, max_failed=0)
        until(lambda: len(folders("snapshots")) == 1)
        assert last.failed_rows().count() == 1
        with pytest.raises(PySparkException, match="no longer kept"):
            first.failed_rows().count()
