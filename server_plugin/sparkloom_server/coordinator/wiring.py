"""Making the coordinator's parts, and handing each the others that it uses."""

from __future__ import annotations

from sparkloom_server.config import Config
from sparkloom_server.coordinator.api.aliases import AliasHandlers
from sparkloom_server.coordinator.api.envelopes import Api
from sparkloom_server.coordinator.api.functions import FunctionHandlers
from sparkloom_server.coordinator.api.inference import InferenceHandlers
from sparkloom_server.coordinator.api.jobs import JobHandlers
from sparkloom_server.coordinator.api.models import ModelHandlers
from sparkloom_server.coordinator.api.operators import OperatorHandlers
from sparkloom_server.coordinator.api.server import ServerHandlers
from sparkloom_server.coordinator.api.session_functions import SessionFunctions
from sparkloom_server.coordinator.api.udfs import Udfs
from sparkloom_server.coordinator.catalog.sources import Sources
from sparkloom_server.coordinator.confinement import questions
from sparkloom_server.coordinator.confinement.guard import Guard
from sparkloom_server.coordinator.ingest.snapshots import Snapshots
from sparkloom_server.coordinator.jobs.admission import Admission
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.jobs.registry import Jobs
from sparkloom_server.coordinator.jobs.submission import Submitter
from sparkloom_server.coordinator.jobs.training_runner import TrainingRunner
from sparkloom_server.coordinator.memory.room import Surveyor
from sparkloom_server.coordinator.ops.cleanup import clean_up
from sparkloom_server.coordinator.scoring.runner import ScoringRunner
from sparkloom_server.coordinator.scoring.submission import ScoreSubmitter
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.spark.stages import StageLauncher
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.coordinator.tenancy.outputs import Outputs
from sparkloom_server.executor.environment import Environment


class Coordinator:
    def __init__(
        self, config: Config, cluster: Cluster, sessions: Sessions, environment: Environment
    ) -> None:
        self.config = config
        self._store = environment.store
        self._namespaces = Namespaces(environment.store)
        launcher = StageLauncher(sessions, environment, config.stall_seconds)
        sources, admission = Sources(config, launcher), Admission(config, cluster)
        snapshots = Snapshots(config, sessions, environment)

        def run(job: Job) -> None:
            runner = ScoringRunner if job.record.scoring else TrainingRunner
            runner(config, cluster, launcher, admission, job).run()

        self.jobs = Jobs(config, self._namespaces, admission, run)
        training = Submitter(config, cluster, sources, snapshots, Surveyor(config, cluster, launcher))
        outputs = Outputs(config, self._namespaces, environment.store)
        scoring = ScoreSubmitter(config, cluster, sessions, environment, outputs)
        udfs = Udfs(config, cluster, environment)
        handlers = [
            JobHandlers(self.jobs, training, scoring),
            ModelHandlers(config, sources),
            InferenceHandlers(config, cluster, sessions, snapshots, udfs),
            OperatorHandlers(sessions),
            AliasHandlers(udfs),
            FunctionHandlers(sessions, udfs),
            ServerHandlers(config, cluster, launcher),
        ]
        in_sessions = SessionFunctions(config, self._namespaces, sessions, udfs)
        guard = Guard(config, cluster, sessions, outputs)
        private = {
            "Functions": in_sessions.catalog,
            "RegisterFunctions": in_sessions.register,
            "DescribeFunction": in_sessions.describe,
            "CheckRequest": guard.check_request,
            "Confine": lambda caller, payload: questions.answer(guard.confinement(caller), payload),
        }
        self.api = Api(config, self._namespaces, handlers, private)

    def clean_up(self) -> None:
        clean_up(self._store, self._namespaces, self.config.retention_hours, self.jobs.every())
