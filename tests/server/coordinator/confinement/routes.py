"""A route is one way to ask a server for a path, a connection or code.

A route is SQL or a function of the scene. In SQL, `$name` is an attribute of the scene, and ` && ` separates
statements. A function returns what is left to do: SQL, a DataFrame, a Column, a stream or a protobuf message.
A route that needs a later Spark than 4.0 has a name that starts with the version, as in "4.1: ".
"""

import json
import re

import pyspark
import pytest
from pyspark.sql.connect import proto

from sparkloom_protos.spark_errors import minor_version


def routes(*tables):
    """As parameters of a test. A table is SQL with a route on each line, or a dict of functions."""
    found = []
    for table in tables:
        if isinstance(table, str):
            lines = [line.strip() for line in table.splitlines()]
            table = {line: re.sub(r"^4\.\d: ", "", line) for line in lines if line and line[:2] != "--"}
        for name, route in table.items():
            since = (re.match(r"(4\.\d): ", name) or "  ")[1].strip() or "4.0"
            too_old = minor_version(pyspark.__version__) < minor_version(since)
            found.append(
                pytest.param(route, id=name, marks=pytest.mark.skipif(too_old, reason=f"Spark {since}"))
            )
    return found


def schema_json(kind, **metadata):
    field = {"name": "value", "type": kind, "nullable": True, "metadata": metadata}
    return json.dumps({"type": "struct", "fields": [field]})


def plan_of(frame):
    return frame._plan.to_proto(frame.sparkSession.client).root


def schema_of(frame):
    """As the server gives it, without the client's conversion."""
    return proto.AnalyzePlanRequest(schema={"plan": {"root": plan_of(frame)}})
