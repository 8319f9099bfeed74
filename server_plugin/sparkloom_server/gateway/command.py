"""`sparkloom gateway`: its options, and the checks that come before anything starts."""

from __future__ import annotations

import argparse
import ctypes
import os
import platform
import re
from pathlib import Path

from sparkloom_protos.errors import SetupError
from sparkloom_server.config import PREFIX, Config
from sparkloom_server.coordinator.process import prepare_process
from sparkloom_server.gateway.token_sources import TokenCommand, TokenFile, TokenSource
from sparkloom_server.launch import options
from sparkloom_server.launch.properties import ADDRESS, PORT, STOCK_TOKEN_VARIABLE, require_safe
from sparkloom_server.store.uris import normalise_uri

UPSTREAM_VARIABLE = "SPARKLOOM_UPSTREAM"
_DEFAULTS = {ADDRESS: "127.0.0.1", PORT: "15003"}
_M_ARENA_MAX = -8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--upstream",
        metavar="URL",
        help=f"the Spark Connect server; put one with a token in ${UPSTREAM_VARIABLE} instead",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        TokenFile.flag, metavar="FILE", type=Path, help="holds the upstream's token, which may change"
    )
    source.add_argument(
        TokenCommand.flag, metavar="COMMAND", help="prints the upstream's token; it runs without a shell"
    )
    parser.add_argument(
        "--upstream-token-header",
        metavar="NAME",
        type=str.lower,
        help="the header that carries that token (default: authorization, as a bearer token)",
    )
    options.add_arguments(parser, _DEFAULTS[PORT])
    parser.add_argument(
        "--slots", type=int, help="how many tasks the upstream runs at once (default: it is counted)"
    )
    parser.add_argument("--tls-cert", metavar="FILE", type=Path, help="the certificate chain to show clients")
    parser.add_argument("--tls-key", metavar="FILE", type=Path, help="the certificate's private key")


def gateway(arguments: argparse.Namespace) -> int:
    url = arguments.upstream or os.environ.get(UPSTREAM_VARIABLE)
    if not url:
        raise SetupError(
            f"Name the Spark Connect server with --upstream sc://host:port or ${UPSTREAM_VARIABLE}."
        )
    if arguments.slots is not None and arguments.slots < 1:
        raise SetupError("--slots must be at least 1.")
    source, header = _token_source(arguments), arguments.upstream_token_header or "authorization"
    if not re.fullmatch("[a-z0-9_.-]+", header):
        raise SetupError("--upstream-token-header takes a header's name alone, such as x-aws-proxy-auth.")
    properties = _DEFAULTS | options.given_properties(arguments)
    for name in properties:
        if name == f"{PREFIX}python" or not (name.startswith(PREFIX) or name in _DEFAULTS):
            raise SetupError(f"A gateway starts no Spark, so it cannot set {name}. Set that on the upstream.")
    config = Config.from_spark(properties)
    properties[f"{PREFIX}store"] = normalise_uri(config.store)
    require_safe(config, properties)
    options.require_free_port(properties[ADDRESS], properties[PORT])
    # It holds the operator's own token for the gateway, which pyspark would send to the upstream.
    os.environ.pop(STOCK_TOKEN_VARIABLE, None)
    prepare_process(properties)
    _share_one_heap()
    from sparkloom_server.gateway.credentials import Credentials
    from sparkloom_server.gateway.running import run, tls_credentials
    from sparkloom_server.gateway.upstream import Upstream

    tls = tls_credentials(arguments.tls_cert, arguments.tls_key)
    upstream = Upstream(url, Credentials(source, header) if source else None)
    return run(upstream, properties, arguments.slots, tls, options.stop_signal(arguments))


def _token_source(arguments: argparse.Namespace) -> TokenSource | None:
    if arguments.upstream_token_file is not None:
        return TokenFile(arguments.upstream_token_file.expanduser().absolute())
    if arguments.upstream_token_command is not None:
        return TokenCommand(arguments.upstream_token_command)
    if arguments.upstream_token_header:
        raise SetupError(f"--upstream-token-header needs {TokenFile.flag} or {TokenCommand.flag}.")
    return None


def _share_one_heap() -> None:
    """glibc gives each thread a heap, which keeps the room of the largest results that passed through it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
