"""Every class of logical plan in the installed Spark has been looked at."""

import struct
from functools import cache
from zipfile import ZipFile

from sparkloom_server.coordinator.confinement import lists
from sparkloom_server.coordinator.confinement.questions import groups, listed_name
from sparkloom_server.launch.shim import spark_home

_LOGICAL = "org.apache.spark.sql.catalyst.plans.logical"
_INTERFACE_OR_ABSTRACT = 0x600
# By the tag of a class file's constant, the bytes that follow it. Text has a length of its own.
_SIZES = dict.fromkeys((7, 8, 16, 19, 20), 2) | dict.fromkeys((3, 4, 9, 10, 11, 12, 17, 18), 4)
_SIZES |= {15: 3, 5: 8, 6: 8}


def header(data):
    """A class file's name, whether it is concrete, and the names of its parents."""
    constants, at = [b""], 10
    while len(constants) < int.from_bytes(data[8:10], "big"):
        tag = data[at]
        size = _SIZES.get(tag) or 2 + int.from_bytes(data[at + 1 : at + 3], "big")
        constants += [data[at + 1 : at + 1 + size]] * (2 if size == 8 and tag != 1 else 1)
        at += 1 + size
    flags, own, parent, count = struct.unpack_from(">4H", data, at)
    name, *parents = (
        constants[int.from_bytes(constants[index], "big")][2:].decode().replace("/", ".")
        for index in (own, parent, *struct.unpack_from(f">{count}H", data, at + 8))
    )
    return name, not flags & _INTERFACE_OR_ABSTRACT, parents


@cache
def classes():
    found = {}
    for path in (spark_home() / "jars").glob("spark-*.jar"):
        with ZipFile(path) as jar:
            for entry in jar.namelist():
                if entry.startswith("org/apache/spark/sql/") and entry.endswith(".class"):
                    name, *rest = header(jar.read(entry))
                    found[name] = rest
    return found


@cache
def is_a(name, ancestor):
    return name == ancestor or (
        name in classes() and any(is_a(each, ancestor) for each in classes()[name][1])
    )


def installed(kind):
    return {
        listed_name(name)
        for name, (concrete, _) in classes().items()
        if concrete and is_a(name, f"{_LOGICAL}.{kind}")
    }


def test_every_plan_is_listed():
    assert {"AddJarsCommand", "ClearCacheCommand", "ScriptTransformation"} < installed("LogicalPlan")
    assert installed("LogicalPlan") - groups().keys() == set()


def test_no_command_is_listed_as_a_part_of_a_query():
    assert len(installed("Command")) > 100
    assert {groups()[name] for name in installed("Command")}.isdisjoint({"nodes", "with_functions"})


def test_no_plan_is_listed_twice():
    plans = lists.load("plans")
    assert len(" ".join([plans["refused"], *plans["allowed"].values()]).split()) == len(groups())
