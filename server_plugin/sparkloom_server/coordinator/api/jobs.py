"""The commands and queries about jobs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from sparkloom_protos.errors import NotAllowedError, PlanError
from sparkloom_protos.v1 import jobs_pb2, production_pb2, training_pb2
from sparkloom_protos.v1.service_pb2 import Listing, Reply
from sparkloom_server.coordinator.api.request import Request
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.jobs.registry import Jobs, no_such_job
from sparkloom_server.coordinator.jobs.submission import Submitter
from sparkloom_server.coordinator.ops.usage import usage_of
from sparkloom_server.coordinator.scoring.submission import ScoreSubmitter
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.coordinator.tenancy.records import JobRecord


class JobHandlers:
    def __init__(
        self, jobs: Jobs, namespaces: Namespaces, training: Submitter, scoring: ScoreSubmitter
    ) -> None:
        self._jobs = jobs
        self._namespaces = namespaces
        self._training = training
        self._scoring = scoring

    def train(self, request: Request, plan: training_pb2.Train) -> Reply:
        return self._submit(request, self._training.submit, plan, plan.options.workers, plan.options.shards)

    def score(self, request: Request, plan: production_pb2.Score) -> Reply:
        return self._submit(request, self._scoring.submit, plan, plan.workers)

    def _submit(
        self, request: Request, make: Callable[..., JobRecord], plan: Any, workers: int, shards: int = 0
    ) -> Reply:
        request.subject, access = {"job": request.command_id}, request.access
        record = partial(make, request.caller, access, request.command_id, plan)
        job = self._jobs.describe(self._jobs.submit(access, request.command_id, record, workers, shards))
        request.subject |= {"name": job.name, "base_model": job.base_model} | (
            {"to": job.output} if job.output else {}
        )
        return Reply(job=job)

    def plan_training(self, request: Request, plan: training_pb2.Train) -> Reply:
        self._jobs.require_room(request.access.tenant, plan.options.workers or 1, plan.options.shards)
        return Reply(memory_plan=self._training.dry_run(request.access, plan))

    def cancel_job(self, request: Request, reference: jobs_pb2.JobRef) -> None:
        self._jobs.cancel(self._to_change(request, reference, even_of_others=True))

    def resume_job(self, request: Request, reference: jobs_pb2.JobRef) -> None:
        self._jobs.resume(self._to_change(request, reference))

    def delete_job(self, request: Request, reference: jobs_pb2.JobRef) -> None:
        self._jobs.delete(self._to_change(request, reference))

    def job(self, request: Request, reference: jobs_pb2.JobRef) -> Reply:
        return Reply(job=self._jobs.describe(self._find(request.access, reference)))

    def watch_job(self, request: Request, watch: jobs_pb2.WatchJob) -> Reply:
        job = self._find(request.access, watch.job)
        job.wait_for_end(watch.seconds)
        return Reply(job=self._jobs.describe(job))

    def jobs(self, request: Request, listing: Listing) -> Reply:
        if listing.all_tenants and not request.access.is_admin:
            raise NotAllowedError("Only an admin may list all tenants' jobs.")
        jobs = self._jobs.every() if listing.all_tenants else self._jobs.of(request.caller.user)
        return Reply(jobs=jobs_pb2.JobList(jobs=map(self._jobs.describe, jobs)))

    def history(self, request: Request, reference: jobs_pb2.JobRef) -> Reply:
        return Reply(history=jobs_pb2.History(rounds=list(self._find(request.access, reference).rounds)))

    def examples(self, request: Request, reference: jobs_pb2.JobRef) -> Reply:
        job = self._with_data(request.access, reference)
        return Reply(examples=jobs_pb2.ExampleList(examples=job.record.preview))

    def log(self, request: Request, wanted: jobs_pb2.ReadLog) -> Reply:
        job = self._with_data(request.access, wanted.job)
        ended = job.record.finished
        return Reply(log=jobs_pb2.Log(lines=job.log.after(wanted.after), ended=ended))

    def usage(self, request: Request, listing: Listing) -> Reply:
        if listing.all_tenants and not request.access.is_admin:
            raise NotAllowedError("Only an admin may see all tenants' usage.")
        namespaces = self._namespaces.loaded() if listing.all_tenants else [request.access.namespace]
        jobs, usage = self._jobs.every(), []
        for namespace in sorted(namespaces, key=lambda namespace: namespace.owner):
            usage += usage_of(namespace, [job for job in jobs if job.namespace is namespace])
        return Reply(usage=production_pb2.UsageList(usage=usage))

    def _with_data(self, access: Access, reference: jobs_pb2.JobRef) -> Job:
        job = self._find(access, reference)
        if job.namespace is not access.namespace:
            raise NotAllowedError(f"The job belongs to {job.record.owner!r}, who alone may see its data.")
        return job

    def _find(self, access: Access, reference: jobs_pb2.JobRef) -> Job:
        me = access.tenant
        if not access.is_admin:
            if reference.HasField("owner") and reference.owner != me:
                raise no_such_job(reference.id)
            return self._jobs.get(me, reference.id)
        if reference.HasField("owner"):
            return self._jobs.get(reference.owner, reference.id)
        # Clients make the ids, so two tenants may have the same one.
        found = [job for job in self._jobs.every() if job.record.id == reference.id]
        if len(found) > 1 and all(job.record.owner != me for job in found):
            raise PlanError("Several tenants have a job of that id.", remedy="list_all_jobs")
        return found[0] if len(found) == 1 else self._jobs.get(me, reference.id)

    def _to_change(
        self, request: Request, reference: jobs_pb2.JobRef, *, even_of_others: bool = False
    ) -> Job:
        request.subject = {"job": reference.id}
        job = self._find(request.access, reference)
        request.subject |= {"name": job.record.name, "owner": job.record.owner}
        if job.namespace is not request.access.namespace and not even_of_others:
            raise NotAllowedError(
                f"The job belongs to {job.record.owner!r}. An admin can only view or cancel it."
            )
        return job
