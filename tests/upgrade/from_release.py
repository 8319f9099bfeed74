"""Each release's client, and the jobs that its server left, on the working tree's server.

`make test-upgrade` runs this. Its name keeps it out of `make test`, since it needs git's history and minutes.
"""

import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import pytest
import torch
import transformers

import sparkloom as sl
from sparkloom_server.coordinator.migration.opening import BACKUP, open_store
from sparkloom_server.store.layout import open_format
from sparkloom_server.store.store import Store
from tests.compatibility.stores import unpack_releases
from tests.faults.recipe import Gate, Outcome, base_model
from tests.server.tasks.vision.seeing_models import seeing_folder
from tests.servers import TRUSTING, contents_of, serving, until
from tests.topics import LABELS, tiny_encoder, topic_rows
from tests.upgrade import program
from tests.upgrade.program import CHECKPOINT_STEPS, JOBS, RUNNING_JOBS, SCORED_ROWS, STEPS
from tests.upgrade.trees import FIRST_RELEASE, LAST_RELEASE, WORKING_TREE, python_path, unpacked

# So that only save_steps causes a checkpoint, on any machine.
CONF = {**TRUSTING, "spark.sparkloom.checkpointSeconds": "3600"}
HELD_AT_STEP = CHECKPOINT_STEPS + 3
# Tighter than for other faults, since losing what int8 had rounded away moves weights by little.
TOLERANCE = 1e-6

# The first test also waits for two servers and all their jobs.
pytestmark = pytest.mark.timeout(1800)


@contextmanager
def running_from(tree, log, *commands):
    """An environment for this tree. Checks that no process left it, and that these commands were seen."""
    yield {"PYTHONPATH": python_path(tree, Path(__file__).with_name("witness")), "IMPORTS_LOG": str(log)}
    imports = [json.loads(line) for line in log.read_text().splitlines()]
    log.unlink()
    assert [each for each in imports if not Path(each["file"]).is_relative_to(tree)] == []
    for command in commands:
        assert any(command in each["command"] for each in imports), command


@contextmanager
def server_of(tree, folder, store, slots):
    # Spark forks the executors' Python workers from the daemon.
    commands = ("sparkloom_server serve", "sparkloom_server.coordinator", "sparkloom_server.executor.daemon")
    with (
        running_from(tree, folder / "imports", *commands) as env,
        serving(folder, master=f"local[{slots}]", conf=CONF, store=store, env=env) as server,
    ):
        yield server


@pytest.fixture(scope="module", params=[FIRST_RELEASE, LAST_RELEASE], ids=lambda commit: commit[:7])
def release(request):
    """The first had no scoring jobs, and drew other dropout masks."""
    is_first = request.param == FIRST_RELEASE
    with unpacked(request.param) as tree:
        yield SimpleNamespace(
            tree=tree,
            scores=not is_first,
            base=tiny_encoder().as_uri() if is_first else base_model(),
            # The spare one copies the last job's data, and is one too few for that job to start.
            slots=2 * len(RUNNING_JOBS) + (1 if is_first else 3),
        )


@pytest.fixture(scope="module")
def released_client(release, tmp_path_factory):
    """Calls a function of program.py in a process that has the release's client."""
    folder = tmp_path_factory.mktemp("client")

    def call(server, function, *arguments):
        with running_from(release.tree, folder / "imports", program.__file__) as env:
            ended = subprocess.run(
                [sys.executable, program.__file__],
                input=cloudpickle.dumps((server.url, function.__name__, arguments)),
                env={**os.environ, **env},
                stdout=subprocess.PIPE,
                timeout=600,
                check=True,
            )
        return pickle.loads(ended.stdout)

    return call


def parts_of(output):
    return {file: file.stat().st_mtime_ns for file in output.glob("part-*")}


