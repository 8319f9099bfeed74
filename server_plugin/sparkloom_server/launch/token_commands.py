"""`sparkloom tokens`: works on the store itself, so it needs no running server."""

from __future__ import annotations

import argparse
import sys
from datetime import UTC, datetime
from pathlib import Path

from sparkloom_protos.errors import SetupError
from sparkloom_server.config import Config
from sparkloom_server.launch.properties import read_file, spark_defaults
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import ROLES, WRITER, Tokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = argparse.ArgumentParser(add_help=False)
    where.add_argument("--config", metavar="FILE", type=Path, help="the server's file of settings")
    where.add_argument("--store", metavar="URI", help="the server's store (default: $SPARKLOOM_STORE)")
    actions = parser.add_subparsers(required=True)
    creating = actions.add_parser(
        "create", parents=[where], help="print a new token, which is not shown again"
    )
    creating.add_argument("tenant", help="a team, or one person")
    creating.add_argument("--user", metavar="NAME", help="the person who holds it (default: the tenant)")
    creating.add_argument(
        "--role", choices=ROLES, default=WRITER, help="a reader changes nothing (default: %(default)s)"
    )
    creating.set_defaults(run=_create)
    listing = actions.add_parser("list", parents=[where], help="show each token's id, role and holder")
    listing.set_defaults(run=_list)
    revoking = actions.add_parser("revoke", parents=[where], help="make a token stop working")
    revoking.add_argument("id", help="as `list` shows it, or the whole token")
    revoking.set_defaults(run=_revoke)


def _create(arguments: argparse.Namespace) -> int:
    store = _store(arguments)
    token, record = Tokens(store).create(arguments.tenant, arguments.user, arguments.role)
    holder = f"{record.holder}, a {record.role} of {record.tenant},"
    print(f"Made token {record.id} for {holder} in {store.uri}. It is not shown again.", file=sys.stderr)
    print(token)
    return 0


def _list(arguments: argparse.Namespace) -> int:
    records = Tokens(_store(arguments)).every()
    width = 2 + max([len("USER"), *(len(record.holder) for record in records)])
    print(f"{'ID':14}{'CREATED':22}{'REVOKED':22}{'ROLE':8}{'USER':{width}}TENANT")
    for record in records:
        dates = f"{_date(record.created_at):22}{_date(record.revoked_at):22}"
        print(f"{record.id:14}{dates}{record.role:8}{record.holder:{width}}{record.tenant}")
    return 0


def _revoke(arguments: argparse.Namespace) -> int:
    record = Tokens(_store(arguments)).revoke(arguments.id)
    print(f"Revoked token {record.id} of {record.holder} in {record.tenant}. Their jobs keep running.")
    return 0


def _store(arguments: argparse.Namespace) -> Store:
    if arguments.store == "":
        raise SetupError("--store is empty.")
    return Store(arguments.store or Config.from_spark(spark_defaults() | read_file(arguments.config)).store)


def _date(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}" if seconds else "-"
