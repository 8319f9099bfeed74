"""The commands and queries about jobs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from sparkloom_protos.errors import NotAllowedError, NotFoundError, PlanError
from sparkloom_protos.v1 import jobs_pb2, training_pb2
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.api.paging import page_of
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.jobs.kind import Kind
from sparkloom_server.coordinator.jobs.registry import Jobs
from sparkloom_server.coordinator.scoring.failures import failed_rows
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.job_parts import Scoring, Training
from sparkloom_server.coordinator.tenancy.job_records import JobRecord
from sparkloom_server.coordinator.training.submission import TrainingKind


class JobHandlers:
    def __init__(self, jobs: Jobs, training: TrainingKind, sessions: Sessions) -> None:
        self._jobs = jobs
        self._training = training
        self._sessions = sessions

    def submit(self, kind: Kind, request: Request, plan: Any) -> Reply:
        """Answers the command of each kind."""
        request.subject = {"job": request.command_id}
        submitted = self._jobs.submit(kind, request.caller, request.access, request.command_id, plan)
        job = self._jobs.describe(submitted)
        request.subject |= {"name": job.name, "base_model": job.base_model} | (
            {"to": job.output} if job.output else {}
        )
        return Reply(job=job)

    def plan_training(self, request: Request, plan: training_pb2.Train) -> Reply:
        self._jobs.require_room(request.access.tenant, *self._training.asks_for(plan))
        return Reply(memory_plan=self._training.dry_run(request.access, plan))

    def cancel_job(self, request: Request, reference: jobs_pb2.JobRef) -> None:
        self._jobs.cancel(self._to_change(request, reference, even_of_others=True))

    def resume_job(self, request: Request, reference: jobs_pb2.JobRef) -> None:
        max_failed = reference.max_failed if reference.HasField("max_failed") else None
        self._jobs.resume(self._to_change(request, reference), reference.token_budget, max_failed)

    def delete_job(self, request: Request, reference: jobs_pb2.JobRef) -> None:
        self._jobs.delete(self._to_change(request, reference))

    def job(self, request: Request, reference: jobs_pb2.JobRef) -> Reply:
        job = self._find(request.access, reference, by_prefix=True)
        return Reply(job=self._describe(request.access, job))

    def watch_job(self, request: Request, watch: jobs_pb2.WatchJob) -> Reply:
        job = self._find(request.access, watch.job)
        job.wait_for_end(watch.seconds)
        return Reply(job=self._describe(request.access, job))

    def jobs(self, request: Request, listing: jobs_pb2.JobListing) -> Reply:
        namespaces = set(request.access.namespaces("jobs", all_tenants=listing.all_tenants))
        jobs = [job for job in self._jobs.every() if job.namespace in namespaces]
        if listing.HasField("owner"):
            jobs = [job for job in jobs if job.record.owner == listing.owner]
        if kind := listing.kind:
            jobs = [job for job in jobs if job.record.kind == kind]
        if text := listing.search.strip().casefold():
            jobs = [job for job in jobs if _mentions(job.record, text)]
        positions = self._jobs.admission.positions() if listing.queue else {}
        if listing.queue:
            jobs = [job for job in jobs if job in positions]
        statuses, wanted = {job: self._jobs.status(job) for job in jobs}, set(listing.status)
        shown, page = page_of(
            (job for job in jobs if not wanted or statuses[job] in wanted),
            (lambda job: (positions[job],)) if listing.queue else (lambda job: job.sort_key),
            listing,
        )
        described = [self._describe(request.access, job) for job in shown]
        return Reply(jobs=jobs_pb2.JobList(jobs=described, page=page, statuses=Counter(statuses.values())))

    def history(self, request: Request, reference: jobs_pb2.JobRef) -> Reply:
        job = self._find(request.access, reference)
        rounds = [each for part in job.record.parts_of(Training) for each in job.rounds(part.id)]
        return Reply(history=jobs_pb2.History(rounds=rounds))

    def examples(self, request: Request, reference: jobs_pb2.JobRef) -> Reply:
        job = self._with_data(request.access, reference)
        examples = [each for part in job.record.parts_of(Training) for each in part.preview]
        return Reply(examples=jobs_pb2.ExampleList(examples=examples))

    def failed_rows(self, request: Request, reference: jobs_pb2.JobRef) -> bytes:
        job = self._with_data(request.access, reference)
        if not (parts := job.record.parts_of(Scoring)):
            raise PlanError("Only a scoring job has failed rows.")
        with self._sessions.of_caller(request.caller) as session:
            return plans.for_the_caller(failed_rows(session, job.namespace.store, parts[-1]))

    def log(self, request: Request, wanted: jobs_pb2.ReadLog) -> Reply:
        job = self._find(request.access, wanted.job)
        ended = job.record.finished
        return Reply(log=jobs_pb2.Log(lines=job.log.after(wanted.after), ended=ended))

    def _describe(self, access: Access, job: Job) -> jobs_pb2.JobInfo:
        info = self._jobs.describe(job)
        if info.HasField("model"):
            access.add_parent(info.model, job.namespace.model(info.model.id, even_deleted=True))
        return info

    def _find(self, access: Access, reference: jobs_pb2.JobRef, *, by_prefix: bool = False) -> Job:
        owner, wanted = reference.owner if reference.HasField("owner") else access.tenant, reference.id
        if owner != access.tenant and not access.is_admin:
            raise _no_such_job(wanted)
        of_anyone = access.is_admin and not reference.HasField("owner")
        job = self._jobs.find(owner, wanted) or self._search(None if of_anyone else owner, wanted, by_prefix)
        if job.namespace is not access.namespace:
            access.as_admin |= {"owner": job.record.owner, "job": job.record.id}
        return job

    def _with_data(self, access: Access, reference: jobs_pb2.JobRef) -> Job:
        job = self._find(access, reference)
        if job.namespace is not access.namespace:
            raise NotAllowedError(f"The job belongs to {job.record.owner!r}, who alone may see its data.")
        return job

    def _search(self, owner: str | None, wanted: str, by_prefix: bool) -> Job:
        ids: Callable[[str, str], bool] = str.startswith if by_prefix and wanted else str.__eq__
        jobs = self._jobs.every() if owner is None else self._jobs.of(owner)
        found = [job for job in jobs if ids(job.record.id, wanted)]
        if not found:
            raise _no_such_job(wanted)
        if len({job.record.id for job in found}) > 1:
            raise PlanError(f"The ids of {len(found)} jobs start with {wanted!r}. Give a longer prefix.")
        # Clients make the ids, so two tenants may have the same one.
        if len(found) > 1:
            raise PlanError("Several tenants have a job of that id.", remedy="list_all_jobs")
        return found[0]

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


def _mentions(record: JobRecord, text: str) -> bool:
    fields = (record.name, record.person, record.parts[0].base_model, record.output or "")
    return record.id.startswith(text) or text in "\0".join(fields).casefold()


def _no_such_job(job_id: str) -> NotFoundError:
    return NotFoundError(f"You have no job {job_id!r}.", remedy="list_jobs")
