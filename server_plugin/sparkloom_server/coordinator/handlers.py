"""One method for each kind of Command and Query, named as its field."""

from __future__ import annotations

import pyspark

import sparkloom_protos
from sparkloom_protos.v1 import inference_pb2, jobs_pb2, models_pb2, training_pb2
from sparkloom_protos.v1.service_pb2 import Nothing, Peer, Reply, ServerInfo
from sparkloom_server.coordinator import rewriting, transfers
from sparkloom_server.coordinator.context import Context
from sparkloom_server.coordinator.job import Job
from sparkloom_server.coordinator.jobs import Jobs
from sparkloom_server.coordinator.records import ModelRecord
from sparkloom_server.coordinator.shim_socket import Caller
from sparkloom_server.coordinator.sources import Sources


class _Handlers:
    def __init__(self, context: Context, jobs: Jobs, caller: Caller) -> None:
        self._context = context
        self._jobs = jobs
        self._caller = caller
        self._space = context.spaces.of(caller.user)

    def _job(self, reference: jobs_pb2.JobRef) -> Job:
        return self._jobs.get(self._caller.user, reference.id)

    def _usable(self, reference: models_pb2.ModelRef) -> ModelRecord:
        return self._space.model(reference.id, even_deleted=True)


class Commands(_Handlers):
    def __init__(self, context: Context, jobs: Jobs, caller: Caller, command_id: str) -> None:
        super().__init__(context, jobs, caller)
        self._command_id = command_id
        self._sources = Sources(context, caller.user)

    def train(self, plan: training_pb2.Train) -> Reply:
        return Reply(job=self._jobs.submit(self._caller, self._command_id, plan).describe())

    def cancel_job(self, reference: jobs_pb2.JobRef) -> None:
        self._jobs.cancel(self._job(reference))

    def resume_job(self, reference: jobs_pb2.JobRef) -> None:
        self._jobs.resume(self._job(reference))

    def delete_job(self, reference: jobs_pb2.JobRef) -> None:
        self._jobs.delete(self._job(reference))

    def import_model(self, request: models_pb2.ImportModel) -> Reply:
        return Reply(model=self._space.describe(self._sources.import_model(request)))

    def delete_model(self, reference: models_pb2.ModelRef) -> None:
        self._space.delete_model(reference.id)

    def export_model(self, request: models_pb2.ExportModel) -> Reply:
        return Reply(
            files=transfers.export(self._sources, self._usable(request.model), adapter=request.adapter)
        )

    def upload_chunk(self, chunk: models_pb2.UploadChunk) -> None:
        transfers.receive_chunk(self._space, chunk)

    def finish_upload(self, upload: models_pb2.FinishUpload) -> Reply:
        return Reply(model=self._space.describe(transfers.finish_upload(self._context, self._space, upload)))


class Queries(_Handlers):
    """Each gives a Reply, or a serialized relation that will compute one."""

    def server(self, _: Nothing) -> Reply:
        cluster = self._context.cluster
        peer = Peer(protocol_version=sparkloom_protos.PROTOCOL_VERSION, release=sparkloom_protos.__version__)
        info = ServerInfo(
            server=peer,
            slots=cluster.slots,
            dynamic_allocation=cluster.dynamic_allocation,
            spark_version=pyspark.__version__,
        )
        return Reply(server=info)

    def job(self, reference: jobs_pb2.JobRef) -> Reply:
        return Reply(job=self._job(reference).describe())

    def watch_job(self, request: jobs_pb2.WatchJob) -> Reply:
        job = self._job(request.job)
        job.wait_for_end(request.seconds)
        return Reply(job=job.describe())

    def jobs(self, _: Nothing) -> Reply:
        return Reply(jobs=jobs_pb2.JobList(jobs=[job.describe() for job in self._jobs.of(self._caller.user)]))

    def history(self, reference: jobs_pb2.JobRef) -> Reply:
        return Reply(history=jobs_pb2.History(rounds=list(self._job(reference).rounds)))

    def model(self, wanted: models_pb2.ModelName) -> Reply:
        record = self._space.model_by_name(
            wanted.name, wanted.version if wanted.HasField("version") else None
        )
        return Reply(model=self._space.describe(record))

    def models(self, _: Nothing) -> Reply:
        return Reply(
            models=models_pb2.ModelList(models=map(self._space.describe, self._space.named_models()))
        )

    def read_file(self, request: models_pb2.ReadFile) -> Reply:
        return Reply(chunk=transfers.read_chunk(self._space, request))

    def evaluate(self, request: inference_pb2.Evaluate) -> bytes:
        return rewriting.evaluation(self._context, self._caller, self._usable(request.model), request)

    def function(self, call: inference_pb2.ModelCall) -> Reply:
        return Reply(
            function=rewriting.function(self._context, self._usable(call.model), call).SerializeToString()
        )

    def expression(self, call: inference_pb2.ModelCall) -> bytes:
        return rewriting.expression(self._context, self._usable(call.model), call)
