"""A cascade loses workers, its coordinator and its server, and is cancelled, with calls in flight."""

from contextlib import suppress
from itertools import pairwise

import psutil
import pyarrow.parquet as pq
import pytest

import sparkloom as sl
from tests.served import serving_model
from tests.server.coordinator.cascade.sorting import Sorter, asking, inputs, tickets
from tests.servers import until

IN_FLIGHT = 4


def test_only_the_calls_in_flight_are_made_again(victim, loom, tmp_path):
    def kill(processes):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def restart():
        victim.kill()
        victim.start()

    def drain():
        victim.stop()
        victim.start()

    def cancel():
        job.cancel()
        with pytest.raises(sl.JobCancelledError):
            job.wait(timeout=120, progress=False)
        assert not list(to.glob("*.parquet"))
        job.resume()

    with serving_model() as served:
        large, to = Sorter(served, rows := tickets(1500, noise=0.3), seconds=0.05), tmp_path / "out"
        big = loom.endpoint(url=served.url, model="llama", max_concurrent=IN_FLIGHT)
        job = loom.score(big, inputs(rows), to=to, key="id", workers=2, **asking())
        faults = (lambda: kill(victim.workers()), lambda: kill(victim.coordinators()), restart, drain, cancel)
        repeats = []
        for fault in faults:
            before = len(served.calls)
            until(lambda before=before: len(served.calls) > before + 20 and served.in_flight)
            repeats.append(len(served.calls) - len(large.asked))
            notes = len(job.notes)
            fault()
            until(lambda notes=notes, fault=fault: fault is cancel or len(job.notes) > notes)
        served.seconds = 0
        job.wait(timeout=300, progress=False)

    repeats.append(len(served.calls) - len(large.asked))
    assert all(later - earlier <= IN_FLIGHT for earlier, later in pairwise(repeats)), repeats
    assert repeats[4] == repeats[3], "a server that was stopped gently lost a call"
    output, report = pq.read_table(to).to_pylist(), job.report()
    assert sorted(row["id"] for row in output) == list(range(1500))
    assert large.agreement(output) >= report.certified >= 0.9
    assert len(large.asked) == report.calls == 1500 - report.spared_rows < 1400
