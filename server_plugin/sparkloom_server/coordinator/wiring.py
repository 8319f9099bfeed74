"""Making the coordinator's parts, and handing each the others that it uses."""

from __future__ import annotations

from functools import partial
from typing import Any

from sparkloom_server.config import Config
from sparkloom_server.coordinator.api.aliases import AliasHandlers
from sparkloom_server.coordinator.api.chunks import ChunkHandlers
from sparkloom_server.coordinator.api.endpoints import EndpointHandlers
from sparkloom_server.coordinator.api.envelopes import Api
from sparkloom_server.coordinator.api.evaluation_plans import EvaluationPlans
from sparkloom_server.coordinator.api.evaluations import EvaluationHandlers, Evaluations
from sparkloom_server.coordinator.api.functions import FunctionHandlers
from sparkloom_server.coordinator.api.inference import InferenceHandlers
from sparkloom_server.coordinator.api.jobs import JobHandlers
from sparkloom_server.coordinator.api.mistakes import MistakeHandlers
from sparkloom_server.coordinator.api.models import ModelHandlers
from sparkloom_server.coordinator.api.operators import OperatorHandlers
from sparkloom_server.coordinator.api.search import SearchHandlers
from sparkloom_server.coordinator.api.server import ServerHandlers
from sparkloom_server.coordinator.api.session_functions import SessionFunctions
from sparkloom_server.coordinator.api.udfs import Udfs
from sparkloom_server.coordinator.api.usage import UsageHandlers
from sparkloom_server.coordinator.cascade.submission import CascadeKind
from sparkloom_server.coordinator.catalog.sources import Sources
from sparkloom_server.coordinator.confinement import questions
from sparkloom_server.coordinator.confinement.guard import Guard
from sparkloom_server.coordinator.ingest.snapshots import Snapshots
from sparkloom_server.coordinator.jobs.admission import Admission
from sparkloom_server.coordinator.jobs.kind import Kind, Services
from sparkloom_server.coordinator.jobs.registry import Jobs
from sparkloom_server.coordinator.ops.cleanup import clean_up
from sparkloom_server.coordinator.ops.hosts import Hosts
from sparkloom_server.coordinator.scoring.submission import ScoringKind
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.spark.stages import StageLauncher
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.coordinator.tenancy.outputs import Outputs
from sparkloom_server.coordinator.training.submission import TrainingKind
from sparkloom_server.executor.environment import Environment

JOB_KINDS: list[type[Kind]] = [TrainingKind, ScoringKind, CascadeKind]


class Coordinator:
    def __init__(
        self, config: Config, cluster: Cluster, sessions: Sessions, environment: Environment
    ) -> None:
        self.config = config
        self._store = environment.store
        self.namespaces = Namespaces(environment.store)
        self.hosts = Hosts(environment.store, self.namespaces)
        launcher = StageLauncher(sessions, environment)
        sources, admission = Sources(config, launcher), Admission(config, cluster)
        snapshots = Snapshots(config, sessions, environment)
        outputs = Outputs(config, self.namespaces, environment.store)
        guard = Guard(config, cluster, sessions, outputs)
        services = Services(
            config, cluster, launcher, admission, sources, snapshots, outputs, guard.check_sql
        )
        self.kinds: dict[type[Kind], Any] = {kind: kind(services) for kind in JOB_KINDS}
        self.jobs = Jobs(config, self.namespaces, admission, self.kinds.values())
        job_handlers = JobHandlers(self.jobs, self.kinds[TrainingKind], sessions)
        udfs = Udfs(config, cluster, environment)
        evaluations = Evaluations(sessions, EvaluationPlans(cluster, snapshots, udfs))
        handlers = [
            job_handlers,
            UsageHandlers(self.jobs),
            ModelHandlers(sources),
            EndpointHandlers(),
            InferenceHandlers(cluster, udfs),
            EvaluationHandlers(evaluations),
            OperatorHandlers(sessions),
            SearchHandlers(cluster, sessions, udfs),
            AliasHandlers(udfs, evaluations),
            ChunkHandlers(cluster, sessions, udfs),
            MistakeHandlers(cluster, sessions, udfs),
            FunctionHandlers(sessions, udfs),
            ServerHandlers(cluster, launcher, admission, self.hosts),
        ]
        # A handler has a method for each kind of message that it answers.
        routes = {
            name: getattr(handler, name)
            for handler in handlers
            for name in vars(type(handler))
            if not name.startswith("_")
        }
        routes |= {kind.command: partial(job_handlers.submit, kind) for kind in self.kinds.values()}
        in_sessions = SessionFunctions(config, self.namespaces, sessions, udfs)
        private = {
            "Functions": in_sessions.catalog,
            "RegisterFunctions": in_sessions.register,
            "DescribeFunction": in_sessions.describe,
            "CheckRequest": guard.check_request,
            "Confine": lambda caller, payload: questions.answer(guard.confinement(caller), payload),
        }
        self.api = Api(config, self.namespaces, routes, private)

    def clean_up(self) -> None:
        clean_up(self._store, self.namespaces, self.config.retention_hours, self.jobs.every())
