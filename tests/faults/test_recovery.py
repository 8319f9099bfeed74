"""Workers, the coordinator and the server are killed, and the job ends as if nothing had happened."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cloudpickle
import pytest

import sparkloom as sl
from sparkloom.transport.link import _RESEND_SECONDS
from tests.faults.recipe import STEPS, TOLERANCE, Gate, Outcome, after_note, held_by, train
from tests.servers import until
from tests.topics import topic_rows


def test_the_comparison_can_fail(loom, undisturbed):
    """A resume that forgot the outer optimizer would differ about as much."""
    other = Outcome(train(loom, strategy=sl.DiLoCo(sync_every=3, outer_lr=1.0, outer_momentum=0.45)))
    worst = max((other.weights[name] - value).abs().max() for name, value in undisturbed.weights.items())
    assert worst > 10 * TOLERANCE


@pytest.mark.parametrize("exchange", ["gang", "waves"])
def test_a_killed_worker_a_frozen_one_and_a_cancel(loom, gate, undisturbed, exchange):
    job = train(loom, exchange=exchange, collate_fn=gate.hook)
    gate.advance(job)
    with gate.losing_workers() as (killed, _):
        after_note(job, "Continuing from step 6", killed.kill)
    gate.advance(job)
    with gate.losing_workers() as (frozen, _):
        after_note(job, "has not responded", frozen.suspend)
    gate.advance(job)
    with gate.losing_workers():
        job.cancel()
        with pytest.raises(sl.JobCancelledError):
            job.wait(timeout=120, progress=False)
    assert job.info()["checkpoint_step"] == 18
    gate.open()
    outcome = Outcome(job.resume())

    outcome.assert_same(undisturbed)
    assert {each["exchange"] for each in outcome.history} == {exchange}
    # Each of the three faults cost the three steps since a checkpoint.
    assert gate.batches == 2 * (STEPS + 3 * 3)


def test_allreduce_survives_a_killed_worker(loom, gate):
    expected = Outcome(train(loom, strategy=sl.AllReduce()))
    job = train(loom, strategy=sl.AllReduce(), collate_fn=gate.hook)
    after_note(job, "Continuing from step 6", gate.advance(job).kill)
    gate.open()
    Outcome(job).assert_same(expected)


def test_retries_are_bounded_and_a_failed_job_resumes(loom, gate, undisturbed):
    job = train(loom, exchange="waves", collate_fn=gate.hook)
    gate.advance(job)
    (gate.folder / "sabotage").touch()
    gate.open()
    with pytest.raises(sl.TrainingError, match="Gave up after 2 retries"):
        job.wait(timeout=300, progress=False)
    assert sum("Continuing from step 6" in note for note in job.notes) == 2
    (gate.folder / "sabotage").unlink()
    Outcome(job.resume()).assert_same(undisturbed)


@pytest.mark.parametrize("exchange", ["gang", "waves"])
def test_an_error_of_the_users_is_not_retried(loom, tmp_path, exchange):
    def first_caller_fails(rows, default):
        try:
            (tmp_path / "failed").touch(exist_ok=False)
        except FileExistsError:
            return default(rows)
        raise ValueError("a bad batch")

    # A retry would succeed.
    with pytest.raises(sl.UserCodeError, match="a bad batch"):
        train(loom, exchange=exchange, collate_fn=first_caller_fails).wait(timeout=200, progress=False)


@pytest.mark.parametrize("exchange", ["gang", "waves"])
def test_divergence_keeps_a_checkpoint_and_publishes_nothing(loom, exchange):
    job = train(loom, name="diverged", exchange=exchange, optimizer=sl.SGD(lr=1e30), max_grad_norm=0)
    with pytest.raises(sl.TrainingError, match="NaN or infinite"):
        job.wait(timeout=200, progress=False)
    assert job.info()["checkpoint_step"] == 0
    assert not any("Continuing" in note for note in job.notes)
    assert "diverged" not in [model.name for model in loom.models()]


def test_a_job_whose_data_was_being_copied_fails_with_the_coordinator(victim, loom, tmp_path):
    held = tmp_path / "held"

    def status():
        with suppress(sl.UnreachableError):
            return job.status

    rows = loom.spark.createDataFrame(topic_rows(100)).coalesce(1)
    submitting = ThreadPoolExecutor(1).submit(train, loom, data=held_by(held, rows))
    until(held.exists)
    # Until then the client would send the command again, and so submit the job anew.
    time.sleep(_RESEND_SECONDS)
    try:
        [job] = [each for each in loom.jobs() if each.status == "submitting"]
        [coordinator] = victim.coordinators()
        coordinator.kill()
        with pytest.raises(sl.UnreachableError):
            submitting.result(120)
    finally:
        held.unlink()
    assert until(status) == "failed"
    with pytest.raises(sl.TrainingError, match="stopped while it copied the data"):
        job.wait(progress=False)


_SUBMIT_AND_DIE = """
import os, pickle, sys
import sparkloom as sl
model, rows, options = pickle.load(sys.stdin.buffer)
print(sl.connect(sys.argv[1]).train(model, rows, **options).id, flush=True)
os._exit(0)
"""


class _ClientThatDies:
    def __init__(self, url, folder):
        self._script, self._url = folder / "client.py", url

    def train(self, model, rows, collate_fn, **options):
        self._script.write_text(_SUBMIT_AND_DIE)
        plan = cloudpickle.dumps((model, rows, {**options, "collate_fn": collate_fn}))
        command = [sys.executable, self._script, self._url]
        return subprocess.run(command, input=plan, stdout=subprocess.PIPE, check=True).stdout.decode().strip()


def test_jobs_outlive_their_client_the_coordinator_and_the_server(victim, loom, gate, tmp_path, undisturbed):
    second_gate = Gate(tmp_path / "second")
    first = loom.job(train(_ClientThatDies(victim.url, tmp_path), exchange="gang", collate_fn=gate.hook))
    second = train(loom, exchange="waves", collate_fn=second_gate.hook)
    waiting = ThreadPoolExecutor(1).submit(Outcome, loom.job(second.id))

    orphan = gate.advance(first)
    [coordinator] = victim.coordinators()
    after_note(first, "The server restarted", coordinator.kill)
    until(lambda: not orphan.is_running())
    gate.open()
    Outcome(first).assert_same(undisturbed)

    second_gate.advance(second)
    victim.kill()
    second_gate.open()
    victim.start()
    outcome = waiting.result(400)
    outcome.assert_same(undisturbed)
    assert "The server restarted. Continuing from step 6." in outcome.notes
