"""The queries about what tenants have used."""

from __future__ import annotations

from msgspec.structs import asdict

from sparkloom_protos.v1 import usage_pb2
from sparkloom_protos.v1.endpoints_pb2 import EndpointUsage
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.jobs.registry import Jobs
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.inference.endpoints.spending import Spent


class UsageHandlers:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def usage(self, request: Request, listing: usage_pb2.UsageListing) -> Reply:
        namespaces = request.access.namespaces("usage", all_tenants=listing.all_tenants)
        jobs, usage = self._jobs.every(), []
        for namespace in sorted(namespaces, key=lambda namespace: namespace.owner):
            usage += _usage_of(namespace, [job for job in jobs if job.namespace is namespace])
        return Reply(usage=usage_pb2.UsageList(usage=usage))


def _usage_of(namespace: Namespace, jobs: list[Job]) -> list[usage_pb2.Usage]:
    """The tenant's total, and then each job's."""
    spent = namespace.receipts.by_endpoint()
    by_job = [
        usage_pb2.Usage(
            tenant=namespace.owner,
            job=job.record.id,
            name=job.record.name,
            slot_seconds=job.slot_seconds,
            rows=job.rows_used,
            stored_bytes=_stored_bytes(job),
            endpoints=_endpoint_usage(spent.get(job.record.id, {})),
        )
        for job in jobs
    ]
    deleted = namespace.deleted_usage()
    total = usage_pb2.Usage(
        tenant=namespace.owner,
        slot_seconds=deleted.slot_seconds + sum(each.slot_seconds for each in by_job),
        rows=deleted.rows + sum(each.rows for each in by_job),
        stored_bytes=namespace.stored_bytes(),
        endpoints=_endpoint_usage(spent[None]),
    )
    return [total, *by_job]


def _endpoint_usage(spent: dict[str, Spent]) -> list[EndpointUsage]:
    return [EndpointUsage(name=name, **asdict(amounts)) for name, amounts in spent.items()]


def _stored_bytes(job: Job) -> int:
    """Its copy of the data, and its working files."""
    snapshots = {part.snapshot.folder: part.snapshot for part in job.record.parts if part.snapshot}.values()
    copied = sum(table.size for each in snapshots for table in (each.training, each.validation) if table)
    folders = map(job.namespace.work_folder, job.record.work_folders)
    return copied + sum(map(job.namespace.bytes_in, folders))
