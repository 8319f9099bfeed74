import pytest
from pyspark.errors import AnalysisException

import sparkloom as sl
from tests.topics import tiny_classifier


def test_lasting_functions_and_scoring_jobs_work_through_the_gateway(ada, url_of, tmp_path):
    one, two = (ada.upload(tiny_classifier(), name="routed", progress=False) for _ in range(2))
    one.set_alias("live")
    ada.create_function("gated_route", "routed@live", details=True)
    query = "SELECT gated_route('cat').model"
    assert ada.spark.sql(query).head()[0] == "routed:1"
    two.set_alias("live")
    assert ada.spark.sql(query).head()[0] == "routed:2"
    job = ada.score("routed@live", [{"id": 1, "text": "cat"}], to=tmp_path / "out", key="id")
    assert job.wait(timeout=300, progress=False).head().prediction.model == "routed:2"
    with sl.connect(url_of("bob")) as bob, pytest.raises(AnalysisException, match="UNRESOLVED_ROUTINE"):
        bob.spark.sql(query).head()
    ada.drop_function("gated_route")
    with pytest.raises(AnalysisException, match="UNRESOLVED_ROUTINE"):
        ada.spark.sql(query).head()
