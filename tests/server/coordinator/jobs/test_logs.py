import pytest

import sparkloom as sl
from tests.topics import tiny_encoder, topic_rows


def train(loom, collate_fn, steps):
    options = {"max_steps": steps, "workers": 1, "batch_size": 4, "collate_fn": collate_fn}
    return loom.train(tiny_encoder().as_uri(), topic_rows(12), task=sl.TextClassification(), **options)


def test_a_failed_jobs_log_has_what_its_worker_printed_and_the_traceback(loom):
    def noisy(rows):
        for number in range(5000):
            print(number, "x" * 2000)
        return {}["missing"]

    job = train(loom, noisy, 2)
    with pytest.raises(sl.UserCodeError):
        job.wait(timeout=300, progress=False)
    log = job.logs()
    assert "worker 0: 4999 xxx" in log and "in noisy" in log and "KeyError: 'missing'" in log
    assert "lines came too fast" in log and "server: The job has ended: failed" in log
    assert max(map(len, log.splitlines())) < 550


def test_a_running_jobs_log_is_followed_and_its_usage_outlasts_it(loom, tmp_path):
    release = tmp_path / "release"

    def waiting(rows, default):
        import time

        print("waiting")
        while not release.exists():
            time.sleep(0.05)
        return default(rows)

    job, lines = train(loom, waiting, 1), []
    for line in job.logs(follow=True):
        lines.append(line)
        if line.endswith("worker 0: waiting") and not release.exists():
            assert job.status == "running"
            release.touch()
    assert "\n".join(lines) == job.logs() and job.status == "succeeded"
    [before] = loom.usage()
    [used] = (each for each in before["jobs"] if each["id"] == job.id)
    assert used["rows"] == 12 and used["slot_seconds"] > 0 and used["stored_bytes"] > 0
    job.delete()
    [after] = loom.usage()
    assert (after["slot_seconds"], after["rows"]) == pytest.approx((before["slot_seconds"], before["rows"]))
    assert after["stored_bytes"] < before["stored_bytes"] and job.id not in str(after)