@pytest.fixture(scope="module")
def left_behind(release, released_client, tmp_path_factory):
    """The release's server ran each job twice: to its end, and then until the server was killed."""
    folder = tmp_path_factory.mktemp("release")
    store, gates = folder / "store", {name: Gate(folder / name) for name in JOBS}
    scoring = SimpleNamespace(gate=folder / "scoring", to=folder / "scored")
    with server_of(release.tree, folder, store, release.slots) as server, sl.connect(server.url) as loom:

        def submit(hooks):
            return released_client(server, program.submit, release.base, topic_rows(100), hooks)

        undisturbed = {name: Outcome(loom.job(id)) for name, id in submit({}).items()}
        if release.scores:
            scoring.gate.touch()
            scoring.id = released_client(server, program.start_scoring, scoring.gate, scoring.to)
            scoring.shown = until(lambda: parts_of(scoring.to), 600)
        ids = submit({name: gate.hook for name, gate in gates.items()})
        for name in RUNNING_JOBS:
            gates[name].advance(loom.job(ids[name]), 2 * HELD_AT_STEP)
            gates[name].waiting_workers(2)
            assert loom.job(ids[name]).info()["checkpoint_step"] == CHECKPOINT_STEPS
        assert loom.job(ids["queued"]).status == "queued"
        loom.close()
        server.kill()
    batches = {name: gate.batches for name, gate in gates.items()}
    for gate in gates.values():
        gate.open()
    scoring.gate.unlink(missing_ok=True)
    return SimpleNamespace(
        store=store, ids=ids, gates=gates, batches=batches, undisturbed=undisturbed, scoring=scoring
    )


