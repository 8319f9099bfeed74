"""The checks of `sparkloom doctor` that only the server can make."""

from __future__ import annotations

import uuid

from sparkloom_protos.errors import SparkloomError, StoreError
from sparkloom_protos.v1.service_pb2 import Check
from sparkloom_server.config import PREFIX, Config
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.stages import Interrupted, StageLauncher
from sparkloom_server.coordinator.tenancy.namespace import WORK, Namespace
from sparkloom_server.executor import capacity
from sparkloom_server.store.store import Store

_MOST_TASKS = 32
_START_SECONDS = 60
_INSTALL = (
    "Install the driver's versions of sparkloom[server] on every host, in the Python of Spark's workers."
)


def check_cluster(
    config: Config, cluster: Cluster, launcher: StageLauncher, namespace: Namespace
) -> list[Check]:
    checks = [_slots(cluster), _store(namespace.store, namespace.new_folder(WORK))]
    if all(check.ok for check in checks):
        checks += _executors(config, cluster, launcher, namespace)
    return checks


def _slots(cluster: Cluster) -> Check:
    slots, grows = cluster.settled_slots(1), cluster.dynamic_allocation
    if slots or grows:
        return Check(name="slots", ok=True, detail=f"{slots}{', with dynamic allocation' * grows}")
    fix = "Start workers, and check that spark.executor.memory and spark.executor.cores fit on them."
    return Check(name="slots", detail="No executor has joined.", fix=fix)


def _store(store: Store, folder: str) -> Check:
    try:
        store.get(store.put(folder, uuid.uuid4().bytes))
        store.delete_folder(folder)
    except StoreError as error:
        fix = f"Let the driver read, write and delete under {PREFIX}store."
        return Check(name="store", detail=str(error), fix=fix)
    return Check(name="store", ok=True, detail="The driver can write and read it.")


def _executors(
    config: Config, cluster: Cluster, launcher: StageLauncher, namespace: Namespace
) -> list[Check]:
    # A job that holds every slot makes room once it has had its turn.
    seconds, tasks = _START_SECONDS + config.checkpoint_seconds, max(1, min(_MOST_TASKS, cluster.slots))
    try:
        with launcher.errand(namespace, seconds) as stages:
            reports = stages.run([capacity.report] * tasks, capacity.Host)
    except Interrupted:
        fix = "Try again when the cluster is less busy, and look for lost executors in the Spark UI."
        return [Check(name="executors", detail=f"A task did not end within {seconds:g} s.", fix=fix)]
    except SparkloomError as error:
        fix = f"Give every host the store, with its credentials. {_INSTALL}"
        return [Check(name="executors", detail=str(error), fix=fix)]
    hosts = list({host.name: host for host in reports}.values())
    with_gpus = [host for host in hosts if host.gpus]
    return [_packages(hosts), *([_gpus(with_gpus)] if with_gpus else [])]


def _packages(hosts: list[capacity.Host]) -> Check:
    ours = capacity.versions()
    for host in hosts:
        for name, version in ours.items():
            if not version or host.versions[name] != version:
                there, here = host.versions[name] or "missing", version or "missing"
                detail = f"{name} is {there} on {host.name}, and {here} on the driver."
                return Check(name="executors", detail=detail, fix=_INSTALL)
    have = f"torch {ours['torch']} and transformers {ours['transformers']}"
    return Check(name="executors", ok=True, detail=f"{len(hosts)} host(s) see the store, and have {have}.")


def _gpus(hosts: list[capacity.Host]) -> Check:
    if idle := [f"{host.gpus} on {host.name}" for host in hosts if not host.uses_gpu]:
        fix = (
            "Install a CUDA build of torch there. On a cluster, also set spark.executor.resource.gpu.amount "
            "and spark.task.resource.gpu.amount."
        )
        return Check(name="gpus", detail=f"Workers leave GPUs unused: {', '.join(idle)}.", fix=fix)
    return Check(name="gpus", ok=True, detail=f"Workers use the GPUs of {len(hosts)} host(s).")
