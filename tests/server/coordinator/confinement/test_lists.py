"""All that the installed Spark offers is listed as allowed or as refused, so that someone has looked at it.

test_sql_commands.py does the same for SQL's commands.
"""

import zipfile

import pytest
from py4j.java_gateway import JavaGateway
from pyspark.sql.connect import proto

from sparkloom_protos.errors import NotAllowedError
from sparkloom_server.coordinator.confinement import lists
from sparkloom_server.coordinator.confinement.requests import PACKAGE, SERVICE
from sparkloom_server.launch.shim import java, spark_home
from tests.server.coordinator.confinement.offline import check, confinement_in
from tests.servers import QUICK_JVM

PROTOCOL = lists.load("protocol")
JARS = spark_home() / "jars"


def groups_of(message, field):
    return [group for group, fields in PROTOCOL.items() if field in fields.get(message, "").split()]


def every_field():
    """With the fields that lead to it from a request. What a refused field holds is refused with it."""
    waiting, seen = [(method.name, method.input_type, ()) for method in SERVICE.methods], set()
    for method, message, route in waiting:
        if message in seen or not message.full_name.startswith(PACKAGE) or message.GetOptions().map_entry:
            continue
        seen.add(message)
        for field in message.fields:
            name = message.full_name.removeprefix(PACKAGE)
            yield method, name, (*route, field)
            if field.message_type and groups_of(name, field.name) != ["refused"]:
                waiting.append((method, field.message_type, (*route, field)))


def request_with(route):
    """In which the last field is present."""
    data = b""
    for field in reversed(route):
        if field.message_type or field.type == field.TYPE_STRING:
            data = varint(field.number << 3 | 2) + varint(len(data)) + data
        else:
            data = varint(field.number << 3) + varint(1)
    return data


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def test_every_call_is_listed():
    assert [method.name for method in SERVICE.methods if len(groups_of(SERVICE.name, method.name)) != 1] == []


def test_every_field_of_every_message_is_listed_once():
    fields = [(name, route[-1].name) for _, name, route in every_field()]
    for kind in (proto.Relation, proto.Command, proto.Expression, proto.Catalog):
        assert {(kind.DESCRIPTOR.name, each.name) for each in kind.DESCRIPTOR.fields} <= set(fields)
    assert [each for each in fields if len(groups_of(*each)) != 1] == []


@pytest.mark.parametrize(("group", "role"), [("refused", "writer"), ("changes", "reader")])
def test_what_is_not_listed_as_allowed_is_refused(tmp_path, group, role):
    confinement = confinement_in(tmp_path, role=role)
    routes = [
        (method, route) for method, name, route in every_field() if groups_of(name, route[-1].name) == [group]
    ]
    assert len(routes) > 5
    for method, route in routes:
        with pytest.raises(NotAllowedError, match="allowUserCode" if role == "writer" else "--role writer"):
            check(confinement, request_with(route), method)


@pytest.fixture(scope="module")
def jvm():
    """Spark's classes, without a server."""
    gateway = JavaGateway.launch_gateway(
        classpath=str(JARS / "*"), javaopts=QUICK_JVM, java_path=java(), die_on_exit=True
    )
    yield gateway.jvm
    gateway.shutdown()
    gateway.java_process.kill()
    gateway.java_process.wait()


@pytest.mark.slow
def test_every_function_is_listed_once(jvm):
    analysis = jvm.org.apache.spark.sql.catalyst.analysis
    # Spark ML adds its internal functions when it is loaded.
    jvm.java.lang.Class.forName("org.apache.spark.sql.ml.InternalFunctionRegistration$")
    registries = (
        analysis.FunctionRegistry.builtin(),
        getattr(getattr(analysis, "FunctionRegistry$"), "MODULE$").internal(),
        analysis.TableFunctionRegistry.builtin(),
    )
    names = set()
    for registry in registries:
        found = registry.listFunction()
        names |= {found.apply(place).funcName().lower() for place in range(found.size())}
    assert {"abs", "range", "product", "vector_to_array", "java_method"} <= names
    groups = [lists.names("functions", group) for group in lists.load("functions")]
    assert sorted(name for name in names if sum(name in group for group in groups) != 1) == []


@pytest.mark.slow
def test_every_data_source_is_listed_once(jvm):
    classes = []
    for jar in JARS.glob("*.jar"):
        services = zipfile.Path(jar, "META-INF/services/org.apache.spark.sql.sources.DataSourceRegister")
        if services.exists():
            classes += [line for line in services.read_text().splitlines() if line and line[0] != "#"]
    names = {getattr(jvm, name)().shortName().lower() for name in classes}
    assert {"parquet", "jdbc", "socket"} <= names
    allowed, refused = (lists.names("sources", group) for group in ("allowed", "refused"))
    assert sorted(name for name in names if (name in allowed) == (name in refused)) == []