@pytest.fixture(scope="module")
def upgraded(release, left_behind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgraded")
    with server_of(WORKING_TREE, folder, left_behind.store, release.slots) as server:
        yield server


@pytest.fixture(scope="module")
def loom(upgraded):
    with sl.connect(upgraded.url) as connection:
        yield connection


@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_the_release_left_ends_as_if_undisturbed(loom, left_behind, name):
    outcome, undisturbed = Outcome(loom.job(left_behind.ids[name])), left_behind.undisturbed[name]

    outcome.assert_same(undisturbed)
    torch.testing.assert_close(outcome.weights, undisturbed.weights, rtol=0, atol=TOLERANCE)
    assert {each["exchange"] for each in outcome.history} == {JOBS[name]["exchange"]}
    # Starting again from step 0 would give the same weights too.
    steps_left = STEPS - CHECKPOINT_STEPS if name in RUNNING_JOBS else STEPS
    assert left_behind.gates[name].batches - left_behind.batches[name] == 2 * steps_left


def test_a_scoring_job_that_the_release_left_writes_each_row_once(loom, release, left_behind):
    if not release.scores:
        pytest.skip("It had no scoring jobs.")
    scoring = left_behind.scoring
    scored = loom.job(scoring.id).wait(timeout=600, progress=False)
    found = sorted((row.id, row.prediction.value) for row in scored.collect())
    assert found == [(number, [number]) for number in range(SCORED_ROWS)]
    assert scoring.shown.items() < parts_of(scoring.to).items()


def test_the_released_clients_main_job(upgraded, released_client, tmp_path):
    texts = ["cat dog", "ada bob", "rome paris"]
    base, folder = tiny_encoder().as_uri(), tmp_path / "model"
    seen = released_client(upgraded, program.main_job, base, topic_rows(120), texts, folder)

    assert seen["accuracy"] > 0.9
    assert seen["labels"] == {way: list(LABELS) for way in ("list", "frame", "column")}
    downloaded = transformers.pipeline("text-classification", str(folder))
    assert [each["label"] for each in downloaded(texts)] == list(LABELS)


def test_the_released_client_gets_whole_errors(upgraded, loom, released_client, left_behind):
    model = loom.job(left_behind.ids["queued"]).wait(timeout=300, progress=False)
    arguments = (tiny_encoder().as_uri(), topic_rows(12), model.name)
    errors = released_client(upgraded, program.mistakes, *arguments)

    expected = {
        "column": ("PlanError", "'txet'", "'text'"),
        "option": ("PlanError", "99", "waves"),
        "query": ("DataError", "no usable rows", "are skipped."),
        "job": ("UserCodeError", "collate_fn", "That is all."),
    }
    for name, (kind, *words) in expected.items():
        assert errors[name][0] == kind
        assert all(word in errors[name][1] for word in words), errors[name]
    assert errors == program.mistakes(loom, *arguments)
    assert "same release on both" in released_client(upgraded, program.registering, model.name)
    assert program.registering(loom, model.name) is None


def migrate_partly(store, monkeypatch):
    """The store fails once the backup, format.json and one more file are written."""
    writes = itertools.count(1)

    def fail(*_):
        if next(writes) > 3:
            raise sl.StoreError("It is down.")

    with monkeypatch.context() as patch, pytest.raises(sl.StoreError):
        patch.setattr(Store, "_before_change", fail)
        open_store(store)
    assert open_format(store).unmigrated


def test_the_release_refuses_a_migrated_store_until_its_operator_goes_back(
    release, released_client, tmp_path, monkeypatch
):
    """Going back is as docs/store.md says."""
    folder = unpack_releases(tmp_path / "store")
    store, env = Store(str(folder)), {"PYTHONPATH": python_path(release.tree)}
    for number, migrate in enumerate((lambda: migrate_partly(store, monkeypatch), lambda: open_store(store))):
        migrate()
        before, logs = contents_of(folder / "owners"), tmp_path / str(number)
        logs.mkdir()
        refusal = pytest.raises(RuntimeError, match=f"{folder} has format 2, and this release reads up to 1")
        with refusal, serving(logs, store=folder, env=env):
            pass
        assert contents_of(folder / "owners") == before

    for kind in ("jobs", "models", "aliases", "functions"):
        for records in folder.glob(f"owners/*/{kind}"):
            shutil.rmtree(records)
    with tarfile.open(folder / BACKUP) as archive:
        archive.extractall(folder, filter="data")
    with serving(tmp_path, store=folder, env=env) as server:
        owner = SimpleNamespace(url=f"{server.url}/;user_id=fixture")
        assert released_client(owner, program.holdings) == (["cancelled", "succeeded"], ["base", "topics"])


def loss_on_release(model, rows):
    """Asked as for a model without a version, since that server cannot keep a result."""
    model._info.version = 0
    return model.evaluate(rows)["loss"]


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_a_model_that_could_see_keeps_what_it_learned_from_text(kind, tmp_path):
    """The release opened Qwen3.5's language model alone, whose weights have other names."""
    store, rows = tmp_path / "store", [{"text": f"the cat sat {number}"} for number in range(16)]
    options = {"task": sl.CausalLM(), "lora": sl.LoRA(target_modules="all-linear"), "workers": 1}
    options |= {"learning_rate": 0.05, "batch_size": 4, "max_steps": 6, "save_steps": 2}
    with (
        unpacked(LAST_RELEASE) as tree,
        server_of(tree, tmp_path, store, 2) as server,
        sl.connect(server.url) as loom,
    ):
        base = seeing_folder(kind).as_uri()
        before = loss_on_release(loom.train(base, rows, name="tuned", **options).wait(progress=False), rows)
        assert before < 0.9 * loom.pretrained(base).evaluate(rows)["loss"]
        job = loom.train(base, rows, **options | {"max_steps": 10**6})
        until(lambda: job.info().get("checkpoint_step"))
        job.cancel()
        until(lambda: job.status == "cancelled")
        reached = job.info()["checkpoint_step"]
    with serving(tmp_path, conf=CONF, store=store) as server, sl.connect(server.url) as loom:
        assert loom.model("tuned").evaluate(rows)["loss"] == pytest.approx(before, abs=1e-4)
        job = loom.job(job.id).resume()
        until(lambda: job.status == "failed" or job.info().get("checkpoint_step", 0) > reached)
        assert job.status == "running" and not any("checkpoint" in note for note in job.notes)
        job.cancel()
