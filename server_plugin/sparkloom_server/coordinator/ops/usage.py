"""What each tenant's jobs have used, and what they keep in the store."""

from __future__ import annotations

from sparkloom_protos.v1.production_pb2 import Usage
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.tenancy.namespace import Namespace


def usage_of(namespace: Namespace, jobs: list[Job]) -> list[Usage]:
    """The tenant's total, and then each job's."""
    by_job = [
        Usage(
            tenant=namespace.owner,
            job=job.record.id,
            name=job.record.name,
            slot_seconds=job.slot_seconds,
            rows=job.rows_used,
            stored_bytes=_stored_bytes(job),
        )
        for job in jobs
    ]
    deleted = namespace.deleted_usage()
    total = Usage(
        tenant=namespace.owner,
        slot_seconds=deleted.slot_seconds + sum(each.slot_seconds for each in by_job),
        rows=deleted.rows + sum(each.rows for each in by_job),
        stored_bytes=namespace.stored_bytes(),
    )
    return [total, *by_job]


def _stored_bytes(job: Job) -> int:
    """Its copy of the data, and its working files."""
    snapshots = [part.snapshot for part in job.record.parts if part.snapshot]
    copied = sum(table.size for each in snapshots for table in (each.training, each.validation) if table)
    folders = map(job.namespace.work_folder, job.record.work_folders)
    return copied + sum(map(job.namespace.bytes_in, folders))
