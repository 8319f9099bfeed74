"""The queries about what tenants have used."""

from __future__ import annotations

from collections import defaultdict

from msgspec.structs import asdict

from sparkloom_protos.v1.endpoints_pb2 import EndpointUsage
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_protos.v1.usage_pb2 import DayUsage, PredictionUsage, Usage, UsageList, UsageListing
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.api.paging import page_of
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.jobs.registry import Jobs
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.coordinator.tenancy.receipts import Totals
from sparkloom_server.inference.metering.receipts import Predicted, Spent
from sparkloom_server.store.days import last_days


class UsageHandlers:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def usage(self, request: Request, listing: UsageListing) -> Reply:
        namespaces = request.access.namespaces("usage", all_tenants=listing.all_tenants)
        jobs_of: dict[Namespace, list[Job]] = {namespace: [] for namespace in namespaces}
        jobs = [job for job in self._jobs.every() if job.namespace in jobs_of]
        for job in jobs:
            jobs_of[job.namespace].append(job)
        shown, page = page_of(jobs, lambda job: job.sort_key, listing)
        days, usage = last_days(listing.days), []
        for namespace in sorted(namespaces, key=lambda namespace: namespace.owner):
            totals = namespace.receipts.collect()
            spent = totals.by_endpoint()
            usage.append(_of_tenant(namespace, jobs_of[namespace], totals, spent[None], days))
            usage += (
                _of_job(job, spent.get(job.record.id, {})) for job in shown if job.namespace is namespace
            )
        return Reply(usage=UsageList(usage=usage, page=page))


def _of_tenant(
    namespace: Namespace, jobs: list[Job], totals: Totals, spent: dict[str, Spent], days: list[str]
) -> Usage:
    deleted = namespace.deleted_usage()
    slot_days = defaultdict(float, deleted.slot_days)
    for job in jobs if days else ():
        for day, seconds in job.slot_days.items():
            slot_days[day] += seconds
    return Usage(
        tenant=namespace.owner,
        slot_seconds=deleted.slot_seconds + sum(job.slot_seconds for job in jobs),
        rows=deleted.rows + sum(job.rows_used for job in jobs),
        stored_bytes=namespace.stored_bytes(),
        endpoints=_endpoint_usage(spent),
        predictions=[_of_model(name, totals.in_queries[name]) for name in sorted(totals.in_queries)],
        days=[_of_day(day, slot_days[day], totals) for day in days],
    )


def _of_job(job: Job, spent: dict[str, Spent]) -> Usage:
    return Usage(
        tenant=job.namespace.owner,
        job=job.record.id,
        name=job.record.name,
        slot_seconds=job.slot_seconds,
        rows=job.rows_used,
        stored_bytes=_stored_bytes(job),
        endpoints=_endpoint_usage(spent),
    )


def _of_model(name: str, predicted: Predicted) -> PredictionUsage:
    return PredictionUsage(
        model=name,
        rows=predicted.rows,
        failed_rows=predicted.failed_rows,
        truncated_rows=predicted.truncated_rows,
        seconds=predicted.seconds,
    )


def _of_day(day: str, slot_seconds: float, totals: Totals) -> DayUsage:
    predicted, spent = totals.predicted_days.get(day, Predicted()), totals.spent_days.get(day, Spent())
    return DayUsage(
        day=day,
        slot_seconds=slot_seconds,
        predicted_rows=predicted.rows,
        failed_rows=predicted.failed_rows,
        truncated_rows=predicted.truncated_rows,
        prediction_seconds=predicted.seconds,
        prompt_tokens=spent.prompt_tokens,
        completion_tokens=spent.completion_tokens,
    )


def _endpoint_usage(spent: dict[str, Spent]) -> list[EndpointUsage]:
    return [EndpointUsage(name=name, **asdict(amounts)) for name, amounts in spent.items()]


def _stored_bytes(job: Job) -> int:
    """Its copy of the data, and its working files."""
    snapshots = {part.snapshot.folder: part.snapshot for part in job.record.parts if part.snapshot}.values()
    copied = sum(table.size for each in snapshots for table in (each.training, each.validation) if table)
    folders = map(job.namespace.work_folder, job.record.work_folders)
    return copied + sum(map(job.namespace.bytes_in, folders))
