"""What is not ours reaches the upstream, and comes back, as if there were no gateway."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from pyspark.errors import AnalysisException, PythonException
from pyspark.sql.connect import functions, proto
from pyspark.sql.types import IntegerType

import sparkloom as sl
from sparkloom.doctor import diagnose
from sparkloom.transport.spark import PEER
from sparkloom_protos.v1.service_pb2 import Command
from tests.faults.recipe import held_by, train
from tests.servers import until


@pytest.fixture(scope="module")
def model(lasting_connection):
    return train(lasting_connection, workers=1, strategy=None).wait(timeout=300, progress=False)


def test_sql_views_and_a_result_of_many_batches(ada):
    ada.spark.range(2_000_000).createOrReplaceTempView("numbers")
    numbers = ada.spark.sql("SELECT id FROM numbers WHERE id >= :least", {"least": 5}).toArrow()["id"]
    assert numbers.equals(pa.chunked_array([pa.array(range(5, 2_000_000))]))


def test_an_artifact_of_several_chunks_reaches_a_udf(ada, tmp_path):
    (tmp_path / "shipped.py").write_text(f"TEXT = {'x' * 300_000!r}\n")
    ada.spark.addArtifacts(str(tmp_path / "shipped.py"), pyfile=True)
    length = functions.udf(lambda _: len(__import__("shipped").TEXT), IntegerType(), useArrow=False)
    assert ada.spark.range(1).select(length("id")).first()[0] == 300_000


def test_errors_keep_their_class_and_details(ada):
    with pytest.raises(AnalysisException) as missing:
        ada.spark.sql("SELECT * FROM nowhere").collect()
    assert missing.value.getCondition() == "TABLE_OR_VIEW_NOT_FOUND"
    assert missing.value.getMessageParameters()["relationName"] == "`nowhere`"
    with pytest.raises(PythonException, match="ZeroDivisionError"):
        ada.spark.range(1).select(
            functions.udf(lambda n: 1 // n, IntegerType(), useArrow=False)("id")
        ).collect()


def test_a_query_is_reattached_and_another_interrupted(ada, tmp_path):
    slow = ada.spark.range(1).select(functions.expr("java_method('java.lang.Thread', 'sleep', 4000L + id)"))
    assert slow.first()[0] == "null"
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(held_by(tmp_path / "mark", ada.spark.range(1, numPartitions=1)).collect)
        until((tmp_path / "mark").exists)
        assert len(ada.spark.interruptAll()) == 1
        assert "OPERATION_CANCELED" in str(held.exception(60))
    (tmp_path / "mark").unlink()


@pytest.mark.parametrize("padding", [0, 11 << 20], ids=["plain", "compressed"])
def test_a_model_is_found_inside_a_plan(ada, model, padding):
    rows = ada.spark.createDataFrame([("cat dog",)], "text string")
    scored = model.transform(rows).where(functions.length(functions.lit("x" * padding)) == padding)
    for _ in range(60):
        scored = scored.select("*")
    assert [row.prediction.label for row in scored.collect()] == [model.predict(["cat dog"])[0]["label"]]


def test_a_stock_client_can_send_a_command(ada):
    command = proto.Command()
    command.extension.Pack(Command(client=PEER, id="a" * 32, check_cluster={}))
    ada.spark.client.execute_command(command)
    assert [check.ok for check in ada._link.query(outcome={"id": "a" * 32}).checks.checks] == [True] * 3


def test_doctor_sees_the_upstream_and_its_executors(ada, url_of):
    checks = {check.name: check for check in diagnose(url_of("ada"))}
    assert [check for check in checks.values() if not check.ok] == []
    assert checks["slots"].detail == "2" and checks["java"].detail[:2].isdigit()
    assert ada.spark.version in checks["server"].detail and "see the store" in checks["executors"].detail


def test_a_job_that_holds_every_slot_makes_room_for_a_query(ada):
    job = train(ada, max_steps=10**7, save_steps=None, validation=None, strategy=sl.FedAvg(sync_every=20))
    until(lambda: job.info().get("step"))
    assert ada.spark.range(100).count() == 100
    assert job.status in ("queued", "running")
