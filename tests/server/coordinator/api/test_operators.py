"""The envelope for operators on tables, by way of the one that `transform` uses."""

import gc

import pytest
from pyspark.sql import Observation, functions
from pyspark.sql.connect import proto

import sparkloom as sl
from sparkloom.transport.spark import operator_frame, our_errors
from sparkloom_protos.rules import walk
from sparkloom_server.coordinator.spark import plans


def spread(frame, partitions=2):
    return operator_frame("spread_rows", {"partitions": partitions}, rows=frame)


def test_its_result_is_a_dataframe_like_any_other(loom):
    rows, seen = loom.spark.range(6, numPartitions=1), Observation()
    twice = spread(spread(rows.observe(seen, functions.count("*").alias("rows"))), 3)
    assert twice.select(rows.id, twice.id + 1).collect() == [(each, each + 1) for each in range(6)]
    assert seen.get["rows"] >= 6
    left, right = spread(rows), spread(loom.spark.range(3))
    assert sorted(left.join(right, left.id == right.id * 2).select(left.id).collect()) == [(0,), (2,), (4,)]


def test_it_keeps_a_checkpoint_that_nothing_else_holds(loom):
    result = spread(loom.spark.range(4).localCheckpoint())
    gc.collect()
    assert [row.id for row in result.collect()] == [0, 1, 2, 3]


def test_an_operator_without_its_table_is_refused(loom):
    result = spread(loom.spark.range(1))
    result._plan._envelope.spread_rows.ClearField("rows")
    with pytest.raises(sl.PlanError, match="SpreadRows needs a DataFrame for rows"), our_errors():
        result.collect()


def test_the_servers_plan_numbers_cannot_be_a_clients(loom):
    rows = loom.spark.range(3)
    relation = proto.Relation.FromString(plans.for_the_caller(rows.where(rows.id > 0)))
    numbers = [part.plan_id for part in walk(relation) if hasattr(part, "plan_id")]
    assert len(numbers) == 3 and max(numbers) < 0
    assert [row.id for row in plans.callers_frame(loom.spark, relation.SerializeToString()).collect()] == [
        1,
        2,
    ]
