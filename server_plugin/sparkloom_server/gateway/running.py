"""Putting the coordinator, the proxy and the probe together in one process, until it is told to stop."""

from __future__ import annotations

import os
import secrets
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import grpc

from sparkloom_protos.errors import SetupError, SparkloomError
from sparkloom_server.config import Config
from sparkloom_server.coordinator.service import Service
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.gateway import identity
from sparkloom_server.gateway.footers import Footers
from sparkloom_server.gateway.functions import Functions
from sparkloom_server.gateway.probe import Probe
from sparkloom_server.gateway.proxy import Proxy, check_request
from sparkloom_server.gateway.rewriting import DEEPEST_PLAN
from sparkloom_server.gateway.sessions import CallerSessions
from sparkloom_server.gateway.slots import Slots
from sparkloom_server.gateway.upstream import Upstream
from sparkloom_server.gateway.workload import Workload
from sparkloom_server.launch.options import in_url
from sparkloom_server.launch.properties import ADDRESS, PORT

_LOOPBACK = "127.0.0.1"
_TICK_SECONDS = 0.2
# Each call holds a thread while it lasts.
_MOST_CALLS = 1024
_OPTIONS = (
    ("grpc.max_receive_message_length", 128 << 20),
    # Or a second gateway could take the same port, and half of the calls.
    ("grpc.so_reuseport", 0),
    # Stock clients ping, even between calls.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


def run(
    upstream: Upstream,
    properties: dict[str, str],
    given_slots: int | None,
    tls: grpc.ServerCredentials | None,
    stop: threading.Event,
) -> NoReturn:
    sys.setrecursionlimit(sys.getrecursionlimit() + DEEPEST_PLAN)
    config, secret = Config.from_spark(properties), secrets.token_hex(32)
    workload = Workload()
    cluster = Cluster({**properties, ADDRESS: _LOOPBACK, "shim.secret": secret}, has_plugin=False)
    slots = Slots(cluster, given_slots)
    probe = Probe(upstream, cluster, workload, slots)
    probe.first_look()
    started: SimpleQueue[SparkloomError | None] = SimpleQueue()
    service = Service(cluster, started.put)
    sessions = CallerSessions(upstream, config)
    footers = Footers(upstream, partial(check_request, service.answer))
    functions = Functions(service.answer, sessions.touch)
    proxy = Proxy(upstream, service.answer, sessions, workload, footers, config, functions)
    # The coordinator's calls have threads of their own, since clients' calls wait for them.
    for_coordinator = replace(proxy, for_clients=False)
    private, own_port = _listen(for_coordinator.handler(identity.own_coordinator(secret)), _LOOPBACK, "0")
    identify = identity.tenants(service.answer) if config.authenticates else identity.anyone
    host = in_url(properties[ADDRESS] or "::")
    public, port = _listen(proxy.handler(identify), host, properties[PORT], tls)

    def report() -> None:
        while True:
            cluster.update(port=own_port, reachable=upstream.reachable, **workload.state(slots.count))
            time.sleep(_TICK_SECONDS)

    for work in (report, lambda: probe.follow(config.stall_seconds), service.run):
        threading.Thread(target=work, daemon=True).start()
    try:
        if error := started.get():
            raise error
        print(f"Sparkloom serves {config.store} before {upstream.name} at sc://{host}:{port}", flush=True)
        stop.wait()
        service.answer("Drain", Caller("", ""), b"")
    finally:
        service.close()
        for server in (public, private):
            server.stop(None)
    # Threads that wait on Spark would hold up an orderly exit, and all that matters is in the store.
    os._exit(0)


def _listen(
    handler: grpc.GenericRpcHandler, host: str, port: str, tls: grpc.ServerCredentials | None = None
) -> tuple[grpc.Server, int]:
    server = grpc.server(
        ThreadPoolExecutor(_MOST_CALLS), [handler], options=_OPTIONS, maximum_concurrent_rpcs=_MOST_CALLS
    )
    address = f"{host}:{port}"
    try:
        taken = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        cause = "Check that --tls-cert and --tls-key are a pair, in PEM" if tls else "Choose another --port"
        raise SetupError(f"Cannot listen on {address}. {cause}.") from None
    server.start()
    return server, taken


def tls_credentials(certificate: Path | None, key: Path | None) -> grpc.ServerCredentials | None:
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise SetupError("TLS needs both --tls-cert and --tls-key.")
    try:
        return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename}: {error.strerror}.") from None
