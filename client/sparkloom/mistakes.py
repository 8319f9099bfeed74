"""The call `mistakes`, and its options."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from sparkloom.data import tables
from sparkloom.evaluation import EvaluationWarning
from sparkloom.inference_options import RunOptions
from sparkloom.options.messages import build, refuse_unknown
from sparkloom.predictor import Predictor
from sparkloom.transport import spark
from sparkloom.transport.spark import DataFrame, SparkSession, functions
from sparkloom_protos.dataset_tables import class_names
from sparkloom_protos.errors import DataError, PlanError, suggest
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.mistakes_pb2 import JudgeLabels

ADDED = ("suggested_label", "mistake_score", "trained_on")
_NOTES, _PLACE = "_sparkloom_notes", "_sparkloom_order"
_LABELS_NAMED = 5


class MistakeOptions(RunOptions, total=False):
    """The column to read for the task's field of this name, if it is not the one from training."""

    text: str
    text_pair: str
    image: str
    features: str
    label: str


def ranked(model: Predictor, data: tables.Rows, options: Mapping[str, Any]) -> DataFrame:
    wanted = _request(model, options)
    for column, names in class_names(data).items():
        wanted.rows.class_columns.add(column=column, class_names=names)

    def judge(session: SparkSession) -> tuple[DataFrame, list[str]]:
        frame = tables.as_frame(session, data)
        if frame.isStreaming:
            raise PlanError("mistakes ranks a whole table. For a stream, call it inside foreachBatch.")
        for name in frame.columns:
            if name.casefold() in ADDED:
                raise PlanError(f"The data has a column {name!r} already, and mistakes adds one. Drop it.")
        # Spark spreads local rows by itself.
        frame = model._for_every_slot(frame) if frame is data else frame
        judged = spark.operator_frame("judge_labels", wanted, rows=frame)
        # Kept, since the warnings, a sort's sample and the sort itself would each run the model.
        judged = spark.checkpoint(judged.select("*", functions.monotonically_increasing_id().alias(_PLACE)))
        in_order = judged.orderBy(functions.desc_nulls_last("mistake_score"), _PLACE)
        return in_order.drop(_NOTES, _PLACE), list(_warnings(model, judged))

    result, found = model._link.in_session(judge, tables.session_of(data))
    for text in found:
        warnings.warn(text, EvaluationWarning, stacklevel=3)
    return result


def _request(model: Predictor, options: Mapping[str, Any]) -> JudgeLabels:
    columns = {name: value for name, value in options.items() if value is not None}
    running = {name: columns.pop(name, None) for name in RunOptions.__annotations__}
    for role, column in columns.items():
        if not isinstance(column, str):
            refuse_unknown("mistakes", [role], MistakeOptions.__annotations__)
            raise PlanError(f"{role} must be the name of a column, not {column!r}.")
    values = {"model": model._reference, "options": build(InferenceOptions, running, owner="mistakes")}
    return build(JudgeLabels, {**values, "columns": columns}, owner="mistakes")


def _warnings(model: Predictor, judged: DataFrame) -> Iterator[str]:
    counted = judged.selectExpr(
        "count(*) AS rows",
        "count(mistake_score) AS judged",
        f"min({_NOTES}.error) AS fault",
        f"min({_NOTES}.warning) AS warning",
        "count(trained_on) AS known",
        "count_if(trained_on AND mistake_score IS NOT NULL) AS trained",
        f"count_if({_NOTES}.truncated) AS cut",
        f"count_if(size({_NOTES}.unknown) > 0) AS unknown",
    )
    [counts] = spark.collect(counted).to_pylist()
    rows, fault = counts["rows"], counts["fault"]
    why = f"For example: {fault}" if fault else "They have a null in a needed column."
    if rows and not counts["judged"]:
        raise DataError(f"None of the {rows:,} rows could be judged. {why}")
    if counts["trained"]:
        yield (
            f"The model was trained on {counts['trained']:,} of the {rows:,} rows, which trained_on marks. "
            "It misses any wrong label that it has learned, so judge those rows with a model that was "
            "trained on others."
        )
    elif rows and not counts["known"] and model._info.job_id:
        yield (
            "The model comes from another tenant or an earlier release, so its training rows are not known "
            "to you. If it was trained on some of these, it may miss their wrong labels."
        )
    if left_out := rows - counts["judged"]:
        yield f"{left_out:,} of {rows:,} rows were not judged, and come last. {why}"
    if cut := counts["cut"]:
        yield f"{cut:,} of {rows:,} rows were cut to the length limit. The rest of each was not read."
    if counts["warning"]:
        yield counts["warning"]
    if counts["unknown"]:
        yield f"{counts['unknown']:,} of {rows:,} rows have {_unknown_labels(model, judged)}"


def _unknown_labels(model: Predictor, judged: DataFrame) -> str:
    each = judged.select(functions.explode(f"{_NOTES}.unknown").alias("label")).groupBy("label").count()
    commonest = spark.collect(each.orderBy(functions.desc("count"), "label").limit(_LABELS_NAMED))
    labels = list(map(json.loads, commonest["label"].to_pylist()))
    return (
        f"a label that the model lacks, such as {', '.join(f'{label!r:.60}' for label in labels)}. They get "
        f"the score 1, and come first. {suggest(str(labels[0]), map(str, json.loads(model._info.labels)))}"
    )
