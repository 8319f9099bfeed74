"""The sizes of jobs' folders are remembered, and never while a job may change them."""

import dataclasses
import time

from msgspec.structs import replace

from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.store.store import Store
from tests.server.coordinator.jobs.test_old_records import migrated, stored


class CountingStore(Store):
    listings = 0

    def list(self, folder, **options):
        CountingStore.listings += 1
        return super().list(folder, **options)


def test_ended_jobs_are_listed_together_and_once(tmp_path):
    namespace, record = (
        Namespaces(CountingStore(str(tmp_path))).of("ada"),
        migrated(stored("v1", "unfinished")),
    )
    store, [part] = namespace.store, record.parts
    part = replace(part, model_spec=dataclasses.replace(part.model_spec, files={}))

    def save(job_id, data, **state):
        snapshot = dataclasses.replace(part.snapshot, folder=f"{namespace.folder}/snapshots/{data}")
        namespace.jobs.save(
            replace(record, id=job_id, parts=[replace(part, id=job_id, snapshot=snapshot)], **state)
        )

    def write(path, size):
        store.write(f"{namespace.folder}/{path}", bytes(size))

    def measured():
        CountingStore.listings = 0
        return namespace.stored_bytes(), CountingStore.listings

    for number in map(str, range(40)):
        save(number, number, status="failed", finished_at=1)
        write(f"snapshots/{number}/rows", 100)
        write(f"work/{number}/checkpoints/weights", 1000)
    write("snapshots/of-no-job/rows", 7)
    assert [measured(), measured()] == [(44_000, 5), (44_000, 3)]

    # It is resumed and ends between two looks.
    write("work/0/checkpoints/more", 1000)
    save("0", "0", status="failed", finished_at=2)
    assert measured() == (45_000, 5)

    save("sharing", "1", status="running", finished_at=None)
    save("2", "2", status="cancelled", finished_at=time.time())
    assert measured()[0] == 45_000
    for path in ("snapshots/1/more", "work/sharing/more", "work/2/late"):
        write(path, 10)
    assert measured()[0] == 45_030
    namespace.jobs.delete("3")
    assert measured()[0] == 44_930
