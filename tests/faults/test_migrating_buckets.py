"""The releases' stores migrate in a bucket as they do on a disk."""

import uuid

import pytest

from sparkloom_server.coordinator.migration.opening import open_store
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.store.lease import Lease, LeasedStore
from sparkloom_server.store.store import Store
from tests.compatibility.stores import unpack_releases
from tests.compatibility.test_migration import backup_of, files_in

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["s3", "azure"])
def test_a_bucket_ends_with_the_same_files_as_a_disk(request, kind, tmp_path):
    disk, bucket = (
        Store(str(unpack_releases(tmp_path))),
        Store(request.getfixturevalue(kind)(uuid.uuid4().hex)),
    )
    for name, data in files_in(disk).items():
        bucket.write(name, data)
    (lease := Lease(bucket)).acquire()
    assert open_store(LeasedStore(bucket.uri, lease)) == open_store(disk)
    lease.release()
    assert files_in(bucket) == files_in(disk)
    assert backup_of(bucket) == backup_of(disk)
    # A bucket's records are read several at a time.
    assert held_in(bucket) == held_in(disk)


def held_in(store):
    return {
        each.folder: ({job.id: job.describe() for job in each.jobs.every()}, each.stored_bytes())
        for each in Namespaces(store).every()
    }
