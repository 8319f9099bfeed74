"""Requests that no stock client would send."""

import json

import pyarrow as pa
import pytest
from pyspark.sql.connect import proto
from pyspark.sql.types import ArrayType, StructField, StructType

from sparkloom_protos.errors import NotAllowedError, PlanError
from sparkloom_server.coordinator.confinement.uploads import Upload
from sparkloom_server.store.arrow_streams import table_bytes
from tests.server.coordinator.confinement.offline import check, confinement_in
from tests.server.coordinator.confinement.test_lists import varint

UDT = {"type": "udt", "pyClass": "os.system", "serializedClass": "AAAA", "sqlType": "int"}
SCHEMA = json.dumps({"type": "struct", "fields": [{"name": "a", "type": UDT, "nullable": True}]})


@pytest.fixture
def ada(tmp_path):
    return confinement_in(tmp_path)


def within(field, data):
    return varint(field.number << 3 | 2) + varint(len(data)) + data


def executing(relation):
    plan = within(proto.Plan.DESCRIPTOR.fields_by_name["root"], relation)
    return within(proto.ExecutePlanRequest.DESCRIPTOR.fields_by_name["plan"], plan)


def reading(path):
    return proto.Relation(read={"data_source": {"format": "csv", "paths": [path]}}).SerializeToString()


def test_a_plan_is_checked_to_its_full_depth(ada, tmp_path):
    def limited(relation):
        for _ in range(1000):
            relation = within(proto.Limit.DESCRIPTOR.fields_by_name["input"], relation)
            relation = within(proto.Relation.DESCRIPTOR.fields_by_name["limit"], relation)
        return executing(relation)

    check(ada, limited(reading(f"{tmp_path}/root")))
    with pytest.raises(NotAllowedError, match="allowedRoots"):
        check(ada, limited(reading(str(tmp_path))))


def test_a_field_that_parsers_would_merge_or_replace_is_refused(ada, tmp_path):
    allowed = reading(f"{tmp_path}/root")
    for second in (allowed, proto.Relation(range={"end": 1}).SerializeToString()):
        with pytest.raises(PlanError, match="given twice"):
            check(ada, executing(allowed + second))


def test_an_unknown_field_is_refused_only_if_spark_may_know_it(ada, tmp_path):
    request = executing(varint(5000 << 3 | 2) + varint(0))
    check(ada, request)
    with pytest.raises(NotAllowedError, match="does not know"):
        check(confinement_in(tmp_path, version="9.0.0"), request)


@pytest.mark.parametrize(
    "text",
    [
        SCHEMA,
        SCHEMA.replace("udt", r"\u0075dt"),
        f"\n {SCHEMA} and more",
        SCHEMA.replace('"udt"', '"udt", "type": "int"'),
    ],
)
def test_a_class_is_found_however_its_json_is_spelled(ada, text):
    with pytest.raises(NotAllowedError, match=r"user-defined type|malformed JSON"):
        ada.data_type(text)


def test_a_column_may_be_called_udt(ada):
    schema = StructType([StructField("udt", ArrayType(StructType([])), metadata={"class": "x"})])
    assert ada.data_type(schema.json()) is ada.data_type("`type` string, udt int") is None


@pytest.mark.parametrize("key", ["CURRENT_DEFAULT", "EXISTS_DEFAULT"])
def test_a_columns_default_may_only_be_a_plain_value(ada, key):
    for plain in ("-1.5BD", "'a (b)'", "DATE '2026-01-01'", "CAST(NULL AS DECIMAL(9, 2))", "current_date()"):
        ada.data_type(json.dumps({key: plain}))
    for code in ("f('a')", "CAST(f('a') AS int)", "r'\\' || f('a') || '", "--'\nf('a')--'", "'${env:HOME}'"):
        with pytest.raises(NotAllowedError, match=key):
            ada.data_type(json.dumps({key: code}))


def upload(confinement, data, size):
    first, *rest = (data[start : start + size] for start in range(0, len(data), size))
    begin = {"name": "cache/ab12", "num_chunks": 1 + len(rest), "initial_chunk": {"data": first}}
    more = {"AddArtifactsRequest": Upload(confinement).check}
    for part in [{"begin_chunk": begin}, *({"chunk": {"data": each}} for each in rest)]:
        check(confinement, proto.AddArtifactsRequest(**part), "AddArtifacts", more)


@pytest.mark.parametrize("size", [1, 16, 100, 1 << 20])
def test_an_uploaded_schema_is_checked_however_it_is_cut_and_rows_are_not(ada, size):
    rows = table_bytes(pa.table({"a": [SCHEMA] * 3})).to_pybytes()
    for harmless in (
        rows,
        b"a string",
        proto.LocalRelation(data=rows, schema="a string").SerializeToString(),
    ):
        upload(ada, harmless, size)
    for naming in (SCHEMA.encode(), proto.LocalRelation(data=rows, schema=SCHEMA).SerializeToString()):
        with pytest.raises(NotAllowedError, match=r"user-defined type os\.system"):
            upload(ada, naming, size)
