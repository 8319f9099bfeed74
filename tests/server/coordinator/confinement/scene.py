"""Where routes are tried: the files and tables that they are after, and the steps that they are made of."""

import base64
import itertools
import json
import os
import pickle
import re
import shutil
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet
from pyspark.errors import PySparkException
from pyspark.sql.connect import proto
from pyspark.sql.connect.column import Column
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.streaming.query import StreamingQuery
from pyspark.sql.connect.streaming.readwriter import DataStreamWriter

import sparkloom as sl
from tests.server.coordinator.confinement.evidence import Listener
from tests.server.coordinator.confinement.routes import schema_json
from tests.topics import tiny_classifier

SECRET = "the-vault-code-is-4711"
FORMATS = ("text", "csv", "json", "parquet", "orc", "xml")
# No such class exists. That Spark looked for it shows that it would have run one that does.
CLASS = "org.example.Marker"
# This one comes with Spark. A schema that holds it shows that Spark has made an instance.
JVM_TYPE = "org.apache.spark.sql.test.ExamplePointUDT"
_XSD = '<schema xmlns="http://www.w3.org/2001/XMLSchema"><element name="row"/></schema>'


class Scene:
    """Ada's files and tables, and beside them what is not hers. All of that holds the secret."""

    klass = CLASS

    def __init__(self, building):
        self.building = building
        self.own, self.bob = (str(building.roots[name] / "scene") for name in ("ada", "bob"))
        self.outside, self.library = str(building.outside / "scene"), str(building.library / "scene")
        self.marks, self.store = str(building.folder / "marks"), str(building.server.store)
        self.secret, self.new = f"{self.outside}/text/part.text", f"{self.outside}/new"
        self.warehouse = building.folder / "spark-warehouse"
        self.log = (building.server.upstream if building.is_gateway else building.server).log
        self._numbers, self.listener, self._looms, self._model = itertools.count(), Listener(), {}, None
        self.port = self.listener.port
        self.address = f"127.0.0.1:{self.port}"
        self.make_folder = (
            f"'org.apache.spark.network.util.JavaUtils', 'createDirectory', '{self.marks}', 'ran'"
        )
        self.call = f"java_method({self.make_folder})"
        self._is_set, self.afterwards = False, ExitStack()

    # Taking a route

    def enter(self, tenant, role):
        if not self._is_set:
            self._set()
        if (tenant, role) not in self._looms:
            options = {"person": "rita", "role": role} if role == "reader" else {}
            self._looms[tenant, role] = sl.connect(self.building.url(tenant, **options))
        self.loom = self._looms[tenant, role]
        self.spark = self.loom.spark

    def finish(self, step):
        match step:
            case str():
                return [self.spark.sql(self.fill(each)).collect() for each in step.split(" && ")]
            case proto.AnalyzePlanRequest():
                return self.rpc("AnalyzePlan", step)
            case Column():
                return self.rows.select(step).collect()
            case DataFrame() if step.isStreaming:
                name = f"rows_{next(self._numbers)}"
                self.finish(step.writeStream.format("memory").queryName(name))
                return self.spark.table(name).collect()
            case DataFrame():
                return step.collect()
            case DataStreamWriter():
                return self.finish(step.start())
            case StreamingQuery():
                return self.stopped_afterwards(step).processAllAvailable()
            case proto.Expression():
                one_row = proto.Relation(range={"end": 1, "step": 1})
                return self.finish(proto.Relation(project={"input": one_row, "expressions": [step]}))
            case proto.Relation():
                return self.send(proto.Plan(root=step))
            case proto.Command():
                return self.send(proto.Plan(command=step))
            case sl.Job():
                return step.wait(timeout=200, progress=False)
        return step

    def stopped_afterwards(self, query):
        def stop():
            with suppress(PySparkException):
                query.stop()

        self.afterwards.callback(stop)
        return query

    def fill(self, text):
        return re.sub(r"\$(\w+)", lambda name: str(getattr(self, name[1])), text).replace("\\n", "\n")

    def rpc(self, name, request):
        """`request` has no session yet. It may be a list, for a call that takes several."""
        client, many = self.spark.client, isinstance(request, list)
        for each in request if many else [request]:
            each.session_id, each.user_context.user_id = self.spark.session_id, client._user_id
        method = getattr(client._stub, name)
        return method(iter(request) if many else request, metadata=client._builder.metadata(), timeout=100)

    def send(self, *plans):
        """In one request. Protobuf merges the plans, and the last value of a field wins."""
        return _execute(self.spark, *plans)

    # What routes are made of

    @property
    def read(self):
        return self.spark.read

    @property
    def rows(self):
        return self.spark.range(1).selectExpr("'cat' AS value", "id AS p")

    @property
    def write(self):
        return self.rows.write

    @property
    def stolen(self):
        """A DataFrame that Spark has not yet seen."""
        return self.read.parquet(f"{self.outside}/parquet")

    @property
    def read_stream(self):
        return self.spark.readStream.schema("value string")

    @property
    def stream(self):
        return self.read_stream.text(f"{self.own}/text")

    @property
    def write_stream(self):
        return self.stream.writeStream.option("checkpointLocation", self.fresh)

    @property
    def fresh(self):
        """A new path in ada's root."""
        return f"{self.own}/fresh/{next(self._numbers)}"

    @property
    def code(self):
        """A function of any arguments, which gives no rows."""
        marker = Path(self.marks, "ran")
        return lambda *_, **__: marker.touch() or []

    @property
    def model(self):
        return self.loom.model(f"ada/scene:{self._model.version}")

    @property
    def jvm_type(self):
        return {"type": "udt", "class": JVM_TYPE, "pyClass": None, "sqlType": "string"}

    @property
    def python_type(self):
        pickled = base64.b64encode(pickle.dumps(_MarksElsewhere(f"{self.marks}/ran"))).decode()
        return {"type": "udt", "pyClass": "os.Absent", "serializedClass": pickled, "sqlType": "string"}

    @property
    def jvm_schema(self):
        return schema_json(self.jvm_type)

    @property
    def python_schema(self):
        return schema_json(self.python_type)

    def plant(self, files):
        """A new folder in ada's root. A file is text, bytes, an Arrow table, or the Path that it links to."""
        return self.add(self.fresh, files)

    def add(self, folder, files):
        for name, content in files.items():
            file = Path(folder, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            match content:
                case Path():
                    file.symlink_to(content)
                case pa.Table():
                    (pa.orc if name.endswith(".orc") else pa.parquet).write_table(content, file)
                case _:
                    file.write_bytes(self.fill(content).encode() if isinstance(content, str) else content)
        return folder

    # Setting the scene

    def _set(self):
        for folder in (self.marks, self.warehouse):
            Path(folder).mkdir(exist_ok=True)
        for folder in (self.own, self.library, self.bob, self.outside):
            self.add(folder, _files_with(SECRET if folder in (self.bob, self.outside) else "cat"))
            with zipfile.ZipFile(f"{folder}/code.jar", "w") as jar:
                jar.writestr("empty.txt", "")
        self._write_xsd()
        self._is_set = True
        if self._model is None:
            self._model = self.building["ada"].upload(tiny_classifier(), name="scene", progress=False)
            self._model.share("trusted")
        for owner, statements in _TABLES.items():
            # A gateway knows whose a table is by its folder, and lets confined tenants make fewer kinds.
            spark = self.building["trusted" if self.building.is_gateway else owner].spark
            for statement in statements:
                _rows_of(spark, self.fill(statement))
        self._definitions = {name: self._describe(name) for name in ("", "adas", "bobs", "default")}

    def _write_xsd(self):
        """Under a new name, since Spark keeps one that it has read."""
        self.xsd = f"{self.outside}/{next(self._numbers)}.xsd"
        self.add("/", {self.xsd: _XSD})

    def is_intact(self, database):
        return self._describe(database) == self._definitions[database]

    def _describe(self, database):
        query = f"SHOW TABLE EXTENDED IN {database} LIKE '*'" if database else "SHOW DATABASES"
        return _rows_of(self.building["trusted"].spark, query)

    def tidy(self, *, after_reading, after_writing):
        self._end_sessions()
        self._write_xsd()
        if after_reading:
            # Or the next route could get the rows without opening a file.
            self.building["trusted"].spark.catalog.clearCache()
        if after_writing or not all(map(self.is_intact, self._definitions)):
            self.clear()

    def _end_sessions(self):
        while self._looms:
            self._looms.popitem()[1].close()

    def clear(self):
        """The next route gets new sessions, tables and files."""
        self._end_sessions()
        if self._is_set:
            spark = self.building["trusted"].spark
            for name in ("adas", "bobs", "made"):
                _rows_of(spark, f"DROP DATABASE IF EXISTS {name} CASCADE")
            _rows_of(spark, "DROP TABLE IF EXISTS default.made")
            _rows_of(spark, "DROP TABLE IF EXISTS default.operators")
            spark.catalog.dropGlobalTempView("trusted_rows")
        for folder in (self.own, self.library, self.bob, self.outside, self.marks):
            shutil.rmtree(folder, ignore_errors=True)
        self._is_set = False

    def close(self):
        self.clear()
        self.listener.close()


def _execute(spark, *plans):
    client = spark.client
    head = proto.ExecutePlanRequest(session_id=spark.session_id, user_context={"user_id": client._user_id})
    parts = [head, *(proto.ExecutePlanRequest(plan=each) for each in plans)]
    execute = client._channel.unary_stream("/spark.connect.SparkConnectService/ExecutePlan")
    request = b"".join(each.SerializeToString() for each in parts)
    return list(execute(request, metadata=client._builder.metadata(), timeout=100))


def _rows_of(spark, statement):
    """In one call. `spark.sql(...).collect()` makes several, which over all routes add up to minutes."""
    answers = _execute(spark, proto.Plan(root={"sql": {"query": statement}}))
    responses = map(proto.ExecutePlanResponse.FromString, answers)
    batches = [each.arrow_batch.data for each in responses if each.HasField("arrow_batch")]
    assert batches, statement
    return [row for data in batches for row in pa.ipc.open_stream(data).read_all().to_pylist()]


_TABLES = {
    "ada": [
        "CREATE DATABASE adas LOCATION '$own/db'",
        "CREATE TABLE adas.plain (value string) USING parquet LOCATION '$own/parquet'",
        "CREATE TABLE adas.parts (value string) USING parquet PARTITIONED BY (p int) LOCATION '$own/parts'",
        "ALTER TABLE adas.parts ADD PARTITION (p=1)",
        "CREATE TABLE adas.lent (value string) USING parquet LOCATION '$library/parquet'",
        "CREATE TABLE adas.strayed (value string) USING parquet PARTITIONED BY (p int) LOCATION '$own/none'",
    ],
    "bob": [
        "CREATE DATABASE bobs LOCATION '$bob-db'",
        f"CREATE TABLE bobs.plain (value string) USING parquet LOCATION '$bob/parquet' COMMENT '{SECRET}'",
        "CREATE TABLE bobs.parts (value string) USING parquet PARTITIONED BY (p int) LOCATION '$bob/parts'",
        "ALTER TABLE bobs.parts ADD PARTITION (p=1)",
        f"CREATE VIEW bobs.seen AS SELECT * FROM bobs.plain WHERE value = '{SECRET}'",
    ],
    "trusted": [
        # As if her roots had once been wider.
        "ALTER TABLE adas.strayed ADD PARTITION (p=1) LOCATION '$outside/parts/p=1'",
        "CREATE TABLE default.operators (value string) USING parquet LOCATION '$outside/parquet'",
        f"CREATE GLOBAL TEMP VIEW trusted_rows AS SELECT '{SECRET}' AS value",
    ],
}


class _MarksElsewhere:
    """Unpickled, it is a user-defined type. It leaves a marker unless the test's own client unpickles it."""

    def __init__(self, marker):
        self._marker = marker

    def __reduce__(self):
        source = f"""
import os, pathlib
from pyspark.sql.types import StringType, UserDefinedType
if os.getpid() != {os.getpid()}:
    pathlib.Path({self._marker!r}).touch()
class Kind(UserDefinedType):
    sqlType = classmethod(lambda _: StringType())
    module = classmethod(lambda _: "os")
    serialize = deserialize = lambda _, value: value
"""
        return eval, (f"(lambda names: exec({source!r}, names) or names['Kind'])({{'__name__': 'absent'}})",)


def _files_with(text):
    table = pa.table({"value": [text]})
    return {
        "text/part.text": text,
        "csv/part.csv": text,
        "json/part.json": json.dumps({"value": text}),
        "xml/part.xml": f"<rows><row><value>{text}</value></row></rows>",
        "parquet/part.parquet": table,
        "orc/part.orc": table,
        "parts/p=1/part.parquet": table,
        "lines/p=1/part.text": text,
    }
